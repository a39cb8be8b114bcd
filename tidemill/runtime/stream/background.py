"""What a worker does besides applying changes: fan-outs, polls, windows, expiry and sending."""

import queue
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from tidemill.runtime.threads import settle, start_thread

TICK_S = 0.5

Rests = Iterable[float | None]
Routine = Callable[[int | None], Rests]
"""Takes None, or at the end of an input the time up to which that was read.

It yields wherever it may be stopped: None, or the seconds to rest before it is called again.
"""


class BackgroundJob:
    """Calls one routine again and again, in a thread of its own, so that none holds up another."""

    def __init__(
        self, routine: Routine, close: Callable[[], None], fail: Callable[[BaseException], None]
    ) -> None:
        self._routine, self._stopping = routine, False
        self._calls: queue.SimpleQueue[tuple[int, Future[Any]] | None] = queue.SimpleQueue()
        self._thread = start_thread(self._repeat, close, fail)

    def wake(self) -> None:
        self._calls.put(None)

    def finish(self, end: int) -> None:
        """Return once it has done all that is due if the input was read up to this time."""
        self._calls.put((end, done := Future[Any]()))
        while self._thread.is_alive() and not wait([done], 0.05).done:
            pass
        if done.done():
            done.result()

    def close(self) -> None:
        self._stopping = True
        self.wake()
        self._thread.join()

    def _repeat(self) -> None:
        rest = TICK_S
        while not self._stopping:
            call = None
            with suppress(queue.Empty):
                call = self._calls.get(timeout=rest)
            if call:
                settle(call[1], partial(self._run, call[0]))
            elif not self._stopping:
                rest = self._run(None) or TICK_S

    def _run(self, end: int | None) -> float | None:
        rest = None
        for rest in self._routine(end):  # noqa: B007
            if self._stopping:
                break
        return rest
