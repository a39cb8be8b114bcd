"""What `plan` costs beside `rebuild`, and the stream's delay while a new column goes live.

scripts/services start hbase mysql
python -m benchmarks.changing [ITEMS]
"""

import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.measure import Result, cost, fresh, medians
from benchmarks.receivers import trading
from tests.support.helpers import CATALOG, TIDEMILL, catalog_with, eventually, run, running, wrong
from tests.support.shop import Shop
from tests.support.upstream import MYSQL_8, Database
from tidemill import open_store

RUNS, RATE, PROBES_FROM = 3, 100, 10**9


def planning(items: int, kind: str, folder: Path) -> None:
    """The edit changes a cell in nearly every row, which is the most that a plan has to count."""
    edited = catalog_with(folder / "job", "", "")
    steps = (edited / "steps.py").read_text().replace("len(skus)", "len(skus) + 1")
    (edited / "steps.py").write_text(steps)
    with fresh(kind) as store:
        run("full", CATALOG, "--store", store, "--input", Shop(items).snapshot(folder / "rows"))
        commands = {
            "rebuild": ("rebuild", CATALOG),
            "plan": ("plan", edited),
            "sample": ("plan", edited, "--sample", 1000),
        }
        trials = {
            n: lambda c=c: (cost(*TIDEMILL, *c, "--store", store),) for n, c in commands.items()
        }
        seconds = {name: each.seconds for name, [each] in medians(RUNS, trials).items()}
    print(Result(f"plan / rebuild, {kind}", seconds["plan"], seconds["rebuild"], target=1))
    print(f"a sample of 1,000 of {items:,} items, {kind}: {seconds['sample']:.1f} s", flush=True)


def going_live(items: int, folder: Path) -> None:
    """Each probe is a new item, timed from just before its commit until HBase has its row."""
    edited = catalog_with(folder / "job", "country: str}", "country: str, rating: int}")
    keys = itertools.count(PROBES_FROM)
    with (
        closing(Database(MYSQL_8)) as db,
        fresh("HBase") as location,
        open_store(location) as store,
    ):
        db.load(shop := Shop(items))
        site = "--store", location, "--input", db.url
        run("full", CATALOG, *site)
        (prober := Database(MYSQL_8))(f"use {db.name}")

        def probe() -> float:
            key, started = next(keys), time.monotonic()
            prober(f"insert into item values ({key}, 1, 9, 'probe', 1, 'on_sale')")
            eventually(lambda: store.get("catalog", [b"%d" % key]))
            return time.monotonic() - started

        with closing(prober), running("stream", CATALOG, *site, stderr=subprocess.DEVNULL):
            probe()
            prober("alter table seller add rating int default 3")
            with trading(db, shop, RATE), ThreadPoolExecutor() as pool:
                for command in "deploy", "rollback":
                    outcome, delays = pool.submit(run, command, edited, *site), [probe()]
                    while not outcome.done():
                        delays.append(probe())
                    summary = outcome.result().stderr.splitlines()[-1]
                    print(f"{summary}; the worst of {len(delays)} delays: {max(delays):.1f} s")
            prober(f"delete from item where id >= {PROBES_FROM}")
            eventually(lambda: not wrong(location, shop.expected()))


def main(items: int = 100_000) -> None:
    for kind in "embedded", "HBase":
        with tempfile.TemporaryDirectory() as folder:
            planning(items, kind, Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        going_live(items, Path(folder))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
