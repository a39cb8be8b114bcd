"""Stores for working rows out without writing anything."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from tidemill.protocol.mirror import PREFIX_BYTES, Mirror
from tidemill.protocol.state import STAMP_BYTES, State
from tidemill.stores import Cells, Store


class ReadOnly(Store):
    def __init__(self, store: Store) -> None:
        self.location, self._store = store.location, store

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        return self._store.get(table, keys)

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        return self._store.scan(table, start, stop, limit)

    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        return self._store.members(table, keys, limit, after)

    def add(self, table: str, sets: Mapping[bytes, Collection[bytes]]) -> None:
        """Links matter only to rows that are written."""

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        if rows:
            self.replace()

    def replace(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError("this store is read only")

    delete = ticket = replace


class Overlay(ReadOnly):
    """A snapshot's mirrors, with the live store's later changes on top: what a dump would leave."""

    def __init__(self, snapshot: Store, live: State, stamp: bytes) -> None:
        super().__init__(snapshot)
        self._live = live.store
        self._stamp = stamp
        mirror = Mirror(live)
        self._mirror_of = {
            index.prefix: mirror.prefixes[source]
            for source, indexes in mirror.indexes.items()
            for index in indexes.values()
        }

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        rows = super().get(table, keys)
        # The stream may never have seen a child under the parent that the snapshot caught it with.
        kids = [
            (cells, start, name[:-STAMP_BYTES])
            for row, cells in rows.items()
            if (start := self._mirror_of.get(row[:PREFIX_BYTES]))
            for name in cells
        ]
        later = self._merge({}, self._live.get(table, {start + key for _, start, key in kids}))
        for cells, start, key in kids:
            cells |= {key + stamp: value for stamp, value in later.get(start + key, {}).items()}
        return self._merge(rows, self._live.get(table, keys))

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        pages = (store.scan(table, start, stop, limit) for store in (self._store, self._live))
        return dict(sorted(self._merge(*pages).items())[:limit])

    def _merge(self, rows: dict[bytes, Cells], live: dict[bytes, Cells]) -> dict[bytes, Cells]:
        for key, cells in live.items():
            later = {name: cells[name] for name in cells if name[-STAMP_BYTES:] > self._stamp}
            rows[key] = rows.get(key, {}) | later
        return rows
