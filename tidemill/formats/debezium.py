"""Debezium's JSON envelopes."""

from collections.abc import Mapping
from typing import Any

from tidemill.errors import InputError
from tidemill.formats.jsonl import read_json
from tidemill.job.model import Job, Source
from tidemill.protocol.change import Change, Position, delete, upsert, version

UNAVAILABLE = "__debezium_unavailable_value"


class Debezium:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._sources: dict[str, list[Source]] = {}
        for source in job.sources.values():
            self._sources.setdefault(source.upstream.lower(), []).append(source)

    def decode(self, message: bytes, place: str) -> list[Change]:
        """Return the changes in a message: none for a heartbeat, DDL or another table."""
        envelope = read_json(message)
        if isinstance(envelope, dict) and "payload" in envelope:
            envelope = envelope["payload"]
        if envelope is None or _is_notice(envelope):
            return []
        if not isinstance(envelope, dict) or not isinstance(envelope.get("source"), dict):
            raise InputError("expected a Debezium envelope, with `op`, `source` and `after`")
        origin = envelope["source"]
        table = str(origin.get("table"))
        names = {table, f"{origin.get('db')}.{table}", f"{origin.get('schema')}.{table}"}
        sources = [source for name in names for source in self._sources.get(name.lower(), ())]
        return [change for source in sources for change in self._changes(source, envelope, place)]

    def _changes(self, source: Source, envelope: Mapping[str, Any], place: str) -> list[Change]:
        op, before, after = envelope.get("op"), envelope.get("before"), envelope.get("after")
        position = self._position(envelope["source"])
        # A row of Debezium's own snapshot comes before the change at its position.
        at = (
            version(self._job.epoch, position, 0)
            if op == "r"
            else version(self._job.epoch, position)
        )
        if op == "t":
            raise InputError(f"{source.name} was truncated: run `tidemill full --allow-deletes`")
        if op == "d" and isinstance(before, dict):
            return [delete(source, before, at, place)]
        if op not in ("c", "u", "r") or not isinstance(after, dict):
            raise InputError(f"a change with op {op!r} lacks its row, or is of an unknown kind")
        for field in source.types:
            if after.get(field, UNAVAILABLE) == UNAVAILABLE:
                raise InputError(
                    f"the change lacks {source.name}.{field}: if the column exists, set "
                    "binlog_row_image=FULL on MySQL, or REPLICA IDENTITY FULL on PostgreSQL"
                )
        changes = [upsert(source, after, at, place)]
        if isinstance(before, dict) and all(before.get(f) is not None for f in source.key.fields):
            old = delete(source, before, at, place)
            if old.key != changes[0].key:
                changes.append(old)
        return changes

    def _position(self, origin: Mapping[str, Any]) -> Position:
        try:
            if self._job.versions == "lsn":
                return 0, origin["lsn"], 0
            return int(origin["file"].rpartition(".")[2]), origin["pos"], origin.get("row") or 0
        except (AttributeError, KeyError, ValueError):
            hint = "; for PostgreSQL, set `versions: lsn`" if "lsn" in origin else ""
            raise InputError(f"`source` has no {self._job.versions} position{hint}") from None


def _is_notice(envelope: Any) -> bool:
    """Heartbeats, schema changes, transaction markers and logical messages carry no row."""
    if not isinstance(envelope, dict):
        return False
    if "op" in envelope:
        return bool(envelope["op"] == "m")
    marks_transaction = envelope.get("status") in ("BEGIN", "END")
    return envelope.keys() == {"ts_ms"} or "ddl" in envelope or marks_transaction
