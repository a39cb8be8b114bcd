"""Real writers, with their store calls in a seeded random order, and crashes between any two.

The same schedules must go wrong when a rule is taken out, or they would prove nothing.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.helpers import CATALOG
from tests.support.shop import Shop, binlog
from tidemill import load_job
from tidemill.core.writer import Writer
from tidemill.formats.decoder import Decoder
from tidemill.formats.message import Message
from tidemill.model.change import TOOLS_SNAPSHOT, parse_position, upsert, version
from tidemill.model.settings import Tuning
from tidemill.state.cache import Cache
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.stores.memory import MemoryStore

SEEDS = range(300)
JOB = load_job(CATALOG)


class Crash(Exception):
    pass


class Turns:
    """Lets one thread run at a time. With `stalls`, one that gives way waits for all others."""

    def __init__(self, dice, threads, stalls):
        self.dice, self._stalls = dice, stalls
        self._gates = {n: threading.Semaphore(0) for n in range(threads)}
        self._gates[0].release()

    def wait(self, thread):
        self._gates[thread].acquire()

    def offer(self, thread):
        if self.dice.random() < (0.08 if self._stalls else 0.25):
            self._gates[thread] = self._gates.pop(thread)
            self._wake()
            self.wait(thread)
        if self.dice.random() < 0.02:
            raise Crash

    def leave(self, thread):
        del self._gates[thread]
        if self._gates:
            self._wake()

    def _wake(self):
        gates = list(self._gates.values())
        (gates[0] if self._stalls else self.dice.choice(gates)).release()


class Scheduled:
    def __init__(self, store, turns, thread):
        self._store, self._turns, self._thread = store, turns, thread

    def __getattr__(self, name):
        def call(*arguments):
            self._turns.offer(self._thread)
            return getattr(self._store, name)(*arguments)

        return call


class TicketLast(Scheduled):
    def replace(self, table, rows, ticket):
        self.__getattr__("replace")(table, rows, self.ticket("state"))


class UncheckedCache(Scheduled):
    def overwrite(self, table, rows, ticket):
        pass


class EntryLast(Scheduled):
    held = ()

    def enter(self, *entries):
        self.held = *self.held, entries

    def replace(self, *arguments):
        for entries in self.held:
            self.__getattr__("enter")(*entries)
        self.held = ()
        self.__getattr__("replace")(*arguments)


def converges(seed, kind, role="command"):
    shop, store = Shop(items=3 + seed % 3, seed=seed), MemoryStore()
    start = version(0, parse_position("{}:{}".format(*binlog(0)), "binlog"), TOOLS_SNAPSHOT)
    rows = [(JOB.sources[name], row) for name in shop.tables for row in shop.tables[name].values()]
    snapshot = [upsert(source, row, start) for source, row in rows]
    # With odd seeds the snapshot races too, so that most links are new.
    early, late = ([], snapshot) if seed % 2 else (snapshot, [])
    State(JOB, store).join()
    Writer(JOB, store, Tuning()).apply(early)
    messages = [
        json.dumps(shop.change((5, 3, 3, 3)).debezium()).encode() for _ in range(1 + seed % 7)
    ]
    decode = Decoder(JOB, "debezium", JOB.upstreams[""]).decode
    batches = [decode(Message(message, ""))[0][1] for message in messages + messages[:2]]
    batches += [[change] for change in late]
    shop.random.shuffle(batches)
    turns = Turns(shop.random, threads=4, stalls=seed % 4 > 0)
    caches, tuning = (Cache(1), Cache(1)), Tuning(page_rows=2, fanout_rows=1)

    def work(thread):
        turns.wait(thread)
        try:
            while batches:
                batch = batches.pop()
                while batch:
                    with suppress(Crash):
                        ours, cache = kind(store, turns, thread), caches[thread % 2]
                        writer = Writer(JOB, ours, tuning, cache, role=role)
                        writer.apply(batch, is_logged=role == "stream" and seed % 3 > 0)
                        batch = None
                        writer.fanouts.advance(1 + thread)
        finally:
            turns.leave(thread)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    Writer(JOB, store, tuning).finish()
    return {
        row["id"]: row for row in RowCodec(JOB.table("catalog")).export(store)
    } == shop.expected()


@pytest.mark.parametrize("role", ["stream", pytest.param("command", marks=pytest.mark.services)])
def test_every_schedule_converges(role):
    assert [seed for seed in SEEDS if not converges(seed, Scheduled, role)] == []


@pytest.mark.parametrize("kind", [TicketLast, EntryLast, UncheckedCache])
def test_some_schedule_goes_wrong_without_a_rule(kind):
    assert not all(converges(seed, kind) for seed in SEEDS)
