"""Declared foreign keys, against SQLite's own."""

import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.helpers import append, full, mirroring, stream, table, write
from tests.support.shop import write_lines
from tidemill import TidemillError, load_job
from tidemill.core.writer import Writer
from tidemill.model.change import upsert, version
from tidemill.model.settings import Tuning
from tidemill.state.rows import RowCodec
from tidemill.stores.memory import MemoryStore

FIELDS = {"a": "id", "b": "id, a_id", "c": "id, b_id", "d": "id, a_id"}
SCHEMA = """
pragma foreign_keys = on;
create table a (id primary key);
create table b (id primary key, a_id references a on delete cascade);
create table c (id primary key, b_id references b on delete cascade);
create table d (id primary key, a_id references a on delete set null);
"""
KEYS = {
    "b": {"foreign_keys": [{"by": "a_id", "source": "a"}]},
    "c": {"foreign_keys": [{"by": "b_id", "source": "b"}]},
    "d": {"foreign_keys": [{"by": "a_id", "source": "a", "on_delete": "set_null"}]},
}


def history(job, dice, names):
    """Return what a binlog would hold, as a list of changes for each statement, and the end."""
    log = []
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.executescript(SCHEMA)
        for offset in range(60):
            source, at = job.sources[name := dice.choice(names)], (1, offset, 0)
            row = {field: dice.randint(1, 3) for field in source.types}
            if dice.random() < 0.3:
                db.execute(f"delete from {name} where id = :id", row)
                log.append(job.deletion(source, row, job.upstreams[""], at))
                continue
            last, marks = [*row][-1], ", ".join(f":{field}" for field in row)
            try:
                update = f"on conflict do update set {last} = :{last}"
                db.execute(f"insert into {name} values ({marks}) {update}", row)
            except sqlite3.IntegrityError:
                continue
            log.append([upsert(source, row, version(0, at))])
        return log, {name: sorted(db.execute(f"select * from {name}")) for name in FIELDS}


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_children_follow_their_parents(tmp_path, is_shuffled):
    """In order for any depth, and in any order for one level."""
    keys = KEYS | {"c": {}} if is_shuffled else KEYS
    job = load_job(mirroring(tmp_path, FIELDS, options=keys))
    for seed in range(25):
        dice = random.Random(seed)
        log, expected = history(job, dice, "abd" if is_shuffled else "abcd")
        if is_shuffled:
            dice.shuffle(log := log + dice.sample(log, 10))
        with closing(Writer(job, store := MemoryStore(), Tuning())) as writer:
            writer.state.join()
            while log:
                batch, log = log[: (size := dice.randint(1, 8))], log[size:]
                writer.apply(change for changes in batch for change in changes)
        rows = {name: RowCodec(job.tables[f"{name}_copy"]).export(store) for name in FIELDS}
        assert {n: sorted(tuple(r.values()) for r in rows[n]) for n in rows} == expected, seed


def message(table, offset, before=None, after=None):
    source = {"table": table, "file": "log.1", "pos": offset}
    return {"op": "u" if after else "d", "before": before, "after": after, "source": source}


def test_a_snapshot_gets_the_cascades_that_came_after_it(embedded, tmp_path):
    job = mirroring(tmp_path, {"a": "id", "b": "id, a_id"}, options=KEYS)
    stream(job, embedded, write_lines(tmp_path / "log", [message("a", 50, {"id": 1})]))
    rows = write(tmp_path / "rows", a_csv="id\n1\n2\n", b_csv="id,a_id\n1,1\n2,2\n")
    full(job, embedded, rows, "log.1:9")
    assert list(table(job, embedded, "b_copy")) == [2]


def test_a_parent_with_a_new_key_keeps_its_children(embedded, tmp_path):
    job = mirroring(tmp_path, {"a": "id", "b": "id, a_id"}, options=KEYS)
    log = [message("b", 1, after={"id": 1, "a_id": 1}), message("a", 2, {"id": 1}, {"id": 2})]
    stream(job, embedded, write_lines(tmp_path / "log", log))
    assert table(job, embedded, "b_copy") == {1: {"id": 1, "a_id": 2}}


def test_a_cascade_that_went_too_far_for_a_late_change_stops_the_stream(embedded, tmp_path):
    job, path = mirroring(tmp_path, FIELDS, options=KEYS), tmp_path / "log"
    append(path, [message("b", 1, after={"id": 1, "a_id": 1}), message("a", 9, {"id": 1})])
    stream(job, embedded, path)
    append(path, [message("b", 5, after={"id": 1, "a_id": 2})])
    with pytest.raises(TidemillError, match="b id=1 had left its parent"):
        stream(job, embedded, path)
