"""A queue on the store, through which one job feeds another.

Each writer numbers its own parcels in each partition, with no gaps, and a reader keeps a position
for each writer. So there is no shared counter that a slow writer could fall behind.
"""

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qs, urlsplit

import msgspec

from tidemill.errors import StoreError
from tidemill.stores import Cells, Store
from tidemill.times import now_ms, parse_span

PARTITIONS = 8
KEEP = "7d"
TRIM_S = 60
PARCEL_BYTES = 1 << 20
FORMAT = b"1"
HEADS, PARCELS, READERS = b"heads", b"p", b"reader/"
LOST = b"lost"
"""A reader's cell that says retention took something that it had not read."""


class Item(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A change to a row of a table, or, with no table, an event."""

    data: bytes
    table: str = ""
    ticket: int = 0
    is_delete: bool = False


_unpack = msgspec.msgpack.Decoder(list[Item]).decode


class Queue:
    """A log is a partition's number and a writer's id. A writer belongs to one thread."""

    def __init__(self, store: Store, location: str) -> None:
        url = urlsplit(location)
        self.name, self.table, self._store = url.netloc, f"queue.{url.netloc}", store
        self._keep = parse_span(parse_qs(url.query).get("keep", [KEEP])[0])
        self._id = b""
        self._written: dict[bytes, int] = defaultdict(int)
        self._trim_at = 0.0

    def write(self, items: Iterable[tuple[bytes, Item]]) -> None:
        """Each item comes with the key that picks its partition."""
        # A log that is past `keep` has had its last parcel, so nothing races with its removal.
        if int.from_bytes(self._id[:6]) < now_ms() - self._keep // 2:
            self._id, self._written = now_ms().to_bytes(6) + os.urandom(6), defaultdict(int)
        parcels: dict[bytes, list[list[Item]]] = defaultdict(lambda: [[]])
        sizes: dict[bytes, int] = defaultdict(int)
        for key, item in items:
            log = bytes([zlib.crc32(key) % PARTITIONS]) + self._id
            if sizes[log] > PARCEL_BYTES:
                parcels[log].append([])
                sizes[log] = 0
            parcels[log][-1].append(item)
            sizes[log] += len(item.data)
        rows, at = {}, now_ms().to_bytes(8)
        for log, listed in parcels.items():
            for parcel in listed:
                rows[_row(log, self._written[log])] = {at: msgspec.msgpack.encode(parcel)}
                self._written[log] += 1
        self._store.put(self.table, rows)
        heads = {log: b"%d" % self._written[log] for log in parcels}
        self._store.put(self.table, {HEADS: heads, b"format": {b"format": FORMAT}})
        if time.monotonic() > self._trim_at:
            self._trim_at = time.monotonic() + TRIM_S
            self.trim()

    def exists(self) -> bool:
        cells = self._store.get(self.table, [b"format"]).get(b"format", {})
        if cells.get(b"format", FORMAT) != FORMAT:
            raise StoreError(f"the queue {self.name} has a later format: upgrade Tidemill")
        return bool(cells)

    def is_trimmed(self) -> bool:
        return LOST in self._store.get(self.table, [b"format"]).get(b"format", {})

    def heads(self) -> dict[bytes, int]:
        """Return how many parcels each log has had."""
        rows = self._store.get(self.table, [HEADS])
        return {log: int(count) for log, count in rows.get(HEADS, {}).items()}

    def read(self, log: bytes, start: int, stop: int, limit: int) -> dict[int, list[Item]]:
        rows = self._store.scan(self.table, _row(log, start), _row(log, stop), limit)
        return {_number(row): _unpack(cells[max(cells)]) for row, cells in rows.items()}

    def trim(self) -> None:
        """Remove what is past `keep`, and tell each reader that had not read it."""
        store, limit = self._store, (now_ms() - self._keep).to_bytes(8)
        for log, head in self.heads().items():
            for old in self._older(log, limit) if log[1:7] < limit[2:] else ():
                last = _number(max(old))
                readers = store.scan(self.table, READERS, READERS + b"\xff", 10_000)
                behind = [row for row, at in readers.items() if int(at.get(log, 0)) <= last]
                store.put(self.table, {row: {LOST: b"1"} for row in (*behind, b"format")})
                store.delete(self.table, old)
                if last + 1 >= head:
                    store.delete(self.table, {row: [log] for row in (HEADS, *readers)})

    def _older(self, log: bytes, limit: bytes) -> Iterator[dict[bytes, Cells]]:
        for page in self._store.pages(self.table, _row(log, 0), PARCELS + log + b"\xff", 20):
            if not (old := {row: cells for row, cells in page.items() if max(cells) < limit}):
                return
            yield old


def _row(log: bytes, number: int) -> bytes:
    return PARCELS + log + number.to_bytes(8)


def _number(row: bytes) -> int:
    return int.from_bytes(row[-8:])
