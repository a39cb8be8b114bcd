"""Helper processes, and salted tables."""

import json
import subprocess
import time
from contextlib import closing

import pytest

from tests.support.helpers import (
    CATALOG,
    catalog_with,
    eventually,
    full,
    run,
    running,
    table,
    write,
)
from tests.support.receivers import receiver
from tidemill import TidemillError, Worker, load_job, open_store
from tidemill.model.change import upsert, version
from tidemill.model.settings import Tuning
from tidemill.runtime.pool import ProcessPool

JOB = """
name: pids
sources: {t: {key: id, fields: {id: int}}}
tables: {out: {row_per: t, fields: {id: int, pid: int}}}
chains:
  t:
    row: {use: "steps:tell", input: t}
    save: {use: put, input: row, table: out}
"""
# The first process is slow until a helper has shown itself.
STEPS = """
import os, pathlib, sys, time
seen = pathlib.Path(__file__).with_name("seen")

def tell(row):
    if sys.argv[0].endswith("helper.py"):
        seen.write_text(str(os.getpid()))
        %s
    elif not seen.exists():
        time.sleep(0.01)
    return row | {"pid": os.getpid()}
"""


def changes(job):
    return [upsert(job.sources["t"], {"id": n}, version(0, (0, 1, 0))) for n in range(9000)]


@pytest.fixture
def snapshot(tmp_path):
    lines = "".join(f'{{"id": {n}}}\n' for n in range(9000))
    return write(tmp_path / "snapshot", t_jsonl=lines)


def test_a_dump_uses_a_helper(tmp_path, embedded, snapshot):
    write(tmp_path, job_yaml=JOB, steps_py=STEPS % "")
    assert full(tmp_path, embedded, snapshot, "0", processes=2, task_rows=1000)["written"] == 9000
    assert len({row["pid"] for row in table(tmp_path, embedded).values()}) == 2


def test_a_large_batch_is_shared_with_a_helper(tmp_path, store):
    job = load_job(write(tmp_path, job_yaml=JOB, steps_py=STEPS % ""))
    with Worker(job, store, processes=2, page_rows=100) as worker:
        worker.submit(changes(job))
    assert worker.counts["written"] == 9000
    assert len({row["pid"] for row in table(tmp_path, store.location).values()}) == 2


def test_the_rows_that_a_helper_builds_reach_a_receiver(tmp_path, store):
    with closing(receiver("sqlite", tmp_path)) as copy:
        text = JOB.replace("row_per: t,", "row_per: t, send: db,")
        text += f"receivers: {{db: {{url: '{copy.url}'}}}}"
        job = load_job(write(tmp_path, job_yaml=text, steps_py=STEPS % ""))
        with Worker(job, store, processes=2, page_rows=100) as worker:
            worker.upsert("t", {"id": -1}, 1)
            eventually(lambda: copy.rows("out"))  # so the first fill is over
            worker.submit(changes(job))
        rows = table(tmp_path, store.location)
        assert copy.rows("out") == rows
        assert len({row["pid"] for row in rows.values()}) == 2


@pytest.mark.parametrize(
    ("action", "message"), [("1 / 0", "'row' failed on t id="), ("os._exit(1)", "has died")]
)
def test_a_helpers_failure_stops_the_worker_uncommitted(action, message, tmp_path, store):
    job, commits = load_job(write(tmp_path, job_yaml=JOB, steps_py=STEPS % action)), []
    with pytest.raises(TidemillError, match=message):
        with Worker(job, store, processes=2, page_rows=100) as worker:
            worker.submit(changes(job), lambda: commits.append(1))
    assert commits == []


def test_a_call_that_cannot_be_sent_to_a_helper_fails(tmp_path, store):
    job = load_job(write(tmp_path, job_yaml=JOB, steps_py=STEPS % ""))
    with closing(ProcessPool.of(job, store, Tuning(processes=2))) as pool:
        with pytest.raises(AttributeError, match="pickle"):
            pool.map(None, lambda *call: None, time.sleep, [0.1] * 300)


def test_a_helper_dies_with_its_parent(tmp_path, embedded, snapshot):
    conf = "worker: {processes: 2, task_rows: 1000}"
    write(tmp_path, job_yaml=JOB, steps_py=STEPS % "time.sleep(600)", conf_yaml=conf)
    site = "--store", embedded, "--conf", tmp_path / "conf.yaml"
    with running("full", tmp_path, "--input", snapshot, "--as-of", 0, *site) as process:
        pid = eventually(lambda: (tmp_path / "seen").exists() and (tmp_path / "seen").read_text())
        process.kill()
    status = ["ps", "-o", "stat=", pid]
    eventually(lambda: subprocess.run(status, capture_output=True).stdout[:1] in b"Z", 20)


def test_a_salted_table_spreads_its_keys_and_reads_as_any_other(location, history, tmp_path):
    job = catalog_with(tmp_path, "row_per: item", "row_per: item\n    salt: 4")
    full(job, location, history.snapshot)
    assert table(job, location) == history.before
    key = max(history.before)
    assert json.loads(run("get", job, "catalog", key, "--store", location).stdout)["id"] == key
    with open_store(location) as store:
        keys = store.scan("catalog", b"", None, 9999)
        assert {row[:3] for row in keys} == {b"00|", b"01|", b"02|", b"03|"}
        run("verify", job, "--store", location)
        store.replace("catalog", {b"09|%d" % key: {b"id": b"1"}}, store.ticket("catalog.state"))
    assert "extra" in run("verify", job, "--store", location, status=1).stdout
    with pytest.raises(TidemillError, match="with salt 4"):
        full(CATALOG, location, history.snapshot)


def test_ddl_splits_at_each_salt(tmp_path):
    job = catalog_with(tmp_path, "row_per: item", "row_per: item\n    salt: 3")
    first, state, sets, _ = run("ddl", job, "--store", "hbase://nowhere/shop").stdout.splitlines()
    assert first.startswith('create "shop_catalog", ')
    assert first.endswith('SPLITS => ["01|", "02|"]')
    assert (state.count('", "'), sets.count('", "')) == (4, 2)
