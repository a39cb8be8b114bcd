"""Hot rows in HBase. The simulator tries the same code under crashes and races."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import connect
from tidemill import open_store
from tidemill.stores import folds

pytestmark = pytest.mark.services


@pytest.fixture
def store(hbase, monkeypatch):
    monkeypatch.setattr(folds, "MARKERS", 3)
    with open_store(hbase) as store:
        for n in range(1, 9):
            store.put("t", {b"hot": {b"v%d" % n: b"%d" % n}})
            store.prune("t", {b"hot": [b"v%d" % (n - 1)]})
        yield store


def stored(hbase):
    with connect(hbase) as connection:
        return {name[2:] for name in connection.table("t").row(b"hot")}


def test_a_row_that_keeps_changing_uses_one_cell_and_reads_as_before(store, hbase):
    assert stored(hbase) == {folds.FOLD}
    with open_store(hbase) as other:
        other.put("t", {b"hot": {b"plain": b"1"}})
        rows = {b"hot": {b"v8": b"8", b"plain": b"1"}}
        assert other.get("t", [b"hot"]) == store.scan("t", b"", None, 9) == rows
        other.delete("t", {b"hot": [b"v8", b"plain"]})
    assert store.get("t", [b"hot"]) == {}


def test_an_emptied_row_does_not_cut_a_page_short(store):
    store.put("t", {key: {b"c": b""} for key in (b"a", b"x", b"y")})
    store.delete("t", {b"hot": [b"v8"]})
    assert [list(page) for page in store.pages("t", size=2)] == [[b"a", b"x"], [b"y"]]


def test_the_last_value_of_a_name_counts_wherever_it_lies(store, hbase):
    with open_store(hbase) as other:
        other.put("t", {b"hot": {b"v8": b"plain"}})
    assert store.get("t", [b"hot"]) == {b"hot": {b"v8": b"plain"}}
    store.put("t", {b"hot": {b"v8": b"last"}})
    assert store.get("t", [b"hot"]) == {b"hot": {b"v8": b"last"}}


def test_racing_writers_lose_no_cell_and_a_full_fold_overflows(store, hbase):
    cells = {b"%d" % n: bytes(3000) for n in range(40)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.put("t", {b"hot": {name: cells[name]}}), cells))
    assert store.get("t", [b"hot"]) == {b"hot": cells | {b"v8": b"8"}}
    assert 10 < len(stored(hbase)) < 30
