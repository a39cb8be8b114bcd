"""A change to one row of a source, and the version that orders it."""

import hashlib
import re
import struct
import zlib
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_RECORD_BYTES, TOO_LARGE
from tidemill.model.records import pack
from tidemill.model.schemas import EVENT_ID, SourceSchema
from tidemill.model.times import END_OF_TIME, from_ms, time_text, to_ms
from tidemill.model.types import EPOCH, TYPES

Position = tuple[int, int, int]
"""A place in the upstream log: (binlog number, offset, row), (0, LSN, 0) or (ms, message, row)."""

EXAMPLES = {"binlog": "mysql-bin.000007:4", "lsn": "16/B374D848", "time": "2020-07-17T10:00:00Z"}

_VERSION = struct.Struct(">HQQIQ")
VERSION_BYTES = _VERSION.size
TAG, NO_TAG = slice(2, 4), bytes(2)
"""Two bytes that no position needs. They tell the upstreams of one source apart."""
_UNTAGGED = (1 << 48) - 1
# A snapshot's position is that of the first change it lacks, so a change beats any run there.
AFTER_EVERY_RUN = (1 << 64) - 1
TOOLS_SNAPSHOT = AFTER_EVERY_RUN - 2
"""The run of a row that a capture tool read, and did not see change."""
BEFORE_MESSAGE = AFTER_EVERY_RUN - 1
"""That of a tombstone, which borrows the position of the message after it."""
CASCADES = TOOLS_SNAPSHOT - 2
"""Each foreign key has one a little below this."""
BACKFILLS = 1 << 63
"""With a ticket added, the run of a backfill's rows."""
LAST_ROW = (1 << 32) - 1
TOMBSTONE = b""
PARTIAL = b"\xc1"
"""Begins a value that holds only some fields. No packed record begins with it."""
CONDITIONAL = PARTIAL * 2
"""Begins a change by a foreign key, which counts only if the row still names that parent."""
CONDITION = "\0"
"""Its entry for that parent's key, and for whether the row is deleted."""
SHARD = ""
"""In a source that gathers tables, the entry that names a value's table. Alone, it is a delete."""
GUESSED = "\1"
"""The entry that lists the fields whose values are a snapshot's, and not this change's own."""
EVERY_KEY = b""
"""The key of a truncate, or of a cascade."""

_entries = msgspec.msgpack.Decoder(dict[str, msgspec.Raw]).decode


class Version(NamedTuple):
    """What orders the changes to one row. Packed, it sorts as its parts do."""

    epoch: int
    position: Position
    run: int
    """The ticket of the dump that loaded the row, or AFTER_EVERY_RUN for a change from a log."""


class Change(msgspec.Struct, frozen=True, array_like=True, gc=False, omit_defaults=True):
    source: str
    key: bytes
    version: bytes
    value: bytes
    """The packed record, or TOMBSTONE."""
    place: str
    """Where it was read, for messages: a file and line, or a partition and offset."""
    replaces: bytes = b""
    """The lowest version that `collapse` has left out for its sake."""
    time_ms: int | None = None
    before: bytes = b""
    """For a source that keeps history: when it was committed, and the record that it replaced."""


class Changes(list[Change]):
    """On its way to another process. MessagePack takes half the time that pickle would."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack_changes, (pack(list(self)),)


def _unpack_changes(data: bytes) -> list[Change]:
    return msgspec.msgpack.decode(data, type=list[Change])


def keyed(source: SourceSchema, raw: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """Return a row's packed key and its packed record."""
    if (value := source.pack_plain(raw)) and len(value) <= MAX_RECORD_BYTES:
        return source.key.of(raw), value
    record = source.read(raw)
    return source.key.of(record), _packed(record)


def upsert(source: SourceSchema, raw: Mapping[str, Any], version: bytes, place: str = "") -> Change:
    key, value = keyed(source, raw)
    return Change(source.name, key, version, value, place)


def patch(source: SourceSchema, raw: Mapping[str, Any], version: bytes, place: str = "") -> Change:
    """Change the fields that `raw` has, and keep the others."""
    record = {field: value for field, value in source.read(raw).items() if field in raw}
    return Change(source.name, source.key.of(record), version, PARTIAL + _packed(record), place)


def event(
    source: SourceSchema, raw: Mapping[str, Any], epoch: int, place: str = "", arrived_ms: int = 0
) -> Change:
    """Of two events with one id, the first to arrive has the higher version."""
    options, record = source.options, source.read(raw)
    if (time := record[options.time or ""]) is None:
        raise InputError(f"the event lacks its time, {options.time!r}")
    if not (options.id or ((options.pairs or options.pattern) and record[EVENT_ID])):
        content = [record[field] for field in source.declared if field != options.arrived]
        record[EVENT_ID] = hashlib.blake2b(_packed({"": content}), digest_size=16).hexdigest()
    if options.arrived and record[options.arrived] is None:
        ms = arrived_ms or to_ms(time)
        record[options.arrived] = ms if source.types[options.arrived].python is int else from_ms(ms)
    happened, arrived = source.times(record)
    if not (0 <= happened < END_OF_TIME and 0 <= arrived < END_OF_TIME):
        raise InputError("an event's times lie between 1970 and 9999; an int counts milliseconds")
    value = _packed(record)
    at = _VERSION.pack(epoch, END_OF_TIME - arrived, 0, zlib.crc32(value), AFTER_EVERY_RUN)
    return Change(source.name, source.key.of(record), at, value, place)


def arrival(change: Change) -> int:
    """Return when an event arrived."""
    return END_OF_TIME - split_version(change.version).position[0]


def ticket_version(epoch: int, ticket: int, expires: bool = False) -> bytes:
    """The version of a row that no log orders. An expiry beats all repeats of its event."""
    return version(epoch, (END_OF_TIME + 1 if expires else 0, ticket, 0))


def _packed(record: Mapping[str, Any]) -> bytes:
    try:
        value = pack(record)
    except (OverflowError, UnicodeError) as error:
        raise InputError(f"the record cannot be stored: {error}") from None
    if len(value) > MAX_RECORD_BYTES:
        raise InputError(TOO_LARGE)
    return value


def delete(source: SourceSchema, raw: Mapping[str, Any], version: bytes, place: str = "") -> Change:
    return Change(source.name, source.key.of(raw), version, TOMBSTONE, place)


def from_shard(value: bytes, shard: str) -> bytes:
    packed = value.removeprefix(PARTIAL)
    fields = _entries(packed) if packed else {}
    return value[: len(value) - len(packed)] + pack(fields | {SHARD: shard})


def collapse(changes: Iterable[Change], spared: Container[str] = ()) -> list[Change]:
    """Leave out each change that a later one replaces. The rest come by row, oldest first.

    All changes of the `spared` sources stay.
    """
    kept: list[Change] = []
    ordered = list(changes)
    for field in "version", "key", "source":  # quicker than one sort by all three
        ordered.sort(key=attrgetter(field))
    for change in ordered:
        if not (change.value.startswith(PARTIAL) or change.source in spared):
            while kept and kept[-1].key == change.key and kept[-1].source == change.source:
                older = kept.pop()
                lowest = older.replaces or older.version
                change = msgspec.structs.replace(change, replaces=lowest)
        kept.append(change)
    return kept


def version(epoch: int, position: Position, run: int = AFTER_EVERY_RUN) -> bytes:
    """Return bytes that sort as the changes happened. Only a snapshot has a `run`."""
    try:
        return _VERSION.pack(epoch, *position, run)
    except struct.error:
        raise InputError(f"{position} is not a position in a log") from None


def just_above(version: bytes) -> bytes:
    """Return the version of a dump's record that was replayed. Runs are even, so no dump has it."""
    return version and (int.from_bytes(version) | 1).to_bytes(len(version))


def floorless(packed: bytes) -> bytes:
    """Return a version in the same order, which counts even where no floor has reached its dump."""
    *head, run = _VERSION.unpack(packed)
    return _VERSION.pack(*head, run if run >> 56 else run | 1 << 56)


def just_below(version: bytes) -> bytes:
    return (int.from_bytes(version) - 1).to_bytes(len(version))


def just_before(position: Position) -> Position:
    """Return one that lies above every earlier change, and below a snapshot at this position."""
    number, offset, row = position
    if row:
        return number, offset, row - 1
    return (number, offset - 1, LAST_ROW) if offset else (number - 1, (1 << 64) - 1, LAST_ROW)


def position_of(version: bytes) -> Position:
    _, number, offset, row, _ = _VERSION.unpack(version)
    return number & _UNTAGGED, offset, row


def split_version(version: bytes) -> Version:
    epoch, *_, run = _VERSION.unpack(version)
    return Version(epoch, position_of(version), run)


def parse_position(text: str | int, kind: str) -> Position:
    """Read a position of the kind that the job's `versions` asks for, or a plain number."""
    counter, text = isinstance(text, int) or kind != "time", str(text).strip()
    if kind == "time":
        with suppress(ValueError, OverflowError):
            if (moment := TYPES["timestamp"].convert(text)) and moment > EPOCH:
                return (moment - EPOCH) // timedelta(milliseconds=1), 0, 0
    if kind == "binlog" and (match := re.fullmatch(r".*\.(\d+):(\d+)(?::(\d+))?", text)):
        return int(match[1]), int(match[2]), int(match[3] or 0)
    if kind == "lsn" and (match := re.fullmatch(r"([0-9A-F]{1,8})/([0-9A-F]{1,8})", text, re.I)):
        return 0, int(match[1], 16) << 32 | int(match[2], 16), 0
    if text == "0" or (counter and re.fullmatch(r"\d{1,20}", text)):
        return 0, int(text), 0
    raise InputError(f"{text[:80]!r} is not a {kind} position, such as {EXAMPLES[kind]}")


def describe_position(position: Position, kind: str) -> str:
    number, offset, _ = position
    if number and kind == "time":
        return time_text(number)
    return f"binlog {number}, offset {offset}" if number else str(offset)
