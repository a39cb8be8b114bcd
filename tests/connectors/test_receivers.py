"""Rows in a real OpenSearch, Kafka, PostgreSQL, MySQL and MariaDB."""

import io
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka.admin import ConfigResource

from scripts.servers import kafka, opensearch, postgres
from tests.support.helpers import (
    copying,
    eventually,
    full,
    run,
    running,
    services,
    serving,
    status,
    stream,
    table,
    write,
    wrong,
)
from tests.support.messages import change
from tests.support.receivers import (
    EVERY_TYPE,
    NASTY,
    ODD_ROWS,
    receiver,
    sending_catalog,
    sending_copy,
)
from tests.support.shop import Shop, write_lines
from tests.support.upstream import Topic
from tidemill import TidemillError

pytestmark = pytest.mark.services
slow = pytest.mark.slow
THREE = "opensearch", "kafka", "postgresql"


@pytest.fixture
def opened(tmp_path):
    with ExitStack() as stack:
        yield lambda kind: stack.enter_context(closing(receiver(kind, tmp_path)))


def odd_rows(folder):
    return write_lines(write(folder / "rows") / "t.jsonl", ODD_ROWS).parent


def test_a_history_reaches_each_kind(tmp_path, hbase, history, opened):
    kinds = {kind: opened(kind) for kind in (*THREE, "mysql")}
    job = sending_catalog(tmp_path / "job", **{kind: each.url for kind, each in kinds.items()})
    full(job, hbase, history.snapshot)
    assert [kind for kind, each in kinds.items() if each.rows() != history.before] == []
    stream(job, hbase, history.shuffled)
    assert [kind for kind, each in kinds.items() if each.rows() != history.after] == []
    for each in kinds.values():
        each.lose()
    stream(job, hbase, history.shuffled)
    assert [kind for kind, each in kinds.items() if each.rows() != history.after] == []
    assert full(job, hbase, history.final)["rows sent"] == 0
    assert status(job, hbase).problems == []


@pytest.mark.parametrize("kind", [*THREE, "mysql", "mariadb", "sqlite"])
def test_every_type_and_odd_text_arrive_whole(tmp_path, embedded, opened, kind):
    held = opened(kind)
    named = {"url": held.url, "table": "copied"}
    job = sending_copy(tmp_path / "job", EVERY_TYPE, table={"salt": 4}, there=named)
    full(job, embedded, odd_rows(tmp_path), "0")
    assert {id: row["select"] for id, row in held.rows("copied").items()} == {
        row["id"]: row.get("select") for row in ODD_ROWS
    }
    row = held.rows("copied")[NASTY]
    assert (row["n"], row["f"], Decimal(row["d"])) == (-(2**63), 0.1, Decimal(ODD_ROWS[0]["d"]))
    assert "01:30:00.000001" in str(row["at"])
    assert "5 checked in receivers" in run("verify", job, "--store", embedded).stderr
    gone = (change("d", 1, before={"id": id}) for id in (NASTY, "a", ODD_ROWS[-1]["id"]))
    stream(job, embedded, write_lines(tmp_path / "log", gone))
    assert sorted(held.rows("copied")) == ["A", "a "]


def test_an_index_is_mapped_by_type_and_nested_values_stay_nested(tmp_path, embedded, opened):
    index, rows = opened("opensearch"), odd_rows(tmp_path)
    full(sending_copy(tmp_path / "job", EVERY_TYPE, x=index.url), embedded, rows, "0")
    mapped = index("GET", "/_mapping")[index.name]["mappings"]["properties"]
    kinds = [mapped[name]["type"] for name in ("id", "select", "cents", "at")]
    assert kinds == ["keyword", "text", "double", "date"]
    [found] = index.search({"match": {"more.a.b": "2026"}})
    assert found["more"] == ODD_ROWS[0]["more"]
    wider = {"fields": EVERY_TYPE | {"later": "decimal"}}
    full(sending_copy(tmp_path / "job", EVERY_TYPE, table=wider, x=index.url), embedded, rows, "0")
    assert index("GET", "/_mapping")[index.name]["mappings"]["properties"]["later"] == mapped["d"]


def test_a_mapping_that_exists_is_kept_and_what_it_rejects_is_a_letter(tmp_path, embedded, opened):
    index = opened("opensearch")
    index("PUT", "", {"mappings": {"properties": {"n": {"type": "byte"}}}})
    job = sending_copy(tmp_path / "job", {"id": "int", "n": "int"}, search=index.url)
    rows = write(tmp_path / "rows", t_csv="id,n\n1,1\n2,300\n")
    assert full(job, embedded, rows, "0", error_budget=1)["rejected"] == 1
    assert list(index.rows()) == [1]
    assert "out of range for a byte" in run("dead-letters", job, "--store", embedded).stdout


@pytest.mark.parametrize(("kind", "column"), [("postgresql", "numeric(9,1)"), ("mysql", "double")])
def test_a_column_that_would_round_is_refused(tmp_path, embedded, opened, kind, column):
    (held := opened(kind)).db(f"create table copied (id bigint primary key, d {column})")
    named = {"url": held.url, "table": "copied"}
    job = sending_copy(tmp_path / "job", {"id": "int", "d": "decimal(2)"}, db=named)
    with pytest.raises(TidemillError, match=r"copied\.d would lose decimal places"):
        full(job, embedded, write(tmp_path / "rows", t_csv="id,d\n1,1.25\n"), "0")


@pytest.mark.parametrize(
    ("kind", "columns", "message"),
    [
        ("postgresql", "id text primary key, n real", r"copied\.n would lose digits"),
        ("postgresql", "id char(9) primary key, n bigint", "would lose letter case or last spaces"),
        ("postgresql", "id uuid primary key, n bigint", r"copied\.id would lose its spelling"),
        ("postgresql", "id varchar(2) primary key, n bigint", "letter case or last spaces"),
        (
            "postgresql",
            "id text primary key, n bigint generated always as (1) stored",
            "non-DEFAULT",
        ),
        ("mysql", "id varchar(9) primary key, n bigint unique", "could overwrite another"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, embedded, opened, kind, columns, message):
    (held := opened(kind)).db(f"create table copied ({columns})")
    named = {"url": held.url, "table": "copied"}
    job = sending_copy(tmp_path / "job", {"id": "str", "n": "int"}, db=named)
    with pytest.raises(TidemillError, match=message):
        full(job, embedded, write(tmp_path / "rows", t_csv="id,n\na,1\n"), "0")


def test_a_topic_is_made_compacted_and_filled_again_after_a_purge(tmp_path, embedded, opened):
    (topic := opened("kafka")).lose()
    job = sending_copy(tmp_path / "job", {"id": "int"}, changes=topic.url)
    rows = write(tmp_path / "rows", t_csv="id\n1\n2\n")
    full(job, embedded, rows, "0")
    [asked] = topic.admin.describe_configs([ConfigResource("topic", topic.name)]).values()
    assert asked.result()["cleanup.policy"].value == "compact"
    topic.purge()
    assert topic.rows() == {}
    assert full(job, embedded, rows, "0")["rows sent"] == 2
    assert sorted(topic.rows()) == [1, 2]


@pytest.mark.parametrize("format", ["json", "avro"])
def test_another_job_reads_the_changelog(tmp_path, embedded, opened, format):
    """The registry is a stand-in."""
    topic, schemas = opened("kafka"), []

    def registry(request):
        schemas.extend([json.loads(request.body)["schema"]] if request.body else [])
        return 200, {"id": 7, "schema": schemas[0]}

    with serving(registry) as url:
        settings = {"schema.registry.url": url}
        changes = {"url": topic.url, "format": format, "settings": settings}
        job = sending_copy(tmp_path / "job", EVERY_TYPE, changes=changes)
        full(job, embedded, odd_rows(tmp_path), "0")
        text = dict.fromkeys(EVERY_TYPE) | {"id": "A", "more": '"12"'}
        edits = change("d", 1, before={"id": "a"}), change("u", 2, text)
        stream(job, embedded, write_lines(tmp_path / "log", edits))
        run("verify", job, "--store", embedded)
        second = copying(tmp_path / "second", json.dumps(EVERY_TYPE), source="table: out")
        conf = write(tmp_path, conf_yaml=json.dumps({"kafka": settings})) / "conf.yaml"
        site = "--conf", conf, "--store", f"{embedded}2"
        run("stream", second, "--input", topic.url, *site, "--until-idle")
    assert table(second, f"{embedded}2") == table(job, embedded)
    last = topic.last_values()
    assert last[b"a"] is None
    if format == "avro":
        [value] = (value for key, value in last.items() if key.startswith(b"=1"))
        row = fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(schemas[0]))
        assert value[:5] == b"\0\0\0\0\7"
        assert (row["cents"], row["day"]) == (Decimal("0.10"), date(1066, 10, 14))
        assert row["at"] == datetime(2026, 3, 29, 1, 30, 0, 1, UTC)


@pytest.mark.parametrize(
    "on", [pytest.param("hadoop", marks=slow), pytest.param("spark", marks=slow)]
)
def test_a_cluster_sends_a_dump(tmp_path, hbase, history, opened, on):
    kinds = {kind: opened(kind) for kind in THREE}
    job = sending_catalog(tmp_path / "job", **{kind: each.url for kind, each in kinds.items()})
    site = "--store", hbase, "--conf", "cluster" if on == "hadoop" else "spark", "--on", on
    run("full", job, "--input", history.snapshot, *site)
    assert [kind for kind, each in kinds.items() if each.rows() != history.before] == []


@slow
@pytest.mark.alone
def test_each_ends_right_after_kills_pauses_outages_and_a_racing_dump(tmp_path, hbase, opened):
    kinds, shop, changes = {kind: opened(kind) for kind in THREE}, Shop(2000), Topic(4)
    job = sending_catalog(tmp_path / "job", **{kind: each.url for kind, each in kinds.items()})
    site = job, "--store", hbase, "--conf", "cluster", "--input"
    run("full", *site, shop.snapshot(tmp_path / "first"))
    lock, done = threading.Lock(), threading.Event()

    def trade():
        while not done.wait(0.2):
            with lock:
                for event in (shop.change() for _ in range(10)):
                    changes.producer.produce(changes.name, json.dumps(event.debezium()))
        assert changes.producer.flush(120) == 0

    with ExitStack() as stack:

        def start():
            return stack.enter_context(
                running("stream", *site, changes.url, start_new_session=True)
            )

        workers, trading = (
            [start(), start()],
            stack.enter_context(ThreadPoolExecutor()).submit(trade),
        )
        stack.callback(done.set)
        eventually(lambda: sum(each.state == "alive" for each in status(job, hbase).workers) == 2)
        with lock:
            snapshot = shop.snapshot(tmp_path / "second")
        dump = stack.enter_context(running("full", *site, snapshot))
        for turn in range(4):
            time.sleep(4)
            os.killpg(workers[turn % 2].pid, signal.SIGKILL)
            workers[turn % 2] = start()
        assert dump.wait(300) == 0

        # While the index stands still, the workers are inside calls to it.
        os.kill(opensearch.SERVER.pid, signal.SIGSTOP)
        time.sleep(3)
        os.killpg(workers[0].pid, signal.SIGSTOP)
        os.kill(opensearch.SERVER.pid, signal.SIGCONT)
        time.sleep(80)  # `gc_deletes` is 60 s
        os.killpg(workers[0].pid, signal.SIGCONT)

        servers = {
            "opensearch": opensearch.SERVER,
            "postgres": postgres.SERVER,
            "kafka": kafka.BROKER,
        }
        kinds["postgresql"].db.connection.close()
        for name, server in servers.items():
            server.stop()
            time.sleep(60)
            problems = status(job, hbase).problems
            services("start", name)
            assert any(f"the receiver {name}" in problem for problem in problems), problems
        kinds["postgresql"].db.reconnect()
        done.set()
        trading.result()
        right = shop.expected()
        eventually(lambda: not wrong(hbase, right), 180)
        for each in kinds.values():
            eventually(lambda each=each: each.rows() == right)
        eventually(lambda: not status(job, hbase).problems)
        assert [worker.poll() for worker in workers] == [None, None]
