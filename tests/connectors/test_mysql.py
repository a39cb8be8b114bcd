import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.helpers import (
    CATALOG,
    copying,
    eventually,
    full,
    mirroring,
    run,
    running,
    stream,
    table,
    write,
    wrong,
)
from tests.support.shop import Shop
from tests.support.upstream import MARIADB, MYSQL_8, MYSQL_9, Database
from tidemill import TidemillError, load_job, open_store
from tidemill.connectors.mysql.alters import is_wider_type
from tidemill.core.feed import Input
from tidemill.core.source import feed_class
from tidemill.formats.statements import effect
from tidemill.state.state import State

services, slow, alone = pytest.mark.services, pytest.mark.slow, pytest.mark.alone


@pytest.fixture(params=[MYSQL_8, *(pytest.param(p, marks=slow) for p in (MARIADB, MYSQL_9))])
def db(request):
    with closing(Database(request.param)) as database:
        yield database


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
            run("full", *site, "--allow-deletes")  # the stream may be far behind the few sellers
            stop.set()
            trader.join()
            expected = shop.expected()
            eventually(lambda: not wrong(hbase, expected))
    finally:
        stop.set()
    assert shop.events > 300


@services
def test_key_ranges_miss_no_row(db, embedded, tmp_path):
    db("create table t (a enum('z','a'), b varchar(9), primary key (a, b))")
    keys = [(a, b) for a in "za" for b in ("it's", "100%", "\\")]
    for key in keys:
        db("insert into t values (%s, %s)", key)
    job = copying(tmp_path, "{a: str, b: str}", "[a, b]")
    full(job, embedded, db.url, task_rows=2)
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
@alone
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
        (
            [
                "create view w as select * from t",
                "set binlog_format = statement",
                "update w set n = 7",
            ],
            "went through a view",
        ),
        (["truncate t", "insert into t values (1, 7, 0)"], "t was truncated"),
    ],
)
@alone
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
@alone
def test_a_failover_stops_the_stream_until_a_new_epoch(db, job, embedded, failover):
    db("update t set n = 11")
    is_renamed = db.port != MARIADB  # whose servers are told apart by an id that cannot be set
    db("reset binary logs and gtids" if is_renamed else failover)
    with pytest.raises(TidemillError, match="set `epoch: 1`"):
        stream(job, embedded, db.url)
    write(job, job_yaml=(job / "job.yaml").read_text() + "epoch: 1\n")
    full(job, embedded, db.url)
    db("update t set n = n + 1")
    stream(job, embedded, db.url)
    assert table(job, embedded) == {1: {"id": 1, "n": 12}}


@services
@alone
def test_a_lost_connection_loses_nothing(db, job, embedded):
    def replicas():
        return {row[0] for row in db("show processlist") if row[4].startswith("Binlog Dump")}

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
    db(f"insert into t values {', '.join(f'({id}, 0, 0, space(100000))' for id in range(2, 302))}")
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


def rows(db):
    return {id: {"id": id, "n": n} for id, n in db("select id, n from t")}


XA = "xa start 'x', 'y'; update t set n = {}; xa end 'x', 'y'; xa prepare 'x', 'y'; xa {} 'x', 'y'"
GHOST = (
    "create table _t_gho like t; alter table _t_gho modify n {}; "
    "insert into _t_gho select * from t; rename table t to _t_del, _t_gho to t; drop table _t_del"
)
HARMLESS = {
    "undone XA": XA.format(666, "rollback"),
    "committed XA": XA.format(11, "commit"),
    "a wider column": "alter table t modify n bigint, add x int; update t set n = 1 << 40",
    "a swap as by gh-ost": GHOST.format("bigint") + "; update t set n = 1 << 40",
    "bad text in an undeclared column": "alter table t add note varchar(9) charset latin1;"
    "update t set n = 2, note = convert(x'c381' using latin1)",
    "another table": "create table u (id int, p point, e enum('é') charset utf16);"
    "set session binlog_format = statement; insert into u values (1, null, 1); drop table u;"
    "set session binlog_format = row",
    "an undeclared column of 20 MB": "alter table t add big longtext;"
    "update t set n = 3, big = space(10000000); update t set n = 4",
}
ON_MYSQL = {
    "compression": "set binlog_transaction_compression = on; alter table t add pad text;"
    "begin; insert into t values (2, 2, 0, space(999)); update t set n = 5; commit",
    "partial JSON elsewhere": "alter table t add j json; "
    "update t set j = json_array(1, space(200));"
    "set binlog_row_value_options = partial_json; update t set n = 5, j = json_set(j, '$[0]', 2)",
}
ON_MARIADB = {
    "compression": "set global log_bin_compress = on; alter table t add pad text comment"
    f" '{' ' * 300}'; update t set n = 5, pad = space(999); set global log_bin_compress = off"
}
ON_MYSQL_9 = {
    "a vector": "alter table t add v vector(2) first, add s text;"
    "update t set n = 6, v = string_to_vector('[1,2]'), s = 'a'"
}


@services
def test_what_does_not_stop_the_stream(db, tmp_path):
    own = {MARIADB: ON_MARIADB, MYSQL_8: ON_MYSQL, MYSQL_9: ON_MYSQL | ON_MYSQL_9}[db.port]
    job = copying(tmp_path, "{id: int, n: int}")
    for name, script in (HARMLESS | own).items():
        db("drop table if exists t")
        db("create table t (id int primary key, n int, other int)")
        db("insert into t values (1, 10, 0)")
        full(job, store := str(tmp_path / name), db.url, processes=1)
        for statement in script.split(";"):
            db(statement)
        db("insert into t (id, n) values (9, 9)")
        stream(job, store, db.url, processes=1)
        assert table(job, store) == rows(db), name


@services
def test_an_xa_transaction_that_spans_two_runs(db, job, embedded):
    *prepare, commit = XA.format(11, "commit").split(";")
    for statement in prepare:
        db(statement)
    stream(job, embedded, db.url)
    assert table(job, embedded)[1]["n"] == 10
    db(commit)
    stream(job, embedded, db.url)
    assert table(job, embedded)[1]["n"] == 11


@services
@pytest.mark.parametrize("script", ["alter table t modify n tinyint", GHOST.format("tinyint")])
def test_a_narrower_column_stops_the_stream(db, job, embedded, script):
    for statement in script.split(";"):
        db(statement)
    with pytest.raises(TidemillError, match="may have changed t without logging its rows"):
        stream(job, embedded, db.url)


@services
def test_a_partly_logged_json_field_stops_the_stream(embedded, tmp_path):
    job = copying(tmp_path, "{id: int, j: json}")
    with closing(Database(MYSQL_8)) as db:
        db("create table t (id int primary key, j json)")
        db("insert into t values (1, json_array(1, space(200)))")
        full(job, embedded, db.url)
        db("set binlog_row_value_options = partial_json")
        db("update t set j = json_set(j, '$[0]', 2)")
        with pytest.raises(TidemillError, match="only a part of j was logged"):
            stream(job, embedded, db.url)


@services
def test_a_row_at_the_limit_streams(db, embedded, tmp_path):
    db("create table t (id int primary key, v longblob)")
    full(job := copying(tmp_path, "{id: int, v: bytes}"), embedded, db.url)
    db("insert into t values (1, space(8000000))")
    db("update t set v = repeat('x', 8300000)")
    stream(job, embedded, db.url)
    assert table(job, embedded)[1]["v"] == b"x" * 8_300_000


@services
@alone
def test_a_snapshot_waits_for_a_commit_that_is_logged_and_not_yet_visible(embedded, tmp_path):
    job = copying(tmp_path, "{id: int, n: int}")
    with closing(Database(MYSQL_8)) as db, closing(Database(MYSQL_8)) as other:
        db("create table t (id int primary key, n int)")
        db("set global sync_binlog = 1, global binlog_group_commit_sync_delay = 1000000")
        try:
            with ThreadPoolExecutor() as pool:
                pool.submit(db, "insert into t values (1, 1)")
                eventually(lambda: "commit" in str(other("show processlist")))
                full(job, embedded, db.url, processes=1)
        finally:
            db("set global sync_binlog = 0, global binlog_group_commit_sync_delay = 0")
        stream(job, embedded, db.url)
    assert list(table(job, embedded)) == [1]


@services
@alone
def test_a_replica_that_logs_nothing_is_refused(embedded, tmp_path):
    with closing(Database(MARIADB)) as db:
        db("create table t (id int primary key)")
        db("change master to master_host = '127.0.0.1', master_port = 3308")  # and never started
        try:
            with pytest.raises(TidemillError, match="set log_slave_updates to ON"):
                full(copying(tmp_path, "{id: int}"), embedded, db.url)
        finally:
            db("reset slave all")


TREE = """
create table shop (id int primary key, name text);
create table t (id int primary key, shop_id int, n int,
  foreign key (shop_id) references shop (id) on delete cascade on update cascade);
create table line (t_id int, n int, primary key (t_id, n),
  foreign key (t_id) references t (id) on delete cascade on update cascade);
create table note (id int primary key, t_id int,
  foreign key (t_id) references t (id) on delete set null on update cascade);
insert into shop values (1, ''), (2, ''), (3, '');
insert into t values (1, 1, 0), (2, 1, 0), (3, 2, 0), (4, 3, 0);
insert into line values (1, 1), (2, 1), (3, 1), (3, 2), (4, 1);
insert into note values (1, 1), (2, 3)
"""
TREE_FIELDS = {"t": "id, shop_id, n", "line": "t_id, n", "note": "id, t_id"}


@services
def test_foreign_keys_cascade(db, embedded, tmp_path):
    job = mirroring(tmp_path, TREE_FIELDS, keys={"line": "[t_id, n]"})
    for statement in TREE.split(";"):
        db(statement)
    full(job, embedded, db.url)
    for script in (
        "update t set shop_id = 2 where id = 2; delete from shop where id = 1",
        "update t set id = 30 where id = 3; update shop set id = 20 where id = 2",
        "delete from shop where id = 3; insert into t values (4, 20, 1)",
        "set foreign_key_checks = 0; delete from t where id = 2; set foreign_key_checks = 1",
        "update t set id = 31 where id = 30; delete from shop",
    ):
        for statement in script.split(";"):
            db(statement)
        stream(job, embedded, db.url, processes=1)
        for name, fields in TREE_FIELDS.items():
            found = {tuple(row.values()) for row in table(job, embedded, f"{name}_copy").values()}
            assert found == set(db(f"select {fields} from {name}")), (script, name)


def family(db, folder, key="int primary key", child="int"):
    db(f"create table p (id {key})")
    db(
        f"create table t (id int primary key, p_id {child},"
        " constraint f foreign key (p_id) references p (id) on delete cascade)"
    )
    return copying(folder, f"{{id: int, p_id: {'int' if child == 'int' else 'str'}}}")


@services
def test_cascades_for_a_user_who_may_only_read_and_a_parent_key_that_is_null(embedded, tmp_path):
    with closing(Database(MARIADB)) as db:
        job, user = family(db, tmp_path, "int unique"), f"{db.name}@localhost"
        db("insert into p values (1), (2), (null)")
        db("insert into t values (1, 1), (2, 2)")
        db(f"grant replication slave, replication client on *.* to {user} identified by ''")
        db(f"grant select on {db.name}.* to {user}")
        full(job, embedded, url := db.url.replace("root", db.name))
        db("delete from p where id = 1 or id is null")
        stream(job, embedded, url)
        db(f"drop user {user}")
    assert list(table(job, embedded)) == [2]


@services
@pytest.mark.parametrize("change", ["rename table p to q", "alter table t drop foreign key f"])
@pytest.mark.parametrize("is_behind", [True, False])
def test_a_delete_is_never_taken_by_the_keys_of_a_later_day(embedded, tmp_path, change, is_behind):
    with closing(Database(MYSQL_8)) as db:
        job = family(db, tmp_path)
        db("insert into p values (1), (2)")
        db("insert into t values (1, 1), (2, 2)")
        full(job, embedded, db.url, processes=1)
        if is_behind:
            db("delete from p where id = 1")
            db(change)
            with pytest.raises(TidemillError, match="the foreign keys of t have changed since"):
                stream(job, embedded, db.url, processes=1)
        else:
            db(change)
            db(f"delete from {'q' if 'rename' in change else 'p'} where id = 1")
            stream(job, embedded, db.url, processes=1)
            assert {(id,) for id in table(job, embedded)} == set(db("select id from t"))


@services
def test_a_child_that_spells_its_parent_otherwise_is_warned_of(embedded, tmp_path, caplog):
    with closing(Database(MYSQL_8)) as db:
        job = family(db, tmp_path, "char(2) primary key", "char(2)")
        db("insert into p values ('no')")
        for id, spelling in (1, "no"), (2, "NO"):
            db("insert into t values (%s, %s)", (id, spelling))
            full(job, embedded, db.url, processes=1)
            assert ("in another letter case" in caplog.text) == (spelling == "NO")


@services
def test_a_shard_whose_database_is_dropped_stops_the_stream(embedded, tmp_path):
    with closing(Database(MYSQL_8)) as db:
        job = copying(tmp_path, "{id: int}", source=f'table: "{db.name}*.t"')
        db("create table t (id int primary key)")
        db(f"create database {db.name}_2")
        db(f"create table {db.name}_2.t (id int primary key) select 2 as id")
        full(job, embedded, db.url, processes=1)
        db(f"drop database {db.name}_2")
        with pytest.raises(TidemillError, match="`drop database` may have changed t"):
            stream(job, embedded, db.url, processes=1)


@services
def test_a_system_versioned_table_is_refused(embedded, tmp_path):
    with closing(Database(MARIADB)) as db:
        db("create table t (id int primary key) with system versioning")
        with pytest.raises(TidemillError, match="is system-versioned"):
            full(copying(tmp_path, "{id: int}"), embedded, db.url)


@services
def test_a_key_of_64_bits_is_paged_exactly(db, embedded, tmp_path):
    db("create table t (id bit(64) primary key)")
    db(f"insert into t values {', '.join(f'({(1 << 60) + n})' for n in range(30))}")
    full(job := copying(tmp_path, "{id: int}"), embedded, db.url, processes=1)
    assert len(table(job, embedded)) == 30


@services
def test_a_cascade_stays_within_its_shard(embedded, tmp_path):
    options = {name: {"table": f"{name}_*"} for name in "ab"}
    job = mirroring(tmp_path, {"a": "id", "b": "id, a_id"}, options=options)
    with closing(Database(MYSQL_8)) as db:
        for n in 0, 1:
            key = f"foreign key (a_id) references a_{n} (id) on delete cascade"
            db(f"create table a_{n} (id int primary key)")
            db(f"create table b_{n} (id int primary key, a_id int, {key})")
        db("insert into a_0 values (1), (2)")
        db("insert into b_0 values (1, 1), (2, 2)")
        full(job, embedded, db.url)
        db("insert into a_1 values (1)")
        db("insert into b_1 values (1, 1)")
        db("delete from a_0")
        stream(job, embedded, db.url)
    assert list(table(job, embedded, "b_copy")) == [1]


@services
@pytest.mark.parametrize("db", [MARIADB], indirect=True)
def test_rows_that_are_logged_and_rolled_back_stop_the_stream(db, job, embedded):
    db("create table plain (id int) engine myisam")
    script = (
        "begin; update t set n = 1; savepoint s; update t set n = 666; insert into plain values (1)"
    )
    for statement in *script.split(";"), "rollback to s", "commit":
        db(statement)
    with pytest.raises(TidemillError, match="logged and then rolled back"):
        stream(job, embedded, db.url)


@services
def test_a_stream_refuses_another_database_of_the_server(db, job, embedded):
    with closing(Database(db.port)) as staging:
        staging("create table t (id int primary key, n int)")
        with pytest.raises(TidemillError, match=f"the last dump was of {db.name}"):
            stream(job, embedded, staging.url)


@services
def test_a_cascade_that_cannot_be_followed_stops_the_stream(embedded, tmp_path):
    job = mirroring(tmp_path, {"line": "t_id, n"}, keys={"line": "[t_id, n]"})
    with closing(Database(MYSQL_8)) as db:
        for statement in TREE.split(";"):
            db(statement)
        full(job, embedded, db.url)
        db("delete from shop where id = 1")
        with pytest.raises(TidemillError, match="through t, so declare that as a source"):
            stream(job, embedded, db.url)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("int(11) not null", "BIGINT NOT NULL DEFAULT 0", True),
        ("int not null auto_increment", "bigint not null auto_increment", True),
        ("int not null", "bigint not null auto_increment", False),
        ("int unsigned", "bigint", True),
        ("int unsigned", "int", False),
        ("int", "bigint unsigned", False),
        ("int", "int not null", False),
        ("varchar(9)", "varchar(10) character set utf8mb4", True),
        ("varchar(9)", "varchar(10) charset latin1", False),
        ("varchar(99)", "tinytext", False),
        ("varchar(9)", "char(20)", False),
        ("text", "mediumtext", True),
        ("decimal(9,2)", "decimal(12, 2)", True),
        ("decimal(9,2)", "decimal(12,3)", False),
        ("datetime", "datetime(3)", True),
        ("datetime", "timestamp", False),
        ("enum('a','b')", "enum('a', 'b', 'c,)')", True),
        ("enum('a','b')", "enum('a', 'B')", False),
        ("float", "double", False),
    ],
)
def test_what_widens_a_column(old, new, expected):
    assert is_wider_type(old, new) == expected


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
        ("ALTER TABLE item ADD converted_at DATE, ADD partition_no INT", "none"),
        ("ALTER TABLE item RENAME keyring", "unknown"),
        ("ALTER TABLE item ADD SYSTEM VERSIONING", "unknown"),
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
