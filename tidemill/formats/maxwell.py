"""Maxwell's JSON messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from tidemill.formats.message import Op, RowChange, row_or_none
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

OPS: dict[str, Op] = {
    "insert": "insert",
    "update": "update",
    "delete": "delete",
    "bootstrap-insert": "read",
}
LAST_ROW = (1 << 32) - 1


def recognises(document: dict[str, Any]) -> bool:
    return "type" in document and "ts" in document and not {"es", "isDdl"} & document.keys()


def parse(document: dict[str, Any], origin: tuple[str, ...]) -> Iterator[RowChange]:
    kind, row = str(document["type"]), row_or_none(document.get("data"))
    if kind not in OPS:  # DDL, heartbeats, and the two ends of a bootstrap
        if row:
            raise InputError(f"a row of the unknown type {kind[:20]!r}")
        return
    place = str(document.get("table")), (document.get("database"),)
    old = row_or_none(document.get("old")) or {}
    before, after = (row, None) if kind == "delete" else (old, row)
    if kind == "bootstrap-insert":
        # Its time is when it was sent, and not when it was read: any change must beat it.
        yield RowChange(
            "read", *place, before, after, 0, 0, ".0", 0, spell=_spell, lacks_nulls=True
        )
        return
    file, _, offset = str(document.get("position")).rpartition(":")
    yield RowChange(
        OPS[kind],
        *place,
        before,
        after,
        document["ts"] * 1000 if type(document["ts"]) is int else None,
        document.get("xoffset", LAST_ROW if document.get("commit") else 0),
        file,
        offset,
        server=document.get("server_id"),
        is_minimal=True,
        spell=_spell,
        lacks_nulls=True,
    )


def _spell(source: SourceSchema, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Maxwell gives a SET as a list."""
    sets = (
        f for f, kind in source.types.items() if kind.python is str and type(row.get(f)) is list
    )
    return {**row, **{field: ",".join(map(str, row[field])) for field in sets}}
