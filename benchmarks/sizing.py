"""What one change costs on HBase, to size a cluster by: python -m benchmarks.sizing [BATCH]"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.catalog import SMALL_CHANGES
from benchmarks.measure import counted, fresh, profile, timed
from scripts.servers.hbase import GATEWAY, MASTER
from tests.support.helpers import CATALOG, TIDEMILL, run, wrong
from tests.support.shop import Shop, write_lines
from tidemill import load_job, open_store
from tidemill.core.meter import labelled
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.state import State

ITEMS = CHANGES = 100_000
TICKETS = 2000


def servers_cpu_s() -> list[float]:
    return [sum(psutil.Process(each.pid).cpu_times()[:2]) for each in (GATEWAY, MASTER)]


def main(batch: int = 4000) -> None:
    shop = Shop(ITEMS)
    with tempfile.TemporaryDirectory() as name, fresh("HBase") as location:
        folder, site = Path(name), (CATALOG, "--store", location, "--input")
        run("full", *site, shop.snapshot(folder / "snapshot"))
        # Items and skus only: a change to a seller costs as much as the rows that it reaches.
        changes = (shop.change(SMALL_CHANGES).debezium() for _ in range(CHANGES))
        log = write_lines(folder / "log", changes)
        conf = profile(folder, processes=1, batch_records=batch)

        before = servers_cpu_s()
        worker = counted(*TIDEMILL, "stream", *site, log, "--until-idle", "--conf", conf)
        gateway, hbase = (now - then for now, then in zip(servers_cpu_s(), before, strict=True))
        assert not wrong(location, shop.expected())

        with open_store(location) as store:
            state = State(load_job(CATALOG), store)
            [counts] = (Counter(pulse.counts) for pulse in heartbeats(state) if pulse.id != DUMP)
            tickets = timed(lambda: [store.ticket(state.table) for _ in range(TICKETS)])

    for part, seconds in ("worker", worker.cpu_s), ("gateway", gateway), ("HBase", hbase):
        print(f"CPU of the {part}: {1e6 * seconds / CHANGES:.0f} µs a change")
    print(f"mutations: {worker.mutations / CHANGES:.2f} a change")
    print(f"roots built: {counts['built'] / CHANGES:.2f} a change")
    for call, number in sorted(labelled(counts, "store calls").items()):
        print(f"{call}: {number * batch / CHANGES:.1f} calls for {batch:,} changes")
    print(f"tickets, one after another: {TICKETS / tickets.seconds:,.0f} a second")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
