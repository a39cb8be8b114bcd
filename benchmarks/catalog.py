"""Time the catalog on HBase beside the plain script: python -m benchmarks.catalog [ITEMS]"""

import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import happybase

from benchmarks.plain import Plain
from tests.helpers import CATALOG, run, wrong
from tests.shop import Event, History, write_lines


def seconds(action: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def time_tidemill(history: History, changes: Path) -> tuple[float, float]:
    store = f"hbase://127.0.0.1:9090/b{uuid.uuid4().hex[:10]}"
    site = CATALOG, "--store", store, "--input"
    full = seconds(run, "full", *site, history.snapshot)
    stream = seconds(run, "stream", *site, changes, "--until-idle")
    assert wrong(store, history.after) == []
    return full, stream


def time_plain(history: History, changes: Path) -> tuple[float, float]:
    prefix = f"b{uuid.uuid4().hex[:10]}"
    with closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection:
        plain = Plain(connection)
        times = seconds(plain.full, history.snapshot), seconds(plain.stream, changes)
        assert plain.rows() == history.after
    return times


def main(items: int = 20_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        history = History(Path(folder), items, changes=items)
        changes = write_lines(Path(folder, "changes.jsonl"), map(Event.debezium, history.events))
        time_tidemill(history, changes)  # warms the servers' JIT up for both
        plain, ours = time_plain(history, changes), time_tidemill(history, changes)
    print(f"{items:,} items and as many changes; 0 wrong rows in both tables")
    for name, theirs, mine in zip(("full", "stream"), plain, ours, strict=True):
        print(f"{name:6} plain {theirs:6.1f} s, Tidemill {mine:5.1f} s: {theirs / mine:.1f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
