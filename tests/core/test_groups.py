"""Totals, tables with a shared key, and layers."""

import math
import random
import threading
from collections import Counter
from contextlib import closing
from decimal import Decimal

import pytest

from tests.support.helpers import full, rebuild, table, write
from tests.support.shop import write_lines
from tidemill import load_job, open_store
from tidemill.core import trees
from tidemill.core.writer import Writer
from tidemill.model.change import delete, upsert, version
from tidemill.model.settings import Tuning
from tidemill.stores.memory import MemoryStore
from tidemill.testing import Sandbox, check_parity

SALES = """
name: sales
sources: {sale: {key: id, fields: {id: int, shop: str, n: int, x: float, d: decimal(2)}}}
totals:
  by_shop:
    from: sale
    by: shop
    values:
      all: count
      big: count(n > 5)
      n: sum(n)
      x: sum(x)
      d: sum(d * 2)
      mean: average(n)
      low: least(d)
      high: most(x)
      kinds: distinct(n)
"""
SHAPES = """
name: shapes
sources:
  view: {id: id, time: at, fields: {id: str, user: int, page: str, at: int}}
  ask: {key: id, fields: {id: int, user: int, at: int}}
tables:
  last: {row_per: view, key: user, time: at, fields: &f {id: str, user: int, page: str, at: int}}
  last_of_page: {row_per: view, key: [user, page], time: at, fields: *f}
  history: {row_per: view, key: user, time: at, newest: 4, fields: *f}
  answer: {row_per: ask, fields: {id: int, user: int, at: int, ids: json}}
chains:
  view:
    kv: {use: put, input: view, table: last}
    kkv: {use: put, input: view, table: last_of_page}
    kktv: {use: put, input: view, table: history}
  ask:
    views: {use: get, input: ask, source: history, by: user, newest: 2, since: at - 3, until: at}
    ids: {use: compute, input: [ask, views], set: {ids: "[each['id'] for each in views]"}}
    save: {use: put, input: ids, table: answer}
"""


@pytest.fixture
def sales(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "LEAF", 3)
    return write(tmp_path / "sales", job_yaml=SALES)


def test_each_aggregate_treats_nulls_as_sql_does(sales):
    rows = [
        {"id": 1, "shop": "a", "n": 7, "x": 1e16, "d": "0.10"},
        {"id": 2, "shop": "a", "n": 7, "x": 1.0, "d": "0.20"},
        {"id": 3, "shop": "a", "n": 1, "x": -1e16},
        {"id": 4, "shop": "a", "x": math.nan},
        {"id": 5, "shop": "b"},
        {"id": 6, "n": 9},
    ]
    with Sandbox(sales, sale=rows) as box:
        a, b = box.rows("by_shop")
    assert list(a.values()) == ["a", 4, 2, 15, 1.0, Decimal("0.6"), 5.0, Decimal("0.1"), 1e16, 2]
    assert list(b.values()) == ["b", 1, 0, None, None, None, None, None, None, 0]


def test_split_groups_have_parity_through_crashes(sales):
    rows = [{"id": n, "shop": "ab"[n % 5 == 0], "n": n, "x": n / 7, "d": n} for n in range(20)]
    check_parity(sales, {"sale": rows}, histories=40)


def test_racing_writers_leave_the_right_totals(sales, location):
    job, dice, changes, live = load_job(sales), random.Random(3), [], {}
    for position in range(1, 500):
        row = {"id": dice.randrange(90), "shop": dice.choice("aab"), "n": position}
        make = dice.choice((upsert, upsert, upsert, delete))
        changes.append(make(job.sources["sale"], row, version(0, (0, position, 0))))
        live[row["id"]] = row if make is upsert else None
    dice.shuffle(changes)

    def work(store, ours):
        with closing(Writer(job, store, Tuning())) as writer:
            for at in range(0, len(ours), 12):
                writer.apply(ours[at : at + 12])

    with open_store(location) as store:
        Writer(job, store, Tuning()).state.join()
        threads = [threading.Thread(target=work, args=(store, changes[n::4])) for n in range(4)]
        for action in threading.Thread.start, threading.Thread.join:
            list(map(action, threads))
    expected = Counter()
    for row in filter(None, live.values()):
        expected[row["shop"]] += row["n"]
    assert {shop: row["n"] for shop, row in table(sales, location).items()} == expected


def test_a_change_reads_no_more_of_a_group_that_is_ten_times_as_large(tmp_path):
    class Counting(MemoryStore):
        cells = 0

        def get(self, table, keys):
            rows = super().get(table, keys)
            self.cells += sum(map(len, rows.values()))
            return rows

    job, read = load_job(write(tmp_path, job_yaml=SALES)), []
    for size in 1500, 15_000:
        writer = Writer(job, store := Counting(), Tuning())
        writer.state.join()
        rows = ({"id": n, "shop": "a"} for n in range(size + 20))
        changes = [upsert(job.sources["sale"], row, version(0, (0, 1, 0))) for row in rows]
        writer.apply(changes[:size])
        store.cells = 0
        for change in changes[size:]:
            writer.apply([change])
        read.append(store.cells)
    assert read[1] < 1.2 * read[0]


def test_a_rebuild_applies_a_changed_total(sales, embedded, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    rows = ({"id": n, "shop": "ab"[n > 30], "n": n, "x": 0, "d": 0} for n in range(40))
    write_lines(snapshot / "sale.jsonl", rows)
    full(sales, embedded, snapshot, "0", processes=1)
    changed = SALES[: SALES.index("    values")] + "    where: n < 10\n    values: {top: most(n)}"
    rebuild(write(sales, job_yaml=changed), embedded, processes=1)
    assert table(sales, embedded) == {"a": {"shop": "a", "top": 9}}


def test_the_three_shapes_and_a_range(tmp_path, location):
    job, snapshot = write(tmp_path / "job", job_yaml=SHAPES), tmp_path / "snapshot"
    snapshot.mkdir()
    views = zip(["b", "aa", "c", "d", "e", "f"], "xyxyxx", (9, 9, 8, 7, 6, 1), strict=True)
    write_lines(
        snapshot / "view.jsonl", ({"id": i, "user": 1, "page": p, "at": at} for i, p, at in views)
    )
    asks = {1: 10, 2: 9, 3: 7}
    write_lines(snapshot / "ask.jsonl", ({"id": n, "user": 1, "at": asks[n]} for n in asks))
    full(job, location, snapshot, "0", processes=1)

    assert table(job, location, "last")[1]["id"] == "b"
    pages = {key: row["id"] for key, row in table(job, location, "last_of_page").items()}
    assert pages == {(1, "x"): "b", (1, "y"): "aa"}
    entries = table(job, location, "history")[1]["entries"]
    assert [entry["id"] for entry in entries] == ["b", "aa", "c", "d"]
    answers = {key: row["ids"] for key, row in table(job, location, "answer").items()}
    assert answers == {1: ["b", "aa"], 2: ["c", "d"], 3: []}


@pytest.mark.parametrize(("follow", "name"), [("", "old"), (", follow: true", "new")])
def test_a_lookup_from_an_event_is_followed_only_on_request(tmp_path, follow, name):
    job = f"""
    name: enrich
    sources:
      view: {{id: id, time: at, fields: {{id: int, page: int, at: int}}}}
      page: {{key: page, fields: {{page: int, name: str}}}}
    tables: {{named: {{row_per: view, fields: {{id: int, page: int, at: int, name: str}}}}}}
    chains:
      view:
        found: {{use: lookup, input: view, source: page, by: page{follow}}}
        both: {{use: compute, input: [view, found], set: {{name: "found['name']"}}}}
        save: {{use: put, input: both, table: named}}
    """
    rows = {"page": [{"page": 1, "name": "old"}], "view": [{"id": 5, "page": 1, "at": 0}]}
    with Sandbox(write(tmp_path, job_yaml=job), **rows) as box:
        box.upsert("page", {"page": 1, "name": "new"})
        assert box.get("named", 5)["name"] == name
