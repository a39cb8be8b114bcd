"""From MySQL to OpenSearch: a change's delay, the rate of a fill, and memory in an outage.

scripts/services start hbase mysql opensearch
python -m benchmarks.receivers [ITEMS] [SECONDS]
"""

import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
from opensearchpy import OpenSearch, helpers

from benchmarks.measure import Cost, fresh, medians, timed
from tests.support.helpers import CATALOG, driver, eventually, run, running, status, stream, wrong
from tests.support.receivers import Index, sending_catalog
from tests.support.shop import Shop
from tests.support.upstream import MYSQL_8, Database
from tidemill import load_job
from tidemill.connectors.search import mapping
from tidemill.runtime import sending

RATE, PROBES_A_SECOND, PROBES_FROM, RUNS = 200, 20, 10**9, 3
SMALL_CHANGES = 400, 600, 0, 0


@contextmanager
def trading(db: Database, shop: Shop, rate: int) -> Iterator[None]:
    """Commit changes to items and skus, each by itself."""

    def trade() -> None:
        started = time.monotonic()
        for count in itertools.count():
            if done.wait(started + count / rate - time.monotonic()):
                return
            db.apply(shop.change(SMALL_CHANGES))

    done = threading.Event()
    (thread := threading.Thread(target=trade)).start()
    yield
    done.set()
    thread.join()


def probe(db: Database, index: Index, keys: Iterator[int], seconds: float) -> list[float]:
    """Each is a new item, timed from just before its commit until a GET by id finds it."""
    started, waiting, delays = time.monotonic(), dict[str, float](), []
    due = [started + n / PROBES_A_SECOND for n in range(int(seconds * PROBES_A_SECOND))]
    while due or waiting:
        while due and due[0] <= time.monotonic():
            due.pop(0)
            waiting[key := str(next(keys))] = time.monotonic()
            db(f"insert into item values ({key}, 1, 9, 'probe', 1, 'on_sale')")
        asked = {"ids": list(waiting)}
        for each in index("POST", "/_mget?_source=false", asked)["docs"] if waiting else ():
            if each.get("found"):
                delays.append(time.monotonic() - waiting.pop(each["_id"]))
        assert time.monotonic() < started + seconds + 120, "the stream has stalled"
        time.sleep(0.03)
    return delays


def delay(items: int, kind: str, folder: Path) -> str:
    with closing(Database(MYSQL_8)) as db, closing(Index()) as index, fresh(kind) as store:
        db.load(shop := Shop(items))
        site = (
            sending_catalog(folder / "job", search=index.url),
            "--store",
            store,
            "--input",
            db.url,
        )
        run("full", *site)
        prober, keys, runs = Database(MYSQL_8), itertools.count(PROBES_FROM), []
        prober(f"use {db.name}")
        with closing(prober), running("stream", *site, stderr=subprocess.DEVNULL):
            probe(prober, index, keys, 1)  # waits for the stream to start
            with trading(db, shop, RATE - PROBES_A_SECOND):
                probe(prober, index, keys, 10)  # lets the servers warm up
                for _ in range(RUNS):
                    runs.append(statistics.quantiles(probe(prober, index, keys, 20), n=100))
            prober(f"delete from item where id >= {PROBES_FROM}")
            eventually(lambda: not wrong(store, shop.expected()))
        run("stream", *site, "--until-idle")
        run("verify", *site[:3])
    p50, p99 = (1000 * statistics.median(each[n] for each in runs) for n in (49, 98))
    return f"{kind}: from commit to document, p50 {p50:.0f} ms and p99 {p99:.0f} ms"


def fill(items: int, kind: str, folder: Path) -> str:
    """The helper gets the rows ready in memory. Tidemill reads them from its store."""
    shop = Shop(items)
    rows, snapshot = shop.expected(), shop.snapshot(folder / "snapshot")

    def checked(index: Index, cost: Cost) -> tuple[Cost]:
        index("POST", "/_refresh")
        assert index("GET", "/_count")["count"] == len(rows)
        assert all(row == rows[id] for id, row in index.rows().items())
        return (cost,)

    def ours() -> tuple[Cost]:
        with closing(Index()) as index:
            with driver(sending_catalog(folder / "job", search=index.url), store) as each:
                return checked(index, timed(sending.settle, each))

    def theirs() -> tuple[Cost]:
        with closing(Index()) as index, closing(OpenSearch("http://127.0.0.1:9200")) as client:
            index("PUT", "", mapping(load_job(CATALOG).tables["catalog"]))
            actions = ({"_index": index.name, "_id": id, "_source": r} for id, r in rows.items())
            return checked(index, timed(helpers.bulk, client, actions))

    with fresh(kind) as store:
        run("full", CATALOG, "--store", store, "--input", snapshot)
        theirs()  # warms the server up
        costs = medians(RUNS, {"ours": ours, "theirs": theirs})
    rate, baseline = (len(rows) / cost.seconds for [cost] in costs.values())
    figures = f"{rate:,.0f} rows a second; the helper {baseline:,.0f}"
    return f"{kind}: {figures}; ratio {rate / baseline:.2f}"


def outage(items: int, seconds: int, folder: Path) -> str:
    """The receiver is a port of our own, which refuses every connection."""
    shop, log, store, heaps = Shop(items), folder / "log", str(folder / "store"), []
    run("full", CATALOG, "--store", store, "--input", shop.snapshot(folder / "snapshot"))
    with socket.socket() as closed, log.open("w") as file:
        closed.bind(("127.0.0.1", 0))
        job = sending_catalog(
            folder / "job", search=f"opensearch://127.0.0.1:{closed.getsockname()[1]}/x"
        )
        with running(
            "stream", job, "--store", store, "--input", log, stderr=subprocess.DEVNULL
        ) as process:
            for _ in range(seconds):
                file.writelines(
                    json.dumps(shop.change(SMALL_CHANGES).debezium()) + "\n" for _ in range(1000)
                )
                file.flush()
                time.sleep(1)
                family = [worker := psutil.Process(process.pid), *worker.children(recursive=True)]
                heaps.append(sum((m := p.memory_info()).rss - m.shared for p in family) / 2**20)
            assert status(job, store).receivers["search"].backlog
    stream(CATALOG, store, log)
    assert not wrong(store, shop.expected())
    quarters = (
        statistics.median(heaps[n * seconds // 4 : (n + 1) * seconds // 4]) for n in range(4)
    )
    figures = ", ".join(f"{each:.0f}" for each in quarters)
    return f"the heap in each quarter of an outage of {seconds} s: {figures} MB"


def main(items: int = 100_000, seconds: int = 240) -> None:
    stores = "embedded", "HBase"
    trials = [(trial, kind) for trial in (fill, delay) for kind in stores] + [(outage, seconds)]
    for trial, option in trials:
        with tempfile.TemporaryDirectory() as folder:
            print(trial(items, option, Path(folder)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
