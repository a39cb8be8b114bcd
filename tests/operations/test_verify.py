import json
import threading
from contextlib import closing

import happybase
import pytest

from tests.support.helpers import (
    CATALOG,
    driver,
    eventually,
    full,
    run,
    running,
    served,
    stream,
    table,
    write,
    wrong,
)
from tests.support.shop import Event, Shop, write_lines
from tidemill import open_store
from tidemill.operations.verify import Verification


def verify(job, location, **options):
    found = []
    with driver(job, location, task_rows=1000) as each:
        counts = Verification(each, **options).run(lambda wrong, _: found.append(wrong))
    return {(wrong.row.decode(), wrong.kind) for wrong in found}, counts


def overwrite(location, name, rows, job="catalog"):
    with open_store(location) as store:
        store.replace(name, rows, store.ticket(f"{job}.state"))


def everything(location):
    with open_store(location) as store:
        pages = [page for name in ("catalog", "catalog.state") for page in store.pages(name)]
        return {key: cells for page in pages for key, cells in page.items()}


@pytest.mark.services
def test_edits_by_hand_in_hbase_are_found_and_mended(hbase, history):
    full(CATALOG, hbase, history.snapshot)
    command = "verify", CATALOG, "--store", hbase
    assert "0 rows are wrong" in run(*command).stderr
    edited, deleted = list(history.before)[:2]
    with closing(happybase.Connection("127.0.0.1", table_prefix=hbase[-11:])) as connection:
        rows = connection.table("catalog")
        rows.put(str(edited), {"d:stock": "-1", "d:note": "mine"})
        rows.delete(str(deleted))
        for stray in "99999", "junk", f"0{edited}":
            rows.put(stray, {"d:title": "stray"})

    found = {
        row["row"]: row
        for row in map(json.loads, run(*command, "--json", status=1).stdout.splitlines())
    }
    assert {key: row["kind"] for key, row in found.items()} == {
        str(edited): "different",
        str(deleted): "missing",
        **dict.fromkeys(("99999", "junk", f"0{edited}"), "extra"),
    }
    assert found[str(edited)]["cells"] == {
        "note": {"expected": None, "stored": "mine"},
        "stock": {"expected": str(history.before[edited]["stock"]), "stored": "-1"},
    }
    assert "5 repaired" in run(*command, "--repair").stderr
    assert wrong(hbase, history.before) == []
    run(*command)


def test_it_raises_no_false_alarm_beside_a_busy_stream(location, tmp_path):
    shop, stop, in_flight = Shop(300), threading.Event(), 0
    full(CATALOG, location, snapshot := shop.snapshot(tmp_path / "in"))
    log = write_lines(tmp_path / "log", [])

    def trade():
        with log.open("a") as file:
            while not stop.wait(0.01):
                for _ in range(10):
                    print(
                        json.dumps(shop.change((40, 40, 10, 10)).debezium()), file=file, flush=True
                    )

    (trader := threading.Thread(target=trade)).start()
    try:
        with running("stream", CATALOG, "--store", location, "--input", log):
            before = table(CATALOG, location)
            eventually(lambda: table(CATALOG, location) != before)
            for input in None, str(snapshot), None, None:
                found, counts = verify(CATALOG, location, input=input)
                assert found == set()
                in_flight += counts["in flight"]
    finally:
        stop.set()
        trader.join()
    assert in_flight


def test_it_changes_nothing(embedded, history):
    full(CATALOG, embedded, history.snapshot)
    overwrite(embedded, "catalog", {b"junk": {b"id": b"1"}})
    before = everything(embedded)
    assert verify(CATALOG, embedded, input=str(history.final))[0]
    after = everything(embedded)
    assert after[b"job"].pop(b"verified")
    assert after == before


def test_only_a_snapshot_shows_changes_that_the_stream_never_got(embedded, history, tmp_path):
    full(CATALOG, embedded, history.snapshot)
    stream(
        CATALOG, embedded, write_lines(tmp_path / "log", map(Event.debezium, history.events[:-60]))
    )
    lost = wrong(embedded, history.after)
    assert verify(CATALOG, embedded)[0] == set()
    found, counts = verify(CATALOG, embedded, input=str(history.final), repair=True)
    assert sorted(int(row) for row, _ in found) == lost != []
    assert counts["repaired"] == len(lost)
    assert wrong(embedded, history.after) == []


def test_a_sample_checks_about_that_many(embedded, history):
    full(CATALOG, embedded, history.snapshot)
    overwrite(embedded, "catalog", {b"%d" % key: {b"id": b"0"} for key in history.before})
    found, counts = verify(CATALOG, embedded, sample=50)
    assert counts["roots"] == counts["rows"] == 50 <= len(found) <= 100


@pytest.mark.parametrize("on", ["hadoop", "spark", "beam"])
def test_it_runs_on_every_container(on, embedded, history):
    full(CATALOG, embedded, history.snapshot)
    key = min(history.before)
    overwrite(embedded, "catalog", {b"%d" % key: {}})
    done = run("verify", CATALOG, "--store", embedded, "--on", on, status=1)
    assert done.stdout.startswith(f"catalog '{key}': missing\n")
    assert done.stderr.endswith("1 row is wrong\n")


def test_several_rows_per_root_in_the_json_layout(embedded, tmp_path):
    job = """
    name: tags
    sources: {t: {key: id, fields: {id: str, tag: json}}}
    tables: {out: {row_per: t, key: [id, tag], layout: json, fields: {id: str, tag: str}}}
    chains:
      t:
        each: {use: explode, input: t, field: tag}
        save: {use: put, input: each, table: out}
    """
    write(tmp_path / "in", t_jsonl='{"id": "a|b", "tag": ["x", "y"]}')
    full(write(tmp_path, job_yaml=job), embedded, tmp_path / "in", "0")
    before = table(tmp_path, embedded)
    overwrite(embedded, "out", {rb"a\|b|z": {b"json": b"{}"}, rb"a\|b|x": {b"json": b"?"}}, "tags")
    found, _ = verify(tmp_path, embedded, repair=True)
    assert found == {(r"a\|b|z", "extra"), (r"a\|b|x", "different")}
    assert table(tmp_path, embedded) == before


def test_a_snapshot_may_catch_a_child_where_the_stream_never_saw_it(embedded, tmp_path):
    shop = Shop(items=20)
    full(CATALOG, embedded, shop.snapshot(tmp_path / "first"))
    sku, events = shop.tables["sku"][1], []
    for parent in [key for key in shop.expected() if key != sku["item_id"]][:2]:
        between = shop.snapshot(tmp_path / "between")
        events.append(Event(shop.events, "sku", sku, sku := sku | {"item_id": parent}))
        shop.tables["sku"][1], shop.events = sku, shop.events + 1
    stream(CATALOG, embedded, write_lines(tmp_path / "log", map(Event.debezium, events)))
    assert verify(CATALOG, embedded, input=str(between))[0] == set()


def test_a_row_that_does_not_fit_is_named_and_the_advice_mends_it(embedded, history):
    full(CATALOG, embedded, history.snapshot)
    overwrite(embedded, "catalog", {b"99999": {b"stock": b"many"}})
    error = run("export", CATALOG, "catalog", "--store", embedded, status=1).stderr
    assert error.startswith("row '99999' of catalog does not fit") and "--repair" in error
    with served(CATALOG, embedded) as ask:
        assert ask("/tables/catalog/rows/99999", 500).json() == {"detail": error.strip()}
    run("verify", CATALOG, "--store", embedded, "--repair")
    assert not wrong(embedded, history.before)
