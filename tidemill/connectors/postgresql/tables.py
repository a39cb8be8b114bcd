"""Which of the log's tables are the job's. DDL is not in the log, so the catalog is watched."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidemill.connectors.postgresql import values
from tidemill.connectors.postgresql.server import SERVER, Server
from tidemill.core.database import Relation
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

WIDER = {"int2": ("int4", "int8"), "int4": ("int8",), "varchar": ("text",)}


class Member(NamedTuple):
    """A source's table that a leaf is, or is a partition of."""

    source: SourceSchema
    table: Relation
    leaves: list[str]


class Tables:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.by_leaf: dict[int, list[Member]] = {}
        self.known: dict[str, Any] = {}
        """As `Server.definitions` gave them: at the snapshot, or at the last look since."""

    def look(self) -> None:
        """Raise if rows may have changed since the last look, in a way that the log would omit."""
        server = self._server
        server.check()
        now, self.by_leaf = server.definitions(), {}
        for problem in self._changes(*self._comparable(now)):
            raise InputError(f"{server.name}: {problem}, which the log does not tell of")
        self.known = now
        for source in server.sources:
            for table in server.tables[source.name]:
                for leaf in (leaves := now[table.shard]["leaves"]):
                    self.by_leaf.setdefault(int(leaf), []).append(Member(source, table, leaves))

    def _comparable(self, now: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Leave out the sources that the job has dropped, or added, since the last look."""
        server, before, after = self._server, dict[str, Any](), dict[str, Any]()
        known = {shard: each for shard, each in self.known.items() if shard != SERVER}
        for source in server.sources:
            if ours := {s: known[s] for s in known if server.has(source, *s.partition(".")[::2])}:
                before |= ours
                after |= {table.shard: now[table.shard] for table in server.tables[source.name]}
        return before, after

    def _changes(self, before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
        old, new = (
            {leaf: n for n, t in each.items() for leaf in t["leaves"]} for each in (before, now)
        )
        for leaf in old.keys() - new.keys():
            yield f"{old[leaf]} has gone, has been replaced, or has lost a partition"
        for leaf in new.keys() - old.keys():
            if not self._was_made_as_partition(leaf):
                yield f"{new[leaf]} is new, or has had a table attached"
        for shard in before.keys() & now.keys():
            for meaning, mark in before[shard]["marks"].items():
                if now[shard]["marks"].get(meaning, mark) != mark:
                    yield f"{shard} {meaning.partition(':')[0]}"
            for name in before[shard]["columns"].keys() & now[shard]["columns"].keys():
                (number, kind), ours = before[shard]["columns"][name], now[shard]["columns"][name]
                if number != ours[0]:
                    yield f"{shard}.{name} has been replaced by a new column"
                elif not is_wider_type(kind, ours[1]):
                    yield f"{shard}.{name} has changed from {kind} to {ours[1]}"

    def _was_made_as_partition(self, leaf: str) -> bool:
        """Then it was empty, and published, from its first moment."""
        return bool(
            self._server.query(
                "SELECT 1 FROM pg_inherits i JOIN pg_type t ON typrelid = inhrelid"
                f" WHERE inhrelid = {int(leaf)} AND i.xmin = t.xmin"
            )
        )


def is_wider_type(old: str, new: str) -> bool:
    """An equal type counts."""
    was, base = map(values.base_type, (old, new))
    before, after = ([int(n) for n in re.findall(r"\d+", t.partition("(")[2])] for t in (old, new))
    if was != base:
        return base in WIDER.get(was, ())
    if base in ("bpchar", "bit") or not before:  # which are padded to their size
        return before == after
    if base == "numeric" and not after:  # which would turn 1.50 into 1.5
        return not any(before[1:])
    return not after or (after[0] >= before[0] and after[1:] == before[1:])
