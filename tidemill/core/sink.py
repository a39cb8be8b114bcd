"""The contract of every output but the store. docs/how-to/connectors.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import ClassVar, NamedTuple, cast

from pydantic import BaseModel

from tidemill import plugins
from tidemill.model.errors import StoreError, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.model.settings import Tuning, expand, section, without_secrets
from tidemill.model.spec import ReceiverSpec
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.stores import Cells, Store


class Update(NamedTuple):
    """A row of a table as one build left it, or an alert."""

    id: bytes
    """The row's key as the store spells it, or the alert's id. A receiver's has no salt."""
    key: Record
    """The fields of that key."""
    record: Record | None
    """None if the row is deleted. An alert has `id`, `rule`, `key`, `end_ms` and `values`."""
    ticket: int
    """Of two updates with one id, the one with the higher ticket is newer, whichever came last."""
    cells: Cells
    """The row as the store holds it."""


class Sink:
    """One kind of output, found by the scheme of its URL in the entry points `tidemill.sinks`.

    Define `write`, and `open` and `close` if it holds anything. Each thread has an instance of its
    own for each table that publishes to it, and for each receiver. One that takes rows by `send`
    should also define `prepare`, `held` and `missing`.
    """

    Params: ClassVar[type[BaseModel] | None] = None
    """The options of the profile's section that has this connector's name."""
    takes_rows = True
    """False if it takes only alerts."""
    keeps_tickets = True
    """False if an older update may replace a newer. It can then take rows only by `send`."""

    def __init__(
        self,
        name: str,
        options: ReceiverSpec,
        state: State,
        tuning: Tuning,
        table: Table | None = None,
    ) -> None:
        self.url: str = expand(options.url)
        self.options, self.params = options, expand(section(self.Params, name, tuning))
        self.table, self._state, self._tuning = table, state, tuning
        self.open()

    def open(self) -> None:
        """Called once, before the first write."""

    def write(self, updates: Sequence[Update]) -> None:
        """Return once the other side holds these. They may come again, or after newer ones.

        Raise Rejected for rows that it never will, and TidemillError if someone has to act.
        """
        raise NotImplementedError

    def prepare(self) -> str:
        """Make the index, topic or table if it is missing.

        Return an id, such as the index's UUID, that differs once it is made again or elsewhere.
        """
        return ""

    def held(self) -> Iterator[tuple[bytes, Record | None]] | None:
        """Return each id that it holds, with its row. Return None if it cannot be read.

        An id may come again, as in a log: the last counts, and None stands for a delete.
        """
        return None

    def missing(self, updates: Sequence[Update]) -> set[bytes]:
        """Return the ids of those of a few rows that it lacks, if that is quick to tell."""
        return set()

    def close(self) -> None:
        """Called once at the end, after a failure too."""


class Replica(Sink, ABC):
    """A sink that holds the whole table, so that `serve` may read it in place of the store."""

    @abstractmethod
    def probe(self) -> None:
        """Raise StoreError at once if it is out of reach."""

    @abstractmethod
    def invalidate(self) -> None:
        """It has missed some writes, so refuse reads until the next fill."""

    @abstractmethod
    def begin_fill(self) -> None: ...

    @abstractmethod
    def fill(self, store: Store, start: bytes, stop: bytes | None, ticket: int) -> Iterator[None]:
        """Make a range equal the table's. The ticket is a dump's first, so that any build wins."""

    @abstractmethod
    def end_fill(self) -> None:
        """Allow reads, unless it has lost its data since `begin_fill`."""

    @abstractmethod
    def get(self, keys: Sequence[bytes]) -> dict[bytes, Cells]: ...

    @abstractmethod
    def scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]: ...


class TableSinks:
    """The sinks of one writer's tables, each opened at its first write."""

    def __init__(self, state: State, tuning: Tuning) -> None:
        self._state, self._tuning, self._stack = state, tuning, ExitStack()
        self._open: dict[tuple[str, str], Sink] = {}

    def write(self, table: Table, rows: Mapping[bytes, Cells], ticket: int) -> None:
        updates = as_updates(table, rows, ticket)
        for url, name in table.sinks.items():
            try:
                if not (sink := self._open.get((table.name, url))):
                    sink = open_sink(name, url, self._state, self._tuning, table)
                    self._open[table.name, url] = self._stack.enter_context(closing(sink))
                sink.write(updates)
            except TidemillError:
                raise
            except Exception as error:
                problem = without_secrets(error, (url, self._tuning.connectors.get(name)))
                raise StoreError(f"the {name} sink of {table.name} failed: {problem}") from None

    def close(self) -> None:
        self._stack.close()


def as_updates(table: Table, rows: Mapping[bytes, Cells], ticket: int) -> list[Update]:
    codec = RowCodec(table)
    return [as_update(codec, row, row, cells, ticket) for row, cells in rows.items()]


def as_update(codec: RowCodec, id: bytes, row: bytes, cells: Cells, ticket: int) -> Update:
    key, record = codec.table.key, codec.fitted(row, cells) if cells else None
    if record:
        return Update(id, {field: record[field] for field in key.fields}, record, ticket, cells)
    # A row that verify removes may have been put there by hand, under any key.
    values = key.decode(packed) if (packed := codec.packed(row, key)) else ()
    return Update(id, dict(zip(key.fields, values, strict=False)), None, ticket, cells)


def replicas(state: State, tuning: Tuning, tables: Iterable[Table]) -> dict[str, Replica]:
    """Return the replica of each table that has one. They connect when they are first used."""
    return {
        table.name: cast(Replica, open_sink(name, url, state, tuning, table))
        for table in tables
        for url, name in table.sinks.items()
        if issubclass(plugins.load("sink", name), Replica)
    }


def open_sink(name: str, url: str, state: State, tuning: Tuning, table: Table) -> Sink:
    kind: type[Sink] = plugins.load("sink", name)
    return kind(name, ReceiverSpec.model_construct(url=url), state, tuning, table)


def open_receiver(
    options: ReceiverSpec, state: State, tuning: Tuning, table: Table | None = None
) -> Sink:
    kind: type[Sink] = plugins.load("sink", name := plugins.sink_for(expand(options.url)))
    if table and (not kind.takes_rows or issubclass(kind, Replica)):
        raise TidemillError(f"{name}:// cannot be sent a table's rows")
    return kind(name, options, state, tuning, table)
