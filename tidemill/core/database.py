"""A source that is a SQL database: it knows its tables, and gives any range of their keys.

A snapshot takes no lock and no long transaction. Rows that are read at any time after a position
may be stamped with it, since the stream replays all that came later.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote, urlsplit
from zoneinfo import ZoneInfo

from tidemill.core.feed import Input
from tidemill.core.source import Source, source_class
from tidemill.formats.decoder import shard_name
from tidemill.model.change import Position
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import Type
from tidemill.state.state import State
from tidemill.state.values import KeyRange

FIRST_PAGE_ROWS, MAX_PAGE_ROWS, PAGE_BYTES = 8, 5000, 8 << 20
ANOTHER_DUMP = "run `tidemill full`, and then start the stream again"
IF_RENAMED = "If it was renamed, give the source `from: {{{0}: [NEW_NAME, {0}]}}`"


class Column(NamedTuple):
    name: str
    type: str
    """In the database's own words."""
    is_nullable: bool = True


class Reference(NamedTuple):
    """A foreign key. Its rules are `cascade`, `set_null` or `restrict`."""

    columns: tuple[str, ...]
    parent: tuple[str, str]
    parent_columns: tuple[str, ...]
    on_delete: str
    on_update: str


class Relation(NamedTuple):
    """A table upstream. For PostgreSQL, its `database` is its schema."""

    database: str
    name: str
    columns: dict[str, Column]
    """By their names in lower case, as `unique` and `references` have them."""
    unique: list[tuple[str, ...]]
    """The primary key comes first."""
    references: list[Reference]

    @property
    def shard(self) -> str:
        return shard_name(self.database, self.name)

    def read_by(self, source: SourceSchema) -> "Relation":
        """Return it with each renamed column also under the name that the source stores."""
        renamed = {c: field.lower() for c, field in source.aliases.items() if c in self.columns}
        if len(set(renamed.values())) < len(renamed):
            raise InputError(f"{self.shard} has two of the names that `from` gives for one column")
        return self._replace(
            columns=self.columns | {field: self.columns[c] for c, field in renamed.items()},
            unique=[tuple(renamed.get(c, c) for c in index) for index in self.unique],
        )

    def key_within(self, source: SourceSchema) -> tuple[str, ...]:
        """Return a unique index that shows the source's key to be unique, if there is one."""
        declared = {field.lower() for field in source.key.fields}
        return next((index for index in self.unique if declared.issuperset(index)), ())


class Database(Source, ABC):
    """It connects when first asked, and belongs to one thread. Close it."""

    can_poll = False
    position_kind: ClassVar[str]
    product: ClassVar[str]
    default_port: ClassVar[int]
    password_variable: ClassVar[str]

    def __init__(self, input: Input, state: State) -> None:
        super().__init__(input, state)
        self.job, self.upstream = state.job, state.job.upstreams[input.upstream]
        self.sources = state.job.captured_by(input.upstream)
        scheme = self.product.lower()
        form = f"{scheme}://USER@HOST:PORT/DATABASE, with the password in {self.password_variable}"
        try:
            url = urlsplit(input.location)
            port = url.port or self.default_port
        except ValueError:
            raise InputError(f"a database is spelled {form}") from None
        if url.password is not None or not (url.hostname and url.path[1:]):
            raise InputError(f"a database is spelled {form}")
        if url.query or url.fragment:
            raise InputError(
                f"a {scheme}:// URL takes no query: put its options in the profile's `{scheme}` "
                "section"
            )
        self.name, self.database = f"{self.product} at {url.hostname}:{port}", unquote(url.path[1:])
        self.address: dict[str, Any] = {"host": url.hostname, "port": port}
        self.address["user"] = unquote(url.username or "") or None

    @abstractmethod
    def query(self, sql: str, /) -> Sequence[Sequence[Any]]: ...

    @abstractmethod
    def catalog(self) -> list[tuple[str, str]]:
        """Return the (database, name) of each table."""

    @abstractmethod
    def describe(self, database: str, name: str) -> Relation: ...

    @abstractmethod
    def has(self, source: SourceSchema, database: str, name: str) -> bool:
        """Say if a table is one of the source's."""

    @abstractmethod
    def quoted(self, *names: str) -> str: ...

    @abstractmethod
    def literal(self, value: Any) -> str: ...

    @abstractmethod
    def reader(self, column: Column, kind: Type) -> Callable[[Any], Any]:
        """Return what spells a value, not null, for a field. Raise ValueError if nothing can."""

    @abstractmethod
    def field_type(self, column: Column) -> str:
        """Return the type that a drafted job gives a column."""

    @abstractmethod
    def check_log(self) -> None:
        """Raise unless the log will tell of every change, and is the one that the store follows."""

    @abstractmethod
    def prepare(self, will_follow: bool) -> dict[str, Any]:
        """Get ready for a snapshot. Return what a stream must know of the tables as they are."""

    @abstractmethod
    def log_end(self) -> Position: ...

    @abstractmethod
    def visible_position(self, wait: Callable[[str], None]) -> Position:
        """Return a position before which a query now sees every change.

        While it cannot, it calls `wait` again and again, with what it is waiting for.
        """

    @abstractmethod
    def close(self) -> None: ...

    def selected(self, column: Column) -> str:
        return self.quoted(column.name)

    def ordered(self, column: Column) -> str:
        """Return an expression that compares as the column's index sorts."""
        return self.quoted(column.name)

    def scanned(self, table: Relation) -> str:
        return self.quoted(table.database, table.name)

    def password(self) -> str | None:
        """Each upstream may have its own, as in MYSQL_PWD_SALES."""
        variable = self.password_variable
        own = f"{variable}_{self.upstream.name.replace('-', '_').upper()}"
        return os.environ.get(own, os.environ.get(variable))

    def check(self) -> None:
        """Raise with all that keeps this database from feeding its sources."""
        if not self.sources:
            raise InputError(
                f"a database gives tables, and {next(iter(self._state.job.inputs))} is a source of "
                "events or is polled: give it a `key`, read it with `poll`, or use files or Kafka"
            )
        if self.upstream.kind != self.position_kind:
            raise InputError(
                f"{self.name} needs `versions: {self.position_kind}` {self.upstream.where}"
            )
        self.__dict__.pop("tables", None)
        self.check_log()

    def check_is_the_dumped_one(self) -> None:
        """For a stream or an audit. A staging copy may have the same tables, and the same log."""
        dumped = self._state.release().snapshot(self.upstream.name).database
        if dumped and dumped.lower() != self.database.lower():
            raise InputError(f"the last dump was of {dumped}, and not of {self.database}")

    def has_zone(self, column: Column) -> bool:
        """Say if its times are compared in UTC, whatever the source's `timezone`."""
        return False

    @cached_property
    def tables(self) -> dict[str, list[Relation]]:
        """Those of each source, with its columns and a unique key."""
        catalog, found, problems = self.catalog(), {}, []
        for source in self.sources:
            try:
                found[source.name] = self._tables_of(source, catalog)
            except InputError as error:
                problems.append(f"{self.name}: {error}")
        if problems:
            raise InputError("\n".join(problems))
        return found

    def ranges(self, source: SourceSchema, table: Relation, rows: int) -> Iterator[KeyRange]:
        """Cut a table by walking the index of its key."""
        keys, after = ", ".join(self._keys(source, table)), list[str]()
        while True:
            where = self._between(source, table, after, [])
            found = self.query(
                f"SELECT {keys} FROM {self.scanned(table)} WHERE {where}"
                f" ORDER BY {keys} LIMIT 1 OFFSET {rows - 1}"
            )
            until = [self.literal(value) for row in found for value in row]
            yield KeyRange(source.name, table.database, table.name, after, until)
            if not (after := until):
                return

    def pages(
        self, source: SourceSchema, table: Relation, after: list[str], until: list[str], most: int
    ) -> Iterator[tuple[list[Record], list[str]]]:
        """Yield the records in a range of keys, a query at a time, each page with its last key."""
        keys, most = self._keys(source, table), min(most, MAX_PAGE_ROWS)
        limit, is_full = min(most, FIRST_PAGE_ROWS), True
        while is_full:
            where = self._between(source, table, after, until)
            rows = self._select(
                source, table, keys, f"{where} ORDER BY {', '.join(keys)} LIMIT {limit}"
            )
            if not rows:
                return
            after = list(map(self.literal, rows[-1][-len(keys) :]))
            yield self._records(source, table, rows), after
            size = sum(len(v) for row in rows for v in row if isinstance(v, str | bytes))
            fitting = len(rows) * PAGE_BYTES // (size + 1)
            is_full, limit = len(rows) == limit, max(1, min(most, 8 * limit, fitting))

    def fetch(self, source: SourceSchema, table: Relation, keys: Sequence[bytes]) -> list[Record]:
        """Return the records that have these packed keys."""
        columns = [table.columns[field.lower()] for field in source.key.fields]

        def spelled(column: Column, value: Any) -> str:
            if (
                isinstance(value, datetime)
                and source.options.timezone
                and not self.has_zone(column)
            ):
                value = value.astimezone(ZoneInfo(source.options.timezone))
            return self.literal(value)

        names = ", ".join(self.quoted(column.name) for column in columns)
        listed = ", ".join(
            f"({', '.join(map(spelled, columns, source.key.decode(k)))})" for k in keys
        )
        rows = self._select(source, table, [], f"({names}) IN ({listed})") if keys else []
        return self._records(source, table, rows)

    def _tables_of(self, source: SourceSchema, catalog: list[tuple[str, str]]) -> list[Relation]:
        found = [each for each in catalog if self.has(source, *each)]
        names = {source.name_for(name, self.qualifiers(database)) for database, name in found}
        # Across servers, each need have only some of a list's tables.
        missing = [name for name in source.tables if name not in names]
        if not found or (missing and len(source.upstreams) == 1):
            tables = [".".join(each) if "." in missing[0] else each[1] for each in catalog]
            is_pattern = "*" in missing[0]
            raise InputError(
                f"no table matches {missing[0]!r}"
                if is_pattern
                else unknown("table", missing[0], tables[:100])
            )
        if not source.gathers_tables and len(found) > 1:
            both = " and ".join(".".join(each) for each in found[:2])
            raise InputError(f"{source.upstream} may be {both}: say which in `table`")
        tables_found = [
            self.describe(*each).read_by(source) for each in self.gathered(source, found)
        ]
        for table in tables_found:
            self._check_table(source, table)
        return tables_found

    def gathered(self, source: SourceSchema, found: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return the tables to read, given those that the source names."""
        return found

    def is_partition(self, database: str, name: str) -> bool:
        return False

    def qualifiers(self, database: str) -> list[str]:
        """Return what may stand before the name of a table in this database."""
        return [database]

    def _check_table(self, source: SourceSchema, table: Relation) -> None:
        for field, kind in source.types.items():
            if not (column := table.columns.get(field.lower())):
                problem = unknown(f"column in {table.shard}", field, table.columns)
                raise InputError(f"{problem}\n{IF_RENAMED.format(field)}")
            try:
                self.reader(column, kind)
            except ValueError as error:
                raise InputError(f"{table.shard}.{column.name} is {column.type}: {error}") from None
        if not table.key_within(source):
            keys = " or ".join(f"[{', '.join(index)}]" for index in table.unique)
            remedy = (
                f"its key could be {keys}"
                if keys
                else "give the table a primary key, not deferrable"
            )
            raise InputError(
                f"the key of {source.name}, ({', '.join(source.key.fields)}), is not unique in "
                f"{table.shard}: {remedy}"
            )
        for column in (table.columns[name] for name in table.key_within(source)):
            where = f"FROM {self.scanned(table)} WHERE {self.quoted(column.name)} IS NULL"
            if column.is_nullable and self.query(f"SELECT 1 {where} LIMIT 1"):
                raise InputError(f"{table.shard} has a row whose key, {column.name}, is null")

    def _keys(self, source: SourceSchema, table: Relation) -> list[str]:
        return [self.ordered(table.columns[name]) for name in table.key_within(source)]

    def _between(
        self, source: SourceSchema, table: Relation, after: list[str], until: list[str]
    ) -> str:
        """Spelled out, since MySQL would use no index for a comparison of tuples."""
        keys, tests = self._keys(source, table), []
        for bound, sign, test in (after, ">", "FALSE"), (until, "<", "TRUE"):
            for key, value in zip(keys[::-1], bound[::-1], strict=False):
                test = f"{key} {sign}= {value} AND ({key} {sign} {value} OR {test})"
            tests += [test] * bool(bound)
        return " AND ".join(tests) or "TRUE"

    def _select(
        self, source: SourceSchema, table: Relation, more: list[str], where: str
    ) -> Sequence[Sequence[Any]]:
        columns = [self.selected(table.columns[field.lower()]) for field in source.types]
        return self.query(
            f"SELECT {', '.join(columns + more)} FROM {self.scanned(table)} WHERE {where}"
        )

    def _records(
        self, source: SourceSchema, table: Relation, rows: Sequence[Sequence[Any]]
    ) -> list[Record]:
        readers = [(f, self.reader(table.columns[f.lower()], k)) for f, k in source.types.items()]
        return [
            {
                field: None if value is None else read(value)
                for (field, read), value in zip(readers, row, strict=False)
            }
            for row in rows
        ]


def open_database(input: Input, state: State) -> Database:
    if not issubclass(kind := source_class(input.location)[1], Database):
        raise InputError(f"{input.name} is no database: give mysql://... or postgresql://...")
    return kind(input, state)
