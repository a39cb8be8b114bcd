"""A slot's stream of messages, and the rows in them."""

import select
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import psycopg
from psycopg import pq, sql

from tidemill.connectors.postgresql.values import Read
from tidemill.model.records import Record

DATA_HEADER = struct.Struct(">xQ16x")
STATUS = struct.Struct(">cQQQq?")
Y2K_MS = 946_684_800_000
NULL, UNCHANGED = b"nu"

Wanted = list[tuple[str, Read] | None]
"""For each column of a relation, its field and its reader, if it is declared."""


class Message(NamedTuple):
    lsn: int
    body: bytes
    """Empty for a keepalive, whose LSN is how far the server has decoded."""


class Replication:
    """It takes a connection over. It confirms nothing but what it is told to."""

    def __init__(
        self, connection: psycopg.Connection[Any], slot: str, publication: str, lsn: int
    ) -> None:
        self._connection, self._pq = connection, connection.pgconn
        names = sql.Identifier(publication).as_string().replace("'", "''")
        options = f"proto_version '1', publication_names '{names}'"
        start = (
            f"START_REPLICATION SLOT {slot} LOGICAL {lsn >> 32:X}/{lsn & 0xFFFFFFFF:X} ({options})"
        )
        self._check(self._pq.exec_(start.encode()))

    def read(self, timeout_s: float) -> Message | None:
        size, data = self._pq.get_copy_data(1)
        if not size:
            select.select([self._pq.socket], [], [], timeout_s)
            self._pq.consume_input()
            size, data = self._pq.get_copy_data(1)
        if size < 0:
            self._check(self._pq.get_result())
        if not size:
            return None
        if data[0] == ord("k"):
            return Message(int.from_bytes(data[1:9]), b"")
        return Message(DATA_HEADER.unpack_from(data)[0], bytes(data[DATA_HEADER.size :]))

    def confirm(self, lsn: int) -> None:
        """Let the server forget all before an LSN, unless that is 0. A keepalive answers."""
        self._pq.put_copy_data(STATUS.pack(b"r", lsn, lsn, lsn, 0, True))
        self._pq.flush()

    def close(self) -> None:
        """The server reads what was confirmed, and frees the slot, before it ends the copy."""
        with suppress(psycopg.Error):
            self._pq.put_copy_end()
            self._pq.flush()
            deadline = time.monotonic() + 1
            while time.monotonic() < deadline:
                self.read(0.05)
        self._connection.close()

    def _check(self, result: pq.abc.PGresult | None) -> None:
        if not result or result.status == pq.ExecStatus.COMMAND_OK:
            raise psycopg.OperationalError("the server has ended the stream")
        if result.status != pq.ExecStatus.COPY_BOTH:
            raise psycopg.errors.error_from_result(result)


def commit_time_ms(begin: bytes) -> int:
    return int.from_bytes(begin[9:17], signed=True) // 1000 + Y2K_MS


def end_of(commit: bytes) -> int:
    return int.from_bytes(commit[10:18])


def truncated(truncate: bytes) -> list[int]:
    return [int.from_bytes(truncate[at : at + 4]) for at in range(6, len(truncate), 4)]


def column_names(relation: bytes) -> Iterator[str]:
    at = relation.index(0, relation.index(0, 5) + 1) + 2
    count, at = int.from_bytes(relation[at : at + 2]), at + 2
    for _ in range(count):
        end = relation.index(0, at + 1)
        yield relation[at + 1 : end].decode()
        at = end + 9


def row(wanted: Wanted, data: bytes, at: int) -> tuple[Record, int]:
    """Read the tuple after its letter. A large value that has not changed is left out."""
    record: Record = {}
    at += 3
    for column in wanted:
        if (kind := data[at]) in (NULL, UNCHANGED):
            at += 1
            if column and kind == NULL:
                record[column[0]] = None
            continue
        start = at + 5
        at = start + int.from_bytes(data[at + 1 : start])
        if column:
            record[column[0]] = column[1](data[start:at].decode())
    return record, at
