"""A store for working rows out without writing anything."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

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

    def entries(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        return self._store.entries(table, keys, limit, after)

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        if rows:
            self.replace()

    def replace(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError("this store is read only")

    add = delete = ticket = swap = withdraw = sweep = replace
