"""A typed copy of a table in MySQL, PostgreSQL or SQLite, kept by upserts and deletes."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.schema import CreateColumn

from tidemill.connectors.sql.columns import column_type, converter, loss
from tidemill.core.sink import Update
from tidemill.model.errors import InputError, Rejected, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.model.types import to_json
from tidemill.state.rows import RowCodec

TIMEOUT_S = 15
DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}
CONNECTING: dict[str, dict[str, Any]] = {
    "postgresql": {
        "connect_timeout": TIMEOUT_S,
        "tcp_user_timeout": 1000 * TIMEOUT_S,
        # A sender that is paused inside a transaction would keep its rows locked.
        "options": f"-c TimeZone=UTC -c lock_timeout={TIMEOUT_S}s"
        f" -c idle_in_transaction_session_timeout={TIMEOUT_S}s",
    },
    "mysql": {
        "charset": "utf8mb4",
        "read_timeout": 4 * TIMEOUT_S,
        "write_timeout": 4 * TIMEOUT_S,
        "init_command": "SET time_zone = '+00:00', "
        "sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO'",
    },
    "sqlite": {"timeout": TIMEOUT_S},
}
MYSQL_BAD_VALUES = 1292, 1366, 3140, 3157, 3819, 4025
"""Its errors about one row that PyMySQL takes for trouble with the server."""
MYSQL_BAD_DEFINITIONS = 1059, 1060, 1071, 1117, 1118, 1166, 1273
LASTING = re.compile(
    "denied|authentication failed|no password|Unknown database|FATAL: +(database|role) .* not exist"
    "|must be owner|unable to open database|readonly database|is not a database"
)
MISFITS = "42804", "42883", "42846", "428C9"
"""PostgreSQL's errors for a column whose type does not take ours, or that is generated."""


class RowTable:
    """The part of the `sql` sink that takes rows."""

    def __init__(self, url: str, name: str, table: Table) -> None:
        self._name, self._table, self._codec = name, table, RowCodec(table)
        try:
            address = sql.make_url(url)
        except (sql.exc.ArgumentError, ValueError):
            raise TidemillError("a database is spelled KIND://USER:${PASSWORD}@HOST/NAME") from None
        if (dialect := address.get_backend_name()) not in DRIVERS:
            raise TidemillError(f"rows go to {', '.join(DRIVERS)}, and not to {dialect}")
        self._dialect, self._is_checked = dialect, False
        if not address.database:
            raise TidemillError("its URL names no database")
        database = Path(address.database).resolve() if dialect == "sqlite" else address.database
        self._place = address.host, address.port, database, name
        self._engine = sql.create_engine(
            address.set(drivername=DRIVERS[dialect]),
            connect_args={n: v for n, v in CONNECTING[dialect].items() if n not in address.query},
            json_serializer=lambda value: to_json(value).decode(),
            json_deserializer=msgspec.json.decode,
            hide_parameters=True,
        )
        # A statement's parameters go by these, since a field may have any name.
        self._aliases = {field: f"c{number}" for number, field in enumerate(table.types)}
        self._converters = {
            field: convert
            for field, kind in table.types.items()
            if (convert := converter(kind, dialect, field in table.key.fields))
        }

    def prepare(self) -> str:
        """Return a digest of where the table is."""
        try:
            self._create_or_check()
        except sql.exc.DBAPIError:  # another sender may just have made the same table or column
            try:
                self._create_or_check()
            except sql.exc.DBAPIError as error:
                if _is_refused_definition(error):
                    raise TidemillError(_first_line(error)) from None
                raise
        place = *self._place, self._engine.dialect.default_schema_name
        return hashlib.sha256(repr(place).encode()).hexdigest()[:12]

    def write(self, updates: Sequence[Update]) -> None:
        # In one order, so that two senders do not deadlock.
        if rejected := self._write(sorted(updates, key=lambda each: each.id)):
            raise Rejected(rejected)

    def held(self) -> Iterator[tuple[bytes, Record | None]]:
        with self._connection() as connection:
            if not (inspector := sql.inspect(connection)).has_table(self._name):
                return
            names = {column["name"] for column in inspector.get_columns(self._name)}
            self._check_key(connection)
            if self._dialect == "postgresql":
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            columns = [column for column in self._copy.c if column.name in names]
            for row in connection.execution_options(yield_per=1000).execute(sql.select(*columns)):
                record = {column.name: value for column, value in zip(columns, row, strict=True)}
                yield self._id(record), record

    def missing(self, updates: Sequence[Update]) -> set[bytes]:
        asked = sql.select(sql.literal(1)).select_from(self._copy).where(self._has_key)
        with self._connection() as connection:
            return {u.id for u in updates if not connection.scalar(asked, self._values(u.key))}

    def close(self) -> None:
        self._engine.dispose()

    @cached_property
    def _copy(self) -> sql.Table:
        """Only once connected, since MariaDB spells some types in its own way."""
        key, dialect, columns = self._table.key.fields, self._engine.dialect, []
        for field, kind in self._table.types.items():
            ours = column_type(kind, dialect, len(key) * (field in key))
            columns.append(sql.Column(field, ours, key=self._aliases[field], autoincrement=False))
        primary = sql.PrimaryKeyConstraint(*map(self._aliases.__getitem__, key))
        return sql.Table(self._name, sql.MetaData(), *columns, primary)

    @cached_property
    def _has_key(self) -> Any:
        return sql.and_(*(each == sql.bindparam(each.key) for each in self._copy.primary_key))

    @cached_property
    def _upsert(self) -> Any:
        copy = self._copy
        others = [each.key for each in copy.c if not each.primary_key] or [copy.c[0].key]
        if self._dialect == "mysql":
            into = mysql.insert(copy)
            return into.on_duplicate_key_update({name: into.inserted[name] for name in others})
        insert = (postgresql.insert if self._dialect == "postgresql" else sqlite.insert)(copy)
        values = {name: insert.excluded[name] for name in others}
        return insert.on_conflict_do_update(index_elements=list(copy.primary_key), set_=values)

    def _write(self, updates: Sequence[Update]) -> dict[bytes, str]:
        """Write in one transaction. If a row is rejected, find it by halves."""
        try:
            upserts = [self._values(each.record) for each in updates if each.record]
            deletes = [self._values(each.key) for each in updates if each.key and not each.record]
            with self._connection() as connection:
                if deletes:
                    connection.execute(self._copy.delete().where(self._has_key), deletes)
                if upserts:
                    connection.execute(self._upsert, upserts)
        except (OverflowError, ValueError, sql.exc.StatementError) as error:
            if not _is_about_a_row(error):
                raise
            if len(updates) > 1:
                middle = len(updates) // 2
                return self._write(updates[:middle]) | self._write(updates[middle:])
            # A key that does not fit its column was never stored, and so needs no delete.
            if updates[0].record or isinstance(error, sql.exc.IntegrityError):
                return {updates[0].id: _first_line(error)}
        return {}

    def _values(self, record: Mapping[str, Any]) -> dict[str, Any]:
        values = {self._aliases[field]: value for field, value in record.items()}
        for field, spell in self._converters.items():
            if (value := record.get(field)) is not None:
                values[self._aliases[field]] = spell(value)
        return values

    def _id(self, record: Record) -> bytes:
        try:
            return self._codec.id(self._codec.key(self._table.key.of(record)))
        except InputError:
            return b"\xff" + repr([record[field] for field in self._table.key.fields]).encode()

    def _create_or_check(self) -> None:
        with self._connection() as connection:
            if not sql.inspect(connection).has_table(self._name):
                self._copy.create(connection)
            elif not self._is_checked:
                self._check(connection)
        self._is_checked = True

    def _check_key(self, connection: sql.Connection) -> None:
        found = sql.inspect(connection).get_pk_constraint(self._name)["constrained_columns"]
        if set(found) != set(key := self._table.key.fields):
            raise TidemillError(f"its table {self._name} needs the primary key ({', '.join(key)})")

    def _check(self, connection: sql.Connection) -> None:
        """Look at a table that was there already, and add the columns that it lacks."""
        self._check_key(connection)
        if self._dialect == "mysql":  # whose upsert replaces a row that shares any unique key
            key = set(self._table.key.fields)
            for index in sql.inspect(connection).get_unique_constraints(self._name):
                if not key <= set(index["column_names"]):
                    raise TidemillError(
                        f"by its unique index {index['name']}, one row of {self._name} could "
                        "overwrite another: make that an ordinary index"
                    )
        if self._dialect == "sqlite":  # which shows a collation only in the table's definition
            asked = "SELECT sql FROM sqlite_master WHERE name = ? COLLATE NOCASE"
            definition = connection.exec_driver_sql(asked, (self._name,)).scalar_one()
            if re.search(r"(?i)collate\W+(nocase|rtrim)", definition):
                raise TidemillError(f"a collation in {self._name} may take two keys for one")
        found = {c["name"]: c["type"] for c in sql.inspect(connection).get_columns(self._name)}
        for column in self._copy.c:
            if (theirs := found.get(column.name)) is None:
                table = connection.dialect.identifier_preparer.format_table(self._copy)
                added = CreateColumn(column).compile(connection)
                connection.exec_driver_sql(f"ALTER TABLE {table} ADD COLUMN {added}")
            elif lost := loss(
                self._table.types[column.name], theirs, self._dialect, column.primary_key
            ):
                raise TidemillError(
                    f"its column {self._name}.{column.name} would lose {lost}: make it "
                    f"{column.type.compile(connection.dialect)}"
                )

    @contextmanager
    def _connection(self) -> Iterator[sql.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.DBAPIError as error:
            is_misfit = getattr(error.orig, "sqlstate", None) in MISFITS
            if is_misfit or (not _is_about_a_row(error) and LASTING.search(str(error.orig))):
                raise TidemillError(_first_line(error)) from None
            raise


def _is_about_a_row(error: Exception) -> bool:
    if not isinstance(error, sql.exc.DBAPIError) or error.orig is None:
        return True
    is_too_large = (getattr(error.orig, "sqlstate", None) or "").startswith("54")
    is_bad = is_too_large or error.orig.args[:1] in [(code,) for code in MYSQL_BAD_VALUES]
    return is_bad or isinstance(error, sql.exc.DataError | sql.exc.IntegrityError)


def _is_refused_definition(error: sql.exc.DBAPIError) -> bool:
    is_sqlites = "duplicate column name" in str(error.orig)
    is_mysqls = error.orig and error.orig.args[:1] in [(code,) for code in MYSQL_BAD_DEFINITIONS]
    return bool(is_sqlites or is_mysqls or isinstance(error, sql.exc.ProgrammingError))


def _first_line(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]
