"""Follow the binlog as a replica would."""

import logging
import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import pymysql
import tenacity
from pymysqlreplication import BinLogStreamReader, event, row_event
from pymysqlreplication.constants import NONE_SOURCE

from tidemill.connectors.mysql import statements
from tidemill.connectors.mysql.server import Server, failover, log_end, no_events
from tidemill.connectors.mysql.values import as_read, json_text, spell
from tidemill.core.feed import Batch, Feed
from tidemill.formats.message import Op, RowChange
from tidemill.model.errors import InputError
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import now_ms
from tidemill.state.layout import POSITION

HEARTBEAT_S = 0.05
BATCH_S = 0.5
RETRY_S = 180
CONNECTION_ERRORS = (1053, 1927, 2003, 2006, 2013)
OPS: dict[Any, Op] = {
    row_event.WriteRowsEvent: "insert",
    row_event.UpdateRowsEvent: "update",
    row_event.DeleteRowsEvent: "delete",
}
EVENTS = (
    *OPS,
    event.HeartbeatLogEvent,
    event.MariadbGtidEvent,
    event.QueryEvent,
    event.RotateEvent,
    event.XAPrepareEvent,
    event.XidEvent,
)
ANOTHER_DUMP = "run `tidemill full`, and the stream will go on from its snapshot"

log = logging.getLogger("tidemill")


class BinlogFeed(Feed):
    """A row's position is that of its transaction's BEGIN, and its number within it."""

    def open(self) -> None:
        input, state = self.input, self._state
        self._server = Server(input, state)
        self._sources = list(state.job.captured.values())
        if not self._sources:
            raise InputError(no_events(next(iter(state.job.inputs))))
        self._safe = self._start()
        """The end of the last whole transaction, as (file number, offset)."""
        self._committed = self._safe
        self._reader: Any = None
        self._end: tuple[int, int] | None = None
        self._connect()

    def position(self, partition: str) -> str:
        return "binlog {}, offset {}".format(*self._safe)

    def read(self, limit: int) -> Batch | None:
        if self.input.until_idle and self._end and self._safe >= self._end:
            return None
        changes: list[RowChange] = []
        due = time.monotonic() + BATCH_S
        try:
            while len(changes) < limit and time.monotonic() < due:
                each = self._reader.fetchone()
                if each is None:
                    raise ConnectionError
                if isinstance(each, event.HeartbeatLogEvent):
                    self._safe = self._here()  # transactions reach the binlog whole
                    self._times[""] = now_ms()
                    break
                changes += self._row_changes(each)
                self._times[""] = each.timestamp * 1000  # other tables' events count too
                if self.input.until_idle and self._end and self._safe >= self._end:
                    break
        except InputError as error:
            self._error = error
        except (ConnectionError, pymysql.MySQLError) as error:
            self._reconnect(error)
        moved, self._committed = self._safe != self._committed, self._safe
        return self.batch(
            changes, partial(self.save, "[{},{}]".format(*self._safe)) if moved else None
        )

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _start(self) -> tuple[int, int]:
        number, offset, _ = self._state.view().release.snapshot.position
        if not number:
            raise InputError(
                "the stream goes on from a snapshot: run `tidemill full` on this input first"
            )
        return max(
            msgspec.json.decode(self.saved() or "[0,0]", type=tuple[int, int]), (number, offset)
        )

    def _connect(self) -> None:
        server, (number, offset) = self._server, self._safe
        with server.connect() as cursor:
            server.check(cursor)
            self._columns = {
                source.name: server.columns(cursor, source) for source in self._sources
            }
            file, size = log_end(cursor)
            cursor.execute("SHOW BINARY LOGS")
            files = {_number(name): name for name, *_ in cursor.fetchall()}
        if self._safe > (_number(file), size):
            raise failover(f"{server.name} has started its binlog again", self._state.job.epoch)
        if number not in files:
            raise InputError(
                f"{server.name} has purged binlog {number}, which was not yet read: {ANOTHER_DUMP}"
            )
        self._end = self._end or (_number(file), size)
        self._begin, self._rows, connections = self._safe[1], 0, iter(range(2))

        def connect(**settings: Any) -> Any:
            # Left to itself, the library reconnects in mid-transaction, and drops the rest of it.
            if next(connections, None) is None:
                raise ConnectionError
            settings.pop("db", None)  # needless, and PyMySQL is dropping this spelling
            return pymysql.connect(**settings)

        self._reader = BinLogStreamReader(
            server.settings | {"read_timeout": 30},
            server_id=random.SystemRandom().randrange(1 << 30, 1 << 31),
            log_file=files[number],
            log_pos=offset,
            resume_stream=True,
            blocking=True,
            slave_heartbeat=HEARTBEAT_S,
            only_events=EVENTS,
            pymysql_wrapper=connect,
            enable_logging=False,
        )

    def _reconnect(self, error: BaseException) -> None:
        self.close()
        if not _may_pass(error):
            self._connect()  # which may well name the cause
            raise InputError(f"{self._server.name}: {error.args[-1]}")
        log.warning("%s: the connection was lost; retrying", self._server.name)
        time.sleep(1)
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda again: _may_pass(again.__cause__)),
            stop=tenacity.stop_after_delay(RETRY_S),
            wait=tenacity.wait_fixed(1),
            reraise=True,
        )(self._connect)

    def _here(self) -> tuple[int, int]:
        return _number(self._reader.log_file), self._reader.log_pos

    def _row_changes(self, each: Any) -> Iterator[RowChange]:
        query = each.query if isinstance(each, event.QueryEvent) else None
        if type(each) in OPS:
            for source in self._sources:
                if self._server.table(source) == (each.schema, each.table):
                    for row in each.rows:
                        self._rows += 1
                        yield self._change(
                            source, OPS[type(each)], self._rows, *self._images(source, row)
                        )
        elif query == "BEGIN" or isinstance(each, event.MariadbGtidEvent):
            self._begin, self._rows = self._reader.log_pos, 0
        elif isinstance(each, event.XAPrepareEvent):
            raise InputError(
                f"{self._server.name} logged an XA transaction, which may be undone: {ANOTHER_DUMP}"
            )
        elif query and query != "COMMIT":
            yield from self._statement(query, each.schema.decode())
        else:
            self._safe = self._here()

    def _statement(self, query: str, current: str) -> Iterator[RowChange]:
        for source in self._sources:
            effect = statements.effect(query, current, *self._server.table(source), source.types)
            if effect == "truncate":
                self._begin = self._reader.log_pos - 1
                yield self._change(source, "truncate", 0, None, None)
            elif effect == "unknown":
                verb = " ".join(query.split()[:2])  # the rest may hold people's data
                raise InputError(
                    f"{self._reader.log_file}:{self._reader.log_pos}: `{verb}` may have changed "
                    f"{source.upstream} without logging its rows: {ANOTHER_DUMP}"
                )

    def _images(self, source: SourceSchema, row: dict[str, Any]) -> tuple[Record, Record]:
        def image(prefix: str) -> dict[str, Any]:
            values = {name.lower(): value for name, value in row[f"{prefix}values"].items()}
            why_null = {name.lower(): why for name, why in row[f"{prefix}none_sources"].items()}
            record = {}
            for field, (_, kind) in self._columns[source.name].items():
                value, why = values.get(field.lower()), why_null.get(field.lower())
                if why == NONE_SOURCE.EMPTY_SET:
                    record[field] = ""
                elif kind == "json" and value is not None:
                    record[field] = json_text(value)
                elif field.lower() in values and why != NONE_SOURCE.COLS_BITMAP:
                    record[field] = as_read(spell(value, kind))
            return record

        if "values" in row:
            return (both := image("")), both
        return image("before_"), image("after_")

    def _change(self, source: SourceSchema, op: Op, row: int, before: Any, after: Any) -> RowChange:
        file, at = self._reader.log_file, self._begin
        more: Record = {"is_minimal": True, "is_plain": True, "place": f"{file}:{at}"}
        return RowChange(op, source.upstream, (), before, after, None, row, file, at, **more)

    def _position_row(self) -> bytes:
        """There is one binlog for each epoch, under whatever name its server is reached."""
        return POSITION.join(self._reader_id, "binlog")


def _number(file: str) -> int:
    return int(file.rpartition(".")[2])


def _may_pass(error: BaseException | None) -> bool:
    if isinstance(error, pymysql.MySQLError):
        return error.args[0] in CONNECTION_ERRORS
    return isinstance(error, ConnectionError)
