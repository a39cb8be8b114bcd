"""The changes that wait for a worker's threads, and the order in which they count as done."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tidemill.errors import TidemillError
from tidemill.job.conf import Tuning
from tidemill.protocol.change import Change
from tidemill.stream.dispatch import HOT


@dataclass(eq=False)
class Parcel:
    lane: int
    changes: Sequence[Change]
    then: Callable[[], object] | None = None
    taken: int = 0
    """How many changes a thread has taken with it."""
    is_applied: bool = False
    is_done: bool = False

    def empty(self) -> Sequence[Change]:
        changes, self.changes = self.changes, ()
        return changes


class Buffer:
    """The lanes share one bound, so a busier one has more of it."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._lanes: dict[int, deque[Parcel]] = defaultdict(deque)
        self._taken: dict[int, int] = defaultdict(int)
        self._unfinished: deque[Parcel] = deque()
        self._changed = threading.Condition()
        self._finishing = threading.Lock()
        self._closing = False
        self.size = 0
        self.error: BaseException | None = None

    @property
    def is_behind(self) -> bool:
        return sum(self._taken.values()) >= self._tuning.page_rows

    @property
    def is_closed(self) -> bool:
        return self._closing

    def put(self, lanes: Mapping[int, Sequence[Change]], then: Callable[[], object] | None) -> None:
        tuning = self._tuning
        # Small parcels fill a batch, so that the end of a large poll is not one of its own.
        size = min(tuning.batch_records, tuning.buffer_records, tuning.page_rows)
        parcels = [
            Parcel(lane, changes[at : at + size])
            for lane, changes in lanes.items()
            for at in range(0, len(changes), size)
        ]
        if then:
            parcels = parcels or [Parcel(0, ())]
            parcels[-1].then = then
        with self._changed:
            self._wait_for(lambda: True)
            for parcel in parcels:
                room = tuning.buffer_records - len(parcel.changes)
                self._wait_for(lambda room=room: self.size <= room)  # type: ignore[misc]
                self._lanes[parcel.lane].append(parcel)
                self._unfinished.append(parcel)
                self.size += len(parcel.changes)
                self._changed.notify_all()

    def take(self, lane: int) -> list[Parcel]:
        """Take what is waiting, up to the batch limit: little when idle, and much when behind."""
        waiting = self._lanes[lane]

        def ready() -> bool:
            # While a large batch runs, the next one grows, and so collapses more.
            has_turn = lane == HOT or self._taken[lane] < self._tuning.page_rows
            return bool(self.error or (has_turn if waiting else self._closing))

        with self._changed:
            self._changed.wait_for(ready)
            parcels, room = [], self._tuning.batch_records
            while waiting and len(waiting[0].changes) <= room and not self.error:
                parcels.append(parcel := waiting.popleft())
                parcel.taken = len(parcel.changes)
                room -= parcel.taken
            self.size -= self._tuning.batch_records - room
            self._taken[lane] += self._tuning.batch_records - room
            self._changed.notify_all()
            return parcels

    def await_earlier(self, parcels: list[Parcel]) -> None:
        def ready() -> bool:
            earlier = takewhile(lambda parcel: parcel is not parcels[-1], self._unfinished)
            return bool(self.error) or all(parcel.is_applied for parcel in earlier)

        with self._changed:
            self._applied(parcels)
            self._changed.wait_for(ready)

    def finish(self, parcels: list[Parcel]) -> None:
        """Call each `then` that has nothing unfinished before it."""
        with self._changed:
            self._applied(parcels)
            for parcel in parcels:
                parcel.is_done = True
        with self._finishing:
            while self._unfinished and self._unfinished[0].is_done and not self.error:
                if then := self._unfinished[0].then:
                    then()
                with self._changed:
                    self._unfinished.popleft()
                    self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._wait_for(lambda: not self._unfinished)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()

    def _applied(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            self._taken[parcel.lane] -= parcel.taken
            parcel.is_applied, parcel.taken = True, 0
        self._changed.notify_all()

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self.error or ready())
        if self.error:
            raise self.error
        if self._closing:
            raise TidemillError("the worker is closed")
