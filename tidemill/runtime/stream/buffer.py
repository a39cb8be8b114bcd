"""The changes that wait for a worker's threads, and the order in which they count as done."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from tidemill.model.change import Change
from tidemill.model.errors import TidemillError
from tidemill.model.settings import Tuning
from tidemill.runtime.stream.dispatch import HOT

PROMPT_S = 0.1
"""While a change has waited longer than this, work in the background gives way."""
WAIT_PER_WORK, LONGEST_WAIT_S = 4, 1
"""So that such work still gets a fifth of its time."""


@dataclass(eq=False)
class Chunk:
    """A slice of one poll's changes, for one lane.

    The last slice of a poll has `then`: a callback that commits the poll's position.
    """

    lane: int
    changes: Sequence[Change]
    then: Callable[[], object] | None = None
    once_applied: Callable[[], object] | None = None
    """Called sooner, when only indirect builds are left of it and all before it. Keep it quick."""
    taken: int = 0
    """How many changes a thread has taken with it."""
    is_applied: bool = False
    is_set_aside: bool = False
    """Its indirect builds are left to another thread."""
    is_done: bool = False
    since: float = field(default_factory=lambda: time.monotonic())

    def take_changes(self) -> Sequence[Change]:
        changes, self.changes = self.changes, ()
        return changes


class Buffer:
    """The bounded queues between a reader and its threads. All the lanes share one bound."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._lanes: dict[int, deque[Chunk]] = defaultdict(deque)
        self._taken: dict[int, int] = defaultdict(int)
        self._unfinished: deque[Chunk] = deque()
        self._unapplied: deque[Chunk] = deque()
        self._changed = threading.Condition()
        self._is_finishing = self._closing = False
        self._flushing = 0
        self.size = 0
        self.error: BaseException | None = None

    @property
    def is_behind(self) -> bool:
        return sum(self._taken.values()) >= self._tuning.page_rows

    @property
    def is_closed(self) -> bool:
        return self._closing

    @property
    def is_awaited(self) -> bool:
        return bool(self._flushing or self._closing)

    def put(
        self,
        lanes: Mapping[int, Sequence[Change]],
        then: Callable[[], object] | None,
        once_applied: Callable[[], object] | None = None,
    ) -> None:
        tuning = self._tuning
        # Small chunks fill a batch, so that the end of a large poll is not one of its own.
        size = min(tuning.batch_records, tuning.buffer_records, tuning.page_rows)
        chunks = [
            Chunk(lane, changes[at : at + size])
            for lane, changes in lanes.items()
            for at in range(0, len(changes), size)
        ]
        if then:
            chunks = chunks or [Chunk(0, ())]
            chunks[-1].then, chunks[-1].once_applied = then, once_applied
        with self._changed:
            self._wait_for(lambda: True)
            for chunk in chunks:
                room = tuning.buffer_records - len(chunk.changes)
                self._wait_for(lambda room=room: self.size <= room)  # type: ignore[misc]
                self._lanes[chunk.lane].append(chunk)
                self._unfinished.append(chunk)
                self._unapplied.append(chunk)
                self.size += len(chunk.changes)
                self._changed.notify_all()

    def take(self, lane: int) -> list[Chunk]:
        """Take what is waiting, up to the batch limit: little when idle, and much when behind."""
        waiting = self._lanes[lane]

        def ready() -> bool:
            # While a large batch runs, the next one grows, and so collapses more.
            has_turn = lane == HOT or self._taken[lane] < self._tuning.page_rows
            return bool(self.error or (has_turn if waiting else self._closing))

        with self._changed:
            self._changed.wait_for(ready)
            chunks, room = [], self._tuning.batch_records
            while waiting and len(waiting[0].changes) <= room and not self.error:
                chunks.append(chunk := waiting.popleft())
                chunk.taken = len(chunk.changes)
                room -= chunk.taken
            self.size -= self._tuning.batch_records - room
            self._taken[lane] += self._tuning.batch_records - room
            self._changed.notify_all()
            return chunks

    def await_earlier(self, chunks: list[Chunk]) -> None:
        def ready() -> bool:
            earlier = takewhile(lambda chunk: chunk is not chunks[-1], self._unfinished)
            return bool(self.error) or all(chunk.is_applied for chunk in earlier)

        with self._changed:
            self._applied(chunks)
            self._changed.wait_for(ready)

    def give_way(self, worked_s: float) -> None:
        """Wait while direct changes are slow, unless they are so far behind that it cannot help."""

        def is_clear() -> bool:
            is_prompt = (
                not self._unapplied or self._unapplied[0].since > time.monotonic() - PROMPT_S
            )
            return is_prompt or self.is_behind or self.is_awaited

        with self._changed:
            self._changed.wait_for(is_clear, min(WAIT_PER_WORK * worked_s, LONGEST_WAIT_S))

    def set_aside(self, chunks: list[Chunk]) -> None:
        with self._changed:
            self._applied(chunks)
            for chunk in chunks:
                chunk.is_set_aside = True

    def finish(self, chunks: list[Chunk]) -> None:
        """Call each `then` that has nothing unfinished before it, unless another thread is to."""
        with self._changed:
            self._applied(chunks)
            for chunk in chunks:
                chunk.is_done = True
            if self._is_finishing:
                return
            self._is_finishing = True
        while first := self._first_done():
            if first.then:
                first.then()
            with self._changed:
                self._unfinished.popleft()
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._flushing += 1
            try:
                self._wait_for(lambda: not self._unfinished)
            finally:
                self._flushing -= 1

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def _first_done(self) -> Chunk | None:
        with self._changed:
            if self._unfinished and self._unfinished[0].is_done and not self.error:
                return self._unfinished[0]
            self._is_finishing = False
            return None

    def _applied(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self._taken[chunk.lane] -= chunk.taken
            chunk.is_applied, chunk.taken = True, 0
        while self._unapplied and self._unapplied[0].is_applied:
            if once_applied := self._unapplied.popleft().once_applied:
                once_applied()
        self._changed.notify_all()

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self.error or ready())
        if self.error:
            raise self.error
        if self._closing:
            raise TidemillError("the worker is closed")
