"""Threads, a clock and a store that one seed controls.

Each thread of the real code is a greenlet, and runs until it calls the store or has to wait. Time
passes only when every thread is waiting.
"""

import gc
import os
import sys
from collections import defaultdict, deque
from functools import partial
from itertools import count
from queue import Empty
from random import Random
from types import SimpleNamespace

from greenlet import GreenletExit, getcurrent, greenlet

from tidemill.model.errors import StoreError
from tidemill.stores import folds
from tidemill.stores.memory import MemoryStore

START = 1_700_000_000.0
TICK_S = 2.0
"""The least step of the clock. Sleepers wake late, as they may anywhere, and a life is cheaper."""
NEVER = float("inf")
folds.MARKERS = 2  # lives are short


class Process:
    def __init__(self, name, skew_s=0.0):
        self.name, self.skew_s = name, skew_s
        self.is_paused = self.is_dead = self.is_done = False
        self.error = None
        self.trap = None
        """(what, writes): `pause`, `kill` or `cut` it, after that many more writes."""
        self.trapped_tables = ""
        """Only writes to tables whose names begin so count."""


class Machine:
    def __init__(self, seed):
        self.dice, self.now, self.threads = Random(seed), START, []
        self.outside, self.main = Process("the harness"), getcurrent()
        self.process = self.outside
        self.switching = self.dice.choice((0.02, 0.1, 0.4))
        self.losing = self.dice.choice((0, 0, 0.02))
        self.store, self.instants = self.dice.choice((Store, Store, FoldingStore))(), count()
        Machine.current = self

    def start(self, name, action, skew_s=0.0):
        process = Process(name, skew_s)

        def main():
            try:
                action()
            except Exception as error:
                process.error = error
            process.is_done = process.is_dead = True

        Thread(main).start(process)
        return process

    def run(self):
        """Run until every thread waits."""
        while True:
            self.threads = [t for t in self.threads if t.is_alive()]
            ready = [t for t in self.threads if t.is_ready(self.now)]
            if not ready:
                self.process = self.outside
                return
            for _ in range(2):
                self.dice.shuffle(ready)
                for thread in ready:
                    if thread.is_alive() and thread.is_ready(self.now):
                        self.process = thread.process
                        thread.greenlet.switch()

    def tick(self, seconds=TICK_S):
        self.now += seconds
        self.run()

    def wait(self, condition, timeout=None):
        """Called by a thread. Returns whether the condition came true."""
        if self.process.is_dead and getcurrent() is not self.main:
            raise GreenletExit
        if not condition():
            self.suspend(condition, NEVER if timeout is None else self.now + timeout)
        return condition()

    def suspend(self, condition=lambda: True, deadline=NEVER):
        thread = getcurrent().thread
        thread.condition, thread.deadline = condition, deadline
        self.main.switch()

    def close(self):
        while self.threads:
            self.process = (thread := self.threads.pop()).process
            self.process.is_dead = True
            thread.greenlet.throw()
        self.process = self.outside


class Thread:
    def __init__(self, target=None, args=(), daemon=True):
        self.greenlet = greenlet(lambda: target(*args), Machine.current.main)
        self.greenlet.thread = self
        self.condition, self.deadline = (lambda: True), NEVER

    def start(self, process=None):
        self.process = process or Machine.current.process
        Machine.current.threads.append(self)

    def is_alive(self):
        return not self.greenlet.dead

    def is_ready(self, now):
        process = self.process
        return not (process.is_paused or process.is_dead) and (
            now >= self.deadline or self.condition()
        )

    def join(self):
        Machine.current.wait(lambda: self.greenlet.dead)


class Event:
    flag = False

    def set(self):
        self.flag = True

    def is_set(self):
        return self.flag

    def wait(self, timeout=None):
        return Machine.current.wait(self.is_set, timeout)


class Lock:
    is_held = False

    def __enter__(self):
        if self.is_held:
            Machine.current.wait(lambda: not self.is_held)
        self.is_held = True

    def __exit__(self, *error):
        self.is_held = False


class Condition:
    """Nothing calls the store while it holds one, so it needs no lock."""

    notices = 0

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass

    def notify_all(self):
        self.notices += 1

    def wait_for(self, condition, timeout=None):
        while not condition():
            if not Machine.current.wait(lambda seen=self.notices: self.notices > seen, timeout):
                return


class Queue(deque):
    put = deque.append

    def get(self, timeout=None):
        if not Machine.current.wait(self.__len__, timeout):
            raise Empty
        return self.popleft()


class Future(Event):
    value = error = None
    done = Event.is_set

    def __class_getitem__(cls, kind):
        return cls

    def set_result(self, value):
        self.value, self.flag = value, True

    def set_exception(self, error):
        self.error, self.flag = error, True

    def exception(self):
        return self.error

    def result(self):
        if self.error:
            raise self.error
        return self.value


def clock():
    return Machine.current.now + Machine.current.process.skew_s


def random_bytes(size):
    return Machine.current.dice.randbytes(size)


STAND_INS = {
    "time": SimpleNamespace(
        time=clock,
        time_ns=lambda: int(clock() * 1000) * 1_000_000,
        monotonic=lambda: Machine.current.now - START + next(Machine.current.instants) / 1e9,
        perf_counter_ns=lambda: 0,
        sleep=lambda seconds: Machine.current.wait(bool, seconds),
    ),
    "perf_counter_ns": lambda: 0,
    "gc": SimpleNamespace(set_threshold=gc.set_threshold, collect=lambda generation: 0),
    "threading": SimpleNamespace(Thread=Thread, Event=Event, Lock=Lock, Condition=Condition),
    "queue": SimpleNamespace(SimpleQueue=Queue, Empty=Empty),
    "Future": Future,
    "wait": lambda futures, timeout: SimpleNamespace(done=futures[0].wait(timeout)),
    "uuid": SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=random_bytes(16).hex())),
    "os": SimpleNamespace(**vars(os) | {"urandom": random_bytes}),
}


def take_over_the_code():
    """Put the stand-ins in the place of the standard library, in Tidemill's modules alone."""
    for name, module in list(sys.modules.items()):
        for attribute, stand_in in STAND_INS.items() if name.startswith("tidemill.") else ():
            found = vars(module).get(attribute)
            origin = getattr(found, "__module__", None) or getattr(found, "__name__", "tidemill")
            if not origin.startswith("tidemill"):
                setattr(module, attribute, stand_in)


def _reading(call):
    def read(store, *arguments):
        store.pass_turn()
        return call(store, *arguments)

    return read


def _writing(call):
    def write(store, table, rows, *more):
        machine, process = Machine.current, Machine.current.process
        if not rows:
            return
        store.pass_turn()
        what = store.sprung(table, rows)
        if what:
            # A row is atomic, and a batch is not.
            keys = machine.dice.sample(sorted(rows), machine.dice.randint(0, len(rows)))
            call(store, table, {key: rows[key] for key in keys}, *more)
            if what == "cut":
                raise StoreError("the connection was lost")
            process.is_paused, process.is_dead = what == "pause", what == "kill"
            machine.suspend()
            rows = {key: rows[key] for key in rows if key not in keys}
        call(store, table, rows, *more)
        if store.loses_reply():
            call(store, table, rows, *more)

    return write


class Store(MemoryStore):
    """Each call may hand the turn to another thread, lose its reply, or be a process's last."""

    location = "simulated"

    scan, ticket = _reading(MemoryStore.scan), _reading(MemoryStore.ticket)
    put, delete = _writing(MemoryStore.put), _writing(MemoryStore.delete)
    replace, add = _writing(MemoryStore.replace), _writing(MemoryStore.add)
    enter, withdraw = _writing(MemoryStore.enter), _writing(MemoryStore.withdraw)
    members, sweep = _reading(MemoryStore.members), _reading(MemoryStore.sweep)

    def get(self, table, keys):
        self.pass_turn()
        return super().get(table, keys)

    def swap(self, table, key, name, old, new):
        self.pass_turn()
        is_written = super().swap(table, key, name, old, new)
        if self.loses_reply():  # the HBase store then tries again, and reads the cell
            is_written = super().swap(table, key, name, old, new)
            return is_written or self.get(table, [key]).get(key, {}).get(name) == new
        return is_written

    def cells(self, tables):
        return [(key, name) for t in tables for key, row in self._tables[t].items() for name in row]

    def pass_turn(self):
        machine = Machine.current
        if machine.process is not machine.outside:
            if machine.process.is_dead:
                raise GreenletExit
            if machine.dice.random() < machine.switching:
                machine.suspend()

    def loses_reply(self):
        machine = Machine.current
        if machine.process is machine.outside or machine.dice.random() >= machine.losing:
            return False
        machine.suspend()
        return True

    def sprung(self, table, rows):
        """Count a write against the process's trap. Those that it makes when idle do not count."""
        process = Machine.current.process
        if not process.trap or next(iter(rows)).startswith(
            (b"pulse/", b"progress/", b"live/", b"sending/")
        ):
            return None
        if not table.startswith(process.trapped_tables):
            return None
        what, left = process.trap
        process.trap = (what, left - 1) if left else None
        return None if left else what


class FoldingStore(Store):
    """Folds hot rows as the HBase store does. Each process knows only of the folds it has seen."""

    def __init__(self):
        super().__init__()
        self._folds = defaultdict(lambda: folds.Folds(partial(Store.get, self), self.swap))

    @property
    def folds(self):
        return self._folds[Machine.current.process]

    def get(self, table, keys):
        return self.folds.unfold(table, super().get(table, keys))

    def scan(self, table, start, stop, limit):
        page = super().scan
        return self.folds.scan(table, start, limit, lambda at, n: page(table, at, stop, n))

    def put(self, table, rows):
        super().put(table, self.folds.put(table, rows))

    def delete(self, table, rows):
        super().delete(table, self.folds.delete(table, rows))

    def prune(self, table, rows):
        super().delete(table, plain := self.folds.delete(table, rows))
        self.folds.count_markers(table, plain)

    def cells(self, tables):
        rows = (row for table in tables for row in self.scan(table, b"", None, 10**6).items())
        return [(key, name) for key, cells in rows for name in cells]
