"""A queue on the store, as a sink that one job writes and a source that another reads."""

import logging
import time
from collections.abc import Sequence
from functools import partial

import msgspec

from tidemill.core.feed import Batch, Feed
from tidemill.core.sink import Sink, Update
from tidemill.core.source import Source
from tidemill.formats.json import decode_json, encode_json
from tidemill.formats.message import Message, RowChange, published
from tidemill.model.errors import InputError
from tidemill.model.times import now_ms
from tidemill.model.types import TYPES, to_json
from tidemill.state.heartbeat import share
from tidemill.state.layout import LOST, SINCE, SUBSCRIBER
from tidemill.state.queue import PARTITIONS, Queue
from tidemill.state.values import Item

IDLE_S = 0.1
BLOCKS_AT_ONCE = 50
LOAD = "run `tidemill full` on an export of its table, with its time in ms as --as-of"

log = logging.getLogger("tidemill")


class QueueFeed(Feed):
    is_shared = True

    def open(self) -> None:
        input, state = self.input, self._state
        self._queue, self._store = Queue(state.store, input.location), state.store
        self._row = SUBSCRIBER.join(state.job.name, self._reader_id)
        self._ends = self._queue.heads()
        if not self._queue.exists() and input.until_idle:
            raise InputError(f"the store has no queue {self._queue.name!r}")
        is_new = not self._queue.row(self._row)
        if is_new and self._queue.is_trimmed() and not any(state.floors().values()):
            log.warning("the queue %r has dropped its oldest messages: %s", self._queue.name, LOAD)
        # A reader has a row from the start, so that a loss is noticed.
        self._store.put(self._queue.table, {self._row: {SINCE: b"%d" % now_ms()}})
        self._read: dict[bytes, int] = {}
        self._ours: set[int] = set()
        self._share_at = 0.0

    def partitions(self) -> list[str]:
        return list(map(str, range(PARTITIONS)))

    def progress(self) -> dict[str, int]:
        return {name: time for name, time in self._times.items() if int(name) in self._ours}

    def position(self, partition: str) -> str:
        return f"parcel {sum(at for log, at in self._read.items() if log[0] == int(partition))}"

    def read(self, limit: int) -> Batch | None:
        if time.monotonic() > self._share_at:
            self._ours = share(self._state, self.input.worker, PARTITIONS, self.input.name)
            self._share_at = time.monotonic() + 1
        now, heads = now_ms(), self._ends if self.input.until_idle else self._queue.heads()
        unread = {log: at for log, at in self._positions(heads).items() if at < heads[log]}
        messages, reached = list[Message | RowChange](), {}
        for log, at in unread.items():
            if log[0] in self._ours and len(messages) < limit:
                blocks = self._queue.read(log, at, heads[log], BLOCKS_AT_ONCE)
                reached[log] = max(blocks) + 1 if blocks else heads[log]
                for number, items in blocks.items():
                    messages += (m for item in items for m in self._items(item, log, number))
        self._read |= reached
        behind = {log[0] for log in unread if reached.get(log, 0) < heads[log]}
        times = {name: self._times.get(name, 0) for name in map(str, behind)}
        if not reached:
            time.sleep(IDLE_S)
        batch = self.batch(messages, partial(self._commit, reached) if reached else None)
        # Writers' logs are not in order among themselves, so only an end counts.
        self._times = dict.fromkeys(self.partitions(), now) | times
        return None if self.input.until_idle and not unread else batch

    def _positions(self, heads: dict[bytes, int]) -> dict[bytes, int]:
        stored = self._queue.row(self._row)
        if LOST in stored:
            raise InputError(
                f"retention took unread messages of the queue {self._queue.name!r}: {LOAD}, "
                "then `tidemill stream --from-start`"
            )
        return {log: max(int(stored.get(log, 0)), self._read.get(log, 0)) for log in heads}

    def _items(self, item: Item, log: bytes, number: int) -> list[Message | RowChange]:
        place, origin = f"{self.input.location}[{log[0]}]@{number}", (item.table, self._queue.name)
        if self._decoder.event_sources(origin) or not item.table:
            return [] if item.is_delete else [Message(item.data, place, 0, origin, 0, str(log[0]))]
        record = decode_json(item.data)
        return [published(item.table, record, item.is_delete, item.ticket, place, str(log[0]))]

    def _commit(self, reached: dict[bytes, int]) -> None:
        cells = {log: b"%d" % at for log, at in reached.items()}
        self._store.put(self._queue.table, {self._row: cells})


class QueueSource(Source):
    feed, can_poll = QueueFeed, False


class QueueSink(Sink):
    def open(self) -> None:
        self._queue = Queue(self._state.store, self.url)

    def write(self, updates: Sequence[Update]) -> None:
        self._queue.write(
            (each.id, self._item(each)) for each in updates if each.record or each.key
        )

    def _item(self, update: Update) -> Item:
        if not self.table:
            return Item(msgspec.json.encode(update.record))
        record = dict(update.record or update.key)
        for field, value in record.items():
            # As a database hands a JSON column over, or a string in one would be parsed again.
            if value is not None and self.table.types[field] is TYPES["json"]:
                record[field] = to_json(value).decode()
        return Item(encode_json(record), self.table.name, update.ticket, not update.record)
