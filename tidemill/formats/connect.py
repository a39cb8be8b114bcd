"""Debezium's encodings of values: by Kafka Connect's schema, or without one by the job's types."""

import base64
import logging
import re
from collections.abc import Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from typing import Any

from tidemill.formats.lines import folded
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import EPOCH, MAX_DIGITS, infinity, time_text

BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:[A-Za-z0-9+/]{2}|[A-Za-z0-9+/]=|==)")
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
NANOSECONDS = {"": 10**6, "Micro": 10**3, "Nano": 1}
MOST_MICROS_IN_TIME = 839 * 3600 * 10**6

log = logging.getLogger("tidemill")


def spell(
    schema: Any, connector: object, source: SourceSchema, row: Mapping[str, Any]
) -> Mapping[str, Any]:
    columns, spelled = _columns(schema), dict(row)
    if source.aliases:
        columns = {folded(source.aliases.get(name, name)): each for name, each in columns.items()}
    for field, kind in source.types.items():
        if (value := row.get(field)) is None:
            continue
        try:
            if kind.python in (Decimal, int, float) and isinstance(value, dict):
                spelled[field] = _decimal(value["value"], value["scale"])
            elif isinstance(value, dict) and "wkb" in value and kind.python in (bytes, str):
                spelled[field] = _geometry(value, field, is_mysql=connector == "mysql")
            elif folded(field) in columns:
                spelled[field] = by_schema(value, columns[folded(field)])
            elif source.options.encodings.get(field) == "bit" and isinstance(value, str):
                spelled[field] = _bits(value)
            elif kind.python in (Decimal, int) and isinstance(value, str):
                spelled[field] = _by_declaration(value, source, field)
            elif kind.python is str and type(value) is int:
                spelled[field] = _time_or_number(value, source, field, connector)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"field {field!r} does not fit the type in its message") from None
        may_be_zero = connector == "mysql" and kind.python in (date, datetime) and value == 0
        if may_be_zero and "epoch_is_null" not in source.options.model_fields_set:
            _warn_once(
                f"{source.name}.{field} is 1970-01-01, as which Debezium also sends a zero date: "
                "set `epoch_is_null` on the source, to true or false"
            )
    return spelled


def by_schema(value: Any, column: Mapping[str, Any]) -> Any:
    name = column.get("name", "").rpartition(".")[2]
    if value is None:
        return None
    if column.get("type") == "array":
        return [_as_json(by_schema(each, column["items"])) for each in value]
    if name == "VariableScaleDecimal":
        return _decimal(value["value"], value["scale"])
    if name == "Decimal" and isinstance(value, str):
        return _decimal(value, int(column["parameters"]["scale"]))
    if name == "Bits":
        return _bits(value)
    if name.endswith(("Date", "Timestamp")) and (sign := infinity(value, name == "Date")):
        return "infinity" if sign > 0 else "-infinity"
    if name == "Date":
        return (EPOCH + timedelta(days=value)).date().isoformat()
    if match := re.fullmatch(r"(|Micro|Nano)Time(stamp)?", name):
        span = timedelta(microseconds=value * NANOSECONDS[match[1]] // 1000)
        return (EPOCH + span).replace(tzinfo=None) if match[2] else time_text(span)
    return value


def _geometry(value: Mapping[str, Any], field: str, is_mysql: bool) -> bytes:
    """As MySQL stores it."""
    if not is_mysql:
        raise InputError(f"field {field!r} is a geometry: declare it as json, or leave it out")
    return int(value["srid"] or 0).to_bytes(4, "little") + base64.b64decode(value["wkb"])


def _as_json(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else value


def _columns(schema: Any) -> dict[str, Any]:
    try:
        parts = schema["fields"] if schema else []
        rows = [part for part in parts if part["field"] in ("before", "after")]
        return {folded(column["field"]): column for part in rows[-1:] for column in part["fields"]}
    except (AttributeError, KeyError, TypeError):
        raise InputError("the message's `schema` is not one of Kafka Connect's") from None


def _time_or_number(value: int, source: SourceSchema, field: str, connector: object) -> Any:
    """A TIME column comes as microseconds, and looks just like a BIGINT that is read as text."""
    encoding = source.options.encodings.get(field)
    if not encoding and connector and "time" in field.lower() and abs(value) < MOST_MICROS_IN_TIME:
        remedy = f"set `encodings: {{{field}: time}}` on {source.name}, or `number`"
        if value % 10**6:
            raise InputError(f"field {field!r} may be a TIME in microseconds: {remedy}")
        _warn_once(f"{source.name}.{field} is taken for a TIME, being whole seconds: {remedy}")
        encoding = "time"
    return time_text(timedelta(microseconds=value)) if encoding == "time" else value


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _bits(text: str) -> int:
    return int.from_bytes(base64.b64decode(text, validate=True), "little")


def _by_declaration(value: str, source: SourceSchema, field: str) -> Any:
    """Without a schema, only the job can say whether a decimal is in base64, and its scale."""
    kind, mode = source.types[field], source.options.decimals
    if mode == "text" or not BASE64.fullmatch(value):
        return value
    scale, is_number = 0 if kind.python is int else kind.scale, NUMBER.fullmatch(value)
    if mode == "base64" and scale is not None:
        is_told = kind.python is not int or field in source.options.encodings
        if not is_told and _decimal(value, 0) != _bits(value) and len(value) <= 12:
            _warn_once(
                f"{source.name}.{field} is read as a number in base64. If it is a BIT column, set "
                f"`encodings: {{{field}: bit}}` on the source, and if not, `number`"
            )
        return _decimal(value, scale)
    if is_number and not (scale or mode):
        return value
    if kind.scale is not None and not is_number:
        return _decimal(value, kind.scale)
    if scale is None:
        remedy = "declare the column's scale, as in decimal(2)"
    else:
        remedy = f"set `decimals: base64` or `decimals: text` on {source.name}"
        remedy += f", or for a BIT column `encodings: {{{field}: bit}}`" * (kind.python is int)
    raise InputError(f"field {field!r}: {value[:40]!r} may be a number in base64; if so, {remedy}")


def _decimal(text: str, scale: int) -> Decimal:
    if len(text) > MAX_DIGITS:
        raise ValueError
    return Decimal(f"{int.from_bytes(base64.b64decode(text, validate=True), signed=True)}E{-scale}")
