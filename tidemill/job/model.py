"""A job that has passed its checks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tidemill.errors import TidemillError, unknown
from tidemill.executor import Executor
from tidemill.job.spec import Pace, SourceSpec, TableSpec
from tidemill.schema import Schema


class Source(Schema):
    def __init__(self, name: str, spec: SourceSpec) -> None:
        super().__init__(spec.fields, spec.key)
        self.name = name
        self.upstream = spec.table or name
        self.options = spec


class Table(Schema):
    def __init__(self, name: str, spec: TableSpec, root: Source) -> None:
        super().__init__(spec.fields, spec.key or root.key.fields)
        self.name = name
        self.root = root
        self.layout = spec.layout
        self.salt = spec.salt


@dataclass(frozen=True)
class Read:
    """What a step asks of a source: the row that has a key, or all that have some values."""

    source: str
    fields: tuple[str, ...]
    children: bool
    own: bool
    """It always asks with the root's own key, so a change finds its root without a link."""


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


@dataclass(frozen=True)
class Chain:
    root: Source
    steps: tuple[Step, ...]
    """Each comes after the steps that feed it."""

    @property
    def reads(self) -> list[Read]:
        return list(dict.fromkeys(step.read for step in self.steps if step.read))


@dataclass(frozen=True)
class Job:
    path: Path
    name: str
    versions: str
    epoch: int
    sources: dict[str, Source]
    tables: dict[str, Table]
    chains: dict[str, Chain]
    logic: str
    """A digest of everything that decides the output: the file, its modules and its data files."""
    files: tuple[Path, ...]
    imports: frozenset[str]
    """The top-level modules from elsewhere that its executors come from or import."""

    @property
    def indexes(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each (source, fields) by which some step asks for children."""
        reads = (read for chain in self.chains.values() for read in chain.reads)
        return sorted({(read.source, read.fields) for read in reads if read.children})

    def source(self, name: str) -> Source:
        if name not in self.sources:
            raise TidemillError(unknown("source", name, self.sources))
        return self.sources[name]

    def table(self, name: str) -> Table:
        if name not in self.tables:
            raise TidemillError(unknown("table", name, self.tables))
        return self.tables[name]
