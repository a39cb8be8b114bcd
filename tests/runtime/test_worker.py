import itertools
import sys
import threading
import weakref
from contextlib import closing

import pytest

from tests.support.helpers import CATALOG, copying, eventually, table
from tidemill import Session, TidemillError, Work, Worker, load_job
from tidemill.core.feed import Input
from tidemill.model.change import upsert, version
from tidemill.model.settings import Tuning
from tidemill.runtime.stream.buffer import Buffer
from tidemill.stores.memory import MemoryStore

JOB = load_job(CATALOG)


def item(key, title="desk"):
    return {"id": key, "seller_id": 7, "title": title, "status": "on_sale"}


class Gated(MemoryStore):
    """Holds each write of output until the test lets it through."""

    def __init__(self):
        super().__init__()
        self.gate, self.sizes = threading.Event(), []

    def replace(self, table, rows, ticket):
        self.sizes += [len(rows)] * (table == "catalog")
        if len(self.sizes) == 1:
            assert self.gate.wait(30)
        super().replace(table, rows, ticket)


def test_a_program_embeds_a_worker(store):
    with Worker(JOB, store) as worker:
        worker.upsert("item", item(1, "new"), position=2)
        worker.upsert("item", item(1, "old"), position=1)
        worker.upsert("seller", {"id": 7, "name": "Depot"}, position=3)
        worker.flush()
        [row] = table(CATALOG, store.location).values()
        assert (row["title"], row["seller_name"]) == ("new", "Depot")
        worker.delete("item", {"id": 1}, position=4)
    assert table(CATALOG, store.location) == {}
    with pytest.raises(TidemillError, match="closed"):
        worker.upsert("item", item(1), position=5)


def test_a_full_buffer_holds_the_caller_and_batches_grow_when_behind():
    store, sent = Gated(), []
    with Worker(JOB, store, threads=1, buffer_records=5, batch_records=3) as worker:
        worker.upsert("item", item(0), position=1)
        eventually(lambda: store.sizes)

        def send():
            for key in range(1, 7):
                worker.upsert("item", item(key), position=1)
                sent.append(key)

        sender = threading.Thread(target=send)
        sender.start()
        eventually(lambda: len(sent) == 5)
        sender.join(0.1)
        assert len(sent) == 5
        store.gate.set()
        sender.join()
    assert store.sizes[:2] == [1, 3]


def test_the_end_of_a_large_poll_shares_a_batch_with_the_next():
    buffer = Buffer(Tuning(batch_records=10, page_rows=2))
    for _ in range(2):
        buffer.put({0: [None] * 12}, None)
    sizes = []
    while buffer.size:
        chunks = buffer.take(0)
        sizes.append(sum(len(chunk.changes) for chunk in chunks))
        buffer.finish(chunks)
    assert sizes == [10, 10, 4]


def test_a_batch_lets_go_of_its_changes_before_it_builds():
    store = Gated()
    with Worker(JOB, store) as worker:
        change = upsert(JOB.sources["item"], item(1), version(JOB.epoch, (0, 1, 0)))
        ours = sys.getrefcount(change)
        worker.submit([change])
        eventually(lambda: store.sizes)
        while_building = sys.getrefcount(change)
        store.gate.set()
    assert while_building == ours


def test_a_position_is_committed_only_after_all_earlier_changes():
    store, commits = Gated(), []
    with Worker(JOB, store, threads=2) as worker:
        worker.upsert("item", item(1), position=1)
        eventually(lambda: store.sizes)
        worker.upsert("item", item(2), position=2)
        worker.submit([], lambda: commits.append(len(store.scan("catalog", b"", None, 9))))
        eventually(lambda: store.get("catalog", [b"2"]))
        assert commits == []
        store.gate.set()
    assert commits == [2]


def test_a_failure_in_a_thread_reaches_the_caller_and_nothing_is_committed():
    class Broken(MemoryStore):
        def replace(self, *_):
            raise OSError("disk")

    commits = []
    with pytest.raises(OSError, match="disk"), Worker(JOB, Broken()) as worker:
        worker.upsert("item", item(1), position=1)
        worker.submit([], lambda: commits.append(1))
    assert commits == []


def test_positions_in_time_keep_their_milliseconds(store, tmp_path):
    job = copying(tmp_path, "{id: int, v: str}", top="versions: time")
    with Worker(load_job(job), store) as worker:
        worker.upsert("t", {"id": 1, "v": "new"}, "2020-07-17T10:00:00.9Z")
        worker.upsert("t", {"id": 1, "v": "old"}, "2020-07-17T10:00:00.1Z")
    assert table(job, store.location)[1]["v"] == "new"


class ByThread(MemoryStore):
    def __init__(self):
        super().__init__()
        self.writes = []

    def replace(self, table, rows, ticket):
        self.writes += [(key, threading.current_thread()) for key in rows if table == "catalog"]
        super().replace(table, rows, ticket)

    def threads(self, keys):
        return {thread for key, thread in self.writes if int(key) in keys}


def test_dispatch_by_a_field_keeps_each_value_on_one_thread():
    store = ByThread()
    with Worker(JOB, store, threads=3, dispatch="seller_id") as worker:
        for key in range(200):
            worker.upsert("item", item(key) | {"seller_id": key % 10}, position=1)
    assert {len(store.threads(range(seller, 200, 10))) for seller in range(10)} == {1}
    assert len(store.threads(range(200))) == 3
    with pytest.raises(TidemillError, match="did you mean 'seller_id'"):
        Worker(JOB, store, dispatch="seler_id")


def test_a_busy_lane_may_fill_the_buffer_that_idle_ones_leave():
    store = Gated()
    with Worker(JOB, store, threads=4, dispatch="seller_id", buffer_records=8) as worker:
        worker.upsert("item", item(0), position=1)
        eventually(lambda: store.sizes)
        for key in range(1, 9):
            worker.upsert("item", item(key), position=1)
        store.gate.set()
    assert store.sizes == [1, 8]


def test_a_hot_key_gets_its_own_thread_collapses_and_is_released(monkeypatch):
    monkeypatch.setattr("tidemill.runtime.stream.dispatch.WINDOW_S", 0.2)
    store, positions = ByThread(), itertools.count(1)

    def send(key, times=1):
        for _ in range(times):
            worker.upsert("item", item(key, f"v{(at := next(positions))}"), at)
        return at

    with Worker(JOB, store, threads=1) as worker:
        eventually(lambda: send(1, 50) and worker.counts["hot"])
        worker.flush()
        store.writes.clear()
        last = send(1, 500)
        send(2)
        worker.flush()
        assert store.get("catalog", [b"1"])[b"1"][b"title"] == b"v%d" % last
        assert len(store.writes) < 50
        assert not store.threads([1]) & store.threads([2])
        eventually(lambda: send(1) and store.threads([1]) & store.threads([2]))


def test_a_quiet_stream_frees_cycles(embedded, tmp_path):
    class Cycle:
        pass

    work = Work(str(CATALOG), embedded, {}, "attempt")
    (tmp_path / "log").touch()
    with Session(work) as session:
        session.writer.state.join()
        with closing(session.follow(Input(str(tmp_path / "log")))) as polls:
            next(polls)
            cycle = Cycle()
            cycle.itself, is_alive = cycle, weakref.ref(cycle)
            del cycle
            eventually(lambda: next(polls) == 0 and not is_alive(), seconds=30)
