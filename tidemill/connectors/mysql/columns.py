"""The binlog's encodings of values. Each decodes to what a SELECT of it gives in PyMySQL."""

import struct
from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache, partial
from typing import Any

from tidemill.formats.statements import chosen

TINY, SHORT, LONG, FLOAT, DOUBLE, NULL, OLD_TIMESTAMP, LONGLONG, INT24, DATE = range(1, 11)
OLD_TIME, OLD_DATETIME, YEAR, NEW_DATE, VARCHAR, BIT, TIMESTAMP, DATETIME, TIME = range(11, 20)
COMPRESSED_BLOB, COMPRESSED_VARCHAR, VECTOR, JSON, DECIMAL, ENUM, SET = (
    140,
    141,
    242,
    245,
    246,
    247,
    248,
)
BLOB, VAR_STRING, STRING, GEOMETRY = 252, 253, 254, 255
INT_BYTES = {TINY: 1, SHORT: 2, INT24: 3, LONG: 4, LONGLONG: 8}
FIXED_BYTES = INT_BYTES | {FLOAT: 4, DOUBLE: 8, NULL: 0, YEAR: 1, DATE: 3, NEW_DATE: 3}
FIXED_BYTES |= {OLD_TIME: 3, OLD_TIMESTAMP: 4, OLD_DATETIME: 8}
WHOLE_SECOND_BYTES = {TIMESTAMP: 4, DATETIME: 5, TIME: 3}
LARGE = {BLOB, COMPRESSED_BLOB, GEOMETRY, JSON, VECTOR}
DIGIT_BYTES = 0, 1, 1, 2, 2, 3, 3, 4, 4, 4
START = datetime(1970, 1, 1, tzinfo=UTC)

Decode = Callable[[bytes], Any]


class Column:
    """A column, as a table map describes it."""

    def __init__(self, type: int, meta: bytes) -> None:
        self.type, self.meta = type, meta
        self.name, self.is_unsigned, self.collation = "", False, 0
        self.members: list[bytes] = []
        self.capacity = int.from_bytes(meta, "little")
        if type == STRING:  # two bits of a long CHAR's size lie in the byte of its true type
            self.type, self.capacity = meta[0] | 0x30, (~meta[0] & 0x30) << 4 | meta[1]

    def sizes(self) -> tuple[int, int]:
        """Return the bytes of its length and 0, or if it has a fixed size, 0 and that."""
        kind, meta = self.type, self.meta
        if kind in LARGE:
            return meta[0], 0
        if kind in (VARCHAR, VAR_STRING, STRING, COMPRESSED_VARCHAR):
            return 1 + (self.capacity > 255), 0
        if kind in WHOLE_SECOND_BYTES:
            return 0, WHOLE_SECOND_BYTES[kind] + (meta[0] + 1) // 2
        if kind == DECIMAL:
            return 0, sum(DIGIT_BYTES[digits] for digits in _groups(*meta))
        if kind == BIT:
            return 0, meta[1] + bool(meta[0])
        return 0, meta[1] if kind in (ENUM, SET) else FIXED_BYTES[kind]

    def decoder(self, as_text: Decode | None) -> Decode:
        """`as_text` decodes its character set, if it has one."""
        kind = self.type
        if kind in INT_BYTES:
            return partial(int.from_bytes, byteorder="little", signed=not self.is_unsigned)
        if kind in (ENUM, SET):
            names = list(map(as_text or bytes.decode, self.members))
            if kind == SET:
                return lambda data: chosen(names, _little(data))
            return lambda data: names[number - 1] if (number := _little(data)) else ""
        if kind == STRING and not as_text:
            return lambda data: data.ljust(self.capacity, b"\0")  # the binlog trims it
        if kind in (VARCHAR, VAR_STRING, STRING, BLOB, GEOMETRY, VECTOR):
            return as_text or bytes
        return decimal_decoder(*self.meta) if kind == DECIMAL else PLAIN[kind]


@cache
def decimal_decoder(precision: int, scale: int) -> Decode:
    """Groups of nine digits. The first bit is set if it is positive; if not, all are flipped."""
    sizes = [(8 * DIGIT_BYTES[digits], 10**digits) for digits in _groups(precision, scale)]
    all_bits = sum(bits for bits, _ in sizes)
    sign_bit, exponent = 1 << all_bits - 1, f"E-{scale}"

    def decode(data: bytes) -> Decimal:
        packed, number, left = int.from_bytes(data), 0, all_bits
        sign = "+" if packed & sign_bit else "-"
        packed = (packed if packed & sign_bit else ~packed) & sign_bit - 1
        for bits, base in sizes:
            left -= bits
            number = number * base + (packed >> left & (1 << bits) - 1)
        return Decimal(f"{sign}{number}{exponent}")

    return decode


def calendar(packed: int, micros: int) -> tuple[int, int, int, int, int, int, int]:
    """Take a DATETIME's bits apart."""
    year, month = divmod(packed >> 22, 13)
    return year, month, packed >> 17 & 31, packed >> 12 & 31, packed >> 6 & 63, packed & 63, micros


def span(packed: int, micros: int) -> timedelta:
    """The same for a TIME that is not negative."""
    clock = {"hours": packed >> 12 & 1023, "minutes": packed >> 6 & 63, "seconds": packed & 63}
    return timedelta(microseconds=micros, **clock)


def _groups(precision: int, scale: int) -> list[int]:
    whole = precision - scale
    return list(filter(None, [whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9]))


def _little(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _micros(fraction: bytes) -> int:
    return int(int.from_bytes(fraction) * 100 ** (3 - len(fraction)))


def _valid(make: Callable[..., Any], *parts: int) -> Any:
    try:
        return make(*parts)
    except ValueError:
        return "0000-00-00"


def _date(data: bytes) -> Any:
    return _valid(date, (bits := _little(data)) >> 9, bits >> 5 & 15, bits & 31)


def _datetime(data: bytes) -> Any:
    return _valid(datetime, *calendar(int.from_bytes(data[:5]) - (1 << 39), _micros(data[5:])))


def _timestamp(seconds: int, micros: int = 0) -> Any:
    return START + timedelta(0, seconds, micros) if seconds or micros else "0000-00-00"


def _time(data: bytes) -> timedelta:
    """It is one signed number, its fraction included."""
    number, size = int.from_bytes(data) - (1 << 8 * len(data) - 1), len(data) - 3
    whole, fraction = divmod(abs(number), 1 << 8 * size)
    return span(whole, _micros(fraction.to_bytes(size))) * (-1 if number < 0 else 1)


def _old_time(data: bytes) -> timedelta:
    digits = abs(number := int.from_bytes(data, "little", signed=True))
    seconds = digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100
    return timedelta(seconds=-seconds if number < 0 else seconds)


def _old_datetime(data: bytes) -> Any:
    digits = f"{_little(data):014}"
    return _valid(datetime, int(digits[:4]), *(int(digits[at : at + 2]) for at in range(4, 14, 2)))


PLAIN: dict[int, Decode] = {
    FLOAT: lambda data: struct.unpack("<f", data)[0],
    DOUBLE: lambda data: struct.unpack("<d", data)[0],
    YEAR: lambda data: data[0] and data[0] + 1900,
    BIT: int.from_bytes,
    DATE: _date,
    NEW_DATE: _date,
    DATETIME: _datetime,
    TIMESTAMP: lambda data: _timestamp(int.from_bytes(data[:4]), _micros(data[4:])),
    TIME: _time,
    OLD_TIMESTAMP: lambda data: _timestamp(_little(data)),
    OLD_TIME: _old_time,
    OLD_DATETIME: _old_datetime,
}
