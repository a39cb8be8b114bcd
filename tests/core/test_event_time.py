"""Expiry and alerts go by times that one event, or one clock, cannot spoil."""

import time

import pytest

from tests.support.helpers import append, full, rebuild, stream, table, write
from tests.support.shop import write_lines
from tidemill.model.errors import TidemillError
from tidemill.model.times import now_ms

DAY, YEAR_2100 = 86_400_000, 4_102_444_800_000
CLICKS = """
name: clicks
sources: {click: {id: id, time: at, keep: 30d, fields: &f {id: int, at: int, page: int}}}
tables: {seen: {row_per: click, fields: *f}}
chains: {click: {save: {use: put, input: click, table: seen}}}
totals: {daily: {from: click, by: page, every: 1d, values: {n: count}}}
"""
WAITS = """
name: waits
sources:
  ask: &events {id: id, time: at, fields: {id: int, at: int}}
  reply: *events
rules: {ignored: {after: ask, expect: reply, by: id, within: 1m}}
"""


def clicks(times, first_id):
    return [{"id": id, "at": at, "page": 1} for id, at in enumerate(times, first_id)]


def test_an_event_from_the_future_makes_none_expire(embedded, tmp_path):
    job, path = write(tmp_path / "job", job_yaml=CLICKS), tmp_path / "click.jsonl"
    for first_id, times in (0, [now_ms()] * 100), (100, [YEAR_2100]), (101, [now_ms()]):
        append(path, clicks(times, first_id))
        stream(job, embedded, path)
    assert sorted(table(job, embedded, "seen")) == list(range(102))


@pytest.mark.parametrize("is_dumped_first", [True, False])
def test_an_archive_and_a_stream_give_the_same_totals_in_either_order(
    embedded, tmp_path, is_dumped_first
):
    job, archive, now = write(tmp_path / "job", job_yaml=CLICKS), write(tmp_path / "old"), now_ms()
    write_lines(archive / "click.jsonl", clicks((now - n * DAY for n in range(1, 91)), 1))
    today = write_lines(tmp_path / "click.jsonl", clicks([now], 0))
    commands = [lambda: full(job, embedded, archive), lambda: stream(job, embedded, today)]
    for command in commands if is_dumped_first else reversed(commands):
        command()
    assert [row["n"] for row in table(job, embedded, "daily").values()] == [1] * 91
    assert len(table(job, embedded, "seen")) < 35


def test_tickets_that_run_ahead_raise_no_alert_early(store, embedded, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 120)
        store.ticket("waits.state")
    assert store.last_ticket("waits.state") > now_ms() + 100_000
    job = write(tmp_path, job_yaml=WAITS, reply_jsonl="")
    write_lines(job / "ask.jsonl", [{"id": 1, "at": now_ms() - 70_000}, {"id": 2, "at": now_ms()}])
    full(job, embedded, job)
    assert [row["id"] for row in table(job, embedded, "ignored").values()] == [1]


def counts(job, location, name):
    return sum(row["n"] for row in table(job, location, name).values())


def aged(tmp_path, location, text):
    """Dump a click a day for 40 days, of which `keep` leaves some 30."""
    job, now = write(tmp_path / "job", job_yaml=text), now_ms()
    write_lines(
        write(tmp_path / "old") / "click.jsonl", clicks((now - n * DAY for n in range(40)), 0)
    )
    full(job, location, tmp_path / "old")
    return job


def test_a_total_by_another_time_does_not_freeze(embedded, tmp_path):
    job = aged(tmp_path, embedded, CLICKS.replace("by: page,", "time: page,"))
    stream(job, embedded, write_lines(tmp_path / "click.jsonl", clicks([now_ms()], 99)))
    assert counts(job, embedded, "daily") == len(table(job, embedded, "seen")) > 30


def test_a_total_with_a_longer_period_is_live_at_once_and_whole_after_a_dump(embedded, tmp_path):
    job = aged(tmp_path, embedded, CLICKS)
    longer = CLICKS.replace("1d", "9999d")
    with pytest.raises(TidemillError, match="frozen rows of daily has changed"):
        rebuild(write(job, job_yaml=longer), embedded)
    rebuild(write(job, job_yaml=longer.replace("daily", "ever")), embedded)
    assert counts(job, embedded, "ever") == len(table(job, embedded, "seen")) > 0
    full(job, embedded, tmp_path / "old")
    assert counts(job, embedded, "ever") == 40


def test_a_slip_in_keep_is_refused_or_can_be_taken_back(embedded, tmp_path):
    job = aged(tmp_path, embedded, CLICKS)
    kept = table(job, embedded, "seen")
    with pytest.raises(TidemillError, match="falls from 30d to 30m"):
        rebuild(write(job, job_yaml=CLICKS.replace("30d", "30m")), embedded)
    rebuild(write(job, job_yaml=CLICKS.replace("30d", "3d")), embedded)
    assert len(table(job, embedded, "seen")) < 8
    full(write(job, job_yaml=CLICKS), embedded, tmp_path / "old")
    assert (table(job, embedded, "seen"), counts(job, embedded, "daily")) == (kept, 40)


def test_windows_follow_a_change_of_lateness(embedded, tmp_path):
    text = """
    name: hits
    sources:
      hit: {id: id, time: at, arrived: to, lateness: %s,
            fields: {id: int, at: int, to: int, k: int}}
    variables: {hourly: {from: hit, by: k, window: 1h, values: {n: count}}}
    """
    hits = [{"id": id, "at": DAY, "to": DAY + id * 300_000, "k": 1} for id in (0, 1)]
    write_lines(tmp_path / "hit.jsonl", hits)
    for lateness, late in ("10m", 0), ("1m", 1), ("10m", 0):
        full(job := write(tmp_path, job_yaml=text % lateness), embedded, tmp_path)
        found = counts(job, embedded, "hourly"), len(table(job, embedded, "hit_late"))
        assert found == (2 - late, late)
