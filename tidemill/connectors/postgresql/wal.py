"""Follow a slot. A change's position is its own LSN, as it is in Debezium's messages."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import msgspec
import psycopg
import tenacity

from tidemill.connectors.postgresql import pgoutput
from tidemill.connectors.postgresql.pgoutput import Message, Replication, Wanted
from tidemill.connectors.postgresql.server import Server, may_pass
from tidemill.connectors.postgresql.slot import Slot
from tidemill.connectors.postgresql.tables import Member, Tables
from tidemill.core.database import ANOTHER_DUMP, IF_RENAMED
from tidemill.core.feed import Batch, Feed
from tidemill.formats.message import Op, RowChange
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.limits import MAX_BATCH_BYTES
from tidemill.model.records import Record
from tidemill.model.times import now_ms
from tidemill.state import dumps
from tidemill.state.layout import POSITION

IDLE_S, BATCH_S, CONFIRM_S, LOOK_S, RETRY_S = 0.05, 0.5, 0.5, 5, 180
BEGIN, COMMIT, RELATION, TRUNCATE, NEW_ROW, KEY = b"BCRTNK"
OPS: dict[int, Op] = {ord("I"): "insert", ord("U"): "update", ord("D"): "delete"}

log = logging.getLogger("tidemill")


class Checkpoint(msgspec.Struct, frozen=True):
    """The end of a whole transaction, and the tables as they were last seen."""

    lsn: int = 0
    tables: dict[str, Any] = {}


class WalFeed(Feed):
    """It stores its position first, and confirms it to the slot afterwards."""

    def open(self) -> None:
        self._server = Server(self.input, self._state)
        self._tables = Tables(self._server)
        self._stream: Replication | None = None
        release = self._state.view().release
        self._era, self._generation = release.era, release.generation
        self._reached: int = 0
        self._committed: Checkpoint = Checkpoint()
        self._written = self._confirmed = self._end = 0
        self._passed: deque[tuple[int, int]] = deque(maxlen=1000)
        """The end of the WAL at some times. Once that is read, so is all that came before then."""
        try:
            self._start()
            self._retrying(
                self._connect, lambda error: isinstance(error, psycopg.errors.ObjectInUse)
            )
        except BaseException:
            self.close()
            raise

    def position(self, partition: str) -> str:
        return f"{self._reached >> 32:X}/{self._reached & 0xFFFFFFFF:X}"

    def read(self, limit: int) -> Batch | None:
        if self._is_at_end():
            return None
        changes, size, due = list[RowChange](), 0, time.monotonic() + BATCH_S
        try:
            with self._server.translating():
                self._keep_house()
                assert self._stream
                while len(changes) < limit and size < MAX_BATCH_BYTES and time.monotonic() < due:
                    if not (message := self._stream.read(0 if changes else IDLE_S)):
                        break
                    changes += self._follow(message)
                    size += len(message.body)
                    if self._is_at_end():
                        break
        except InputError as error:
            self._recover(error)
        while self._passed and self._passed[0][0] <= self._reached:
            self._times[""] = self._passed.popleft()[1]
        place = Checkpoint(self._reached, self._tables.known)
        moved, self._committed = place != self._committed, place
        return self.batch(changes, partial(self._commit, place) if moved else None)

    def close(self) -> None:
        if self._stream:
            with suppress(psycopg.Error, TidemillError):
                self._confirm()
            self._stream.close()
        self._stream = None
        self._server.close()

    def _start(self) -> None:
        server, snapshot = self._server, self._state.release().snapshot(self._upstream.name)
        server.check()
        server.check_is_the_dumped_one()
        self._slot = Slot(server, self._state)
        if not (self._slot.name and any(snapshot.position) and server.has_slot):
            raise InputError(
                "the stream goes on from a snapshot and its slot: run `tidemill full` on this "
                "input first, without `slot: false`"
            )
        saved = msgspec.json.decode(self.saved() or "{}", type=Checkpoint)
        self._committed = (
            saved
            if saved.lsn > snapshot.position[1]
            else Checkpoint(snapshot.position[1], snapshot.tables)
        )
        self._reached, self._tables.known = self._committed.lsn, self._committed.tables
        self._snapshot = snapshot.position

    def _connect(self) -> None:
        self.close()
        server, slot = self._server, self._slot
        if (confirmed := slot.confirmed()) is None or confirmed > self._reached:
            what = "is lost" if confirmed is None else "has passed changes that were never written"
            raise InputError(f"{server.name}: the slot {slot.name} {what}: {ANOTHER_DUMP}")
        self._look()
        self._end, self._confirm_due = self._end or server.flushed(), 0.0
        self._relations: dict[int, list[tuple[Member, Wanted]]] = {}
        self._is_in_transaction = False
        # A full buffer stops the reading, and the server must not hang up on that.
        connection = server.connect(replication="database", options="-c wal_sender_timeout=0")
        with server.translating(), ExitStack() as stack:
            stack.callback(connection.close)
            self._stream = Replication(connection, slot.name, slot.publication, self._reached)
            stack.pop_all()

    def _recover(self, error: InputError) -> None:
        if not may_pass(error.__cause__):
            self._error = error
            return
        self.trouble = f"{self._server.name}: the connection was lost"
        log.warning("%s; retrying", self.trouble)
        self._retrying(self._connect, may_pass)
        self.trouble = ""

    def _retrying(self, action: Callable[[], None], is_passing: Callable[[Any], bool]) -> None:
        """The server may take a moment to notice that an earlier reader has gone."""
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: is_passing(error.__cause__)),
            stop=tenacity.stop_after_delay(RETRY_S),
            wait=tenacity.wait_fixed(0.5),
            reraise=True,
        )(action)

    def _is_at_end(self) -> bool:
        return self.input.until_idle and self._reached >= self._end

    def _keep_house(self) -> None:
        if time.monotonic() > self._look_due:
            self._look()
        if time.monotonic() > self._confirm_due:
            self._confirm_due, now = time.monotonic() + CONFIRM_S, now_ms()
            self._passed.append((self._server.flushed(), now))
            self._confirm()

    def _look(self) -> None:
        snapshot = self._state.release().snapshot(self._upstream.name)
        if snapshot.position != self._snapshot:  # which has seen whatever changed before it
            self._snapshot, self._tables.known = snapshot.position, snapshot.tables
        try:
            self._tables.look()
        except InputError as error:
            if error.__cause__:
                raise
            raise InputError(f"{error}: {ANOTHER_DUMP}") from None
        self._slot.check_publication()
        self._look_due = time.monotonic() + LOOK_S

    def _confirm(self) -> None:
        """After some dumps the stream reads again from their position, so the slot waits."""
        written, notes, release = self._written, dumps.notes(self._state), self._state.release()
        loading = (n for n in notes if n.command == "full" and dumps.is_staged(n, release))
        if release.era == self._era and not any(map(dumps.may_resume, loading)):
            self._confirmed = written
        assert self._stream
        self._stream.confirm(self._confirmed)

    def _commit(self, place: Checkpoint) -> None:
        self.save(msgspec.json.encode(place).decode())
        self._written = place.lsn

    def _follow(self, message: Message) -> list[RowChange]:
        lsn, body = message
        if not body:
            # When only other tables change, this is how the slot comes to let go of their WAL.
            self._reached = self._reached if self._is_in_transaction else max(self._reached, lsn)
        elif op := OPS.get(body[0]):
            relations = self._relations[int.from_bytes(body[1:5])]
            return [self._row_change(op, member, wanted, lsn, body) for member, wanted in relations]
        elif body[0] == BEGIN:
            self._is_in_transaction = True
            self._times[""] = max(self._times.get("", 0), pgoutput.commit_time_ms(body) - 1000)
        elif body[0] == COMMIT:
            self._is_in_transaction, self._reached = False, pgoutput.end_of(body)
        elif body[0] == RELATION:
            self._describe(int.from_bytes(body[1:5]), list(pgoutput.column_names(body)))
        elif body[0] == TRUNCATE:
            return list(self._truncates(lsn, pgoutput.truncated(body)))
        return []

    def _describe(self, leaf: int, names: list[str]) -> None:
        if leaf in self._relations or leaf not in self._tables.by_leaf:
            self._look()  # it has been altered, or is new
        self._relations[leaf] = []
        for member in self._tables.by_leaf.get(leaf, ()):
            source, columns = member.source, member.table.columns
            readers = {
                field: (field, self._server.reader(columns[field.lower()], kind))
                for field, kind in source.types.items()
            }
            fields = [source.field_of(name) or "" for name in names]
            loaded = self._state.release().snapshot_of(source, self._upstream)
            lacking = readers.keys() - fields - source.options.defaults.keys()
            if lacking and self._reached >= loaded.position[1]:
                raise InputError(
                    f"the log lacks {member.table.shard}.{min(lacking)}. "
                    f"{IF_RENAMED.format(min(lacking))}, deploy, and start the stream again. "
                    f"Otherwise {ANOTHER_DUMP}"
                )
            self._relations[leaf].append((member, list(map(readers.get, fields))))

    def _row_change(
        self, op: Op, member: Member, wanted: Wanted, lsn: int, body: bytes
    ) -> RowChange:
        source, before, after = member.source, None, None
        first, at = pgoutput.row(wanted, body, 5)
        if body[5] == NEW_ROW:
            after = first
        else:
            before = {field: first.get(field) for field in source.key.fields}
            if op == "update":
                after = pgoutput.row(wanted, body, at)[0]
                # The old row has the large values if its identity is FULL, and otherwise the key.
                after = (before if body[5] == KEY else first) | after
                if len(after) < len(source.types) and any(after[f] != before[f] for f in before):
                    after = self._as_it_is_now(member, after) | after
        table, place = member.table, f"{member.table.shard} at {lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"
        return RowChange(
            op,
            table.name,
            (table.database,),
            before,
            after,
            None,
            lsn=lsn,
            is_minimal=True,
            is_plain=True,
            place=place,
            source=source.name,
        )

    def _as_it_is_now(self, member: Member, row: Record) -> Record:
        """A new key has no row to take a large value from. If that changes, the log will say so."""
        found = self._server.fetch(member.source, member.table, [member.source.key.of(row)])
        return found[0] if found else dict.fromkeys(member.source.types)

    def _truncates(self, lsn: int, leaves: list[int]) -> Iterator[RowChange]:
        members = (member for leaf in leaves for member in self._tables.by_leaf.get(leaf, ()))
        for source, table, all_leaves in {
            (m.source.name, m.table.shard): m for m in members
        }.values():
            if not set(map(int, all_leaves)) <= set(leaves):
                raise InputError(f"a partition of {table.shard} was truncated: {ANOTHER_DUMP}")
            how: dict[str, Any] = {"lsn": lsn, "place": table.shard, "source": source.name}
            yield RowChange("truncate", table.name, (table.database,), None, None, None, **how)

    def _position_row(self) -> bytes:
        """A slot cannot go back, so `--from-start` must not forget this."""
        upstream = self._upstream
        return POSITION.join(f"{upstream.name}-{upstream.epoch}-{self._generation}", "wal")
