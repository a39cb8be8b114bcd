"""Where a container hands over to Tidemill, in the process that does the work."""

import gc
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Self

import msgspec

from tidemill.core.feed import Input
from tidemill.core.writer import Role, Writer
from tidemill.model.errors import Stopped, StoreError
from tidemill.model.job import Job
from tidemill.model.settings import Tuning
from tidemill.runtime.stream.reader import Reader
from tidemill.runtime.stream.readers import Readers
from tidemill.runtime.tasks import differences, export, folds, history, mend, sending
from tidemill.runtime.tasks.checks import CheckRoots, CheckRows, Ping
from tidemill.runtime.tasks.events import Expire, Fire, Redo, Replay, Survey
from tidemill.runtime.tasks.load import Compare, Load
from tidemill.runtime.tasks.preview import Preview
from tidemill.runtime.tasks.ranges import Build, Complete, Count, Prune, Recascade
from tidemill.runtime.watchdog import Watchdog
from tidemill.runtime.work import Work
from tidemill.state.state import State
from tidemill.state.tasks import TaskStatus
from tidemill.stores import open_store

# A page's records all die with it, by their reference counts. Looking for cycles among them as
# often as Python likes would take a third of the time.
ALLOCATIONS_PER_COLLECTION = 200_000
# A quiet stream takes minutes to get that far, and hours to have its older objects looked at. So
# the cycles that libraries leave behind, as tenacity does with each call, would pile up.
QUIET_COLLECTIONS_S = {2: 60, 1: 2}
"""By Python's generation, how often a stream collects it between small batches."""

Loading = Survey | Load | Compare | Count | Complete | Replay
Remembering = history.ReplayChanges | history.AddCurrent | history.EndMissing
Building = Build | folds.FoldKeys | Redo | Fire | Expire | Prune | Recascade
Differing = (
    differences.Stage
    | differences.Differ
    | differences.ApplyDifferences
    | differences.FinishFanOuts
)
Mending = (
    mend.CopyLayer
    | mend.FillIndex
    | mend.FillKeyIndexes
    | mend.SweepIndex
    | mend.SweepSets
    | mend.SweepRows
    | mend.ClearMembers
    | mend.SweepGroups
    | mend.FillGroups
    | mend.SweepWindows
    | mend.SweepLate
    | folds.ClearGathered
    | folds.SweepFold
)
Sending = sending.SweepReceiver | sending.SendRange | sending.SendOutbox | sending.FillReplica
Exporting = export.MeasureDecimals | export.Export
_decode_task = msgspec.json.Decoder(
    Loading
    | Remembering
    | Ping
    | Building
    | Differing
    | Mending
    | Sending
    | Exporting
    | CheckRoots
    | CheckRows
    | Preview
).decode


class Session:
    """The job, the store and the executors, opened for one thread of a container.

    A container calls `perform` for each task of a dump, or `follow` for a stream.
    """

    def __init__(self, work: Work, job: Job | None = None) -> None:
        gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
        self._collected = dict.fromkeys(QUIET_COLLECTIONS_S, time.monotonic())
        self.job = job or work.load_job()
        self.tuning = Tuning(**work.tuning)
        self._stack = ExitStack()
        self.store = self._stack.enter_context(open_store(work.store))
        role: Role = "stream" if work.stage == "stream" else "dump"  # a worker's helper has one
        self.writer = Writer(
            self.job, self.store, self.tuning, quiet_until=work.quiet_until, role=role
        )
        self._stack.callback(self.writer.close)
        state = State(self.job, self.store)
        self._status = TaskStatus(state, work.attempt, work.run)
        watchdog = self._stack.enter_context(closing(Watchdog(state, self.tuning.stall_s)))
        watchdog.watched.append(self.writer.context.activity)

    def perform(self, text: str, alive: Callable[[], object] = lambda: None) -> Counter[str]:
        """Do one task, calling `alive` between pages. It may be done twice, even at once."""
        task = _decode_task(text)
        (counts := self.writer.counts).clear()
        with self._reporting(task.name, lambda: counts), suppress(Stopped):
            self._status.progress(task.name, lambda: counts)
            for _ in task.run(self.writer):
                self._status.progress(task.name, lambda: counts)
                alive()
            self._status.finish(task.name, counts)
        return counts.copy()

    def follow(self, input: Input, processes: int = 1) -> Generator[int, None, None]:
        """Apply a stream until it ends or is stopped, yielding the size of each poll."""
        name, tuning = f"reader {uuid.uuid4().hex[:8]}", {"processes": processes}
        site = State(self.job, self.store), self.tuning.model_copy(update=tuning)
        reader = Readers(*site, input) if input.beside else Reader(*site, input)
        with self._reporting(name, reader.counts):
            with closing(reader.run()) as sizes, suppress(Stopped):
                for size in sizes:
                    self._status.progress(name, reader.counts)
                    if size < self.tuning.page_rows:
                        self._collect_garbage()
                    yield size
            self._status.report(name, reader.counts(), ended=True)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _collect_garbage(self) -> None:
        now = time.monotonic()
        for generation, pause_s in QUIET_COLLECTIONS_S.items():
            if now > self._collected[generation] + pause_s:
                self._collected[generation] = now
                gc.collect(generation)

    @contextmanager
    def _reporting(self, name: str, counts: Callable[[], Counter[str]]) -> Iterator[None]:
        """Engines bury a task's error in their logs, so the driver gets it from the store."""
        try:
            yield
        except Exception as error:
            with suppress(StoreError):
                self.store.probe()
                self._status.report(name, counts(), error)
            raise
