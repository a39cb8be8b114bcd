"""Batches in progress: a mirror is written, but not yet all the rows that follow from it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tidemill.model.errors import StoreError
from tidemill.state.layout import BATCH
from tidemill.state.state import State


class BatchMarker:
    """One writer's row, by which `verify` tells a row that is in flight from a wrong one."""

    def __init__(self, state: State) -> None:
        self._state, self._row = state, b""

    @contextmanager
    def in_progress(self) -> Iterator[None]:
        self.begin()
        yield
        self.end()

    def begin(self) -> None:
        self._row = self._row or BATCH.join(uuid.uuid4().hex)
        self._state.save(BATCH, {self._row: b"%.6f" % time.time()})

    def end(self) -> None:
        self._state.save(BATCH, {self._row: b""})

    def close(self) -> None:
        if self._row:
            with suppress(StoreError):
                self._state.store.probe()
                self._state.delete({self._row: [BATCH.cell.name]})


def in_progress(state: State) -> set[tuple[bytes, float]]:
    """Return each batch that has begun and not ended, as (writer, time). Its writer may be dead."""
    return {(row, float(since)) for row, since in state.load(BATCH) if since}
