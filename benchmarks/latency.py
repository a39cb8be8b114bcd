"""From a line in a file to its row in HBase: when calm, and under skew."""

import itertools
import json
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import happybase

from benchmarks.catalog import SMALL_CHANGES, Bench
from benchmarks.measure import Cost, Result, cost, fresh, medians, profile
from tests.support.helpers import CATALOG, TIDEMILL, eventually, running, wrong
from tests.support.shop import Event, Shop

SECONDS, PROBES_A_SECOND, CALM_RATE = 15, 200, 200
LOOKED_FOR = 10
PROBES_FROM = 10**9
ROOMY = 10**9


class Traffic:
    """A shop whose changes go to a file, in a table that follows it."""

    def __init__(
        self, items: int, folder: Path, store: str, program: tuple[str, ...] = TIDEMILL
    ) -> None:
        self._program = program
        self.shop, self._store, self._log = Shop(items), store, folder / "log"
        self._log.touch()
        self._site = CATALOG, "--store", store, "--input"
        self._lock, self._serial = threading.Lock(), itertools.count()
        # One seller has three items in ten.
        for key in range(1, 3 * items // 10):
            self.shop.tables["item"][key]["seller_id"] = 0
        self.shop.tables["seller"][0] = {"id": 0, "name": "Large", "country": "NO"}
        self.shop.tables["seller"][-1] = {"id": -1, "name": "Busy", "country": "NO"}
        for key in range(items - 200, items):
            self.shop.tables["item"][key]["seller_id"] = -1
        cost(*program, "full", *self._site, self.shop.snapshot(folder / "snapshot"))

    def small_change(self) -> Event:
        return self.shop.change(SMALL_CHANGES)

    def rename(self, seller: int) -> Event:
        row = self.shop.tables["seller"][seller]
        return self._upsert("seller", row | {"name": f"Shop {next(self._serial)}"})

    def p99(
        self,
        rate: float,
        change: Callable[[], Event],
        *options: object,
        first: int | None = None,
        seconds: float = SECONDS,
    ) -> tuple[Cost]:
        """Send probes beside `rate` changes a second. `first` is a seller to rename beforehand."""
        prefix, done = self._store.split("/")[-1], threading.Event()
        command = "stream", *self._site, self._log
        with (
            running(*command, *options, program=self._program, stderr=subprocess.DEVNULL),
            closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection,
        ):
            table = connection.table("catalog")
            self._probe(table, 0.1)  # waits for the stream to start
            load = threading.Thread(target=self._load, args=(rate, change, done))
            load.start()
            self._probe(table, 2)  # lets the batches settle
            if first is not None:
                self._send(partial(self.rename, first))
            delays = self._probe(table, seconds)
            done.set()
            load.join()
        cost(*self._program, *command, "--until-idle")
        return (Cost(statistics.quantiles(delays, n=100, method="inclusive")[98]),)

    def check(self) -> None:
        expected = self.shop.expected()
        eventually(lambda: not wrong(self._store, expected))

    def _upsert(self, table: str, row: dict[str, object]) -> Event:
        rows = self.shop.tables[table]
        event = Event(self.shop.events, table, rows.get(row["id"]), row)
        rows[row["id"]], self.shop.events = row, self.shop.events + 1
        return event

    def _send(self, change: Callable[[], Event], count: int = 1) -> None:
        with self._lock, self._log.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(change().debezium()) + "\n" for _ in range(count))

    def _load(self, rate: float, change: Callable[[], Event], done: threading.Event) -> None:
        started, sent = time.monotonic(), 0
        while not done.wait(0.02):
            self._send(change, due := int(rate * (time.monotonic() - started)) - sent)
            sent += due

    def _probe(self, table: happybase.Table, seconds: float) -> list[float]:
        """Each is an item of its own, and is timed from when it was due."""
        started, waiting, delays = time.monotonic(), dict[bytes, float](), []
        due = [started + n / PROBES_A_SECOND for n in range(int(seconds * PROBES_A_SECOND))]
        while due or waiting:
            while due and due[0] <= time.monotonic():
                key = PROBES_FROM + next(self._serial)
                row = {"id": key, "seller_id": 1, "category_id": 9, "title": "probe"}
                row |= {"price_cents": 1, "status": "on_sale"}
                self._send(partial(self._upsert, "item", row))
                waiting[b"%d" % key] = due.pop(0)
            # Only the oldest, or the asking would itself load the store.
            while waiting and (found := table.rows(list(waiting)[:LOOKED_FOR], ["d:id"])):
                delays += (time.monotonic() - waiting.pop(key) for key, _ in found)
                if len(found) < LOOKED_FOR:
                    break
            assert time.monotonic() < started + 300, "the stream has stalled"
            time.sleep(0.02)
        return delays


def latency(bench: Bench) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, fresh("HBase") as store:
        traffic = Traffic(bench.items, Path(folder), store)
        small, turns = traffic.small_change, itertools.count()

        def skewed() -> Event:
            return traffic.rename(-1) if next(turns) % 2 else small()

        def without(**tuning: object) -> tuple[object, ...]:
            return "--conf", profile(bench.folder, **tuning)

        calm = partial(traffic.p99, CALM_RATE)
        trials = {
            "calm": partial(calm, small),
            "beam": partial(calm, small, "--on", "beam"),
            "hot": partial(calm, skewed),
            "no hot lane": partial(calm, skewed, *without(hot_share=1)),
            "fan-out": partial(calm, small, first=0),
            "no tasks": partial(calm, small, *without(fanout_rows=ROOMY), first=0),
        }
        p99 = {name: 1000 * c.seconds for name, [c] in medians(bench.runs, trials).items()}
        traffic.check()
    yield Result("p99 on beam / local", p99["beam"], p99["calm"], "ms")
    yield Result("p99 beside a hot key / without", p99["hot"], p99["calm"], "ms", 2)
    yield Result("p99 beside a fan-out / without", p99["fan-out"], p99["calm"], "ms", 2)
    yield Result("p99 beside a hot key / no hot lane", p99["hot"], p99["no hot lane"], "ms")
    yield Result("p99 beside a fan-out / no stored task", p99["fan-out"], p99["no tasks"], "ms")
