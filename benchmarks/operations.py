"""What the metrics cost, and how soon `serve` answers."""

import http.client
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from unittest.mock import patch

import happybase

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, fresh, medians, timed
from tests.support.helpers import CATALOG, full, served, wrong
from tests.support.shop import Shop
from tidemill import Worker, load_job, open_store
from tidemill.model.change import upsert, version

CLIENTS, READS = 4, 1500
BATCH, BATCHES, TURNS = 200, 10, 60
UNMETERED = {
    "tidemill.core.context.Metered": lambda store, counts: store,
    "tidemill.core.runner.Runner._done": lambda *arguments: None,
    "tidemill.core.runner.micros_since": lambda started: 0,
    "tidemill.core.writer.Counter": lambda sources: Counter(),
    "tidemill.state.heartbeat.Reporter.beat": lambda *arguments: None,
}


def operations(bench: Bench) -> Iterator[Result]:
    small = bench.resized(max(bench.items // 5, BATCH * BATCHES))
    yield _metering(small)
    with fresh("HBase") as store:
        full(CATALOG, store, small.history.snapshot)
        with served(CATALOG, store) as ask:
            ways = partial(_by_http, ask.url), partial(_by_thrift, store)
            for clients in 1, CLIENTS:
                trials = {way: partial(_p99, way, clients, small.history.before) for way in ways}
                [ours], [direct] = medians(bench.runs, trials).values()
                work = f"p99 of serve, {clients} at a time / happybase"
                yield Result(work, 1000 * ours.seconds, 1000 * direct.seconds, "ms")


def _metering(bench: Bench) -> Result:
    """Small batches, where it costs most. Short turns, since the machine varies by more than 3%."""
    shop, job, seconds = Shop(bench.items), load_job(CATALOG), {True: [], False: []}
    items = list(shop.tables["item"].values())

    def send(worker: Worker, batches: list[list[object]]) -> None:
        for changes in batches:
            worker.submit(changes)
            worker.flush()

    with fresh("embedded") as location, open_store(location) as store:
        full(CATALOG, location, bench.history.snapshot)
        for turn in range(2 * TURNS * bench.runs):
            chosen, at = shop.random.sample(items, BATCH * BATCHES), version(0, (2, turn, 0))
            for item in chosen:
                item["price_cents"] += 1
            changes = [upsert(job.sources["item"], item, at) for item in chosen]
            with ExitStack() as stack:
                for name, stand_in in UNMETERED.items() if turn % 2 else ():
                    stack.enter_context(patch(name, stand_in))
                worker = stack.enter_context(Worker(job, store))
                spent = timed(send, worker, [changes[n::BATCHES] for n in range(BATCHES)])
            seconds[turn % 2 == 0].append(1000 * spent.seconds)
        assert not wrong(location, shop.expected())
    return Result("with metrics / without", *map(statistics.median, seconds.values()), "ms", 1.03)


Way = Callable[[ExitStack], Callable[[int], int]]


def _p99(way: Way, clients: int, rows: dict[int, dict[str, int]]) -> tuple[Cost]:
    def client(seed: int) -> list[float]:
        with ExitStack() as stack:
            read, delays = way(stack), []
            for key in random.Random(seed).choices(list(rows), k=READS):
                started = time.perf_counter()
                assert read(key) == rows[key]["stock"]
                delays.append(time.perf_counter() - started)
        return delays

    with ThreadPoolExecutor(clients) as pool:
        delays = [delay for each in pool.map(client, range(clients)) for delay in each]
    return (Cost(statistics.quantiles(delays, n=100)[98]),)


def _by_http(url: str, stack: ExitStack) -> Callable[[int], int]:
    connection = stack.enter_context(closing(http.client.HTTPConnection(url.split("/")[-1])))

    def read(key: int) -> int:
        connection.request("GET", f"/tables/catalog/rows/{key}")
        return json.load(connection.getresponse())["stock"]

    return read


def _by_thrift(store: str, stack: ExitStack) -> Callable[[int], int]:
    connection = happybase.Connection("127.0.0.1", table_prefix=store.split("/")[-1])
    table = stack.enter_context(closing(connection)).table("catalog")
    return lambda key: int(table.row(b"%d" % key)[b"d:stock"])
