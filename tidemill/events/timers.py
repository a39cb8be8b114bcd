"""Work that is due when the watermark passes a time. A timer is set first and deleted last.

Each setting makes a row of its own, so that firing one timer never deletes a later one unseen.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tidemill.protocol.state import State, prefix


class Timer(NamedTuple):
    row: bytes
    due: int
    quiet_until: int
    """Above zero if a replay set it: the time up to which it raises alerts without sending."""
    cells: list[bytes]
    """Each begins with the number of a shard."""


class Timers:
    """Those of one variable or rule."""

    def __init__(self, state: State, name: str) -> None:
        self._store, self._table, self._prefix = state.store, state.table, prefix(b"t", name)

    def rows(
        self, cells: Mapping[int, Collection[bytes]], quiet_until: int
    ) -> dict[bytes, dict[bytes, bytes]]:
        token = quiet_until.to_bytes(8) + os.urandom(8)
        return {self._at(due) + token: dict.fromkeys(cells[due], b"") for due in cells}

    def set(self, cells: Mapping[int, Collection[bytes]], quiet_until: int) -> None:
        self._store.put(self._table, self.rows(cells, quiet_until))

    def due(self, since: int, until: int, size: int = 1000) -> Iterator[list[Timer]]:
        for page in self._store.pages(self._table, self._at(since), self._at(until + 1), size):
            yield [
                Timer(row, int.from_bytes(row[6:14]), int.from_bytes(row[14:22]), list(cells))
                for row, cells in page.items()
            ]

    def first(self) -> int | None:
        rows = self._store.scan(self._table, self._prefix, self._prefix + b"\xff", 1)
        return int.from_bytes(min(rows)[6:14]) if rows else None

    def delete(self, timers: Collection[Timer]) -> None:
        self._store.delete(self._table, {timer.row: timer.cells for timer in timers})

    def _at(self, due: int) -> bytes:
        return self._prefix + max(due, 0).to_bytes(8)
