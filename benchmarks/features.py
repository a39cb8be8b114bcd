"""What each of the worker's features gains, or costs: the same work with it and without."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, fresh, medians, profile, timed
from tests.helpers import CATALOG, catalog_with, full, table, write
from tests.shop import Shop
from tidemill import Worker, load_job, open_store
from tidemill.testing import Sandbox

CALLS = """
name: calls
sources: {t: {key: id, fields: {id: int}}}
tables: {out: {row_per: t, fields: {id: int}}}
chains: {t: {call: {use: "steps:%s", input: t}, save: {use: put, input: call, table: out}}}
"""
STEPS = """
import asyncio, time

def blocking(row):
    time.sleep(0.005)
    return row

async def awaiting(row):
    await asyncio.sleep(0.005)
    return row
"""
NESTED = """
subchains:
  parent:
    input: child
    output: found
    steps: {found: {use: lookup, input: child, source: category, by: parent_id}}
chains:"""
DIMENSION = "key: id, fields: {id: int, name"
BRANCH = "{use: lookup, input: leaf, source: category, by: parent_id}"


def features(bench: Bench) -> Iterator[Result]:
    small, folder = bench.resized(bench.items // 5), bench.folder

    def compare(work: str, *trials: Callable[[], tuple[Cost, ...]]) -> Result:
        ours, baseline = medians(bench.runs, dict(enumerate(trials))).values()
        return Result(work, ours[-1].seconds, baseline[-1].seconds)

    def tuned(**tuning: object) -> Callable[[], tuple[Cost, ...]]:
        return partial(small.tidemill, "embedded", "--conf", profile(folder, **tuning))

    def changed(name: str, old: str, new: str) -> Path:
        return catalog_with(folder / name, old, new)

    yield compare("stream: growing batches / batches of 100", tuned(), tuned(batch_records=100))
    yield compare("stream: by key / round robin", tuned(dispatch="key"), tuned())
    salted = changed("salted", "row_per: item", "row_per: item\n    salt: 16")
    yield compare("stream: salted / plain", partial(tuned(), job=salted), tuned())
    nested = changed("nested", BRANCH, "{use: parent, input: leaf}") / "job.yaml"
    nested.write_text(nested.read_text().replace("\nchains:", NESTED))
    yield compare("stream: subchain / flat", partial(tuned(), job=nested.parent), tuned())

    jobs = {
        mode: changed(mode, "{" + DIMENSION, f"{{cache: {mode}, {DIMENSION}")
        for mode in ("lru", "whole", "none")
    }
    costs = medians(bench.runs, {mode: partial(_trickle, small, jobs[mode]) for mode in jobs})
    for mode in "lru", "whole":
        work = f"batches of 200 on HBase: cache {mode} / none"
        yield Result(work, costs[mode][0].seconds, costs["none"][0].seconds)

    calls = (
        write(folder / name, job_yaml=CALLS % name, steps_py=STEPS)
        for name in ("awaiting", "blocking")
    )
    yield compare("500 calls of 5 ms: async / blocking", *(partial(_call, job) for job in calls))


def _trickle(bench: Bench, job: Path) -> tuple[Cost]:
    shop = Shop(bench.items)
    items = list(shop.tables["item"].values())

    def send(worker: Worker) -> None:
        for at in range(0, len(items), 200):
            for item in items[at : at + 200]:
                item["price_cents"] += 1
                worker.upsert("item", item, "shop-bin.000002:4")
            worker.flush()

    with fresh("HBase") as location, open_store(location) as store:
        full(job, location, bench.history.snapshot)
        with Worker(load_job(job), store) as worker:
            spent = timed(send, worker)
        assert table(CATALOG, location) == shop.expected()
    return (spent,)


def _call(job: Path) -> tuple[Cost]:
    rows = [{"id": number} for number in range(500)]
    with Sandbox(job) as box:
        spent = timed(box.upsert, "t", *rows)
        assert box.rows("out") == rows
    return (spent,)
