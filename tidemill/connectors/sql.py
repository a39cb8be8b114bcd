"""Any database that SQLAlchemy reaches: a polled query, and a table of alerts."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sql

from tidemill.core.sink import Sink, Update
from tidemill.core.source import Source
from tidemill.formats.alerts import columns
from tidemill.formats.lines import respelled
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema


class Query(Source):
    def rows(self, source: SourceSchema, cursor: Any = None) -> Iterator[Record]:
        spec, url = source.options.poll, self.input.location
        if not (spec and spec.query):
            raise InputError("a database needs a `query`")
        query = sql.text(spec.query)
        if isinstance(cursor, datetime) and url.startswith("sqlite"):
            cursor = cursor.replace(tzinfo=None).isoformat(" ")  # as text, so add no .000000
        if spec.cursor:
            query = query.bindparams(sql.bindparam("cursor", cursor))
        with (
            sql.create_engine(url, poolclass=sql.NullPool).connect() as connection,
            connection.execution_options(stream_results=True).execute(query) as result,
        ):
            found = respelled(source, dict.fromkeys(result.keys()))
            for field in set(source.declared) - found.keys():
                raise InputError(unknown("column", field, found))
            yield from map(dict, result.mappings())


class AlertTable(Sink):
    takes_rows = False

    def open(self) -> None:
        self._engine = sql.create_engine(self.url, poolclass=sql.NullPool)
        self._alerts = sql.Table(
            self.options.table,
            sql.MetaData(),
            sql.Column("id", sql.String(32), primary_key=True),
            sql.Column("rule", sql.String(100)),
            sql.Column("key", sql.Text),
            sql.Column("end_ms", sql.BigInteger),
            sql.Column("values", sql.Text),
        )
        self._alerts.create(self._engine, checkfirst=True)

    def write(self, updates: Sequence[Update]) -> None:
        with self._engine.begin() as connection:
            for each in updates:
                known = self._alerts.select().where(self._alerts.c.id == each.id.decode())
                if not connection.execute(known).first():
                    connection.execute(self._alerts.insert(), columns(each.record))
