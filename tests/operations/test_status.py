import json
import os
import signal

import pytest

from tests.support.helpers import (
    CATALOG,
    append,
    driver,
    eventually,
    full,
    run,
    status,
    stream,
    streaming,
    write,
)
from tests.support.shop import Event
from tidemill import Worker, load_job
from tidemill.model.errors import Stopped
from tidemill.runtime import passes

SLOW = """
import time
import tidemill

def slow(row):
    time.sleep(0.002)
    tidemill.count("naps")
    return {"id": 1 // row["id"] * 0 + row["id"]}
"""
JOB = """
name: slow
sources: {t: {key: id, fields: {id: int}}}
tables: {out: {row_per: t, fields: {id: int}}}
chains:
  t:
    few: {use: filter, input: t, where: id < 40}
    nap: {use: "steps:slow", input: few}
    save: {use: put, input: nap, table: out}
"""


def test_a_running_stream_a_stopped_one_and_a_killed_one(location, history, tmp_path, later):
    full(CATALOG, location, history.snapshot)
    append(log := tmp_path / "log.jsonl", map(Event.debezium, history.events))
    with streaming(CATALOG, location, log) as process:
        eventually(lambda: status(CATALOG, location).lag_s < 2)
        found = json.loads(run("status", CATALOG, "--store", location, "--json").stdout)
        assert [(w["state"], w["pid"]) for w in found["workers"]] == [("alive", process.pid)]
        assert [p["position"] for p in found["partitions"]] == ["log.jsonl:1500"]
        assert found["sources"]["seller"]["lag_s"] < 5
        assert found["sources"]["sku"]["records"] >= sum(e.table == "sku" for e in history.events)
    assert status(CATALOG, location).problems == []
    assert (
        "and no worker runs"
        in run("status", CATALOG, "--store", location, "--max-lag", 0, status=1).stderr
    )

    with streaming(CATALOG, location, log) as process:
        eventually(lambda: [w.pid for w in status(CATALOG, location).workers] == [process.pid])
        os.killpg(process.pid, signal.SIGKILL)
    later(20)
    [problem] = status(CATALOG, location).problems
    assert problem.endswith("has stopped reporting")

    stream(CATALOG, location, log)
    later(1000)
    found = status(CATALOG, location)
    assert ([w.state for w in found.workers], found.lag_s, found.problems) == (
        ["finished"],
        None,
        [],
    )


@pytest.mark.services
def test_a_stream_that_cannot_write_falls_behind(embedded, tmp_path):
    steps = "import time\ndef slow(row):\n    time.sleep(8)\n    return row"
    job, log = write(tmp_path, job_yaml=JOB, steps_py=steps), tmp_path / "log.jsonl"
    append(log, [Event(0, "t", None, {"id": 1}).debezium()])
    with streaming(job, embedded, log):
        eventually(lambda: status(job, embedded).lag_s > 4)
        eventually(lambda: status(job, embedded).lag_s < 2)


def test_a_failed_reader_shows_beside_a_live_one_until_it_is_forgotten(embedded, tmp_path):
    site, folder = (CATALOG, "--store", embedded), write(tmp_path, good_log="", bad_log="{\n")
    with streaming(CATALOG, embedded, folder / "good.log"):
        run("stream", *site, "--input", folder / "bad.log", status=1)
        assert "bad.log:1" in run("status", *site, status=1).stderr
        assert "workers: 1 alive" in run("status", *site, "--forget").stdout


def test_steps_are_counted_and_timed(store, embedded, tmp_path):
    job = write(tmp_path, job_yaml=JOB, steps_py=SLOW)
    with Worker(load_job(job), store, error_budget=1, threads=1) as worker:
        for id in range(1, 101):
            worker.upsert("t", {"id": id}, 1)
        worker.flush()
        assert worker.counts["own:naps"] == 39
        pages = worker.counts["store calls:ticket"]
        assert 0 < pages <= worker.counts["store calls:replace"] <= 2 * pages  # whole rows go apart
        worker.upsert("t", {"id": 0}, 1)
    found = status(job, embedded)
    figures = {name: (step.calls, step.errors) for name, step in found.steps.items()}
    assert figures == {"t.few": (101, 0), "t.nap": (39, 1), "t.save": (39, 0)}
    assert (found.slowest_step, found.dead_letters) == ("t.nap", 1)
    assert found.steps["t.nap"].seconds > 39 * 0.002
    assert "slowest step: t.nap" in run("status", job, "--store", embedded).stdout


def test_a_hot_key_is_named(store, embedded):
    with Worker(load_job(CATALOG), store) as worker:

        def hot():
            for _ in range(10):
                worker.upsert("seller", {"id": 7, "name": "a"}, 1)
            return [key for each in status(CATALOG, embedded).workers for key in each.hot_keys]

        assert eventually(hot) == ["seller id=7"]


def test_a_dump_shows_its_pass_and_that_it_has_stopped(embedded, history):
    seen = []
    with driver(CATALOG, embedded) as each, pytest.raises(Stopped):
        each.show = lambda *_: (seen.append(status(CATALOG, embedded).dump), each.stop.set())
        passes.full(each, str(history.snapshot))
    assert (seen[0].command, seen[0].stage) == ("full", "load")
    assert seen[0].is_running
    assert status(CATALOG, embedded).problems == ["a full stopped in its load pass: run it again"]
    full(CATALOG, embedded, history.snapshot)
    assert status(CATALOG, embedded).dump is None


def test_the_last_verify_decides_the_health(store, embedded, history):
    site = CATALOG, "--store", embedded
    full(CATALOG, embedded, history.snapshot)
    assert "last verify: never" in run("status", *site).stdout
    store.replace("catalog", {b"%d" % min(history.before): {}}, store.ticket("catalog.state"))
    run("verify", *site, status=1)
    assert run("status", *site, status=1).stderr == "the last verify found wrong rows: 1\n"
    run("verify", *site, "--repair")
    assert "1 wrong, 1 repaired" in run("status", *site).stdout
