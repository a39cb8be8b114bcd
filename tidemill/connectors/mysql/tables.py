"""What the binlog's table maps and statements mean for the job's sources."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tidemill.connectors.mysql import alters, columns, rows, values
from tidemill.connectors.mysql.charsets import Charsets
from tidemill.connectors.mysql.columns import Column, Decode
from tidemill.connectors.mysql.foreign_keys import Cascading
from tidemill.connectors.mysql.json import json_text
from tidemill.connectors.mysql.server import Definitions, Server
from tidemill.formats import statements
from tidemill.formats.decoder import shard_name
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

RENEWS_KEYS = r"RENAME |(ALTER|CREATE) .*\b(FOREIGN KEY|REFERENCES|CONSTRAINT|RENAME)\b"
MAX_MAPS = 10_000
CATALOG_TYPES = {columns.FLOAT: "float", columns.DOUBLE: "double", columns.TIME: "time"}
CATALOG_TYPES |= {columns.OLD_TIME: "time", columns.DATE: "date", columns.NEW_DATE: "date"}
CATALOG_TYPES |= {columns.DATETIME: "datetime", columns.OLD_DATETIME: "datetime"}
CATALOG_TYPES |= {columns.TIMESTAMP: "timestamp", columns.OLD_TIMESTAMP: "timestamp"}


class Mapped(NamedTuple):
    database: str
    name: str
    readers: list[tuple[SourceSchema, rows.RowReader]]
    untraceable: str
    """Why a delete in it stops the stream, if one does."""
    guard: rows.RowReader | None
    """Reads the columns whose update does so too."""


class Tables:
    """`defined` is as at the place that has been reached. A statement may replace it."""

    def __init__(self, server: Server, defined: Definitions) -> None:
        self._server, self._charsets, self._now = server, Charsets(server), server.definitions()
        self.defined = replace(defined, references=self._now.references | defined.references)
        self._maps: dict[bytes, Mapped] = {}
        self.cascading = Cascading(server, defined.references)
        self._indirect_writers = server.indirect_writers()

    def mapped(self, table_map: bytes) -> Mapped:
        if not (found := self._maps.get(key := table_map[rows.ID_BYTES :])):
            if len(self._maps) > MAX_MAPS:
                self._maps.clear()
            found = self._maps[key] = self._map(table_map)
        return found

    def truncated(self, statement: str, current: str) -> Iterator[tuple[SourceSchema, str, str]]:
        """Yield the tables that a statement empties. Raise if it may change rows in another way."""
        server = self._server
        named = statements.named(statement, current)
        verb = " ".join(statement.split()[:2])  # the rest may hold people's data
        if statements.writes_rows(statement) and self._indirect_writers.intersection(named):
            raise InputError(f"`{verb}` went through a view or a trigger without logging its rows")
        if statements.drops_database(statement):
            named = [(t.database, t.name) for each in server.tables.values() for t in each]
            named += (shard.partition(".")[::2] for shard in self.defined.types)
        for database, table in dict.fromkeys(named):
            for source in (each for each in server.sources if server.has(each, database, table)):
                effect = self._effect(source, statement, current, database, table)
                if effect == "unknown":
                    raise InputError(f"`{verb}` may have changed {table} without logging its rows")
                if effect == "truncate":
                    yield source, database, table

    def renews_keys(self, statement: str, current: str) -> bool:
        """Say if a statement may change foreign keys. Those of its tables are then read again."""
        if not re.match(RENEWS_KEYS, statements.bare(statement).upper()):
            return False
        named = {shard_name(*each) for each in statements.named(statement, current)}
        kept = {
            shard: references
            for shard, references in self.defined.references.items()
            if named.isdisjoint([shard, *(shard_name(*each.parent) for each in references)])
        }
        self.defined = replace(self.defined, references=kept)
        return True

    def _note_types(self, shard: str, types: dict[str, str]) -> None:
        self.defined = replace(self.defined, types=self.defined.types | {shard: types})

    def _effect(
        self, source: SourceSchema, statement: str, current: str, database: str, table: str
    ) -> str:
        shard = shard_name(database, table)
        before = self.defined.types.get(shard, {})
        if alters.swapped_in(statement, current, database, table):
            self._server.check()
            after = self._server.definitions().types.get(shard, {})
            is_wider = before and all(
                alters.is_wider_type(t, after.get(c, t)) for c, t in before.items()
            )
            self._note_types(shard, before | after)
            return "none" if is_wider else "unknown"
        if before and statements.altered(statement, current) == (database, table):
            statement, after = alters.without_widenings(statement, before, source.aliases)
            self._note_types(shard, after)
        return statements.effect(
            statement, current, database, table, [*source.types, *source.aliases]
        )

    def _map(self, table_map: bytes) -> Mapped:
        database, name, _ = rows.table_name(table_map)
        sources = [each for each in self._server.sources if self._server.has(each, database, name)]
        if sources and shard_name(database, name) not in self.defined.types:
            self._note_types(shard_name(database, name), {})  # so that its drop is noticed
        sources += self.cascading.parents.get((database, name), ())
        guarded = self.cascading.guarded.get((database, name), set())
        found = rows.read_columns(table_map, self._server.is_mariadb) if sources or guarded else []
        keys: dict[int, tuple[str, Decode]] = {
            n: (c.name, bytes) for n, c in enumerate(found) if c.name.lower() in guarded
        }
        readers = [
            (each, self._reader(each, shard_name(database, name), found)) for each in sources
        ]
        remedy = self.cascading.untraceable.get((database, name), "")
        return Mapped(
            database, name, readers, remedy, rows.RowReader(found, keys) if keys else None
        )

    def _reader(self, source: SourceSchema, shard: str, found: list[Column]) -> rows.RowReader:
        wanted = {}
        for number, column in enumerate(found):
            if field := source.field_of(column.name):
                wanted[number] = field, self._decoder(source, field, shard, column)
        is_whole = len(wanted) == len(source.types)
        return rows.RowReader(found, wanted, source.key.fields if is_whole else ())

    def _decoder(self, source: SourceSchema, field: str, shard: str, column: Column) -> Decode:
        if column.type == columns.JSON:
            return json_text
        as_text = self._charsets.decoder(column.collation)
        try:
            decode = column.decoder(as_text)
        except KeyError:
            raise InputError(f"its column {column.name} is compressed: leave it out") from None
        # The map tells the type as it was then, except for those that only MariaDB has.
        kind = CATALOG_TYPES.get(column.type, "int")
        if column.collation and not as_text and column.type not in (columns.ENUM, columns.SET):
            now = values.base_type(self._now.types.get(shard, {}).get(field.lower(), ""))
            kind = now if now in values.AS_TEXT else "blob"
        if (spell := values.reader(kind, source.types[field])) is values.as_it_is:
            return decode
        return lambda data: spell(decode(data))
