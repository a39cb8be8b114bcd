"""Kafka to Beam on Flink to HBase, for a long time: python -m benchmarks.soak [MINUTES] [RATE]"""

import subprocess
import sys
import tempfile
import time
import uuid
from collections import deque
from contextlib import closing
from pathlib import Path

import happybase

from scripts.servers.flink import TASK_MANAGER, WORKER_POOL
from tests.support.helpers import CATALOG, eventually, run, running, wrong
from tests.support.shop import Event, Shop
from tests.support.upstream import Topic

PROBES_FROM = 10**9


def megabytes(*selection: object) -> int:
    sizes = subprocess.check_output(["ps", "-o", "rss=", *map(str, selection)])
    return sum(map(int, sizes.split())) >> 10


def main(minutes: int = 20, rate: int = 100) -> None:
    shop, topic, prefix = Shop(10_000), Topic(), f"b{uuid.uuid4().hex[:10]}"
    store = f"hbase://127.0.0.1:9090/{prefix}"
    site = CATALOG, "--conf", "flink", "--store", store, "--input"
    with tempfile.TemporaryDirectory() as folder:
        run("full", *site, shop.snapshot(Path(folder)))

    def send_probe() -> bytes:
        """Insert an item of its own, whose row shows how far behind its partition is."""
        row = shop.tables["item"][min(shop.tables["item"])]
        row = row | {"id": PROBES_FROM + shop.events, "status": "on_sale"}
        shop.tables["item"][row["id"]] = row
        topic.send([Event(shop.events, "item", None, row)], partition=shop.random.randrange(4))
        shop.events += 1
        return b"%d" % row["id"]

    with (
        running("stream", *site, topic.url, "--on", "beam", stderr=subprocess.DEVNULL),
        closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection,
    ):
        table, first = connection.table("catalog"), send_probe()
        eventually(lambda: table.row(first), 180)
        print("minute  median lag  worst lag  Python workers  Flink task manager")
        waiting: deque[tuple[bytes, float]] = deque()
        started, lags = time.monotonic(), []
        for tick in range(1, minutes * 600 + 1):
            time.sleep(max(0, started + tick / 10 - time.monotonic()))
            topic.send([shop.change() for _ in range(rate // 10)])
            if tick % 10 == 0:
                waiting.append((send_probe(), time.monotonic()))
            seen = dict(table.rows([key for key, _ in waiting]))
            lags += [time.monotonic() - sent for key, sent in waiting if key in seen]
            waiting = deque(probe for probe in waiting if probe[0] not in seen)
            if tick % 600 == 0:
                lags = sorted(lags + [time.monotonic() - sent for _, sent in waiting])
                workers, flink = megabytes("--ppid", WORKER_POOL.pid), megabytes(TASK_MANAGER.pid)
                figures = f"{lags[len(lags) // 2]:9.1f} s {lags[-1]:8.1f} s {workers:12} MB"
                print(f"{tick // 600:6} {figures} {flink:16} MB", flush=True)
                lags = []
        expected = shop.expected()
        eventually(lambda: not wrong(store, expected))
    print(f"{shop.events:,} changes, 0 wrong rows")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
