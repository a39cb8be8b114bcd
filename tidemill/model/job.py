"""A job that has passed its checks."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from tidemill.model.aggregates import Aggregates
from tidemill.model.cascades import ForeignKey, cascades
from tidemill.model.change import TAG, Change, Position, delete
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.executor import Executor
from tidemill.model.expression import Expression
from tidemill.model.folds import Fold
from tidemill.model.periods import HOUR, Periods
from tidemill.model.queries import Query
from tidemill.model.records import Key, Record, pack
from tidemill.model.schemas import SourceSchema, Table, history_of
from tidemill.model.spec import AbsenceSpec, Pace, ReceiverSpec, RuleSpec, SourceSpec
from tidemill.model.upstreams import Upstream
from tidemill.model.wiring import Read

BY_FIELD = "fields", "from", "defaults", "encodings"
"""The options of a source that have an entry for each field."""
WINDOWS = "(windows)"
"""Stands, among the roots of a job's chains, for all of its variables and their rules."""


@dataclass(frozen=True)
class Step:
    name: str
    use: str
    create: Callable[[], Executor]
    params: dict[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    many: bool
    """It may give several results for one record."""
    depths: tuple[int, ...]
    """For each input, how many such steps lie above it."""
    round: int
    """How many store reads lie above it. The reads of one round share their store calls."""
    read: Read | None
    table: str | None
    pace: Pace | None
    """Set if the executor is async."""

    @property
    def is_implied(self) -> bool:
        """It is part of a total or a rule, and has its name. No job file can spell its output."""
        return "\0" in self.outputs[0]


@dataclass(frozen=True)
class Chain:
    root: SourceSchema
    steps: tuple[Step, ...]
    """Each comes after the steps that feed it."""
    own_name: str = ""
    """Set for one that just gathers the events of a fold, or the rows of a window.

    It is apart from its root's own chain, so that it does not run again for what that one reads.
    """

    @property
    def is_gatherer(self) -> bool:
        return bool(self.own_name)

    @property
    def name(self) -> str:
        return self.own_name or self.root.name

    @cached_property
    def reads(self) -> list[Read]:
        reads = [step.read for step in self.steps if step.read]
        return list(dict.fromkeys([*reads, *(read.then for read in reads if read.then)]))

    @cached_property
    def sources(self) -> set[str]:
        return {self.root.name, *(read.source for read in self.reads)}

    @cached_property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(step.table for step in self.steps if step.table))

    def label(self, step: Step) -> str:
        """Name a step among those of all chains."""
        return f"{self.root.name}.{step.name}"


@dataclass(frozen=True, eq=False)
class Node:
    """Something that is worked out for each key, whenever a window ends."""

    name: str
    key: Key
    periods: Periods
    lateness: int
    reads: tuple[tuple[str, int], ...]
    """Each node that it reads, and how far back, as `Periods.shift` takes it."""
    awaits: tuple[str, ...] = field(default=(), kw_only=True)
    """The folds and nodes whose work in other shards it depends on. Their timers go first."""


@dataclass(frozen=True, eq=False)
class Log(Node):
    """A source's events, by key and period. Of a table, what each row adds to one window."""

    source: SourceSchema
    keys: Callable[[Record], list[bytes]]
    tag: bytes = b""
    """For a table: tells its members from those of an earlier definition."""


@dataclass(frozen=True, eq=False)
class Window(Node):
    log: Log
    size: int
    where: Expression | None
    values: Aggregates


@dataclass(frozen=True)
class Reference:
    text: str
    variable: str
    back: int
    field: str
    default: int | None
    """Its value where the variable has no row."""
    statistic: Literal["", "mean", "spread"] = ""
    """For a baseline: that of the key's windows up to `back` ago, or with no `back` of all keys."""

    @property
    def is_across_keys(self) -> bool:
        return bool(self.statistic) and not self.back

    def backs(self, every: int) -> Sequence[int]:
        """Return how far back each window lies that it reads, the oldest first."""
        return range(self.back, 0, -every) if self.statistic and self.back else [self.back]


@dataclass(frozen=True, eq=False)
class Formula(Node):
    references: Mapping[str, Reference]
    """By the names that stand for them in the expressions."""
    values: Mapping[str, Expression]


@dataclass(frozen=True, eq=False)
class Rule(Formula):
    options: RuleSpec
    digest: str

    @property
    def has_threshold(self) -> bool:
        return "threshold" in self.values["when"].names

    @property
    def memory(self) -> int:
        """How far back its hits and alerts still matter."""
        longest = max(self.options.within or 0, self.options.cooldown)
        return longest + 2 * HOUR if longest and self.periods.zone else longest


@dataclass(frozen=True, eq=False)
class Absence:
    name: str
    options: AbsenceSpec
    digest: str
    lateness: int
    chain: Chain
    """Gives an alert for each root that nothing has followed so far."""


@dataclass(frozen=True, eq=False)
class Route:
    """A table, and one receiver that is kept equal to it."""

    table: Table
    receiver: str
    options: ReceiverSpec

    @cached_property
    def id(self) -> str:
        """Names its state. A receiver that is only renamed keeps that."""
        place = self.table.name, self.options.url, self.options.table, self.options.format
        return hashlib.sha256(pack(place)).hexdigest()[:12]


class Widening(msgspec.Struct, frozen=True):
    """What workers mirror beyond their own job, while a dump prepares the store for the next."""

    sources: dict[str, dict[str, Any]]
    """The options of each source that is new, or has new fields."""
    indexes: list[tuple[str, tuple[str, ...]]]


@dataclass(frozen=True)
class Job:
    path: Path
    name: str
    position_kind: str
    epoch: int
    """Both are those of the nameless upstream."""
    sources: dict[str, SourceSchema]
    """The declared ones, and the tables that serve as sources."""
    tables: dict[str, Table]
    chains: dict[str, Chain]
    logic: str
    """A digest of everything that decides the output: the file, its modules and its data files."""
    files: dict[Path, int]
    """Each with the time at which it was last written."""
    imports: frozenset[str]
    """The top-level modules from elsewhere that its executors come from or import."""
    levels: list[list[str]] = field(default_factory=list)
    """The names of the chains. A chain reads only what those of earlier levels write."""
    shards: int = 1
    nodes: dict[str, Node] = field(default_factory=dict)
    """Each comes after those that it reads."""
    absences: dict[str, Absence] = field(default_factory=dict)
    folds: dict[str, Fold] = field(default_factory=dict)
    """With the timelines of totals. Each comes after those that it follows from."""
    queries: dict[str, Query] = field(default_factory=dict)
    receivers: dict[str, ReceiverSpec] = field(default_factory=dict)
    upstreams: dict[str, Upstream] = field(default_factory=dict)
    """Always with the nameless one."""
    fingerprints: dict[str, str] = field(default_factory=dict)
    """A digest of the logic of each *part*: a chain, by its name, or WINDOWS."""
    format_1_logic: str = ""
    is_outline: bool = False
    """It was loaded without its modules. It has names and shapes, and cannot build a row."""
    place: Path | None = None
    """If Python built it, where. Its `path` is then a temporary copy."""
    based_on: str = ""
    """The revision that these files were taken from. They may replace no other."""
    widening: "Widening | None" = None
    narrow: "Job | None" = None
    """Both are set for a job that `widened` gave."""

    @cached_property
    def inputs(self) -> dict[str, SourceSchema]:
        return {n: s for n, s in self.sources.items() if not (s.is_table or s.is_history)}

    @cached_property
    def histories(self) -> dict[str, SourceSchema]:
        """The sources of past versions, by the name of the source that has `history`."""
        return {n: self.sources[history_of(n)] for n, s in self.inputs.items() if s.options.history}

    @cached_property
    def timed(self) -> dict[str, "Fold | Node | Absence"]:
        """All that has timers, each after those that it follows from."""
        waiting = {name: fold for name, fold in self.folds.items() if fold.wait is not None}
        return {**waiting, **self.nodes, **self.absences}

    @cached_property
    def rules(self) -> dict[str, "Rule | Absence"]:
        """Of both kinds. The rows of their tables are alerts."""
        return {n: each for n, each in self.nodes.items() if isinstance(each, Rule)} | self.absences

    @cached_property
    def events(self) -> dict[str, SourceSchema]:
        return {name: source for name, source in self.inputs.items() if source.is_event}

    @cached_property
    def captured(self) -> dict[str, SourceSchema]:
        """The sources that have a snapshot and a log of changes."""
        return {n: s for n, s in self.inputs.items() if not (s.is_event or s.options.poll)}

    @cached_property
    def routes(self) -> dict[str, Route]:
        """By the receiver's name."""
        pairs = ((table, name) for table in self.tables.values() for name in table.send)
        return {name: Route(table, name, self.receivers[name]) for table, name in pairs}

    @cached_property
    def foreign_keys(self) -> list[ForeignKey]:
        return [
            ForeignKey(name, tuple(key.by), key.source, key.on_delete, key.on_update)
            for name, source in self.captured.items()
            for key in source.options.foreign_keys
        ]

    @cached_property
    def floors(self) -> dict[str, tuple[SourceSchema, Upstream]]:
        """Each captured source with each of its upstreams, by the name of that pair's floor."""
        pairs = ((s, self.upstreams[name]) for s in self.captured.values() for name in s.upstreams)
        return {upstream.floor_name(source): (source, upstream) for source, upstream in pairs}

    @cached_property
    def mirrored(self) -> set[str]:
        """Events that only variables read need no mirror."""
        read = {source for chain in self.chains.values() for source in chain.sources}
        return (self.sources.keys() - self.events.keys()) | read

    @property
    def is_timed(self) -> bool:
        return bool(self.events or self.timed or self.histories)

    @property
    def is_flat(self) -> bool:
        """Each row follows from one root, and from the mirrors of captured sources."""
        is_grouped = any(table.group for table in self.tables.values())
        return len(self.captured) == len(self.sources) and not (
            is_grouped or self.timed or self.folds
        )

    @property
    def indexes(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each (source, fields) by which some step, or a foreign key, asks for children."""
        reads = (read for chain in self.chains.values() for read in chain.reads)
        asked = {(read.source, read.fields) for read in reads if read.children}
        asked |= {(key.child, key.by) for key in self.foreign_keys}
        asked |= {(h.name, self.sources[name].key.fields) for name, h in self.histories.items()}
        more = self.widening.indexes if self.widening else ()
        return sorted(asked.union(index for index in more if index[0] in self.sources))

    @cached_property
    def key_indexes(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each (source, fields) by which a change looks for the rows that name it."""
        ways = (read.way or () for chain in self.chains.values() for read in chain.reads)
        return sorted({(hop.source, hop.fields) for way in ways for hop in way if not hop.is_up})

    def parts_reading(self, sources: Collection[str]) -> set[str]:
        """Name the chains whose rows follow from these sources, through any layers."""
        changed, parts = {*sources, *map(history_of, sources)}, set()
        for chain in (self.chains[root] for level in self.levels for root in level):
            if chain.sources & changed:
                parts.add(chain.name)
                changed.update(set(chain.tables) - self.inputs.keys())
        return parts

    def widened(self, widening: "Widening | None") -> "Job":
        """Return the job that writes the same rows, and mirrors more."""
        if not widening:
            return self
        sources = dict(self.sources)
        for name, options in widening.sources.items():
            known = self.sources.get(name)
            old = known.options.spelled() if known else {}
            both = {key: old.get(key, {}) | options.get(key, {}) for key in BY_FIELD}
            # Nothing signs a widening, so it must not be able to name a place to send secrets to.
            wide = SourceSchema(name, SourceSpec(**options | both | {"poll": None}))
            if known:  # most of whose rows still lack the new fields
                wide.view, wide.unpack = known.view, known.unpack
            if set(wide.upstreams) <= self.upstreams.keys():  # nobody follows one that is new
                sources[name] = wide
        return replace(self, sources=sources, widening=widening, narrow=self)

    def deletion(
        self, source: SourceSchema, record: Mapping[str, Any], upstream: Upstream, at: Position
    ) -> list[Change]:
        """Return the delete of a row, and what its foreign keys make follow from that."""
        gone = delete(source, record, upstream.version(source, at))
        old = source.key.decode(gone.key)
        return [gone, *cascades(self.sources, self.foreign_keys, upstream, at, source.name, old)]

    def captured_by(self, upstream: str) -> list[SourceSchema]:
        return [source for source in self.captured.values() if upstream in source.upstreams]

    def upstream_of(self, source: SourceSchema, version: bytes = b"") -> Upstream:
        """Return the upstream that a version of a source is from, or else its first."""
        found = [self.upstreams[name] for name in source.upstreams]
        return next((each for each in found if each.tag == version[TAG]), found[0])

    def horizon_of(self, node: Node, horizons: Mapping[str, int]) -> int:
        """Return the time up to which what a node stores may have expired."""
        if not self.reads_events(node):
            return 0
        logs = [node] if isinstance(node, Log) else self.nodes.values()
        sources = (log.source for log in logs if isinstance(log, Log))
        return min(horizons.get(source.name, 0) for source in sources if source.is_event)

    def reads_events(self, node: Node) -> bool:
        """One that reads only tables can be worked out again at any time, since nothing expires."""
        if isinstance(node, Log):
            return node.source.is_event
        return any(self.reads_events(self.nodes[name]) for name in dict(node.reads))

    def final_until(self, node: Node, horizons: Mapping[str, int]) -> int:
        """Return the last end that can no longer be worked out, since what it reads has expired."""
        return self.horizon_of(node.log if isinstance(node, Window) else node, horizons)

    def source(self, name: str, events: bool | None = False) -> SourceSchema:
        """Return a declared source: of events, of rows, or, with None, of either."""
        if name not in self.inputs:
            raise TidemillError(unknown("source", name, self.inputs))
        if events not in (None, self.inputs[name].is_event):
            remedy = "rows: use upsert" if events else "events: use emit"
            raise TidemillError(f"{name} is a source of {remedy}")
        return self.inputs[name]

    def table(self, name: str) -> Table:
        if name not in self.tables:
            raise TidemillError(unknown("table", name, self.tables))
        return self.tables[name]
