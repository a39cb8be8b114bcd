import threading
import time
from contextlib import closing

import psycopg
import pytest

from tests.support.helpers import (
    copying,
    driver,
    eventually,
    full,
    run,
    status,
    stream,
    streaming,
    table,
    write,
)
from tests.support.upstream import Postgres
from tidemill import TidemillError
from tidemill.core.source import feed_class
from tidemill.runtime import passes
from tidemill.testing import check_source

pytestmark = pytest.mark.services
FIELDS, LSN = "{id: int, n: int, big: str}", "versions: lsn"
BIG = "(select string_agg(md5(n::text), '') from generate_series(1, 500) n)"
"""It does not compress, and so is stored out of line."""
PARTITIONED = """
create table t (id int primary key, n int, big text) partition by range (id);
create table t_1 partition of t for values from (0) to (10);
create table t_2 (big text, id int not null, n int);
alter table t attach partition t_2 for values from (10) to (20);
insert into t values (1, 1, ''), (11, 1, '')
"""


@pytest.fixture
def db():
    with closing(Postgres()) as database:
        yield database


@pytest.fixture
def job(db, embedded, tmp_path):
    db(f"create table t (id int primary key, n int, big text); insert into t values (1, 1, {BIG})")
    job = copying(tmp_path / "job", FIELDS, source="on_truncate: delete", top=LSN)
    full(job, embedded, db.url, processes=1)
    return job


def follows(db, job, location):
    stream(job, location, db.url, processes=1)
    return is_equal(db, job, location)


def is_equal(db, job, location):
    found = {tuple(row.values()) for row in table(job, location).values()}
    return found == set(db("select id, n, big from t"))


def test_the_laws(db):
    db("create table item (id int primary key, name text)")
    put = (
        "insert into item values (%(id)s, %(name)s) on conflict (id) do update set name = %(name)s"
    )
    delete = "delete from item where id = %(id)s"
    check_source(db.url, lambda row: db(put, row), lambda row: db(delete, row))


@pytest.mark.parametrize("identity", ["default", "full"])
def test_large_values_new_keys_and_truncates(db, job, embedded, identity):
    db(f"alter table t replica identity {identity}")
    for script in (
        "update t set n = 2",
        "update t set id = 2; update t set n = 3",
        "update t set id = 3; update t set id = 4, n = 4; insert into t values (2, 2, null)",
        "alter table t add other int, alter n type bigint; update t set n = 1::bigint << 40",
        "insert into t values (7, 7); truncate t; insert into t values (8, 8); delete from t",
    ):
        db(script)
        assert follows(db, job, embedded), script


def test_partitions_come_and_rows_move_between_them(db, embedded, tmp_path):
    db(PARTITIONED)
    full(job := copying(tmp_path, FIELDS, source="on_truncate: delete", top=LSN), embedded, db.url)
    db("create table t_3 partition of t for values from (20) to (30)")
    db("update t set id = id + 12 where id = 11; update t set id = 15, n = 2 where id = 1")
    assert follows(db, job, embedded)
    db("truncate t; insert into t values (2, 2, 'x')")
    assert follows(db, job, embedded)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("truncate t_1", "a partition of public.t was truncated"),
        ("alter table t detach partition t_1", "has lost a partition"),
        (
            "create table u as select 25 id, 1 n, '' big; alter table u alter id set not null;"
            "commit; alter table t attach partition u for values from (20) to (30)",
            "has had a table attached",
        ),
        ("alter table t drop n, add n int default 5", "public.t.n has been replaced"),
        ("alter table t alter big type varchar(1)", "changed from text to varchar"),
        ("alter publication tidemill_copy drop table t", "is not wholly in the publication"),
        (
            "alter publication tidemill_copy drop table t; commit;"
            "alter publication tidemill_copy add table t",
            "left the publication and joined it again",
        ),
        (
            "alter table t detach partition t_1; commit;alter table t attach partition t_1 default",
            "detached and attached again",
        ),
        ("select pg_drop_replication_slot('{slot}'); update t set n = 9", "is lost"),
        (
            "update t set n = 9; commit;"
            "select pg_replication_slot_advance('{slot}', pg_current_wal_lsn())",
            "has passed changes that were never written",
        ),
    ],
)
def test_what_the_log_omits_stops_the_stream_until_a_dump(db, embedded, tmp_path, script, message):
    db(PARTITIONED)
    full(job := copying(tmp_path, FIELDS, top=LSN), embedded, db.url, processes=1)
    for statement in script.format(slot=db.slots()[0]).split("commit;"):
        db(statement)
    with pytest.raises(TidemillError, match=message):
        stream(job, embedded, db.url, processes=1)
    full(job, embedded, db.url, allow_deletes=True, processes=1)
    db("update t set n = n + 1")
    assert follows(db, job, embedded)


def test_a_transaction_that_is_open_as_a_dump_begins(db, job, embedded):
    with psycopg.connect(db.url) as open:
        open.execute("update t set n = 2")
        (timer := threading.Timer(1.5, open.commit)).start()
        full(job, embedded, db.url, processes=1)
        timer.join()
    assert follows(db, job, embedded)


def test_a_key_that_a_delete_would_not_log_is_refused_before_it_is_published(
    db, embedded, tmp_path
):
    db("create table t (id int unique, n int, big text); insert into t values (1)")
    with pytest.raises(TidemillError, match="run ALTER TABLE t REPLICA IDENTITY FULL"):
        full(copying(tmp_path, FIELDS, top=LSN), embedded, db.url)
    db("update t set n = 1")
    assert db.slots() == []


def test_other_tables_wal_is_let_go_and_a_lost_connection_loses_nothing(db, job, embedded):
    with streaming(job, embedded, db.url) as process:
        db("create table other as select generate_series(1, 50000)")
        [(end,)] = db("select pg_current_wal_lsn()")
        eventually(lambda: db.slots(f"confirmed_flush_lsn >= '{end}'") == [True])
        db.slots("pg_terminate_backend(active_pid)")
        db("update t set n = 5")
        eventually(lambda: is_equal(db, job, embedded) or process.poll())
        assert (process.poll(), status(job, embedded).problems) == (None, [])


def test_nothing_is_confirmed_before_it_is_written(db, job, embedded):
    before = db.slots("confirmed_flush_lsn")
    db("update t set n = 2; insert into t values (2, 1)")
    with driver(job, embedded) as each:
        input = each.input(db.url, until_idle=True)
        with closing(feed_class(input)(input, each.state)) as feed:
            assert sum(len(batch.changes) for batch in iter(lambda: feed.poll(1), None)) == 2
    assert db.slots("confirmed_flush_lsn") == before
    assert follows(db, job, embedded)


def test_the_slot_waits_for_a_dump_that_adds_a_field(db, job, embedded, tmp_path):
    db("alter table t add other int")
    wider = copying(tmp_path / "wider", FIELDS.replace("}", ", other: int}"), top=LSN)

    def change_meanwhile(stage, *progress):
        if stage == "count" and not changed:
            changed.append(db("update t set n = 7, other = 7"))
            eventually(lambda: is_equal(db, job, embedded))
            time.sleep(1.5)  # in which the stream would confirm it

    changed = []
    with streaming(job, embedded, db.url), driver(wider, embedded, processes=1) as each:
        each.show = change_meanwhile
        passes.full(each, db.url)
        eventually(lambda: table(wider, embedded)[1]["other"] == 7)


def test_with_debezium_no_slot_is_made_and_what_would_differ_is_refused(db, embedded, tmp_path):
    db("create table t (id int primary key, v numeric[])")
    conf = write(tmp_path, conf_yaml="postgresql: {slot: false}") / "conf.yaml"
    site = "--store", embedded, "--conf", conf, "--input", db.url
    job = copying(tmp_path, "{id: int, v: json}", top=LSN)
    assert "public.t.v is numeric[]: Debezium spells" in run("full", job, *site, status=1).stderr
    run("full", copying(tmp_path, "{id: int}", top=LSN), *site)
    assert db.slots() == []


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("alter type e rename value 'a' to 'z'", "a value of an enum renamed"),
        ("alter table t alter n type numeric", "has changed from numeric"),
        ("alter publication tidemill_copy set table t (id, n)", "left the publication|not wholly"),
    ],
)
def test_what_would_respell_or_hide_a_column_stops_the_stream(
    db, embedded, tmp_path, statement, message
):
    db("create type e as enum ('a'); create table t (id int primary key, v e, n numeric(9, 2))")
    job = copying(tmp_path, "{id: int, v: str, n: decimal}", top=LSN)
    full(job, embedded, db.url, processes=1)
    db("alter type e add value 'b'")
    stream(job, embedded, db.url, processes=1)
    db(statement)
    with pytest.raises(TidemillError, match=message):
        stream(job, embedded, db.url, processes=1)
