"""Threads that apply changes from a bounded buffer."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Self

from tidemill.events.duties import Duties
from tidemill.events.progress import Progress
from tidemill.job.conf import Tuning
from tidemill.job.model import Job
from tidemill.protocol import change
from tidemill.protocol.cache import Cache
from tidemill.protocol.change import Change
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.run.crew import Crew
from tidemill.stores import Store
from tidemill.stream.buffer import Buffer
from tidemill.stream.dispatch import HOT, Dispatcher
from tidemill.times import now_ms
from tidemill.watch.pulse import Heart, Pulse, ending

HOT_PAUSE_S = 0.1
"""Between a hot key's batches, so that its repeats gather and collapse."""
CHORES_S = 1
OWN_INPUT = "a Worker"


class Worker:
    """Keeps a job's tables current from inside any Python program.

    Use it in a `with` block. Changes may come in any order, and more than once. An error in a
    thread stops the worker, and is raised by the next call. `tuning` takes the options of a
    profile's `worker` section; `processes` is 1 unless it is given.
    """

    def __init__(self, job: Job, store: Store, **tuning: Any) -> None:
        self._job = job
        self._tuning = Tuning(**tuning)
        self._dispatcher = Dispatcher(job, self._tuning)
        State(job, store).join()
        self._buffer = Buffer(self._tuning)
        self._calls: queue.SimpleQueue[Future[None] | bool] = queue.SimpleQueue()
        """For the thread of chores: a future to finish them, True to look, or False to end."""
        self._crew = Crew.of(job, store, self._tuning)
        lanes = [*(n % self._dispatcher.lanes for n in range(self._tuning.threads)), HOT]
        duties = [*(partial(self._apply, lane) for lane in lanes), self._do_chores]
        cache = Cache(self._tuning.cache_mb)
        self._writers = [Writer(job, store, self._tuning, cache, self._crew) for _ in duties]
        self._threads = [
            threading.Thread(target=self._work, args=pair, daemon=True)
            for pair in zip(duties, self._writers, strict=True)
        ]
        self._progress = Progress(State(job, store))
        self._duties = Duties(job, store, self._tuning, self._buffer.fail)
        for thread in self._threads:
            thread.start()
        self.more_counts: list[Counter[str]] = []
        self._heart = Heart(State(job, store), Pulse(input=OWN_INPUT))
        self.pulse = self._heart.pulse
        self._heart.start(self._take_pulse)

    def emit(self, source: str, record: Mapping[str, Any]) -> None:
        """Add an event."""
        self.submit([change.event(self._job.source(source, events=True), record, self._job.epoch)])

    def advance(self, time_ms: int) -> None:
        """Say that every event that arrived before this time has been emitted, so windows close."""
        self.submit([], partial(self._progress.save, OWN_INPUT, {"": time_ms}, self._job.events))

    def upsert(self, source: str, record: Mapping[str, Any], position: str | int) -> None:
        """Insert or update a row. Of two changes to one row, the higher position wins."""
        self.submit([change.upsert(self._job.source(source), record, self._version(position))])

    def delete(self, source: str, record: Mapping[str, Any], position: str | int) -> None:
        """Delete the row with this record's key."""
        self.submit([change.delete(self._job.source(source), record, self._version(position))])

    def submit(self, changes: Sequence[Change], then: Callable[[], object] | None = None) -> None:
        """Buffer changes, waiting for room. `then` runs once they and all earlier are stored."""
        self._buffer.put(self._dispatcher.deal(changes), then)

    def flush(self) -> None:
        """Return once every change so far, and every window that has closed, is in the tables."""
        self._buffer.flush()
        self._finish_chores()
        if self._progress.slowest():
            self._duties.finish(now_ms())
            self._finish_chores()

    def end(self, input: str, time_ms: int) -> None:
        """Say that an input has been read to its end, as that stood at a time."""
        self._buffer.flush()
        self._finish_chores()
        self._progress.release(input)
        self._duties.finish(time_ms)

    @property
    def counts(self) -> Counter[str]:
        each = [*(writer.counts for writer in self._writers), *self._duties.counts]
        each += self.more_counts
        return sum((Counter(dict(counts)) for counts in each), Counter())

    def close(self, *, finish: bool = True) -> None:
        """Write what is buffered, and clean up. Without `finish`, fan-outs wait in the store."""
        self._buffer.close()
        for thread in self._threads[:-1]:
            thread.join()
        try:
            if finish:
                self._finish_chores()
        finally:
            self._duties.close()
            self._calls.put(False)
            self._threads[-1].join()
            if self._crew:
                self._crew.close()
            error = self._buffer.error
            self._heart.end(ending(error) if error else self.pulse.ended or "finished")
        if self._buffer.error:
            raise self._buffer.error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *more: object) -> None:
        try:
            if error:
                self.pulse.ended = f"its program raised {type(error).__name__}"
            elif not self._buffer.is_closed:
                self.end(OWN_INPUT, now_ms())
        finally:
            self.close()

    def _take_pulse(self) -> Counter[str]:
        sources, hot = self._job.sources, sorted(self._dispatcher.hot)
        self.pulse.buffer = self._buffer.size / self._tuning.buffer_records
        self.pulse.hot_keys = [
            f"{name} {sources[name].key.describe(key)}" for name, key in hot if key
        ]
        return self.counts

    def _version(self, position: str | int) -> bytes:
        return change.version(self._job.epoch, change.parse_position(position, self._job.versions))

    def _work(self, duty: Callable[[Writer], None], writer: Writer) -> None:
        for action in partial(duty, writer), writer.close:
            try:
                action()
            except BaseException as error:
                self._buffer.fail(error)

    def _apply(self, lane: int, writer: Writer) -> None:
        while parcels := self._buffer.take(lane):
            size, added = sum(parcel.taken for parcel in parcels), writer.fanouts.added
            if size:
                changes = (change for parcel in parcels for change in parcel.empty())
                writer.apply(changes, partial(self._buffer.await_earlier, parcels))
            self._buffer.finish(parcels)
            if writer.fanouts.added > added:
                self._calls.put(True)
            if lane == HOT:
                writer.counts["hot"] += size
                time.sleep(HOT_PAUSE_S)

    def _do_chores(self, writer: Writer) -> None:
        pause: float = CHORES_S
        while not self._buffer.error:
            with suppress(queue.Empty):
                if not (call := self._calls.get(timeout=pause)):
                    return
                if isinstance(call, Future):
                    writer.finish()
                    call.set_result(None)
            started = time.monotonic()
            # Resting as long as it worked leaves the store at least half to the other changes.
            is_busy = writer.fanouts.advance()
            pause = time.monotonic() - started if is_busy else CHORES_S
            pause = max(pause, CHORES_S * self._buffer.is_behind)

    def _finish_chores(self) -> None:
        self._calls.put(done := Future[None]())
        while self._threads[-1].is_alive() and not wait([done], 0.05).done:
            pass
        if self._buffer.error:
            raise self._buffer.error
