"""Time and memory of a command, and the ratios that they come to."""

import os
import statistics
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import happybase
import psutil

from tests.support.helpers import ROOT


class Cost(NamedTuple):
    seconds: float
    megabytes: float = 0
    """The peak of all its processes' resident memory, but for mapped files."""
    cpu_s: float = 0
    mutations: float = 0
    """The rows that it has put to or deleted from in HBase."""

    def then(self, other: "Cost") -> "Cost":
        peak = max(self.megabytes, other.megabytes)
        return Cost(self.seconds + other.seconds, peak, self.cpu_s + other.cpu_s)


class Result(NamedTuple):
    work: str
    ours: float
    baseline: float
    unit: str = "s"
    target: float | None = None
    """The most that ours may be, as a multiple of the baseline."""

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

    def __str__(self) -> str:
        target = self.target and f"{self.target:g}: {'met' * self.is_met or '**missed**'}"
        figures = (f"{_rounded(each)} {self.unit}".strip() for each in (self.ours, self.baseline))
        return f"| {' | '.join([self.work, *figures, _rounded(self.ratio), target or ''])} |"

    @property
    def is_met(self) -> bool:
        return self.ratio <= (self.target or 1)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cost(*command: object, **options: Any) -> Cost:
    before, started, peak = psutil.Process().cpu_times(), time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen([*map(str, command)], cwd=ROOT, stdout=log, stderr=log, **options)
        family, looks = [process], 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if (looks := looks + 1) % 10 == 0:
                    family = [process, *process.children(recursive=True)]
                peak = max(peak, sum((m := p.memory_info()).rss - m.shared for p in family))
            with suppress(subprocess.TimeoutExpired):
                subprocess.Popen.wait(process, 0.05)
        seconds, after = time.perf_counter() - started, psutil.Process().cpu_times()
        log.seek(0)
        assert not process.returncode, log.read().decode()[-3000:]
    return Cost(seconds, peak / 2**20, sum(after[2:4]) - sum(before[2:4]))


def counted(*command: object) -> Cost:
    """As `cost`, with the mutations."""
    with tempfile.NamedTemporaryFile() as file:
        hook = {"PYTHONPATH": str(Path(__file__).with_name("counting")), "MUTATIONS": file.name}
        spent = cost(*command, env=os.environ | hook)
        return spent._replace(mutations=sum(map(int, file)))


def timed(action: Callable[..., object], *arguments: Any, **options: Any) -> Cost:
    started = time.perf_counter()
    action(*arguments, **options)
    return Cost(time.perf_counter() - started)


def medians(
    runs: int, trials: Mapping[Any, Callable[[], tuple[Cost, ...]]]
) -> dict[Any, list[Cost]]:
    """The trials take turns, so that a slow spell of the machine hits them alike."""
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(runs)]
    return {
        name: [
            Cost(*map(statistics.median, zip(*stage, strict=True)))
            for stage in zip(*(each[name] for each in rounds), strict=True)
        ]
        for name in trials
    }


@contextmanager
def fresh(kind: str) -> Iterator[str]:
    """An unused store, which is removed afterwards."""
    if kind == "embedded":
        with tempfile.TemporaryDirectory() as folder:
            yield folder
        return
    prefix = f"b{uuid.uuid4().hex[:10]}"
    yield f"hbase://127.0.0.1:9090/{prefix}"
    with closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection:
        for table in connection.tables():
            connection.delete_table(table, disable=True)


def profile(folder: Path, **tuning: object) -> Path:
    path = folder / f"{uuid.uuid4().hex}.yaml"
    path.write_text(f"worker: {tuning}")
    return path
