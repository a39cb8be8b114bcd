"""Dumps on YARN and Spark standalone, a stream on Flink, and faults beside them."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from scripts.servers.hbase import GATEWAY
from tests.support.helpers import (
    CATALOG,
    ROOT,
    eventually,
    full,
    run,
    running,
    services,
    table,
    write,
    wrong,
)
from tests.support.upstream import Topic
from tidemill import Worker, load_job, open_store
from tidemill.connectors.files.paths import hdfs

pytestmark = pytest.mark.services
slow = pytest.mark.slow
YARN, SPARK = ("--conf", "cluster", "--on", "hadoop"), ("--conf", "spark", "--on", "spark")
JOB = """
name: shipped
files: [data/*.txt]
sources: {n: {key: id, fields: {id: int, n: int}}}
tables: {out: {row_per: n, fields: {id: int, text: str, bare: bool}}}
chains:
  n:
    row: {use: "steps:row", input: n}
    save: {use: put, input: row, table: out}
"""
STEPS = """
import os
import signal
import subprocess
import sys
from pathlib import Path

import helper

def row(record):
    print("chatter\twith a tab")
    if os.environ.get("mapreduce_task_attempt_id", "").endswith("_0"):
        os.kill(os.getpid(), signal.SIGKILL)
    probes = [[sys.executable, "-I", "-c", f"import {name}"] for name in ("tidemill", "iniconfig")]
    bare = all(subprocess.run(probe, capture_output=True).returncode for probe in probes)
    return {"id": record["id"], "text": helper.setting() * (2 // record["n"]), "bare": bare}
"""
HELPER = """
from pathlib import Path
import iniconfig

def setting():
    return iniconfig.IniConfig(Path(__file__).parent / "data" / "words.txt")["words"]["first"]
"""


def ask(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/{path}") as response:
        return json.load(response)


def succeeded_on_yarn():
    found = ask(8088, "ws/v1/cluster/apps?finalStatus=SUCCEEDED")["apps"] or {}
    return sum(app["name"].startswith("tidemill catalog: ") for app in found.get("app", ()))


@pytest.fixture
def job(tmp_path):
    write(tmp_path / "job" / "data", words_txt="[words]\nfirst = ho\n")
    return write(tmp_path / "job", job_yaml=JOB, steps_py=STEPS, helper_py=HELPER)


def test_the_servers_listen_on_loopback_only():
    pids = re.findall(r"pid (\d+)", services("status"))
    listing = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    addresses = [line.split()[3] for line in listing if any(f"pid={pid}," in line for pid in pids)]
    assert addresses
    assert [address for address in addresses if "127.0.0.1" not in address] == []


def test_a_full_dump_on_yarn(hbase, history):
    earlier = succeeded_on_yarn()
    done = run("full", CATALOG, *YARN, "--store", hbase, "--input", history.snapshot)
    assert "load: running on YARN as application_" in done.stderr
    assert wrong(hbase, history.before) == []
    assert f"{len(history.before)} rows written" in done.stderr
    eventually(lambda: succeeded_on_yarn() == earlier + 2)  # load and build
    system, uploads = hdfs("hdfs://127.0.0.1/tmp/tidemill/snapshots")
    assert system.ls(uploads) == []


@slow
@pytest.mark.parametrize("engine", [YARN, SPARK], ids=["yarn", "spark"])
def test_code_data_and_packages_reach_a_bare_node_and_a_killed_task_is_retried(
    engine, job, hbase, tmp_path
):
    write(job, steps_py="def row(record): pass")
    full(job, hbase, write(tmp_path / "in", n_csv="id,n\n1,1\n"), "0")
    write(job, steps_py=STEPS)
    run("rebuild", job, *engine, "--store", hbase)
    assert table(job, hbase) == {1: {"id": 1, "text": "hoho", "bare": True}}


@slow
@pytest.mark.parametrize("engine", [YARN, SPARK], ids=["yarn", "spark"])
def test_a_failed_task_names_its_line_on_hdfs(engine, job, hbase):
    system, folder = hdfs(url := f"hdfs://127.0.0.1:8020/tmp/{hbase[-11:]}")
    system.pipe({f"{folder}/n/part-0.csv": b"id,n\n1,1\n2,0\n", f"{folder}/_as_of": b"0"})
    error = run("full", job, *engine, "--store", hbase, "--input", url, status=1).stderr
    assert f"{url}/n/part-0.csv:3: step 'row' failed on n id=2: ZeroDivisionError" in error


def test_a_snapshot_on_hdfs_is_read_in_parts(embedded, history):
    system, folder = hdfs(url := f"hdfs://127.0.0.1:8020/tmp/{time.time_ns()}")
    system.pipe({f"{folder}/{path.name}": path.read_bytes() for path in history.snapshot.iterdir()})
    full(CATALOG, embedded, url, task_bytes=30_000)
    assert wrong(embedded, history.before) == []


@slow
def test_a_full_dump_on_spark_standalone_and_by_spark_submit(hbase, history):
    earlier = len(ask(7080, "json/")["completedapps"])
    run("full", CATALOG, *SPARK, "--store", hbase, "--input", history.snapshot)
    assert wrong(hbase, history.before) == []

    tools = Path(sys.executable).parent
    command = [tools / "spark-submit", "--master", "spark://127.0.0.1:7077"]
    command += ["--conf", "spark.driver.host=127.0.0.1", "--conf", "spark.ui.enabled=false"]
    command += [ROOT / "scripts/submit.py", "full", CATALOG, "--on", "spark", "--store", hbase]
    command += ["--input", history.final, "--allow-deletes"]
    subprocess.run(command, check=True, env=os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"})
    assert wrong(hbase, history.after) == []
    eventually(lambda: len(ask(7080, "json/")["completedapps"]) == earlier + 2)


@slow
def test_shuffled_changes_from_kafka_on_flink(hbase, history):
    topic = Topic()
    topic.send(history.mixed)
    full(CATALOG, hbase, history.snapshot)
    site = CATALOG, "--conf", "flink", "--store", hbase
    done = run("stream", *site, "--on", "beam", "--input", topic.url, "--until-idle")
    assert "changes applied" in done.stderr
    assert wrong(hbase, history.after) == []

    topic.producer.produce(topic.name, "{broken", partition=0)
    topic.producer.flush()
    error = run("stream", *site, "--on", "beam", "--input", topic.url, status=1).stderr
    assert f"{topic.name}[0]@" in error
    eventually(lambda: ask(8081, "overview")["jobs-running"] == 0)


@slow
def test_flink_checkpoints_two_readers_and_replaces_a_killed_one(hbase, history, tmp_path):
    job, topic = write(tmp_path / "job", job_yaml=(CATALOG / "job.yaml").read_text()), Topic()
    tell = f"""
import os, pathlib, sys
if "apache_beam.runners.worker.sdk_worker" in sys.modules and sys.argv[0] == "-c":
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(os.getpid()))
"""
    write(job, steps_py=tell + (CATALOG / "steps.py").read_text())
    full(job, hbase, history.snapshot)
    site = job, "--conf", "flink", "--store", hbase, "--input", topic.url

    def readers():
        groups = topic.admin.list_consumer_groups().result().valid
        found = topic.admin.describe_consumer_groups(
            [group.group_id for group in groups] or ["none"]
        )
        ready = [group.result() for group in found.values() if not group.exception()]
        members = [member for group in ready for member in group.members]
        return sum(
            any(p.topic == topic.name for p in m.assignment.topic_partitions) for m in members
        )

    with running("stream", *site, "--on", "beam") as process:
        eventually(lambda: readers() == 2, 180)
        [flink] = [each["id"] for each in ask(8081, "jobs")["jobs"] if each["status"] == "RUNNING"]
        eventually(lambda: ask(8081, f"jobs/{flink}/checkpoints")["counts"]["completed"] >= 2)
        topic.send(history.mixed[:900])
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        topic.send(history.mixed[900:])
        eventually(lambda: not wrong(hbase, history.after), 240)
    assert process.returncode == 0
    eventually(lambda: ask(8081, "overview")["jobs-running"] == 0)


@slow
def test_a_rebuild_on_yarn_beside_the_live_stream(hbase, history):
    topic = Topic()
    full(CATALOG, hbase, history.snapshot)
    with running("stream", CATALOG, "--store", hbase, "--on", "beam", "--input", topic.url) as live:
        with ThreadPoolExecutor() as pool:
            rebuild = pool.submit(run, "rebuild", CATALOG, *YARN, "--store", hbase)
            for event in history.mixed:
                topic.send([event])
                time.sleep(0 if rebuild.done() else 0.04)
            rebuild.result()
        eventually(lambda: not wrong(hbase, history.after))
        assert live.poll() is None


@slow
@pytest.mark.alone
def test_the_gateway_is_down_for_a_minute_during_a_dump_and_a_stream(hbase, history, tmp_path):
    topic = Topic()
    site = (
        CATALOG,
        "--store",
        hbase,
        "--conf",
        write(tmp_path, c_yaml="worker: {page_rows: 2}") / "c.yaml",
    )
    with running("stream", *site, "--input", topic.url) as live:
        with running("full", *site, "--input", history.snapshot) as dump:
            eventually(lambda: table(CATALOG, hbase))
            topic.send(history.mixed[:900])
            assert dump.poll() is None
            GATEWAY.stop()
            try:
                topic.send(history.mixed[900:])
                time.sleep(60)
            finally:
                services("start", "hbase")
            assert dump.wait(240) == 0
        eventually(lambda: not wrong(hbase, history.after), 240)
        assert live.poll() is None


@slow
def test_a_connection_idle_past_the_gateways_timeout(hbase):
    with open_store(hbase) as store, Worker(load_job(CATALOG), store) as worker:
        for key in 1, 2:
            worker.upsert("item", {"id": key, "status": "on_sale"}, key)
            worker.flush()
            time.sleep(65 if key == 1 else 0)
    assert list(table(CATALOG, hbase)) == [1, 2]
