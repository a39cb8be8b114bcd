"""The log readers beside Debezium, and a snapshot's memory.

scripts/services start kafka mysql postgres debezium
python -m benchmarks.upstreams [CHANGES] [ROWS]
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.measure import cost
from tests.support.helpers import TIDEMILL, copying, driver, full
from tests.support.upstream import MYSQL_8, POSTGRES, Database, Debezium, database
from tidemill.core.source import feed_class

COLUMNS = "id int primary key, seller int, title varchar(80), price decimal(9,2)"
COLUMNS += ", sold timestamp null"
FIELDS = "{id: int, seller: int, title: str, price: decimal(2), sold: timestamp}"
ROWS_PER_TRANSACTION, RUNS = 100, 3


def job_for(db: Database, folder: Path) -> Path:
    db(f"create table t ({COLUMNS})")
    return copying(folder, FIELDS, top="versions: lsn" if db.port == POSTGRES else "")


def insert(db: Database, first: int, count: int) -> None:
    more = f"select n + 1 from s where n < {first + count - 1}"
    numbers = f"with recursive s(n) as (select {first} union all {more})"
    row = "n, mod(n, 1000), concat('an item with the number ', n), mod(n, 9999) / 100.0, now()"
    db(f"insert into t {numbers} select {row} from s")


def write_log(db: Database, changes: int) -> None:
    """Half of them are inserts, and half updates."""
    for first in range(1, changes // 2, ROWS_PER_TRANSACTION):
        insert(db, first, ROWS_PER_TRANSACTION)
        db(f"update t set seller = seller + 1 where id >= {first}")


def rates(port: int, changes: int, folder: Path) -> tuple[float, float]:
    """Each reads the same backlog, from its first change to its last, and throws it away."""
    with closing(database(port)) as db:
        job, store = job_for(db, folder), str(folder / "store")
        full(job, store, db.url, processes=1)
        offsets = {"offset_storage": "org.apache.kafka.connect.storage.FileOffsetBackingStore"}
        offsets |= {"offset_storage_file_filename": folder / "offsets", "discard": "true"}
        offsets |= {"offset_flush_interval_ms": 0, "tombstones_on_delete": "false"}
        offsets["schema_history_internal"] = "io.debezium.storage.file.history.FileSchemaHistory"
        offsets["schema_history_internal_file_filename"] = folder / "history"
        with Debezium(db, **offsets) as first:
            insert(db, 0, 1)
            time.sleep(1)
        write_log(db, changes)

        with driver(job, store) as each:
            input, count = each.input(db.url, until_idle=True), 0
            with closing(feed_class(input)(input, each.state)) as feed:
                started = time.monotonic()
                while batch := feed.poll(10_000):
                    count += len(batch.changes)
                ours = count / (time.monotonic() - started)
        assert count == changes + 1

        offsets |= {"heartbeat_interval_ms": 0, "poll_interval_ms": 1}
        before = first.sent()
        with closing(Debezium(db, name=first.name, **offsets)) as again:
            while (early := again.sent()) == before:
                time.sleep(0.01)
            started = time.monotonic()
            while again.sent() < before + changes:
                time.sleep(0.05)
            return ours, (before + changes - early) / (time.monotonic() - started)


def snapshot_heap(rows: int, folder: Path) -> tuple[float, float]:
    with closing(database(POSTGRES)) as db:
        job = job_for(db, folder)
        insert(db, 1, rows)
        took = cost(*TIDEMILL, "full", job, "--store", folder / "store", "--input", db.url)
        return took.seconds, took.megabytes


def main(changes: int = 200_000, rows: int = 5_000_000) -> None:
    for name, port in ("MySQL 8.4", MYSQL_8), ("PostgreSQL", POSTGRES):
        runs = []
        for _ in range(RUNS * bool(changes)):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(rates(port, changes, Path(folder)))
        if runs:
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            figures = f"{ours:,.0f} changes a second; Debezium {theirs:,.0f}"
            print(f"{name}: {figures}; ratio {ours / theirs:.2f}", flush=True)
    for count in filter(None, (rows // 10, rows)):
        with tempfile.TemporaryDirectory() as folder:
            seconds, heap = snapshot_heap(count, Path(folder))
        print(f"a dump of {count:,} rows: {seconds:.0f} s, {heap:.0f} MB of heap", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
