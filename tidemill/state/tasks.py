"""Tasks and their driver talk through the store, so every container reports and stops alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tidemill.model.errors import StepError, Stopped, StoreError, described, outcome_of
from tidemill.state.layout import DONE, RUNNING, STOP
from tidemill.state.state import State
from tidemill.state.values import Report

REPORT_S = 0.25


class TaskStatus:
    """`attempt` is one run of a command. `run` is the same for all attempts at one dump."""

    def __init__(self, state: State, attempt: str, run: int) -> None:
        self._state = state
        self._live, self._stop = RUNNING.join(attempt), STOP.join(attempt)
        self._done = DONE.join(run)
        self._next_report = 0.0
        self._last: tuple[str, Report] | None = None

    def progress(self, name: str, counts: Callable[[], Counter[str]]) -> None:
        """Show a task's progress, now and then. Raises Stopped when the driver says so."""
        if time.monotonic() >= self._next_report:
            self.report(name, counts())
            if self._state.row(self._stop):
                raise Stopped("stopped")
            self._next_report = time.monotonic() + REPORT_S

    def report(
        self, name: str, counts: Counter[str], error: Exception | None = None, ended: bool = False
    ) -> None:
        report = Report(dict(+counts), ended=ended)
        if isinstance(error, StepError):
            report = Report(report.counts, str(error), error.source, error.key, ended=True)
        elif error:
            report = Report(
                report.counts, described(error), ended=not isinstance(error, StoreError)
            )
        if error:
            report = replace(report, outcome=outcome_of(error))
        if (name, report) != self._last:
            self._write(self._live, name, report)
            self._last = name, report

    def finish(self, name: str, counts: Counter[str]) -> None:
        self._write(self._done, name, Report(dict(+counts)))

    def stop(self) -> None:
        self._state.save(STOP, {self._stop: Report()})

    def read(self) -> tuple[dict[str, Report], dict[str, Report]]:
        """Return the reports of this attempt's tasks, and those of the run's finished tasks."""
        rows = self._state.get([self._live, self._done])
        live, done = (
            {name.decode(): RUNNING.cell.decode(value) for name, value in cells.items()}
            for cells in (rows.get(self._live, {}), rows.get(self._done, {}))
        )
        return live, done

    def clear(self, *, finished: bool) -> None:
        rows = [self._live, self._stop, self._done] if finished else [self._live, self._stop]
        self._state.delete(self._state.get(rows))

    def _write(self, row: bytes, name: str, report: Report) -> None:
        self._state.put({row: {name.encode(): RUNNING.cell.encode(report)}})


def total(reports: Iterable[Report]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report.counts)
    return counts
