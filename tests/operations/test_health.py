"""What stops a stream shows in `status`, with its cause."""

import json
import os
import resource
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support import till
from tests.support.helpers import (
    ROOT,
    append,
    copying,
    eventually,
    full,
    run,
    running,
    serving,
    status,
    stream,
    streaming,
    table,
    write,
)
from tests.support.till import log, payment, snapshot
from tidemill import TidemillError, Worker, load_job
from tidemill.core.feed import Input
from tidemill.model.settings import Tuning
from tidemill.model.times import now_ms
from tidemill.operations.status import forget_the_gone
from tidemill.runtime.stream.reader import Reader
from tidemill.state.heartbeat import peers
from tidemill.state.layout import HEARTBEAT
from tidemill.state.state import State
from tidemill.state.values import Heartbeat, Place
from tidemill.state.watermarks import Watermarks
from tidemill.stores import open_store

OWN_STEP = "use: compute, input: payment, set: {cents: cents * 1}", 'use: "steps:f", input: payment'
IN_A_WRITE = """
import os, signal, sys, tidemill

class Expected:
    def __eq__(self, found):
        print(flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)

tidemill.open_store(sys.argv[1]).swap("other", b"row", b"cell", Expected(), b"")
"""


@pytest.fixture
def job(tmp_path, embedded):
    full(till.job(tmp_path / "job"), embedded, snapshot(tmp_path / "first", [1]), "log.000001:4")
    return tmp_path / "job"


def test_a_stream_that_fails_at_its_start(job, embedded, tmp_path):
    error = run("stream", job, "--store", embedded, "--input", tmp_path / "typo", status=1).stderr
    [problem] = status(job, embedded).problems
    assert problem.endswith(f"failed: {error.strip()}")
    stream(job, embedded, log(tmp_path / "log", 50, payment(2)))
    assert status(job, embedded).problems == []


def test_a_stream_that_was_stopped(job, embedded, tmp_path, later):
    with streaming(job, embedded, log(tmp_path / "log", 50)):
        pass
    later(16)
    [problem] = status(job, embedded).problems
    assert problem.startswith(f"no worker follows {tmp_path / 'log'}")


def test_a_step_that_hangs_is_named_with_its_record(embedded, tmp_path):
    steps = f"""
    import pathlib, time
    def f(row):
        while row["id"] == 2 and not pathlib.Path({str(tmp_path / "go")!r}).exists():
            time.sleep(0.05)
        return row
    """
    job = write(till.job(tmp_path, OWN_STEP), steps_py=steps, conf_yaml="worker: {stall_s: 1}")
    path = log(tmp_path / "log", 50, payment(1), payment(2))
    with streaming(job, embedded, path, "--conf", job / "conf.yaml"):
        try:
            [problem] = eventually(lambda: status(job, embedded).problems)
            assert problem.startswith("step payment.made has been on payment id=2 for ")
            assert status(job, embedded).slowest_step == "payment.made"
        finally:
            (tmp_path / "go").touch()
        eventually(lambda: not status(job, embedded).problems)


def test_a_step_that_exits_is_named_with_its_record(embedded, tmp_path):
    job = write(till.job(tmp_path, OWN_STEP), steps_py="import sys\ndef f(row): sys.exit(0)")
    with pytest.raises(TidemillError, match=r"step 'made' failed on payment id=2: it called sys"):
        stream(job, embedded, log(tmp_path / "log", 50, payment(2)))


@pytest.mark.services
def test_a_process_that_is_suspended_inside_a_write_is_named(job, embedded, tmp_path):
    command = sys.executable, "-c", IN_A_WRITE, embedded
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            run("status", job, "--store", embedded)
            site = job, "--store", embedded, "--input", log(tmp_path / "log", 50)
            with running("stream", *site, "--until-idle", stderr=subprocess.PIPE) as waiting:
                assert f"waiting for process {writer.pid}," in waiting.stderr.readline()
                os.kill(writer.pid, signal.SIGCONT)
                assert waiting.wait() == 0
        finally:
            writer.kill()


def test_a_write_that_does_not_fit_asks_about_the_disk(job, embedded, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_001, 300_001))

    site = job, "--store", embedded, "--input", snapshot(tmp_path / "large", range(9000))
    failed = run("full", *site, "--as-of", "log.000001:9", status=1, preexec_fn=limit_files)
    assert "disk" in failed.stderr and "full" in failed.stderr


def test_a_wrong_argument_to_a_worker(job, store):
    with pytest.raises(TidemillError, match="no argument named 'thread'; did you mean 'threads'"):
        Worker(load_job(job), store, thread=2)
    with pytest.raises(ValueError, match="Worker: threads: Input should be greater than 0"):
        Worker(load_job(job), store, threads=0)


def test_what_mysql_cannot_read_is_refused_before_it_connects(job, embedded, tmp_path):
    url = "mysql://root@127.0.0.1:3307/shop"
    with pytest.raises(TidemillError, match="takes no query"):
        stream(job, embedded, f"{url}?ssl=true")
    events = till.job(tmp_path / "events", ("key: id", "id: id, time: cents"))
    with pytest.raises(TidemillError, match="payment is a source of events"):
        full(events, str(tmp_path / "other"), url)


def test_a_killed_worker_is_not_replaced_by_one_on_another_input(job, embedded, tmp_path, later):
    with streaming(job, embedded, log(tmp_path / "quiet", 50)) as process:
        os.killpg(process.pid, signal.SIGKILL)
    stream(job, embedded, log(tmp_path / "other", 60, payment(2)))
    later(20)
    assert status(job, embedded).problems[0].endswith("has stopped reporting")


def test_a_poll_outlives_a_row_from_the_future_and_reports_its_failure(embedded, tmp_path):
    query = "select * from t where at >= :cursor"
    poll = f"poll: {{url: 'sqlite:///{tmp_path}/db', query: '{query}', cursor: at, every: 100ms}}"
    job = copying(tmp_path, "{id: int, at: timestamp}", source=poll)
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
        db.executescript("create table t (id, at); insert into t values (1, '2962-01-01')")
        full(job, embedded, "")
        with open_store(embedded) as store, Worker(load_job(job), store):
            db.execute("insert into t values (2, '2020-01-01')")
            eventually(lambda: len(table(job, embedded)) == 2)
            db.execute("alter table t rename to other")
            assert "no such table" in eventually(lambda: status(job, embedded).problems)[0]
            before = status(job, embedded).versions
            with pytest.raises(TidemillError, match="no such table"):
                full(copying(tmp_path / "new", "{id: int, at: date}", source=poll), embedded, "")
            assert status(job, embedded).versions == before
            db.execute("alter table other rename to t")
            eventually(lambda: not status(job, embedded).problems)


def test_a_restarted_worker_with_a_backlog_is_not_healthy_until_it_has_applied_it(
    job, store, embedded, tmp_path
):
    path = log(tmp_path / "log", 50, payment(2))
    state, input = State(load_job(job), store), Input(str(path))
    hour_ago = now_ms() - 3_600_000
    places = {"": Place("log:0", hour_ago, hour_ago)}
    gone = Heartbeat(input=input.name, seen=hour_ago, ended="stopped", places=places)
    state.save(HEARTBEAT, {HEARTBEAT.join(gone.id): gone})
    with closing(Reader(state, Tuning(), input).run()) as polls:
        next(polls)  # which starts the worker, and reads nothing yet
        eventually(lambda: [each.state for each in status(job, embedded).workers] == ["alive"])
        assert status(job, embedded).problems == ["the stream is 3,600 s behind"]
        eventually(lambda: next(polls) >= 0 and not status(job, embedded).problems)


def test_a_worker_that_fails_shows_what_it_has_applied(tmp_path, embedded):
    job = till.job(tmp_path / "job", ("cents: cents * 1", "cents: 1 // (id - 3)"))
    full(job, embedded, snapshot(tmp_path / "first", [1]), "log.000001:4", processes=1)
    stream(job, embedded, path := log(tmp_path / "log", 50, payment(2)), processes=1)
    append(path, [json.loads(log(tmp_path / "more", 90, payment(3)).read_text())])
    with pytest.raises(TidemillError, match="ZeroDivisionError"):
        stream(job, embedded, path, processes=1)
    found = status(job, embedded)
    assert [each.position for each in found.partitions] == ["log:1"] and found.problems


@pytest.mark.services
def test_a_receiver_that_takes_no_alerts(store, embedded, monkeypatch):
    answers, start = [500], now_ms() // 60_000 * 60_000 - 600_000
    with serving(lambda request: (answers[-1], {})) as url:
        monkeypatch.setenv("ONCALL_URL", url)
        with Worker(job := load_job(ROOT / "jobs" / "traffic"), store) as worker:
            for n in range(10):
                worker.emit("request", {"id": str(n), "time": start, "ip": "a", "status": 500})
            worker.advance(now_ms())
            [problem] = eventually(lambda: status(job, embedded).problems)
            assert problem.startswith("the receiver oncall: it does not take alerts")
            assert status(job, embedded).alert_lag_s["oncall"] > 60
            answers.append(200)
            eventually(lambda: not status(job, embedded).problems)


def test_a_forgotten_input_no_longer_holds_the_windows_back(store):
    with Worker(job := load_job(ROOT / "jobs" / "traffic"), store) as worker:
        (watermarks := Watermarks(state := State(job, store))).save("gone", {"": 5}, ["request"])
        worker.advance(9)
        eventually(lambda: len(watermarks.marks()) == 2 and peers(state))
        assert watermarks.slowest().time == 5
        forget_the_gone(state)
        assert watermarks.slowest().time == 9
