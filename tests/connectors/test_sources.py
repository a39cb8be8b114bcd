"""Events as lines of text, polled sources, another system's HBase table, and the queue."""

import gzip
import random
import sqlite3
import time
import uuid
from contextlib import closing
from decimal import Decimal

import happybase
import pytest

from tests.support.helpers import (
    CATALOG,
    copying,
    eventually,
    full,
    run,
    running,
    serving,
    stream,
    table,
    write,
)
from tests.support.shop import write_lines
from tests.support.upstream import Database
from tidemill import TidemillError, Worker, load_job, open_store
from tidemill.formats.decoder import Decoder
from tidemill.formats.lines import read_line
from tidemill.formats.message import RowChange
from tidemill.model.change import event
from tidemill.model.errors import InputError
from tidemill.state.queue import Queue
from tidemill.state.values import Item

ACCESS = r"""pattern: '(?P<ip>\S+) \S+ (?P<user>\S+) \[(?P<t>.*?)\] "(?P<what>.*?)"',
      time_format: '%d/%b/%Y:%H:%M:%S %z'"""
LINES = {
    "": '{"IP": "::1", "t": 1000, "what": "GET /a b=\\"é\\"", "user": null, "more": 1}',
    "pairs: {}": 'ip=::1 T=1000 user=- what="GET /a b=\\"é\\"" more=1',
    "pairs: {between: '&', encoded: true}": "t=1000&ip=%3A%3A1&user=&what=GET+/a+b=%22%C3%A9%22",
    'pairs: {between: "\\x01", within: "\\x02"}': 'ip\2::1\1t\x021000\1what\2GET /a b="é"\1user\2',
    ACCESS.replace('*?)"', '*)"'): '::1 - - [01/Jan/1970:01:00:01 +0100] "GET /a b="é"" 200 5',
}


def log_job(folder, options=""):
    job = f"""
name: logs
sources:
  web: {{time: t, fields: {{ip: str, user: str, t: int, what: str}},
      {options}}}
tables: {{out: {{row_per: web, fields: {{event_id: str, ip: str, user: str, t: int, what: str}}}}}}
chains: {{web: {{save: {{use: put, input: web, table: out}}}}}}
"""
    return write(folder / "job", job_yaml=job)


@pytest.mark.parametrize("options", LINES)
def test_a_line_gives_the_same_event_in_an_archive_and_a_stream(tmp_path, options):
    job, text = (
        log_job(tmp_path, options),
        f"\ufeff{LINES[options]}\r\n\r\n{LINES[options]}\n".encode(),
    )
    name = "web_log" if options else "web_jsonl"
    archive = write(tmp_path / "archive")
    (archive / f"{name.replace('_', '.')}.gz").write_bytes(gzip.compress(text))
    full(job, str(tmp_path / "a"), archive, processes=1)
    stream(job, str(tmp_path / "b"), write(tmp_path / "feed", **{name: text}), processes=1)
    assert table(job, str(tmp_path / "a")) == table(job, str(tmp_path / "b"))
    [row] = table(job, str(tmp_path / "a")).values()
    assert list(row.values())[1:] == ["::1", None, 1000, 'GET /a b="é"']


@pytest.mark.parametrize("options", LINES)
def test_any_line_gives_an_event_or_our_own_error(tmp_path, options):
    source, dice = load_job(log_job(tmp_path, options)).sources["web"], random.Random(1)
    outcomes = set()
    for _ in range(1500):
        line = bytearray(LINES[options].encode())
        for _ in range(dice.randrange(4)):
            at = dice.randrange(len(line))
            line[at : at + dice.randrange(3)] = dice.choice((b"", b"9" * 30, dice.randbytes(2)))
        try:
            outcomes.add(type(event(source, read_line(source, bytes(line)), 0)))
        except InputError:
            outcomes.add(InputError)
    assert len(outcomes) == 2


def test_a_line_that_does_not_match_is_named(tmp_path, embedded):
    job, feed = log_job(tmp_path, ACCESS), write(tmp_path / "feed", web_log="\n\nhello\n")
    for load in full, stream:
        with pytest.raises(TidemillError, match=r"web.log:\d: the line does not match"):
            load(job, embedded, feed)


def test_a_file_name_picks_one_of_several_sources(tmp_path, embedded):
    job = """
    name: two
    sources: {a: {time: t, fields: {t: int}}, b: {time: t, fields: {t: int}}}
    totals:
      of_a: {from: a, by: t, values: {n: count}}
      of_b: {from: b, by: t, values: {n: count}}
    """
    job, feed = write(tmp_path / "job", job_yaml=job), tmp_path / "feed"
    write(feed, **{"A-2020-07-17_jsonl": '{"t": 1}\n'})
    write(feed / "b", part_0='{"t": 2}\n')
    stream(job, embedded, feed)
    assert [list(table(job, embedded, name)) for name in ("of_a", "of_b")] == [[1], [2]]
    with pytest.raises(TidemillError, match="no source of events named 'c'"):
        stream(job, embedded, write(feed, c_jsonl='{"t": 3}\n'))


def names(job, location):
    return {key: row["name"] for key, row in table(job, location).items()}


def test_a_url_is_polled_through_failures_and_keeps_its_secret(tmp_path, embedded, monkeypatch):
    now = [200, {"data": [{"ID": 1, "name": "a"}, {"id": 2, "name": "b"}]}]
    monkeypatch.setenv("KEY", "hunter2")
    with serving(lambda request: now if request.path == "/?key=hunter2" else (403, "")) as url:
        poll = f"poll: {{url: '{url}/?key=${{KEY}}', path: data, every: 100ms}}"
        job = copying(tmp_path / "job", "{id: int, name: str}", source=poll)
        with (tmp_path / "log").open("w") as log, running("stream", job, stderr=log):
            store = str(job / ".tidemill")
            eventually(lambda: names(job, store) == {1: "a", 2: "b"})
            now[:] = 500, {"data": []}
            eventually(lambda: "answered 500" in (tmp_path / "log").read_text())
            assert len(names(job, store)) == 2
            now[:] = 200, {"data": [{"id": 2, "name": "c"}]}
            eventually(lambda: names(job, store) == {2: "c"})
        run("full", job, "--store", embedded)
    assert names(job, embedded) == {2: "c"}
    assert "hunter2" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("mysql", marks=pytest.mark.services)])
def test_a_query_goes_on_from_its_cursor(tmp_path, embedded, kind):
    def sqlite(statement):
        with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
            connection.execute(statement)

    execute = sqlite if kind == "sqlite" else Database()
    url = (
        f"sqlite:///{tmp_path}/db" if kind == "sqlite" else execute.url.replace(":", "+pymysql:", 1)
    )
    poll = f"poll: {{url: '{url}', query: 'select * from t where at >= :cursor', cursor: at}}"
    job = copying(tmp_path / "job", "{id: int, name: str, at: int}", source=poll)
    execute("create table t (id int, name text, at int)")
    execute("insert into t values (1, 'a', 1), (2, 'b', 5)")
    full(job, embedded, "")
    execute("update t set name = 'unseen' where id = 1")
    execute("insert into t values (3, 'c', 5)")
    stream(job, embedded, "")
    assert names(job, embedded) == {1: "a", 2: "b", 3: "c"}
    execute("alter table t rename column name to title")
    with pytest.raises(TidemillError, match="the poll of t failed: no column named 'name'"):
        stream(job, embedded, "")


@pytest.mark.services
def test_another_systems_hbase_table_is_polled_and_looked_up(tmp_path, embedded):
    name = f"t{uuid.uuid4().hex[:10]}"
    with closing(happybase.Connection("127.0.0.1")) as connection:
        connection.create_table(name, {"info": {}})
        with connection.table(name).batch() as batch:
            for key in range(1500):
                batch.put(b"%d" % key, {b"info:name": b"n%d" % key, b"info:raw": b"\xff"})
    url = f"hbase://127.0.0.1:9090/{name}"
    job = f"""
    name: foreign
    sources: {{t: {{key: id, fields: {{id: int, name: str}}, poll: {{url: "{url}"}}}}}}
    tables: {{out: {{row_per: t, fields: {{id: int, name: str, next: str}}}}}}
    chains:
      t:
        row: {{use: hbase_get, input: t, url: "{url}",
              row: id + 1, family: info, fields: {{name: str}}}}
        both: {{use: compute, input: [t, row], set: {{next: "row and row['name']"}}}}
        save: {{use: put, input: both, table: out}}
    """
    full(job := write(tmp_path / "job", job_yaml=job), embedded, "")
    rows = table(job, embedded)
    assert (len(rows), rows[7], rows[1499]["next"]) == (
        1500,
        {"id": 7, "name": "n7", "next": "n8"},
        None,
    )
    assert "only while that stays the same" in run("check", job).stdout


def test_one_job_feeds_another_through_a_queue(tmp_path, location):
    fields = "{id: int, price: decimal(2), at: timestamp, raw: bytes, note: json}"
    first = copying(tmp_path / "first", fields).joinpath("job.yaml")
    first.write_text(first.read_text().replace("row_per: t,", "row_per: t, publish: queue://q,"))
    second = copying(tmp_path / "second", fields, source="table: out").joinpath("job.yaml")
    second.write_text(second.read_text().replace("copy", "second").replace("{out", "{end"))
    second.write_text(second.read_text().replace("table: out}}}", "table: end}}}"))
    row = {"price": 12.5, "at": "2020-07-17 10:00:00.25", "raw": "/w==", "note": '"text"'}
    for position, keys in enumerate((range(50), range(20, 70))):
        folder = write(tmp_path / f"snapshot{position}")
        write_lines(folder / "t.jsonl", (row | {"id": key} for key in keys))
        full(first, location, folder, str(position), allow_deletes=True, processes=1)
        stream(second, location, "queue://q", processes=1)
        assert table(second, location) == table(first, location)
    assert table(second, location)[69]["price"] == Decimal("12.50")
    assert stream(second, location, "queue://q")["changes"] == 0


def test_a_reader_never_skips_a_slow_writer_and_notices_a_loss(tmp_path, location):
    job = log_job(tmp_path)

    def item(time):
        return [(b"one key", Item(b'{"t": %d}' % time))]

    with open_store(location) as store:
        slow, quick = (Queue(store, "queue://web?keep=1h") for _ in range(2))
        held, store.put, put = [], lambda *call: held.append(call), store.put
        slow.write(item(1))
        store.put = put
        quick.write(item(2))
        stream(job, location, "queue://web")
        for call in held:
            store.put(*call)
        stream(job, location, "queue://web")
        assert sorted(row["t"] for row in table(job, location).values()) == [1, 2]

        time.sleep(0.01)
        Queue(store, "queue://web?keep=1ms").trim()
        assert quick.heads() == {}
        stream(job, location, "queue://web")
        Queue(store, "queue://web").write(item(3))
        time.sleep(0.01)
        Queue(store, "queue://web?keep=1ms").trim()
    with pytest.raises(TidemillError, match="retention took unread messages"):
        stream(job, location, "queue://web")


def test_rotated_files_give_the_same_events_in_an_archive_and_a_stream(tmp_path):
    job, folder = log_job(tmp_path), write(tmp_path / "logs")
    for time_ms, name in enumerate(("web.jsonl", "Web-0717.jsonl", "web.jsonl.1")):
        write_lines(folder / name, [{"t": time_ms, "ip": "a", "user": None, "what": None}])
    for load in full, stream:
        load(job, location := str(tmp_path / load.__name__), folder, processes=1)
        assert sorted(row["t"] for row in table(job, location).values()) == [0, 1, 2]


def test_lines_that_differ_in_no_declared_field_are_two_events(tmp_path):
    job = log_job(tmp_path, "pairs: {}")
    logs = write(
        tmp_path / "logs", web_log="".join(f"t=1 ip=a user=- what=- path={p}\n" for p in "aba")
    )
    for load in full, stream:
        load(job, location := str(tmp_path / load.__name__), logs, processes=1)
        assert len(table(job, location)) == 2


@pytest.mark.parametrize(("kind", "at"), [("timestamp", "2024-01-01 10:00:00"), ("str", "0001")])
def test_a_row_at_the_cursor_itself_is_polled(tmp_path, embedded, kind, at):
    query = "query: 'select * from t where at >= :cursor', cursor: at"
    poll = f"poll: {{url: 'sqlite:///{tmp_path}/db', {query}}}"
    job = copying(tmp_path / "job", f"{{id: int, at: {kind}}}", source=poll)
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as db:
        db.execute("create table t (id int, at text)")
        for id in 1, 2:
            db.execute("insert into t values (?, ?)", (id, at))
            stream(job, embedded, "")
    assert list(table(job, embedded)) == [1, 2]


def test_an_empty_answer_or_a_lost_field_changes_no_row(tmp_path, embedded):
    answer = [{"id": 1, "name": "a"}]
    with serving(lambda request: (200, answer)) as url:
        job = copying(tmp_path / "job", "{id: int, name: str}", source=f"poll: {{url: '{url}'}}")
        full(job, embedded, "")
        for answer[:], message in (
            ([], "would delete all"),
            ([{"id": 1, "nme": "a"}], "did you mean"),
        ):
            with pytest.raises(TidemillError, match=message):
                full(job, embedded, "")
    assert names(job, embedded) == {1: "a"}


def test_a_reader_that_lost_a_delete_recovers_from_an_export(tmp_path, store, embedded):
    first = copying(tmp_path / "first", "{id: int}") / "job.yaml"
    first.write_text(first.read_text().replace("row_per: t,", "row_per: t, publish: queue://q,"))
    second = """
    name: second
    sources: {out: {key: id, fields: {id: int}}}
    tables: {end: {row_per: out, fields: {id: int}}}
    chains: {out: {save: {use: put, input: out, table: end}}}
    """
    second = write(tmp_path / "second", job_yaml=second)
    with Worker(load_job(first), store) as worker:
        worker.upsert("t", {"id": 1}, 1)
        worker.flush()
        stream(second, embedded, "queue://q")
        worker.delete("t", {"id": 1}, 2)
        worker.upsert("t", {"id": 2}, 3)
    time.sleep(2)
    Queue(store, "queue://q?keep=1ms").trim()
    since = int(time.time() * 1000) - 1500
    export = write(
        tmp_path / "export", out_jsonl=run("export", first, "out", "--store", embedded).stdout
    )
    full(second, embedded, export, str(since), allow_deletes=True)
    with Worker(load_job(first), store) as worker:
        worker.upsert("t", {"id": 3}, 4)
    run(
        "stream",
        second,
        "--input",
        "queue://q",
        "--from-start",
        "--until-idle",
        "--store",
        embedded,
    )
    assert list(table(second, embedded)) == [2, 3]


def test_a_change_that_comes_with_no_message_has_the_same_limit():
    row = {"id": 1, "name": "x" * (9 << 20), "country": "", "rating": 1}
    given = RowChange("insert", "seller", (), None, row, None, position=1, is_plain=True)
    with pytest.raises(TidemillError, match="over the limit of 8 MiB"):
        Decoder(job := load_job(CATALOG), "debezium", job.upstreams[""]).decode(given)
