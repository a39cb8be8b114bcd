"""Progress on stderr, and signals."""

import logging
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

Show = Callable[[str, Counter[str], float | None], None]
LOG_EVERY_S = 10
LABELS = {
    "copied": "row(s) copied",
    "read": "record(s) read",
    "changes": "change(s) applied",
    "stale": "older than the snapshot",
    "unchanged": "altered nothing",
    "skipped": "message(s) skipped",
    "counted": "row(s) counted",
    "swept": "swept",
    "written": "row(s) written",
    "late": "late event(s)",
    "expired": "event(s) expired",
    "alerts": "alert(s) raised",
    "sent": "alert(s) sent",
    "silenced": "alert(s) silenced",
    "rows sent": "row(s) sent",
    "exported": "row(s) exported",
    "sends failed": "send(s) failed",
    "pruned": "cell(s) pruned",
    "rejected": "kept as dead letter(s)",
    "replayed": "dead letter(s) replayed",
    "dropped letters": "dead letter(s) dropped",
    "thresholds": "threshold(s) loaded",
    "purged": "row(s) purged",
    "searched": "row(s) searched",
    "erased": "place(s) cleaned",
    "letters erased": "dead letter(s) removed",
    "audited": "row(s) audited",
    "mended": "mended",
    "roots": "root(s) checked",
    "rows": "row(s) checked",
    "received": "checked in receivers",
    "in flight": "in flight",
    "wrong": "wrong",
    "repaired": "repaired",
}
LISTS = {"ignored:": "undeclared column(s) ignored", "other:": "other table(s) ignored"}
LISTS["absent:"] = "field(s) left out, and so null"


def describe(counts: Counter[str], if_none: str = "nothing new") -> str:
    figures = [counted(counts[name], label) for name, label in LABELS.items() if counts[name]]
    for start, label in LISTS.items():
        if names := sorted(n.removeprefix(start) for n in counts if n.startswith(start)):
            some = ", ".join(names[:3]) + ", ..." * (len(names) > 3)
            figures.append(f"{counted(len(names), label)} ({some})")
    return ", ".join(figures) or if_none


def figures(counts: Mapping[str, int]) -> dict[str, int]:
    """Return those that a summary shows."""
    return {name: counts[name] for name in LABELS if counts.get(name)}


def counted(number: int, label: str) -> str:
    """A label spells its plural as `row(s)`."""
    return f"{number:,} {label.replace('(s)', 's' * (number != 1))}"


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
    started, last = time.monotonic(), ""
    due = started + 1

    def show(stage: str, counts: Counter[str], done: float | None) -> None:
        nonlocal due, last
        now, has_news = time.monotonic(), any(map(counts.get, LABELS))
        if has_news:
            line = f"{stage}: {describe(counts)}" + (f" ({done:.0%} of tasks)" if done else "")
        elif done == 0 and now > started + LOG_EVERY_S:
            line = f"{stage}: waiting for its tasks"
        else:
            return
        if line != last and (now > due or (last and done == 1)):
            print(line, file=sys.stderr)
            due, last = now + LOG_EVERY_S, line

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
