"""Canal's flat JSON messages: many rows in one, every value text, and no log position."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

from tidemill.formats.lines import respelled
from tidemill.formats.message import Op, RowChange, row_or_none
from tidemill.formats.statements import chosen, members
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

OPS: dict[str, Op] = {"INSERT": "insert", "UPDATE": "update", "DELETE": "delete", "INIT": "read"}


def recognises(document: dict[str, Any]) -> bool:
    return "type" in document and ("es" in document or "isDdl" in document)


def parse(document: dict[str, Any], origin: tuple[str, ...]) -> Iterator[RowChange]:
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
                spell=partial(_spell, document.get("mysqlType")),
            )
    elif rows:  # any other type is DDL, whatever `isDdl` says
        raise InputError(f"rows of the unknown type {kind[:20]!r}")


def _spell(columns: Any, source: SourceSchema, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Canal gives bytes as one character each, an ENUM as its number, and a SET as its bits."""
    spelled, types = dict(row), respelled(source, columns) if isinstance(columns, dict) else {}
    for field, kind in source.types.items():
        if (value := row.get(field)) is None:
            continue
        column = str(types.get(field))
        try:
            if kind.python is bytes:
                spelled[field] = value.encode("latin-1")
            elif kind.python is str and re.match(r"(?i)enum\(", column) and value.isdecimal():
                spelled[field] = ["", *members(column)][int(value)]
            elif kind.python is str and re.match(r"(?i)set\(", column) and value.isdecimal():
                spelled[field] = chosen(members(column), int(value))
        except (AttributeError, IndexError, UnicodeError):
            raise InputError(f"field {field!r} does not hold a {kind.name} column") from None
    return spelled
