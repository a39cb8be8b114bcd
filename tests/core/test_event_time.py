"""Expiry and alerts go by times that one event, or one clock, cannot spoil."""

import time

import pytest

from tests.support.helpers import append, full, stream, table, write
from tests.support.shop import write_lines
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
