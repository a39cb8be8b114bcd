"""One run of `full` or `rebuild`: how it resumes, takes effect, reports and ends.

A dump is staged at first: what it writes counts for nothing, and the stream runs on as it was.
After its guards it takes effect, in one write of the release. Then it builds the rows.
"""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace as with_fields
from typing import Self

import msgspec
from msgspec.structs import replace

from tidemill.connectors.files.parts import Part
from tidemill.model.errors import EngineError, Stopped, StoreError, TakenOver, TidemillError
from tidemill.model.times import now_ms
from tidemill.runtime import edits, revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.stream.background import BackgroundJob
from tidemill.runtime.tasks.load import Compare, Load
from tidemill.runtime.tasks.reading import DatabasePart
from tidemill.runtime.tasks.sending import FillReplica
from tidemill.runtime.tasks.task import Task
from tidemill.state import dumps, fills, owners, releases
from tidemill.state.heartbeat import DUMP, Reporter, fired_until, heartbeats
from tidemill.state.layout import OWED_ALERTS, OWNERS_TABLE
from tidemill.state.mirror import Mirror
from tidemill.state.state import State
from tidemill.state.values import EVERY_PART, DumpNote, Heartbeat, Release
from tidemill.state.watermarks import Watermarks

log = logging.getLogger("tidemill")


class Dump:
    """Use it in a `with` block. It carries on an unfinished one that had the same job and input."""

    def __init__(
        self,
        driver: Driver,
        command: str,
        input: object,
        again: bool = False,
        is_live: bool = False,
        rolls_back: str = "",
    ) -> None:
        """An input that `is_live` changes, so what an earlier run read of it goes out of date.

        A rollback names the revision that it leaves in `rolls_back`.
        """
        self._show, self.driver = driver.show, with_fields(driver, show=self._report)
        self.state = state = driver.state
        self._reporter = Reporter(state, Heartbeat(DUMP, command=command))
        self._counts = Counter[str]()
        self._latest = Counter[str]()
        """The counts of the pass in hand."""
        self._mirror, self._again, self._rolls_back = Mirror(state), again, rolls_back
        self.before = state.stored()
        """The release as this command found it."""
        check_job(state, self.before, again)
        if not self.before:
            state.store.prepare([state.table, state.sets, OWNERS_TABLE, *state.job.tables])
        if revisions.is_superseded(state) and not (rolls_back or state.job.based_on):
            log.warning("these are the files of an earlier version, which now replaces the store's")
        parts = command, state.job.logic, state.ours.holds, input
        signature = hashlib.sha256(msgspec.json.encode(parts)).hexdigest()
        same = (note for note in dumps.notes(state) if note.signature == signature)
        if is_live:
            same = (n for n in same if dumps.is_in_effect(n, self.before) or dumps.may_resume(n))
        resumed = next((note for note in same if _can_go_on(note, self.before)), None)
        self.is_resumed = bool(resumed)
        self._note = resumed or self._new_note(command, signature)
        self.run, self.quiet_until = self._note.run, self._note.quiet_until
        self.started = self._note.started
        self.is_in_effect = dumps.is_in_effect(self._note, self.before)
        self._save(refusal="", seen=now_ms())

    def read(self, stage: str, tasks: Sequence[Load | Compare]) -> Counter[str]:
        """Databases are read from this machine, so that their passwords stay off the cluster."""
        here = [task for task in tasks if isinstance(task.part, DatabasePart)]
        counts = self.do(stage, [task for task in tasks if isinstance(task.part, Part)])
        with self.driver.locally() as driver:
            return counts + self.do(stage, here, driver)

    def do(self, stage: str, tasks: Sequence[Task], driver: Driver | None = None) -> Counter[str]:
        if self.driver.stop.is_set():
            raise Stopped("stopped before the end: the same command resumes from here")
        if not tasks:
            return Counter()
        self._check_standing(self.state.stored())
        if self._reporter.heartbeat.done:  # or this pass would show as far on as the last one
            self._reporter.heartbeat.done = 0
            self._reporter.beat(self._counts)
        self._save(stage=stage, seen=now_ms())
        named = {task.name: task.encode() for task in tasks}
        try:
            counts = (driver or self.driver).run(stage, self.run, named, self.quiet_until)
        except TidemillError as error:
            if not isinstance(error, StoreError):
                self._check_standing(self.state.stored())  # which is then the cause
            raise
        self._counts, self._latest = self._counts + counts, Counter()
        return counts

    def take_effect(
        self, following: Callable[[Release], Release], parts: Collection[str] = (EVERY_PART,)
    ) -> Release:
        """Replace the stored release with what `following` makes of it, unless another dump has.

        The dump is then to build these parts of the job, and any that are stale or left unbuilt.
        """

        def decide(stored: Release) -> Release | None:
            self._check_standing(stored)
            if stored.run == self.run:
                return None
            check_job(self.state, self.before, self._again, stored)
            release = releases.without_widening(following(stored))
            release = revisions.rolling_back(stored, release, self._rolls_back)
            ours = {"run": self.run, "build_ticket": 0, "unfinished": self._note.command}
            building = sorted({*parts, *release.stale, *stored.building})
            return replace(release, turn=stored.turn + 1, building=building, **ours)

        revisions.take_over(self.state, self.driver.tuning, decide, self._note)
        self.is_in_effect, ticket = True, self.state.ticket()
        return self.update(
            lambda release: replace(release, build_ticket=release.build_ticket or ticket)
        )

    def update(self, change: Callable[[Release], Release]) -> Release:
        """Change the release, as long as it is this dump's."""

        def checked(release: Release) -> Release:
            self._check_standing(release)
            return change(release)

        return self.state.update(checked)

    def index_ranges(self, source: str) -> list[tuple[bytes, bytes]]:
        indexes = self._mirror.indexes[source].values()
        return [edges for index in indexes for edges in self.driver.ranges(source, index.prefix)]

    def __enter__(self) -> Self:
        self._beating = BackgroundJob(self._beat, lambda: None, lambda error: None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, *more: object) -> None:
        with closing(self._beating):
            if not error:
                self._fill_replicas()
        if not error:
            self._finish()
            return
        self._reporter.heartbeat.ended = "stopped"
        is_mishap = isinstance(error, Stopped | StoreError | EngineError)
        is_refused = isinstance(error, TidemillError) and not (is_mishap or self.is_in_effect)
        with suppress(StoreError):
            self.state.store.probe()
            self._reporter.beat(self._counts + self._latest)
            if _can_go_on(self._note, self.state.stored()):
                self._save(seen=0, refusal=str(error) if is_refused else "")
            else:
                dumps.forget(self.state, [self._note])

    def _new_note(self, command: str, signature: str) -> DumpNote:
        state, now = self.state, now_ms()
        # A stream that is behind has yet to send the alerts of the time that it has not reached.
        reached = Watermarks(state).slowest_live() if self.before else None
        turn = self.before.turn if self.before else 0
        note = DumpNote(command, signature, state.ticket(), turn, now, min(now, reached or now))
        if state.job.rules and (fired := fired_until(heartbeats(state))):
            state.note(OWED_ALERTS, (fired, note.quiet_until))
        return replace(note, found=next(iter(self.before.revisions if self.before else ()), None))

    def _check_standing(self, release: Release | None) -> None:
        if _can_go_on(self._note, release):
            return
        command = self._note.command
        if dumps.is_in_effect(self._note, release):
            raise TakenOver(f"the same {command} was running twice, and the other has finished it")
        if self.is_in_effect:
            raise TakenOver(
                f"another dump, or another version of the job, has taken over from this {command}"
            )
        raise TakenOver(
            f"another dump, or another version of the job, took effect first, so this {command} "
            "has changed nothing: run it again if it is still needed"
        )

    def _report(self, stage: str, counts: Counter[str], done: float | None) -> None:
        self._latest, self._reporter.heartbeat.done = counts, done
        self._show(stage, counts, done)

    def _beat(self, end: int | None) -> Iterator[float]:
        """From a thread, since the command may be long in one call, as when it uploads files."""
        with suppress(StoreError):  # the dump itself will meet it, and say so
            self._reporter.beat(self._counts + self._latest)
            dumps.save(self.state, replace(self._note, seen=now_ms()))
        yield 1

    def _save(self, **fields: object) -> None:
        self._note = replace(self._note, **fields)
        dumps.save(self.state, self._note)

    def _fill_replicas(self) -> None:
        since = self.update(lambda release: release).build_ticket
        for name, replica in revisions.live_replicas(self.state, self.driver.tuning).items():
            replica.begin_fill()
            ranges = self.driver.table_ranges(self.state.job.tables[name])
            nonce = self.state.ticket()
            self.do("fill", [FillReplica(name, *edges, since, nonce) for edges in ranges])
            replica.end_fill()

    def _finish(self) -> None:
        state = self.state

        def finished(release: Release) -> Release:
            # A rebuild cannot stand in for a `full` that has yet to take in all of its input.
            unfinished = "full" if release.lacks_input(state.job.captured) else ""
            return replace(
                fills.after_a_dump(release), stale=[], building=[], unfinished=unfinished
            )

        release = self.update(finished)
        self._reporter.heartbeat.ended = "finished"
        self._reporter.beat(self._counts)
        dumps.forget(state, (note for note in dumps.notes(state) if note.turn < release.turn))


def check_job(
    state: State, before: Release | None, again: bool, now: Release | None = None
) -> None:
    """Raise unless this job may take the store over. `before` is how the command found it."""
    stored = now or before or state.ours
    releases.check_keys(stored, state.ours)
    owners.check(state.job, state.store, before)
    if not again:
        revisions.check_not_rolled_back(state.job, stored)
    if not now and (state.job.based_on or not again):  # taking over checks it once more
        edits.check(state.job, stored)


def _can_go_on(note: DumpNote, release: Release | None) -> bool:
    is_unfinished = bool(release and release.unfinished == note.command)
    return dumps.is_staged(note, release) or (dumps.is_in_effect(note, release) and is_unfinished)
