import json
import shlex
import time

import pytest

from tests.support.helpers import (
    CATALOG,
    append,
    catalog_with,
    eventually,
    full,
    run,
    status,
    stream,
    streaming,
    table,
    write,
    wrong,
)
from tests.support.shop import FIELDS, Event
from tests.support.upstream import Topic
from tidemill import Worker, load_job

FILTER = "status == 'on_sale'"
DEAR = f"{FILTER} and price_cents > 50000"


def dear(rows):
    return {key: row for key, row in rows.items() if row["price_cents"] > 50_000}


def advised(output):
    return shlex.split(output.splitlines()[-1])[1:]


@pytest.fixture
def job(tmp_path, embedded, history):
    path = catalog_with(tmp_path / "job", "", "")
    full(path, embedded, history.snapshot)
    (tmp_path / "log.jsonl").touch()
    return path


def test_a_change_is_taken_under_load_and_can_be_undone(job, embedded, history, tmp_path):
    log, site = tmp_path / "log.jsonl", ("--store", embedded)
    with streaming(job, embedded, log) as process:
        append(log, map(Event.debezium, history.mixed[:900]))
        catalog_with(job, FILTER, DEAR)
        output = run("publish", job, *site).stdout
        append(log, map(Event.debezium, history.mixed[900:]))
        assert "1 worker took it" in output
        assert "run `tidemill rebuild`" in run("status", job, *site, "--max-lag", 1e10).stdout
        run(*advised(output))
        eventually(lambda: not wrong(embedded, dear(history.after), job))
        assert not status(job, embedded).needs_rebuild

        run(*advised(run("publish", job, "--restore", *site).stdout))
        assert not wrong(embedded, history.after)
        found = run(
            "explain", job, "catalog", min(history.after.keys() - dear(history.after)), *site
        )
        assert "the stored row is right" in found.stdout
        assert "using the store's version" in found.stderr
        assert process.poll() is None
    assert process.returncode == 0


def test_a_module_in_a_plain_folder_is_replaced_too(job, embedded, history, tmp_path):
    steps = "from lib import unit\n" + (job / "steps.py").read_text().replace("len(skus)", "unit.N")
    write(write(job, steps_py=steps) / "lib", unit_py="N = 1")
    run("rebuild", job, "--store", embedded)
    with streaming(job, embedded, log := tmp_path / "log.jsonl"):
        write(job / "lib", unit_py="N = 2")
        run("publish", job, "--store", embedded)
        append(
            log,
            [
                Event(
                    1,
                    "item",
                    None,
                    dict.fromkeys(FIELDS["item"]) | {"id": 9999, "status": "on_sale"},
                ).debezium()
            ],
        )
        assert eventually(lambda: table(job, embedded).get(9999))["sku_count"] == 2


def test_old_or_broken_files_neither_undo_a_publish_nor_block_a_restore(job, embedded, history):
    catalog_with(job, FILTER, DEAR)
    run("rebuild", job, "--store", embedded)
    stream(CATALOG, embedded, history.shuffled)
    assert not wrong(embedded, dear(history.after))
    (job / "steps.py").write_text("def half(")
    run("status", job, "--store", embedded)
    run(*advised(run("publish", job, "--restore", "--store", embedded).stdout))
    assert not wrong(embedded, history.after)


BREAKS = {
    "did you mean 'status'": ("job.yaml", FILTER, "statos == 1"),
    "step 'product' failed on item": ("steps.py", "len(skus)", "1 // len(skus)"),
    "run `tidemill full` first. Running workers": (
        "job.yaml",
        "status: str",
        "status: str, n: int",
    ),
    "has changed from": ("job.yaml", "row_per: item", "row_per: item\n    salt: 4"),
    "FileNotFoundError": ("steps.py", "len(skus)", "len(open(__file__ + '.txt').read())"),
    "cannot take this version: job.yaml:": (
        "steps.py",
        "from tidemill",
        "import only_here\nfrom tidemill",
    ),
}


@pytest.mark.services
def test_a_broken_change_is_refused_and_the_old_one_runs_on(
    job, embedded, history, tmp_path, monkeypatch
):
    log = tmp_path / "log.jsonl"
    with streaming(job, embedded, log):
        before = status(CATALOG, embedded)
        monkeypatch.setenv("PYTHONPATH", str(write(tmp_path / "here", only_here_py="")))
        (job / "steps.py.txt").touch()
        for message, (name, old, new) in BREAKS.items():
            (job / name).write_text((CATALOG / name).read_text().replace(old, new))
            assert message in run("publish", job, "--store", embedded, status=1).stderr
            (job / name).write_text((CATALOG / name).read_text())
        append(log, map(Event.debezium, history.events))
        eventually(lambda: not wrong(embedded, history.after))
        after = status(CATALOG, embedded)
        assert (after.versions, after.workers[0].id) == (before.versions, before.workers[0].id)
    assert (
        "no earlier version"
        in run("publish", job, "--restore", "--store", embedded, status=1).stderr
    )


def test_workers_wait_for_a_dump_that_loads_a_new_field_and_then_go_on(
    job, embedded, history, tmp_path
):
    log = tmp_path / "log.jsonl"
    catalog_with(job, "name: str, country: str", "name: str")
    (job / "steps.py").write_text(
        (CATALOG / "steps.py").read_text().replace('["country"]', '["name"]')
    )
    run("rebuild", job, "--store", embedded)
    with streaming(job, embedded, log):
        append(log, map(Event.debezium, history.events[:700]))
        full(CATALOG, embedded, history.snapshot)
        append(log, map(Event.debezium, history.events[700:]))
        eventually(lambda: not wrong(embedded, history.after))


def test_a_worker_that_cannot_switch_is_not_stopped(job, store, embedded):
    with Worker(load_job(job), store):
        eventually(lambda: status(job, embedded).workers)
        catalog_with(job, FILTER, DEAR)
        assert "stop it first" in run("publish", job, "--store", embedded, status=1).stderr


HITS = """
name: hits
sources: {hit: {id: id, time: t, lateness: 3s, fields: {id: int, t: int, k: str, n: int}}}
tables: {big: {row_per: hit, fields: {id: int, t: int, k: str, n: int}}}
chains:
  hit:
    large: {use: filter, input: hit, where: n > %d}
    save: {use: put, input: large, table: big}
variables: {v: {from: hit, by: k, window: 1s, values: {hits: count}}}
rules: {busy: {when: v.hits >= %d, send: log}}
receivers: {log: {url: "store://sent"}}
"""


def test_a_rule_that_fails_on_the_latest_window_is_refused(store, embedded, tmp_path):
    job = write(tmp_path, job_yaml=HITS % (2, 5))
    with Worker(load_job(job), store) as worker:
        worker.emit("hit", {"id": 1, "t": 5, "k": "a", "n": 1})
    write(job, job_yaml=(HITS % (2, 5)).replace("v.hits >= 5", "v.hits >= k"))
    assert "busy failed: TypeError" in run("publish", job, "--store", embedded, status=1).stderr


@pytest.mark.services
@pytest.mark.parametrize("conf", ["hbase", pytest.param("flink", marks=pytest.mark.slow)])
def test_a_rule_and_a_filter_change_under_kafka_beam_and_hbase(conf, hbase, tmp_path):
    topic, job, site = Topic(2), write(tmp_path, job_yaml=HITS % (2, 5)), ("--store", hbase)

    def burst(key):
        now = int(time.time() * 1000)
        for number in 1, 2, 3:
            hit = {"id": now + number, "t": now, "k": key, "n": number}
            topic.producer.produce(topic.name, json.dumps(hit))
        assert topic.producer.flush(30) == 0
        eventually(lambda: any(row[0] == key for row in table(job, hbase, "v")))

    def seen():
        big = sorted((row["k"], row["n"]) for row in table(job, hbase, "big").values())
        return big, sorted(key for key, _ in table(job, hbase, "busy"))

    with streaming(job, hbase, topic.url, "--on", "beam", "--conf", conf) as process:
        burst("before")
        write(job, job_yaml=(HITS % (1, 3)).replace("v.hits >=", "v.hots >="))
        assert "did you mean 'hits'" in run("publish", job, *site, status=1).stderr
        write(job, job_yaml=HITS % (1, 3))
        output = run("publish", job, *site).stdout
        burst("after")
        eventually(lambda: seen() == ([("after", 2), ("after", 3), ("before", 3)], ["after"]))
        run(*advised(output))
        assert seen() == (
            [(k, n) for k in ("after", "before") for n in (2, 3)],
            ["after", "before"],
        )
        run("verify", job, *site)
        assert len(status(job, hbase).partitions) == 2
        assert process.poll() is None
