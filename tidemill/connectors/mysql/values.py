"""One spelling of a column's value, whether it came from a SELECT or from the binlog."""

import ipaddress
import re
import socket
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime
from functools import lru_cache, partial
from typing import Any

from tidemill.formats.json import decode_json, encode_json
from tidemill.model.types import Type, short_float, time_text

INTEGERS = "tinyint", "smallint", "mediumint", "int", "bigint"
TEXTS = "char", "varchar", "tinytext", "text", "mediumtext", "longtext", "enum", "set"
BINARIES = "binary", "varbinary", "tinyblob", "blob", "mediumblob", "longblob"
AS_TEXT: dict[str, Callable[[bytes], object]] = {
    "uuid": lambda data: uuid.UUID(bytes=data),
    "inet4": ipaddress.IPv4Address,
    "inet6": lambda data: socket.inet_ntop(socket.AF_INET6, data),
}
"""MariaDB's own types, which are bytes in the binlog."""
FIELD_TYPES = dict.fromkeys((*INTEGERS, "year", "bit"), "int") | dict.fromkeys(BINARIES, "bytes")
FIELD_TYPES |= dict.fromkeys((*TEXTS, *AS_TEXT, "time"), "str")
FIELD_TYPES |= {"float": "float", "double": "float", "date": "date", "json": "json"}
FIELD_TYPES |= {"timestamp": "timestamp"}


def base_type(column_type: str) -> str:
    return re.split(r"[ (]", column_type)[0]


def field_type(column_type: str) -> str:
    base, numbers = base_type(column_type), [*map(int, re.findall(r"\d+", column_type)), 0, 0]
    if base == "decimal":
        return f"decimal({numbers[1]})"
    if base == "datetime":  # with the unit in which Debezium counts it
        return "timestamp(us)" if numbers[0] > 3 else "timestamp(ms)"
    return "bool" if column_type == "bit(1)" else FIELD_TYPES.get(base, "bytes")


@lru_cache(1024)
def reader(column_type: str, kind: Type) -> Callable[[Any], Any]:
    base = base_type(column_type)
    if base == "json" and kind.name != "json":
        raise ValueError("declare it as json, since its text is not the same in the binlog")
    if base not in FIELD_TYPES and base not in ("decimal", "datetime") and kind.python is not bytes:
        raise ValueError("declare it as bytes, or leave it out")
    if base in ("date", "datetime", "timestamp"):
        return partial(_moment, base == "timestamp", kind)
    if base in BINARIES and kind.python is not bytes:
        return _as_in_json
    if base == "float":
        return (
            short_float if kind.python is float else lambda value: _as_in_json(short_float(value))
        )
    if base == "double" and kind.python is not float:
        return _as_in_json
    if base == "time":
        return time_text
    if spell := AS_TEXT.get(base):
        return lambda value: str(spell(value)) if isinstance(value, bytes) else value
    return as_it_is


def as_it_is(value: Any) -> Any:
    return value


def _as_in_json(value: Any) -> Any:
    """For a field of another type than its column's. A file would spell the value so."""
    return decode_json(encode_json(value))


def _moment(is_utc: bool, kind: Type, value: Any) -> Any:
    if isinstance(value, str):  # it has a zero for its month or its day
        return None
    if kind.python is datetime and isinstance(value, datetime):
        return value.replace(tzinfo=UTC) if is_utc and not value.tzinfo else value
    if isinstance(value, datetime):
        return _as_in_json(value.replace(tzinfo=None))
    return value if kind.python is date else _as_in_json(value)
