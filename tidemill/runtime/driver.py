"""Run a container in the background, and watch it."""

import dataclasses
import hashlib
import logging
import math
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tidemill import plugins
from tidemill.connectors.files.parts import Part
from tidemill.connectors.files.paths import is_url
from tidemill.connectors.files.snapshot import Snapshot
from tidemill.core.database import open_database
from tidemill.core.feed import Input
from tidemill.core.source import feed_class, source_class
from tidemill.formats.decoder import FORMATS
from tidemill.model.errors import (
    EngineError,
    InputError,
    StepError,
    Stopped,
    StoreError,
    TidemillError,
    described,
    unknown,
)
from tidemill.model.schemas import Table
from tidemill.model.settings import Conf, Tuning, section
from tidemill.runtime import revisions
from tidemill.runtime.container import Container
from tidemill.runtime.naming import Given, by_upstream, named
from tidemill.runtime.tasks.ranges import row_ranges
from tidemill.runtime.tasks.task import Task
from tidemill.runtime.threads import in_background
from tidemill.runtime.work import Work, files_of
from tidemill.state import clashes
from tidemill.state.mirror import ROWS_PER_CUT, Mirror
from tidemill.state.state import State
from tidemill.state.tasks import TaskStatus, total
from tidemill.state.values import Report

WATCH_S = 0.25
TASKS_PER_CORE = 4
GRACE_S = 15
"""How long the other readers get once one has ended. A killed one never reports."""

log = logging.getLogger("tidemill")


@dataclass
class Driver:
    """The command's side of a dump or a stream.

    It starts the container in a thread, and follows the tasks' reports in the store. So progress,
    errors and Ctrl-C work alike on every engine.
    """

    state: State
    container: Container
    conf: Conf = field(default_factory=Conf)
    stop: threading.Event = field(default_factory=threading.Event)
    """Set it, and tasks finish their batch and end."""
    show: Callable[[str, Counter[str], float | None], None] = lambda *progress: None
    """Called now and then with the stage, its figures, and the part of it that is done."""

    @property
    def tuning(self) -> Tuning:
        return self.conf.worker

    def input(
        self, location: str, format: str | None = None, until_idle: bool = False, upstream: str = ""
    ) -> Input:
        job = self.state.job
        if (format := format or job.upstreams[upstream].format) not in FORMATS:
            raise TidemillError(unknown("format", format, FORMATS))
        if not location and not all(each.options.poll for each in job.inputs.values()):
            raise TidemillError("give --input: only a job whose sources are all polled needs none")
        if not location:
            return Input("", format, until_idle)
        if not (job.captured_by(upstream) or job.events) and len(job.upstreams) > 1:
            names = ", ".join(filter(None, job.upstreams))
            raise TidemillError(f"say which upstream an input is, as in --input NAME=...: {names}")
        name, kind = source_class(location)
        how = section(kind.Params, name, self.tuning), self.tuning.error_budget
        return Input(absolute(location), format, until_idle, *how, upstream=upstream)

    @contextmanager
    def locally(self) -> Iterator["Driver"]:
        """Give a driver whose tasks run in this machine's processes, whatever the container."""
        local = plugins.load("container", "local")
        if isinstance(self.container, local):
            yield self
        else:
            with closing(local({})) as container:
                yield dataclasses.replace(self, container=container)

    def parts(self, snapshot: Snapshot) -> list[Part]:
        files = snapshot.entries()
        name = msgspec.json.encode([self.state.store.location, self.state.job.name, files])
        copies = self.container.share(files, hashlib.sha256(name).hexdigest()[:16])
        # In fewer parts than other passes: each writes the index row of every parent that it names.
        size = self.task_size(self.tuning.task_bytes, 2 * sum(file.size for file in files), 1 << 20)
        return list(snapshot.parts(size, copies))

    def task_size(self, most: int, total: int, least: int) -> int:
        """Cut a small pass finely enough to keep every core busy to its end."""
        return min(most, max(least, total // (TASKS_PER_CORE * self.tuning.cores)))

    def stream(
        self,
        inputs: Given,
        formats: Given = None,
        until_idle: bool = False,
        audits: Given = None,
        mends: bool = False,
    ) -> Counter[str]:
        first, *others = self._inputs(inputs, formats, until_idle, audits, mends)
        input, work = msgspec.structs.replace(first, beside=tuple(others)), self._work(0)
        # A restart from old files must not undo a publish: the readers then take the store's.
        if not (self.tuning.live and revisions.is_superseded(self.state)):
            revisions.adopt(self.state, self.tuning)
        status, deadline = TaskStatus(self.state, work.attempt, work.run), math.inf
        outcome = in_background(lambda: self.container.stream(work, input))
        for reports, _ in self._watch(status, outcome, ()):
            self.show("stream", total(reports), None)
            if any(report.ended for report in reports):
                if deadline == math.inf:
                    status.stop()
                    deadline = time.monotonic() + GRACE_S
                if all(report.ended for report in reports) or time.monotonic() > deadline:
                    self.container.cancel()
        _raise_error(reports if outcome.exception() else [r for r in reports if r.ended], outcome)
        # Only now, since a row that moves between servers is on both until each has been read.
        for problem in (
            clashes.lasting(self.state, 0) if until_idle and not self.stop.is_set() else ()
        ):
            raise InputError(problem)
        return total(reports)

    def run(
        self, stage: str, run: int, tasks: dict[str, str], quiet_until: int = 0
    ) -> Counter[str]:
        """Do those of the named tasks that this run has not finished, and total all of them."""
        work = msgspec.structs.replace(self._work(run), stage=stage, quiet_until=quiet_until)
        status = TaskStatus(self.state, work.attempt, run)
        _, done = status.read()
        if not (todo := [task for name, task in tasks.items() if name not in done]):
            return total(done[name] for name in tasks)
        outcome = in_background(lambda: self.container.run(work, todo))
        for reports, finished in self._watch(status, outcome, tasks):
            self.show(stage, total(reports), finished / len(tasks))
        if outcome.exception() or finished < len(tasks):
            _raise_error(reports, outcome)
            if self.stop.is_set():
                raise Stopped("stopped before the end: the same command resumes from here")
            raise EngineError(f"the container left {stage} tasks undone")
        return total(reports)

    def run_once(self, stage: str, tasks: Collection[Task]) -> Counter[str]:
        """Do tasks that belong to no dump, and so need no record that they were done."""
        if not tasks:
            return Counter()
        run = self.state.ticket()
        try:
            return self.run(stage, run, {task.name: task.encode() for task in tasks})
        finally:
            with suppress(StoreError):
                self.state.store.probe()
                TaskStatus(self.state, "", run).clear(finished=True)

    def ranges(self, source: str, prefix: bytes = b"") -> list[tuple[bytes, bytes]]:
        """Split a source's mirror, or the index of it that has this prefix, into tasks' shares."""
        mirror = Mirror(self.state)
        total = ROWS_PER_CUT * len(mirror.cuts(mirror.prefixes[source]))
        rows = self.task_size(self.tuning.task_rows, total, 8 * ROWS_PER_CUT)
        return mirror.ranges(prefix or mirror.prefixes[source], rows)

    def table_ranges(self, table: Table) -> list[tuple[bytes, bytes | None]]:
        return row_ranges(table, self.ranges(table.root.name))

    def _inputs(
        self, inputs: Given, formats: Given, until_idle: bool, audits: Given, mends: bool
    ) -> Iterator[Input]:
        job = self.state.job
        given, audited = named(job, inputs) or [("", "")], by_upstream(job, audits, "--audit")
        format_of, followed = by_upstream(job, formats, "--format"), {name for name, _ in given}
        if audited and until_idle:
            raise TidemillError("an audit has no end: for one look, run `tidemill verify --input`")
        if mends and not audited:
            raise TidemillError("--mend needs --audit")
        if audited.keys() - followed:
            raise TidemillError("name the upstream of each --audit, and give it an --input too")
        for name in job.upstreams.keys() - followed - {""}:
            log.warning("this stream does not follow the upstream %s", name)
        for name, location in dict.fromkeys(given):
            input = self.input(location, format_of.get(name, format_of.get("")), until_idle, name)
            feed_class(input)  # a missing extra is reported here, and not by the engine
            if url := audited.pop(name, None):
                open_database(audit := self.input(url, upstream=name), self.state)
                input = msgspec.structs.replace(input, audit=audit, mends=mends)
            yield input

    def _work(self, run: int) -> Work:
        job, location = self.state.job, self.state.store.location
        work = Work(str(job.path), location, dict(self.tuning), uuid.uuid4().hex, run)
        if not self.container.is_remote:
            return work
        if not is_url(location):
            raise TidemillError(
                "a cluster cannot reach an embedded store: give --store hbase://..."
            )
        return msgspec.structs.replace(work, files=files_of(job))

    def _watch(
        self, status: TaskStatus, outcome: Future[None], names: Collection[str]
    ) -> Iterator[tuple[list[Report], int]]:
        """Yield the reports, and how many of the named tasks are done, until the container ends."""
        stopping = ended = False
        while not ended:
            ended = bool(wait([outcome], WATCH_S).done)
            if self.stop.is_set() and not stopping:
                status.stop()
                stopping = True
            live, done = status.read()
            done = {name: done[name] for name in names if name in done}
            yield list((live | done).values()), len(done)
        status.clear(finished=False)


def absolute(location: str) -> str:
    return location if not location or is_url(location) else str(Path(location).resolve())


def _raise_error(reports: Iterable[Report], outcome: Future[None]) -> None:
    """A task's own error says more than the engine's."""
    for report in reports:
        if report.error:
            failure = StepError(report.error, report.source, report.key)
            failure.outcome = report.outcome
            raise failure from outcome.exception()
    if error := outcome.exception():
        if type(error) is TidemillError:
            raise EngineError(str(error)) from error
        if not isinstance(error, TidemillError):
            raise EngineError(f"the engine failed: {described(error)}") from error
        raise error
