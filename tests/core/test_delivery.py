"""What holds for every receiver of rows, tried on SQLite."""

import json
from contextlib import closing

import pytest

from tests.support.helpers import (
    CATALOG,
    append,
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
from tests.support.messages import change
from tests.support.receivers import receiver, sending_catalog, sending_copy
from tests.support.shop import write_lines
from tidemill import TidemillError, load_job
from tidemill.connectors.sql.sink import SqlSink
from tidemill.core.context import Context
from tidemill.core.delivery import Delivery
from tidemill.state import calls, outbox
from tidemill.testing import Sandbox

FIELDS = {"id": "int", "n": "int"}


@pytest.fixture
def copy(tmp_path):
    with closing(receiver("sqlite", tmp_path)) as tables:
        yield tables


@pytest.fixture
def job(tmp_path, copy):
    return sending_copy(tmp_path / "job", FIELDS, db=copy.url)


@pytest.fixture
def rows(tmp_path):
    return write(tmp_path / "rows", t_csv="id,n\n1,1\n2,2\n3,3\n")


def values(copy):
    return {id: row["n"] for id, row in copy.rows("out").items()}


def log_of(folder, *pairs, first=1):
    """A value of None deletes the row."""
    changes = (
        change("u", at, {"id": id, "n": n}) if n is not None else change("d", at, before={"id": id})
        for at, (id, n) in enumerate(pairs, first)
    )
    append(folder / "log", changes)
    return folder / "log"


def test_only_real_changes_go_out(tmp_path, embedded, copy, job, rows):
    assert full(job, embedded, rows, "0")["rows sent"] == 3
    assert full(job, embedded, rows, "0")["rows sent"] == 0
    log = log_of(tmp_path, (1, 1), (2, 5), (2, 6), (3, None), (9, None))
    assert stream(job, embedded, log)["rows sent"] == 2
    assert values(copy) == {1: 1, 2: 6}
    later = write(tmp_path / "later", t_csv="id,n\n2,6\n4,4\n")
    assert full(job, embedded, later, "log.000002:1", allow_deletes=True)["rows sent"] == 2
    assert values(copy) == {2: 6, 4: 4}
    assert status(job, embedded).problems == []


@pytest.mark.services
def test_a_receiver_that_is_added_or_emptied_is_filled_beside_the_stream(
    tmp_path, embedded, copy, history
):
    full(CATALOG, embedded, history.snapshot)
    (log := tmp_path / "log").touch()
    with streaming(CATALOG, embedded, log):
        append(log, (event.debezium() for event in history.events[:700]))
        run("publish", job := sending_catalog(tmp_path / "job", db=copy.url), "--store", embedded)
        append(log, (event.debezium() for event in history.events[700:]))
        eventually(lambda: copy.rows() == history.after)
        copy.db("delete from catalog")
        eventually(lambda: copy.rows() == history.after)
        eventually(lambda: not status(job, embedded).problems)
        assert not status(job, embedded).needs_rebuild


def test_a_receiver_that_was_left_out_for_a_time_catches_up(tmp_path, embedded, copy, job, rows):
    full(job, embedded, rows, "0")
    stream(sending_copy(tmp_path / "without", FIELDS), embedded, log_of(tmp_path, (1, None)))
    assert "nothing is sending them" in status(job, embedded).problems[0]
    stream(job, embedded, tmp_path / "log")
    assert values(copy) == {2: 2, 3: 3}


def test_a_route_that_comes_back_does_not_trust_what_it_sent(tmp_path, embedded, copy, job, rows):
    full(job, embedded, rows, "0")
    other = sending_copy(tmp_path / "other", FIELDS, db=f"{copy.url}?timeout=9")
    stream(other, embedded, log_of(tmp_path, (1, 5)))
    run("publish", job, "--store", embedded)
    stream(job, embedded, log_of(tmp_path, (1, 1), first=2))
    assert values(copy) == {1: 1, 2: 2, 3: 3}


def test_lost_rows_are_noticed_though_the_first_have_changed(tmp_path, embedded, copy, job):
    for changed in 0, 40:
        lines = "".join(f"{id},{int(id < changed)}\n" for id in range(10, 99))
        full(job, embedded, write(tmp_path / "rows", t_csv=f"id,n\n{lines}"), "0")
        assert len(values(copy)) == 89
        copy.lose("out")


def test_two_spellings_of_a_decimal_are_one_key(tmp_path, embedded, copy):
    job = sending_copy(tmp_path / "job", {"id": "decimal", "n": "int"}, db=copy.url)
    full(job, embedded, write(tmp_path / "rows", t_csv="id,n\n1.50,1\n2.5,2\n"), "0")
    stream(job, embedded, log_of(tmp_path, ("1.5", None), ("2.50", 3)))
    assert values(copy) == {"2.5": 3}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("id text primary key collate nocase, n bigint", "may take two keys for one"),
        ("id text primary key, n double", "would lose digits"),
        ("id text primary key, N bigint", "duplicate column name"),
    ],
)
def test_a_table_that_does_not_fit_ends_a_dump(tmp_path, embedded, copy, rows, columns, message):
    copy.db(f"create table out ({columns})")
    job = sending_copy(tmp_path / "job", {"id": "str", "n": "int"}, db=copy.url)
    with pytest.raises(TidemillError, match=message):
        full(job, embedded, rows, "0")


def test_rows_of_an_earlier_version_go_out_in_todays_fields(tmp_path, embedded, copy, rows):
    job = sending_copy(tmp_path / "job", FIELDS, table={"layout": "json"})
    full(job, embedded, rows, "0")
    wider = {"fields": {"id": "int", "n": "decimal(1)", "more": "str"}}
    run("publish", sending_copy(job, FIELDS, table=wider, db=copy.url), "--store", embedded)
    assert "\n1,1.0,\n" in run("export", job, "out", "--store", embedded, "--format", "csv").stdout
    stream(job, embedded, log_of(tmp_path, (3, None)))
    assert values(copy) == {1: "1.0", 2: "2.0"}


def test_one_that_is_down_holds_up_nothing(tmp_path, embedded, copy, rows):
    (tmp_path / "far").mkdir()
    with closing(receiver("sqlite", tmp_path / "far")) as far:
        job = sending_copy(tmp_path / "job", FIELDS, far=far.url, near=copy.url)
        full(job, embedded, rows, "0")
        far.db("begin immediate")
        log = log_of(tmp_path, *((n % 2, n) for n in range(100)))
        command = "stream", job, "--store", embedded, "--input", log, "--until-idle"
        with running(*command) as process, served(job, embedded) as ask:
            eventually(lambda: values(copy) == {0: 98, 1: 99, 2: 2, 3: 3})
            assert status(job, embedded).receivers["far"].backlog == 2
            backlog = 'unsent_rows{job_name="copy",receiver="far"} 2'
            eventually(lambda: backlog in ask("/metrics").text)  # which is sampled once a second
            late = "status", job, "--store", embedded, "--max-lag", "0.001"
            assert "the receiver far is" in run(*late, status=1).stderr
            assert process.poll() is None
            far.db("rollback")
            assert process.wait(60) == 0
        assert values(far) == values(copy)


def test_a_backlog_stops_the_rounds_and_keeps_few_cells_for_a_key(embedded, job, monkeypatch):
    monkeypatch.setattr(outbox, "ROUND_MS", -1)  # so that each round is overdue
    with driver(job, embedded) as each:
        keys = outbox.KeyOutbox(each.state, "route")
        for _ in range(50):
            keys.next_round()
            keys.add([b"1", b"2"])
        [page] = keys.pages(9)
        assert len(page) == 4 and max(map(len, page.values())) == 2
        keys.remove(page)
        keys.next_round()
        keys.add([b"1"])
        [later] = keys.pages(9)
        assert len(later) == 1 and min(later) > max(page)


def test_a_call_that_lands_late_and_is_never_heard_of(
    tmp_path, embedded, copy, job, rows, monkeypatch
):
    full(job, embedded, rows, "0")
    write_rows = SqlSink.write

    def overtaken(sink, updates):
        monkeypatch.undo()
        stream(job, embedded, log_of(tmp_path, (1, None)))
        write_rows(sink, updates)
        raise KeyboardInterrupt

    monkeypatch.setattr(SqlSink, "write", overtaken)
    with driver(job, embedded) as each, pytest.raises(KeyboardInterrupt):
        context = Context(each.state.job, each.state.store, each.tuning)
        with closing(Delivery(context, each.state.job.routes["db"])) as delivery:
            delivery.send([b"1"], by_force=True)
    assert 1 in values(copy)
    monkeypatch.setattr(calls, "LANDED_MS", 0)
    stream(job, embedded, tmp_path / "log")
    assert values(copy) == {2: 2, 3: 3}


def test_a_rejected_row_is_a_dead_letter(tmp_path, embedded, copy, job, rows):
    copy.db("create table out (id bigint primary key, n bigint check (n != 2))")
    site = job, "--store", embedded
    done = run("full", *site, "--input", rows, "--as-of", 0, status=1)
    assert "rejected more rows than the error budget allows: 1, as out 2: CHECK" in done.stderr
    assert values(copy) == {1: 1, 3: 3} and len(table(job, embedded)) == 3
    assert "rejected" in status(job, embedded).problems[0]
    assert json.loads(run("dead-letters", *site).stdout)["place"] == "out 2"
    assert "rejects it still" in run("dead-letters", *site, "--replay", status=1).stderr
    stream(job, embedded, log_of(tmp_path, (2, 7)))
    assert values(copy) == {1: 1, 2: 7, 3: 3}
    assert status(job, embedded).problems == [] and not status(job, embedded).dead_letters


def test_verify_compares_without_sending_and_repair_mends(embedded, copy, job, rows):
    full(job, embedded, rows, "0")
    for edit in "delete from out where id = 1", "update out set n = 9 where id = 2":
        copy.db(edit)
    copy.db("insert into out values (7, 7)")
    site = job, "--store", embedded
    found = run("verify", *site, status=1).stdout
    assert all(word in found for word in ("out in db", "missing", "different", "extra"))
    run("explain", job, "out", 1, "--store", embedded)
    assert values(copy) == {2: 9, 3: 3, 7: 7}
    run("verify", *site, "--repair")
    assert values(copy) == {1: 1, 2: 2, 3: 3}
    run("verify", *site)


def test_someone_elses_rows_are_not_removed_unasked(embedded, copy, job, rows):
    copy.db("create table out (id bigint primary key, n bigint)")
    copy.db("insert into out values (7, 7)")
    with pytest.raises(TidemillError, match="never sent and out lacks, such as '7'"):
        full(job, embedded, rows, "0")
    assert values(copy) == {7: 7} and status(job, embedded).problems
    run("verify", job, "--store", embedded, "--repair")
    assert values(copy) == {1: 1, 2: 2, 3: 3} and not status(job, embedded).problems


def test_nor_are_they_when_a_variable_leads_elsewhere(tmp_path, embedded, copy, rows, monkeypatch):
    job = sending_copy(tmp_path / "job", FIELDS, db="sqlite:///${PLACE}")
    monkeypatch.setenv("PLACE", str(tmp_path / "ours.db"))
    full(job, embedded, rows, "0")
    copy.db("create table out (id bigint primary key, n bigint)")
    copy.db("insert into out values (7, 7)")
    monkeypatch.setenv("PLACE", copy.url.removeprefix("sqlite:///"))
    with pytest.raises(TidemillError, match="never sent and out lacks, such as '7'"):
        full(job, embedded, rows, "0")
    assert values(copy) == {7: 7}


def test_a_new_field_gets_a_column(tmp_path, embedded, copy, job, rows):
    full(job, embedded, rows, "0")
    sending_copy(job, FIELDS | {"more": "str"}, db=copy.url)
    full(job, embedded, write(tmp_path / "wider", t_csv="id,n,more\n1,1,x\n2,2,\n3,3,\n"), "0")
    assert [row["more"] for row in copy.rows("out").values()] == ["x", None, None]


def test_totals_and_variables_are_sent_too(tmp_path, embedded, copy):
    text = f"""
    name: hits
    sources: {{hit: {{id: id, time: t, fields: {{id: int, t: int, k: str}}}}}}
    totals: {{ever: {{from: hit, by: k, values: {{n: count}}, send: a, salt: 4}}}}
    variables: {{v: {{from: hit, by: k, window: 1s, values: {{n: count}}, send: b}}}}
    receivers: {{a: {{url: "{copy.url}"}}, b: {{url: "{copy.url}", table: seconds}}}}
    """
    hits = [{"id": n, "t": 600 * n, "k": "x"} for n in range(3)]
    archive = write_lines(write(tmp_path / "in") / "hit.jsonl", hits).parent
    stream(write(tmp_path / "job", job_yaml=text), embedded, archive)
    assert copy.db("select * from ever") == [("x", 3)]
    assert copy.db("select k, end_ms, n from seconds") == [("x", 1000, 2), ("x", 2000, 1)]


def test_a_password_stays_out_of_the_log_and_the_status(tmp_path, embedded, rows, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    job = sending_copy(tmp_path / "job", FIELDS, db="postgresql://me:${SECRET}@host/db")

    def tell_all(sink):
        raise TidemillError(f"cannot reach {sink.url}")

    monkeypatch.setattr(SqlSink, "open", tell_all)
    with pytest.raises(TidemillError) as caught:
        full(job, embedded, rows, "0")
    for text in str(caught.value), status(job, embedded).problems[0]:
        assert "cannot reach" in text and "hunter2" not in text


def test_a_sandbox_shows_what_would_be_sent(copy, job):
    with Sandbox(job, t=[{"id": 1, "n": 1}, {"id": 2, "n": 2}]) as box:
        assert box.sent("db") == {"1": {"id": 1, "n": 1}, "2": {"id": 2, "n": 2}}
        box.upsert("t", {"id": 1, "n": 1})
        box.delete("t", 2)
        assert box.sent("db") == {"2": None}
    assert copy.db("select * from sqlite_master") == []


@pytest.mark.parametrize(
    ("receivers", "options", "message"),
    [
        ({"db": "sqlite:///a"}, {"send": "bd"}, "no receiver named 'bd'"),
        ({"db": "https://example.org"}, {}, "takes alerts, and not a table's rows"),
        ({"a": "kafka://h/t", "b": "kafka://h/t"}, {}, "write to the same place"),
        ({}, {"publish": "kafka://h/t"}, "only by `send`"),
    ],
)
def test_check_finds_a_wrong_receiver(tmp_path, receivers, options, message):
    with pytest.raises(TidemillError, match=message):
        load_job(sending_copy(tmp_path, FIELDS, table=options, **receivers))
