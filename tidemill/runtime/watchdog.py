"""Notices a step that hangs. Its worker goes on beating, so `status` could not tell otherwise."""

import os
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import suppress

from tidemill.core.activity import Activity, Call
from tidemill.model.errors import StoreError
from tidemill.model.times import now_ms
from tidemill.state.layout import STALL
from tidemill.state.state import State
from tidemill.state.values import Stall

REWRITTEN_WITHIN_MS = 5000


class Watchdog:
    """Looks at some threads once a second, and keeps a row in the store while one is stuck."""

    def __init__(self, state: State, stall_s: float) -> None:
        self.watched: list[Activity] = []
        self._state, self._stall_s, self._row = state, stall_s, STALL.join(uuid.uuid4().hex[:8])
        self._seen: dict[tuple[int, int], tuple[int, Call]] = {}
        """For each call and how far it had got: in how many looks it was there."""
        self._has_row, self._stop = False, threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _repeat(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(1)
            with suppress(StoreError):  # the work itself will meet it, and say so
                self._look()

    def _look(self) -> None:
        calls = {(id(c), len(c.results)): c for each in self.watched if (c := each.call)}
        self._seen = {at: (self._seen.get(at, (-1,))[0] + 1, call) for at, call in calls.items()}
        seconds, call = max(self._seen.values(), key=lambda each: each[0], default=(0, None))
        if call and seconds >= self._stall_s:
            process = f"pid {os.getpid()} on {socket.gethostname()}"
            stall = Stall(call.chain.label(call.step), call.record(), seconds, process, now_ms())
            self._state.save(STALL, {self._row: stall})
            self._has_row = True
        elif self._has_row:
            self._state.delete({self._row: [STALL.cell.name]})
            self._has_row = False


def stalls(state: State) -> Iterator[Stall]:
    """A process that was killed leaves its row behind, so only fresh ones count."""
    return (stall for _, stall in state.load(STALL) if stall.seen > now_ms() - REWRITTEN_WITHIN_MS)
