"""Beside the `tidemill` command of another release."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.catalog import SLOW_SHARE, Bench
from benchmarks.latency import Traffic
from benchmarks.measure import Cost, Result, cost, counted, fresh, medians
from tests.support.helpers import CATALOG, TIDEMILL, wrong
from tests.support.shop import write_lines

RATE, SECONDS = 2000, 20


def throughput(bench: Bench, command: Path) -> Iterator[Result]:
    """On HBase, a second stream follows, in which nine changes in ten alter no declared column."""
    history, shop = bench.history, bench.history.shop
    events = (shop.touch() if number % 10 else shop.change() for number in range(bench.items))
    idle = write_lines(bench.folder / "idle.jsonl", (event.debezium() for event in events))
    stages = [
        (("full", "--input", history.snapshot), history.before),
        (("stream", "--until-idle", "--input", bench.changes), history.after),
        (("stream", "--until-idle", "--input", idle), shop.expected()),
    ]

    def trial(kind: str, *program: object) -> tuple[Cost, ...]:
        costs, is_hbase = [], kind == "HBase"
        with fresh(kind) as store:
            for (action, *options), expected in stages[: 2 + is_hbase]:
                measure = counted if is_hbase else cost
                costs.append(measure(*program, action, CATALOG, "--store", store, *options))
                assert not wrong(store, expected)
        return tuple(costs)

    bench.resized(bench.items // SLOW_SHARE).tidemill("HBase")  # warms the servers up
    for kind in "embedded", "HBase":
        trials = {"ours": partial(trial, kind, *TIDEMILL), "theirs": partial(trial, kind, command)}
        works = ("full", 0.67), ("stream", 0.67), ("stream of mostly undeclared updates", 0.33)
        found = zip(works, *medians(bench.runs, trials).values(), strict=False)
        for (work, target), ours, theirs in found:
            yield Result(
                f"{work}, {kind} / other release", ours.seconds, theirs.seconds, "s", target
            )
            if kind == "HBase":
                each = 4 * bench.items if work == "full" else bench.items
                shares = ours.mutations / each, theirs.mutations / each
                yield Result(f"{work}: mutations for each record", *shares, "")


def latency(bench: Bench, command: Path) -> Iterator[Result]:
    with ExitStack() as stack:
        shops = [
            Traffic(
                bench.items,
                Path(stack.enter_context(tempfile.TemporaryDirectory())),
                stack.enter_context(fresh("HBase")),
                program,
            )
            for program in (TIDEMILL, (str(command),))
        ]
        trials = {
            each: partial(each.p99, RATE, each.shop.change, seconds=SECONDS) for each in shops
        }
        p99 = [1000 * each.seconds for [each] in medians(bench.runs, trials).values()]
        for each in shops:
            each.check()
    yield Result(f"p99 at {RATE:,} changes a second / other release", *p99, "ms", 0.1)
