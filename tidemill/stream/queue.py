"""Read a queue that another job writes to the same store."""

import logging
import time
from functools import partial

import msgspec

from tidemill.errors import InputError
from tidemill.formats.event import Message
from tidemill.protocol.queue import LOST, PARTITIONS, READERS, Item, Queue
from tidemill.protocol.state import State
from tidemill.run.peers import Peers
from tidemill.stream.feed import Batch, Feed, Input
from tidemill.times import now_ms

IDLE_S = 0.1
PARCELS_AT_ONCE = 50
LOAD = "run `tidemill full` on an export of its table, with its time in ms as --as-of"

log = logging.getLogger("tidemill")


class QueueFeed(Feed):
    is_shared = True

    def __init__(self, input: Input, state: State) -> None:
        super().__init__(msgspec.structs.replace(input, format="debezium"), state)
        self._queue, self._store = Queue(state.store, input.location), state.store
        self._row = READERS + f"{state.job.name}/{state.reader_id()}".encode()
        self._peers = Peers(state.store, self._queue.table, b"peers/" + self._row, PARTITIONS)
        self._ends = self._queue.heads()
        if not self._queue.exists() and input.until_idle:
            raise InputError(f"the store has no queue {self._queue.name!r}")
        is_new = not self._store.get(self._queue.table, [self._row])
        if is_new and self._queue.is_trimmed() and not any(state.floors().values()):
            log.warning("the queue %r has dropped its oldest messages: %s", self._queue.name, LOAD)
        # A reader has a row from the start, so that a loss is noticed.
        self._store.put(self._queue.table, {self._row: {b"since": b"%d" % now_ms()}})
        self._read: dict[bytes, int] = {}
        self._ours: set[int] = set()
        self._beat_at = 0.0

    def partitions(self) -> list[str]:
        return list(map(str, range(PARTITIONS)))

    def progress(self) -> dict[str, int]:
        return {name: time for name, time in self._times.items() if int(name) in self._ours}

    def position(self, partition: str) -> str:
        return f"parcel {sum(at for log, at in self._read.items() if log[0] == int(partition))}"

    def _poll(self, limit: int) -> Batch | None:
        if time.monotonic() > self._beat_at:
            self._ours, self._beat_at = self._peers.beat(), time.monotonic() + 1
        now, heads = now_ms(), self._ends if self.input.until_idle else self._queue.heads()
        unread = {log: at for log, at in self._positions(heads).items() if at < heads[log]}
        messages, reached = list[Message](), {}
        for log, at in unread.items():
            if log[0] in self._ours and len(messages) < limit:
                parcels = self._queue.read(log, at, heads[log], PARCELS_AT_ONCE)
                reached[log] = max(parcels) + 1 if parcels else heads[log]
                for number, items in parcels.items():
                    messages += (m for item in items for m in self._messages(item, log, number))
        self._read |= reached
        behind = {log[0] for log in unread if reached.get(log, 0) < heads[log]}
        times = {name: self._times.get(name, 0) for name in map(str, behind)}
        if not reached:
            time.sleep(IDLE_S)
        batch = self._decode(messages, partial(self._commit, reached) if reached else None)
        # Writers' logs are not in order among themselves, so only an end counts.
        self._times = dict.fromkeys(self.partitions(), now) | times
        return None if self.input.until_idle and not unread else batch

    def close(self) -> None:
        self._peers.leave()

    def _positions(self, heads: dict[bytes, int]) -> dict[bytes, int]:
        stored = self._store.get(self._queue.table, [self._row]).get(self._row, {})
        if LOST in stored:
            raise InputError(
                f"retention took unread messages of the queue {self._queue.name!r}: {LOAD}, "
                "then `tidemill stream --from-start`"
            )
        return {log: max(int(stored.get(log, 0)), self._read.get(log, 0)) for log in heads}

    def _messages(self, item: Item, log: bytes, number: int) -> list[Message]:
        place, origin = f"{self.input.location}[{log[0]}]@{number}", (item.table, self._queue.name)
        data = item.data
        if self._decoder.event_sources(origin):
            data = b"" if item.is_delete else data
        elif item.table:
            at = {"file": "queue.0", "pos": item.ticket, "lsn": item.ticket, "ts_ms": item.ticket}
            row = {"before" if item.is_delete else "after": msgspec.Raw(data)}
            change = {"op": "d" if item.is_delete else "c", "source": at | {"table": item.table}}
            data = msgspec.json.encode(change | row)
        return [Message(data, place, 0, origin, 0, str(log[0]))] if data else []

    def _commit(self, reached: dict[bytes, int]) -> None:
        cells = {log: b"%d" % at for log, at in reached.items()}
        self._store.put(self._queue.table, {self._row: cells})
