"""Calls to a receiver that have begun. One that never ends may still land, over a newer row."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tidemill.model.errors import ReceiverError, StoreError
from tidemill.model.times import now_ms
from tidemill.state.layout import CALL
from tidemill.state.state import State
from tidemill.state.values import Call

LANDED_MS = 40_000
"""By then a call has landed, or never will: the time for which rows are fresh, and a timeout."""
IDLE_MS = 3_600_000


class Calls:
    """One sender's row, and a look at those of the others."""

    def __init__(self, state: State, route: str) -> None:
        self._state, self._route, self._row = state, route, b""

    @contextmanager
    def in_flight(self, rows: list[bytes]) -> Iterator[None]:
        """If the block fails, the note stays, and the next call gets a row of its own."""
        row, self._row = self._row or CALL.join(self._route, uuid.uuid4().hex), b""
        self._state.save(CALL, {row: Call(now_ms(), rows)})
        try:
            yield
        except ReceiverError:
            # A long call may have outlived its note, and its last part may be yet to land.
            self._state.save(CALL, {row: Call(now_ms(), rows)})
            raise
        self._state.save(CALL, {row: Call(now_ms(), [])})
        self._row = row

    def abandoned(self) -> Iterator[list[bytes]]:
        """Yield the rows of each call that was cut short, and has had time to land. Forget it."""
        for row, call in self._state.load(CALL, self._route):
            if now_ms() > call.since + (LANDED_MS if call.rows else IDLE_MS):
                if call.rows:
                    yield call.rows
                self._state.delete({row: [CALL.cell.name]})

    def close(self) -> None:
        row, self._row = self._row, b""
        if row:
            with suppress(StoreError):
                self._state.store.probe()
                self._state.delete({row: [CALL.cell.name]})
