"""Show what a changed job would do to the stored rows, and what it takes to put it live.

A chain whose rows each follow from one root is run on the live mirrors, by tasks that only read.
Totals, layers and windows need state of their own, so for those the job is run in a scratch store.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import msgspec

from tidemill.core.meter import labelled
from tidemill.model.change import AFTER_EVERY_RUN
from tidemill.model.errors import NeedsDump, TidemillError
from tidemill.model.job import WINDOWS
from tidemill.model.schemas import Table
from tidemill.model.types import parse_type
from tidemill.operations.deploy import Course, course
from tidemill.operations.scratch import ScratchRun, copy_mirrors, load_apart, open_scratch
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.naming import Given
from tidemill.runtime.snapshots import open_origins
from tidemill.runtime.tasks.load import Load
from tidemill.runtime.tasks.preview import Example, Preview, count, tally
from tidemill.state import inventory, releases
from tidemill.state.layout import MIRROR, STAMP
from tidemill.state.letters import DeadLetters
from tidemill.state.mirror import ROWS_PER_CUT, Mirror
from tidemill.state.needs import some
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import RootLetter

SAMPLED_RANGES, MOST_FAILURES = 10, 10_000


class Counted(msgspec.Struct):
    count: int
    examples: list[Example]


class TablePlan(msgspec.Struct):
    rows: int
    """Those that it has now. In a sample, those of the sampled roots."""
    added: Counted
    removed: Counted
    changed: int
    columns: dict[str, Counted]
    """Of the changed rows."""
    is_rule: bool
    """Its rows are alerts, so the added ones are those that it would have raised."""


class Plan(msgspec.Struct):
    job: str
    version: str
    running: str
    steps: list[str]
    """What `deploy` would do, with rough numbers of rows."""
    is_sample: bool
    tables: dict[str, TablePlan]
    failures: Counted
    """Each example's `after` is the error."""
    unplanned: dict[str, str]
    """The tables that may change and were not worked out, each with the reason."""
    retired: list[str]
    dropped: list[str]
    """The tables that the running version writes, and this one does not."""


@dataclass
class Planning:
    driver: Driver
    input: Given = None
    as_of: Given = None
    scratch: str | None = None
    sample: int | None = None
    again: bool = False
    examples: int = 3
    counts: Counter[str] = field(default_factory=Counter)

    def run(self) -> Plan:
        state, job = self.driver.state, self.driver.state.job
        needed, release = course(state, self.again), state.release()
        self._planned: list[str] = []
        self._unplanned: dict[str, str] = {}
        with ExitStack() as stack:
            self._compare(needed, stack)
        gone = inventory.retired(release, state.ours).keys()
        return Plan(
            job.name,
            revisions.id_of(job),
            next((each.id for each in release.revisions), ""),
            list(self._steps(needed)),
            bool(self.sample),
            {name: self._table(name) for name in job.tables if name in self._planned},
            self._counted("failed"),
            self._unplanned,
            [what for what in gone if what.startswith((inventory.TABLE, inventory.FIELD))],
            [name for name in inventory.named(gone, inventory.TABLE) if name in release.shapes],
        )

    def _compare(self, needed: Course, stack: ExitStack) -> None:
        live, needs = self.driver.state, needed.needs
        direct = [part for part in needed.parts if not needs.others and self._is_direct(part)]
        others = [t for part in needed.parts if part not in direct for t in self._tables_of(part)]
        if any(name in live.job.nodes for name in others):  # a window's rules follow from it
            others = list(dict.fromkeys([*others, *self._tables_of(WINDOWS)]))
        if needs.others:  # only a snapshot's events can tell which of them are late
            written = {name for part in needed.parts for name in self._tables_of(part)}
            others += (name for name in live.job.tables if name not in written)
        if (needs.sources or needs.others) and not self.input:
            tables = (name for part in needed.parts for name in self._tables_of(part))
            self._unplanned = dict.fromkeys(tables, "it needs a snapshot: give --input")
            return
        if self.sample:
            self._unplanned = dict.fromkeys(others, "its rows depend on many, so it has no sample")
            others = []
        indexed = {source for source, _ in needs.indexes}
        apart = [] if needs.others else sorted({*needs.sources, *indexed})
        scratch = open_scratch(self.driver, self.scratch, stack) if apart or others else None
        if scratch and apart:
            self._load(scratch, needs.sources)
            copy_mirrors(live, scratch, indexed - {*needs.sources})
        tasks = [task for root in direct for task in self._previews(root, scratch, apart)]
        self.counts += self.driver.run_once("plan", tasks)
        self._planned += (name for part in direct for name in self._tables_of(part))
        if scratch and others:
            whole = self.input if needs.others else None
            self._replay(ScratchRun(self.driver, scratch, whole, self.as_of, apart), others, direct)

    def _is_direct(self, part: str) -> bool:
        state, job = self.driver.state, self.driver.state.job
        if part == WINDOWS or not job.chains[part].sources <= job.inputs.keys():
            return False
        if job.chains[part].is_gatherer or any(read.as_of for read in job.chains[part].reads):
            return False
        shapes = state.release().shapes
        return not any(
            job.tables[name].group
            or name in job.absences
            # A table that comes back may have rows whose roots have long gone.
            or (shapes and name not in shapes and state.store.scan(name, b"", None, 1))
            for name in job.chains[part].tables
        )

    def _tables_of(self, part: str) -> list[str]:
        job = self.driver.state.job
        names = job.nodes if part == WINDOWS else job.chains[part].tables
        return [name for name in names if name in job.tables]

    def _load(self, scratch: State, names: list[str]) -> None:
        if not names:
            return
        with open_origins(self.driver, self.input, self.as_of, names) as origins:
            loads = []
            for origin in origins:
                for part in origin.take(None, unless_given=(0, 0, 1)).parts:
                    source = scratch.job.sources[part.source]
                    version = origin.upstream.version(source, (0, 0, 1), AFTER_EVERY_RUN)
                    loads.append(Load(part, STAMP.join(0, version)))
            self.counts += load_apart(self.driver, scratch, loads)

    def _previews(self, root: str, scratch: State | None, apart: list[str]) -> list[Preview]:
        driver = replace(self.driver, state=scratch) if scratch and root in apart else self.driver
        ranges, most = driver.ranges(root), None
        if self.sample:
            fine = Mirror(driver.state).ranges(MIRROR.join(root), 1)
            wanted = max(SAMPLED_RANGES, math.ceil(2 * self.sample / ROWS_PER_CUT))
            ranges = random.sample(fine, min(len(fine), wanted))
            most = math.ceil(self.sample / len(ranges))
        location = scratch.store.location if scratch else ""
        return [Preview(root, *edges, most, location, apart) for edges in ranges]

    def _replay(self, replay: ScratchRun, names: list[str], previewed: list[str]) -> None:
        live, job = self.driver.state, self.driver.state.job
        replay.run(error_budget=MOST_FAILURES)
        failed = set()
        for letter in DeadLetters(replay.fresh):
            if isinstance(letter, RootLetter):
                failed.add((letter.source, letter.key))
            if getattr(letter, "source", "") not in previewed:
                count(self.counts, "failed", letter.place.encode(), None, letter.error.encode())
        for table in map(job.tables.__getitem__, names):
            self.counts[f"rows:{table.name}"] = sum(map(len, live.store.pages(table.name)))
            for each in replay.differences(table):
                root = RowCodec(table).root(each.row) if table.is_per_root else None
                if (table.root.name, root) not in failed:  # which keeps the rows that it has
                    tally(self.counts, each)
        self._planned += names

    def _table(self, name: str) -> TablePlan:
        job, counts = self.driver.state.job, self.counts
        columns = sorted(labelled(counts, f"column:{name}"))
        return TablePlan(
            counts[f"rows:{name}"],
            self._counted(f"added:{name}"),
            self._counted(f"removed:{name}"),
            counts[f"changed:{name}"],
            {column: self._counted(f"column:{name}:{column}") for column in columns},
            name in job.rules,
        )

    def _counted(self, name: str) -> Counted:
        texts = labelled(self.counts, f"example of {name}")
        found = [Example(*msgspec.json.decode(text)) for text in texts]
        found.sort(key=lambda each: (len(each.row), each.row))  # so that numbers are in order
        return Counted(self.counts[name], found[: self.examples])

    def _steps(self, needed: Course) -> Iterator[str]:
        needs, job = needed.needs, self.driver.state.job
        try:
            releases.check_keeps(self.driver.state.release(), self.driver.state.ours)
        except NeedsDump as error:
            yield f"refuse: {error}"
        if needed.loads_all:
            yield f"load every source, since the store lacks {some(needs.others) or 'an archive'}"
        else:
            yield from (f"load {name} alone: {self._size(name)}" for name in needs.sources)
            for name, fields in needs.indexes:
                yield f"index {name} by {', '.join(fields)} from its mirror: {self._size(name)}"
        if needed.is_new:
            yield "switch the workers to this version"
        for part in needed.parts:
            if part == WINDOWS:
                yield f"rebuild {', '.join(self._tables_of(part)) or 'the windows'}"
            else:
                what, root = ", ".join(job.chains[part].tables), job.chains[part].root.name
                yield f"rebuild {what} from {root}: {self._size(root)}"
        fills = self.driver.state.release().fills
        yield from (f"fill the receiver {n}" for n, r in job.routes.items() if r.id not in fills)
        for name, route in ((n, r) for n, r in job.routes.items() if r.id in fills):
            yield from self._retyped(name, route.table)

    def _retyped(self, receiver: str, table: Table) -> Iterator[str]:
        shape = self.driver.state.release().shapes.get(table.name)
        for name, kind in (table.entry or table).types.items():
            before = shape.fields.get(name) if shape else None
            if before and parse_type(before).python is not kind.python:
                yield (
                    f"send {name} as {kind.name} to {receiver}, which has it as {before}. An index "
                    "or a SQL table may reject that, so name a new one"
                )

    def _size(self, source: str) -> str:
        state, start, read = self.driver.state, MIRROR.join(source), labelled(self.counts, "read")
        rows = sum(n for name, n in read.items() if name.partition("@")[0] == source)
        if (
            not rows
            and (rows := len(next(state.pages(start, size=ROWS_PER_CUT), {}))) == ROWS_PER_CUT
        ):
            return (
                f"about {round(max(1, len(Mirror(state).cuts(start))) * ROWS_PER_CUT, -3):,} rows"
            )
        return f"{rows:,} rows" if rows else "a number of rows that is not known yet"


def check_limit(text: str, is_sample: bool) -> str:
    if not re.fullmatch(r"\d+|\d+(\.\d+)?%", text):
        raise TidemillError(f"a limit is a number of rows, or a share as in 1%, and not {text!r}")
    if is_sample and not text.endswith("%") and int(text):
        raise TidemillError(f"a sample cannot tell if {text} rows are passed: give a share, as 1%")
    return text


def broken_limits(plan: Plan, limits: Mapping[str, str]) -> Iterator[str]:
    """`limits` has one for any of `added`, `removed`, `changed` and `failed`."""

    def check(what: str, kind: str, number: int, of: int) -> Iterator[str]:
        if limit := limits.get(kind):
            allowed = float(limit[:-1]) * of / 100 if limit.endswith("%") else int(limit)
            if number > allowed:
                yield f"{what}: {number:,} {kind} of {of:,} rows, and the limit is {limit}"

    for name, table in plan.tables.items():
        if table.rows or not limits.get("added", "").endswith("%"):  # or it is new
            yield from check(name, "added", table.added.count, table.rows)
        yield from check(name, "removed", table.removed.count, table.rows)
        yield from check(name, "changed", table.changed, table.rows)
    rows = max((table.rows for table in plan.tables.values()), default=0)
    yield from check(plan.job, "failed", plan.failures.count, rows)
    for name in plan.dropped if limits.get("removed", "100%") != "100%" else ():
        yield f"{name}: the job would no longer write it, which counts as removing all its rows"
    for name, reason in plan.unplanned.items() if limits else ():
        yield f"{name}: the limits cannot be checked, since {reason}"
