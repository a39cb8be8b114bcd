"""Finding roots by index, skipping what alters nothing, and leaving indirect builds for later."""

import threading

import pytest

from tests.support.catalog import JOB, change, names, renamed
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
from tests.support.messages import change as message
from tests.support.shop import write_lines
from tidemill import Worker, load_job
from tidemill.core.writer import Writer
from tidemill.model.settings import Tuning
from tidemill.state.layout import KEY_INDEX, LINK
from tidemill.stores.memory import MemoryStore


def item(at, seller=7, **fields):
    return change("item", at, id=1, seller_id=seller, status="on_sale", **fields)


@pytest.fixture
def writer():
    writer = Writer(JOB, MemoryStore(), Tuning(), role="stream")
    writer.state.join()
    writer.apply([item(1), *renamed(1)])
    return writer


def built(writer, *changes, **options):
    writer.counts.clear()
    writer.apply(changes, **options)
    return writer.counts["built"]


def entries(store, job, space):
    sets = f"{job}.sets"
    keys = [key for key in store.set_keys(sets) if key.startswith(space.start)]
    return sum(len(found) for _, found in store.entries(sets, keys, 10**6))


def test_an_ordinary_job_has_no_links_and_an_entry_for_each_field_of_a_row(store, history):
    full(CATALOG, store.location, history.snapshot)
    stream(CATALOG, store.location, history.shuffled)
    assert not wrong(store.location, history.after)
    items, categories = (
        (history.final / f"{name}.jsonl").read_text().splitlines() for name in ("item", "category")
    )
    children = [line for line in categories if '"parent_id": null' not in line]
    assert entries(store, "catalog", LINK) == 0
    assert entries(store, "catalog", KEY_INDEX) == 2 * len(items) + len(children)


def test_a_computed_lookup_needs_links_and_a_dump_sweeps_the_spare_ones(tmp_path, store):
    job = write(
        tmp_path / "job",
        job_yaml="""
        name: j
        sources:
          t: {key: id, fields: {id: int, n: int}}
          d: {key: id, fields: {id: int, name: str}}
        tables: {out: {row_per: t, fields: {id: int, n: int, name: str}}}
        chains:
          t:
            next: {use: compute, input: t, set: {n: n + 1}}
            found: {use: lookup, input: next, source: d, by: n}
            row: {use: compute, input: [t, found], set: {name: "found['name']"}}
            save: {use: put, input: row, table: out}
        """,
    )
    assert "step 'found' needs links" in run("check", job).stdout
    assert "links" not in run("check", CATALOG).stdout
    full(job, store.location, write(tmp_path / "1", t_csv="id,n\n1,1", d_csv="id,name\n2,a"), "0")
    for at, row, source in (1, {"id": 1, "n": 2}, "t"), (2, {"id": 3, "name": "b"}, "d"):
        log = write_lines(tmp_path / f"log{at}", [message("u", at, row, table=source)])
        stream(job, store.location, log)
    assert table(job, store.location)[1]["name"] == "b"
    assert entries(store, "j", LINK) == 2
    later = write(tmp_path / "2", t_csv="id,n\n1,2", d_csv="id,name\n2,a\n3,b")
    full(job, store.location, later, "log.000001:9")
    assert entries(store, "j", LINK) == 1


def test_a_root_that_has_moved_on_is_not_built_for_its_old_seller(writer):
    assert built(writer, *renamed(2)) == 1
    writer.apply([item(2, seller=8)])
    assert built(writer, *renamed(3)) == 0


@pytest.mark.parametrize("is_logged", [True, False])
def test_a_change_to_no_declared_field_builds_nothing(writer, is_logged):
    assert built(writer, item(2, views=5), is_logged=is_logged) == 0
    assert built(writer, item(3), item(4, views=6), is_logged=is_logged) == 0
    assert built(writer, item(5, title="new"), is_logged=is_logged) == 1


@pytest.mark.parametrize("is_logged", [True, False])
def test_a_row_whose_writer_died_is_built_by_the_retry(writer, is_logged):
    first, second = (change("item", at, id=2, seller_id=7, status="on_sale") for at in (2, 3))
    writer.absorb([first], is_logged=is_logged)
    # A log gives the same change again. Any other retry has a new version.
    writer.apply([first, second] if is_logged else [second], is_logged=is_logged)
    assert names(writer.state.store) == ["v1", "v1"]


def test_a_change_stops_at_the_first_layer_that_it_leaves_alone(tmp_path, store):
    job = write(
        tmp_path,
        job_yaml="""
        name: j
        sources: {t: {key: id, fields: {id: int, n: int}}}
        tables:
          half: {row_per: t, fields: {id: int, n: int}}
          out: {row_per: half, fields: {id: int, n: int}}
        chains:
          t:
            row: {use: compute, input: t, set: {n: n // 2}}
            save: {use: put, input: row, table: half}
          half: {copy: {use: put, input: half, table: out}}
        """,
    )
    with Worker(load_job(job), store) as worker:
        written = []
        for at, n in enumerate((2, 3, 4), 1):
            worker.upsert("t", {"id": 1, "n": n}, at)
            worker.flush()
            written.append(worker.counts["written"])
    assert written == [2, 3, 5]
    assert table(job, store.location, "out")[1]["n"] == 2


def test_a_direct_change_overtakes_indirect_builds(tmp_path, store, monkeypatch):
    propagate, go, stored = Writer.propagate, threading.Event(), []

    def held_up(writer, pending, give_way=None):
        assert not give_way or go.wait(60)
        propagate(writer, pending, give_way)

    with Worker(JOB, store) as worker:
        worker.submit([item(1), *renamed(1)])
        worker.flush()
        monkeypatch.setattr(Writer, "propagate", held_up)
        worker.submit(renamed(2), lambda: stored.append("seller"))
        eventually(lambda: worker.counts["changes"] == 3)
        other = change("item", 3, id=2, seller_id=7, status="on_sale")
        worker.submit([other], lambda: stored.append("item"))
        eventually(lambda: names(store) == ["v1", "v2"])
        assert stored == []
        go.set()
    assert (names(store), stored) == (["v2", "v2"], ["seller", "item"])


@pytest.mark.services  # for its long wait
def test_status_shows_both_lags(tmp_path, embedded):
    job = catalog_with(tmp_path / "job", "", "")
    steps = (job / "steps.py").read_text()
    slow = "len(skus) + bool(seller and seller['name'] == 'slow' and __import__('time').sleep(6))"
    write(job, steps_py=steps.replace("len(skus)", slow))
    (log := tmp_path / "log").touch()
    with streaming(job, embedded, log):
        row = {"id": 1, "seller_id": 7, "status": "on_sale", "category_id": 1, "title": ""}
        append(log, [message("c", 1, row | {"price_cents": 1}, table="item")])
        eventually(lambda: table(job, embedded))
        append(log, [message("c", 2, {"id": 7, "name": "slow", "country": ""}, table="seller")])
        found = eventually(lambda: (now := status(job, embedded)).indirect_lag_s > 3 and now)
        assert found.lag_s < found.indirect_lag_s - 1
