"""Rows that many roots make together: totals, and the first few records of a key."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tidemill.core.context import Context
from tidemill.core.output import Output, Staged
from tidemill.core.trees import OVERSIZED, Trees, packed
from tidemill.model.errors import InputError, unknown
from tidemill.model.limits import TOO_LARGE
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.model.times import END_OF_TIME, to_ms
from tidemill.state.layout import GROUP, MEMBER
from tidemill.state.members import GONE, member_id
from tidemill.state.rows import RowCodec
from tidemill.state.state import View
from tidemill.state.values import GroupLetter
from tidemill.stores import Cells


class GroupOutput(Output):
    """`owned` has each root's records, by the packed key of their group."""

    def _add(self, root: bytes, record: Record) -> None:
        if "" not in record:  # which marks a total's member
            schema = self.table.entry or self.table
            for extra in record.keys() - schema.types.keys():
                raise InputError(unknown(f"field in {self.table.name}", extra, schema.types))
            record = schema.read(record)
            if self.table.time and record[self.table.time] is None:
                raise InputError(f"the record lacks its time, {self.table.time!r}")
            if (group := self.table.group) and group.rank and group.rank(record) is None:
                return
        self._rows.key(key := self.table.key.of(record))  # a long key is this root's fault
        self.owned[root].setdefault(key, []).append(record)

    def stage(self, context: Context, ticket: int, view: View) -> Staged:
        group = self.table.group
        assert group
        members: dict[bytes, Cells] = defaultdict(dict)
        given_up, outdated = self._claim(context.state, ticket)
        for root, owned in self.owned.items():
            name = MEMBER.join(member_id(root), ticket)
            for key, records in owned.items():
                members[key][name] = packed(group, group.start(root, records))
            for key in given_up.get(root, ()):
                members[key][name] = GONE
        return Staged(*regroup(context, self.table, members, view), outdated)


def regroup(
    context: Context, table: Table, members: Mapping[bytes, Cells], view: View
) -> tuple[dict[bytes, Cells], int]:
    """Add members, if any, to the groups with these keys. Return their rows, and their ticket."""
    keys = {_top(table, key): key for key in members if not is_frozen(table, key, view.horizons)}
    if not keys:
        return {}, 0
    sums = Trees(context, table).settle({top: members[key] for top, key in keys.items()})
    if table.name in sums.view.release.unready:
        return {}, 0
    codec, rows, made = RowCodec(table), dict[bytes, Cells](), []
    for top, key in keys.items():
        if not is_frozen(table, key, sums.view.horizons):
            try:
                rows[codec.key(key)] = _cells(codec, key, sums.summaries[top])
                made.append(key)
            except InputError as error:
                reject_row(context, table, key, sums.ticket, error)
                rows[codec.key(key)] = {}
    context.letters.clear_rows(table.name, made, sums.ticket)
    return rows, sums.ticket


def reject_row(context: Context, table: Table, key: bytes, ticket: int, error: Exception) -> None:
    problem = f"{table.name} {table.key.describe(key)}: {error}"
    letter = GroupLetter("", table.name, problem, table.name, key, ticket)
    context.reject(letter, InputError(problem))


def is_frozen(table: Table, key: bytes, horizons: Mapping[str, int]) -> bool:
    """A period below the horizon has lost its events, so its row stays as it is."""
    first_live = table.frozen_before(horizons)
    return first_live is not None and to_ms(table.key.decode(key)[-1]) < first_live


def tree_prefix(table: Table, start_ms: int | None = None) -> bytes:
    """Trees lie in the order of their periods, so that the frozen ones are one range."""
    start = b"" if start_ms is None else (start_ms + END_OF_TIME).to_bytes(8)
    return GROUP.join(table.name, start)


def _top(table: Table, key: bytes) -> bytes:
    start = to_ms(table.key.decode(key)[-1]) if table.group and table.group.periods else 0
    return tree_prefix(table, start) + hashlib.blake2b(key, digest_size=16).digest()


def _cells(codec: RowCodec, key: bytes, summary: Any) -> Cells:
    table = codec.table
    assert table.group
    if summary is None:
        return {}
    if summary is OVERSIZED:
        raise InputError(TOO_LARGE)
    record = dict(zip(table.key.fields, table.key.decode(key), strict=True))
    return codec.cells(record | table.group.finish(summary))
