import json
import subprocess

import pytest

from tests.support.helpers import (
    CATALOG,
    ROOT,
    append,
    eventually,
    full,
    run,
    running,
    streaming,
    table,
    write,
)
from tests.support.shop import Event
from tests.support.worlds import WORLDS
from tidemill import Worker, load_job, open_store
from tidemill.operations.explain import explain
from tidemill.state.layout import TRACING
from tidemill.state.state import State

ITEM = {
    "id": 1,
    "seller_id": 7,
    "category_id": 3,
    "title": "\x1b[2J",
    "price_cents": 5,
    "status": "on_sale",
}


def explained(job, location, name, *key):
    with open_store(location) as store:
        return explain(State(load_job(job), store), name, key)


@pytest.fixture
def shop(location):
    with open_store(location) as store, Worker(load_job(CATALOG), store) as worker:
        worker.upsert("item", ITEM, "log.1:10")
        worker.upsert("item", ITEM | {"id": 2, "status": "sold_out"}, "log.1:20")
        worker.upsert("seller", {"id": 7, "name": "Old"}, "log.1:30")
        worker.upsert("seller", {"id": 7, "name": "New"}, "log.2:40")
        for id in 11, 12:
            worker.upsert("sku", {"id": id, "item_id": 1, "stock": id}, "log.2:50")
        worker.flush()
        worker.upsert("sku", {"id": 12, "item_id": 2, "stock": 12}, "log.2:60")
        worker.delete("item", {"id": 3}, "log.2:70")
    return location


def test_it_shows_the_source_rows_and_each_step(shop):
    found = explained(CATALOG, shop, "catalog", "1")
    assert (found.verdict, found.stored["stock"]) == ("agrees", "11")
    assert {(row.source, row.key): row.version for row in found.rows} == {
        ("item", "id=1"): "binlog 1, offset 10",
        ("seller", "id=7"): "binlog 2, offset 40",
        ("category", "id=3"): "never seen",
        ("sku", "id=11"): "binlog 2, offset 50",
    }
    outputs = {told.step: told.outputs[told.step] for told in found.stories[0].steps}
    assert outputs["shop"] == [{"id": 7, "name": "New", "country": None}]
    assert outputs["leaf"] == [None]
    assert outputs["product"][0]["seller_name"] == "New"
    assert "\x1b" not in run("explain", CATALOG, "catalog", 1, "--store", shop).stdout


def test_it_says_why_a_row_is_not_there(shop):
    dropped, deleted = (explained(CATALOG, shop, "catalog", key) for key in (2, 3))
    assert (dropped.verdict, dropped.dropped_by) == ("agrees", "live")
    assert deleted.notes == ["item has no row id=3."]
    assert deleted.rows[0].version == "gone at binlog 2, offset 70"


def test_it_finds_what_was_edited(shop):
    with open_store(shop) as store:
        cells = store.get("catalog", [b"1"])[b"1"]
        edits = {b"1": cells | {b"stock": b"99"}, b"2": cells}
        store.replace("catalog", edits, store.ticket("catalog.state"))
        text = run("explain", CATALOG, "catalog", 1, "--store", shop, status=1).stdout
        assert '! stock: stored "99", expected "11"' in text
        assert explained(CATALOG, shop, "catalog", 2).verdict == "extra"
        store.replace("catalog", {b"1": {}}, store.ticket("catalog.state"))
        assert explained(CATALOG, shop, "catalog", 1).verdict == "missing"


def test_it_names_a_step_that_fails_or_gives_nothing_and_shows_values_before_a_change(
    embedded, tmp_path
):
    job = """
    name: j
    sources: {t: {key: id, fields: {id: int, n: int}}}
    tables: {out: {row_per: t, fields: {id: int, n: int}}}
    chains: {t: {mine: {use: "steps:f", input: t}, save: {use: put, input: mine, table: out}}}
    """
    steps = "def f(row):\n    row['n'] = 6 // row['n']\n    return row if row['n'] else None"
    write(tmp_path, job_yaml=job, steps_py=steps)
    with open_store(embedded) as store, Worker(load_job(tmp_path), store, error_budget=1) as worker:
        for number in 0, 2, 7:
            worker.upsert("t", {"id": number, "n": number}, 1)
    failed, altered, nothing = (explained(tmp_path, embedded, "out", key) for key in (0, 2, 7))
    assert (failed.verdict, failed.is_wrong) == ("failed", True)
    assert "step 'mine' failed on t id=0: ZeroDivisionError" in failed.notes[0]
    mine = altered.stories[0].steps[0]
    assert (mine.inputs["t"], mine.outputs["mine"]) == ([{"id": 2, "n": 2}], [{"id": 2, "n": 3}])
    assert nothing.dropped_by == "mine"


@pytest.mark.parametrize("name", WORLDS)
def test_it_works_out_every_kind_of_table(name, store, embedded):
    job = ROOT / "jobs" / name
    full(job, embedded, job / "sample" / "archive", processes=1)
    for each in load_job(job).tables.values():
        if rows := list(table(job, embedded, each.name).values()):
            key = [rows[-1][field] for field in each.key.fields]
            found = explained(job, embedded, each.name, *key)
            if not each.name.endswith("_late"):
                assert (found.verdict, bool(found.rows or found.stories)) == ("agrees", True), found
                everything = {row: {} for page in store.pages(each.name) for row in page}
                store.replace(each.name, everything, store.ticket(f"{name}.state"))
                assert explained(job, embedded, each.name, *key).verdict == "missing"


def test_an_open_window_is_not_called_wrong(store, embedded):
    job = ROOT / "jobs" / "traffic"
    with Worker(load_job(job), store) as worker:
        worker.emit("request", {"id": "1", "time": 5, "ip": "a"})
        worker.advance(10)
        worker.flush()
        found = explained(job, embedded, "per_ip", "a", 60_000)
    assert (found.verdict, [row.key for row in found.rows]) == ("unchecked", ["id='1'"])


@pytest.mark.parametrize("choice", [("item", 1), ("--sample", 1)])
def test_trace_follows_live_records(choice, store, embedded, tmp_path):
    (log := tmp_path / "log.jsonl").touch()
    command = "trace", CATALOG, *choice, "--count", 1, "--json", "--store", embedded
    with streaming(CATALOG, embedded, log), running(*command, stdout=subprocess.PIPE) as tracer:
        eventually(lambda: State(load_job(CATALOG), store).noted(TRACING))
        ids = (5, 1) if choice[0] == "item" else (1,)
        for id in ids:
            append(log, [Event(id, "item", None, ITEM | {"id": id}).debezium()])
            eventually(lambda: id in table(CATALOG, embedded))  # noqa: B023
        story = json.loads(tracer.communicate(timeout=60)[0])
    assert (story["key"], len(story["steps"])) == ("id=1", 7)
    assert story["steps"][0]["inputs"] == {"item": [ITEM]}
    assert story["steps"][-1]["outputs"]["save"][0]["price_cents"] == 5
    assert all(step["micros"] >= 0 for step in story["steps"])
    assert not store.scan("catalog.state", b"trace/", b"trace0", 1)


@pytest.mark.parametrize("command", [("trace", "t"), ("explain", "out")])
def test_a_key_that_reads_as_null_is_refused(command, store, embedded, tmp_path):
    job = write(
        tmp_path / "days",
        job_yaml="""
name: days
sources: {t: {key: day, fields: {day: date}}}
tables: {out: {row_per: t, fields: {day: date}}}
chains: {t: {save: {use: put, input: t, table: out}}}
""",
    )
    Worker(load_job(job), store).close()
    refused = run(command[0], job, command[1], "0000-00-00", "--store", embedded, status=1)
    assert "give a value for each of (day)" in refused.stderr


def test_trace_shows_where_an_event_counts(store, embedded):
    job = ROOT / "jobs" / "traffic"
    command = "trace", job, "request", "1", "--count", 1, "--store", embedded
    with (
        Worker(load_job(job), store) as worker,
        running(*command, stdout=subprocess.PIPE) as tracer,
    ):
        eventually(lambda: State(load_job(job), store).noted(TRACING))
        worker.emit("request", {"id": "1", "time": 5, "ip": "a"})
        assert "ip='a', ends 60000 to 300000" in tracer.communicate(timeout=60)[0]
