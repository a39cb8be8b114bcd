"""Run a container in the background, and watch it."""

import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from tidemill.errors import StepError, TidemillError, unknown
from tidemill.job.conf import Tuning
from tidemill.protocol.state import State
from tidemill.run.board import Board, Report, Stopped, total
from tidemill.run.container import Container
from tidemill.run.work import Work
from tidemill.stream.feed import FORMATS, Input

WATCH_S = 0.25


@dataclass
class Driver:
    state: State
    container: Container
    tuning: Tuning = field(default_factory=Tuning)
    stop: threading.Event = field(default_factory=threading.Event)
    """Set it, and tasks finish their batch and end."""
    show: Callable[[str, Counter[str], float | None], None] = lambda *progress: None
    """Called now and then with the stage, its figures, and the part of it that is done."""

    def stream(self, input: Input) -> Counter[str]:
        if input.format not in FORMATS:
            raise TidemillError(unknown("format", input.format, FORMATS))
        input = Input(str(Path(input.location).resolve()), input.format, input.until_idle)
        self.state.join()
        work = self._work(0)
        return total(self._watch("stream", work, (), lambda: self.container.stream(work, input)))

    def run(self, stage: str, run: int, tasks: dict[str, str]) -> Counter[str]:
        """Do those of the named tasks that this run has not finished, and total all of them."""
        work = self._work(run)
        _, done = Board(self.state, work.attempt, run).read()
        todo = [task for name, task in tasks.items() if name not in done]
        if not todo:
            return total(done[name] for name in tasks)
        return total(self._watch(stage, work, tasks, lambda: self.container.run(work, todo)))

    def _work(self, run: int) -> Work:
        job, store = self.state.job, self.state.store
        return Work(str(job.path), store.location, dict(self.tuning), uuid.uuid4().hex, run)

    def _watch(
        self, stage: str, work: Work, names: Collection[str], action: Callable[[], None]
    ) -> list[Report]:
        board = Board(self.state, work.attempt, work.run)
        outcome = _in_background(action)
        stopping = ended = False
        while not ended:
            ended = bool(wait([outcome], WATCH_S).done)
            if self.stop.is_set() and not stopping:
                board.stop()
                stopping = True
            live, done = board.read()
            done = {name: done[name] for name in names if name in done}
            reports = list((live | done).values())
            self.show(stage, total(reports), len(done) / len(names) if names else None)
        board.clear(finished=False)
        failure = outcome.exception()
        if failure or len(done) < len(names):
            if report := next((report for report in reports if report.error), None):
                raise StepError(report.error, report.source, report.key) from failure
            if stopping and names:
                raise Stopped("stopped before the end: the same command resumes from here")
            raise failure or TidemillError(f"the container left {stage} tasks undone")
        return reports


def _in_background(action: Callable[[], None]) -> Future[None]:
    """Signals reach only the main thread, and an engine must not keep it from them."""
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            action()
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
