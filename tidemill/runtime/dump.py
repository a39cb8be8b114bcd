"""A run of passes: how it resumes and reports, and the passes that every dump ends with."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Self

import msgspec

from tidemill.core.events import expiry
from tidemill.core.events.intake import keeps
from tidemill.core.writer import Writer
from tidemill.model.errors import Stopped, StoreError
from tidemill.model.times import now_ms
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.stream.polls import Poller
from tidemill.runtime.tasks.events import Expire, Fire, Redo
from tidemill.runtime.tasks.ranges import Build
from tidemill.runtime.tasks.task import Task
from tidemill.state.heartbeat import DUMP, Reporter
from tidemill.state.layout import ERA, STALE, UNFINISHED
from tidemill.state.mirror import ROWS_PER_CUT, Mirror
from tidemill.state.tasks import TaskStatus
from tidemill.state.timers import oldest_timer
from tidemill.state.values import Heartbeat, Unfinished
from tidemill.state.watermarks import Watermarks


class Dump:
    """One run of passes. It carries on an unfinished one that had the same job and input."""

    def __init__(self, driver: Driver, command: str, input: object) -> None:
        self._show, self._driver = driver.show, replace(driver, show=self._report)
        self._state = state = driver.state
        self._reporter, self._counts = Reporter(state, Heartbeat(DUMP)), Counter[str]()
        self._mirror = Mirror(state)

        def signature() -> str:
            parts = command, state.job.logic, state.job.epoch, state.noted(ERA), input
            return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()

        earlier = state.noted(UNFINISHED)
        if earlier and earlier.signature == signature():
            self._note = earlier
        else:
            revisions.take_over(state, driver.tuning)
            self._note = Unfinished(command, signature(), state.ticket())
            if earlier:
                TaskStatus(state, "", earlier.run).clear(finished=True)
        self.run = self._note.run
        state.note(UNFINISHED, self._note)

    def do(self, stage: str, tasks: Sequence[Task]) -> Counter[str]:
        if self._driver.stop.is_set():
            raise Stopped("stopped before the end: the same command resumes from here")
        if not tasks:
            return Counter()
        self._leave(msgspec.structs.replace(self._note, stage=stage))
        counts = self._driver.run(stage, self.run, {task.name: task.encode() for task in tasks})
        self._counts += counts
        return counts

    def _report(self, stage: str, counts: Counter[str], done: float | None) -> None:
        if now_ms() >= self._reporter.heartbeat.seen + 1000:
            self._reporter.heartbeat.done = done
            self._reporter.beat(self._counts + counts)
        self._show(stage, counts, done)

    def build(self) -> Counter[str]:
        """One pass for each layer, and then those that go by time."""
        job, counts = self._state.job, Counter[str]()
        for roots in job.levels:
            counts += self.do("build", [Build(r, *e) for r in roots for e in self.ranges(r)])
        shards = range(job.shards if job.nodes or job.absences else 0)
        counts += self.do("windows", [Redo(shard) for shard in shards if job.nodes])
        counts += self.do("windows", [Fire(shard) for shard in shards])
        if keeps(job):
            # A stream beside this dump may be behind it.
            slowest, oldest = Watermarks(self._state).slowest(), oldest_timer(self._state)
            limit = min(self.run, slowest.time if slowest else self.run, oldest or self.run)
            horizons = expiry.advance(self._state, limit)
            for name in (each.name for each in expiry.expiring(job) if each.name in horizons):
                counts += self.do("expire", [Expire(name, *edges) for edges in self.ranges(name)])
            tables = [name for name in job.tables if f"table {name}" in horizons]
            counts += self.do("expire", list(map(Expire, tables)))
        return counts

    def poll(self) -> Counter[str]:
        state, tuning = self._state, self._driver.tuning
        with closing(Writer(state.job, state.store, tuning, quiet_until=self.run)) as writer:
            for source in self._state.job.inputs.values():
                for _ in (
                    Poller(writer, source).poll(from_start=True) if source.options.poll else ()
                ):
                    self._driver.show("poll", writer.counts, None)
            writer.finish()
            return writer.counts

    def ranges(self, source: str, indexes: bool = False) -> list[tuple[bytes, bytes]]:
        prefixes = [self._mirror.prefixes[source]]
        if indexes:
            prefixes += [index.prefix for index in self._mirror.indexes[source].values()]
        total = ROWS_PER_CUT * len(self._mirror.cuts(prefixes[0]))
        rows = self._driver.task_size(self._driver.tuning.task_rows, total, 8 * ROWS_PER_CUT)
        return [edges for prefix in prefixes for edges in self._mirror.ranges(prefix, rows)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *more: object) -> None:
        if not error:
            self._finish()
            return
        self._reporter.heartbeat.ended = "stopped"
        with suppress(StoreError):
            self._state.store.probe()
            self._reporter.beat(self._counts)

    def _finish(self) -> None:
        for replica in revisions.live_replicas(self._state, self._driver.tuning).values():
            replica.fill(self._state.store, self.run)
        if (stored := self._state.stored()) and stored.logic == self._state.job.logic:
            self._state.note(STALE, None)
        self._reporter.heartbeat.ended = "finished"
        self._reporter.beat(self._counts)
        self._leave(None)
        TaskStatus(self._state, "", self.run).clear(finished=True)

    def _leave(self, note: Unfinished | None) -> None:
        """Update the note of this run, unless another dump has put its own there."""
        if (current := self._state.noted(UNFINISHED)) and current.run == self.run:
            self._state.note(UNFINISHED, note)
