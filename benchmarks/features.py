"""What each of the worker's features gains, or costs: the same work with it and without."""

import random
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, fresh, medians, profile, timed
from tests.support.helpers import CATALOG, catalog_with, full, stream, table, write
from tests.support.shop import Shop
from tidemill import Worker, load_job, open_store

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
WIDE = """
name: wide
sources:
  sale: {key: id, fields: {id: int, shop_id: int}}
  shop: {key: id, cache: %s, fields: {id: int, name: str, terms: str}}
tables: {out: {row_per: sale, fields: {id: int, name: str}}}
chains:
  sale:
    seller: {use: lookup, input: sale, source: shop, by: shop_id}
    named: {use: "steps:named", input: [sale, seller]}
    save: {use: put, input: named, table: out}
"""
NAMED = """
def named(sale, shop):
    return {"id": sale["id"], "name": shop["name"]}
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
    shares = (100 * _busiest_region(small, job) for job in (salted, CATALOG))
    yield Result("new rows in the busiest of 16 regions: salted / plain", *shares, unit="%")
    nested = changed("nested", BRANCH, "{use: parent, input: leaf}") / "job.yaml"
    nested.write_text(nested.read_text().replace("\nchains:", NESTED))
    yield compare("stream: subchain / flat", partial(tuned(), job=nested.parent), tuned())

    def narrow(mode: str) -> Callable[[], tuple[Cost]]:
        job = changed(mode, "{" + DIMENSION, f"{{cache: {mode}, {DIMENSION}")
        return partial(_trickle, small, job)

    def wide(mode: str) -> Callable[[], tuple[Cost]]:
        job = write(folder / f"wide-{mode}", job_yaml=WIDE % mode, steps_py=NAMED)
        return partial(_sell, small.items // 2, job)

    for rows, trial in ("the catalog's rows", narrow), ("rows of 50 KB", wide):
        costs = medians(bench.runs, {mode: trial(mode) for mode in ("lru", "whole", "none")})
        for mode in "lru", "whole":
            work = f"lookups of {rows}: cache {mode} / none"
            yield Result(work, costs[mode][0].seconds, costs["none"][0].seconds)

    awaiting, blocking = (
        partial(_call, write(folder / name, job_yaml=CALLS % name, steps_py=STEPS))
        for name in ("awaiting", "blocking")
    )
    yield compare("500 calls of 5 ms: async / blocking", awaiting, blocking)
    by_key = partial(blocking, dispatch="key")
    yield compare("500 blocking calls, 4 threads: by key / round robin", by_key, blocking)


def _busiest_region(bench: Bench, job: Path) -> float:
    """Cut the dumped table into equal ranges, and see where the stream's new rows fall."""
    with fresh("embedded") as location, open_store(location) as store:
        full(job, location, bench.history.snapshot)
        old = list(store.scan("catalog", b"", None, bench.items))
        stream(job, location, bench.changes)
        new = store.scan("catalog", b"", None, 2 * bench.items).keys() - set(old)
    cuts = [old[len(old) * region // 16] for region in range(1, 16)]
    return max(Counter(bisect(cuts, key) for key in new).values()) / len(new)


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


def _sell(sales: int, job: Path) -> tuple[Cost]:
    dice = random.Random(1)
    shops = [dice.randrange(500) for _ in range(sales)]

    def send(worker: Worker) -> None:
        for key, shop in enumerate(shops, 1):
            worker.upsert("sale", {"id": key, "shop_id": shop}, 1)
            if key % 200 == 0 or key == sales:
                worker.flush()

    with fresh("HBase") as location, open_store(location) as store:
        with Worker(load_job(job), store) as worker:
            for key in range(500):
                terms = dice.randbytes(25_000).hex()
                worker.upsert("shop", {"id": key, "name": str(key), "terms": terms}, 1)
        with Worker(load_job(job), store) as worker:
            spent = timed(send, worker)
        names = {key: int(row["name"]) for key, row in table(job, location).items()}
    assert names == dict(enumerate(shops, 1))
    return (spent,)


def _call(job: Path, **tuning: object) -> tuple[Cost]:
    rows = {number: {"id": number} for number in range(500)}

    def send(worker: Worker) -> None:
        for row in rows.values():
            worker.upsert("t", row, 1)
        worker.flush()

    with fresh("embedded") as location, open_store(location) as store:
        with Worker(load_job(job), store, threads=4, **tuning) as worker:
            spent = timed(send, worker)
        assert table(job, location) == rows
    return (spent,)
