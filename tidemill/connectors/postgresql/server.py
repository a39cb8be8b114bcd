"""A connection to the database, its tables, and what Tidemill needs to be true of it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import psycopg
from psycopg import sql

from tidemill.connectors.postgresql import values
from tidemill.core.database import Column, Database, Reference, Relation
from tidemill.core.feed import Input
from tidemill.model.change import Position, parse_position
from tidemill.model.errors import InputError, Unreachable
from tidemill.model.schemas import SourceSchema
from tidemill.model.types import Type
from tidemill.state import releases
from tidemill.state.state import State

SETTINGS = {
    # So that a value has one text, whatever the server's defaults are.
    **{"DateStyle": "ISO", "IntervalStyle": "iso_8601", "TimeZone": "UTC", "lc_monetary": "C"},
    **{"bytea_output": "hex", "extra_float_digits": "3", "standard_conforming_strings": "on"},
    "row_security": "off",  # an error, where a policy would hide rows that the log has
}
RULES = {"c": "cascade", "n": "set_null"}
SERVER = ""
"""Among the tables of a snapshot, the entry that tells the server and its timeline."""
COLUMNS = """
WITH RECURSIVE typed AS (
    SELECT attnum, attname, attnotnull, attgenerated, atttypid AS type, atttypmod AS size,
           '' AS many
    FROM pg_attribute WHERE attrelid = {table} AND attnum > 0 AND NOT attisdropped
  UNION ALL
    SELECT attnum, attname, attnotnull, attgenerated,
           CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END,
           CASE typtype WHEN 'd' THEN typtypmod ELSE -1 END,
           CASE typtype WHEN 'd' THEN many ELSE '[]' END
    FROM typed JOIN pg_type t ON t.oid = type WHERE typtype = 'd' OR typcategory = 'A'
)
SELECT attname, attnotnull, attgenerated, attnum, type,
       CASE typtype WHEN 'e' THEN 'enum' ELSE typname END || many
       || coalesce(substring(format_type(type, size) from '\\(.*\\)'), '')
FROM typed JOIN pg_type t ON t.oid = type WHERE typtype != 'd' AND typcategory != 'A'
ORDER BY attnum
"""
MARKS = """
WITH family AS (
    SELECT {table} AS id UNION SELECT relid FROM pg_partition_tree({table})
    UNION SELECT relid FROM pg_partition_ancestors({table})
)
SELECT 'has had a partition detached and attached again: ' || inhrelid, pg_inherits.xmin::text
FROM pg_inherits JOIN family ON inhrelid = id
UNION ALL
SELECT 'has left the publication and joined it again: ' || prrelid, r.oid::text
FROM pg_publication_rel r JOIN family ON prrelid = id
JOIN pg_publication p ON p.oid = prpubid WHERE pubname = {publication}
UNION ALL
SELECT 'has had a value of an enum renamed: ' || oid, enumlabel::text
FROM pg_enum WHERE enumtypid IN ({types})
"""
"""Entries of the catalog that must stay as they are, each under what its change would mean."""
NAMES = (
    "(SELECT string_agg(lower(attname), chr(1) ORDER BY place)"
    " FROM unnest({numbers}) WITH ORDINALITY AS listed(number, place)"
    " JOIN pg_attribute ON attrelid = {table} AND attnum = number)"
)
"""The names of some columns, by their numbers."""
KEY_OF_INDEX = NAMES.format(numbers="(indkey::int2[])[:indnkeyatts - 1]", table="indrelid")


class Server(Database):
    position_kind, product = "lsn", "PostgreSQL"
    default_port, password_variable = 5432, "PGPASSWORD"

    def __init__(self, input: Input, state: State) -> None:
        super().__init__(input, state)
        self.has_slot: bool = self.params.get("slot", True)
        self._connection: psycopg.Connection[Any] | None = None
        self._partitioned: set[str] = set()
        self._partitions: set[tuple[str, str]] = set()
        self._ids: dict[str, dict[str, tuple[int, int]]] = {}
        """By table, each column's number and its type's. One that is added again has a new one."""
        words = "_".join(filter(None, ("tidemill", state.job.name, self.upstream.name)))
        self.stem = re.sub(r"\W", "_", words).lower()[:54]
        """What the names of our slots begin with."""
        self.publication: str = self.params.get("publication") or self.stem

    def connect(self, **settings: Any) -> psycopg.Connection[Any]:
        theirs = {n: v for n, v in self.params.items() if n not in ("slot", "publication")}
        options = [theirs.pop("options", ""), *(f"-c {n}={v}" for n, v in SETTINGS.items())]
        options.append(settings.pop("options", ""))
        ours = {"dbname": self.database, "password": self.password()}
        ours |= {"application_name": "tidemill", "connect_timeout": "30", "keepalives_idle": "30"}
        if "sslrootcert" in theirs:  # libpq would go on in plain text if the check failed
            ours["sslmode"] = "verify-ca"
        given: dict[str, Any] = self.address | ours | theirs | settings
        with self.translating():
            return psycopg.connect(
                **given,
                options=" ".join(options),
                client_encoding="UTF8",
                autocommit=True,
            )

    def query(self, statement: str, /) -> Sequence[Sequence[Any]]:
        """Every value comes as its text."""
        self._connection = self._connection or self.connect()
        with self.translating(), self._connection.cursor() as cursor:
            if not statement.lstrip().startswith(("SELECT", "WITH")):
                cursor.execute(statement.encode())
                return []
            with cursor.copy(f"COPY ({statement}) TO STDOUT".encode()) as copy:
                return list(copy.rows())

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def quoted(self, *names: str) -> str:
        return sql.Identifier(*names).as_string()

    def literal(self, value: Any) -> str:
        """As text, which takes the type of the column beside it."""
        value = f"\\x{value.hex()}" if isinstance(value, bytes) else value
        return sql.Literal(
            value.isoformat() if isinstance(value, datetime) else str(value)
        ).as_string()

    def scanned(self, table: Relation) -> str:
        """The changes of a table that merely inherits from this one go by their own name."""
        return "ONLY " * (table.shard not in self._partitioned) + super().scanned(table)

    def oid(self, database: str, name: str) -> str:
        return f"{self.literal(self.quoted(database, name))}::regclass"

    def reader(self, column: Column, kind: Type) -> Callable[[Any], Any]:
        if column.type == "generated":
            raise ValueError("the log leaves it out, so work it out in a step")
        return values.reader(column.type, kind, self.has_slot)

    def field_type(self, column: Column) -> str:
        return "" if column.type == "generated" else values.field_type(column.type)

    def qualifiers(self, database: str) -> list[str]:
        return [database, self.database]

    def catalog(self) -> list[tuple[str, str]]:
        listed = self.query(
            "SELECT nspname, relname, relispartition FROM pg_class"
            " JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind::text ~ '[rpvmf]'"
            " AND nspname !~ '^pg_' AND nspname != 'information_schema' ORDER BY 1, 2"
        )
        self._partitions = {(schema, name) for schema, name, is_part in listed if is_part == "t"}
        return [(schema, name) for schema, name, *_ in listed]

    def has(self, source: SourceSchema, database: str, name: str) -> bool:
        return bool(source.name_for(name, self.qualifiers(database)))

    def is_partition(self, database: str, name: str) -> bool:
        return (database, name) in self._partitions

    def gathered(self, source: SourceSchema, found: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Shards are told apart by the names in the log, and those are the partitions'."""
        if not source.gathers_tables:
            return found
        leaves = (leaf for each in found for leaf in self.leaves(*each).values())
        return list(dict.fromkeys(leaves))

    def leaves(self, database: str, name: str) -> dict[str, tuple[str, str]]:
        """Return, by their ids, a table's partitions, or the table itself if it has none."""
        table = self.oid(database, name)
        listed = self.query(
            "SELECT c.oid, nspname, relname FROM pg_class c JOIN pg_namespace n"
            f" ON n.oid = relnamespace WHERE relkind != 'p' AND (c.oid = {table}"
            f" OR c.oid IN (SELECT relid FROM pg_partition_tree({table})))"
        )
        return {id: (schema, leaf) for id, schema, leaf in listed}

    def root_of(self, database: str, name: str) -> tuple[str, str]:
        table = self.oid(database, name)
        [(schema, root)] = self.query(
            "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
            f" WHERE c.oid = coalesce(pg_partition_root({table}), {table})"
        )
        return schema, root

    def describe(self, database: str, name: str) -> Relation:
        table = self.oid(database, name)
        [(kind, persistence)] = self.query(
            f"SELECT relkind, relpersistence FROM pg_class WHERE oid = {table}"
        )
        if kind not in "rp" or persistence != "p":
            raise InputError(f"{database}.{name} is a view, or is not logged")
        listed = self.query(COLUMNS.format(table=table))
        columns = {
            column.lower(): Column(column, "generated" if made else type, is_required != "t")
            for column, is_required, made, _, _, type in listed
        }
        # Under a deferrable key, two rows may share one for a moment, and the log shows that.
        unique = self.query(
            f"SELECT {KEY_OF_INDEX} FROM pg_index WHERE indrelid = {table} AND indisunique"
            " AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL"
            " ORDER BY indisprimary DESC, indexrelid"
        )
        keys = [tuple(names.split("\1")) for (names,) in unique]
        found = Relation(database, name, columns, keys, list(self._references(table)))
        self._ids[found.shard] = {row[0].lower(): (int(row[3]), int(row[4])) for row in listed}
        if kind == "p":
            self._partitioned.add(found.shard)
        return found

    def check_log(self) -> None:
        if (
            self.has_slot
            and (level := self.query("SELECT current_setting('wal_level')")[0][0]) != "logical"
        ):
            raise InputError(f"{self.name}: wal_level is {level}: set it to logical, and restart")
        for source in self.sources:
            for table in self.tables[source.name]:
                self._check_identity(source, table)
        release, upstream = self._state.release(), self.upstream
        known = release.snapshot(upstream.name).tables.get(SERVER)
        if known and not releases.is_new_log(release, upstream) and known != (found := self._id()):
            raise InputError(
                f"{self.name} is {found}, but the job followed {known}: set "
                f"{upstream.failover_remedy}"
            )

    def prepare(self, will_follow: bool) -> dict[str, Any]:
        return {SERVER: self._id(), **self.definitions()}

    def definitions(self) -> dict[str, Any]:
        """For each table: its partitions, each declared column's number and type, and MARKS."""
        found: dict[str, Any] = {}
        for source in self.sources:
            for table in self.tables[source.name]:
                leaves, ids = (
                    sorted(self.leaves(table.database, table.name)),
                    self._ids[table.shard],
                )
                ours = found.setdefault(table.shard, {"leaves": leaves, "columns": {}, "marks": {}})
                names = [field.lower() for field in source.types]
                ids = {name: ids[table.columns[name].name.lower()] for name in names}
                ours["columns"] |= {n: [ids[n][0], table.columns[n].type] for n in names}
                marks = MARKS.format(
                    table=self.oid(table.database, table.name),
                    publication=self.literal(self.publication),
                    types=", ".join(str(ids[name][1]) for name in names),
                )
                ours["marks"] |= {row[0]: row[1] for row in self.query(marks)}
        return found

    def log_end(self) -> Position:
        return self._lsn("pg_current_wal_insert_lsn")

    def flushed(self) -> int:
        return self._lsn("pg_current_wal_flush_lsn")[1]

    def visible_position(self, wait: Callable[[str], None]) -> Position:
        """A change has its LSN from when it was made, so each open transaction must end first."""
        listed = (
            "SELECT backend_xid::text, pid FROM pg_stat_activity"
            " WHERE datname = current_database() AND backend_xid IS NOT NULL UNION ALL"
            " SELECT transaction::text, 0 FROM pg_prepared_xacts"
            " WHERE database = current_database()"
        )
        position, left = self.log_end(), {row[0]: row[1] for row in self.query(listed)}
        while left:
            wait(f"the open transaction {min(left)}, of the process {left[min(left)]}")
            left = {id: pid for id, pid in self.query(listed) if id in left}
        return position

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            # A login that is refused has no state of its own, only the server's words.
            kind = Unreachable if may_pass(error) and "FATAL" not in str(error) else InputError
            raise kind(f"{self.name}: {str(error).strip().splitlines()[0]}") from error

    def _lsn(self, function: str) -> Position:
        return parse_position(self.query(f"SELECT {function}()")[0][0], "lsn")

    def _id(self) -> str:
        [(system, timeline)] = self.query(
            "SELECT system_identifier, left(pg_walfile_name(pg_current_wal_lsn()), 8)"
            " FROM pg_control_system()"
        )
        return f"system {system} on timeline {int(timeline, 16)}"

    def _references(self, table: str) -> Iterator[Reference]:
        ours = NAMES.format(numbers="conkey", table="conrelid")
        theirs = NAMES.format(numbers="confkey", table="confrelid")
        for columns, schema, parent, parents, *rules in self.query(
            f"SELECT {ours}, nspname, relname, {theirs}, confdeltype, confupdtype"
            " FROM pg_constraint JOIN pg_class c ON c.oid = confrelid"
            " JOIN pg_namespace n ON n.oid = relnamespace"
            f" WHERE contype = 'f' AND conparentid = 0 AND conrelid = {table}"
        ):
            on_delete, on_update = (RULES.get(rule, "restrict") for rule in rules)
            by, key = tuple(columns.split("\1")), tuple(parents.split("\1"))
            yield Reference(by, (schema, parent), key, on_delete, on_update)

    def _check_identity(self, source: SourceSchema, table: Relation) -> None:
        """A delete logs only the replica identity. With none, to publish it would break updates."""
        leaves = ", ".join(self.leaves(table.database, table.name)) or "0"
        for name, identity, columns in self.query(
            f"SELECT c.oid::regclass, relreplident, {KEY_OF_INDEX} FROM pg_class c"
            " LEFT JOIN pg_index ON indrelid = c.oid AND indimmediate"
            " AND CASE relreplident WHEN 'd' THEN indisprimary"
            f" WHEN 'i' THEN indisreplident END WHERE c.oid IN ({leaves})"
        ):
            logged = set(map(source.field_of, (columns or "").split("\1")))
            if identity != "f" and not logged.issuperset(source.key.fields):
                raise InputError(
                    f"{self.name}: a delete in {name} would not log the key of {source.name}: "
                    f"run ALTER TABLE {name} REPLICA IDENTITY FULL"
                )


def may_pass(error: BaseException | None) -> bool:
    """These are the classes for a lost connection, a shutdown, and a slot that is in use."""
    state = getattr(error, "sqlstate", None) or "08"
    return isinstance(error, psycopg.OperationalError) and state.startswith(("08", "57P", "55006"))
