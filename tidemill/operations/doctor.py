"""Check all that a job needs around it, and say what to do about each fault.

It writes no row and moves no position, so it may run beside a stream.
"""

import socket
import ssl
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from tidemill.connectors.files.source import Files
from tidemill.core.database import Database
from tidemill.core.sink import open_receiver, replicas
from tidemill.core.source import feed_class, source_class
from tidemill.model.errors import InputError, StoreError, TidemillError
from tidemill.model.settings import expand, without_secrets
from tidemill.model.times import now_ms
from tidemill.runtime import revisions, signing
from tidemill.runtime.driver import Driver
from tidemill.runtime.naming import Given, named
from tidemill.runtime.snapshots import open_origins
from tidemill.runtime.tasks.checks import Ping
from tidemill.state import owners
from tidemill.state.layout import PROBE
from tidemill.state.state import State
from tidemill.stores.hbase import HBaseStore
from tidemill.stores.memory import MemoryStore

MOST_SKEW_MS = 30_000
CONNECT_S = 5
TRIED_MESSAGES = 100
PORTS = {"http": 80, "https": 443, "smtp": 25, "smtps": 465}
UNSIGNED = (
    "there is no key, so whoever can write to the store can run code on every worker: set "
    f"{signing.VARIABLE} wherever the job is published, run or explained"
)


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


Check = Callable[[], str | Finding]
"""Returns what it found to be well. For a fault it raises, with the remedy."""


class Doctor:
    def __init__(self, driver: Driver, engine: str, inputs: Given) -> None:
        self._driver, self._engine, self._inputs = driver, engine, inputs
        self._state, self._job, self._store = driver.state, driver.state.job, driver.state.store

    def findings(self) -> Iterator[Finding]:
        is_reached = False
        for finding in self._reach():
            is_reached |= finding.verdict == "ok"
            yield finding
        if is_reached:
            yield _run("tables", self._tables)
            yield from self._clock()
            yield _run("signing", self._signing)
        for name, location in named(self._job, self._inputs):
            yield _run(f"input {name}".strip(), partial(self._input, name, location))
        if not self._inputs:
            yield Finding("note", "inputs", "none was checked: give each with --input")
        for name, options in self._job.receivers.items():
            yield _run(f"receiver {name}", partial(self._receiver, name), options)
        for name, table in self._job.tables.items():
            if "redis" in table.sinks.values():
                yield _run(f"Redis of {name}", partial(self._replica, name), table.sinks)
        if is_reached:
            yield _run(f"engine {self._engine}", self._run_a_task)

    def _reach(self) -> Iterator[Finding]:
        if not isinstance(self._store, HBaseStore):
            yield _run("store", lambda: self._store.probe() or "it opens")  # type: ignore[func-returns-value]
            return
        for address, fault in self._store.faults():
            yield Finding("FAIL" if fault else "ok", f"gateway {address}", fault or "it answers")

    def _tables(self) -> str | Finding:
        state, store = self._state, self._store
        release = state.stored()
        owners.check(self._job, store, release)
        if isinstance(store, HBaseStore):
            try:
                for name in state.table, state.sets, *self._job.tables:
                    _check_family(name, store.family(name))
            except StoreError as error:
                if "lacks the right C" not in str(error):
                    raise
                return Finding(
                    "note", "tables", "only a user with the right C can see their settings"
                )
        return (
            "they are this job's" if release else "there are none yet: `tidemill full` makes them"
        )

    def _clock(self) -> Iterator[Finding]:
        """Tickets are HBase's timestamps, and its own deletes go by its clock."""
        if not isinstance(store := self._store, HBaseStore):
            return

        def check() -> str:
            before = now_ms()
            theirs = store.server_time(self._state.table, PROBE.join(uuid.uuid4().hex))
            if (skew := max(before - theirs, theirs - now_ms(), 0)) > MOST_SKEW_MS:
                raise TidemillError(f"it is {skew / 1000:,.0f} s from HBase's: run NTP on both")
            if (ahead := store.last_ticket(self._state.table) - theirs) > MOST_SKEW_MS:
                raise TidemillError(
                    f"the tickets are {ahead / 1000:,.0f} s ahead, so some worker's clock is "
                    "or was fast: run NTP there"
                )
            return "it agrees with HBase's, and this user may write"

        yield _run("clock", check)
        purge = "hbase.hstore.time.to.purge.deletes"
        yield Finding("note", "settings", f"Thrift cannot tell if {purge} is a day or more")

    def _signing(self) -> str | Finding:
        if not signing.keys():
            return Finding("note", "signing", UNSIGNED)
        if not (known := revisions.history(self._state)):
            return "there is a key, and the first version will be signed"
        revisions.files(self._state, known[0].id)
        return f"version {known[0].id} verifies"

    def _input(self, upstream: str, location: str) -> str | Finding:
        """Against a store in memory, so that no position moves."""
        state = State(self._job, MemoryStore())
        state.join()
        driver = Driver(state, self._driver.container, self._driver.conf)
        input, kind = driver.input(location, upstream=upstream), source_class(location)[1]
        if not (kind.feed or issubclass(kind, Files)):
            return Finding("note", "input", f"{input.name} can be checked only by reading it all")
        is_folder = issubclass(kind, Files) and Path(location).is_dir()
        if issubclass(kind, Database) or not kind.feed or is_folder:
            try:
                with open_origins(driver, [f"{upstream}={location}".removeprefix("=")], None):
                    return f"{input.name} has what the job reads"
            except InputError as error:
                if not is_folder or Path(location, "_as_of").exists():
                    raise
                why = str(error).partition("\n")[0]
                return Finding("note", "input", f"only a stream can read this folder: {why}")
        with closing(feed := feed_class(input)(input, state)):
            if issubclass(kind, Files):  # a reader of Kafka would join a group
                for _ in range(2):  # the second raises what has cut the first short
                    feed.poll(TRIED_MESSAGES)
            return f"{input.name} opens"

    def _receiver(self, name: str) -> str | Finding:
        options, route = self._job.receivers[name], self._job.routes.get(name)
        url, state = urlsplit(expand(options.url)), State(self._job, MemoryStore())
        table = route.table if route else None
        with closing(open_receiver(options, state, self._driver.tuning, table)) as sink:
            if route:
                sink.prepare()
                return "it is ready for rows"
        if url.scheme in ("store", "queue"):
            return "it is in the store"
        first = urlsplit(f"//{url.netloc.rpartition('@')[2].partition(',')[0]}")
        if not (first.hostname and (port := first.port or PORTS.get(url.scheme))):
            return Finding("note", f"receiver {name}", "only an alert could try it")
        with socket.create_connection((first.hostname, port), CONNECT_S) as connection:
            if url.scheme in ("https", "smtps"):
                trust = ssl.create_default_context()
                trust.wrap_socket(connection, server_hostname=first.hostname).close()
        return Finding("note", f"receiver {name}", "it connects; only an alert could try its login")

    def _replica(self, name: str) -> str:
        replicas(self._state, self._driver.tuning, [self._job.tables[name]])[name].probe()
        return "it answers"

    def _run_a_task(self) -> str:
        try:
            counts = self._driver.run_once("doctor", [Ping(now_ms())])
        except TidemillError as error:
            raise TidemillError(
                f"{' '.join(str(error).split())[-300:]}; the task's log has more. A node needs "
                "this Python, a way to the store, and its `ca` and krb5.conf"
            ) from None
        if counts["early_s"] * 1000 > MOST_SKEW_MS:
            raise TidemillError(f"a node's clock is {counts['early_s']} s or more behind: run NTP")
        return "a task loaded the job and reached the store"


def _check_family(table: str, family: dict[str, Any] | None) -> None:
    if family == {}:
        raise TidemillError(f"{table} lacks the family d: make it with `tidemill ddl`")
    if family and 0 <= family["time_to_live"] < 2**31 - 1:
        raise TidemillError(f"{table} has a TTL, which would delete live rows: remove it")
    if family and family["max_versions"] != 1:
        raise TidemillError(f"{table} keeps old cells: alter it to VERSIONS => 1")


def _run(subject: str, check: Check, settings: object = "") -> Finding:
    try:
        found = check()
    except Exception as error:
        remedy = (
            ""
            if isinstance(error, TidemillError | ImportError)
            else "; check its URL, and that it runs"
        )
        return Finding("FAIL", subject, without_secrets(error, settings) + remedy)
    return found if isinstance(found, Finding) else Finding("ok", subject, found)
