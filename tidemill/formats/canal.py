"""Canal's flat JSON messages: many rows in one, every value text, and no log position."""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from tidemill.formats.message import Op, RowChange, row_or_none
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

OPS: dict[str, Op] = {"INSERT": "insert", "UPDATE": "update", "DELETE": "delete", "INIT": "read"}


def recognises(document: dict[str, Any]) -> bool:
    return "type" in document and ("es" in document or "isDdl" in document)


def parse(document: dict[str, Any]) -> Iterator[RowChange]:
    kind, rows, olds = str(document["type"]), document.get("data"), document.get("old") or []
    place = str(document.get("table")), (document.get("database"),)
    if kind == "TRUNCATE":
        yield RowChange("truncate", *place, None, None, document.get("es"))
    elif kind in OPS and (rows is not None or not document.get("sql")):
        if not (isinstance(rows, list) and isinstance(olds, list) and len(olds) <= len(rows)):
            raise InputError("expected `data` to be a list of rows, and `old` to be no longer")
        for number, pair in enumerate(zip_longest(rows, olds)):
            row, old = map(row_or_none, pair)
            before, after = (row, None) if kind == "DELETE" else (old or {}, row)
            yield RowChange(
                OPS[kind],
                *place,
                before,
                after,
                document.get("es"),
                number,
                is_minimal=True,
                spell=_spell,
            )
    elif rows:  # any other type is DDL, whatever `isDdl` says
        raise InputError(f"rows of the unknown type {kind[:20]!r}")


def _spell(source: SourceSchema, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Canal gives a binary value as one character for each byte."""
    binary = (field for field, kind in source.types.items() if kind.python is bytes)
    try:
        return {**row, **{f: row[f].encode("latin-1") for f in binary if row.get(f) is not None}}
    except (AttributeError, UnicodeError):
        raise InputError("a bytes field does not hold a binary column") from None
