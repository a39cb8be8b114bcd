"""The binlog's events, as a server sends them to a replica."""

import io
import random
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import zstandard

from tidemill.model.errors import InputError

QUERY, ROTATE, FORMAT, XID, LOAD_QUERY, TABLE_MAP, HEARTBEAT = 2, 4, 15, 16, 18, 19, 27
XA_PREPARE, PARTIAL_UPDATE, PAYLOAD, MARIADB_GTID, COMPRESSED_QUERY = 38, 39, 40, 162, 165
ROWS = {23: "insert", 24: "update", 25: "delete", 30: "insert", 31: "update", 32: "delete"}
ROWS |= {PARTIAL_UPDATE: "update", 166: "insert", 167: "update", 168: "delete"}
WITH_EXTRA_DATA, COMPRESSED_ROWS = {30, 31, 32, PARTIAL_UPDATE}, {166, 167, 168}
WITHOUT_ROWS = {3, 5, 9, 11, 13, 14, 17, 28, 29, 33, 34, 35, 36, 37, 41, 42, 160, 161, 163, 164}
"""Such as GTIDs, checkpoints, and the variables of a statement."""
IGNORABLE = 0x80
HEADER = struct.Struct("<IBIIIH")
CHECKSUM_BYTES, COM_BINLOG_DUMP, ZSTD, UNCOMPRESSED = 4, 0x12, 0, 255
HEARTBEAT_NS = 50_000_000


class Event(NamedTuple):
    kind: int
    time_s: int
    flags: int
    body: bytes
    end: int
    """The offset after it."""


class Binlog:
    """It takes over a PyMySQL connection, which has no public way to read a stream of packets."""

    def __init__(self, connection: Any, file: str, offset: int, has_checksums: bool) -> None:
        self._connection, self._has_checksums, self.file = connection, has_checksums, file
        self._inner: Iterator[Event] = iter(())
        connection.query(
            "SET @master_binlog_checksum = @@global.binlog_checksum, @mariadb_slave_capability = 4,"
            " @source_binlog_checksum = @@global.binlog_checksum,"
            f" @master_heartbeat_period = {HEARTBEAT_NS}, @source_heartbeat_period = {HEARTBEAT_NS}"
        )
        replica_id = random.SystemRandom().randrange(1 << 30, 1 << 31)
        request = struct.pack("<IHI", offset, 0, replica_id) + file.encode()
        connection._execute_command(COM_BINLOG_DUMP, request)

    def read(self) -> Event:
        """An idle server sends heartbeats, so it never waits for long."""
        if event := next(self._inner, None):
            return event
        if (data := self._connection._read_packet().get_all_data())[0]:
            raise ConnectionError("the server is shutting down")
        time_s, kind, _, size, end, flags = HEADER.unpack_from(data, 1)
        if kind == FORMAT:
            self._has_checksums = data[-1 - CHECKSUM_BYTES] == 1
        body = data[1 + HEADER.size : -CHECKSUM_BYTES if self._has_checksums else None]
        if kind == ROTATE:
            self.file, end = body[8:].decode(), int.from_bytes(body[:8], "little")
        elif kind == PAYLOAD:
            self._inner = _unpacked(body, end - size, end)
            return self.read()
        return Event(kind, time_s, flags, body, end)

    def close(self) -> None:
        self._connection._force_close()


def statement(event: Event) -> tuple[str, str]:
    """Return a query's text, and its default database."""
    name_bytes, variable_bytes = struct.unpack_from("<BxxH", event.body, 8)
    at = (26 if event.kind == LOAD_QUERY else 13) + variable_bytes
    text = event.body[at + name_bytes + 1 :]
    text = inflated(text) if event.kind == COMPRESSED_QUERY else text
    return text.decode(errors="replace"), event.body[at : at + name_bytes].decode()


def inflated(data: bytes) -> bytes:
    """MariaDB's first byte says how many more hold the length."""
    return zlib.decompress(data[1 + (data[0] & 7) :])


def packed_int(data: bytes, at: int) -> tuple[int, int]:
    """Return a number of one to nine bytes, and the offset after it."""
    if (first := data[at]) < 251:
        return first, at + 1
    end = at + 1 + {252: 2, 253: 3, 254: 8}[first]
    return int.from_bytes(data[at + 1 : end], "little"), end


def _unpacked(payload: bytes, start: int, end: int) -> Iterator[Event]:
    """Yield the events of a compressed transaction. They have no offsets of their own."""
    at, method = 0, ZSTD
    while payload[at]:
        field, (size, at) = payload[at], packed_int(payload, at + 1)
        method = packed_int(payload, at)[0] if field == 2 else method
        at += size
    if method not in (ZSTD, UNCOMPRESSED):
        raise InputError(f"a transaction is compressed by the unknown method {method}")
    raw: Any = io.BytesIO(payload[at + 1 :])
    file = io.BufferedReader(
        zstandard.ZstdDecompressor().stream_reader(raw) if method == ZSTD else raw
    )
    while header := file.read(HEADER.size):
        time_s, kind, _, size, _, flags = HEADER.unpack(header)
        body = file.read(size - HEADER.size)
        yield Event(kind, time_s, flags, body, end if not file.peek(1) else start)
