"""MySQL's binary JSON, as text that means what a SELECT's does."""

import base64
import struct
from typing import Any

from tidemill.connectors.mysql import columns
from tidemill.formats.json import encode_json

SMALL_OBJECT, LARGE_OBJECT, SMALL_ARRAY, LARGE_ARRAY, LITERAL, STRING = 0, 1, 2, 3, 4, 12
NUMBERS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q", 11: "<d"}
LITERALS = None, True, False


def json_text(data: bytes) -> str:
    return encode_json(_value(data[0], data, 1) if data else None).decode()


def _value(kind: int, data: bytes, at: int) -> Any:
    if kind <= LARGE_ARRAY:
        return _container(kind, data, at)
    if kind == LITERAL:
        return LITERALS[data[at]]
    if kind in NUMBERS:
        return struct.unpack_from(NUMBERS[kind], data, at)[0]
    return (
        _counted(data, at).decode() if kind == STRING else _opaque(data[at], _counted(data, at + 1))
    )


def _container(kind: int, data: bytes, start: int) -> Any:
    """A count and a size, an entry for each key, and one for each value, which may hold it."""
    width, is_object = 4 if kind in (LARGE_OBJECT, LARGE_ARRAY) else 2, kind <= LARGE_OBJECT

    def number(at: int, size: int = width) -> int:
        return int.from_bytes(data[at : at + size], "little")

    count, at, keys, values = number(start), start + 2 * width, [], []
    for _ in range(count if is_object else 0):
        first = start + number(at)
        keys.append(data[first : first + number(at + width, 2)].decode())
        at += width + 2
    for _ in range(count):
        inner = data[at]
        is_inline = inner == LITERAL or (
            inner in NUMBERS and struct.calcsize(NUMBERS[inner]) <= width
        )
        values.append(_value(inner, data, at + 1 if is_inline else start + number(at + 1)))
        at += 1 + width
    return dict(zip(keys, values, strict=True)) if is_object else values


def _counted(data: bytes, at: int) -> bytes:
    size = shift = 0
    while True:
        size, shift, at = size | (data[at] & 0x7F) << shift, shift + 7, at + 1
        if data[at - 1] < 0x80:
            return data[at : at + size]


def _opaque(column_type: int, data: bytes) -> Any:
    """A value of one of SQL's own types."""
    if column_type == columns.DECIMAL:
        return columns.decimal_decoder(data[0], data[1])(data[2:])
    if column_type not in (
        columns.DATE,
        columns.OLD_TIME,
        columns.OLD_DATETIME,
        columns.OLD_TIMESTAMP,
    ):
        return f"base64:type{column_type}:{base64.encodebytes(data).decode().rstrip()}"
    number = int.from_bytes(data, "little", signed=True)
    whole, micros = divmod(abs(number), 1 << 24)
    if column_type == columns.OLD_TIME:
        sign, clock = "-" if number < 0 else "", (whole >> 12 & 1023, whole >> 6 & 63, whole & 63)
        return "{}{:02}:{:02}:{:02}.{:06}".format(sign, *clock, micros)
    text = "{:04}-{:02}-{:02} {:02}:{:02}:{:02}.{:06}".format(*columns.calendar(whole, micros))
    return text[:10] if column_type == columns.DATE else text
