"""Follow the binlog as a replica would."""

import logging
import re
import struct
import time
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import pymysql
import tenacity
from msgspec.structs import replace

from tidemill.connectors.mysql import events, rows
from tidemill.connectors.mysql.events import Binlog, Event
from tidemill.connectors.mysql.server import CONNECTION_ERRORS, Definitions, Server, file_number
from tidemill.connectors.mysql.tables import Mapped, Tables
from tidemill.core.database import ANOTHER_DUMP
from tidemill.core.feed import Batch, Feed
from tidemill.formats.message import RowChange
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_BATCH_BYTES
from tidemill.model.times import now_ms
from tidemill.state.layout import POSITION

BATCH_S = 0.5
RETRY_S = 180
MARIADB_PREPARES_XA = 64

log = logging.getLogger("tidemill")


class Checkpoint(msgspec.Struct, frozen=True, array_like=True):
    """The end of a whole transaction, and the tables as they were there."""

    file: int
    offset: int
    defined: Definitions = Definitions()

    @property
    def position(self) -> tuple[int, int]:
        return self.file, self.offset


class Prepared(NamedTuple):
    """An XA transaction, which may yet be undone."""

    before: Checkpoint
    changes: list[RowChange]


class BinlogFeed(Feed):
    """A row's position is that of its transaction's BEGIN, and its number within it."""

    def open(self) -> None:
        self._server = Server(self.input, self._state)
        self._binlog: Binlog | None = None
        self._end: tuple[int, int] | None = None
        try:
            self._server.check()
            self._server.check_is_the_dumped_one()
            self._committed = self._reached = self._start()
            self._prepared: dict[bytes, Prepared] = {}
            self._connect()
        except BaseException:
            self.close()
            raise

    def position(self, partition: str) -> str:
        return "binlog {}, offset {}".format(*self._reached.position)

    def read(self, limit: int) -> Batch | None:
        if self._is_at_end():
            return None
        changes, size, due = list[RowChange](), 0, time.monotonic() + BATCH_S
        try:
            while len(changes) < limit and size < MAX_BATCH_BYTES and time.monotonic() < due:
                assert self._binlog
                event = self._binlog.read()
                if event.kind == events.HEARTBEAT:
                    self._arrive(event.end)  # transactions reach the binlog whole
                    self._times[""] = now_ms()
                    break
                changes += self._follow(event)
                size += len(event.body)
                self._times[""] = event.time_s * 1000 or self._times.get("", 0)
                if self._is_at_end() or self._has_new_keys:
                    break
        except (ConnectionError, InputError, pymysql.MySQLError) as error:
            self._recover(error)
        safe = self._safe()
        moved, self._committed = safe != self._committed, safe
        saving = partial(self.save, msgspec.json.encode(safe).decode()) if moved else None
        batch = self.batch(changes, saving)
        if self._has_new_keys and not self._error:  # which hold only from here on
            self._connect()
        return batch

    def close(self) -> None:
        if self._binlog:
            self._binlog.close()
        self._binlog = None
        self._server.close()

    def _start(self) -> Checkpoint:
        snapshot = self._state.view().release.snapshot(self._upstream.name)
        if not snapshot.position[0]:
            raise InputError(
                "the stream goes on from a snapshot: run `tidemill full` on this input first"
            )
        saved = msgspec.json.decode(self.saved() or "[0,0]", type=Checkpoint)
        dumped = Checkpoint(*snapshot.position[:2], msgspec.convert(snapshot.tables, Definitions))
        start = max(dumped, saved, key=lambda each: each.position)
        types = dict(start.defined.types)
        for source in self._server.sources:  # which may have gained columns since
            later = self._state.release().snapshot_of(source, self._upstream).tables
            for shard, columns in later.get("types", {}).items():
                types[shard] = columns | types.get(shard, {})
        return replace(start, defined=replace(start.defined, types=types))

    def _safe(self) -> Checkpoint:
        """Return the place from which a new reader would miss nothing."""
        return next((each.before for each in self._prepared.values()), self._reached)

    def _is_at_end(self) -> bool:
        return bool(self.input.until_idle and self._end and self._reached.position >= self._end)

    def _connect(self) -> None:
        self.close()
        server, self._reached, self._prepared = self._server, self._safe(), {}
        server.check()
        end, (number, offset) = server.log_end()[:2], self._reached.position
        files = {file_number(name): name for name, *_ in server.query("SHOW BINARY LOGS")}
        if self._reached.position > end:
            raise InputError(
                f"{server.name} has started its binlog again: set {self._upstream.failover_remedy}"
            )
        if number not in files:
            raise InputError(
                f"{server.name} has purged binlog {number}, which was not yet read: {ANOTHER_DUMP}"
            )
        self._tables = tables = Tables(server, self._reached.defined)
        self._decoder.foreign_keys = tables.cascading.keys
        self._decoder.parents = {
            p.name: p for each in tables.cascading.parents.values() for p in each
        }
        self._mapped: dict[bytes, Mapped] = {}
        self._end, self._begin, self._rows, self._has_new_keys = self._end or end, offset, 0, False
        self._held: list[RowChange] | None = None
        """The changes so far of an XA transaction."""
        has_checksums = server.variables["binlog_checksum"] != "NONE"
        self._binlog = Binlog(server.connect(read_timeout=30), files[number], offset, has_checksums)

    def _recover(self, error: BaseException) -> None:
        if isinstance(error, InputError) and not _may_pass(error):
            assert self._binlog
            self._error = InputError(f"{self._binlog.file}:{self._begin}: {error}: {ANOTHER_DUMP}")
            return
        if not _may_pass(error):
            self._connect()  # which may well name the cause
            raise InputError(f"{self._server.name}: {error.args[-1]}")
        self.trouble = f"{self._server.name}: the connection was lost"
        log.warning("%s; retrying", self.trouble)
        time.sleep(1)
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            stop=tenacity.stop_after_delay(RETRY_S),
            wait=tenacity.wait_fixed(1),
            reraise=True,
        )(self._connect)
        self.trouble = ""

    def _arrive(self, offset: int) -> None:
        assert self._binlog
        self._reached = Checkpoint(file_number(self._binlog.file), offset, self._tables.defined)

    def _follow(self, event: Event) -> list[RowChange]:
        kind, body = event.kind, event.body
        if kind in events.ROWS:
            changes = self._row_changes(event, self._mapped[body[: rows.ID_BYTES]])
            if self._held is None:
                return changes
            self._held += changes
        elif kind == events.TABLE_MAP:
            self._mapped[body[: rows.ID_BYTES]] = self._map(body)
        elif kind in (events.QUERY, events.LOAD_QUERY, events.COMPRESSED_QUERY):
            return self._statement(event, *events.statement(event))
        elif kind == events.MARIADB_GTID:
            self._open_transaction(event, is_xa=bool(body[12] & MARIADB_PREPARES_XA))
        elif kind == events.XA_PREPARE:
            return self._prepare(event)
        elif kind in (events.XID, events.ROTATE):
            self._arrive(event.end)
        elif (
            kind not in (events.FORMAT, *events.WITHOUT_ROWS) and not event.flags & events.IGNORABLE
        ):
            raise InputError(f"an event of the type {kind} may stand for rows that cannot be read")
        return []

    def _open_transaction(self, event: Event, is_xa: bool) -> None:
        self._begin, self._rows, self._held = event.end, 0, [] if is_xa else None
        self._mapped.clear()
        self._savepoints: dict[str, int] = {}

    def _map(self, table_map: bytes) -> Mapped:
        try:
            return self._tables.mapped(table_map)
        except (InputError, LookupError, ValueError) as error:
            if _may_pass(error):
                raise
            raise InputError(f"{rows.table_name(table_map)[1]} cannot be read: {error}") from None

    def _row_changes(self, event: Event, table: Mapped) -> list[RowChange]:
        op: Any = events.ROWS[event.kind]
        cascades, changes = rows.checks_foreign_keys(event), []
        if table.untraceable and op == "delete" and cascades:
            raise InputError(f"a row of {table.name} was deleted, and {table.untraceable}")
        guarded = table.guard.rows(event) if table.guard and op == "update" and cascades else ()
        if not all(new.items() <= old.items() for old, new in guarded):
            raise InputError(f"a key of {table.name} has changed, and {table.untraceable}")
        assert self._binlog
        file, at, databases = self._binlog.file, self._begin, (table.database,)
        place = f"{file}:{at}"
        for source, reader in table.readers:
            is_parent = source.name in self._decoder.parents
            try:
                for before, after in reader.rows(event):
                    self._rows += 1
                    is_kept = op != "delete" and before == after
                    if is_parent and (is_kept or None in before.values()):
                        continue  # which no child can notice
                    changes.append(
                        RowChange(
                            op,
                            table.name,
                            databases,
                            before,
                            after,
                            None,
                            self._rows,
                            file,
                            at,
                            is_minimal=True,
                            is_plain=True,
                            place=place,
                            source=source.name,
                            cascades=cascades,
                        )
                    )
            except (InputError, LookupError, ValueError, struct.error, zlib.error) as error:
                if _may_pass(error):
                    raise
                raise InputError(f"a row of {table.name} cannot be read: {error}") from None
        return changes

    def _statement(self, event: Event, text: str, current: str) -> list[RowChange]:
        words = text[:20].upper().split()[:2]
        if words in (["BEGIN"], ["XA", "START"]):
            self._open_transaction(event, is_xa=words[0] == "XA")
        elif words in (["XA", "COMMIT"], ["XA", "ROLLBACK"]):
            name = bytes.fromhex("00".join(re.findall(r"X'(\w*)'", text)))
            prepared = self._prepared.pop(name, None)
            self._arrive(event.end)
            return prepared.changes if prepared and words[1] == "COMMIT" else []
        elif words[:1] == ["SAVEPOINT"]:
            self._savepoints[text.split(maxsplit=1)[1].lower()] = self._rows
        elif words[:1] == ["ROLLBACK"]:
            # Undone rows are logged if the transaction also wrote a table without transactions.
            savepoint = text.split(maxsplit=2)[-1].lower()
            if self._rows > (self._savepoints.get(savepoint, 0) if words[1:] else 0):
                raise InputError(
                    "rows were logged and then rolled back, beside a MyISAM or temporary table"
                )
            if not words[1:]:
                self._arrive(event.end)
        elif words == ["COMMIT"]:
            self._arrive(event.end)
        else:
            return list(self._definition(event, text, current))
        return []

    def _prepare(self, event: Event) -> list[RowChange]:
        is_committed, _, first, second = struct.unpack_from("<?iii", event.body)
        held, self._held, name = self._held or [], None, event.body[13 : 13 + first + second]
        if held and not is_committed:
            self._prepared[name[:first] + b"\0" + name[first:]] = Prepared(self._reached, held)
        self._arrive(event.end)
        return held if is_committed else []

    def _definition(self, event: Event, text: str, current: str) -> Iterator[RowChange]:
        assert self._binlog
        defined, file, at = self._tables.defined, self._binlog.file, event.end - 1
        for source, database, table in self._tables.truncated(text, current):
            where: dict[str, Any] = {"place": f"{file}:{at}", "source": source.name}
            yield RowChange("truncate", table, (database,), None, None, None, 0, file, at, **where)
        self._has_new_keys = self._tables.renews_keys(text, current)
        if defined is not self._tables.defined:
            self._arrive(event.end)

    def _position_row(self) -> bytes:
        """There is one binlog for each epoch, under whatever name its server is reached."""
        return POSITION.join(self._reader_id, "binlog")


def _may_pass(error: BaseException) -> bool:
    cause = error.__cause__ if isinstance(error, InputError) else error
    if isinstance(cause, pymysql.MySQLError):
        return cause.args[0] in CONNECTION_ERRORS
    return isinstance(cause, ConnectionError)
