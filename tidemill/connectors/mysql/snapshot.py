"""The `mysql` connector, and its snapshot: the sources as they were at one binlog position."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import BaseModel

from tidemill.connectors.mysql.binlog import BinlogFeed
from tidemill.connectors.mysql.server import Server, log_end, no_events, quoted
from tidemill.connectors.mysql.values import spell
from tidemill.core.source import Source
from tidemill.model.errors import InputError
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema

ROWS_PER_RANGE = 10_000

log = logging.getLogger("tidemill")


class MySql(Source):
    class Params(BaseModel, extra="allow"):
        """Any arguments of PyMySQL's connect."""

    feed, can_poll = BinlogFeed, False

    @contextmanager
    def snapshot(self) -> Iterator[str]:
        server, sources = Server(self.input, self._state), self._state.job.captured.values()
        if events := [n for n, each in self._state.job.events.items() if not each.options.poll]:
            raise InputError(no_events(events[0]))
        with server.connect() as cursor:
            server.check(cursor)
            for source in sources:
                _check_table(server, cursor, source)
            cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            # For this moment, no change to the sources is in the binlog but not yet visible.
            with server.connect() as lock:
                tables = {f"{quoted(*server.table(source))} READ" for source in sources}
                lock.execute(f"LOCK TABLES {', '.join(sorted(tables))}")
                cursor.execute("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
                position = "{}:{}".format(*log_end(lock))
            self._read = partial(_ranges, server, cursor)
            yield position

    def rows(self, source: SourceSchema, cursor: Any = None) -> Iterator[Record]:
        return self._read(source)


def _ranges(server: Server, cursor: Any, source: SourceSchema) -> Iterator[Record]:
    columns = server.columns(cursor, source)
    # The text of a FLOAT has lost digits. ENUMs and SETs sort by number, but compare as text.
    values = [quoted(name) + " + 0e0" * kind.startswith("float") for name, kind in columns.values()]
    keys = [
        quoted(name) + " + 0" * kind.startswith(("enum", "set", "bit", "float"))
        for name, kind in map(columns.__getitem__, source.key.fields)
    ]
    select = f"SELECT {', '.join(values + keys)} FROM {quoted(*server.table(source))}"
    where = "TRUE"
    while cursor.execute(
        f"{select} WHERE {where} ORDER BY {', '.join(keys)} LIMIT {ROWS_PER_RANGE}"
    ):
        rows = cursor.fetchall()
        for row in rows:
            yield {f: spell(v, columns[f][1]) for f, v in zip(columns, row, strict=False)}
        # Spelled out, since a comparison of tuples would not use the index.
        last = [cursor.mogrify("%s", [value]) for value in rows[-1][len(values) :]]
        where = "FALSE"
        for key, value in zip(keys[::-1], last[::-1], strict=True):
            where = f"({key} > {value} OR {key} = {value} AND {where})"


def _check_table(server: Server, cursor: Any, source: SourceSchema) -> None:
    server.columns(cursor, source)
    table = server.table(source)
    cursor.execute(
        "SELECT transactions FROM information_schema.tables JOIN information_schema.engines"
        " USING (engine) WHERE table_schema = %s AND table_name = %s",
        table,
    )
    if cursor.fetchone() != ("YES",):
        raise InputError(
            f"{server.name}: {source.upstream} is a view, or has no transactions; use InnoDB"
        )
    cursor.execute(
        "SELECT constraint_name FROM information_schema.referential_constraints"
        " WHERE constraint_schema = %s AND table_name = %s"
        " AND CONCAT(update_rule, delete_rule) REGEXP 'CASCADE|SET'",
        table,
    )
    for (name,) in cursor.fetchall():
        log.warning(
            "the binlog omits what the foreign key %s cascades to %s: only a dump sees it",
            name,
            source.upstream,
        )
