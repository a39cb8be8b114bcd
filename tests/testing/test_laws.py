"""A package outside the project adds a source and a sink. The laws pass it, but no broken one."""

import json
import sqlite3
import sys
import tomllib
from contextlib import closing
from functools import partial

import msgspec
import pytest
import redis

from tests.support.helpers import ROOT, append, copying, full, run, stream, table, write
from tests.support.messages import change
from tests.support.upstream import Database
from tidemill import plugins
from tidemill.model.errors import TidemillError
from tidemill.testing import check_sink, check_source

PLUGIN = ROOT / "tests" / "plugin"
CODE = (PLUGIN / "tidemill_ledger.py").read_text()
# What a feed for release 1 had to import, and to define.
OLD_FEED = """
from tidemill.formats.event import Message
from tidemill.run.container import Container
from tidemill.run.session import Session
from tidemill.run.work import Work
from tidemill.stores.base import Store
from tidemill.stream.feed import Batch, Feed, Input

class Once(Feed):
    def __init__(self, input, state):
        super().__init__(input, state)
        self._left = [Message(%r, "here")]

    def _poll(self, limit):
        return self._decode([self._left.pop()], None) if self._left else None

    def close(self):
        pass

class Inline(Container):
    def run(self, work, tasks):
        with Session(work) as session:
            for task in tasks:
                session.perform(task)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay a package out as pip would, for this process and those that it starts."""

    def install(code=CODE, groups=None):
        project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
        entries = "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in named.items())
            for group, named in (groups or project["entry-points"]).items()
        )
        site = write(tmp_path / "site", tidemill_ledger_py=code)
        info = write(site / "tidemill_ledger-1.dist-info", entry_points_txt=entries)
        (info / "METADATA").write_text("Name: tidemill-ledger\nVersion: 1\n")
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site))
        plugins.installed.cache_clear()

    yield install
    sys.modules.pop("tidemill_ledger", None)
    plugins.installed.cache_clear()


class Ledger:
    def __init__(self, folder):
        self.path = folder / "db"
        self.url, self.shelf_url = f"ledger://{self.path}", f"shelf://{self.path}"
        self("create table ledger (position integer primary key, name, id, record)")

    def __call__(self, statement, *values):
        with closing(sqlite3.connect(self.path)) as db, db:
            return db.execute(statement, values).fetchall()

    def put(self, row, name="item"):
        self("insert into ledger values (null, ?, ?, ?)", name, row["id"], json.dumps(row))

    def delete(self, row, name="item"):
        self("insert into ledger values (null, ?, ?, null)", name, row["id"])

    def shelf(self):
        return [json.loads(r) for (r,) in self("select record from shelf where record is not null")]


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


def test_the_plugin_is_short_and_keeps_the_laws(install, ledger):
    install()
    assert len(CODE.splitlines()) < 100
    assert "tidemill." not in CODE
    assert CODE[CODE.index("import json") :] in (ROOT / "docs/how-to/connectors.md").read_text()
    check_source(ledger.url, ledger.put, ledger.delete, page=2)
    check_sink(ledger.shelf_url, ledger.shelf)


@pytest.mark.parametrize(
    ("old", "new", "law"),
    [
        ("yield last + 1", "yield last + 2", "from its position on"),
        ("partial(self.save, str(self.at))", "self.save(str(self.at))", "given again"),
        ("int(self.saved() or 0)", "0", "starts where it committed"),
        (
            "where name = ? group by id",
            "where name = ? and record not null group by id",
            "no others",
        ),
        (" where excluded.ticket > ticket", "", "never replaces"),
        ("with self.db:", "with self.db:\n            self.db.execute(FORGET)", "brings a deleted"),
    ],
)
def test_a_broken_connector_fails_its_law(install, ledger, old, new, law):
    assert old in CODE
    install(CODE.replace(old, new) + "FORGET = 'delete from shelf where record is null'")
    with pytest.raises(AssertionError, match=law):
        check_source(ledger.url, ledger.put, ledger.delete)
        check_sink(ledger.shelf_url, ledger.shelf)


def test_the_commands_use_the_plugin_and_check_its_section(install, ledger, embedded, tmp_path):
    install()
    job = copying(tmp_path / "job", "{id: int, n: int}", top="versions: lsn") / "job.yaml"
    job.write_text(
        job.read_text().replace("row_per: t,", f"row_per: t, publish: {ledger.shelf_url},")
    )
    write(tmp_path, good_yaml="ledger: {page: 1}", bad_yaml="ledger: {pages: 1}")
    error = run("check", job, "--conf", tmp_path / "bad.yaml", status=1).stderr
    assert "bad.yaml:1:10: no option named 'pages'; did you mean 'page'?" in error
    options = "--store", embedded, "--conf", tmp_path / "good.yaml"
    for id in 1, 2:
        ledger.put({"id": id, "n": 0}, "t")
    run("full", job, "--input", ledger.url, *options)
    ledger.delete({"id": 1}, "t")
    ledger.put({"id": 2, "n": "five"}, "t")
    run("stream", job, "--input", ledger.url, "--until-idle", "--error-budget", 1, *options)
    assert ledger.shelf() == [{"id": 2, "n": 0}]
    letter = run("dead-letters", job, *options).stdout.replace("five", "5")
    run(
        "dead-letters",
        job,
        "--fixed",
        write(tmp_path, fixed_jsonl=letter) / "fixed.jsonl",
        *options,
    )
    assert ledger.shelf() == list(table(job, embedded).values()) == [{"id": 2, "n": 5}]


def test_the_plugin_is_polled_and_takes_alerts(install, ledger, embedded, tmp_path):
    install()
    job = f"""
    name: polled
    sources:
      hit: {{id: id, time: t, fields: {{id: int, t: int}}, poll: {{url: "{ledger.url}"}}}}
    variables: {{v: {{from: hit, window: 1s, values: {{hits: count}}}}}}
    rules: {{any: {{when: v.hits > 0, send: shelf}}}}
    receivers: {{shelf: {{url: "{ledger.shelf_url}"}}}}
    """
    ledger.put({"id": 1, "t": 5}, "hit")
    stream(write(tmp_path / "job", job_yaml=job), embedded, "")
    assert [(alert["rule"], alert["end_ms"]) for alert in ledger.shelf()] == [("any", 1000)]


def test_plugins_for_release_1_still_work(install, embedded, tmp_path):
    groups = {"tidemill.feeds": {"once": "tidemill_ledger:Once"}}
    groups["tidemill.containers"] = {"inline": "tidemill_ledger:Inline"}
    install(OLD_FEED % json.dumps(change("c", 9, {"id": 2})).encode(), groups)
    job, snapshot = copying(tmp_path / "job", "{id: int}"), write(tmp_path / "in", t_csv="id\n1\n")
    run("full", job, "--input", snapshot, "--as-of", 0, "--on", "inline", "--store", embedded)
    run("stream", job, "--input", "once://", "--until-idle", "--store", embedded)
    assert list(table(job, embedded)) == [1, 2]


@pytest.mark.parametrize(
    ("url", "message"), [("smtp://host", "takes alerts"), ("shlef://x", "no sink named 'shlef'")]
)
def test_a_table_publishes_only_to_a_sink_that_takes_rows(url, message, embedded, tmp_path):
    job = copying(tmp_path, "{id: int}") / "job.yaml"
    job.write_text(job.read_text().replace("row_per: t,", f"row_per: t, publish: {url},"))
    with pytest.raises(TidemillError, match=rf"job\.yaml:3:\d+: .*{message}"):
        full(job, embedded, tmp_path)


def test_the_file_source_keeps_the_laws(tmp_path):
    (log := tmp_path / "log").touch()

    def add(op, **row):
        append(log, [change(op, log.stat().st_size, table="item", **row)])

    check_source(
        str(log),
        lambda row: add("u", after=row),
        lambda row: add("d", before=row),
        versions="binlog",
    )


@pytest.mark.services
def test_mysql_keeps_the_laws():
    db = Database()
    with closing(db.connection):
        db("create table item (id int primary key, name text)")
        put = partial(db, "replace into item values (%(id)s, %(name)s)")
        check_source(
            db.url, put, partial(db, "delete from item where id = %(id)s"), versions="binlog"
        )


@pytest.mark.services
def test_redis_keeps_the_laws():
    url = "redis://127.0.0.1:6380/1"
    with closing(redis.Redis.from_url(url)) as client:

        def read():
            values = (client.hget(name, "cells") for name in client.keys("*:row:*"))
            rows = map(msgspec.msgpack.decode, filter(None, values))
            return [{"id": int(row[b"id"]), "name": row[b"name"].decode()} for row in rows]

        client.flushdb()
        check_sink(url, read)


def test_an_error_names_the_plugins_input_and_not_its_copy(install, ledger, embedded, tmp_path):
    install()
    ledger.put({"id": 1, "n": "x"}, name="t")
    job = copying(tmp_path / "job", "{id: int, n: int}", top="versions: lsn")
    error = run("full", job, "--store", embedded, "--input", ledger.url, status=1).stderr
    assert f"{ledger.url} t, row 1: field 'n'" in error
