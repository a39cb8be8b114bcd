"""History, and reads as of a time."""

import json
import random
import time

import duckdb
import pytest

from tests.support.helpers import append, full, rebuild, run, stream, table, write
from tidemill import TidemillError, open_store
from tidemill.testing import Sandbox, check_parity

JOB = """
name: sales
sources:
  price: {key: item, time: since, history: forever, fields: {
    item: int, shelf: int, cents: int, since: int}}
  sale: {id: id, time: at, fields: {id: int, item: int, at: int}}
tables:
  priced:
    row_per: sale
    fields: {id: int, item: int, at: int, cents: int, beside: json, sold: int}
totals:
  sold: {from: sale, by: item, values: {n: count}, checkpoint: 20ms}
chains:
  sale:
    then: {use: lookup, input: sale, source: price, by: item, as_of: at}
    shelf: {use: children, input: sale, source: price, by: shelf, of: item, as_of: at}
    before: {use: lookup, input: sale, source: sold, by: item, as_of: at}
    made:
      use: compute
      input: [sale, then, shelf, before]
      set: {cents: "then['cents']", beside: "[p['item'] for p in shelf]", sold: "before['n']"}
    save: {use: put, input: made, table: priced}
"""
DAY = 86_400_000


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "job", job_yaml=JOB)


def price(item, cents, since, shelf=0):
    return {"item": item, "shelf": shelf, "cents": cents, "since": since}


def sale(id, item, at):
    return {"id": id, "item": item, "at": at}


def message(position, before, after, committed=0):
    op = "d" if not after else "u" if before else "c"
    source = {"table": "price", "file": "log.1", "pos": position, "ts_ms": committed or 1}
    return {"op": op, "before": before, "after": after, "source": source}


def snapshot(folder, position, prices, sales=(), changes=()):
    write(folder).joinpath("_as_of").write_text(f"log.1:{position}")
    for name, records in ("price", prices), ("sale", sales), ("_changes", changes):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return folder


def cents(job, location):
    return {id: row["cents"] for id, row in table(job, location, "priced").items()}


def test_a_stream_and_a_dump_equal_duckdbs_asof_join(job, location, tmp_path):
    dice, rows, log, versions = random.Random(1), {}, [], []
    for at in sorted(dice.sample(range(1, 2000), 300)):
        before = rows.pop(item := dice.randrange(12), None)
        if not before or dice.random() < 0.85:
            rows[item] = price(item, dice.randrange(999), at, dice.randrange(12))
        log.append(message(len(log) + 1, before, rows.get(item), at))
        versions.append(rows.get(item) or price(item, None, at, None))
    sales = [sale(id, dice.randrange(13), dice.randrange(2100)) for id in range(500)]
    with duckdb.connect() as db:
        for name, records in ("version", versions), ("sale", sales):
            append(tmp_path / f"{name}.json", records)
            db.execute(
                f"create table {name} as from read_json(?)", [str(tmp_path / f"{name}.json")]
            )
        found = db.execute("""
            select s.id, s.item, s."at", v.cents,
                (select coalesce(list(w.item order by w.item), [])
                 from (select distinct item, s."at" from version) i
                 asof join version w on w.item = i.item and i."at" >= w.since
                 where w.shelf = s.item),
                (select nullif(count(*), 0) from sale e where e.item = s.item and e."at" < s."at")
            from sale s asof left join version v on v.item = s.item and s."at" >= v.since
        """).fetchall()
    fields = "id", "item", "at", "cents", "beside", "sold"
    expected = {row[0]: dict(zip(fields, row, strict=True)) for row in found}
    assert all(sum(bool(row[field]) for row in expected.values()) > 200 for field in fields)

    feed = write(tmp_path / "feed")
    for part in range(3):
        for name, records in ("log", log), ("sale", sales):
            mixed = records[part::3] + dice.sample(records, 20)
            append(feed / f"{name}.jsonl", dice.sample(mixed, len(mixed)))
        stream(job, location, feed, batch_records=60, processes=1, fanout_rows=5)
    assert table(job, location, "priced") == expected

    archive = snapshot(tmp_path / "archive", len(log) + 1, rows.values(), sales, log)
    full(job, dumped := str(tmp_path / "dumped"), archive, processes=1)
    assert table(job, dumped, "priced") == expected


def test_a_change_builds_only_the_roots_from_its_time_on(job, embedded, tmp_path):
    sales = [sale(id, 1, 10 * id) for id in range(100)]
    full(job, embedded, snapshot(tmp_path / "first", 5, [price(1, 5, 0, 9)], sales), processes=1)
    append(log := tmp_path / "log.jsonl", [message(5, None, price(1, 7, 965, 9))])
    assert stream(job, embedded, log, processes=1)["built"] == 3
    assert [id for id, paid in sorted(cents(job, embedded).items()) if paid == 7] == [97, 98, 99]


def test_an_archive_tells_the_version_that_its_first_change_replaced(job, embedded, tmp_path):
    changes = [message(5, price(1, 5, 0), price(1, 7, 50)), message(6, price(2, 3, 0), None, 60)]
    sales = [sale(1, 1, 49), sale(2, 1, 50), sale(3, 2, 59), sale(4, 2, 60)]
    full(job, embedded, snapshot(tmp_path / "last", 7, [price(1, 7, 50)], sales, changes))
    assert cents(job, embedded) == {1: 5, 2: 7, 3: 3, 4: None}


def test_changes_below_a_snapshot_still_count_for_the_history(job, embedded, tmp_path):
    full(job, embedded, snapshot(tmp_path / "last", 7, [price(1, 7, 50)], [sale(1, 1, 20)]))
    append(log := tmp_path / "log.jsonl", [message(5, None, price(1, 5, 10))])
    stream(job, embedded, log)
    assert cents(job, embedded) == {1: 5}


def test_a_row_that_a_snapshot_lacks_ends_when_the_dump_began(job, embedded, tmp_path):
    sales = [sale(1, 1, 20), sale(2, 1, int(time.time() * 1000) + DAY)]
    full(job, embedded, snapshot(tmp_path / "a", 1, [price(1, 5, 0), price(2, 5, 0)], sales))
    full(job, embedded, snapshot(tmp_path / "b", 2, [price(2, 5, 0)], sales), allow_deletes=True)
    assert cents(job, embedded) == {1: 5, 2: None}


def test_a_row_that_one_transaction_deletes_and_inserts_lives_on(job):
    with Sandbox(job, price=[price(1, 5, 0)], sale=[sale(1, 1, 200)]) as shop:
        shop.delete("price", 1, at=105)  # when it was committed
        assert shop.get("priced", 1)["cents"] is None
        shop.upsert("price", price(1, 6, 100))  # when it began
        assert shop.get("priced", 1)["cents"] == 6


def test_a_total_by_period_is_read_so_far_in_that_period(tmp_path):
    job = write(tmp_path, job_yaml=JOB.replace("checkpoint: 20ms", "every: 1d"))
    sales = [sale(1, 1, 5), sale(2, 1, 6), sale(3, 1, DAY), sale(4, 1, DAY + 1)]
    with Sandbox(job, sale=sales) as shop:
        assert [row["sold"] for row in shop.rows("priced")] == [None, 1, None, 1]


@pytest.mark.services
def test_versions_expire_after_the_roots_that_read_them(embedded, tmp_path):
    text = JOB.replace("forever", "20d").replace("time: at,", "time: at, keep: 10d,")
    job, feed = write(tmp_path / "job", job_yaml=text), write(tmp_path / "feed")
    append(
        feed / "log.jsonl", [message(n + 1, None, price(1, 70_000 + n, n * DAY)) for n in range(50)]
    )
    append(feed / "sale.jsonl", [sale(n, 1, n * DAY + 1) for n in range(50)])
    for _ in range(4):  # the sales go, then the history's horizon follows, each a lease apart
        stream(job, embedded, feed, processes=1, lease_s=1)
        time.sleep(1.1)
    with open_store(embedded) as store:
        stored = b"".join(
            v for p in store.pages("sales.state") for c in p.values() for v in c.values()
        )
    kept = [n for n in range(50) if b"cents\xce" + (70_000 + n).to_bytes(4) in stored]
    assert kept == list(range(29, 50))
    rebuild(job, embedded, processes=1)
    assert cents(job, embedded) == {n: 70_000 + n for n in range(39, 50)}
    run("verify", job, "--store", embedded)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (message(9, None, price(1, 5, None)), "lacks its time, 'since'"),
        (message(9, {"item": 1}, {"item": 1, "cents": 6}), "leaves fields out"),
        (message(9, None, None) | {"op": "t"}, "does not say which rows"),
        (
            {
                "op": "d",
                "before": {"item": 1},
                "source": {"table": "price", "file": "l.1", "pos": 9},
            },
            "a delete needs its time",
        ),
    ],
)
def test_a_change_that_tells_no_version_stops_the_stream(job, embedded, tmp_path, change, cause):
    append(log := tmp_path / "log.jsonl", [change])
    with pytest.raises(TidemillError, match=f"log.jsonl:1: .*{cause}"):
        stream(job, embedded, log, processes=1)


def test_a_snapshot_must_say_where_the_changes_are(job, embedded, tmp_path):
    (snapshot(folder := tmp_path / "first", 1, []) / "_changes.jsonl").unlink()
    with pytest.raises(TidemillError, match="has no _changes"):
        full(job, embedded, folder)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("history: forever, ", "", "give the source price a `history`"),
        ("time: since, ", "", "name the `time` from which each version holds"),
        ("source: sold, by: item", "source: priced, by: id", "only a total has a past"),
        ("forever", "30d", "would outlast the `history` of price"),
        ("by: item, as_of: at}\n    shelf", "by: item, as_of: when}\n    shelf", "named 'when'"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, cause):
    with pytest.raises(TidemillError, match=cause):
        Sandbox(write(tmp_path, job_yaml=JOB.replace(old, new)))


def test_parity(job):
    prices = [price(1, 5, 10, 1), price(2, 6, 30, 1), price(3, 7, 50, 2)]
    check_parity(job, {"price": prices, "sale": [sale(n, n % 3, 8 * n) for n in range(9)]})


def test_a_truncate_is_mended_by_a_dump(job, embedded, tmp_path):
    changes = [message(1, None, price(1, 5, 0)), message(2, None, None) | {"op": "t"}]
    append(log := tmp_path / "log.jsonl", changes)
    with pytest.raises(TidemillError, match="does not say which rows"):
        stream(job, embedded, log, processes=1)
    sales = [sale(1, 1, 20), sale(2, 1, int(time.time() * 1000) + DAY)]
    full(job, embedded, snapshot(tmp_path / "last", 3, [], sales, changes), allow_deletes=True)
    stream(job, embedded, log, processes=1)
    assert cents(job, embedded) == {1: 5, 2: None}


def test_a_root_that_is_about_to_expire_may_still_be_built(embedded, tmp_path):
    text = JOB.replace("forever", "3d").replace("time: at,", "time: at, keep: 1d,")
    note = "  note: {id: id, time: at, keep: 1d, fields: {id: int, item: int, at: int}}\n"
    text = text.replace("  sale: {id", note + "  sale: {id")
    text += "    noted: {use: lookup, input: sale, source: note, by: id}\n"
    job, sales = write(tmp_path / "job", job_yaml=text), [sale(1, 1, DAY), sale(2, 1, 11 * DAY)]
    append(snapshot(tmp_path / "in", 1, [price(1, 5, 0)], sales) / "note.jsonl", sales)
    full(job, embedded, tmp_path / "in", processes=1)
    assert cents(job, embedded) == {2: 5}


def test_a_snapshots_row_without_a_time_is_named_before_the_dump_takes_effect(
    job, embedded, tmp_path
):
    folder = snapshot(tmp_path / "in", 1, [price(1, 5, 0), price(2, 5, None)], [sale(1, 1, 9)])
    with pytest.raises(TidemillError, match=r"price.jsonl:2: price item=2 lacks its time"):
        full(job, embedded, folder, processes=1)
    full(job, embedded, folder, processes=1, error_budget=1)
    assert cents(job, embedded) == {1: 5}


def test_operators_commands_know_the_stored_versions(job, embedded, tmp_path):
    sales, where = [sale(1, 1, 20)], ("--store", embedded)
    full(job, embedded, snapshot(tmp_path / "a", 1, [price(1, 5, 0)], sales), processes=1)
    append(log := tmp_path / "log.jsonl", [message(1, None, price(1, 7, 50))])
    stream(job, embedded, log, processes=1)
    later = snapshot(tmp_path / "b", 2, [price(1, 7, 50)], sales)
    run("verify", job, "--input", later, *where)
    run("backfill", job, "price", "--key", 1, "--input", later, *where)
    assert "a past version" in run("explain", job, "priced", 1, *where).stdout
    write(job, job_yaml=JOB.replace("time: since", "time: shelf"))
    assert "the `time` of price" in run("full", job, "--input", later, *where, status=1).stderr


def test_versions_and_totals_go_by_microseconds(tmp_path):
    text = JOB.replace("since: int", "since: timestamp").replace("at: int", "at: timestamp")
    first, second, third = (f"2024-01-01T00:00:00.000{n}Z" for n in (100, 500, 900))
    sales = [sale(1, 1, first), sale(2, 1, third)]
    with Sandbox(
        write(tmp_path, job_yaml=text), price=[price(1, 5, second)], sale=sales[1:]
    ) as shop:
        shop.emit("sale", sales[0])
        assert [(row["cents"], row["sold"]) for row in shop.rows("priced")] == [
            (None, None),
            (5, 1),
        ]
