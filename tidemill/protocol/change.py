"""A change to one row of a source, and the version that orders it."""

import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from tidemill.errors import InputError
from tidemill.job.model import Source
from tidemill.schema import pack

Position = tuple[int, int, int]
"""A place in the upstream log: (binlog number, offset, row), or (0, LSN, 0)."""

_VERSION = struct.Struct(">HQQIQ")
VERSION_BYTES = _VERSION.size
# A snapshot's position is that of the first change it lacks, so a change beats any run there.
_AFTER_EVERY_RUN = (1 << 64) - 1
TOMBSTONE = b""


class Change(NamedTuple):
    source: str
    key: bytes
    version: bytes
    value: bytes
    """The packed record, or TOMBSTONE."""
    place: str


def upsert(source: Source, raw: Mapping[str, Any], version: bytes, place: str = "") -> Change:
    record = source.read(raw)
    try:
        return Change(source.name, source.key.of(record), version, pack(record), place)
    except (OverflowError, UnicodeError) as error:
        raise InputError(f"the record cannot be stored: {error}") from None


def delete(source: Source, raw: Mapping[str, Any], version: bytes, place: str = "") -> Change:
    return Change(source.name, source.key.of(raw), version, TOMBSTONE, place)


def version(epoch: int, position: Position, run: int = _AFTER_EVERY_RUN) -> bytes:
    """Return bytes that sort as the changes happened. Only a snapshot has a `run`."""
    try:
        return _VERSION.pack(epoch, *position, run)
    except struct.error:
        raise InputError(f"{position} is not a position in a log") from None


def split_version(version: bytes) -> tuple[int, Position]:
    epoch, number, offset, row, _ = _VERSION.unpack(version)
    return epoch, (number, offset, row)


def parse_position(text: str | int, versions: str) -> Position:
    """Read `mysql-bin.000007:4` or `16/B374D848`, as the job's `versions` asks, or a number."""
    text = str(text).strip()
    if versions == "binlog" and (match := re.fullmatch(r".*\.(\d+):(\d+)(?::(\d+))?", text)):
        return int(match[1]), int(match[2]), int(match[3] or 0)
    if versions == "lsn" and (
        match := re.fullmatch(r"([0-9A-F]{1,8})/([0-9A-F]{1,8})", text, re.I)
    ):
        return 0, int(match[1], 16) << 32 | int(match[2], 16), 0
    if re.fullmatch(r"\d{1,20}", text):
        return 0, int(text), 0
    example = "mysql-bin.000007:4" if versions == "binlog" else "16/B374D848"
    raise InputError(f"{text[:80]!r} is not a {versions} position, such as {example}")


def describe_position(position: Position) -> str:
    number, offset, _ = position
    return f"binlog {number}, offset {offset}" if number else str(offset)
