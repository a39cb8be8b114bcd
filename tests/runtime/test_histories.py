"""Parity on the catalog: however its history arrives, the table equals the one from SQL."""

import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import CATALOG, TIDEMILL, full, rebuild, run, stream, write, wrong
from tests.support.shop import History

SMALL = {"batch_records": 100, "page_rows": 50, "task_bytes": 20_000, "task_rows": 1000}
SMALL |= {"fanout_rows": 5, "processes": 2}


def test_snapshot_then_stream(location, history):
    full(CATALOG, location, history.snapshot, **SMALL)
    assert wrong(location, history.before) == []
    assert len(wrong(location, history.after)) > 100
    stream(CATALOG, location, history.shuffled, **SMALL)
    assert wrong(location, history.after) == []


def test_stream_then_snapshot(location, history):
    stream(CATALOG, location, history.shuffled)
    full(CATALOG, location, history.snapshot)
    assert wrong(location, history.after) == []


def test_both_at_once(location, history):
    with ThreadPoolExecutor() as pool:
        dump = pool.submit(full, CATALOG, location, history.snapshot, **SMALL)
        stream(CATALOG, location, history.shuffled, **SMALL)
        dump.result()
    assert wrong(location, history.after) == []


def test_a_later_snapshot_sweeps_and_old_changes_stay_out(location, history):
    full(CATALOG, location, history.snapshot)
    assert full(CATALOG, location, history.final, allow_deletes=True)["swept"] > 0
    assert wrong(location, history.after) == []
    counts = stream(CATALOG, location, history.shuffled)
    assert counts["stale"] == counts["changes"] > 0
    rebuild(CATALOG, location)
    assert wrong(location, history.after) == []


@pytest.mark.services
def test_a_dump_and_two_streams_killed_at_random(location, tmp_path):
    history = History(tmp_path, items=3000, changes=5000, seed=2)
    lines = history.shuffled.read_bytes().splitlines(keepends=True)
    tuning = SMALL | {"buffer_records": 200, "task_bytes": 100_000, "dispatch": "seller_id"}
    conf = f"worker: {tuning}"
    write(tmp_path, a_jsonl=b"".join(lines[::2]), b_jsonl=b"".join(lines[1::2]), conf_yaml=conf)
    site = CATALOG, "--store", location, "--conf", tmp_path / "conf.yaml"
    commands = [("full", *site, "--input", history.snapshot)]
    commands += [
        ("stream", *site, "--until-idle", "--input", tmp_path / f"{n}.jsonl") for n in "ab"
    ]

    def torment(seed):
        dice, kills = random.Random(seed), 0
        while kills < 5:
            with subprocess.Popen([*TIDEMILL, *map(str, commands[seed])]) as process:
                time.sleep(dice.uniform(0.5, 1.2 + kills / 2))
                if process.poll() is not None:
                    assert process.returncode == 0
                    return kills
                os.kill(process.pid, signal.SIGKILL)
            kills += 1
        run(*commands[seed])
        return kills

    with ThreadPoolExecutor(3) as pool:
        assert all(list(pool.map(torment, range(3))))
    assert wrong(location, history.after) == []


@pytest.mark.services
def test_a_dump_on_hadoop_beside_a_stream_on_beam(hbase, history):
    with ThreadPoolExecutor() as pool:
        site = CATALOG, "--store", hbase, "--input"
        dump = pool.submit(run, "full", *site, history.snapshot, "--on", "hadoop")
        run("stream", *site, history.shuffled, "--on", "beam", "--until-idle")
        dump.result()
    assert wrong(hbase, history.after) == []
