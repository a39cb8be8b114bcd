"""Whole jobs on real databases, while those are being written to."""

import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace

import pytest

from tests.support.helpers import (
    copying,
    driver,
    eventually,
    full,
    run,
    running,
    served,
    status,
    stream,
    streaming,
    table,
    write,
)
from tests.support.upstream import (
    MYSQL_8,
    MYSQL_9,
    POSTGRES,
    Database,
    Debezium,
    Postgres,
    database,
)
from tidemill import TidemillError, load_job
from tidemill.model.errors import Stopped
from tidemill.operations import status as statuses
from tidemill.runtime import passes
from tidemill.state.state import State
from tidemill.stores import open_store

pytestmark = pytest.mark.services
slow = pytest.mark.slow
JOB = """
name: orders
upstreams: {east: {}, west: {}, crm: {versions: lsn}}
sources:
  order:
    upstream: [east, west]
    table: orders_*
    key: id
    fields: {id: int, user_id: int, cents: int}
  user: {upstream: crm, table: users, key: id, fields: {id: int, name: str, notes: str}}
tables:
  wide: {row_per: order, fields: {id: int, user_id: int, cents: int, name: str, notes: int}}
chains:
  order:
    by: {use: lookup, input: order, source: user, by: user_id}
    named:
      use: compute
      input: [order, by]
      set: {name: "by and by['name']", notes: "by and len(by['notes'])"}
    save: {use: put, input: named, table: wide}
"""
NOTES = "(select string_agg(md5(n::text), '') from generate_series(1, 300) n)"
ORDERS, USERS = 2000, 100


class Shop:
    """Orders in two tables on each of two servers, and their users in PostgreSQL."""

    def __init__(self, stack):
        opened = Database(MYSQL_8), Database(MYSQL_9), Postgres()
        self.databases = dict(zip(("east", "west", "crm"), opened, strict=True))
        *self.shards, self.crm = (stack.enter_context(closing(each)) for each in opened)
        self.crm("create table users (id int primary key, name text, notes text)")
        self.crm(f"insert into users select n, 'u', {NOTES} from generate_series(1, {USERS}) n")
        for number, (db, name) in enumerate(
            (db, f"orders_{n}") for db in self.shards for n in "01"
        ):
            db(f"create table {name} (id int primary key, user_id int, cents int)")
            rows = (f"({id}, {id % USERS}, 0)" for id in range(number, ORDERS, 4))
            db(f"insert into {name} values {', '.join(rows)}")

    def trade(self, dice):
        id, user, n = dice.randrange(ORDERS), dice.randrange(USERS), dice.randrange(9999)
        db, name, other = self.shards[id % 4 // 2], f"orders_{id % 2}", f"orders_{1 - id % 2}"
        db("begin")
        for each in (name, other) if n % 3 == 0 else ():
            db(f"delete from {each} where id = {id}")
        if n % 3:
            db(f"update {name} set cents = {n}, user_id = {user} where id = {id}")
        elif n % 5:  # it comes back, in either table
            db(f"insert into {dice.choice((name, other))} values ({id}, {user}, {n})")
        db("commit")
        put = f"insert into users values ({user}, 'u{n}', {NOTES})"
        put += " on conflict (id) do update set name = excluded.name"
        self.crm(put if n % 9 else f"delete from users where id = {user}")

    def expected(self):
        users = {id: more for id, *more in self.crm("select id, name, length(notes) from users")}
        orders = (
            row for db in self.shards for n in "01" for row in db(f"select * from orders_{n}")
        )
        return {(*order, *users.get(order[1], (None, None))) for order in orders}


@contextmanager
def trading(trade, pause_s=0.01):
    def repeat():
        dice = random.Random(1)
        while not stop.wait(pause_s):
            trade(dice)

    with ThreadPoolExecutor() as pool:
        stop = threading.Event()
        outcome = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        outcome.result()


def inputs(option, urls):
    return [f"--{option}={name}={url}" for name, url in urls.items()]


@pytest.mark.parametrize(
    ("reader", "on"),
    [
        ("ours", "beam"),
        ("debezium", "local"),
        pytest.param("ours", "local", marks=slow),
        pytest.param("debezium", "beam", marks=slow),
    ],
)
def test_two_shards_and_postgresql_through_kills(hbase, tmp_path, reader, on):
    job = write(tmp_path, job_yaml=JOB, conf_yaml=f"postgresql: {{slot: {reader == 'ours'}}}")
    site = job, "--store", hbase, "--conf", job / "conf.yaml"
    with ExitStack() as stack:
        shop = Shop(stack)
        logs = urls = {name: db.url for name, db in shop.databases.items()}
        if reader == "debezium":
            tools = {name: stack.enter_context(Debezium(db)) for name, db in shop.databases.items()}
            logs = {name: tool.topics("orders_0", "orders_1") for name, tool in tools.items()}
            logs["crm"] = tools["crm"].topics("users")
        with trading(shop.trade):
            with running("full", *site, *inputs("input", urls)) as victim:
                eventually(lambda: status(job, hbase).dump)
                victim.kill()
            run("full", *site, *inputs("input", urls))
            for _ in range(2):
                before = table(job, hbase)
                with running("stream", *site, *inputs("input", logs)) as victim:
                    eventually(lambda before=before: table(job, hbase) != before)
                    victim.kill()
            last = stack.enter_context(running("stream", *site, *inputs("input", logs), "--on", on))
            run("full", *site, *inputs("input", urls), "--allow-deletes")  # the stream may lag
            time.sleep(2)
        expected = shop.expected()
        eventually(
            lambda: (
                {tuple(r.values()) for r in table(job, hbase).values()} == expected or last.poll()
            )
        )
        eventually(lambda: not status(job, hbase).problems or last.poll())
        assert last.poll() is None
        run("verify", *site, *inputs("input", urls))


@pytest.fixture(params=[MYSQL_8, POSTGRES])
def db(request):
    with closing(database(request.param)) as db:
        db("create table t (id int primary key, n int)")
        db(f"insert into t values {', '.join(f'({id}, 0)' for id in range(1, 301))}")
        yield db


def copy_of(db, folder, **options):
    top = "versions: lsn" if db.port == POSTGRES else ""
    return copying(folder, "{id: int, n: int}", top=top, **options)


def unlogged(db, *statements):
    off, on = "set sql_log_bin = 0", "set sql_log_bin = 1"
    if db.port == POSTGRES:
        publication = "alter publication tidemill_copy set (publish = '{}')"
        off, on = (
            "begin;" + publication.format(""),
            publication.format("insert, update, delete, truncate") + ";commit",
        )
    for statement in off, *statements, on:
        db(statement)


def numbers(job, location):
    return {(row["id"], row["n"]) for row in table(job, location).values()}


def test_the_audit_finds_what_the_log_missed_and_mends_it(db, embedded, tmp_path):
    full(job := copy_of(db, tmp_path), embedded, db.url)
    with streaming(job, embedded, db.url, "--audit", db.url):
        unlogged(
            db,
            "update t set n = 1 where id = 7",
            "delete from t where id = 8",
            "insert into t values (400, 1)",
        )
        eventually(lambda: (audit := status(job, embedded).audit) and audit.drift == 3)
        assert "and t id=7 is different" in run("status", job, "--store", embedded, status=1).stderr
        with served(job, embedded) as ask:
            assert 'tidemill_drift_rows{job_name="copy"} 3.0' in ask("/metrics").text
    with streaming(job, embedded, db.url, "--audit", db.url, "--mend"):
        eventually(lambda: not status(job, embedded).problems)
        assert numbers(job, embedded) == set(db("select * from t"))
    unlogged(db, "update t set n = 2 where id = 7")
    full(job, embedded, db.url)
    assert table(job, embedded)[7]["n"] == 2


def test_the_audit_knows_a_shard_that_is_made_while_it_runs(embedded, tmp_path):
    with closing(Database(MYSQL_8)) as db:
        job = copying(tmp_path, "{id: int, n: int}", source="table: t_*")
        db("create table t_1 (id int primary key, n int) select 1 as id, 0 as n")
        full(job, embedded, db.url)
        with streaming(job, embedded, db.url, "--audit", db.url, "--mend"):
            eventually(lambda: (audit := status(job, embedded).audit) and audit.checked)
            db("create table t_2 (id int primary key, n int) select 2 as id, 0 as n")
            unlogged(db, "insert into t_2 values (3, 0)")
            eventually(lambda: (3, 0) in numbers(job, embedded))
            assert numbers(job, embedded) == {(1, 0), (2, 0), (3, 0)}


@pytest.mark.parametrize("seconds", [10, pytest.param(600, marks=slow)])
def test_heavy_writes_give_the_audit_no_false_alarm(embedded, tmp_path, seconds):
    job = write(tmp_path, job_yaml=JOB, conf_yaml="worker: {audit_rows_s: 2000}")
    site = job, "--store", embedded, "--conf", job / "conf.yaml"
    with ExitStack() as stack:
        shop = Shop(stack)
        urls = {name: db.url for name, db in shop.databases.items()}
        run("full", *site, *inputs("input", urls))
        with running("stream", *site, *inputs("input", urls), *inputs("audit", urls)) as process:
            with trading(shop.trade, pause_s=0):
                time.sleep(seconds)
            time.sleep(4)
            with open_store(embedded) as store:
                found, beating = statuses.read(State(load_job(job), store), max_lag_s=60)
            assert (process.poll(), found.problems) == (None, [])
    counts = sum((Counter(each.counts) for each in beating), Counter())
    print({name: counts[name] for name in ("changes", "audited", "drifted")})
    assert counts["drifted"] == 0
    assert min(counts["audited"], counts["changes"]) > 20 * seconds


def test_a_snapshot_resumes_and_keeps_to_its_rate(db, embedded, tmp_path, monkeypatch):
    job, pauses = copy_of(db, tmp_path), []
    tuning = {"task_rows": 100, "processes": 1, "snapshot_rows_s": 200}
    with driver(job, embedded, **tuning) as first, pytest.raises(Stopped):
        first.show = lambda stage, counts, done: done and first.stop.set()
        passes.full(first, db.url)
    db("update t set n = 1")
    clock = SimpleNamespace(monotonic=lambda: sum(pauses), sleep=pauses.append)
    monkeypatch.setattr("tidemill.runtime.tasks.reading.time", clock)
    assert full(job, embedded, db.url, **tuning)["read"] == 300
    read_again = sum(n for _, n in numbers(job, embedded))
    assert read_again in (100, 200)
    assert sum(pauses) == pytest.approx(read_again / 200)
    stream(job, embedded, db.url)
    assert numbers(job, embedded) == set(db("select * from t"))


def test_a_child_that_moves_between_two_loads_of_its_range_has_one_parent(db, embedded, tmp_path):
    text = """
    name: counts
    sources: {t: {key: id, fields: {id: int, n: int}}}
    tables: {out: {row_per: t, fields: {id: int, n: int}}}
    chains:
      t:
        found: {use: children, input: t, source: t, by: n}
        counted: {use: compute, input: [t, found], set: {n: len(found)}}
        save: {use: put, input: counted, table: out}
    versions: """
    job = write(tmp_path, job_yaml=text + ("lsn" if db.port == POSTGRES else "binlog"))
    db("update t set n = 1 where id = 9")
    with driver(job, embedded, processes=1) as first, pytest.raises(Stopped):
        first.show = lambda stage, counts, done: done and first.stop.set()
        passes.full(first, db.url)
    with open_store(embedded) as store:  # as if the task had been killed just before its end
        store.delete("counts.state", store.scan("counts.state", b"done/", b"done0", 9))
    db("update t set n = 2 where id = 9")
    full(job, embedded, db.url)
    stream(job, embedded, db.url)
    assert {pair for pair in numbers(job, embedded) if pair[1]} == {(2, 1)}


@pytest.mark.parametrize("command", ["check", "full", "stream"])
def test_a_key_that_is_not_unique_is_refused(db, embedded, tmp_path, command):
    site = copy_of(db, tmp_path, key="n"), "--store", embedded, "--input", db.url
    error = run(command, *site, status=1).stderr
    assert "the key of t, (n), is not unique in" in error
    assert "its key could be [id]" in error


def test_patterns_on_a_database(db, embedded, tmp_path):
    with pytest.raises(TidemillError, match=r"no table matches 'u_\*'"):
        full(copy_of(db, tmp_path, source="table: u_*"), embedded, db.url)
    db("create table t_2 (id int primary key, n int)")
    db("insert into t_2 values (7, 0)")
    with pytest.raises(TidemillError, match=r"t id=7 is on two shards, \w+\.t and \w+\.t_2"):
        full(copy_of(db, tmp_path, source="table: t*"), embedded, db.url)


def test_a_job_is_drafted_from_the_schema(db, tmp_path):
    db("create table people (code int primary key, name text, born date)")
    key = "foreign key (sold_by) references people (code)"
    db(f"create table sale (id int primary key, sold_by int, price decimal(9,2), {key})")
    db("insert into people values (1, 'Ada', '1990-01-02')")
    db("insert into sale values (5, 1, 1.5)")
    run("new", job := tmp_path / "sales", "--input", db.url)
    run("full", job, "--input", db.url)
    row = '{"id":5,"sold_by":1,"price":"1.50","people_name":"Ada","people_born":"1990-01-02"}\n'
    assert run("export", job, "sales").stdout == row
    subprocess.run([sys.executable, "-m", "pytest", "-q", job], cwd=tmp_path, check=True)
