"""`jobs/ranking` on HBase: from a click to a new ranking, its training, and a fold's history."""

import json
import statistics
import subprocess
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path

from benchmarks.catalog import Bench
from benchmarks.measure import Cost, Result, cost, fresh, medians, timed
from tests.support.helpers import TIDEMILL, append, full, running, served, table, write
from tests.support.ranking import JOB, MINUTE, Audience, plain_loop
from tidemill import load_job, open_store
from tidemill.core.writer import Writer
from tidemill.model.change import event
from tidemill.model.settings import Tuning
from tidemill.state.folds import Ledger

PROBES, IMPRESSIONS_A_SECOND = 200, 100
BATCH, DISORDER = 1000, 3
SUMS = """
name: sums
sources: {move: {id: id, time: at, fields: {id: int, at: int}}}
folds: {sum: {from: move, every: 1m, use: "steps:add", key: name, fields: {name: str, n: int}}}
"""
ADD = """
def add(state, moves):
    state = (state or 0) + len(moves)
    return state, [{"name": "all", "n": state}]
"""


def learning(bench: Bench) -> Iterator[Result]:
    yield from _training(bench)
    yield from _history(bench)
    p99 = _click_to_ranking(bench)
    yield Result("p99 from a click to a new ranking / one second", 1000 * p99, 1000, "ms", 1)


def _training(bench: Bench) -> Iterator[Result]:
    audience = Audience(bench.items, bench.items // 50, 1000, pause_ms=10 * MINUTE // BATCH)
    archive, samples = audience.write_archive(bench.folder / "audience"), audience.samples()
    append(stored := bench.folder / "samples.jsonl", samples)
    weights = plain_loop(samples)[0].weights

    def plain() -> None:
        with stored.open() as lines:
            plain_loop(map(json.loads, lines))

    with fresh("HBase") as store:
        whole = cost(*TIDEMILL, "full", JOB, "--store", store, "--input", archive)
        trials = {"ours": partial(_refold, JOB, store, "model"), "plain": lambda: (timed(plain),)}
        [ours], [theirs] = medians(bench.runs, trials).values()
        assert table(JOB, store, "model")["newest"]["weights"] == weights
    in_memory = timed(lambda: plain_loop(audience.samples()))
    work = f"training on {bench.items:,} stored samples / a plain loop over a file"
    yield Result(work, ours.seconds, theirs.seconds, target=2)
    yield Result(
        "the whole dump / samples and training in memory", whole.seconds, in_memory.seconds
    )


def _refold(job: Path, location: str, name: str) -> tuple[Cost]:
    """Fold the one key from its first period: read its events, and store checkpoints and rows."""
    with open_store(location) as store, closing(Writer(load_job(job), store, Tuning())) as writer:
        ledger = Ledger(writer.state, writer.state.job.folds[name])
        keys = [key for heads in ledger.scan_heads() for key in heads]
        ledger.mark(dict.fromkeys(keys, 0))
        return (timed(lambda: list(map(writer.prune, writer.fold(name, keys)))),)


def _history(bench: Bench) -> Iterator[Result]:
    job, short = write(bench.folder / "sums", job_yaml=SUMS, steps_py=ADD), bench.items // 100
    with fresh("HBase") as young, fresh("HBase") as old:
        sizes, ids = {young: short, old: 10 * short}, count(-1, -1)
        for store, periods in sizes.items():
            moves = ({"id": n, "at": n * MINUTE // 10} for n in range(10 * periods))
            append(write(folder := bench.folder / f"moves{periods}") / "move.jsonl", moves)
            full(job, store, folder)
        trials = {store: partial(_late_events, job, store, sizes[store], ids) for store in sizes}
        [before], [after] = medians(bench.runs, trials).values()
        peaks = [_peak(partial(_refold, job, store, "sum")) for store in sizes]
        assert table(job, old)["all"]["n"] == 100 * short + 110 * bench.runs
    work = f"with {10 * short:,} periods behind it / {short:,}"
    yield Result(f"a late event {work}", 1000 * after.seconds, 1000 * before.seconds, "ms", 1.2)
    yield Result("its heap", after.megabytes, before.megabytes, "MB", 1.2)
    yield Result("the heap of folding all of them again", peaks[1], peaks[0], "MB", 1.2)


def _late_events(job: Path, location: str, periods: int, ids: Iterator[int]) -> tuple[Cost]:
    """Each belongs a few periods back."""
    loaded = load_job(job)
    with open_store(location) as store, closing(Writer(loaded, store, Tuning())) as writer:

        def apply() -> None:
            move = {"id": next(ids), "at": (periods - DISORDER) * MINUTE}
            writer.apply([event(loaded.events["move"], move, 0)])

        seconds = statistics.median(timed(apply).seconds for _ in range(100))
        return (Cost(seconds, statistics.median(_peak(apply) for _ in range(10))),)


def _peak(action: partial[object]) -> float:
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _click_to_ranking(bench: Bench) -> float:
    """Each probe is a new user's click, timed until `serve` scores that item otherwise for them."""
    audience, done = Audience(bench.items // 20, 200, 200), threading.Event()
    with tempfile.TemporaryDirectory() as folder, fresh("HBase") as store:
        full(JOB, store, audience.write_archive(Path(folder, "archive")))
        feed, ids, lock = write(Path(folder, "feed")), count(), threading.Lock()

        def show(user: int, item: int, is_clicked: bool) -> None:
            shown, id = (
                {"user_id": user, "item_id": item, "time": int(1000 * time.time())},
                next(ids),
            )
            with lock:
                append(feed / "impression.jsonl", [{"id": f"live{id}"} | shown])
                append(feed / "click.jsonl", [{"impression_id": f"live{id}"} | shown] * is_clicked)

        def load() -> None:
            started, dice = time.monotonic(), audience.dice
            for sent in count(1):
                show(dice.randrange(200), dice.randrange(1, 200), dice.random() < 0.2)
                if done.wait(started + sent / IMPRESSIONS_A_SECOND - time.monotonic()):
                    return

        command = "stream", JOB, "--store", store, "--input", feed
        with running(*command, stderr=subprocess.DEVNULL), served(JOB, store) as ask:
            (thread := threading.Thread(target=load)).start()
            delays, category = [], audience.rows["item"][0]["category"]
            try:
                for user in range(10**6, 10**6 + 5 + min(PROBES, bench.items // 100)):
                    started = time.monotonic()
                    show(user, 0, True)
                    # Its taste is the last of the features to follow, by way of another table.
                    while ask(f"/tables/taste/rows/{user}|{category}", None).status_code == 404:
                        assert time.monotonic() < started + 60, "the stream has stalled"
                        time.sleep(0.01)
                    [ours] = ask(f"/queries/rank?user={user}&item=0").json()
                    delays.append(time.monotonic() - started)
                    assert [ours] != ask("/queries/rank?user=-1&item=0").json()
            finally:
                done.set()
                thread.join()
    return statistics.quantiles(delays[5:], n=100, method="inclusive")[98]
