"""What one `full` or `verify` reads: for each upstream, a folder or a database."""

import logging
import re
import tempfile
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tidemill.connectors.files.parts import Part
from tidemill.connectors.files.snapshot import CHANGES, Snapshot, write_snapshot
from tidemill.core.database import Database
from tidemill.core.meter import labelled
from tidemill.core.source import source_class
from tidemill.model.change import Position, parse_position
from tidemill.model.errors import InputError, NeedsDump, Stopped, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.upstreams import Upstream
from tidemill.runtime.driver import Driver
from tidemill.runtime.naming import Given, by_upstream, default_upstream
from tidemill.runtime.tasks.reading import DatabasePart
from tidemill.state import clashes
from tidemill.state.layout import MIRROR, PLAN, SCRATCH
from tidemill.state.state import State
from tidemill.state.values import KeyRange, Plan

KEYS_AT_ONCE = 500
LONG_LOAD_BYTES = 4 << 20
LOOKS = 3
"""Shards are asked one after another, so a row that keeps moving may be seen twice again."""

log = logging.getLogger("tidemill")


class Taken(NamedTuple):
    """A snapshot that is ready to be loaded."""

    position: Position
    parts: Sequence[Part | DatabasePart]
    manifest: Mapping[str, int] | None
    """The rows that each source should have. None for a database, which cannot be cut short."""
    tables: dict[str, Any] = {}  # noqa: RUF012
    database: str = ""
    is_long: bool = False
    changes: Sequence[Part] = ()
    """The files of the log's messages, if some source keeps history."""


class Origin(ABC):
    """Where one upstream's snapshot comes from."""

    upstream: Upstream
    is_typed: bool
    """A person gave its position."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """A dump resumes an earlier one only if this is the same."""

    @abstractmethod
    def take(self, run: int | None, unless_given: Position | None = None) -> Taken:
        """A dump gives its run. `unless_given` stands in for a position that a folder lacks."""

    def prepare(self) -> None:  # noqa: B027
        """Have the log tell of every source, before a stream looks for a new one there."""

    def end(self) -> Position:
        """Once it is loaded: how far the log may have got into its rows."""
        return 0, 0, 0


class Files(Origin):
    def __init__(
        self,
        driver: Driver,
        upstream: Upstream,
        snapshot: Snapshot,
        as_of: str | None,
        is_copy: bool,
    ) -> None:
        self._driver, self.upstream, self.snapshot, self._as_of = driver, upstream, snapshot, as_of
        self.is_typed = bool(as_of) or not is_copy

    @property
    def identity(self) -> object:
        return self.upstream.name, self.snapshot.position(self._as_of), self.snapshot.entries()

    def take(self, run: int | None, unless_given: Position | None = None) -> Taken:
        snapshot, as_of = self.snapshot, self._as_of
        is_lacking = unless_given and snapshot.given_position(as_of) is None
        position = unless_given if unless_given and is_lacking else snapshot.position(as_of)
        is_long = sum(entry.size for entry in snapshot.entries()) > LONG_LOAD_BYTES
        found = self._driver.parts(snapshot)
        parts, changes = (
            [p for p in found if (p.kind == CHANGES) == each] for each in (False, True)
        )
        return Taken(position, parts, snapshot.manifest(), is_long=is_long, changes=changes)


class Live(Origin):
    """A database that goes on changing as it is read."""

    def __init__(
        self, driver: Driver, database: Database, as_of: str | None, only: Collection[str]
    ) -> None:
        self._driver, self._database, self._as_of = driver, database, as_of
        self._sources = [each for each in database.sources if not only or each.name in only]
        self.upstream, self.is_typed = database.upstream, bool(as_of)
        self._waiting_since: float | None = None
        database.check()
        if only:  # or one source might come from a staging copy
            database.check_is_the_dumped_one()

    @property
    def identity(self) -> object:
        return self.upstream.name, self._database.input.name, self._as_of, self._database.tables

    def take(self, run: int | None, unless_given: Position | None = None) -> Taken:
        state, tuning, name = self._driver.state, self._driver.tuning, self.upstream.name.encode()
        if run and (saved := state.row(PLAN.join(run)).get(b"@" + name)):
            plan = PLAN.cell.decode(saved)
        else:
            plan = self._plan(will_follow=bool(run and not state.noted(SCRATCH)))
            if run:
                state.put({PLAN.join(run): {b"@" + name: PLAN.cell.encode(plan)}})
        self._database.close()  # or the server may hang up while the tasks run
        rows_s = tuning.snapshot_rows_s and tuning.snapshot_rows_s / tuning.cores
        parts = [DatabasePart(self._database.input, each, rows_s) for each in plan.ranges]
        is_long = any(each.until for each in plan.ranges)  # some table needs several tasks
        return Taken(plan.position, parts, None, plan.tables, self._database.database, is_long)

    def prepare(self) -> None:
        self._database.prepare(will_follow=True)

    def end(self) -> Position:
        return self._database.log_end()

    def fetch(self, source: SourceSchema, keys: Sequence[bytes]) -> Iterator[tuple[str, Record]]:
        """Yield the rows that have these keys, each with its table."""
        for table in self._database.tables[source.name]:
            for at in range(0, len(keys), KEYS_AT_ONCE):
                found = self._database.fetch(source, table, keys[at : at + KEYS_AT_ONCE])
                yield from ((table.shard, record) for record in found)

    def position(self) -> Position:
        """Return one before which a query now sees every change."""
        if self._as_of:
            return parse_position(self._as_of, self.upstream.kind)
        return self._database.visible_position(self._wait)

    def shards_with(self, source: SourceSchema, key: bytes) -> list[str]:
        tables = self._database.tables.get(source.name, ())
        return [table.shard for table in tables if self._database.fetch(source, table, [key])]

    def _plan(self, will_follow: bool) -> Plan:
        database, ranges = self._database, list[KeyRange]()
        tables, position = database.prepare(will_follow), self.position()
        for source in self._sources:
            for table in database.tables[source.name]:
                for each in database.ranges(source, table, self._driver.tuning.task_rows):
                    ranges.append(each)
                    _check_stop(self._driver)
        return Plan(position, tables, ranges)

    def _wait(self, reason: str) -> None:
        _check_stop(self._driver)
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() > self._waiting_since + 5:
            log.warning("%s: waiting for %s", self._database.name, reason)
            self._waiting_since += 60
        time.sleep(0.05)


@contextmanager
def open_origins(
    driver: Driver, inputs: Given, as_of: Given, only: Collection[str] = ()
) -> Iterator[list[Origin]]:
    """A snapshot that is neither a folder nor a database is first copied to a folder.

    With `only`, they give just those sources, and an input that has none of them is not opened.
    """
    job = driver.state.job
    locations = by_upstream(job, inputs, "--input") or {default_upstream(job): ""}
    positions = by_upstream(job, as_of, "--as-of")
    has_several = len(job.upstreams.keys() - {""}) > 1
    if has_several and (unnamed := positions.pop("", None)):
        if unnamed != "0":
            raise TidemillError("say which upstream a position is of, as in --as-of NAME=POSITION")
        positions = dict.fromkeys(locations, unnamed) | positions
    for name in positions.keys() - locations.keys():
        raise TidemillError(f"--as-of names {name}, and no --input does")
    if only:
        needed = {upstream for name in only for upstream in job.sources[name].upstreams}
        if missing := sorted(needed - {name for name in locations if locations[name]}):
            options = " ".join(f"--input {name}=...".replace(" =", " ") for name in missing)
            raise NeedsDump(f"a snapshot of {', '.join(only)} is needed: give {options}")
        locations = {name: locations[name] for name in sorted(needed)}
    with ExitStack() as stack:
        yield [_origin(driver, stack, n, at, positions.get(n), only) for n, at in locations.items()]


def _origin(
    driver: Driver,
    stack: ExitStack,
    name: str,
    location: str,
    as_of: str | None,
    only: Collection[str],
) -> Origin:
    job, input = driver.state.job, driver.input(location, upstream=name)
    has_events = name == default_upstream(job) and not only
    source = source_class(location)[1](input, driver.state) if location else None
    if isinstance(source, Database):
        stack.enter_context(closing(source))
        for each in job.events.values() if not (name or only) else ():
            if not each.options.poll:
                raise InputError(
                    f"a database gives tables, and {each.name} is a source of events: give it a "
                    "`key`, read it with `poll`, or declare `upstreams` to load the two apart"
                )
        return Live(driver, source, as_of, only)
    if not (folder := source and source.folder()):
        copy = stack.enter_context(tempfile.TemporaryDirectory(prefix="tidemill-"))
        stack.enter_context(_naming_input(copy, input.name))
        for counts in write_snapshot(job, source, Path(copy), only) if source else ():
            driver.show("copy", counts, None)
            _check_stop(driver)
    has_events = has_events and (bool(folder) or not name)
    snapshot = Snapshot(job, folder or copy, name, has_events, only, has_changes=bool(folder))
    return Files(driver, job.upstreams[name], snapshot, as_of, is_copy=not folder)


@contextmanager
def _naming_input(copy: str, name: str) -> Iterator[None]:
    """The user has never heard of the copy, and it is gone by the time that they read the error."""
    try:
        yield
    except TidemillError as error:
        place = re.escape(str(Path(copy).resolve())) + r"/([^/]+?)\.jsonl(?::(\d+))?"
        named = re.sub(place, lambda m: f"{name} {m[1]}" + f", row {m[2]}" * bool(m[2]), str(error))
        error.args = (named,)
        raise


def check_shards(
    state: State, origins: Mapping[str, Origin], floors: Mapping[str, bytes], counts: Counter[str]
) -> None:
    """Raise for a key that the tasks saw on two shards, unless the databases show it has moved."""
    live = {name: each for name, each in origins.items() if isinstance(each, Live)}

    def shards(source: SourceSchema, key: bytes) -> list[str]:
        stored = clashes.places(
            state, source, state.row(MIRROR.join(source.name, key)), floors[source.name]
        )
        found = [(n, shard) for n, each in live.items() for shard in each.shards_with(source, key)]
        return [" ".join(p).strip() for p in (*found, *(p for p in stored if p[0] not in live))]

    for name, _, text in (label.partition(":") for label in labelled(counts, "twice")):
        source, key = state.job.sources[name], bytes.fromhex(text)
        if all(len(found := shards(source, key)) > 1 for _ in range(LOOKS)):
            raise InputError(clashes.two_shards(source, key, found))


def _check_stop(driver: Driver) -> None:
    if driver.stop.is_set():
        raise Stopped("stopped before any row was loaded")
