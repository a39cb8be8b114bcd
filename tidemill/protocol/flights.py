"""Each writer shows when it has written a mirror, but not yet the rows that follow from it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tidemill.errors import StoreError
from tidemill.protocol.state import State

START, STOP = b"flight/", b"flight0"
CELL = b"since"


class Flight:
    def __init__(self, state: State) -> None:
        self._store, self._table = state.store, state.table
        self._row = b""

    @contextmanager
    def under_way(self) -> Iterator[None]:
        self._row = self._row or START + uuid.uuid4().hex.encode()
        self._store.put(self._table, {self._row: {CELL: b"%.6f" % time.time()}})
        yield
        self._store.put(self._table, {self._row: {CELL: b""}})

    def close(self) -> None:
        if self._row:
            with suppress(StoreError):
                self._store.probe()
                self._store.delete(self._table, {self._row: [CELL]})


def under_way(state: State) -> set[tuple[bytes, float]]:
    """Return each batch that has begun and not ended, as (writer, time). Its writer may be dead."""
    pages = state.store.pages(state.table, START, STOP)
    return {
        (row, float(cells[CELL])) for page in pages for row, cells in page.items() if cells[CELL]
    }
