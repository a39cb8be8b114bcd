"""Workers divide shards among themselves. Two on one shard waste work, and do no harm."""

import uuid
import zlib
from contextlib import suppress

from tidemill.errors import StoreError
from tidemill.stores import Store
from tidemill.times import now_ms

DEAD_MS = 6000


class Peers:
    def __init__(self, store: Store, table: str, row: bytes, shards: int) -> None:
        self._store, self._table, self._row, self._shards = store, table, row, shards
        self._id = uuid.uuid4().bytes

    def beat(self) -> set[int]:
        """Show that this worker is alive, and return its shards. Call it every second or so."""
        store, now = self._store, now_ms()
        store.put(self._table, {self._row: {self._id: b"%d" % now}})
        cells = store.get(self._table, [self._row]).get(self._row, {})
        alive = sorted({self._id, *(id for id, at in cells.items() if int(at) > now - DEAD_MS)})
        if dead := cells.keys() - alive:
            store.delete(self._table, {self._row: dead})
        return set(range(alive.index(self._id), self._shards, len(alive)))

    def leave(self) -> None:
        with suppress(StoreError):
            self._store.probe()
            self._store.delete(self._table, {self._row: [self._id]})


def shard_of(name: str, shards: int) -> int:
    return zlib.crc32(name.encode()) % shards
