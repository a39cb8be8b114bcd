"""Events: beside a hand-written counter, and in a group that is ten times as large."""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import happybase

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, cost, fresh, medians, timed
from tests.support.helpers import TIDEMILL, table, write
from tests.support.shop import write_lines
from tidemill import Worker, load_job, open_store

START, MINUTES, ADDRESSES = 1_700_000_040_000, 20, 1000
SOURCE = "sources: {request: {id: id, time: time, fields: {id: str, time: int, ip: str}}}"
WINDOWS = "variables: {per_ip: {from: request, by: ip, window: 1m, values: {hits: count}}}"
TOTALS = "totals: {per_ip: {from: request, by: ip, values: {hits: count}}}"
TIMED, BATCH = 2000, 20


def events(bench: Bench) -> Iterator[Result]:
    dice, size = random.Random(1), 3 * bench.items
    times = sorted(START + dice.randrange(MINUTES * 60_000) for _ in range(size))
    requests = [
        {"id": str(id), "time": time, "ip": f"ip{dice.randrange(ADDRESSES)}"}
        for id, time in enumerate(times)
    ]
    expected = Counter((each["ip"], (each["time"] // 60_000 + 1) * 60_000) for each in requests)
    job = write(bench.folder / "windows", job_yaml=f"name: w\n{SOURCE}\n{WINDOWS}")
    log = write_lines(job / "request.jsonl", requests)

    def ours() -> tuple[Cost]:
        with fresh("HBase") as store:
            spent = cost(*TIDEMILL, "stream", job, "--input", log, "--until-idle", "--store", store)
            assert {key: row["hits"] for key, row in table(job, store).items()} == expected
        return (spent,)

    def by_hand() -> tuple[Cost]:
        with fresh("HBase") as store:
            spent = cost(
                sys.executable, "-m", "benchmarks.counter", prefix := store.split("/")[-1], log
            )
            with closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as connection:
                found = [int.from_bytes(c[b"d:hits"]) for _, c in connection.table("per_ip").scan()]
            assert sorted(found) == sorted(expected.values())
        return (spent,)

    [our], [their] = medians(bench.runs, {"ours": ours, "by hand": by_hand}).values()
    work = f"{size:,} events, HBase / a counter by hand"
    yield Result(work, our.seconds, their.seconds, target=2)

    sizes = bench.items // 2, bench.items // 20
    [large], [small] = medians(
        bench.runs, {n: partial(_add_to_group, bench, n) for n in sizes}
    ).values()
    yield Result(
        f"events into a group of {sizes[0]:,} / of {sizes[1]:,}", large.seconds, small.seconds
    )


def _add_to_group(bench: Bench, size: int) -> tuple[Cost]:
    job = write(bench.folder / "totals", job_yaml=f"name: t\n{SOURCE}\n{TOTALS}")

    def emit(worker: Worker, ids: range, batch: int) -> None:
        for id in ids:
            worker.emit("request", {"id": str(id), "time": START, "ip": "one"})
            if (id + 1) % batch == 0:
                worker.flush()

    with fresh("embedded") as location, open_store(location) as store:
        with Worker(load_job(job), store) as worker:
            emit(worker, range(size), size)
            spent = timed(emit, worker, range(size, size + TIMED), BATCH)
        assert table(job, location)["one"]["hits"] == size + TIMED
    return (spent,)
