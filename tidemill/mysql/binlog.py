"""Follow the binlog as a replica would, and spell its rows as Debezium's messages."""

import logging
import random
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import pymysql
from pymysqlreplication import BinLogStreamReader, event, row_event
from pymysqlreplication.constants import NONE_SOURCE

from tidemill.errors import InputError
from tidemill.formats.event import Message
from tidemill.job.schemas import Source
from tidemill.mysql import snapshot, statements
from tidemill.mysql.server import Server, failover, log_end
from tidemill.mysql.values import ENCODER, json_text, spell
from tidemill.protocol.state import State
from tidemill.stream.feed import Batch, Feed, Input
from tidemill.stream.restarts import snapshot_position
from tidemill.times import now_ms

HEARTBEAT_S = 0.05
BATCH_S = 0.5
RETRY_S = 180
CONNECTION_ERRORS = (1053, 1927, 2003, 2006, 2013)
OPS = {
    row_event.WriteRowsEvent: "c",
    row_event.UpdateRowsEvent: "u",
    row_event.DeleteRowsEvent: "d",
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

    snapshot = staticmethod(snapshot.copy)

    def __init__(self, input: Input, state: State) -> None:
        super().__init__(msgspec.structs.replace(input, format="debezium"), state)
        self._server = Server(input, state)
        self._sources = list(state.job.captured.values())
        self._row = f"position/{state.reader_id()}/binlog".encode()
        self._safe = self._start()
        """The end of the last whole transaction, as (file number, offset)."""
        self._committed = self._safe
        self._reader: Any = None
        self._end: tuple[int, int] | None = None
        self._open()

    def position(self, partition: str) -> str:
        return "binlog {}, offset {}".format(*self._safe)

    def _poll(self, limit: int) -> Batch | None:
        if self.input.until_idle and self._end and self._safe >= self._end:
            return None
        messages: list[Message] = []
        due = time.monotonic() + BATCH_S
        try:
            while len(messages) < limit and time.monotonic() < due:
                each = self._reader.fetchone()
                if each is None:
                    raise ConnectionError
                if isinstance(each, event.HeartbeatLogEvent):
                    self._safe = self._here()  # transactions reach the binlog whole
                    self._times[""] = now_ms()
                    break
                messages += self._messages(each)
                self._times[""] = each.timestamp * 1000  # other tables' events count too
                if self.input.until_idle and self._end and self._safe >= self._end:
                    break
        except InputError as error:
            self._error = error
        except (ConnectionError, pymysql.MySQLError) as error:
            self._reopen(error)
        moved, self._committed = self._safe != self._committed, self._safe
        return self._decode(messages, partial(self._commit, self._safe) if moved else None)

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None

    def _start(self) -> tuple[int, int]:
        number, offset, _ = snapshot_position(self._state)
        if not number:
            raise InputError(
                "the stream goes on from a snapshot: run `tidemill full` on this input first"
            )
        cells = self._state.store.get(self._state.table, [self._row]).get(self._row)
        stored = msgspec.json.decode(cells[b"at"], type=tuple[int, int]) if cells else (0, 0)
        return max(stored, (number, offset))

    def _open(self) -> None:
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

    def _reopen(self, error: BaseException) -> None:
        self.close()
        if not _may_pass(error):
            self._open()  # which may well name the cause
            raise InputError(f"{self._server.name}: {error.args[-1]}")
        log.warning("%s: the connection was lost; retrying", self._server.name)
        deadline = time.monotonic() + RETRY_S
        while not self._reader:
            time.sleep(1)
            try:
                self._open()
            except InputError as again:
                if not _may_pass(again.__cause__) or time.monotonic() > deadline:
                    raise

    def _here(self) -> tuple[int, int]:
        return _number(self._reader.log_file), self._reader.log_pos

    def _messages(self, each: Any) -> Iterator[Message]:
        query = each.query if isinstance(each, event.QueryEvent) else None
        if type(each) in OPS:
            for source in self._sources:
                if self._server.table(source) == (each.schema, each.table):
                    for row in each.rows:
                        self._rows += 1
                        images = self._images(source, row)
                        yield self._message(source, OPS[type(each)], self._rows, **images)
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

    def _statement(self, query: str, current: str) -> Iterator[Message]:
        for source in self._sources:
            effect = statements.effect(query, current, *self._server.table(source), source.types)
            if effect == "truncate":
                self._begin = self._reader.log_pos - 1
                yield self._message(source, "t", 0)
            elif effect == "unknown":
                verb = " ".join(query.split()[:2])  # the rest may hold people's data
                raise InputError(
                    f"{self._reader.log_file}:{self._reader.log_pos}: `{verb}` may have changed "
                    f"{source.upstream} without logging its rows: {ANOTHER_DUMP}"
                )

    def _images(self, source: Source, row: dict[str, Any]) -> dict[str, Any]:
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
                    record[field] = spell(value, kind)
            return record

        if "values" in row:
            return dict.fromkeys(("before", "after"), image(""))
        return {"before": image("before_"), "after": image("after_")}

    def _message(self, source: Source, op: str, row: int, **images: Any) -> Message:
        file = self._reader.log_file
        origin = {"table": source.upstream, "file": file, "pos": self._begin, "row": row}
        return Message(
            ENCODER.encode({"op": op, "source": origin, **images}), f"{file}:{self._begin}"
        )

    def _commit(self, position: tuple[int, int]) -> None:
        self._state.store.put(
            self._state.table, {self._row: {b"at": msgspec.json.encode(position)}}
        )


def _number(file: str) -> int:
    return int(file.rpartition(".")[2])


def _may_pass(error: BaseException | None) -> bool:
    if isinstance(error, pymysql.MySQLError):
        return error.args[0] in CONNECTION_ERRORS
    return isinstance(error, ConnectionError)
