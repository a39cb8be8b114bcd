"""Read a table as the routes ask: by key, under a key, and in pages."""

import base64
import binascii
import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any

from tidemill.core.sink import replicas
from tidemill.model.errors import InputError, StoreError
from tidemill.model.records import Key, Record
from tidemill.model.schemas import END, ENTRIES, Table
from tidemill.model.times import END_OF_TIME, from_ms, parse_time, to_ms
from tidemill.operations.serve.service import Service
from tidemill.state.keys import after
from tidemill.state.rows import RowCodec, split_key
from tidemill.stores import Cells

Page = tuple[list[Record], str | None]
"""Some rows, and the cursor of the next page if there is one."""


def next_key(key: bytes) -> bytes:
    return key + b"\0"


class TableReader:
    """It asks the table's replica first, if it has one. The store answers what that cannot."""

    def __init__(self, service: Service, table: Table) -> None:
        self._service, self._table = service, table
        self._rows = RowCodec(table, service.state)
        self._replica = replicas(service.state, service.tuning, [table]).get(table.name)

    def get(self, texts: Sequence[str]) -> list[Record | None]:
        return self.get_values([values_of(self._table.key, text) for text in texts])

    def get_values(self, values: Sequence[Sequence[Any]]) -> list[Record | None]:
        keys = [self._rows.key(self._table.key.require(each)) for each in values]
        found = self._get(keys)
        return [self._rows.record(key, found[key]) if key in found else None for key in keys]

    def page(self, under: str | None, cursor: str | None, limit: int) -> Page:
        """Return rows in the order of their row keys."""
        start, stop = (b"", None) if under is None else self.range(under)
        rows = self._scan(max(start, resumed(cursor)), stop, limit + 1)
        return paged([(key, self._rows.record(key, rows[key])) for key in rows], limit)

    def search(self, starts: str, cursor: str | None, limit: int) -> Page:
        """Return the rows whose key begins with a text, in the order of their keys."""
        rows = islice(self.starting(starts, resumed(cursor), limit + 1), limit + 1)
        return paged([(key, self._rows.record(row, cells)) for key, row, cells in rows], limit)

    def starting(
        self, text: str, least: bytes, size: int, skip: Callable[[bytes], bytes] = next_key
    ) -> Iterator[tuple[bytes, bytes, Cells]]:
        """Yield each row's key without its salt, its row key and its cells, whatever the salts."""
        prefix = self.prefix(text)

        def within(salt: bytes) -> Iterator[tuple[bytes, bytes, Cells]]:
            stop = after(salt + prefix) if salt + prefix else None
            for row, cells in self.rows(salt + max(prefix, least), stop, size, skip):
                yield row[len(salt) :], row, cells

        return heapq.merge(*map(within, self._rows.salts or [b""]))

    def rows(
        self, start: bytes, stop: bytes | None, size: int, skip: Callable[[bytes], bytes] = next_key
    ) -> Iterator[tuple[bytes, Cells]]:
        """Scan in pages of this size. `skip` gives where to go on from a page's last key."""
        while stop is None or start < stop:
            yield from (page := self._scan(start, stop, size)).items()
            if len(page) < size:
                return
            start = skip(max(page))

    def prefix(self, text: str) -> bytes:
        """Spell typed text as row keys do, which matters where it ends in a time of day."""
        key, (before, bar, last) = self._table.key, text.rpartition("|")
        at = len(split_key(before.encode())) if bar else 0
        if at < len(key.fields) and re.search(r"[ a-z]|\d-\d", last):
            with suppress(InputError):
                if key.fields[at] == END:
                    last = str(parse_time(last))
                elif key.classes[at] is datetime and " " in last:
                    last = key.types[at].to_text(from_ms(parse_time(last))).decode()
        return (before + bar + last).encode()

    def range(self, under: str) -> tuple[bytes, bytes]:
        fields, parts = self._table.key.fields, split_key(under.encode())
        if len(parts) >= len(fields):
            raise InputError(f"give the first fields of ({', '.join(fields)}), but not all")
        key = Key(fields[: len(parts)], self._table.types)
        start = self._rows.start(key.decode(key.require(values_of(key, under, is_escaped=True))))
        return start, after(start)

    def _get(self, keys: list[bytes]) -> dict[bytes, Cells]:
        with suppress(StoreError):
            if self._replica:
                return self._replica.get(keys)
        return self._service.reach().store.get(self._table.name, keys)

    def _scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        with suppress(StoreError):
            if self._replica:
                return self._replica.scan(start, stop, limit)
        return self._service.reach().store.scan(self._table.name, start, stop, limit)


def values_of(key: Key, text: str, is_escaped: bool = False) -> list[str]:
    """A key of several fields is spelled as in a row key, with | between them."""
    if len(key.fields) == 1 and not is_escaped:
        return [text]
    return [part.decode() for part in split_key(text.encode())]


def paged(rows: list[tuple[bytes, Record]], limit: int) -> Page:
    """Take up to one row more than the limit, each with the key that a cursor would name."""
    cursor = base64.urlsafe_b64encode(rows[limit - 1][0]).decode() if len(rows) > limit else None
    return [record for _, record in rows[:limit]], cursor


def resumed(cursor: str | None) -> bytes:
    try:
        return next_key(base64.b64decode(cursor, "-_", validate=True)) if cursor else b""
    except (binascii.Error, ValueError):
        raise InputError("`after` takes the `next` of the page before") from None


def narrowed(
    table: Table, record: Record, newest: int | None, since: str | None, until: str | None
) -> Record:
    """Keep the newest entries of a row, or those with since <= time < until."""
    if not (newest or since or until):
        return record
    if table.entry and not (since or until):
        return record | {ENTRIES: record[ENTRIES][:newest]}
    if not (table.entry and table.time):
        raise InputError(
            f"{table.name} is not a `newest` table, so its rows have no entries by time"
        )
    low, high = _ms(since) if since else -END_OF_TIME, _ms(until) if until else END_OF_TIME
    entries = [each for each in record[ENTRIES] if low <= to_ms(each[table.time]) < high]
    return record | {ENTRIES: entries[:newest]}


def _ms(text: str) -> int:
    """An entry's time may be any number, and so may its bound."""
    return int(text) if re.fullmatch(r"[0-9]{1,30}", text) else parse_time(text)
