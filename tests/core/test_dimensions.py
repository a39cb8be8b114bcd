"""The three ways to hold a looked-up source: in the LRU cache, whole, and by date."""

from datetime import date

import pytest

from tests.support.catalog import change, renamed
from tests.support.helpers import catalog_with, full, stream, table, write
from tidemill import TidemillError, load_job
from tidemill.core.writer import Writer
from tidemill.model.settings import Tuning
from tidemill.stores.memory import MemoryStore
from tidemill.testing import Sandbox, check_parity

DATED = """
name: rates
sources:
  sale: {key: id, fields: {id: int, currency: str, at: timestamp}}
  rate: {key: [dt, currency], fields: {dt: date, currency: str, value: float}}
tables:
  out: {row_per: sale, fields: {id: int, currency: str, at: timestamp, rate: float}}
chains:
  sale:
    old:  {use: lookup, input: sale, source: rate, by: currency, day: at}
    row:  {use: compute, input: [sale, old], set: {rate: "old and old['value']"}}
    save: {use: put, input: row, table: out}
"""


class Watched(MemoryStore):
    seller_reads = 0

    def get(self, table, keys):
        self.seller_reads += sum(key.startswith(self.sellers) for key in keys)
        return super().get(table, keys)


def with_cache(folder, mode):
    return catalog_with(folder, "seller:   {key: id,", f"seller:   {{cache: {mode}, key: id,")


def writers(job, **tuning):
    store = Watched()
    pair = [Writer(load_job(job), store, Tuning(**tuning)) for _ in range(2)]
    store.sellers = pair[0].mirror.prefixes["seller"]
    pair[0].state.join()
    return store, *pair


def seller_of(writer, key, seller=7):
    writer.apply([change("item", 1, id=key, seller_id=seller, status="on_sale")])
    return writer.state.store.get("catalog", [b"%d" % key])[b"%d" % key].get(b"seller_name")


@pytest.mark.parametrize(("mode", "reads"), [("lru", 0), ("whole", 0), ("none", 5)])
def test_a_held_row_is_not_read_again_until_another_worker_changes_it(mode, reads, tmp_path):
    store, ours, theirs = writers(with_cache(tmp_path, mode))
    ours.apply(renamed(1))
    store.seller_reads = 0
    assert [seller_of(ours, key) for key in range(5)] == [b"v1"] * 5
    assert store.seller_reads == reads
    theirs.apply(renamed(2))
    assert seller_of(ours, 9) == b"v2"


def test_the_cache_is_bounded(tmp_path):
    _, writer, _ = writers(with_cache(tmp_path, "lru"), cache_mb=0.002)
    writer.apply([change("seller", 1, id=key, name="x") for key in range(50)])
    writer.apply([change("item", 1, id=n, seller_id=n, status="on_sale") for n in range(50)])
    assert 0 < writer.counts["cache hits"] <= 5


def test_an_executor_cannot_corrupt_a_cached_row(tmp_path):
    job = with_cache(tmp_path, "lru")
    steps = (job / "steps.py").read_text()
    write(job, steps_py=steps.replace("    names =", '    seller["name"] += "!"\n    names ='))
    _, writer, _ = writers(job)
    writer.apply(renamed(1))
    assert [seller_of(writer, key) for key in range(3)] == [b"v1!"] * 3


def test_a_source_held_whole_has_parity(location, history, tmp_path):
    job = with_cache(tmp_path, "whole")
    full(job, location, history.snapshot)
    stream(job, location, history.shuffled, batch_records=200)
    assert table(job, location) == history.after


def test_a_dated_lookup_reads_the_partition_of_two_days_before(tmp_path):
    rows = {
        "sale": [{"id": 1, "currency": "NOK", "at": "2020-03-01T23:00:00Z"}],
        "rate": [{"dt": date(2020, 2, n), "currency": "NOK", "value": n} for n in (27, 28, 29)],
    }
    with Sandbox(write(tmp_path, job_yaml=DATED), **rows) as box:
        assert box.get("out", 1)["rate"] == 28
        box.delete("rate", "2020-02-28", "NOK")
        assert box.get("out", 1)["rate"] is None
    check_parity(tmp_path, rows, histories=5)
    write(tmp_path, job_yaml=DATED.replace("day: at", "day: at, days_before: 1"))
    with Sandbox(tmp_path, **rows) as box:
        assert box.get("out", 1)["rate"] == 29


def test_a_dated_lookup_needs_dates(tmp_path):
    write(tmp_path, job_yaml=DATED.replace("day: at", "day: id").replace("dt: date", "dt: str"))
    with pytest.raises(TidemillError, match=r"not a date or a timestamp\n.*must have one date"):
        load_job(tmp_path)
