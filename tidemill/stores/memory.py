"""A store in dictionaries, for tests."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from tidemill.stores.base import Cells, Sets, Store


class MemoryStore(Store):
    location = "memory"

    def __init__(self) -> None:
        self._tables: dict[str, dict[bytes, Cells]] = defaultdict(dict)
        self._tickets: dict[tuple[str, bytes], int] = {}
        self._last_ticket = 0
        self._lock = threading.Lock()

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        with self._lock:
            rows = self._tables[table]
            return {key: dict(rows[key]) for key in keys if rows.get(key)}

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        with self._lock:
            rows = self._tables[table]
            keys = [key for key in rows if rows[key] and start <= key and (not stop or key < stop)]
            return {key: dict(rows[key]) for key in sorted(keys)[:limit]}

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        with self._lock:
            for key, cells in rows.items():
                self._tables[table].setdefault(key, {}).update(cells)

    def delete(self, table: str, rows: Mapping[bytes, Collection[bytes]]) -> None:
        with self._lock:
            for key, names in rows.items():
                for name in names:
                    self._tables[table].get(key, {}).pop(name, None)

    def replace(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        with self._lock:
            for key, cells in rows.items():
                if ticket >= self._tickets.get((table, key), 0):
                    self._tickets[table, key] = ticket
                    self._tables[table][key] = dict(cells)

    def ticket(self, table: str) -> int:
        with self._lock:
            self._last_ticket = max(self._last_ticket + 2, int(time.time() * 500) * 2)
            return self._last_ticket

    def swap(self, table: str, key: bytes, name: bytes, old: bytes | None, new: bytes) -> bool:
        with self._lock:
            if is_same := self._tables[table].get(key, {}).get(name) == old:
                self._tables[table].setdefault(key, {})[name] = new
            return is_same

    def drop(self, table: str, holds_sets: bool = False) -> None:
        with self._lock:
            self._tables.pop(table, None)
            self._tickets = {row: at for row, at in self._tickets.items() if row[0] != table}

    def last_ticket(self, table: str) -> int:
        return self._last_ticket

    def compact(self, table: str, before: int) -> None:
        with self._lock:
            rows = self._tables[table]
            for key in [key for key in rows if not rows[key]]:
                if self._tickets.get((table, key), 0) < before:
                    del rows[key]
                    self._tickets.pop((table, key), None)

    def add(self, table: str, sets: Sets) -> None:
        MemoryStore.put(self, table, {key: dict.fromkeys(new, b"") for key, new in sets.items()})

    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        for key, cells in MemoryStore.get(self, table, keys).items():
            if members := sorted(member for member in cells if member > after)[:limit]:
                yield key, members

    def enter(self, table: str, sets: Sets, ticket: int) -> None:
        with self._lock:
            for key, new in sets.items():
                cells = self._tables[table].setdefault(key, {})
                cells |= {member: max(ticket.to_bytes(8), cells.get(member, b"")) for member in new}

    def withdraw(self, table: str, sets: Sets, ticket: int) -> None:
        with self._lock:
            for key in sets.keys() & self._tables[table].keys():
                cells = self._tables[table][key]
                for member in cells.keys() & sets[key]:
                    if cells[member] < ticket.to_bytes(8):
                        del cells[member]

    def sweep(self, table: str, prefix: bytes, ticket: int | None) -> None:
        with self._lock:
            sets = {k: list(c) for k, c in self._tables[table].items() if k.startswith(prefix)}
        MemoryStore.withdraw(self, table, sets, ticket or 1)
