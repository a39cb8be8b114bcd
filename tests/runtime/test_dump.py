"""A dump's guards, how it resumes, and what happens when the job changes."""

import pytest

from tests.support.helpers import (
    CATALOG,
    copying,
    driver,
    full,
    rebuild,
    stream,
    table,
    write,
    wrong,
)
from tests.support.shop import write_lines
from tidemill import TidemillError, Worker, load_job
from tidemill.model.errors import Stopped
from tidemill.runtime import passes
from tidemill.state.mirror import Mirror

JOB = """
name: names
sources: {n: {key: id, fields: {id: int, name: str}}}
tables: {out: {row_per: n, fields: {id: int, name: str}}}
chains:
  n:
    pick: {use: "steps:pick", input: n}
    save: {use: put, input: pick, table: out}
"""
STEPS = "def pick(n): return {'id': n['id'], 'name': n['name']}"


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "job", job_yaml=JOB, steps_py=STEPS)


@pytest.fixture
def snapshot(tmp_path):
    def snapshot(count, **files):
        rows = "".join(f"{n},name {n},{n * 2}\n" for n in range(count))
        return write(tmp_path / "snapshot", n_csv=f"id,name,twice\n{rows}", **files)

    return snapshot


@pytest.mark.parametrize("left", [0, 17])
def test_a_snapshot_that_looks_cut_short_deletes_nothing(job, embedded, snapshot, left):
    full(job, embedded, snapshot(20), "1")
    with pytest.raises(TidemillError, match=f"would delete {20 - left} of the 20 rows of n"):
        full(job, embedded, snapshot(left), "2")
    rebuild(job, embedded)
    assert len(table(job, embedded)) == 20
    full(job, embedded, snapshot(left), "2", allow_deletes=True)
    assert len(table(job, embedded)) == left


def test_a_small_loss_is_swept_even_at_the_same_position(job, embedded, snapshot):
    full(job, embedded, snapshot(20), "1")
    assert full(job, embedded, snapshot(18), "1")["swept"] == 2
    assert sorted(table(job, embedded)) == sorted(range(18))


def test_the_guards_of_a_first_dump(job, embedded, snapshot, tmp_path):
    with pytest.raises(TidemillError, match="has no _as_of"):
        full(job, embedded, snapshot(3))
    with pytest.raises(TidemillError, match="no rows of n"):
        full(job, embedded, snapshot(0), "1")
    with pytest.raises(TidemillError, match=r"n has 3 rows, but _counts\.json says 4"):
        full(job, embedded, snapshot(3, _counts_json='{"n": 4}'), "1", allow_deletes=True)
    with pytest.raises(TidemillError, match="two different rows have id=1"):
        full(job, embedded, write(tmp_path / "twice", n_csv="id,name\n1,a\n1,b\n"), "1")
    with pytest.raises(TidemillError, match="no file named 'n'"):
        full(job, embedded, write(tmp_path / "other", m_csv=""), "1")


def test_a_load_holds_a_bounded_number_of_child_copies(embedded, history, monkeypatch):
    held, put = [], Mirror._put_copies

    def measured(self, copies):
        held.append(sum(map(len, copies.values())))
        put(self, copies)

    monkeypatch.setattr(Mirror, "_put_copies", measured)
    monkeypatch.setattr("tidemill.state.mirror.HELD_BYTES", 50_000)
    monkeypatch.setattr("tidemill.state.mirror.PARENTS_AT_ONCE", 7)
    full(CATALOG, embedded, history.snapshot, batch_records=20, processes=1)
    assert wrong(embedded, history.before) == []
    assert 100 < max(held) < 200 < sum(held) / 2


@pytest.mark.parametrize("second", ["1,9\n3,0", "2,9", "3,9\n4,0", "0,0\n1,9\n4,0"])
def test_a_first_load_finds_a_key_that_two_sorted_parts_share(tmp_path, embedded, second):
    job = copying(tmp_path / "job", "{id: int, n: int}")
    write(tmp_path / "rows" / "t", a_csv="id,n\n1,0\n2,0\n3,0", b_csv=f"id,n\n{second}")
    with pytest.raises(TidemillError, match="two different rows have id="):
        full(job, embedded, tmp_path / "rows", "0", processes=1)


def test_an_older_snapshot_needs_a_new_epoch(job, embedded, snapshot):
    full(job, embedded, snapshot(20), "log.7:4")
    with pytest.raises(TidemillError, match="older than the last one"):
        full(job, embedded, snapshot(19), "log.1:4")
    full(write(job, job_yaml=f"epoch: 1{JOB}"), embedded, snapshot(19), "log.1:4")
    assert len(table(job, embedded)) == 19


@pytest.mark.parametrize("last", ["load", "build"])
def test_a_stopped_dump_resumes_without_loading_again(embedded, history, last):
    stages = []
    with driver(CATALOG, embedded) as first, pytest.raises(Stopped):
        first.show = lambda stage, _, done: (stage, done) == (last, 1) and first.stop.set()
        passes.full(first, str(history.snapshot))
    with driver(CATALOG, embedded) as second:
        second.show = lambda stage, *_: stages.append(stage)
        passes.full(second, str(history.snapshot))
    assert "load" not in stages
    assert wrong(embedded, history.before) == []


def test_new_logic_needs_a_rebuild_and_stops_the_old_stream(job, store, snapshot, tmp_path):
    full(job, store.location, snapshot(2), "1")
    old = Worker(load_job(job), store)
    write(job, steps_py=STEPS.replace("['name']", "['name'].upper()"))
    with pytest.raises(TidemillError, match="run `tidemill rebuild` first"):
        stream(job, store.location, write_lines(tmp_path / "log", []))
    rebuild(job, store.location)
    with pytest.raises(TidemillError, match="another version of the job"), old:
        old.upsert("n", {"id": 1, "name": "late"}, position=5)
    assert [row["name"] for row in table(job, store.location).values()] == ["NAME 0", "NAME 1"]


def test_a_new_field_needs_a_full_dump_and_a_new_key_is_refused(job, embedded, snapshot):
    full(job, embedded, snapshot(2), "1")
    wider = JOB.replace("name: str", "name: str, twice: int")
    write(job, job_yaml=wider, steps_py="def pick(n): return n")
    with pytest.raises(TidemillError, match=r"does not hold n\.twice as int"):
        rebuild(job, embedded)
    full(job, embedded, snapshot(2), "1")
    assert table(job, embedded)[1] == {"id": 1, "name": "name 1", "twice": 2}
    with pytest.raises(TidemillError, match="the key of source n has changed"):
        full(write(job, job_yaml=wider.replace("id: int", "id: str")), embedded, snapshot(2), "1")


def test_a_refused_snapshot_never_reaches_the_table(job, store, snapshot, tmp_path):
    full(job, store.location, snapshot(20), "1")
    other = write(tmp_path / "other", n_csv="id,name\n1,wrong\n2,wrong\n99,wrong\n")
    with pytest.raises(TidemillError, match="would delete"):
        full(job, store.location, other, "1000")
    with Worker(load_job(job), store) as worker:
        worker.upsert("n", {"id": 2, "name": "streamed"}, position=5)
    rebuild(job, store.location)
    names = {key: row["name"] for key, row in table(job, store.location).items()}
    assert names == {n: f"name {n}" for n in range(20)} | {2: "streamed"}
    with pytest.raises(TidemillError, match="would delete 3 of"):
        full(job, store.location, write(other, n_csv=_rows(set(range(20)) - {1, 3, 4})), "2")


def _rows(keys):
    return "id,name\n" + "".join(f"{key},x\n" for key in keys)


def test_streamed_rows_do_not_hide_a_repeated_key(job, store, tmp_path):
    with Worker(load_job(job), store) as worker:
        worker.upsert("n", {"id": 2, "name": "streamed"}, position=5)
    with pytest.raises(TidemillError, match="two different rows have id=1"):
        full(job, store.location, write(tmp_path / "twice", n_csv="id,name\n1,a\n1,b\n"), "1")


def test_a_failed_dump_of_a_wider_job_revives_no_old_change(job, store, snapshot, tmp_path):
    full(job, store.location, snapshot(2), "10")
    write(job, job_yaml=JOB.replace("name: str}}}", "name: str, twice: int}}}"))
    with pytest.raises(TidemillError, match="not a valid int"):
        full(job, store.location, write(tmp_path / "bad", n_csv="id,name,twice\n1,a,x\n"), "11")
    rebuild(write(job, job_yaml=JOB), store.location)
    with Worker(load_job(job), store) as worker:
        worker.upsert("n", {"id": 7, "name": "deleted since"}, position=5)
    assert sorted(table(job, store.location)) == [0, 1]
