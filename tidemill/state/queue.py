"""A queue on the store, through which one job feeds another.

Each writer numbers its own blocks in each partition, with no gaps, and a reader keeps a position
for each writer. So there is no shared counter that a slow writer could fall behind.
"""

import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qs, urlsplit

from tidemill.model.errors import StoreError
from tidemill.model.times import now_ms, parse_span
from tidemill.state.keys import after
from tidemill.state.layout import BLOCK, HEADS, LOG, LOST, QUEUE_FORMAT, QUEUE_TABLE, SUBSCRIBER
from tidemill.state.values import Item
from tidemill.stores import Cells, Store

PARTITIONS = 8
KEEP = "7d"
TRIM_S = 60
BLOCK_BYTES = 1 << 20
FORMAT_CELLS = {QUEUE_FORMAT.cell.name: b"1"}


class Queue:
    """A log is a partition's number and a writer's id. A writer belongs to one thread."""

    def __init__(self, store: Store, location: str) -> None:
        url = urlsplit(location)
        self.name, self.table, self._store = url.netloc, QUEUE_TABLE.format(url.netloc), store
        self._keep = parse_span(parse_qs(url.query).get("keep", [KEEP])[0])
        self._since, self._nonce = 0, b""
        self._written: dict[bytes, int] = defaultdict(int)
        self._trim_at = 0.0

    def write(self, items: Iterable[tuple[bytes, Item]]) -> None:
        """Each item comes with the key that picks its partition."""
        # A log that is past `keep` has had its last block, so nothing races with its removal.
        if self._since < now_ms() - self._keep // 2:
            self._since, self._nonce, self._written = now_ms(), os.urandom(6), defaultdict(int)
        blocks: dict[bytes, list[list[Item]]] = defaultdict(lambda: [[]])
        sizes: dict[bytes, int] = defaultdict(int)
        for key, item in items:
            log = LOG.join(zlib.crc32(key) % PARTITIONS, self._since, self._nonce)
            if sizes[log] > BLOCK_BYTES:
                blocks[log].append([])
                sizes[log] = 0
            blocks[log][-1].append(item)
            sizes[log] += len(item.data)
        rows, at = {}, now_ms().to_bytes(8)
        for log, listed in blocks.items():
            for block in listed:
                rows[BLOCK.join(log, self._written[log])] = {at: BLOCK.cell.encode(block)}
                self._written[log] += 1
        self._store.put(self.table, rows)
        heads = {log: b"%d" % self._written[log] for log in blocks}
        self._store.put(self.table, {HEADS.start: heads, QUEUE_FORMAT.start: FORMAT_CELLS})
        if time.monotonic() > self._trim_at:
            self._trim_at = time.monotonic() + TRIM_S
            self.trim()

    def row(self, key: bytes) -> Cells:
        return self._store.get(self.table, [key]).get(key, {})

    def exists(self) -> bool:
        if (cells := self.row(QUEUE_FORMAT.start)) and not FORMAT_CELLS.items() <= cells.items():
            raise StoreError(f"the queue {self.name} has a later format: upgrade Tidemill")
        return bool(cells)

    def is_trimmed(self) -> bool:
        return LOST in self.row(QUEUE_FORMAT.start)

    def heads(self) -> dict[bytes, int]:
        """Return how many blocks each log has had."""
        return {log: int(count) for log, count in self.row(HEADS.start).items()}

    def read(self, log: bytes, start: int, stop: int, limit: int) -> dict[int, list[Item]]:
        rows = self._store.scan(self.table, BLOCK.join(log, start), BLOCK.join(log, stop), limit)
        return {_number(row): BLOCK.cell.decode(cells[max(cells)]) for row, cells in rows.items()}

    def trim(self) -> None:
        """Remove what is past `keep`, and tell each reader that had not read it."""
        store, limit = self._store, (now_ms() - self._keep).to_bytes(8)
        for log, head in self.heads().items():
            for old in self._older(log, limit) if log[LOG.since].rjust(8, b"\0") < limit else ():
                last = _number(max(old))
                readers = store.scan(self.table, SUBSCRIBER.start, after(SUBSCRIBER.start), 10_000)
                behind = [row for row, at in readers.items() if int(at.get(log, 0)) <= last]
                store.put(self.table, {row: {LOST: b"1"} for row in (*behind, QUEUE_FORMAT.start)})
                store.delete(self.table, old)
                if last + 1 >= head:
                    store.delete(self.table, {row: [log] for row in (HEADS.start, *readers)})

    def _older(self, log: bytes, limit: bytes) -> Iterator[dict[bytes, Cells]]:
        for page in self._store.pages(self.table, BLOCK.join(log, 0), after(BLOCK.join(log)), 20):
            if not (old := {row: cells for row, cells in page.items() if max(cells) < limit}):
                return
            yield old


def _number(row: bytes) -> int:
    return int.from_bytes(row[BLOCK.number])
