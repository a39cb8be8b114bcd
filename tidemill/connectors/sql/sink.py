"""The `sql` sink: a copy of a table, or a row for each alert."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sql

from tidemill.connectors.sql.rows import DRIVERS, RowTable
from tidemill.core.sink import Sink, Update
from tidemill.formats.alerts import columns
from tidemill.model.records import Record


class SqlSink(Sink):
    keeps_tickets = False

    def open(self) -> None:
        if self.table:
            self._rows = RowTable(self.url, self.options.table or self.table.name, self.table)
            return
        url = sql.make_url(self.url)
        url = url.set(drivername=DRIVERS.get(url.drivername, url.drivername))
        self._engine = sql.create_engine(url, poolclass=sql.NullPool)
        self._alerts = sql.Table(
            self.options.table or "alerts",
            sql.MetaData(),
            sql.Column("id", sql.String(32), primary_key=True),
            sql.Column("rule", sql.String(100)),
            sql.Column("key", sql.Text),
            sql.Column("end_ms", sql.BigInteger),
            sql.Column("values", sql.Text),
        )
        self._alerts.create(self._engine, checkfirst=True)

    def write(self, updates: Sequence[Update]) -> None:
        if self.table:
            self._rows.write(updates)
        else:
            self._write_alerts(updates)

    def prepare(self) -> str:
        return self._rows.prepare()  # a table that was made again shows by its missing rows

    def held(self) -> Iterator[tuple[bytes, Record | None]]:
        return self._rows.held()

    def missing(self, updates: Sequence[Update]) -> set[bytes]:
        return self._rows.missing(updates)

    def close(self) -> None:
        if self.table:
            self._rows.close()

    def _write_alerts(self, updates: Sequence[Update]) -> None:
        with self._engine.begin() as connection:
            for each in updates:
                known = self._alerts.select().where(self._alerts.c.id == each.id.decode())
                if not connection.execute(known).first():
                    connection.execute(self._alerts.insert(), columns(each.record))
