"""Make some of a receiver's rows equal its table's. docs/concepts/protocol.md gives the reasons.

The store has a digest of what the receiver was last sent under each key, so only real changes go
out. Any number of senders may race: each looks again after it has sent, and if another may have
been overtaken, or the row has changed, it has the row sent once more.
"""

import hashlib
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from tidemill.core.context import Context
from tidemill.core.sink import Sink, Update, as_update, open_receiver
from tidemill.model.errors import (
    DamagedRow,
    ReceiverError,
    Rejected,
    StoreError,
    TakenOver,
    TidemillError,
)
from tidemill.model.job import Route
from tidemill.model.records import pack
from tidemill.model.settings import without_secrets
from tidemill.state.calls import Calls
from tidemill.state.keys import after
from tidemill.state.layout import SENT, TICKETED, UNSENT
from tidemill.state.outbox import KeyOutbox
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import Fill, SendLetter, letter_id
from tidemill.stores import Cells

PAGE_ROWS, PROBED_ROWS, TAG_BYTES = 2000, 20, 5
FRESH_S = 20
"""Rows that were read longer ago are not sent. A search index remembers a delete for 60 s."""
MISTAKES = TidemillError, ImportError, AssertionError, TypeError, ValueError
"""A sink's errors that trying again would not end, as a header or a URL that cannot be used."""
NO_ROW = b""
"""The digest of a row that is deleted."""
UNTAKEN = b"?"
"""Follows a digest until the receiver has acknowledged the row."""
UNKNOWN = b"unknown" + UNTAKEN
"""Stands for the digest when nobody knows what the receiver has."""


def sent_rows(
    state: State, route: Route, start: bytes = b"", stop: bytes | None = None
) -> Iterator[set[bytes]]:
    """Yield, in pages, the keys of the rows that a receiver has, or may have."""
    prefix = SENT.join(route.id)
    for page in state.pages(prefix + start, prefix + stop if stop else after(prefix), PAGE_ROWS):
        yield {key[SENT.row] for key in page}


class Delivery:
    """Sends a table's current rows to one receiver, and skips those whose digest is unchanged.

    A stream's workers, a dump's tasks and `verify` each have their own, and may race. It belongs to
    one thread, and connects when first needed and after each failure.
    """

    def __init__(self, context: Context, route: Route) -> None:
        self.context, self.state, self.route = context, context.state, route
        self.codec, self.outbox = RowCodec(route.table, self.state), KeyOutbox(self.state, route.id)
        self._prefix, self._table = SENT.join(route.id), route.table.name
        self._calls = Calls(self.state, route.id)
        self._sink: Sink | None = None
        self._probed = b""

    @contextmanager
    def sink(self) -> Iterator[Sink]:
        """Whatever the sink raises within the block becomes a ReceiverError."""
        route, tuning = self.route, self.context.tuning
        try:
            self._sink = self._sink or open_receiver(route.options, self.state, tuning, route.table)
            yield self._sink
        except (StoreError, TakenOver):
            raise
        except Exception as error:
            self._disconnect()
            self.context.counts["sends failed"] += 1
            problem = without_secrets(error, (route.options.model_dump(), tuning.connectors))
            is_lasting = isinstance(error, MISTAKES) and not isinstance(error, OSError)
            raise ReceiverError(f"the receiver {route.receiver}: {problem}", is_lasting) from None

    def send(self, rows: Collection[bytes], by_force: bool = False) -> dict[bytes, str]:
        """Return why it rejected any. `by_force` sends even those that it should have already."""
        # Ticket first, so that a sender which has read an older row seldom has a higher ticket.
        due, ticket = time.time() + FRESH_S, self.state.ticket()
        return self._send(rows, self.state.store.get(self._table, rows), ticket, due, by_force)

    def send_next(self, start: bytes, stop: bytes | None) -> bytes | None:
        """Send the first page of a range of the table. Return its last key."""
        due, ticket = time.time() + FRESH_S, self.state.ticket()
        if page := self.state.store.scan(self._table, start, stop, PAGE_ROWS):
            self._send(page, page, ticket, due, is_range=True)
        return max(page, default=None)

    def send_page(self, page: Mapping[bytes, Cells]) -> None:
        """Send the rows of a page of the outbox, and take them out of it."""
        self.send({key[UNSENT.row] for key in page})
        self.outbox.remove(page)

    def drain(self) -> None:
        for page in self.outbox.pages(PAGE_ROWS):
            self.send_page(page)

    def mend(self, ids: Collection[bytes]) -> None:
        """Send what the table has under some of the receiver's ids, whatever the digests say."""
        rows = {id: self.codec.row_of(id) for id in ids}
        self.send([row for row in rows.values() if row], by_force=True)
        if foreign := [id for id, row in rows.items() if not row]:
            ticket = self.state.ticket()
            with self.sink() as sink:
                sink.write([Update(id, {}, None, ticket, {}) for id in foreign])

    def sent_ids(self, ids: Collection[bytes]) -> set[bytes]:
        """Return those of a receiver's ids under which this store has sent a row."""
        keys = {self._prefix + row: id for id in ids if (row := self.codec.row_of(id))}
        return {keys[key] for key in self.state.get(keys)}

    def probe(self, fill: Fill) -> bool:
        """Ask the receiver for the next few rows that it has taken, and resend any that it lacks.

        Return False if it lacks over half of them. Then no digest can be trusted.
        """
        state, start, tag = self.state, self._prefix, _tag(fill)
        page = state.scan(start + self._probed, after(start), PROBED_ROWS)
        self._probed = max(page)[SENT.row] + b"\0" if len(page) == PROBED_ROWS else b""
        rows = [
            key[SENT.row]
            for key, cells in page.items()
            if all(each.startswith(tag) and not each.endswith(UNTAKEN) for each in cells.values())
        ]
        with self.sink() as sink:
            ids = sink.missing([self._update(row, {}, 0) for row in rows]) if rows else set()
        keys = [start + row for row in rows if self.codec.id(row) in ids]
        now = state.get(keys) if keys else {}  # another sender may just have deleted some
        lost = [key[SENT.row] for key in keys if now.get(key) == page[key]]
        is_trusted = 2 * len(lost) <= len(rows)
        if lost and is_trusted:
            self.send(lost, by_force=True)
        return is_trusted

    def recover(self) -> None:
        """Have rows sent again whose sender failed or died before it could look again."""
        for rows in self._calls.abandoned():
            self._mark_unknown(rows)

    def close(self) -> None:
        self._disconnect()
        self._calls.close()

    def _disconnect(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            with suppress(Exception):
                sink.close()

    def _send(
        self,
        rows: Collection[bytes],
        found: Mapping[bytes, Cells],
        ticket: int,
        due: float,
        by_force: bool = False,
        is_range: bool = False,
    ) -> dict[bytes, str]:
        """Steps 2 to 4 of the protocol. `found` has the rows as they were read under `ticket`."""
        sent = self._read(self.state.table, [self._prefix + row for row in rows], is_range)
        view = self.state.view()
        seed, digests = self._seed(view.release.fills[self.route.id]), {}
        for row in rows:
            digest = _digest(seed, found[row]) if row in found else NO_ROW
            had = list(sent.get(self._prefix + row, {}).values())
            is_unchanged = had == [digest] if digest else not had
            if by_force or not is_unchanged:
                digests[row] = digest
        if not digests:
            return {}
        with self._calls.in_flight(list(digests)):
            # Before sending, or a crash could leave a digest of what the receiver no longer has.
            self._store_digests(ticket, {row: digest + UNTAKEN for row, digest in digests.items()})
            self._forget_untaken(sent, digests, ticket)
            rejected = self._write({row: found.get(row, {}) for row in digests}, ticket, due)
            taken = {row: digest for row, digest in digests.items() if row not in rejected}
            self._store_digests(ticket, taken)
            self._look_again(taken, found, ticket, is_range and 2 * len(taken) > len(rows))
        self._update_letters(rejected, sent, taken)
        self.context.counts["rows sent"] += len(taken)
        return rejected

    def _read(self, table: str, keys: Collection[bytes], is_range: bool) -> dict[bytes, Cells]:
        """For keys that lie side by side, a scan costs HBase much less than as many gets."""
        if not is_range:
            return self.state.store.get(table, keys)
        pages = self.state.store.pages(table, min(keys), max(keys) + b"\0", len(keys) + 1)
        return {key: cells for page in pages for key, cells in page.items()}

    def _seed(self, fill: Fill) -> bytes:
        """A new field changes what is sent, even where it is null and so has no cell."""
        return _tag(fill) + pack([(n, kind.name) for n, kind in self.route.table.types.items()])

    def _store_digests(self, ticket: int, digests: Mapping[bytes, bytes]) -> None:
        name = TICKETED.join(b"", ticket)
        self.state.put({self._prefix + row: {name: digest} for row, digest in digests.items()})

    def _update(self, row: bytes, cells: Cells, ticket: int) -> Update:
        return as_update(self.codec, self.codec.id(row), row, cells, ticket)

    def _write(self, rows: Mapping[bytes, Cells], ticket: int, due: float) -> dict[bytes, str]:
        updates, rejected = {}, {}
        for row, cells in rows.items():
            try:
                updates[row] = self._update(row, cells, ticket)
            except DamagedRow as error:
                rejected[row] = str(error)
        with self.sink() as sink:
            if time.time() > due:
                raise TimeoutError("the rows are too old to send")
            try:
                sink.write(list(updates.values()))
            except Rejected as error:
                why = error.reasons
                rejected |= {row: why[each.id] for row, each in updates.items() if each.id in why}
        return rejected

    def _look_again(
        self,
        taken: Mapping[bytes, bytes],
        found: Mapping[bytes, Cells],
        ticket: int,
        is_range: bool,
    ) -> None:
        state, ours = self.state, TICKETED.join(b"", ticket)
        sent = self._read(state.table, [self._prefix + row for row in taken], is_range)
        now, changed, doubted, outdated = self._read(self._table, taken, is_range), [], [], {}
        for row, digest in taken.items():
            cells = sent.get(key := self._prefix + row, {})
            newest = cells[max(cells)] if cells else NO_ROW
            if newest not in (digest, digest + UNTAKEN, UNKNOWN):
                doubted.append(row)  # the other's row may have arrived before ours
            elif newest == UNKNOWN or now.get(row) != found.get(row):
                changed.append(row)
            if names := [n for n in cells if n < ours or (n == ours and not digest)]:
                outdated[key] = names
        if doubted:
            self._mark_unknown(doubted)
        self.outbox.add(changed)
        state.delete(outdated)

    def _mark_unknown(self, rows: Collection[bytes]) -> None:
        """Nobody knows what the receiver has under these keys, so they will be sent again."""
        self._store_digests(self.state.ticket(), dict.fromkeys(rows, UNKNOWN))
        self.outbox.add(rows)

    def _forget_untaken(
        self, sent: Mapping[bytes, Cells], rows: Collection[bytes], ticket: int
    ) -> None:
        """Delete the older untaken digests, or each failure would leave another cell."""
        ours, old = TICKETED.join(b"", ticket), {}
        for key in sent.keys() & {self._prefix + row for row in rows} if sent else ():
            if names := [name for name in _untaken(sent[key]) if name < ours]:
                old[key] = names
        if old:
            self.state.delete(old)

    def _update_letters(
        self, rejected: Mapping[bytes, str], sent: Mapping[bytes, Cells], taken: Collection[bytes]
    ) -> None:
        """Keep the dead letters. Only a row that was untaken before can have one."""
        letters, route = self.context.letters, self.route
        budget, table = self.context.tuning.error_budget, route.table.name
        letters.add_rejected(
            SendLetter(f"{table} {_text(row)}", route.receiver, why, route.id, row, budget)
            for row, why in rejected.items()
        )
        self.context.counts["rejected"] += len(rejected)
        if retried := [row for row in taken if _untaken(sent.get(self._prefix + row, {}))]:
            letters.remove(letter_id("send", route.id, row) for row in retried)


def _untaken(cells: Cells) -> list[bytes]:
    return [name for name, digest in cells.items() if digest.endswith(UNTAKEN)]


def _tag(fill: Fill) -> bytes:
    """Begins each digest, so that one which is void shows even if its row has changed."""
    return fill.seed.to_bytes(8)[-TAG_BYTES:]


def _digest(seed: bytes, cells: Cells) -> bytes:
    """It ends in a letter of its own, so that no digest looks untaken."""
    digest = hashlib.blake2b(seed + pack(sorted(cells.items())), digest_size=12).digest()
    return seed[:TAG_BYTES] + digest + b"."


def _text(row: bytes) -> str:
    return row.decode(errors="backslashreplace")
