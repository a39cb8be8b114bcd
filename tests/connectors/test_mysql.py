import threading
import time
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from tests.support.helpers import (
    CATALOG,
    copying,
    eventually,
    full,
    run,
    running,
    stream,
    table,
    write,
    wrong,
)
from tests.support.shop import Shop
from tests.support.upstream import Database
from tidemill import TidemillError, load_job, open_store
from tidemill.connectors.mysql import snapshot
from tidemill.connectors.mysql.statements import effect
from tidemill.core.feed import Input
from tidemill.core.source import feed_class
from tidemill.state.state import State

services = pytest.mark.services
# The column, the field's type, a literal, and the value that it must give.
VALUES = [
    ("bigint unsigned", "int", "18446744073709551615", 2**64 - 1),
    ("tinyint", "int", "-128", -128),
    ("decimal(12,4)", "decimal", "-0.188", Decimal("-0.1880")),
    ("decimal(40,20)", "str", "0.00000000000000000012", "0.00000000000000000012"),
    ("float", "float", "1.1", 1.1),
    ("float", "float", "16777216", 16777216.0),
    ("double", "float", "0.1e0 + 0.2e0", 0.30000000000000004),
    ("bit(1)", "bool", "1", True),
    ("bit(10)", "int", "513", 513),
    ("varchar(9) charset latin1", "str", "'crème €'", "crème €"),
    ("text", "str", "'茶 😀'", "茶 😀"),
    ("binary(4)", "bytes", "x'ff01'", b"\xff\x01\0\0"),
    ("blob", "bytes", "'abc'", b"abc"),
    ("enum('b','a')", "str", "'a'", "a"),
    ("set('z','y','x')", "str", "'x,z'", "z,x"),
    ("set('z')", "str", "''", ""),
    ("date", "date", "'2020-07-17'", date(2020, 7, 17)),
    ("date", "date", "'0000-00-00'", None),
    (
        "datetime(3)",
        "timestamp",
        "'2020-07-17 10:00:00.5'",
        datetime(2020, 7, 17, 10, 0, 0, 500000, UTC),
    ),
    ("timestamp null", "timestamp", "'2020-07-17 12:00:00'", datetime(2020, 7, 17, 10, tzinfo=UTC)),
    ("timestamp null", "timestamp", "'0000-00-00'", None),
    ("time(1)", "str", "'100:02:03.5'", "100:02:03.5"),
    ("time", "str", "'-01:02:03'", "-01:02:03"),
    ("year", "int", "2020", 2020),
    ("json", "json", """'{"b": [1.5, "é"], "a": null}'""", {"a": None, "b": [1.5, "é"]}),
]


@pytest.fixture
def db():
    database = Database()
    yield database
    database.connection.close()


@pytest.fixture
def job(db, embedded, tmp_path):
    db("create table t (id int primary key, n int, other int)")
    db("insert into t values (1, 10, 0)")
    job = copying(tmp_path, "{id: int, n: int}")
    full(job, embedded, db.url)
    return job


@services
def test_a_database_that_is_written_to_all_along(db, hbase):
    shop, stop = Shop(2000), threading.Event()
    db.load(shop)

    def trade():
        while not stop.wait(0.01):
            db("begin")
            for _ in range(3):
                db.apply(shop.change())
            db("commit")

    site = CATALOG, "--store", hbase, "--input", db.url
    (trader := threading.Thread(target=trade)).start()
    try:
        run("full", *site)
        with running("stream", *site) as victim:
            time.sleep(3)
            victim.kill()
        with running("stream", *site, "--on", "beam"):
            run("full", *site)
            stop.set()
            trader.join()
            expected = shop.expected()
            eventually(lambda: not wrong(hbase, expected))
    finally:
        stop.set()
    assert shop.events > 300


@services
def test_every_column_type_is_the_same_in_snapshot_and_binlog(db, embedded, tmp_path):
    db("set time_zone = '+02:00', sql_mode = ''")
    columns = ", ".join(f"c{n} {value[0]}" for n, value in enumerate(VALUES))
    db(f"create table t (ID int primary key, {columns})")
    fields = ", ".join(f"c{n}: {value[1]}" for n, value in enumerate(VALUES))
    job, literals = copying(tmp_path, f"{{id: int, {fields}}}"), ", ".join(v[2] for v in VALUES)
    db(f"insert into t values (1, {literals})")
    full(job, embedded, db.url)
    db(f"insert into t values (2, {literals})")
    stream(job, embedded, db.url)
    rows = table(job, embedded)
    for key in 1, 2:
        pairs = zip(VALUES, list(rows[key].values())[1:], strict=True)
        assert [(value, found) for value, found in pairs if found != value[3]] == []


@services
def test_key_ranges_miss_no_row(db, embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "ROWS_PER_RANGE", 2)
    db("create table t (a enum('z','a'), b varchar(9), primary key (a, b))")
    keys = [(a, b) for a in "za" for b in ("it's", "100%", "\\")]
    for key in keys:
        db("insert into t values (%s, %s)", key)
    job = copying(tmp_path, "{a: str, b: str}", "[a, b]")
    full(job, embedded, db.url)
    assert sorted(table(job, embedded)) == sorted(keys)


@services
@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("format", "MIXED", "ROW"),
        ("row_image", "MINIMAL", "FULL"),
        ("row_metadata", "MINIMAL", "FULL"),
    ],
)
def test_a_wrong_setting_is_named(db, job, embedded, name, bad, good):
    db(f"set global binlog_{name} = {bad}")
    try:
        for command in full, stream:
            with pytest.raises(TidemillError, match=f"binlog_{name} is {bad}: set it to {good}"):
                command(job, embedded, db.url)
    finally:
        db(f"set global binlog_{name} = {good}")


@services
def test_harmless_alters_a_new_binlog_and_a_minimal_image(db, job, embedded):
    db("insert into t values (2, 20, 0)")
    db("alter table t add column extra int first, drop column other")
    db("flush binary logs")
    db("insert into t (id, n) values (3, 30)")
    db("set session binlog_row_image = minimal")
    db("delete from t where id = 1")
    db("update t set extra = 1")
    stream(job, embedded, db.url)
    assert table(job, embedded) == {2: {"id": 2, "n": 20}, 3: {"id": 3, "n": 30}}
    assert not stream(job, embedded, db.url)["changes"]


@services
@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["alter table t drop n, add n int default 7"], "`alter table` may have changed t"),
        (["set binlog_format = statement", "update t set n = 7"], "`update t` may have changed"),
        (["update t set n = 7", "flush binary logs", "purge"], "has purged binlog"),
        (["truncate t", "insert into t values (1, 7, 0)"], "t was truncated"),
    ],
)
def test_unseen_changes_stop_the_stream_until_the_next_dump(db, job, embedded, statements, message):
    for statement in statements:
        if statement == "purge":
            purge = f"purge binary logs to '{db('show binary logs')[-1][0]}'"
            eventually(lambda purge=purge: db(purge) or len(db("show binary logs")) == 1)
        else:
            db(statement)
    for _ in range(2):
        with pytest.raises(TidemillError, match=message):
            stream(job, embedded, db.url)
    full(job, embedded, db.url)
    db("set binlog_format = row")
    db("insert into t (id, n) values (2, 20)")
    stream(job, embedded, db.url)
    assert table(job, embedded) == {1: {"id": 1, "n": 7}, 2: {"id": 2, "n": 20}}


@services
@pytest.mark.parametrize("failover", ["reset master", "set global server_id = @@server_id + 1"])
def test_a_failover_stops_the_stream_until_a_new_epoch(db, job, embedded, failover):
    db("update t set n = 11")
    db(failover)
    with pytest.raises(TidemillError, match="set `epoch: 1`"):
        stream(job, embedded, db.url)
    write(job, job_yaml=(job / "job.yaml").read_text() + "epoch: 1\n")
    full(job, embedded, db.url)
    db("update t set n = n + 1")
    stream(job, embedded, db.url)
    assert table(job, embedded) == {1: {"id": 1, "n": 12}}


@services
def test_a_lost_connection_loses_nothing(db, job, embedded):
    def replicas():
        return {row[0] for row in db("show processlist") if row[4] == "Binlog Dump"}

    earlier = replicas()
    with running("stream", job, "--store", embedded, "--input", db.url) as process:
        [ours] = eventually(lambda: replicas() - earlier)
        db(f"kill {ours}")
        db("update t set n = 11")
        eventually(lambda: table(job, embedded)[1]["n"] == 11 or process.poll())
        assert process.poll() is None


@services
def test_a_reader_that_stalls_in_a_large_transaction_is_not_dropped(db, job, embedded):
    db("alter table t add filler mediumtext")
    db("insert into t select seq, 0, 0, repeat('x', 100000) from seq_2_to_301")
    db("set global net_write_timeout = 1")
    try:
        with open_store(embedded) as store:
            input = Input(db.url, until_idle=True)
            with closing(feed_class(input)(input, State(load_job(job), store))) as feed:
                changes = feed.poll(1).changes
                time.sleep(3)
                while batch := feed.poll(1000):
                    changes += batch.changes
    finally:
        db("set global net_write_timeout = default")
    assert len(changes) == 300


def test_a_password_in_the_url_is_refused_unseen(embedded):
    url = "mysql://me:hunter2@127.0.0.1:3307/shop"
    error = run("full", CATALOG, "--store", embedded, "--input", url, status=1).stderr
    assert "MYSQL_PWD" in error
    assert "hunter2" not in error


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("ALTER TABLE item ADD INDEX (price), MODIFY note TEXT COMMENT 'drop price'", "none"),
        ("ALTER TABLE other.item DROP price", "none"),
        ("ALTER TABLE items DROP price", "none"),
        ("CREATE TABLE item_new LIKE item", "none"),
        ("CREATE INDEX i ON item (price)", "none"),
        ("DROP DATABASE other", "none"),
        ("/* a tool */ truncate table `shop`.`item`", "truncate"),
        ("alter table item modify column `price` decimal(9,1)", "unknown"),
        ("ALTER TABLE item DROP PARTITION p1", "unknown"),
        ("RENAME TABLE item TO item_old, item_new TO item", "unknown"),
        ("DROP TABLE `item` /* generated by server */", "unknown"),
        ("DROP DATABASE shop", "unknown"),
        ("/*!40000 DROP DATABASE IF EXISTS `shop`*/", "unknown"),
        ("/*!50000 TRUNCATE item */", "truncate"),
        ("TRUNCATE Item", "unknown"),
        ("ALTER TABLE item ADD `a#b` INT, DROP`price`", "unknown"),
        ("""ALTER TABLE item COMMENT "it's", DROP price, COMMENT 'x'""", "unknown"),
    ],
)
def test_what_a_statement_means_for_a_source(statement, expected):
    assert effect(statement, "shop", "shop", "item", ["id", "price"]) == expected
