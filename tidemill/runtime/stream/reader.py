"""Pump an input into a worker, as whichever revision of the job the store names."""

import logging
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec

from tidemill.core.database import Database
from tidemill.core.feed import Feed, Input
from tidemill.core.meter import labelled
from tidemill.core.source import feed_class, source_class
from tidemill.model.errors import NeedsDump, SignatureError, TakenOver, TidemillError
from tidemill.model.job import Widening
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.runtime import revisions, widening
from tidemill.runtime.stream.worker import Trouble, Worker
from tidemill.state import releases
from tidemill.state.heartbeat import Reporter, ending, fired_until, heartbeats
from tidemill.state.layout import PAUSE, PROPOSED
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Place
from tidemill.state.watermarks import Watermarks

MARK_MS = 500
CHECK_S = 50
REFUSAL_MS = 10_000
"""How often a version that did not verify is read again, in case it has been signed since."""

log = logging.getLogger("tidemill")
_loading = threading.Lock()
"""Loading a job replaces its modules for the whole process."""


class Reader:
    """One reader of a stream: it polls the feed, and hands each batch to its worker.

    When another revision is published, it closes both, and opens them again as that revision. It
    closes them for a pause too, since Kafka and the databases drop a reader that does not read.
    """

    def __init__(self, state: State, tuning: Tuning, input: Input) -> None:
        self._state, self._tuning, self._input = state, tuning, input
        self._revision = revisions.id_of(state.job) if tuning.live else ""
        self._earlier: Counter[str] = Counter()
        self._worker: Worker | None = None
        self._asked, self._era, self._refusal = "", 0, Trouble()
        self._refused: tuple[str, int] | None = None
        self._widening: Widening | None = None

    def counts(self) -> Counter[str]:
        return self._earlier + (self._worker.counts if self._worker else Counter())

    def run(self) -> Generator[int, None, None]:
        """Yield the size of each poll. A position is committed only after its changes are written,
        so whatever one revision leaves undone, the next reads again.
        """
        while True:
            yield from self._await_resume()
            yield from self._await_revision()
            try:
                if (yield from self._run_revision()):
                    return
            except (TakenOver, NeedsDump):
                if not self._is_outdated():
                    raise
            except TidemillError as error:
                # What only the next version needs must never stop this one.
                if not (self._widening and error.outcome == "bad_input"):
                    raise
                widening.give_up(self._state, self._era, str(error))

    def _is_paused(self) -> bool:
        return self._state.noted(PAUSE) is not None

    def _await_resume(self) -> Iterator[int]:
        if not self._is_paused():
            return
        log.warning("paused: waiting for `tidemill resume`")
        heartbeat = self._worker.heartbeat if self._worker else self._new_heartbeat()
        heartbeat.ended, heartbeat.awaits_resume = "stopped", True
        reporter = Reporter(self._state, heartbeat)
        reporter.start(lambda: heartbeat.counts)
        try:
            while self._is_paused():
                time.sleep(MARK_MS / 1000)
                yield 0
        finally:
            heartbeat.awaits_resume = False
            reporter.end("stopped")

    def _await_revision(self) -> Iterator[int]:
        """The store's revision may have to wait for a dump to load what it reads."""
        is_waiting = False
        while self._revision:
            if self._has_new_revision():
                with _loading:
                    self._state, self._revision = revisions.running(self._state, self._revision)
                log.warning("now running version %s of the job", self._revision)
            if not (
                (stored := self._state.stored()) and releases.lacking(stored, self._state.ours)
            ):
                return
            if not is_waiting:
                log.warning("waiting for `tidemill full` to load what this version reads")
            is_waiting = True
            time.sleep(MARK_MS / 1000)
            yield 0

    def _is_outdated(self) -> bool:
        """A new era of the same logic counts too, since the input may have to be read again."""
        release = self._state.release()
        is_renewed = release.era != self._era and release.logic == self._state.job.logic
        return is_renewed or self._has_new_revision()

    def _has_new_revision(self) -> bool:
        """One that does not verify is never run. Ours runs on, and `status` says why."""
        known = revisions.history(self._state) if self._revision else []
        if not known or known[0].id == self._revision:
            self._refusal.trouble = ""
            return False
        if self._refused == (seen := (known[0].id, now_ms() // REFUSAL_MS)):
            return False
        try:
            revisions.files(self._state, known[0].id)
        except SignatureError as error:
            if self._state.release().logic != self._state.job.logic:
                raise  # nothing that ours writes would count
            if self._refusal.trouble != str(error):
                log.warning("%s", error)
            self._refusal.trouble, self._refused = str(error), seen
            return False
        self._refusal.trouble = ""
        return True

    def _run_revision(self) -> Generator[int, None, bool]:
        """Read and apply until the input ends (True), or there is a pause or a revision (False)."""
        release, is_at_end = self._state.release(), False  # before the feed reads its position
        self._era, self._widening = release.era, release.widening
        state = State(self._state.job.widened(release.widening), self._state.store)
        heartbeat = self._new_heartbeat()
        input = msgspec.structs.replace(self._input, worker=heartbeat.id)
        if release.widening:  # a change that only its new fields spoil is no dead letter
            input = msgspec.structs.replace(input, error_budget=0, audit=None)
        with closing(feed_class(input)(input, state)) as feed:
            # A partition lags from the start, even if no batch of it is ever written.
            unread = Place("", 0, now_ms())
            heartbeat.places = {n: heartbeat.places.get(n, unread) for n in feed.partitions()}
            heartbeat.indirect_places = dict(heartbeat.places)
            self._earlier, tuning = self.counts(), dict(self._tuning)
            self._worker = worker = Worker(state.job, state.store, _heartbeat=heartbeat, **tuning)
            worker.all_counts.append(feed.counts)
            worker.input_counts.append(feed.counts)
            worker.inputs += feed, self._refusal
            try:
                if input.audit:
                    worker.start_audit(input)
                is_at_end = yield from self._pump(feed, worker)
            except Exception as error:
                heartbeat.ended = ending(error)
                raise
            finally:
                heartbeat.ended = heartbeat.ended or ("" if is_at_end else "stopped")
                worker.close(finish=is_at_end)
        return is_at_end

    def _new_heartbeat(self) -> Heartbeat:
        """It starts from the places that earlier workers reached, or a backlog would not show."""
        input = self._input
        earlier = [each for each in heartbeats(self._state) if each.input == input.name]
        places = (named for each in earlier for named in each.places.items())
        latest = dict(sorted(places, key=lambda named: named[1].written))
        return Heartbeat(
            input=input.name,
            upstream=input.upstream,
            version=self._revision,
            places=latest,
            fired_until=fired_until(earlier) or 0,
        )

    def _pump(self, feed: Feed, worker: Worker) -> Generator[int, None, bool]:
        input, started, marked = feed.input.name, now_ms(), 0
        watermarks = Watermarks(self._state) if self._state.job.is_timed else None

        def mark() -> None:
            times = {name: min(at, now_ms()) for name, at in feed.progress().items()}
            positions, sources = {name: feed.position(name) for name in times}, set(feed.carried)

            def places() -> dict[str, Place]:
                return {name: Place(positions[name], times[name], now_ms()) for name in times}

            def applied() -> None:
                worker.heartbeat.sources = sorted(sources)
                worker.heartbeat.places |= places()

            def stored() -> None:
                if watermarks:
                    watermarks.save(input, times, sources)
                worker.heartbeat.indirect_places |= places()

            worker.mark(applied, stored)

        def commit(batch_commit: Callable[[], None]) -> None:
            # A later era may need what this one has skipped, such as a new source's changes.
            if self._state.release().era == self._era:
                batch_commit()

        if watermarks:
            watermarks.hold(input, feed.partitions())
        yield 0
        while batch := feed.poll(self._tuning.batch_records):
            worker.drops.latest_ms = feed.latest_ms
            worker.submit(batch.changes, batch.commit and partial(commit, batch.commit))
            size, batch = len(batch.changes), None  # which frees the changes as they are applied
            if now_ms() > marked + MARK_MS:
                mark()
                marked = now_ms()
                if self._is_outdated() or self._is_paused():
                    return False
                self._answer_proposal(worker.heartbeat)
            yield size
        mark()
        worker.end(input, started)
        self._warn_of_patterns(feed)
        return self._state.release().era == self._era

    def _warn_of_patterns(self, feed: Feed) -> None:
        """Its tables may only have been quiet, so this is no error."""
        for source in self._state.job.captured_by(self._input.upstream):
            is_unseen = source.gathers_tables and source.name not in feed.carried
            if is_unseen and (others := sorted(labelled(feed.counts, "other"))):
                tables = ", ".join(source.tables)
                log.warning(
                    "no table that changed matches %s, but one is named %s", tables, others[0]
                )

    def _database_options(self, folder: Path) -> list[str]:
        """Have `check` ask a database too. A version may name a column that it no longer has."""
        input, job = self._input, self._state.job
        name, kind = source_class(input.location) if input.location else ("", object)
        if not issubclass(kind, Database) or (job.events and not input.upstream):
            return []
        (profile := folder / f".profile-{input.upstream}.json").write_bytes(
            msgspec.json.encode({name: input.settings})
        )
        named = f"{input.upstream}=" * bool(input.upstream) + input.location
        return ["--input", named, "--conf", str(profile)]

    def _answer_proposal(self, heartbeat: Heartbeat) -> None:
        """Tell `publish` if its revision loads on this machine. A subprocess tries to load it."""

        def answer(proposal: str) -> None:
            try:
                job = revisions.path(self._state, proposal.partition(" ")[0])
                command = [sys.executable, "-P", "-m", "tidemill", "check", str(job)]
                command += self._database_options(job.parent)
                done = subprocess.run(command, capture_output=True, text=True, timeout=CHECK_S)
                problem = (done.stderr or "it crashed") if done.returncode else ""
                heartbeat.answers = {
                    proposal: problem.replace(f"{job.parent}/", "").strip()[-2000:]
                }
            except (TidemillError, subprocess.TimeoutExpired) as error:
                heartbeat.answers = {proposal: str(error)}

        if self._revision and (asked := self._state.noted(PROPOSED)) and asked != self._asked:
            self._asked = asked
            threading.Thread(target=answer, args=[asked], daemon=True).start()
