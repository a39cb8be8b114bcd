"""Work that should cost little: differences, hot keys, and a large or old store."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import lmdb

from benchmarks.catalog import SMALL_CHANGES, Bench
from benchmarks.measure import Cost, Result, cost, counted, fresh, medians
from tests.support.helpers import CATALOG, TIDEMILL, table, wrong
from tests.support.shop import Shop, write_lines
from tidemill import load_job, open_store
from tidemill.core.writer import Writer
from tidemill.model.change import upsert, version
from tidemill.model.settings import Tuning

VERSIONS_AT_ONCE, TIMED_CHANGES = 100, 200
ROUNDS = 10


def differences(bench: Bench) -> Iterator[Result]:
    """Each dump brings another hundredth of the rows of each source, changed."""
    shop = Shop(bench.items)

    def dump(store: str, *options: str) -> tuple[Cost]:
        for _ in range(sum(shop.sizes.values()) // 100):
            shop.change(weights=shop.sizes.values())
        folder = shop.snapshot(bench.folder / "night")
        spent = counted(*TIDEMILL, "full", CATALOG, "--store", store, "--input", folder, *options)
        assert not wrong(store, shop.expected())
        return (spent,)

    with fresh("HBase") as store:
        cost(*TIDEMILL, "full", CATALOG, "--store", store, "--input", bench.history.snapshot)
        trials = {"changed": partial(dump, store, "--changed"), "plain": partial(dump, store)}
        [changed], [plain] = medians(bench.runs, trials).values()
    work = "full --changed, HBase / plain"
    yield Result(f"{work}: time", changed.seconds, plain.seconds, target=0.5)
    yield Result(f"{work}: mutations", changed.mutations, plain.mutations, "", 0.05)


def hot_key(bench: Bench) -> Iterator[Result]:
    """A sku's versions are stored and pruned in hundreds. Then single changes are timed."""
    job, serial = load_job(CATALOG), iter(range(1, 10**9))

    def change(source: str, **row: object) -> object:
        return upsert(job.sources[source], row, version(0, (1, next(serial), 0)))

    def restock(id: int) -> object:
        return change("sku", id=id, item_id=id, stock=next(serial))

    def trial() -> tuple[Cost, Cost]:
        with fresh("HBase") as location, open_store(location) as store:
            writer, cold = Writer(job, store, Tuning(), role="stream"), range(1, TIMED_CHANGES + 1)
            writer.state.join()
            writer.apply(change("item", id=id, status="on_sale") for id in (0, *cold))
            writer.apply(map(restock, cold))
            for _ in range(bench.items // VERSIONS_AT_ONCE):
                versions = [restock(0) for _ in range(VERSIONS_AT_ONCE)]
                writer.propagate(writer.absorb(versions, is_logged=True))
            seconds, last = Counter[bool](), {}
            for id in (id for each in cold for id in (0, each)):
                started, last[id] = time.perf_counter(), restock(id)
                writer.apply([last[id]], is_logged=True)
                seconds[id == 0] += time.perf_counter() - started
            stock = {id: job.sources["sku"].unpack(c.value)["stock"] for id, c in last.items()}
            assert {id: row["stock"] for id, row in table(CATALOG, location).items()} == stock
        return Cost(seconds[True] / TIMED_CHANGES), Cost(seconds[False] / TIMED_CHANGES)

    hot, cold = (1000 * each.seconds for each in medians(bench.runs, {"": trial})[""])
    yield Result(
        f"a change to a key with {bench.items:,} versions / a cold key", hot, cold, "ms", 2
    )


def scale(bench: Bench) -> Iterator[Result]:
    def trial(items: int) -> Callable[[], tuple[Cost, ...]]:
        shop, folder = Shop(items), bench.folder / f"scale{items}"
        snapshot = shop.snapshot(folder)
        changes = (shop.change(SMALL_CHANGES).debezium() for _ in range(bench.items))
        log, expected = write_lines(bench.folder / f"log{items}", changes), shop.expected()

        def both() -> tuple[Cost, ...]:
            with fresh("embedded") as store:
                site = CATALOG, "--store", store, "--input"
                dump = cost(*TIDEMILL, "full", *site, snapshot)
                stream = cost(*TIDEMILL, "stream", *site, log, "--until-idle")
                assert not wrong(store, expected)  # most rows are still the dump's
            return dump, stream

        return both

    costs = medians(bench.runs, {items: trial(items) for items in (10 * bench.items, bench.items)})
    works = ("full", 12), (f"{bench.items:,} item and sku changes", 1.5)
    for (work, target), large, small in zip(works, *costs.values(), strict=True):
        work += f", {10 * bench.items:,} items / {bench.items:,}"
        yield Result(f"{work}: time", large.seconds, small.seconds, target=target)
        yield Result(f"{work}: heap", large.megabytes, small.megabytes, "MB", 1.5)


def churn(bench: Bench) -> Iterator[Result]:
    """The sizes do not vary between runs, so there is one."""
    shop, sizes = Shop(bench.items), []
    with fresh("embedded") as store:
        site = CATALOG, "--store", store, "--input"
        cost(*TIDEMILL, "full", *site, shop.snapshot(bench.folder / "churn"))
        for number in range(ROUNDS):
            changes = (shop.change().debezium() for _ in range(bench.items))
            log = write_lines(bench.folder / f"round{number}", changes)
            cost(*TIDEMILL, "stream", *site, log, "--until-idle")
            log.unlink()
            if number in (0, ROUNDS - 1):
                assert not wrong(store, shop.expected())
                sizes.append((_stored_bytes(store), (Path(store) / "data.mdb").stat().st_size))
    for what, first, last, target in zip(("bytes", "file"), *sizes, (1.2, None), strict=True):
        work = f"stored {what} after {ROUNDS} rounds of churn / after one"
        yield Result(work, last / 2**20, first / 2**20, "MB", target)


def _stored_bytes(folder: str) -> int:
    """Of all keys and values. The file also has LMDB's free pages, and the slack in the others."""
    with lmdb.open(folder, readonly=True, max_dbs=99) as env, env.begin() as reading:
        tables = [env.open_db(name, reading, create=False) for name, _ in reading.cursor()]
        return sum(len(key) + len(value) for t in tables for key, value in reading.cursor(t))
