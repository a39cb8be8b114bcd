import json
import os
import re
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import pytest
import redis
import requests

from tests.support.helpers import (
    CATALOG,
    ROOT,
    append,
    catalog_with,
    copying,
    eventually,
    full,
    rebuild,
    run,
    served,
    services,
    stream,
    streaming,
    table,
)
from tests.support.shop import Event
from tidemill import Worker, load_job
from tidemill.core.sink import replicas
from tidemill.model.settings import Tuning
from tidemill.state.state import State
from tidemill.stores.memory import MemoryStore

TRAFFIC, BEHAVIOUR = ROOT / "jobs" / "traffic", ROOT / "jobs" / "behaviour"
REDIS = "redis://127.0.0.1:6380/0"
TOKEN = {"Authorization": "Bearer sesame"}


def copy_of(job, table):
    return replicas(State(job, MemoryStore()), Tuning(), [table])[table.name]


def scanned(ask, path):
    rows, after = [], ""
    while after is not None:
        page = ask(f"{path}&after={after}").json()
        rows, after = rows + page["rows"], page["next"]
    return rows


def test_rows_are_as_export_prints_them(location, history):
    full(CATALOG, location, history.snapshot)
    lines = run("export", CATALOG, "catalog", "--store", location).stdout.splitlines(keepends=True)
    rows = list(map(json.loads, lines))
    with served(CATALOG, location) as ask:
        assert ask(f"/tables/catalog/rows/{rows[3]['id']}").content.decode() == lines[3]
        many = ask(f"/tables/catalog/rows?key={rows[5]['id']}&key=0&key={rows[1]['id']}").json()
        assert many == {"rows": [rows[5], None, rows[1]]}
        assert scanned(ask, "/tables/catalog/rows?limit=77") == rows
        ask("/tables/catalog/rows/0", 404)
        assert "did you mean 'catalog'" in ask("/tables/catlog/rows/1", 404).text
        assert "not a valid int" in ask("/tables/catalog/rows/one", 400).text
        ask("/tables/catalog/rows?limit=1001", 422)
        ask("/tables/catalog/rows?after=a", 400)
        ask("/tables/catalog/rows?after=!!!!", 400)
        ask("/health", method="HEAD")
        ask("/tables/catalog/rows/1?under=1&newest=x", 422)
        assert "/tables/{table}/rows/{key}" in ask("/openapi.json").json()["paths"]
        ask("/health")


@pytest.mark.parametrize("salt", [0, 4])
def test_keys_with_any_characters_and_rows_under_a_key(salt, store, embedded, tmp_path):
    job = copying(tmp_path, "{a: str, b: str}", "[a, b]") / "job.yaml"
    job.write_text(job.read_text().replace("row_per: t", f"row_per: t, salt: {salt}"))
    keys = [("x/y ?#", "1"), ("x|y", "1"), ("x|y", "2\\"), ("x", "y|1"), ("xx", "1"), ("茶", "%41")]
    with Worker(load_job(job), store) as worker:
        for a, b in keys:
            worker.upsert("t", {"a": a, "b": b}, 1)

    def spelled(*parts):
        return quote("|".join(re.sub(r"[\\|]", r"\\\g<0>", part) for part in parts), safe="")

    with served(job, embedded) as ask:
        for a, b in keys:
            assert ask(f"/tables/out/rows/{spelled(a, b)}").json() == {"a": a, "b": b}
            under = scanned(ask, f"/tables/out/rows?limit=1&under={spelled(a)}")
            assert [(row["a"], row["b"]) for row in under] == [key for key in keys if key[0] == a]
        assert "the key is (a, b)" in ask("/tables/out/rows/x", 400).text


def test_the_newest_entries_and_a_range_of_time(embedded):
    full(BEHAVIOUR, embedded, BEHAVIOUR / "sample" / "archive", processes=1)
    rows = table(BEHAVIOUR, embedded, "recent")
    path = f"/tables/recent/rows/{max(rows, key=lambda user: len(rows[user]['entries']))}"
    with served(BEHAVIOUR, embedded) as ask:
        entries = ask(path).json()["entries"]
        assert ask(f"{path}?newest=2").json()["entries"] == entries[:2]
        span = {"since": entries[3]["time"], "until": entries[1]["time"]}
        assert ask(path, params=span).json()["entries"] == entries[2:4]
        ask(f"{path}?since=soon", 400)


def test_latest_values_and_thresholds(store, embedded):
    now = int(time.time()) // 60 * 60_000

    def fail(worker, ip, at):
        for number in range(10):
            worker.emit("request", {"id": f"{ip}{at}{number}", "time": at, "ip": ip, "status": 500})

    with served(TRAFFIC, embedded, token="sesame") as ask:
        path, lenient = "/rules/failing/thresholds", [{"ip": "b", "threshold": 2}]
        ask(path, 401, "PUT", json=lenient)
        ask(path, 401, "PUT", json=lenient, headers={"Authorization": "Bearer sesam"})
        ask(path, 400, "PUT", json=[{"ip": "a", "treshold": 2}], headers=TOKEN)
        ask(path, 400, "PUT", json=[{"ip": "a", "threshold": "NaN"}], headers=TOKEN)
        ask(path, 400, "PUT", json=[{"IP": "a", "threshold": 2}], headers=TOKEN)
        ask(path, 422, "PUT", data="[NaN]", headers=TOKEN | {"Content-Type": "application/json"})
        ask(path, 413, "PUT", data=iter([b"[]"]), headers=TOKEN)
        assert ask(path, 200, "PUT", json=lenient, headers=TOKEN).json() == {"stored": 1}
        with Worker(load_job(TRAFFIC), store) as worker:
            for ip, at in (
                ("a", now - 7_200_000),
                ("a", now - 600_000),
                ("b", now - 600_000),
                ("c", 5),
            ):
                fail(worker, ip, at)
        assert {ip for ip, _ in table(TRAFFIC, embedded, "failing")} == {"a", "c"}
        latest = ask("/variables/per_ip/latest?key=a").json()
        assert (latest["end_ms"], latest["hits"]) == (now - 300_000, 10)
        assert ask("/variables/per_ip/latest?key=c").json()["end_ms"] == 300_000
        ask("/variables/per_ip/latest?key=d", 404)
        ask("/variables/per_ip/latest", 400)
        assert [row["ip"] for row in ask("/recent").json()["alerts"]["failing"]] == ["a", "a", "c"]


def test_with_no_token_nothing_is_written_and_no_other_address_is_served(embedded, monkeypatch):
    with served(TRAFFIC, embedded) as ask:
        ask("/rules/failing/thresholds", 403, "PUT", json=[], headers={"Authorization": "Bearer "})
        ask("/tables", 403, headers={"Host": "rebound.example"})
    monkeypatch.delenv("TIDEMILL_TOKEN", raising=False)
    error = run("serve", TRAFFIC, "--host", "0.0.0.0", "--store", embedded, status=1).stderr
    assert "set TIDEMILL_TOKEN" in error


@pytest.mark.services
@pytest.mark.alone
@pytest.mark.parametrize(("name", "how"), [("gateway", signal.SIGKILL), ("master", signal.SIGSTOP)])
def test_with_hbase_down_it_answers_503_and_then_recovers(name, how, hbase, history):
    full(CATALOG, hbase, history.snapshot)
    path = f"/tables/catalog/rows/{min(history.before)}"
    pid = int(re.search(rf"{name} .* pid (\d+)", services("status", "hbase"))[1])
    with served(CATALOG, hbase) as ask, ThreadPoolExecutor(60) as pool:
        ask(path)
        os.kill(pid, how)
        try:
            # Each would time out after 30 s if it waited for HBase.
            answers = list(pool.map(lambda _: ask(path, 503), range(300)))
            assert "HBase at 127.0.0.1:9090" in answers[-1].text
            ask("/health", 503)
        finally:
            if how == signal.SIGSTOP:
                os.kill(pid, signal.SIGCONT)
            services("start", "hbase")
        eventually(lambda: ask(path, None).ok)
        ask("/health")


@pytest.fixture
def copied(tmp_path):
    job = catalog_with(tmp_path / "job", "row_per: item", f"row_per: item\n    redis: {REDIS}")
    text = (job / "job.yaml").read_text().replace("name: catalog", f"name: c{uuid.uuid4().hex[:8]}")
    (job / "job.yaml").write_text(text)
    return job


@pytest.mark.services
def test_a_table_is_served_from_redis(copied, store, embedded, history):
    full(copied, embedded, history.snapshot)
    stream(copied, embedded, history.shuffled, batch_records=100)
    run("verify", copied, "--store", embedded)
    rows, key = list(table(copied, embedded).values()), min(history.after)
    store.replace("catalog", {b"%d" % key: {}}, store.ticket(f"{load_job(copied).name}.state"))
    with served(copied, embedded) as ask, closing(redis.Redis.from_url(REDIS)) as client:
        assert ask(f"/tables/catalog/rows/{key}").json() == history.after[key]
        assert scanned(ask, "/tables/catalog/rows?limit=50") == rows
        client.flushdb()
        ask(f"/tables/catalog/rows/{key}", 404)  # which the store answers
        assert len(scanned(ask, "/tables/catalog/rows?limit=500")) == len(rows) - 1
        rebuild(copied, embedded)
        job = load_job(copied)
        assert len(copy_of(job, job.tables["catalog"]).scan(b"", None, 1000)) == len(rows)


@pytest.mark.services
def test_a_copy_that_was_not_kept_up_is_not_served(copied, embedded, history):
    full(copied, embedded, history.snapshot)
    text = (copied / "job.yaml").read_text()
    (copied / "job.yaml").write_text(text.replace(f"redis: {REDIS}", ""))
    full(copied, embedded, history.final, allow_deletes=True)
    (copied / "job.yaml").write_text(text)
    run("publish", copied, "--store", embedded)
    with served(copied, embedded) as ask:
        for _ in "from the store", "from Redis":
            rows = scanned(ask, "/tables/catalog/rows?limit=1000")
            assert {row["id"]: row for row in rows} == history.after
            rebuild(copied, embedded)


@pytest.mark.services
def test_in_redis_an_older_write_never_replaces_a_newer(copied):
    job, new, old = load_job(copied), {b"v": b"new"}, {b"v": b"old"}
    copy = copy_of(job, job.tables["catalog"])
    copy.replace({b"stray": old}, 2)
    (store := MemoryStore()).put("catalog", {b"other": new, b"still": new})
    copy.begin_fill()
    list(copy.fill(store, b"", None, 4))
    copy.end_fill()
    copy.replace({b"kept": new, b"gone": {}}, 2_000_000_000_004)
    copy.replace({b"kept": {}, b"gone": old, b"other": old}, 2_000_000_000_002)
    assert copy.scan(b"", None, 9) == {b"kept": new, b"other": old, b"still": new}


@pytest.mark.services
def test_prometheus_scrapes_a_stream_and_victoriametrics_takes_its_puts(
    embedded, history, tmp_path
):
    name, log = f"c{uuid.uuid4().hex[:8]}", tmp_path / "log.jsonl"
    job = catalog_with(tmp_path / "job", "name: catalog", f"name: {name}")
    full(job, embedded, history.snapshot)
    updates = [e for e in history.events if e.table == "sku" and e.op == "u" and "id" not in e.old]
    append(log, map(Event.debezium, updates))

    def scraped(query):
        answer = requests.get("http://127.0.0.1:9091/api/v1/query", {"query": query}, timeout=30)
        return [float(each["value"][1]) for each in answer.json()["data"]["result"]]

    def pushed(query):
        answer = requests.get("http://127.0.0.1:8428/api/v1/export", {"match[]": query}, timeout=30)
        return [json.loads(line)["values"][-1] for line in answer.text.splitlines()]

    options = "--port", 8470, "--push", "http://127.0.0.1:4242"
    with streaming(job, embedded, log), served(job, embedded, *options):
        for read in scraped, pushed:
            changes = f'tidemill_changes_total{{job_name="{name}",source="sku"}}'
            eventually(lambda: read(changes) == [len(updates)])  # noqa: B023
            assert read(f'tidemill_workers{{job_name="{name}"}}') == [1]
            assert read(f'tidemill_step_seconds_total{{job_name="{name}",step="item.product"}}')
