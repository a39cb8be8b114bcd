"""One spelling of a column's value, whether it came from a SELECT or from the binlog."""

import re
import struct
from datetime import datetime, timedelta
from typing import Any

from tidemill.formats.json import decode_json, encode_json
from tidemill.model.types import time_text

ZERO_IN_DATE = re.compile(r"0000-|\d{4}-00-|\d{4}-\d\d-00")


def spell(value: Any, column_type: str) -> Any:
    kind, _, arguments = column_type.partition("(")
    if value is None:
        return None
    match kind.partition(" ")[0]:
        case "bit":
            return int(value, 2) if isinstance(value, str) else int.from_bytes(value)
        case "set" if isinstance(value, set):
            members = re.findall(r"'((?:[^']|'')*)'", arguments)
            return ",".join(name for m in members if (name := m.replace("''", "'")) in value)
        case "float":
            return _shortest(value)
        case "binary" if isinstance(value, bytes):
            return value.ljust(int(arguments.partition(")")[0]), b"\0")  # the binlog trims it
        case "year" if value == 1900:
            return 0
        case "timestamp" if value == datetime(1970, 1, 1):
            return None  # how the binlog spells 0000-00-00
        case "date" | "datetime" | "timestamp" if ZERO_IN_DATE.match(str(value)):
            return None
        case "time" if isinstance(value, timedelta):
            return time_text(value)
    return value


def as_read(value: Any) -> Any:
    """Return what a snapshot's value becomes on its way through JSON, so both convert alike."""
    return value if value is None or type(value) in (int, str) else decode_json(encode_json(value))


def json_text(value: Any) -> str:
    """Spell what the binlog reader made of MySQL's binary JSON, whose strings are bytes."""

    def decoded(node: Any) -> Any:
        if isinstance(node, dict):
            return {decoded(key): decoded(inner) for key, inner in node.items()}
        if isinstance(node, list):
            return list(map(decoded, node))
        return node.decode() if isinstance(node, bytes) else node

    return encode_json(decoded(value)).decode()


def _shortest(value: float) -> float:
    """A FLOAT of 1.1 arrives as 1.100000023841858."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(
        (
            c
            for c in candidates
            if abs(c) < 3.4e38 and struct.pack("f", c) == struct.pack("f", value)
        ),
        value,
    )
