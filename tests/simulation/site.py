"""Tidemill's commands, as processes on the simulated machine."""

import json
import tempfile
from collections import Counter
from contextlib import nullcontext
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

from tests.simulation.machine import Event, Machine, Thread, clock, take_over_the_code
from tidemill import Container, Feed, Sink, Source, load_job, plugins
from tidemill.core import trees
from tidemill.formats.message import Message
from tidemill.model.settings import Conf
from tidemill.operations import deploy, publish, status
from tidemill.runtime import passes, revisions, session
from tidemill.runtime.driver import Driver
from tidemill.runtime.stream import reader
from tidemill.state.rows import RowCodec
from tidemill.state.state import State

LEASE_S = 600
FOLDER = tempfile.TemporaryDirectory(prefix="tidemill-")


class LogFeed(Feed):
    def open(self):
        self._log = Site.current.inputs[self.input.location.partition("://")[2]]
        self._at = int(self.saved() or 0)

    def read(self, limit):
        machine = Machine.current
        if self._at == len(self._log):
            if self.input.until_idle:
                return None
            machine.wait(lambda: self._at < len(self._log), 1)
        now, taken = (
            int(clock() * 1000),
            self._log[self._at : self._at + machine.dice.randint(1, 9)],
        )
        if not taken:
            self._times[""] = now
            return self.batch([])
        messages = [Message(data, "the log", 0, (source,)) for source, data in taken]
        self._at += len(taken)
        return self.batch(messages, partial(self.save, str(self._at)))


class LogSource(Source):
    feed = LogFeed


class Receiver(Sink):
    """The weakest that may take rows: the last write wins. It is a table of the machine's store."""

    keeps_tickets = False

    def write(self, updates):
        if not self.table:
            Site.current.sent.update(update.record["key"]["id"] for update in updates)
            return
        rows = {each.id: {b"row": json.dumps(_plain(each.record)).encode()} for each in updates}
        self._reach().put(self.url, rows)

    def prepare(self):
        self._reach()
        return str(Site.current.wipes[self.url])

    def held(self):
        return iter(_received(self._reach(), self.url).items())

    def _reach(self):
        if Machine.current.now < Site.current.receivers_down_until:
            raise ConnectionError("it is down")
        return Machine.current.store


def _received(store, url):
    rows = (row for page in store.pages(url) for row in page.items())
    return {id: json.loads(cells[b"row"]) for id, cells in rows}


def _plain(record):
    def plain(value):
        return int(value.timestamp() * 1000) if isinstance(value, datetime) else value

    return record and {name: plain(v) for name, v in record.items() if name != "alert_id"}


class Engine(Container):
    """Does tasks in any order, on two threads, and some of them twice."""

    def __init__(self, job):
        self._job = job

    def run(self, work, tasks):
        dice, errors = Machine.current.dice, []
        todo = [*tasks, *(task for task in tasks if dice.random() < 0.05)]
        dice.shuffle(todo)

        def perform():
            try:
                with session.Session(work, self._job) as each:
                    while todo and not errors:
                        each.perform(todo.pop())
            except Exception as error:
                errors.append(error)

        threads = [Thread(perform) for _ in range(dice.choice((1, 1, 1, 2)))]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            raise errors[0]

    def stream(self, work, input):
        with session.Session(work, self._job) as each:
            for _ in each.follow(input):
                pass


@cache
def _loaded(text):
    (folder := Path(tempfile.mkdtemp(dir=FOLDER.name))).joinpath("job.yaml").write_text(text)
    return load_job(folder)


@cache
def job_of(version):
    return _loaded(version.text())


@cache
def install():
    take_over_the_code()
    ours, load = {"source": LogSource, "sink": Receiver}, plugins.load
    plugins.load = cache(lambda kind, name: ours[kind] if name == "simulated" else load(kind, name))
    installed = plugins.installed
    entry = {"simulated": SimpleNamespace(module="tidemill")}
    plugins.installed = lambda kind: installed(kind) | (entry if kind in ours else {})
    session.open_store = lambda location: Machine.current.store
    # Reading YAML would be most of a life's time.
    revisions.load_job = publish.load_job = lambda path: _loaded(path.read_text())
    reader._loading = nullcontext()  # a real lock, which the simulated processes would share
    has_loaded = SimpleNamespace(returncode=0)
    reader.subprocess = SimpleNamespace(
        run=lambda *_, **__: has_loaded, TimeoutExpired=TimeoutError
    )


class Site:
    def __init__(self, machine, inputs, dice):
        self.machine, self.inputs, self.sent = machine, inputs, set()
        self.wipes, self.receivers_down_until = Counter(), 0
        tuning = {"threads": dice.choice((1, 1, 2)), "page_rows": dice.choice((2, 4000, 4000))}
        tuning |= {"fanout_rows": dice.choice((1, 1000)), "lease_s": LEASE_S, "processes": 1}
        self._conf = Conf(worker=tuning)
        trees.LEAF = dice.choice((2, 128))
        Site.current = self

    def stream(self, version, input, until_idle=False):
        url = f"simulated://{input}"
        return self._start("stream", version, lambda d: d.stream(url, until_idle=until_idle))

    def full(self, version, folder, as_of, **flags):
        given = passes.Flags(as_of, **flags)
        return self._start("full", version, lambda d: passes.full(d, str(folder), given))

    def rebuild(self, version):
        return self._start("rebuild", version, passes.rebuild)

    def publish(self, version, restores=False):
        return self._start(
            "publish", version, lambda d: publish.publish(d.state, d.tuning, restores)
        )

    def deploy(self, version, folder, as_of, **flags):
        given = passes.Flags(as_of, allow_deletes=True, **flags)
        return self._start("deploy", version, lambda d: deploy.deploy(d, str(folder), given))

    def earlier(self, version):
        return publish.earlier_revision(self._state(version))

    def id_of(self, version):
        return revisions.id_of(job_of(version))

    def release(self, version):
        return self._state(version).release()

    def status(self, version):
        return status.read(self._state(version), max_lag_s=60)[0]

    def forget(self, version):
        status.forget_the_gone(self._state(version))

    def export(self, version, table):
        rows = RowCodec(job_of(version).tables[table], state := self._state(version))
        return list(map(_plain, rows.export(state.store)))

    def received(self, table):
        return [*filter(None, _received(self.machine.store, f"simulated://{table}").values())]

    def wipe(self, table):
        store, url = self.machine.store, f"simulated://{table}"
        store.put(url, {id: {b"row": b"null"} for id in _received(store, url)})
        self.wipes[url] += 1

    def compact(self, version):
        """HBase forgets its deletes in the end."""
        for table in job_of(version).tables:
            self.machine.store.compact(table, int(self.machine.now - LEASE_S) * 1000)

    def _state(self, version):
        return State(job_of(version), self.machine.store)

    def _start(self, command, version, action):
        driver = Driver(self._state(version), Engine(job_of(version)), self._conf, stop := Event())
        skew_s = self.machine.dice.choice((0, 0, -0.9, 0.9))
        process = self.machine.start(command, partial(action, driver), skew_s)
        process.terminate = stop.set
        return process
