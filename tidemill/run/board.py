"""Tasks and their driver talk through the store, so every container reports and stops alike."""

import time
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec

from tidemill.errors import StepError, StoreError, TidemillError
from tidemill.protocol.state import State

BEAT_S = 0.25


class Stopped(TidemillError):
    """The driver asked for the work to end."""


class Report(msgspec.Struct, frozen=True):
    counts: dict[str, int] = {}
    error: str = ""
    source: str = ""
    key: bytes = b""
    ended: bool = False
    """A reader has ended, and starting it again would not help."""


class Board:
    """`attempt` is one run of a command. `run` is the same for all attempts at one dump."""

    def __init__(self, state: State, attempt: str, run: int) -> None:
        self._store, self._table = state.store, state.table
        self._live = f"live/{attempt}".encode()
        self._stop = f"stop/{attempt}".encode()
        self._done = f"done/{run}".encode()
        self._next_beat = 0.0
        self._last: tuple[str, Report] | None = None

    def beat(self, name: str, counts: Callable[[], Counter[str]]) -> None:
        """Show a task's progress, now and then. Raises Stopped when the driver says so."""
        if time.monotonic() >= self._next_beat:
            self.report(name, counts())
            if self._store.get(self._table, [self._stop]):
                raise Stopped("stopped")
            self._next_beat = time.monotonic() + BEAT_S

    def report(
        self, name: str, counts: Counter[str], error: Exception | None = None, ended: bool = False
    ) -> None:
        report = Report(dict(+counts), ended=ended)
        if isinstance(error, StepError):
            report = Report(report.counts, str(error), error.source, error.key, ended=True)
        elif error:
            kind = "" if isinstance(error, TidemillError) else f"{type(error).__name__}: "
            report = Report(
                report.counts, f"{kind}{error}", ended=not isinstance(error, StoreError)
            )
        if (name, report) != self._last:
            self._write(self._live, name, report)
            self._last = name, report

    def finish(self, name: str, counts: Counter[str]) -> None:
        self._write(self._done, name, Report(dict(+counts)))

    def stop(self) -> None:
        self._write(self._stop, "stop", Report())

    def read(self) -> tuple[dict[str, Report], dict[str, Report]]:
        """Return the reports of this attempt's tasks, and those of the run's finished tasks."""
        rows = self._store.get(self._table, [self._live, self._done])
        live, done = (
            {
                name.decode(): msgspec.json.decode(value, type=Report)
                for name, value in cells.items()
            }
            for cells in (rows.get(self._live, {}), rows.get(self._done, {}))
        )
        return live, done

    def clear(self, *, finished: bool) -> None:
        rows = [self._live, self._stop, self._done] if finished else [self._live, self._stop]
        self._store.delete(self._table, self._store.get(self._table, rows))

    def _write(self, row: bytes, name: str, report: Report) -> None:
        self._store.put(self._table, {row: {name.encode(): msgspec.json.encode(report)}})


def total(reports: Iterable[Report]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report.counts)
    return counts
