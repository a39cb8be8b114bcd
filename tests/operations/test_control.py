"""Pausing, stopping and silencing, and who may ask `serve` for that."""

import json
import os
import subprocess

import pytest

from tests.support.helpers import (
    CONTROL,
    ROOT,
    append,
    copying,
    eventually,
    full,
    run,
    running,
    served,
    status,
    streaming,
    table,
    write,
)
from tests.support.messages import change
from tidemill import Worker, load_job
from tidemill.model.errors import TidemillError
from tidemill.model.times import now_ms
from tidemill.operations import control
from tidemill.state.layout import HEARTBEAT
from tidemill.state.state import State
from tidemill.state.values import Heartbeat

TRAFFIC = ROOT / "jobs" / "traffic"


def changed(id):
    return change("c", 100 + id, {"id": id})


@pytest.fixture
def copy(tmp_path, embedded):
    job = copying(tmp_path / "job", "{id: int}")
    full(job, embedded, write(tmp_path / "rows", t_csv="id\n1\n"), "log.1:4", processes=1)
    return job, write(tmp_path, log_jsonl="") / "log.jsonl"


@pytest.mark.services
def test_a_pause_outlasts_a_restart_and_is_never_healthy(copy, embedded):
    job, log = copy
    site = job, "--store", embedded

    def states():
        return [worker.state for worker in status(job, embedded).workers]

    with streaming(job, embedded, log) as first:
        assert "paused, with 1 worker" in run("pause", *site).stderr
        append(log, [changed(2)])
        eventually(lambda: states() == ["paused"])
        assert "run `tidemill resume`" in run("status", *site, status=1).stderr
        assert "stop it first" in run("drop", *site, "--yes", status=1).stderr
        assert "1 worker stopped" in run("stop", *site).stderr
        assert first.wait(30) == 0
    with running("stream", *site, "--input", log):
        eventually(lambda: states() == ["paused"])
        assert list(table(job, embedded)) == [1]
        run("resume", *site)
        eventually(lambda: list(table(job, embedded)) == [1, 2])
        eventually(lambda: not status(job, embedded).problems)


@pytest.mark.services
def test_a_dump_is_stopped_from_elsewhere_and_started_again_by_its_name(tmp_path, embedded):
    steps = """
    import pathlib, time
    def slow(row):
        time.sleep(0.1 * pathlib.Path(SLOW).exists())
        return row
    """
    job = copying(tmp_path / "job", "{id: int}")
    text = (job / "job.yaml").read_text()
    text = text.replace(
        "{save: {use: put, input: t", "{s: {use: 'steps:slow', input: t}, save: {use: put, input: s"
    )
    write(job, job_yaml=text, steps_py=steps.replace("SLOW", repr(str(tmp_path / "slow.txt"))))
    rows = write(tmp_path / "rows", t_csv="id\n" + "".join(f"{n}\n" for n in range(600)))
    dumps = {"nightly": {"input": str(rows), "as_of": "log.1:4"}, "other": {"job": "another"}}
    profile = {"store": embedded, "worker": {"page_rows": 5}, "dumps": dumps}
    site = "--conf", write(tmp_path, site_yaml=json.dumps(profile), slow_txt="") / "site.yaml"
    assert "choose from nightly" in run("start", job, "other", *site, status=1).stderr
    with running("start", job, "nightly", *site, stderr=subprocess.DEVNULL) as dump:
        eventually(lambda: (found := status(job, embedded).dump) and found.stage == "build")
        assert status(job, embedded).dump.done == 0  # and not the load's
        assert "a full is running" in run("start", job, "nightly", *site, status=1).stderr
        assert "1 dump stopped" in run("stop", job, "--dump", *site).stderr
        assert dump.wait(30) == 130
    (tmp_path / "slow.txt").unlink()
    run("start", job, "nightly", *site)
    found = status(job, embedded)
    assert (found.dump, found.last_dump.command, len(table(job, embedded))) == (None, "full", 600)


def test_a_worker_in_another_program_is_not_said_to_be_paused(copy, store):
    with Worker(job := load_job(copy[0]), store):
        eventually(lambda: control.readers(State(job, store)))
        with pytest.raises(TidemillError, match="has not paused: it is part of another program"):
            control.pause(State(job, store))


def test_a_silence_keeps_alerts_from_receivers_and_not_from_the_table(store, embedded):
    job, start = load_job(TRAFFIC), now_ms() // 60_000 * 60_000 - 600_000
    with Worker(job, store) as worker:
        control.silence(state := State(job, store), "failing", ["a"], 60_000)
        control.silence(state, "failing", ["b"], 60_000)
        control.silence(state, "failing", ["b"], 0)
        control.silence(state, "dropped", [], 60_000)
        for ip, n in ((ip, n) for ip in "abc" for n in range(10)):
            worker.emit("request", {"id": f"{ip}{n}", "time": start, "ip": ip, "status": 500})
    assert {ip for ip, _ in table(TRAFFIC, embedded, "failing")} == {*"abc"}
    assert (worker.counts["sent"], worker.counts["silenced"]) == (2, 1)
    assert sorted(each.rule for each in status(job, embedded).silences) == ["dropped", "failing"]
    with pytest.raises(TidemillError, match="no such silence"):
        control.silence(state, "failing", ["c"], 0)


@pytest.mark.services
def test_control_needs_its_flag_its_own_token_and_this_site(embedded, tmp_path):
    def bearer(token):
        return {"Authorization": f"Bearer {token}"}

    for token in "", "short", "the same as the other one":
        tokens = {"TIDEMILL_CONTROL_TOKEN": token, "TIDEMILL_TOKEN": "the same as the other one"}
        refused = run("serve", TRAFFIC, "--control", status=1, env=os.environ | tokens)
        assert "a secret of its own" in refused.stderr
    with served(TRAFFIC, embedded, token="sesame") as ask:
        assert "control is off" in ask("/control/pause", 403, "POST", headers=bearer("")).text
    with served(TRAFFIC, embedded, token="sesame", control=CONTROL) as ask:
        paths = [path for path in ask("/openapi.json").json()["paths"] if "control" in path]
        assert len(paths) > 10
        for path, method in ((path, method) for path in paths for method in ("GET", "POST")):
            ask(path, 401, method)
            ask(path, 401, method, headers=bearer("sesame"))
            ask(path, 403, method, headers=bearer(CONTROL) | {"Sec-Fetch-Site": "same-site"})
        ask("/control/start", 404, "POST", headers=bearer(CONTROL), json={"name": "--input=/"})
        assert "frame-ancestors 'none'" in ask("/").headers["Content-Security-Policy"]
        assert ask("/control", headers=bearer(CONTROL)).json() == {"named": {}, "runs": []}


@pytest.mark.parametrize("ended", ["", "stopped", "a bad record", "finished"])
def test_a_dump_holds_the_alerts_that_a_stream_had_yet_to_raise(ended, store, embedded, tmp_path):
    """The stream has the good requests of `acquitted`, which the dump's archive lacks."""
    state, now = State(load_job(TRAFFIC), store), now_ms() // 60_000 * 60_000

    def requests(ip, ago_ms, status=500, count=10):
        known = {"ip": ip, "user": None, "status": status, "time": now - ago_ms}
        return [known | {"id": f"{ip}{status}{n}", "arrived": now - ago_ms} for n in range(count)]

    state.join()
    earlier = Heartbeat(input="feed", seen=now_ms(), ended=ended, fired_until=now - 3_600_000)
    state.save(HEARTBEAT, {HEARTBEAT.join(earlier.id): earlier})
    archive = write(tmp_path / "archive") / "request.jsonl"
    append(archive, requests("before", 7_200_000) + requests("since", 1_800_000))
    append(archive, requests("acquitted", 1_800_000))
    full(TRAFFIC, embedded, archive.parent, processes=1)
    assert len(table(TRAFFIC, embedded, "failing")) == 3

    with Worker(state.job, store) as worker:
        for each in requests("acquitted", 1_800_000, 200, count=50):
            worker.emit("request", each)
    sent = [
        json.loads(cells[b"key"])
        for cells in store.scan("traffic_alerts", b"", None, 9).values()
        if cells[b"rule"] == b"failing"
    ]
    assert sent == ([] if ended == "finished" else [{"ip": "since"}])
