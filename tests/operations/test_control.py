"""Pausing, stopping and silencing, and who may ask `serve` for that."""

import json
import os
import subprocess

import pytest

from tests.support.helpers import (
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
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.times import now_ms, parse_time, time_text
from tidemill.operations import control
from tidemill.state.state import State

TRAFFIC = ROOT / "jobs" / "traffic"
CONTROL = "a token of sixteen or more"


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


def test_times_as_people_write_them():
    for text in (
        *("2026-07-17 14:05", "2026/07/17 14:05", "17 Jul 2026 14:05", "July 17, 2026 14:05:00"),
        *("2026-07-17 14:05:00 UTC", "2026-07-17T16:05+02:00", " 1784297100000 "),
    ):
        assert time_text(parse_time(text)) == "2026-07-17T14:05:00Z", text
    assert parse_time("17 Jul 2026") == parse_time("2026-07-17") == parse_time("2026-07-17 0:00")
    assert parse_time("9:30") - parse_time("yesterday 9:30") == 86_400_000
    assert 0 <= now_ms() - 7_200_000 - parse_time("2h ago") + 1000 < 5000
    for text in "", "07/08/2026", "soon", "25:00", "2026-13-01", "2h", "9" * 5000:
        with pytest.raises(InputError, match="is not a time"):
            parse_time(text)
