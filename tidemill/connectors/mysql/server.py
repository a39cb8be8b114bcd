"""A connection to the database, its tables, and what Tidemill needs to be true of it."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import msgspec
import pymysql

from tidemill.connectors.mysql import values
from tidemill.core.database import Column, Database, Reference, Relation
from tidemill.core.feed import Input
from tidemill.model.change import Position
from tidemill.model.errors import InputError, Unreachable
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import Type
from tidemill.state import releases
from tidemill.state.layout import MYSQL_SERVER
from tidemill.state.state import State

NEEDED = {
    "log_bin": "ON",
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_metadata": "FULL",  # names the columns as they were, whatever was altered since
}
RULES = {"CASCADE": "cascade", "SET NULL": "set_null"}
CONNECTION_ERRORS = 0, 1053, 1927, 2003, 2006, 2013, 4031
DENIED = 1227, 1401
"""The errors for a missing privilege. XA RECOVER has one of its own."""
SYSTEM = "('mysql', 'information_schema', 'performance_schema', 'sys')"
NAME = r"`(?:[^`]|``)+`"
FOREIGN_KEY = re.compile(
    rf"^  CONSTRAINT {NAME} FOREIGN KEY \(((?:{NAME}|, ?)+)\) REFERENCES ((?:{NAME}|\.)+)"
    rf" \(((?:{NAME}|, ?)+)\)(.*)",
    re.MULTILINE,
)


class Definitions(msgspec.Struct, frozen=True):
    """The sources' tables at some place in the binlog. The catalog knows only today's."""

    types: dict[str, dict[str, str]] = {}
    """By table, that of each declared column, to tell if an ALTER only widens it."""
    references: dict[str, list[Reference]] = {}


class Server(Database):
    position_kind, product, default_port, password_variable = "binlog", "MySQL", 3306, "MYSQL_PWD"

    def __init__(self, input: Input, state: State) -> None:
        super().__init__(input, state)
        self._connection: Any = None

    def connect(self, **settings: Any) -> Any:
        defaults = {
            "password": (self.password() or "").encode(),
            "charset": "utf8mb4",
            # A full buffer stops the reading. Were the server to hang up on that, as it does after
            # a minute, a large transaction would start again for ever.
            "init_command": "SET time_zone = '+00:00', lock_wait_timeout = 10, sql_mode = '', "
            "sql_quote_show_create = 1, net_write_timeout = 3600",
            "read_timeout": 600,
        }
        if "ssl_ca" in self.params:  # which by itself has PyMySQL check nothing
            defaults["ssl_verify_cert"] = True
        with self._translating():
            return pymysql.connect(
                **self.address | defaults | self.params | settings, autocommit=True
            )

    def query(self, sql: str, *arguments: Any) -> Sequence[Sequence[Any]]:
        self._connection = self._connection or self.connect()
        with self._translating(), self._connection.cursor() as cursor:
            cursor.execute(sql, arguments or None)
            return list(cursor.fetchall())

    def close(self) -> None:
        if self._connection:
            with suppress(pymysql.Error):
                self._connection.close()
        self._connection = None

    @cached_property
    def variables(self) -> dict[str, str]:
        return {row[0]: row[1] for row in self.query("SHOW GLOBAL VARIABLES")}

    @property
    def is_mariadb(self) -> bool:
        return "MariaDB" in self.variables["version"]

    @property
    def folds_case(self) -> bool:
        return self.variables["lower_case_table_names"] != "0"

    def quoted(self, *names: str) -> str:
        return ".".join("`{}`".format(name.replace("`", "``")) for name in names)

    def literal(self, value: Any) -> str:
        if isinstance(value, bytes):
            return f"X'{value.hex()}'"
        value = value.replace(tzinfo=None) if isinstance(value, datetime) else value
        return str(pymysql.converters.escape_item(value, "utf8mb4"))

    def selected(self, column: Column) -> str:
        """The text of a FLOAT has lost digits."""
        if (kind := values.base_type(column.type)) == "vector":  # which PyMySQL takes for text
            return f"CAST({self.quoted(column.name)} AS BINARY)"
        return self.quoted(column.name) + {"float": " + 0e0", "bit": " + 0"}.get(kind, "")

    def ordered(self, column: Column) -> str:
        """ENUMs and SETs sort by number, but compare as text."""
        if values.base_type(column.type) in ("enum", "set", "bit"):
            return f"CAST({self.quoted(column.name)} AS UNSIGNED)"
        return self.quoted(column.name) + " + 0e0" * (values.base_type(column.type) == "float")

    def has_zone(self, column: Column) -> bool:
        return values.base_type(column.type) == "timestamp"

    def reader(self, column: Column, kind: Type) -> Callable[[Any], Any]:
        return values.reader(column.type, kind)

    def field_type(self, column: Column) -> str:
        return values.field_type(column.type)

    def catalog(self) -> list[tuple[str, str]]:
        listed = "SELECT table_schema, table_name FROM information_schema.tables"
        return sorted((a, b) for a, b in self.query(f"{listed} WHERE table_schema NOT IN {SYSTEM}"))

    def has(self, source: SourceSchema, database: str, name: str) -> bool:
        """A name with no database is in that of the URL."""
        if not (written := source.name_for(name, [database])):
            return False
        qualifier, _, table = written.rpartition(".")
        ours, theirs = (qualifier or self.database, table), (database, name)
        if not qualifier and database.lower() != self.database.lower():
            return False
        # Where letter case tells two tables apart, the one that is spelled so wins.
        is_plain = not (source.gathers_tables or self.folds_case)
        return ours == theirs or not (is_plain and ours in self.known_tables)

    @cached_property
    def known_tables(self) -> set[tuple[str, str]]:
        return set(self.catalog())

    def describe(self, database: str, name: str) -> Relation:
        def about(what: str, view: str, more: str = "") -> Sequence[Sequence[Any]]:
            where = "WHERE table_schema = %s AND table_name = %s"
            return self.query(
                f"SELECT {what} FROM information_schema.{view} {where} {more}", database, name
            )

        engines = "tables JOIN information_schema.engines USING (engine)"
        if about("transactions", engines) != [("YES",)]:
            raise InputError(f"{database}.{name} is a view, or has no transactions; use InnoDB")
        if about("table_type", "tables") == [("SYSTEM VERSIONED",)]:
            raise InputError(f"{database}.{name} is system-versioned, so its log has past rows too")
        listed = about(
            "column_name, column_type, is_nullable", "columns", "ORDER BY ordinal_position"
        )
        columns = {n.lower(): Column(n, kind, nullable == "YES") for n, kind, nullable in listed}
        indexes: dict[str, list[str]] = defaultdict(list)
        order = "AND NOT non_unique ORDER BY index_name != 'PRIMARY', index_name, seq_in_index"
        for index, column in about("index_name, column_name", "statistics", order):
            indexes[index].append((column or "").lower())
        unique = [tuple(each) for each in indexes.values() if all(each)]  # some are on expressions
        return Relation(database, name, columns, unique, self.references(database, name))

    def references(self, database: str, name: str) -> list[Reference]:
        """MariaDB's information_schema hides the rules from a user who may only read."""
        definition = self.query(f"SHOW CREATE TABLE {self.quoted(database, name)}")[0][1]
        found = []
        for ours, parent, theirs, rules in FOREIGN_KEY.findall(definition):
            *schema, table = _names(parent)
            on_delete, on_update = (
                next(
                    (r for words, r in RULES.items() if f"ON {event} {words}" in rules), "restrict"
                )
                for event in ("DELETE", "UPDATE")
            )
            by, key = (tuple(_names(each.lower())) for each in (ours, theirs))
            found.append(Reference(by, ((*schema, database)[0], table), key, on_delete, on_update))
        return found

    def definitions(self) -> Definitions:
        counters = self.query(
            "SELECT table_schema, table_name, lower(column_name) FROM information_schema.columns"
            " WHERE table_schema IN %s AND extra = 'auto_increment'",
            self._databases(),
        )
        types: dict[str, dict[str, str]] = defaultdict(dict)
        references = {}
        for source in self.sources:
            for table in self.tables[source.name]:
                references[table.shard] = table.references
                for name in map(str.lower, source.types):
                    column = table.columns[name]
                    place = table.database, table.name, column.name.lower()
                    counts = " auto_increment" * (place in counters)
                    types[table.shard][name] = (
                        column.type + " not null" * (not column.is_nullable) + counts
                    )
        return Definitions(dict(types), references)

    def indirect_writers(self) -> set[tuple[str, str]]:
        """Return the views, and the tables with triggers, that are beside the sources."""
        listed = self.query(
            "SELECT table_schema, table_name FROM information_schema.views"
            " WHERE table_schema IN %s UNION SELECT event_object_schema, event_object_table"
            " FROM information_schema.triggers WHERE event_object_schema IN %s",
            *[self._databases()] * 2,
        )
        return {(database, name) for database, name in listed}

    def check_log(self) -> None:
        for cached in "variables", "known_tables":
            self.__dict__.pop(cached, None)
        variables = {"binlog_row_metadata": "missing", **self.variables}
        wrong = [
            f"{name} is {variables[name]}: set it to {value}"
            for name, value in NEEDED.items()
            if variables[name].upper() != value
        ]
        if wrong := wrong or list(self._blind_spots()):
            raise InputError("\n".join(f"{self.name}: {problem}" for problem in wrong))
        self._check_identity()

    def prepare(self, will_follow: bool) -> dict[str, Any]:
        return msgspec.structs.asdict(self.definitions())

    def log_end(self) -> Position:
        file, offset, *_ = self._log_status()
        return file_number(file), offset, 0

    def visible_position(self, wait: Callable[[str], None]) -> Position:
        """A transaction reaches the binlog a moment before readers can see it."""
        if self.is_mariadb:
            self.query("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            status = {n.lower(): v for n, v in self.query("SHOW STATUS LIKE 'binlog_snapshot_%'")}
            self.query("COMMIT")
            file, offset = status["binlog_snapshot_file"], status["binlog_snapshot_position"]
            position = file_number(file), int(offset), 0
        elif self._if_allowed("SELECT 1 FROM information_schema.innodb_trx LIMIT 1") is not None:
            position = self.log_end()
            listed = (
                "SELECT id FROM information_schema.processlist WHERE state RLIKE 'commit|semi-sync'"
            )
            self._await_all(lambda: self.query(listed), wait, "a commit to end")
        else:  # without the PROCESS privilege, only a lock can show that no commit is under way
            tables = {self.scanned(table) for each in self.tables.values() for table in each}
            self.query(f"LOCK TABLES {' READ, '.join(sorted(tables))} READ")
            position = self.log_end()
            self.query("UNLOCK TABLES")
        self._await_all(lambda: self._if_allowed("XA RECOVER") or (), wait, "an XA transaction")
        return position

    def _await_all(
        self, listed: Callable[[], Sequence[Any]], wait: Callable[[str], None], what: str
    ) -> None:
        left = set(listed())
        while left:
            wait(what)
            left &= set(listed())

    def _databases(self) -> list[str]:
        return sorted({table.database for each in self.tables.values() for table in each})

    def _blind_spots(self) -> Iterator[str]:
        """Name the settings under which the binlog would have nothing of the sources."""
        _, _, only, ignored, *_ = self._log_status()
        for database in self._databases():
            if database not in only.split(",") if only else database in ignored.split(","):
                option = "binlog-do-db" if only else "binlog-ignore-db"
                yield f"{option} keeps {database} out of the binlog: take that option away"
        name = "log_slave_updates" if self.is_mariadb else "log_replica_updates"
        logs = self.variables.get(name) or self.variables["log_slave_updates"]
        if logs != "ON" and self._is_replica():
            yield f"it is a replica, and logs nothing that it replicates: set {name} to ON"

    def _is_replica(self) -> bool:
        listed = self._if_allowed(
            "SHOW ALL SLAVES STATUS" if self.is_mariadb else "SHOW REPLICA STATUS"
        )
        return self.variables["read_only"] == "ON" if listed is None else bool(listed)

    def _check_identity(self) -> None:
        variables, upstream, state = self.variables, self.upstream, self._state
        log = posixpath.basename(variables["log_bin_basename"])
        found = f"server {variables.get('server_uuid') or variables['server_id']} ({log})"
        known = state.noted(note := MYSQL_SERVER.numbered(upstream.epoch, upstream.name))
        # A dump that was refused binds its epoch to no server.
        if not (
            known and (release := state.stored()) and not releases.is_new_log(release, upstream)
        ):
            state.note(note, found)
        elif known != found:
            raise InputError(
                f"{self.name} is {found}, but the job followed {known}: set "
                f"{upstream.failover_remedy}"
            )

    def _log_status(self) -> Sequence[Any]:
        is_older = self.is_mariadb or self.variables["version"].startswith(("5", "8.0", "8.1."))
        return self.query("SHOW MASTER STATUS" if is_older else "SHOW BINARY LOG STATUS")[0]

    def _if_allowed(self, sql: str) -> Sequence[Sequence[Any]] | None:
        try:
            return self.query(sql)
        except InputError as error:
            if error.__cause__ and error.__cause__.args[0] in DENIED:
                return None
            raise

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except pymysql.MySQLError as error:
            kind = Unreachable if error.args[0] in CONNECTION_ERRORS else InputError
            raise kind(f"{self.name}: {error.args[-1]}") from error


def file_number(file: str) -> int:
    return int(file.rpartition(".")[2])


def _names(quoted: str) -> list[str]:
    return [name[1:-1].replace("``", "`") for name in re.findall(NAME, quoted)]
