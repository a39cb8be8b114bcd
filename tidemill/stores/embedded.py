"""The default store: an LMDB folder, which any number of processes on one machine can share."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tidemill.stores.base import Cells, Sets, Store
from tidemill.stores.database import Database

T = TypeVar("T")
COMPACTED_AT_ONCE = 10_000

# A row is stored as (ticket, cells). One that `replace` removed stays, to turn older tickets away.
_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(tuple[int, Cells]).decode
_head = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw]).decode

# An entry is its member and then its ticket.
TICKET_BYTES = 8
MEMBER, TICKET = slice(-TICKET_BYTES), slice(-TICKET_BYTES, None)

_databases: dict[Path, Database] = {}
_databases_lock = threading.Lock()


class EmbeddedStore(Store):
    def __init__(self, location: str) -> None:
        folder = Path(location).expanduser().resolve()
        self.location = str(folder)
        with _databases_lock:
            self._database = _databases.setdefault(folder, Database(folder))
            self._database.users += 1

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        found = self._read(table, lambda cursor: cursor.getmulti(sorted(keys))) or ()
        return {key: cells for key, value in found if (cells := _unpack(value)[1])}

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        def read(cursor: Any) -> dict[bytes, Cells]:
            rows: dict[bytes, Cells] = {}
            for key, value in cursor if cursor.set_range(start) else ():
                if len(rows) == limit or (stop and key >= stop):
                    break
                if cells := _unpack(value)[1]:
                    rows[key] = cells
            return rows

        return self._read(table, read) or {}

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        # There is one writer at a time, so all that can be done is done before the transaction.
        packed = {key: _pack((0, rows[key])) for key in sorted(rows)}

        def write(cursor: Any) -> None:
            if old := cursor.getmulti(packed):
                cursor.putmulti([(k, _pack((0, _unpack(v)[1] | rows[k]))) for k, v in old])
            if len(old) < len(packed):
                cursor.putmulti(packed.items(), overwrite=False)

        self._write(table, write, rows)

    def delete(self, table: str, rows: Mapping[bytes, Collection[bytes]]) -> None:
        def write(cursor: Any) -> None:
            kept = []
            for key, value in cursor.getmulti(keys):
                cells = _unpack(value)[1]
                for name in rows[key]:
                    cells.pop(name, None)
                if cells:
                    kept.append((key, _pack((0, cells))))
                else:
                    cursor.pop(key)
            cursor.putmulti(kept)

        keys = sorted(rows)
        self._write(table, write, rows)

    def replace(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        packed = {key: _pack((ticket, rows[key])) for key in sorted(rows)}

        def write(cursor: Any) -> None:
            newer = {key for key, old in cursor.getmulti(packed) if _head(old)[0] > ticket}
            cursor.putmulti([item for item in packed.items() if item[0] not in newer])

        self._write(table, write, rows)

    def ticket(self, table: str) -> int:
        def advance(cursor: Any) -> int:
            last = _unpack(cursor.value())[0] if cursor.set_key(b"ticket") else 0
            ticket = max(last + 2, int(time.time() * 500) * 2)
            cursor.put(b"ticket", _pack((ticket, {})))
            return ticket

        ticket = self._database.run(table, advance, write=True, sets=False)
        assert ticket
        return ticket

    def swap(self, table: str, key: bytes, name: bytes, old: bytes | None, new: bytes) -> bool:
        def write(cursor: Any) -> bool:
            cells = _unpack(cursor.value())[1] if cursor.set_key(key) else {}
            return bool(cells.get(name) == old and cursor.put(key, _pack((0, cells | {name: new}))))

        return bool(self._database.run(table, write, write=True, sets=False))

    def last_ticket(self, table: str) -> int:
        found = self._read(table, lambda cursor: cursor.get(b"ticket"))
        return _head(found)[0] if found else 0

    def add(self, table: str, sets: Sets) -> None:
        pairs = [(key, member) for key in sorted(sets) for member in sets[key]]
        # Without dupdata a known member is left alone, so its page is not written again.
        self._write(table, lambda cursor: cursor.putmulti(pairs, dupdata=False), pairs, sets=True)

    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        def read(key: bytes, cursor: Any) -> list[bytes]:
            found = cursor.set_range_dup(key, after + b"\0") if after else cursor.set_key(key)
            return list(islice(cursor.iternext_dup(), limit)) if found else []

        for key in keys:
            if members := self._read(table, partial(read, key), sets=True):
                yield key, members

    def enter(self, table: str, sets: Sets, ticket: int) -> None:
        ending = ticket.to_bytes(TICKET_BYTES)
        pairs = [(key, member + ending) for key in sorted(sets) for member in sorted(sets[key])]

        def write(cursor: Any) -> None:
            later = _withdraw(cursor, sets, ending)
            new = [(key, entry) for key, entry in pairs if (key, entry[MEMBER]) not in later]
            cursor.putmulti(new)

        self._write(table, write, pairs, sets=True)

    def entries(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        for key, found in self.members(table, keys, limit, after and after + b"\xff"):
            yield key, [entry[MEMBER] for entry in found]

    def withdraw(self, table: str, sets: Sets, ticket: int) -> None:
        ending = ticket.to_bytes(TICKET_BYTES)
        self._write(table, lambda cursor: _withdraw(cursor, sets, ending), sets, sets=True)

    def sweep(self, table: str, prefix: bytes, ticket: int | None) -> None:
        ending = ticket and ticket.to_bytes(TICKET_BYTES)

        def sweep_some(key: bytes, entry: bytes, cursor: Any) -> tuple[bytes, bytes] | None:
            is_found = entry and cursor.set_range_dup(key, entry + b"\0")
            if not (is_found or cursor.set_range(key + b"\0" if entry else key)):
                return None
            page = [
                pair for pair in islice(cursor, COMPACTED_AT_ONCE) if pair[0].startswith(prefix)
            ]
            for key, entry in page:
                if (not ending or entry[TICKET] < ending) and cursor.set_key_dup(key, entry):
                    cursor.delete()
            return page[-1] if len(page) == COMPACTED_AT_ONCE else None

        last: tuple[bytes, bytes] | None = prefix, b""
        while last:
            last = self._database.run(table, partial(sweep_some, *last), write=True, sets=True)

    def set_keys(self, table: str) -> Iterator[bytes]:
        def read(start: bytes, cursor: Any) -> list[bytes]:
            return list(islice(cursor.iternext_nodup(), 1000)) if cursor.set_range(start) else []

        start = b""
        while keys := self._read(table, partial(read, start), sets=True):
            yield from keys
            start = keys[-1] + b"\0"

    def drop(self, table: str, holds_sets: bool = False) -> None:
        """It is only emptied, since other processes may have it open."""

        def delete_some(cursor: Any) -> bool:
            return all(cursor.first() and cursor.delete(True) for _ in range(COMPACTED_AT_ONCE))

        while self._database.run(table, delete_some, write=True, sets=holds_sets):
            pass

    def compact(self, table: str, before: int) -> None:
        def sweep(start: bytes, cursor: Any) -> bytes:
            page = list(islice(cursor, COMPACTED_AT_ONCE)) if cursor.set_range(start) else []
            for key, value in page:
                ticket, cells = _head(value)
                if ticket < before and bytes(cells) == _pack({}):
                    cursor.pop(key)
            return page[-1][0] + b"\0" if page else b""

        start = self._read(table, lambda cursor: cursor.first() and cursor.key())
        while start:
            start = self._database.run(table, partial(sweep, start), write=True, sets=False)

    def removed(self, table: str) -> Iterator[bytes]:
        def read(start: bytes, cursor: Any) -> list[tuple[bytes, bytes]]:
            return list(islice(cursor, 1000)) if cursor.set_range(start) else []

        start = b""
        while page := self._read(table, partial(read, start)):
            yield from (key for key, value in page if bytes(_head(value)[1]) == _pack({}))
            start = page[-1][0] + b"\0"

    def close(self) -> None:
        with _databases_lock:
            self._database.users -= 1
            if self._database.users <= 0:
                self._database.close()

    def _read(self, table: str, action: Callable[[Any], T], sets: bool = False) -> T | None:
        return self._database.run(table, action, write=False, sets=sets)

    def _write(
        self, table: str, action: Callable[[Any], object], work: Collection[Any], sets: bool = False
    ) -> None:
        if work:
            self._database.run(table, action, write=True, sets=sets)


def _withdraw(cursor: Any, sets: Sets, ticket: bytes) -> set[tuple[bytes, bytes]]:
    """Return each (key, member) that stays, since its ticket is not below this one."""
    later = set()
    for key in filter(cursor.set_key, sorted(sets)):
        for member in sets[key]:
            if cursor.set_range_dup(key, member) and (entry := cursor.value())[MEMBER] == member:
                if entry[TICKET] < ticket:
                    cursor.delete()
                else:
                    later.add((key, member))
    return later
