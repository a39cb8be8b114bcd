"""Batches in progress: a mirror is written, but not yet all the rows that follow from it."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tidemill.model.errors import StoreError
from tidemill.state.layout import BATCH
from tidemill.state.state import State

OVERDUE_S = 60
"""A batch that has taken this long is likely to have lost its writer."""
ABANDONED = b"0"

Batch = tuple[bytes, float]
"""A writer's row, and when it began the batch."""


class BatchMarker:
    """One writer's row, by which a command tells rows that are in flight from wrong ones."""

    def __init__(self, state: State) -> None:
        self._state, self._row, self._is_open = state, b"", False

    @contextmanager
    def in_progress(self) -> Iterator[None]:
        self.begin()
        yield
        self.end()

    def begin(self) -> None:
        if self._is_open or not self._row:  # the row of a batch that failed must stay
            self._row = BATCH.join(uuid.uuid4().hex)
        self._is_open = True
        self._state.save(BATCH, {self._row: b"%.6f" % time.time()})

    def end(self) -> None:
        self._state.save(BATCH, {self._row: b""})
        self._is_open = False

    def close(self) -> None:
        if self._row:
            with suppress(StoreError):
                self._state.store.probe()
                if self._is_open:
                    self._state.save(BATCH, {self._row: ABANDONED})
                else:
                    self._state.delete({self._row: [BATCH.cell.name]})


def in_progress(state: State) -> set[Batch]:
    """Return each batch that has begun and not ended. Its writer may be dead."""
    return {(row, float(since)) for row, since in state.load(BATCH) if since}


def overdue(state: State) -> set[Batch]:
    return {(row, since) for row, since in in_progress(state) if since < time.time() - OVERDUE_S}


def awaited(state: State, at_most_s: float = math.inf) -> Iterator[set[Batch]]:
    """Yield those of the batches in progress now that have yet to end, until none is left.

    Then it does so once more, for the batches to which the first have left indirect builds.
    """
    for _ in range(2):
        waiting = in_progress(state)
        while waiting := {each for each in waiting if time.time() < each[1] + at_most_s}:
            yield waiting
            waiting &= in_progress(state)


def forget(state: State, lost: set[Batch]) -> None:
    """For a dump that has made up for them."""
    if lost:
        state.delete({row: [BATCH.cell.name] for row, _ in lost & in_progress(state)})
