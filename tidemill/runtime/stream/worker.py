"""Threads that apply changes from a bounded buffer."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from pydantic import ValidationError

from tidemill.core.context import Context
from tidemill.core.feed import Feed, Input
from tidemill.core.writer import Writer
from tidemill.model import change
from tidemill.model.change import Change, Position
from tidemill.model.errors import StoreError, TakenOver, WrongArgument, unknown
from tidemill.model.job import Job
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.model.upstreams import Upstream
from tidemill.runtime.pool import ProcessPool
from tidemill.runtime.stream.alerts import AlertSender
from tidemill.runtime.stream.audit import Audit
from tidemill.runtime.stream.background import BackgroundJob, Rests
from tidemill.runtime.stream.buffer import Buffer
from tidemill.runtime.stream.dispatch import HOT, Dispatcher
from tidemill.runtime.stream.drops import Drops
from tidemill.runtime.stream.indirect import IndirectBuilds
from tidemill.runtime.stream.polls import Poller
from tidemill.runtime.stream.row_sender import RowSender
from tidemill.runtime.stream.timekeeper import Timekeeper
from tidemill.runtime.threads import start_thread
from tidemill.runtime.watchdog import Watchdog
from tidemill.state import clashes, guesses
from tidemill.state.cache import Cache
from tidemill.state.heartbeat import OWN_INPUT, Reporter, ending, share
from tidemill.state.state import State
from tidemill.state.values import Heartbeat
from tidemill.state.watermarks import Watermarks
from tidemill.stores import Store

HOT_PAUSE_S = 0.1
"""Between a hot key's batches, so that its repeats gather and collapse."""
FANOUT_REST_S = 1
DEFERRING_PAGES = 4
AUDITED_OF_LATEST = 20


class Trouble:
    """Among a worker's inputs, it shows in `status` for as long as it has a text."""

    trouble = ""


class Worker:
    """Keeps a job's tables current from inside any Python program.

    Use it in a `with` block. Changes may come in any order, and more than once. An error in a
    thread stops the worker, and is raised by the next call. `tuning` takes the options of a
    profile's `worker` section; `processes` is 1 unless it is given.
    """

    def __init__(
        self, job: Job, store: Store, *, _heartbeat: Heartbeat | None = None, **tuning: Any
    ) -> None:
        self._job, self._state, self._tuning = job, State(job, store), _tuning(tuning)
        self._dispatcher = Dispatcher(job, self._tuning)
        if (release := self._state.join().release).widening != job.widening:
            raise TakenOver(
                "a dump is preparing the store for another version of the job: let it end. If it "
                "was stopped for good, run `tidemill status --forget`"
            )
        self.heartbeat = _heartbeat or Heartbeat(input=OWN_INPUT)
        self.heartbeat.era = self._era = release.era
        self.heartbeat.routes = [route.id for route in job.routes.values()]
        self.all_counts: list[Counter[str]] = []
        self.input_counts: list[Counter[str]] = []
        """Those of the feed, and of the threads that apply its changes."""
        self.inputs: list[Feed | Poller | Audit | RowSender | AlertSender | Trouble] = []
        """Its heartbeat tells of their `trouble`."""
        self.drops = Drops(self._state, job.upstreams[self.heartbeat.upstream])
        self._watchdog = Watchdog(self._state, self._tuning.stall_s)
        self._buffer, self._watermarks = Buffer(self._tuning), Watermarks(self._state)
        self._pool, self._cache = (
            ProcessPool.of(job, store, self._tuning),
            Cache(self._tuning.cache_mb),
        )
        self._shards: Collection[int] = ()
        self._latest: deque[Change] = deque(maxlen=0)
        """A sample of the newest changes, if there is an audit."""
        writer = self._writer()
        self._fanouts = BackgroundJob(
            partial(self._advance, writer), writer.close, self._buffer.fail
        )
        self._indirect = self._start_indirect()
        self._background = list(self._start_background())
        self._threads = []
        for lane in *(n % self._dispatcher.lanes for n in range(self._tuning.threads)), HOT:
            apply = partial(self._apply, lane, writer := self._writer())
            self.input_counts.append(writer.counts)
            self._threads.append(start_thread(apply, writer.close, self._buffer.fail))
        self._reporter = Reporter(self._state, self.heartbeat)
        self._reporter.start(self._fill_heartbeat)

    def emit(self, source: str, record: Mapping[str, Any]) -> None:
        """Add an event."""
        self.submit([change.event(self._job.source(source, events=True), record, self._job.epoch)])

    def advance(self, time_ms: int) -> None:
        """Say that every event that arrived before this time has been emitted, so windows close."""
        self.submit([], partial(self._watermarks.save, OWN_INPUT, {"": time_ms}, self._job.events))

    def upsert(
        self, source: str, record: Mapping[str, Any], position: str | int, upstream: str = ""
    ) -> None:
        """Insert or update a row. Of two changes to one row, the higher position wins.

        A source with several upstreams needs the name of the one that the position is of.
        """
        schema, log, at = self._placed(source, position, upstream)
        self.submit([change.upsert(schema, record, log.version(schema, at))])

    def delete(
        self, source: str, record: Mapping[str, Any], position: str | int, upstream: str = ""
    ) -> None:
        """Delete the row with this record's key."""
        schema, log, at = self._placed(source, position, upstream)
        self.submit(self._job.deletion(schema, record, log, at))

    def submit(self, changes: Sequence[Change], then: Callable[[], object] | None = None) -> None:
        """Buffer changes, waiting for room. `then` runs once they and all earlier are stored."""
        self._latest += changes[-1:]
        if any([each.value for each in changes if not each.key]):  # noqa: C419
            # A cascade must find the children as they were, so nothing may overtake it.
            size = min(
                self._tuning.page_rows, self._tuning.batch_records, self._tuning.buffer_records
            )
            for at in range(0, len(changes), size):
                self._buffer.flush()
                self._buffer.put({0: changes[at : at + size]}, None)
            self._buffer.flush()
            changes = ()
        self._buffer.put(self._dispatcher.deal(changes), then)

    def mark(self, applied: Callable[[], object], stored: Callable[[], object]) -> None:
        """For the reader: hear when the changes so far have their direct rows, and when all."""
        self._buffer.put({}, stored, applied)

    def start_audit(self, input: Input) -> None:
        """For the reader: compare an input's mirrors with `input.audit`, in the background."""
        self._latest = deque(maxlen=AUDITED_OF_LATEST)
        self.inputs.append(audit := Audit(self._writer(), input, self._latest))
        self._background.append(BackgroundJob(audit.run, audit.close, self._buffer.fail))

    def flush(self) -> None:
        """Return once every change so far, and every window that has closed, is in the tables."""
        self._buffer.flush()
        self._finish([self._fanouts], now_ms())
        if self._watermarks.slowest():
            self._finish([*self._background, self._fanouts], now_ms())

    def end(self, input: str, time_ms: int) -> None:
        """Finish all work for an input that was read to its end, as it stood at `time_ms`."""
        self._buffer.flush()
        self._finish([self._fanouts], time_ms)
        self._watermarks.release(input)
        self._finish(self._background, time_ms)

    @property
    def counts(self) -> Counter[str]:
        return _total(self.all_counts)

    def close(self, *, finish: bool = True) -> None:
        """Write what is buffered, and clean up. Without `finish`, fan-outs wait in the store."""
        self._buffer.close()
        for thread in self._threads:
            thread.join()
        try:
            self._finish([self._indirect.job, *[self._fanouts] * finish], now_ms())
        except BaseException as error:
            self._buffer.fail(error)
        for job in *self._background, self._indirect.job, self._fanouts:
            job.close()
        if self._pool:
            self._pool.close()
        self._watchdog.close()
        if not self._buffer.error or isinstance(self._buffer.error, TakenOver):
            with suppress(StoreError):  # a receiver may have been added while this one wrote
                self._state.leave()
        failure = self._buffer.error
        self._reporter.end(ending(failure) if failure else self.heartbeat.ended or "finished")
        if failure:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *more: object) -> None:
        try:
            if error:
                self.heartbeat.ended = f"its program raised {type(error).__name__}"
            elif not self._buffer.is_closed:
                self.end(OWN_INPUT, now_ms())
        finally:
            self.close()

    def _fill_heartbeat(self) -> Counter[str]:
        sources, hot = self._job.sources, sorted(self._dispatcher.hot)
        self.heartbeat.buffer = self._buffer.size / self._tuning.buffer_records
        self.heartbeat.hot_keys = [
            f"{name} {sources[name].key.describe(key)}" for name, key in hot if key
        ]
        times = (place.time for place in list(self.heartbeat.places.values()))
        self.heartbeat.dropping = self.drops.update(
            min(times, default=now_ms()), _total(self.input_counts)
        )
        self.heartbeat.troubles = [each.trouble for each in self.inputs if each.trouble]
        audits = (each.lag_s for each in self.inputs if isinstance(each, Audit))
        self.heartbeat.audit_lag_s = next(audits, None)
        return self.counts

    def _placed(
        self, name: str, position: str | int, upstream: str
    ) -> tuple[SourceSchema, Upstream, Position]:
        source = self._job.source(name)
        if upstream not in source.upstreams and (upstream or len(source.upstreams) > 1):
            raise WrongArgument(unknown(f"upstream of {name}", upstream, source.upstreams))
        found = self._job.upstreams[upstream or source.upstreams[0]]
        return source, found, change.parse_position(position, found.kind)

    def _writer(self) -> Writer:
        job, store, id = self._job, self._state.store, self.heartbeat.id
        writer = Writer(
            job, store, self._tuning, self._cache, helpers=self._pool, worker=id, role="stream"
        )
        writer.state.pin(self._era)
        self.all_counts.append(writer.counts)
        self._watchdog.watched.append(writer.context.activity)
        return writer

    def _start_indirect(self) -> IndirectBuilds:
        self.input_counts.append((writer := self._writer()).counts)
        return IndirectBuilds(
            self._state, writer, self._buffer, partial(self._wake_fanouts, writer)
        )

    def _wake_fanouts(self, writer: Writer) -> None:
        if writer.fanouts.added:
            writer.fanouts.added = 0
            self._fanouts.wake()

    def _start_background(self) -> Iterator[BackgroundJob]:
        """Yield the jobs that workers divide by shard, in the order in which they must finish."""
        job, jobs = self._job, list[tuple[Callable[..., Rests], Callable[[], None]]]()
        for source in filter(lambda each: each.options.poll, job.inputs.values()):
            self.inputs.append(poller := Poller(writer := self._writer(), source))
            jobs.append((poller.run, writer.close))
        if job.is_timed:
            jobs.append((Timekeeper(writer := self._writer(), self.heartbeat).fire, writer.close))
            jobs.append((Timekeeper(writer := self._writer(), self.heartbeat).expire, writer.close))
        for name in job.receivers:
            context = Context(job, self._state.store, self._tuning)
            context.state.pin(self._era)
            self.all_counts.append(context.counts)
            if route := job.routes.get(name):
                self.inputs.append(rows := RowSender(context, route))
                jobs.append((rows.run, rows.close))
            else:
                self.inputs.append(alerts := AlertSender(context, name))
                jobs.append((alerts.run, alerts.close))
        if any(each.is_sharded for each in job.captured.values()) or self._state.release().rereads:
            yield BackgroundJob(self._forget_ended, lambda: None, self._buffer.fail)
        if jobs:
            self._divide(None)
            yield BackgroundJob(self._divide, lambda: None, self._buffer.fail)
        for run, close in jobs:
            yield BackgroundJob(partial(self._on_shards, run), close, self._buffer.fail)

    def _forget_ended(self, end: int | None) -> Iterator[float]:
        clashes.forget_ended(self._state)
        guesses.forget_ended(self._state)
        yield 5

    def _divide(self, end: int | None) -> Iterable[None]:
        self._shards = share(self._state, self.heartbeat.id, self._job.shards)
        return ()

    def _on_shards(self, run: Callable[..., Rests], end: int | None) -> Rests:
        """At the end of an input it does all that is due, whoever's shard that is."""
        return run(range(self._job.shards) if end else self._shards, end)

    def _apply(self, lane: int, writer: Writer) -> None:
        while chunks := self._buffer.take(lane):
            if size := sum(chunk.taken for chunk in chunks):
                # A large batch is behind anyway, and builds a root once for all that reach it.
                defers = size < DEFERRING_PAGES * self._tuning.page_rows and self._indirect.has_room
                writer.apply(
                    (change for chunk in chunks for change in chunk.take_changes()),
                    partial(self._buffer.await_earlier, chunks),
                    is_logged=self.heartbeat.input != OWN_INPUT,
                    defer=partial(self._indirect.add, chunks) if defers else None,
                )
            if not chunks[0].is_set_aside:
                self._buffer.finish(chunks)
            self._wake_fanouts(writer)
            if lane == HOT:
                writer.counts["hot"] += size
                time.sleep(HOT_PAUSE_S)

    def _advance(self, writer: Writer, end: int | None) -> Iterator[float]:
        started = time.monotonic()
        if end:
            writer.finish()
        elif not self._buffer.error and writer.fanouts.advance() and not self._buffer.is_behind:
            # Resting as long as it worked leaves the store at least half to the other changes.
            worked_s = time.monotonic() - started
            self._buffer.give_way(worked_s)
            yield worked_s
        else:
            yield FANOUT_REST_S

    def _finish(self, jobs: Iterable[BackgroundJob], end: int) -> None:
        for job in jobs:
            if not self._buffer.error:
                job.finish(end)
        if self._buffer.error:
            raise self._buffer.error


def _tuning(arguments: Mapping[str, Any]) -> Tuning:
    try:
        return Tuning(**arguments)
    except ValidationError as error:
        [name, *_], problem = error.errors()[0]["loc"], error.errors()[0]["msg"]
        known = Tuning.model_fields
        what = f"{name}: {problem}" if name in known else unknown("argument", name, known)
        raise WrongArgument(f"Worker: {what}") from None


def _total(counts: Iterable[Counter[str]]) -> Counter[str]:
    """Other threads may be adding to them."""
    total = Counter[str]()
    for each in counts:
        total.update(dict(each))
    return +total
