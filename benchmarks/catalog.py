"""The catalog's dump and stream: beside hand-written programs, and on each container."""

import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

import happybase

from benchmarks.measure import Cost, Result, cost, fresh, medians, profile, timed
from benchmarks.plain import Plain
from tests.support.helpers import CATALOG, TIDEMILL, wrong
from tests.support.shop import Event, History, write_lines

SMALL_CHANGES = 400, 600, 0, 0
"""The weights for changes of items and skus alone."""
SLOW_SHARE = 50
"""The plain script gets this much less input."""


class Bench:
    def __init__(self, folder: Path, items: int, runs: int) -> None:
        self.folder, self.items, self.runs = folder, items, runs

    @cached_property
    def history(self) -> History:
        return History(self.folder, self.items, self.items)

    @cached_property
    def changes(self) -> Path:
        """In order, and each once, since some baselines need that."""
        return write_lines(self.folder / "changes.jsonl", map(Event.debezium, self.history.events))

    def resized(self, items: int) -> "Bench":
        return Bench(self.folder / str(items), items, self.runs)

    def tidemill(
        self,
        kind: str,
        *options: object,
        job: Path = CATALOG,
        stream: bool = True,
    ) -> tuple[Cost, ...]:
        with fresh(kind) as store:
            site = job, "--store", store, *options, "--input"
            costs = [cost(*TIDEMILL, "full", *site, self.history.snapshot)]
            assert not wrong(store, self.history.before, job)
            if stream:
                costs.append(cost(*TIDEMILL, "stream", *site, self.changes, "--until-idle"))
                assert not wrong(store, self.history.after, job)
        return tuple(costs)

    def tuned(self, kind: str) -> tuple[Cost, Cost]:
        with fresh(kind) as store:
            program = sys.executable, "-m", "benchmarks.tuned"
            full = cost(*program, "full", store, self.history.snapshot)
            assert not wrong(store, self.history.before)
            stream = cost(*program, "stream", store, self.changes)
            assert not wrong(store, self.history.after)
        return full, stream

    def plain(self) -> tuple[Cost, Cost]:
        with (
            fresh("HBase") as store,
            closing(happybase.Connection("127.0.0.1", table_prefix=store.split("/")[-1])) as hbase,
        ):
            plain = Plain(hbase)
            costs = timed(plain.full, self.history.snapshot), timed(plain.stream, self.changes)
            assert plain.rows() == self.history.after
        return costs


def by_hand(bench: Bench) -> Iterator[Result]:
    one, small = profile(bench.folder, processes=1), bench.resized(bench.items // SLOW_SHARE)
    small.tidemill("HBase")  # warms the servers up
    for kind in "embedded", "HBase":
        trials = {"ours": partial(bench.tidemill, kind), "tuned": partial(bench.tuned, kind)}
        if kind == "HBase":
            trials["plain"] = small.plain
        else:
            trials["one"] = partial(bench.tidemill, kind, "--conf", one)
        costs = medians(bench.runs, trials)
        for stage, name in enumerate(("full", "stream")):
            took = {trial: each[stage].seconds for trial, each in costs.items()}
            work = f"{name}, {kind}"
            yield Result(f"{work} / tuned by hand", took["ours"], took["tuned"], target=1.25)
            if kind == "HBase":
                theirs = took["plain"] * SLOW_SHARE
                yield Result(f"{work} / plain script", took["ours"], theirs, target=0.1)
            else:
                yield Result(f"{work} / one process", took["ours"], took["one"])


def containers(bench: Bench) -> Iterator[Result]:
    """Start-up is the time of the same command on a handful of rows."""
    sizes = bench, bench.resized(20)
    trials = {
        (on, size): partial(size.tidemill, "embedded", "--on", on, stream=on == "beam")
        for on in ("local", "hadoop", "spark", "beam")
        for size in sizes
    }
    # Beam's own runner works in one process.
    one = "--conf", profile(bench.folder, processes=1)
    trials |= {("one", size): partial(size.tidemill, "embedded", *one) for size in sizes}
    costs = medians(bench.runs, trials)

    def net(on: str, stage: int) -> float:
        return costs[on, bench][stage].seconds - costs[on, sizes[1]][stage].seconds

    for on in "hadoop", "spark":
        yield Result(f"full on {on} / local", net(on, 0), net("local", 0), target=1.3)
    for stage, name in enumerate(("full", "stream")):
        yield Result(f"{name} on beam / local", net("beam", stage), net("one", stage), target=1.3)
