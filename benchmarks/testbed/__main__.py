"""Run the catalog on the test bed through each fault, and print how long its rows were held up.

    sudo .venv/bin/python -m benchmarks.testbed [ROUNDS]

It needs iproute2. Each round has a store and a topic of its own, two workers that
read Kafka, and dumps that run beside them. It ends by comparing the table with SQL.
"""

import json
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.testbed.cluster import BROKER, GATEWAYS, REGIONS, SESSION_S, WORKERS, Cluster
from tests.support.helpers import CATALOG, TIDEMILL, eventually, run, wrong
from tests.support.shop import Event, Shop
from tidemill import TidemillError, open_store

ITEMS, CHANGES_A_SECOND, PARTITIONS, PROBES_FROM = 2000, 50, 4, 10**9
LEASE_S, SKEW_S, PATIENCE_S = 15, 120, 400


class Round:
    def __init__(self, cluster: Cluster, number: int) -> None:
        self._cluster, self._name, self._shop = cluster, f"round{number}", Shop(ITEMS, number)
        # The hosts take turns. The region server that is killed has the job's state.
        self._region, self._worker = REGIONS[number % 2], WORKERS[number % 2]
        self._store, self._folder = f"hbase://{GATEWAYS}/{self._name}", cluster.folder / self._name
        self._folder.mkdir()
        (conf := self._folder / "conf.yaml").write_text(
            f"worker: {{lease_s: {LEASE_S}, processes: 1}}"
        )
        self._where = CATALOG, "--store", self._store, "--conf", conf
        self._producer = Producer({"bootstrap.servers": BROKER})
        self._lock, self._done, self._serial = threading.Lock(), threading.Event(), count()
        self._waiting: dict[bytes, float] = {}
        """When each probe was sent whose row has yet to appear."""
        self._longest, self.restarts = 0.0, 0

    def run(self) -> dict[str, float]:
        admin = AdminClient({"bootstrap.servers": BROKER})
        admin.create_topics([NewTopic(self._name, PARTITIONS)])[self._name].result()
        eventually(self._is_up, 180)
        run("full", *self._where, "--input", self._shop.snapshot(self._folder / "first"))
        self._cluster.administer(f"gather {self._name}_catalog.state {self._region}")
        with ExitStack() as stack:
            supervisors = [lambda host=host: self._supervise(host) for host in WORKERS]
            for work in self._load, self._watch, *supervisors:
                (thread := threading.Thread(target=work, daemon=True)).start()
                stack.callback(thread.join)
            stack.callback(self._done.set)
            self._through(lambda: time.sleep(5))
            held = {
                "nothing": self._through(lambda: time.sleep(3)),
                "a region server is killed": self._through(self._kill_region_server, dumps=True),
                "regions are split and moved": self._through(self._split_and_move, dumps=True),
                "major compactions": self._through(self._compact),
                "a gateway is killed": self._through(self._kill_gateway, dumps=True),
                f"a worker is cut off for {LEASE_S + 5} s": self._through(self._cut_off),
                f"a worker's clock is {SKEW_S} s fast, and then slow": self._through(self._skew),
            }
            with self._lock:  # which ends the load
                self._producer.flush()
                expected = self._shop.expected()
                eventually(lambda: not wrong(self._store, expected), PATIENCE_S)
                self._done.set()
        assert not wrong(self._store, expected)
        return held

    def _through(self, fault: Callable[[], None], dumps: bool = False) -> float:
        """Return the longest that a change took to reach its row, from the fault until after it."""
        self._longest, dump = 0.0, None
        if dumps:
            with self._lock:
                snapshot = self._shop.snapshot(self._folder / str(next(self._serial)))
            command = *TIDEMILL, "full", *self._where, "--input", snapshot
            dump = self._cluster.start("master", f"{self._name}-dump", command)
            time.sleep(1.5)
        fault()
        ended = time.monotonic() + 1
        eventually(lambda: min([time.monotonic(), *self._waiting.values()]) > ended, PATIENCE_S)
        assert not (dump and dump.wait(PATIENCE_S)), f"see {self._name}-dump.log"
        print(f"{self._name}: {fault.__name__}, {self._longest:.1f} s", file=sys.stderr, flush=True)
        return self._longest

    def _kill_region_server(self) -> None:
        self._cluster.kill(f"{self._region}-server")
        time.sleep(SESSION_S + 5)  # by when the other is taking its regions over
        self._cluster.start_region_server(self._region)

    def _split_and_move(self) -> None:
        for table in "catalog", "catalog.state":
            self._cluster.administer(f"split {self._name}_{table}")
            self._cluster.administer(f"move {self._name}_{table}")

    def _compact(self) -> None:
        for table in "catalog", "catalog.state", "catalog.sets":
            self._cluster.administer(f"compact {self._name}_{table}")

    def _kill_gateway(self) -> None:
        self._cluster.kill(f"{self._region}-gateway")
        time.sleep(3)
        self._cluster.start_gateway(self._region)

    def _cut_off(self) -> None:
        self._cluster.plug(self._worker, False)
        time.sleep(LEASE_S + 5)
        self._cluster.plug(self._worker, True)
        time.sleep(5)

    def _skew(self) -> None:
        for offset, seconds in (f"+{SKEW_S}", 6), (f"-{SKEW_S}", 6), ("+0", 1):
            (self._folder / "next").write_text(offset)
            (self._folder / "next").rename(self._folder / f"{self._worker}.clock")
            time.sleep(seconds)

    def _supervise(self, host: str) -> None:
        """As systemd would: a worker that ends is started again."""
        (clock := self._folder / f"{host}.clock").write_text("+0")
        env = {"PYTHONPATH": str(Path(__file__).with_name("skewing")), "SKEW_FILE": str(clock)}
        command = *TIDEMILL, "stream", *self._where, "--input", f"kafka://{BROKER}/{self._name}"
        name = f"{self._name}-{host}"
        process = self._cluster.start(host, name, command, env)
        while not self._done.wait(1):
            if process.poll() is not None:
                self.restarts += 1
                process = self._cluster.start(host, name, command, env)
        self._cluster.kill(name)

    def _load(self) -> None:
        """Every tenth change is a probe: a new item, on each partition in turn."""
        shop, started = self._shop, time.monotonic()
        for sent in count(1):
            with self._lock:
                if self._done.is_set():
                    return
                if sent % 10:
                    event = shop.change()
                else:
                    row = {"id": PROBES_FROM + sent, "seller_id": 1, "category_id": 9}
                    row |= {"title": "probe", "price_cents": 1, "status": "on_sale"}
                    event = Event(shop.events, "item", None, row)
                    shop.tables["item"][row["id"]], shop.events = row, shop.events + 1
                    self._waiting = self._waiting | {b"%d" % row["id"]: time.monotonic()}
                message, partition = json.dumps(event.debezium()), (sent + sent // 10) % PARTITIONS
                self._producer.produce(self._name, message, partition=partition)
            self._producer.poll(0)
            time.sleep(max(0, started + sent / CHANGES_A_SECOND - time.monotonic()))

    def _watch(self) -> None:
        with open_store(f"{self._store}?timeout_s=2&retry_s=0") as store:
            while not self._done.wait(0.1):
                with suppress(TidemillError):
                    found, now = store.get("catalog", list(self._waiting)), time.monotonic()
                    self._longest = max([self._longest, *(now - self._waiting[k] for k in found)])
                    if self._lock.acquire(timeout=1):
                        self._waiting = {k: at for k, at in self._waiting.items() if k not in found}
                        self._lock.release()

    def _is_up(self) -> bool:
        with suppress(TidemillError), open_store(f"{self._store}?retry_s=0") as store:
            return bool(store.ticket("probe"))
        return False


if __name__ == "__main__":
    rounds, times = int(sys.argv[1]) if sys.argv[1:] else 5, defaultdict(list)
    cluster = Cluster(Path(tempfile.mkdtemp(prefix="tidemill-testbed-")))
    print(f"logs are in {cluster.folder}", file=sys.stderr)
    with cluster.up():
        for number in range(1, rounds + 1):
            for fault, seconds in (each := Round(cluster, number)).run().items():
                times[fault].append(seconds)
            print(f"round {number}: 0 wrong rows, {each.restarts} restarts of a worker", flush=True)
    print("| fault | median | longest |\n|---|---|---|")
    for fault, found in times.items():
        print(f"| {fault} | {statistics.median(found):.1f} s | {max(found):.1f} s |")
