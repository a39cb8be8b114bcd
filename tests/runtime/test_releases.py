"""A command takes effect in one write or not at all, and a slip can be taken back."""

import json
import os
import signal

import pytest

from tests.support import till
from tests.support.helpers import (
    driver,
    eventually,
    full,
    rebuild,
    run,
    status,
    stream,
    streaming,
    table,
    write,
)
from tests.support.shop import write_lines
from tests.support.till import DOUBLED, WITH_NOTE, cents, log, payment, revenues, snapshot
from tidemill import TidemillError, load_job
from tidemill.operations import publish as publishing
from tidemill.runtime import passes, revisions
from tidemill.state.state import State

START = "log.000001:4"
HIGHER_EPOCH = "name: till", "name: till\nepoch: 1"


def dumped(folder, location, *edits):
    job = till.job(folder / "job", *edits)
    full(job, location, snapshot(folder / "first", [1, 2]), START)
    (folder / "log").touch()
    return job


def publish(job, location):
    with driver(job, location) as each:
        publishing.publish(each.state, each.tuning)


def test_a_snapshot_that_is_refused_for_its_events_counts_for_nothing(embedded, tmp_path):
    clicks = "sources:", "sources:\n  click: {id: id, time: at, fields: {id: int, at: int}}"
    daily = "totals:", "totals:\n  clicks: {from: click, by: id, values: {n: count}}"
    job = till.job(tmp_path / "job", clicks, daily)
    full(job, embedded, write(snapshot(tmp_path / "a", [1]), click_jsonl=""), START, True)
    bad = write(snapshot(tmp_path / "b", [1, 2], cents=99), _counts_json='{"click": 2}')
    write_lines(bad / "click.jsonl", [{"id": 1, "at": 5}])
    with pytest.raises(TidemillError, match="click has 1 rows"):
        full(job, embedded, bad, "log.000001:900")
    rebuild(job, embedded)
    assert (cents(job, embedded), table(job, embedded, "clicks")) == ({1: 10}, {})
    stream(job, embedded, log(tmp_path / "log", 50, payment(1, 11)))
    assert cents(job, embedded) == {1: 11}


def test_a_refused_dump_leaves_a_live_stream_as_it_was(location, tmp_path):
    job = dumped(tmp_path, location)
    publish(write(job, job_yaml=till.JOB + "# published\n"), location)
    with streaming(job, location, tmp_path / "log") as process:
        before = status(job, location)
        for number, edit in enumerate([DOUBLED, WITH_NOTE, HIGHER_EPOCH], 3):
            other = till.job(tmp_path / f"job{number}", edit)
            with pytest.raises(TidemillError, match="json says 9"):
                full(other, location, snapshot(tmp_path / "cut", [1], 77, 9), "log.000001:900")
            log(tmp_path / "log", 10 * number, payment(number))
            assert eventually(lambda id=number: cents(job, location).get(id)) == 10
        after = status(job, location)
        assert (after.problems, after.versions) == ([], before.versions)
        assert [each.id for each in after.workers] == [each.id for each in before.workers]
        run("publish", job, "--restore", "--store", location)
        assert process.poll() is None
    assert cents(job, location) == dict.fromkeys([1, 2, 3, 4, 5], 10)


@pytest.mark.services  # on the embedded store it might be suspended inside a write
def test_a_worker_that_sleeps_through_a_new_field_and_its_rollback_loses_nothing(hbase, tmp_path):
    job = dumped(tmp_path, hbase)
    with streaming(job, hbase, tmp_path / "log") as process:
        os.killpg(process.pid, signal.SIGSTOP)
        try:
            full(till.job(tmp_path / "wider", WITH_NOTE), hbase, tmp_path / "first", START)
            rebuild(job, hbase)
            log(tmp_path / "log", 50, payment(1, 11))
        finally:
            os.killpg(process.pid, signal.SIGCONT)
        eventually(lambda: cents(job, hbase) == {1: 11, 2: 10})
        eventually(lambda: revenues(job, hbase) == {1: 21})


def test_a_writer_that_has_missed_a_generation_stops(store, embedded, tmp_path):
    job = dumped(tmp_path, embedded)
    (sleeper := State(load_job(job), store, pinned=True)).view()
    full(till.job(tmp_path / "wider", WITH_NOTE), embedded, tmp_path / "first", START)
    rebuild(job, embedded)
    with pytest.raises(TidemillError, match="another version of the job"):
        sleeper.view()


def test_a_position_far_ahead_is_refused_and_can_be_taken_back(embedded, tmp_path):
    job = dumped(tmp_path, embedded)
    command = "full", job, "--store", embedded, "--input", tmp_path / "first", "--as-of"
    with streaming(job, embedded, tmp_path / "log"):
        assert "is far ahead of the live stream" in run(*command, "log.000010:4", status=1).stderr
        run(*command, "log.000010:4", "--allow-gap")
        offsets = iter(range(50, 9999))

        def problems():
            log(tmp_path / "log", next(offsets), payment(1, 11))
            return status(job, embedded).problems

        assert "--rewind" in eventually(problems)[0]
        assert "--rewind" in run(*command, START, status=1).stderr
        run(*command, START, "--rewind")
        eventually(lambda: cents(job, embedded) == {1: 11, 2: 10})


def test_a_table_has_one_owner(location, tmp_path):
    job = dumped(tmp_path, location)
    rival = till.job(tmp_path / "rival", ("name: till", "name: rival"), DOUBLED)
    with pytest.raises(TidemillError, match="paid belongs to the job till"):
        full(rival, location, tmp_path / "first", START)
    with pytest.raises(TidemillError, match="paid belongs to the job till"):
        stream(rival, location, log(tmp_path / "log", 50, payment(1)))
    assert cents(job, location) == {1: 10, 2: 10}


def test_the_nightly_dump_does_not_bring_back_what_was_rolled_back(embedded, tmp_path):
    job = dumped(tmp_path, embedded)
    publish(till.job(job, DOUBLED), embedded)
    run("publish", job, "--restore", "--store", embedded)
    nightly = "full", job, "--store", embedded, "--input", tmp_path / "first", "--as-of", START
    assert "which was rolled back" in run(*nightly, status=1).stderr
    assert cents(job, embedded) == {1: 10, 2: 10}
    run(*nightly, "--again")
    assert cents(job, embedded) == {1: 20, 2: 20}


@pytest.mark.parametrize(
    "other", [{"server_id": 2, "file": "log.000001"}, {"server_id": 1, "file": "crm.000009"}]
)
def test_a_change_from_a_second_server_stops_the_stream(embedded, tmp_path, other):
    job = till.job(tmp_path / "job")
    full(job, embedded, snapshot(tmp_path / "first", [1]), "log.000007:4")
    stream(job, embedded, log(tmp_path / "ours", 50, payment(2), file="log.000007"))
    with pytest.raises(TidemillError, match="The positions of two logs cannot be compared"):
        stream(job, embedded, log(tmp_path / "theirs", 4, payment(3), ts_ms=1, **other))
    assert status(job, embedded).problems


def test_a_total_that_gains_a_value_is_never_half_made(embedded, tmp_path):
    job = dumped(tmp_path, embedded)
    publish(till.job(job, ("sum(cents)", "sum(cents), n: count")), embedded)
    stream(job, embedded, log(tmp_path / "log", 50, payment(3, 5)))
    assert revenues(job, embedded) == {1: 20}
    assert status(job, embedded).problems == [
        "changes do not reach sales until `tidemill rebuild` has run"
    ]
    rebuild(job, embedded)
    assert table(job, embedded, "sales") == {1: {"seller": 1, "revenue": 25, "n": 3}}
    assert status(job, embedded).problems == []


def test_rows_of_an_earlier_type_stay_readable(embedded, tmp_path):
    output = "payment, fields: {id: int, seller: int, cents: "
    as_text = (output + "int", output + "str"), ("cents * 1", "\"f'{cents} c'\"")
    job = dumped(tmp_path, embedded, *as_text)
    publish(till.job(job), embedded)
    stream(job, embedded, log(tmp_path / "log", 50, payment(2, 7)))
    assert json.loads(run("get", job, "paid", 1, "--store", embedded).stdout)["cents"] == "10 c"
    lines = run("export", job, "paid", "--store", embedded).stdout.splitlines()
    assert [json.loads(line)["cents"] for line in lines] == ["10 c", 7]


def test_of_two_dumps_one_wins_and_the_other_says_so(embedded, tmp_path):
    job, other = dumped(tmp_path, embedded), till.job(tmp_path / "other", DOUBLED)
    ours, overtaken = snapshot(tmp_path / "ours", [1, 2], cents=7), []

    def overtake(*progress):
        if not overtaken:
            overtaken.append(full(other, embedded, tmp_path / "first", "log.000001:5"))

    with driver(job, embedded) as each, pytest.raises(TidemillError, match="has changed nothing"):
        each.show = overtake
        passes.full(each, str(ours), passes.Flags("log.000001:9"))
    rebuild(other, embedded)
    assert cents(other, embedded) == {1: 20, 2: 20}
    found = status(other, embedded)
    assert (found.versions[0].id, found.problems) == (revisions.id_of(load_job(other)), [])


def test_a_dump_whose_engine_fails_is_not_taken_for_a_refused_one(embedded, tmp_path):
    def fail(work, tasks):
        raise OSError("the cluster has gone")

    job = dumped(tmp_path, embedded)
    with driver(job, embedded) as each, pytest.raises(TidemillError, match="the engine failed"):
        each.container.run = fail
        passes.full(each, str(tmp_path / "first"), passes.Flags("log.000001:9"))
    assert status(job, embedded).problems == ["a full stopped in its load pass: run it again"]


def test_a_table_with_rows_and_no_owner_is_not_taken(store, embedded, tmp_path):
    store.replace("paid", {b"1": {b"id": b"1"}}, store.ticket("older.state"))
    with pytest.raises(TidemillError, match="paid has rows of another job"):
        dumped(tmp_path, embedded)
