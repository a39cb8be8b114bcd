"""Progress on stderr, and signals."""

import logging
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Show = Callable[[str, Counter[str], float | None], None]
LOG_EVERY_S = 10
LABELS = {
    "copied": "rows copied",
    "read": "records read",
    "changes": "changes applied",
    "stale": "older than the snapshot",
    "skipped": "messages skipped",
    "counted": "rows counted",
    "swept": "swept",
    "written": "rows written",
    "pruned": "cells pruned",
    "rejected": "kept as dead letters",
    "replayed": "dead letters replayed",
    "roots": "roots checked",
    "rows": "rows checked",
    "in flight": "in flight",
    "wrong": "wrong",
    "repaired": "repaired",
}


def describe(counts: Counter[str]) -> str:
    figures = [f"{counts[name]:,} {label}" for name, label in LABELS.items() if counts[name]]
    if ignored := sorted(name[8:] for name in counts if name.startswith("ignored:")):
        some = ", ".join(ignored[:3]) + ", ..." * (len(ignored) > 3)
        figures.append(f"{len(ignored)} undeclared columns ignored ({some})")
    return ", ".join(figures) or "nothing new"


def show_logs(of_libraries: bool) -> None:
    """Engines log each failure with a traceback, and we report it in a line."""

    def wanted(record: logging.LogRecord) -> bool:
        return of_libraries or record.name == "tidemill" or "site-packages" not in record.pathname

    handler = logging.StreamHandler()
    handler.addFilter(wanted)
    logging.basicConfig(format="%(message)s", handlers=[handler])


@contextmanager
def progress() -> Iterator[Show]:
    """A bar for each stage on a terminal, and otherwise a line now and then."""
    if not sys.stderr.isatty():
        yield _lines()
        return
    columns = TextColumn("{task.description:7}"), BarColumn(20), TimeElapsedColumn()
    figures = TextColumn("{task.fields[figures]}")
    with Progress(SpinnerColumn(), *columns, figures, console=Console(stderr=True)) as bars:
        stages = {}

        def show(stage: str, counts: Counter[str], done: float | None) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(stage, total=None if done is None else 1, figures="")
            bars.update(stages[stage], completed=done, figures=describe(counts))

        yield show


def _lines() -> Show:
    due, last = time.monotonic() + 1, ""

    def show(stage: str, counts: Counter[str], done: float | None) -> None:
        nonlocal due, last
        line = f"{stage}: {describe(counts)}" + (f" ({done:.0%} of tasks)" if done else "")
        if counts and line != last and time.monotonic() > due:
            print(line, file=sys.stderr)
            due, last = time.monotonic() + LOG_EVERY_S, line

    return show


def stop_on_signal() -> threading.Event:
    """The first SIGINT or SIGTERM sets the event. A second ends the process, which is safe too."""
    stop = threading.Event()
    signals = signal.SIGINT, signal.SIGTERM

    def handle(*_: object) -> None:
        stop.set()
        for number in signals:
            signal.signal(number, signal.SIG_DFL)

    for number in signals:
        signal.signal(number, handle)
    return stop
