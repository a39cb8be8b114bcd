"""Pump an input into a worker, as whichever version of the job the store names."""

import logging
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial

from tidemill.errors import TakenOver, TidemillError
from tidemill.events.progress import Progress
from tidemill.job.conf import Tuning
from tidemill.protocol.state import State
from tidemill.run import versions
from tidemill.stream.feed import Feed, Input, feed_class
from tidemill.stream.worker import Worker
from tidemill.times import now_ms
from tidemill.watch.pulse import Place, Pulse, ending

MARK_MS = 500
CHECK_S = 50

log = logging.getLogger("tidemill")


class Reader:
    def __init__(self, state: State, tuning: Tuning, input: Input) -> None:
        self._state, self._tuning, self._input = state, tuning, input
        self._version = versions.id_of(state.job) if tuning.live else ""
        self._earlier: Counter[str] = Counter()
        self._worker: Worker | None = None
        self._asked = b""

    def counts(self) -> Counter[str]:
        return self._earlier + (self._worker.counts if self._worker else Counter())

    def run(self) -> Generator[int, None, None]:
        """Yield the size of each poll. A position is committed only after its changes are written,
        so whatever one version leaves undone, the next reads again.
        """
        while True:
            yield from self._await_version()
            try:
                if (yield from self._read()):
                    return
            except TakenOver:
                if not self._is_outdated():
                    raise

    def _await_version(self) -> Iterator[int]:
        """The store's version may have to wait for a dump to load what it reads."""
        is_waiting = False
        while self._version:
            if self._is_outdated():
                self._state, self._version = versions.running(self._state, self._version)
                log.warning("now running version %s of the job", self._version)
            if not ((stored := self._state.stored()) and self._state.lacking(stored)):
                return
            if not is_waiting:
                log.warning("waiting for `tidemill full` to load what this version reads")
            is_waiting = True
            time.sleep(MARK_MS / 1000)
            yield 0

    def _is_outdated(self) -> bool:
        known = versions.history(self._state) if self._version else []
        return bool(known) and known[0].id != self._version

    def _read(self) -> Generator[int, None, bool]:
        """Say if the input has ended."""
        state, is_at_end = self._state, False
        with closing(feed_class(self._input)(self._input, state)) as feed:
            self._earlier = self.counts()
            self._worker = worker = Worker(state.job, state.store, **dict(self._tuning))
            worker.more_counts.append(feed.counts)
            worker.pulse.input, worker.pulse.version = self._input.name, self._version
            try:
                is_at_end = yield from self._pump(feed, worker)
            except Exception as error:
                worker.pulse.ended = ending(error)
                raise
            finally:
                worker.pulse.ended = worker.pulse.ended or ("" if is_at_end else "stopped")
                worker.close(finish=is_at_end)
        return is_at_end

    def _pump(self, feed: Feed, worker: Worker) -> Generator[int, None, bool]:
        input, started, marked = feed.input.name, now_ms(), 0
        progress = Progress(self._state) if self._state.job.is_timed else None

        def written(times: dict[str, int], positions: dict[str, str], sources: set[str]) -> None:
            if progress:
                progress.save(input, times, sources)
            worker.pulse.sources = sorted(sources)
            worker.pulse.places |= {n: Place(positions[n], times[n], now_ms()) for n in times}

        def mark() -> None:
            times = feed.progress()
            positions = {name: feed.position(name) for name in times}
            worker.submit([], partial(written, times, positions, set(feed.carried)))

        # A partition lags from the start, even if no batch of it is ever written.
        worker.pulse.places = dict.fromkeys(feed.partitions(), Place("", 0, started))
        if progress:
            progress.hold(input, feed.partitions())
        yield 0
        while batch := feed.poll(self._tuning.batch_records):
            worker.submit(batch.changes, batch.commit)
            size, batch = len(batch.changes), None  # which frees the changes as they are applied
            if now_ms() > marked + MARK_MS:
                mark()
                marked = now_ms()
                if self._is_outdated():
                    return False
                self._consider(worker.pulse)
            yield size
        mark()
        worker.end(input, started)
        return True

    def _consider(self, pulse: Pulse) -> None:
        """Say if a proposed version loads on this machine. Another process tries, to spare ours."""

        def answer(proposal: str) -> None:
            try:
                job = versions.path(self._state, proposal.partition(" ")[0])
                command = sys.executable, "-P", "-m", "tidemill", "check", str(job)
                done = subprocess.run(command, capture_output=True, text=True, timeout=CHECK_S)
                problem = (done.stderr or "it crashed") if done.returncode else ""
                pulse.answers = {proposal: problem.replace(f"{job.parent}/", "").strip()[-2000:]}
            except (TidemillError, subprocess.TimeoutExpired) as error:
                pulse.answers = {proposal: str(error)}

        if self._version and (asked := self._state.noted("proposed")) and asked != self._asked:
            self._asked = asked
            threading.Thread(target=answer, args=[asked.decode()], daemon=True).start()
