"""Threads that apply changes from a bounded buffer."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tidemill.errors import TidemillError
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol import change
from tidemill.protocol.change import Change
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.stores import Store


@dataclass
class _Parcel:
    changes: Sequence[Change]
    then: Callable[[], object] | None
    written: bool = False


class Worker:
    """Keeps a job's tables current from inside any Python program.

    Use it in a `with` block. Changes may come in any order, and more than once. An error in a
    thread stops the worker, and is raised by the next call. `tuning` takes the options of a
    profile's `worker` section.
    """

    def __init__(self, job: Job, store: Store, **tuning: Any) -> None:
        self._job = job
        self._tuning = Tuning(**tuning)
        State(job, store).join()
        self._waiting: deque[_Parcel] = deque()
        self._unfinished: deque[_Parcel] = deque()
        self._buffered = 0
        self._closing = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._finishing = threading.Lock()
        self._writers = [Writer(job, store, self._tuning) for _ in range(self._tuning.threads)]
        self._threads = [
            threading.Thread(target=self._work, args=(writer,), daemon=True)
            for writer in self._writers
        ]
        for thread in self._threads:
            thread.start()

    def upsert(self, source: str, record: Mapping[str, Any], position: str | int) -> None:
        """Insert or update a row. Of two changes to one row, the higher position wins."""
        self.submit([change.upsert(self._job.source(source), record, self._version(position))])

    def delete(self, source: str, record: Mapping[str, Any], position: str | int) -> None:
        """Delete the row with this record's key."""
        self.submit([change.delete(self._job.source(source), record, self._version(position))])

    def submit(self, changes: Sequence[Change], then: Callable[[], object] | None = None) -> None:
        """Buffer changes, waiting for room. `then` runs once they and all earlier are written."""
        size = min(self._tuning.batch_records, self._tuning.buffer_records)
        parcels = [_Parcel(changes[at : at + size], None) for at in range(0, len(changes), size)]
        if then:
            parcels = parcels or [_Parcel((), None)]
            parcels[-1].then = then
        with self._changed:
            self._wait_for(lambda: True)
            for parcel in parcels:
                room = self._tuning.buffer_records - len(parcel.changes)
                self._wait_for(lambda room=room: self._buffered <= room)  # type: ignore[misc]
                self._waiting.append(parcel)
                self._unfinished.append(parcel)
                self._buffered += len(parcel.changes)
                self._changed.notify_all()

    def flush(self) -> None:
        """Return once every change so far is in the tables."""
        with self._changed:
            self._wait_for(lambda: not self._unfinished)

    @property
    def counts(self) -> Counter[str]:
        return sum((Counter(dict(writer.counts)) for writer in self._writers), Counter())

    def close(self) -> None:
        """Write what is buffered, and clean the executors up."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        if self._error:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _version(self, position: str | int) -> bytes:
        return change.version(self._job.epoch, change.parse_position(position, self._job.versions))

    def _wait_for(self, ready: Callable[[], bool]) -> None:
        self._changed.wait_for(lambda: self._error or ready())
        if self._error:
            raise self._error
        if self._closing:
            raise TidemillError("the worker is closed")

    def _work(self, writer: Writer) -> None:
        for action in partial(self._drain, writer), writer.close:
            try:
                action()
            except BaseException as error:
                with self._changed:
                    self._error = self._error or error
                    self._changed.notify_all()

    def _drain(self, writer: Writer) -> None:
        while parcels := self._take():
            changes = [each for parcel in parcels for each in parcel.changes]
            writer.apply(changes, partial(self._await_turn, parcels[0]))
            with self._finishing:
                for parcel in parcels:
                    parcel.written, parcel.changes = True, ()
                while self._unfinished and self._unfinished[0].written:
                    if then := self._unfinished[0].then:
                        then()
                    with self._changed:
                        self._unfinished.popleft()
                        self._changed.notify_all()

    def _await_turn(self, parcel: _Parcel) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._unfinished[0] is parcel)

    def _take(self) -> list[_Parcel]:
        """Take what is waiting, up to the batch limit: little when idle, and much when behind."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._closing or self._error)
            parcels: list[_Parcel] = []
            room = self._tuning.batch_records
            while self._waiting and len(self._waiting[0].changes) <= room and not self._error:
                parcels.append(self._waiting.popleft())
                room -= len(parcels[-1].changes)
            self._buffered -= self._tuning.batch_records - room
            self._changed.notify_all()
            return parcels
