"""Debezium's JSON envelopes, for MySQL and PostgreSQL, with or without their schemas."""

import base64
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from tidemill.formats.json import encode_json
from tidemill.formats.message import Op, RowChange, row_or_none
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import EPOCH, MAX_DIGITS, time_text

OPS: dict[Any, Op] = {"c": "insert", "u": "update", "d": "delete", "r": "read", "t": "truncate"}
BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]=|==)")
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
UNAVAILABLE = "__debezium_unavailable_value"
PLACEHOLDERS = UNAVAILABLE, [UNAVAILABLE], base64.b64encode(UNAVAILABLE.encode()).decode()
_PLACEHOLDER = re.compile(f"{UNAVAILABLE}|{PLACEHOLDERS[2]}".encode()).search
NANOSECONDS = {"": 10**6, "Micro": 10**3, "Nano": 1}


def recognises(document: dict[str, Any]) -> bool:
    envelope = document.get("payload", document)
    if not isinstance(envelope, dict):
        return envelope is None
    return "op" in envelope or _is_notice(envelope)


def parse(document: dict[str, Any]) -> Iterator[RowChange]:
    envelope = document.get("payload", document)
    if envelope is None or _is_notice(envelope):
        return
    origin, op = envelope.get("source"), str(envelope["op"])
    if not isinstance(origin, dict) or op not in OPS:
        raise InputError(f"a change lacks its `source`, or has the unknown op {op[:20]!r}")
    before = row_or_none(envelope.get("before"))
    schema = document.get("schema") if "payload" in document else None
    yield RowChange(
        OPS[op],
        str(origin.get("table")),
        (origin.get("db"), origin.get("schema")),
        before,
        row_or_none(envelope.get("after")),
        origin.get("ts_ms"),
        origin.get("row") or 0,
        origin.get("file"),
        origin.get("pos"),
        origin.get("lsn"),
        origin.get("server_id"),
        is_minimal=before is not None,
        spell=partial(_spell, schema),
        is_plain=schema is None,
        position=origin.get("tidemill_position"),
    )


def encode(change: RowChange) -> bytes:
    """Spell a change that came with no message, so that a dead letter has a text to edit."""
    at = {"file": change.file, "pos": change.offset, "row": change.row, "lsn": change.lsn}
    at |= {"ts_ms": change.time_ms, "tidemill_position": change.position}
    origin = {"table": change.table} | {name: v for name, v in at.items() if v is not None}
    op = next(letter for letter, name in OPS.items() if name == change.op)
    return encode_json({"op": op, "source": origin, "before": change.before, "after": change.after})


def is_unavailable(value: Any) -> bool:
    """PostgreSQL leaves a large value out of an update that does not change it."""
    return value in PLACEHOLDERS


def may_be_unavailable(packed: bytes) -> bool:
    return _PLACEHOLDER(packed) is not None


def _is_notice(envelope: dict[str, Any]) -> bool:
    """Heartbeats, schema changes, transaction markers and logical messages carry no row."""
    if "op" in envelope:
        return bool(envelope["op"] == "m")
    marks_transaction = envelope.get("status") in ("BEGIN", "END")
    return envelope.keys() == {"ts_ms"} or "ddl" in envelope or marks_transaction


def _spell(schema: Any, source: SourceSchema, row: Mapping[str, Any]) -> Mapping[str, Any]:
    columns, spelled = _columns(schema), dict(row)
    for field, kind in source.types.items():
        if (value := row.get(field)) is None:
            continue
        try:
            if kind.python in (Decimal, int, float) and isinstance(value, dict):
                spelled[field] = _decimal(value["value"], value["scale"])
            elif field in columns:
                spelled[field] = _by_schema(value, columns[field])
            elif kind.python in (Decimal, int) and isinstance(value, str):
                spelled[field] = _by_declaration(value, source, field)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"field {field!r} does not fit the type in its message") from None
    return spelled


def _columns(schema: Any) -> dict[str, Any]:
    try:
        rows = (
            [part for part in schema["fields"] if part["field"] in ("before", "after")]
            if schema
            else []
        )
        return {column["field"]: column for part in rows[-1:] for column in part["fields"]}
    except (KeyError, TypeError):
        raise InputError("the message's `schema` is not one of Kafka Connect's") from None


def _by_schema(value: Any, column: Mapping[str, Any]) -> Any:
    name = column.get("name", "").rpartition(".")[2]
    if name == "Decimal" and isinstance(value, str):
        return _decimal(value, int(column["parameters"]["scale"]))
    if name == "Date":
        return (EPOCH + timedelta(days=value)).date().isoformat()
    if name == "Bits":
        return int.from_bytes(base64.b64decode(value), "little")
    if match := re.fullmatch(r"(|Micro|Nano)Time(stamp)?", name):
        span = timedelta(microseconds=value * NANOSECONDS[match[1]] // 1000)
        return EPOCH + span if match[2] else time_text(span)
    return value


def _by_declaration(value: str, source: SourceSchema, field: str) -> Any:
    """Without a schema, only the job can say whether a decimal is in base64, and its scale."""
    kind, mode = source.types[field], source.options.decimals
    if mode == "text" or not BASE64.fullmatch(value):
        return value
    scale, is_number = 0 if kind.python is int else kind.scale, NUMBER.fullmatch(value)
    if mode == "base64" and scale is not None:
        return _decimal(value, scale)
    if is_number and not (scale or mode):
        return value
    if kind.scale is not None and not is_number:
        return _decimal(value, kind.scale)
    if scale is None:
        remedy = "declare the column's scale, as in decimal(2)"
    else:
        remedy = f"set `decimals: base64` or `decimals: text` on {source.name}"
    raise InputError(f"field {field!r}: {value[:40]!r} may be a number in base64; if so, {remedy}")


def _decimal(text: str, scale: int) -> Decimal:
    if len(text) > MAX_DIGITS:
        raise ValueError
    return Decimal(f"{int.from_bytes(base64.b64decode(text, validate=True), signed=True)}E{-scale}")
