import pytest

from tests.support.catalog import JOB, change, names, renamed
from tests.support.helpers import eventually
from tidemill import Worker
from tidemill.core.writer import Writer
from tidemill.model.settings import Tuning
from tidemill.state import fanouts
from tidemill.state.heartbeat import Reporter
from tidemill.state.values import Heartbeat
from tidemill.stores.memory import MemoryStore


def stocked(store, worker=""):
    writer = Writer(JOB, store, Tuning(fanout_rows=3), worker=worker)
    writer.state.join()
    items = [change("item", 1, id=n, seller_id=7, status="on_sale") for n in range(10)]
    writer.apply(items + renamed(1))
    return writer


@pytest.fixture
def writer():
    return stocked(MemoryStore())


def test_a_large_fanout_is_stored_and_a_begun_pass_ends_before_the_next(writer):
    store = writer.state.store
    writer.apply(renamed(2))
    assert names(store) == ["v1"] * 10
    writer.fanouts.advance(4)
    writer.apply(renamed(3))
    writer.apply(renamed(4))
    writer.fanouts.advance(4)
    assert names(store) == ["v2"] * 4 + ["v4"] * 4 + ["v1"] * 2
    assert [writer.fanouts.advance(4) for _ in range(5)] == [True] * 4 + [False]
    assert names(store) == ["v4"] * 10


def test_a_slow_workers_cursor_does_not_stand_for_a_later_change(writer):
    def stall(source, roots):
        writer.build_roots(source, roots)
        writer.apply(renamed(3))
        writer.fanouts.advance(2)

    writer.apply(renamed(2))
    fanouts.FanOuts(writer.state, stall).advance(8)
    writer.finish()
    assert names(writer.state.store) == ["v3"] * 10


def test_a_worker_adopts_what_a_dead_one_left(store, monkeypatch):
    stocked(store, "another").apply(renamed(2))
    writer = Writer(JOB, store, Tuning())
    Reporter(writer.state, Heartbeat("another")).beat({})
    assert not writer.fanouts.advance()
    monkeypatch.setattr("tidemill.state.heartbeat.TAKEOVER_MS", 0)
    with Worker(JOB, store):
        eventually(lambda: names(store) == ["v2"] * 10)


def test_flush_waits_for_fanouts(writer):
    with Worker(JOB, writer.state.store, fanout_rows=3) as worker:
        worker.submit(renamed(2))
        worker.flush()
        assert names(writer.state.store) == ["v2"] * 10
        assert not fanouts.pending(writer.state)


def test_a_walk_that_stands_still_is_taken_from_a_worker_that_beats(store, monkeypatch):
    stocked(store, "stuck").apply(renamed(2))
    writer = Writer(JOB, store, Tuning())
    Reporter(writer.state, Heartbeat("stuck")).beat({})
    monkeypatch.setattr(fanouts, "STUCK_S", 0)
    assert writer.fanouts.advance()
    assert names(store) == ["v2"] * 10
