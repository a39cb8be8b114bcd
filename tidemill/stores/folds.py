"""Keeps a hot row quick in a store that remembers its deletes.

HBase keeps a marker for each deleted cell until a major compaction, and a get walks them all. So
once a row has been pruned often, its new cells are *folded* into one cell, which is overwritten by
compare-and-swap. Readers unfold it, and no layer above the store can tell.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial

import msgspec

from tidemill.stores.base import Cells, Sets

FOLD = b"\xff\xfe fold"
"""The cell's name. No text and no packed key begins with its first byte."""
MARKERS = 500
"""A get takes about as long over this many as a fold's extra calls do."""
COOLING_S = 600
"""A row that changes more rarely than this gathers few markers between two compactions."""
MOST_BYTES = 64 << 10
REMEMBERED_ROWS = 100_000

Rows = dict[bytes, Cells]


class Fold(msgspec.Struct, array_like=True):
    written: float = 0
    cells: Cells = {}


_pack, _unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Fold).decode


class Folds:
    """What one process knows of the folded rows. A plain cell wins over a folded one of its name.

    A process learns of a fold by reading its row. That is why `Store.delete` promises to remove
    only cells that were read.
    """

    def __init__(
        self,
        get: Callable[[str, list[bytes]], Rows],
        swap: Callable[[str, bytes, bytes, bytes | None, bytes], bool],
    ) -> None:
        """`get` gives rows as they are stored."""
        self._get, self._swap, self._lock = get, swap, threading.Lock()
        self._markers = Counter[tuple[str, bytes]]()
        self._written = OrderedDict[tuple[str, bytes], float]()
        """By table and row, when its fold was last written. The longest unseen comes first."""

    def unfold(self, table: str, rows: Rows) -> Rows:
        """Return the rows as their writers meant them."""
        for key in [key for key, cells in rows.items() if FOLD in cells]:
            fold = _unpack(rows[key].pop(FOLD))
            self._remember(table, key, fold.written)
            rows[key] = fold.cells | rows[key]
            if not rows[key]:
                del rows[key]
        return rows

    def scan(
        self, table: str, start: bytes, limit: int, page: Callable[[bytes, int], Rows]
    ) -> Rows:
        """Call `page(start, limit)` again if some rows hold nothing but an empty fold."""
        rows: Rows = {}
        while wanted := limit - len(rows):
            stored = page(start, wanted)
            start, is_last = max(stored, default=b"") + b"\0", len(stored) < wanted
            rows |= self.unfold(table, stored)
            if is_last:
                break
        return rows

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> Mapping[bytes, Cells]:
        """Write the cells of hot rows. Return the rest, to be written plainly."""

        def add(new: Cells, plain: Cells, fold: Fold) -> Fold | None:
            cells = fold.cells | new
            size = sum(map(len, cells)) + sum(map(len, cells.values()))
            fits = size <= MOST_BYTES and plain.keys().isdisjoint(new)
            return Fold(time.time(), cells) if fits else None

        since = time.time() - COOLING_S
        hot = [
            key for key in self._known(table, rows) if self._written.get((table, key), 0) > since
        ]
        if not hot:
            return rows
        left, stored = dict(rows), self._get(table, hot)
        for key in hot:
            if self._change(table, key, stored.get(key, {}), partial(add, rows[key])):
                del left[key]
        return left

    def delete(self, table: str, rows: Sets) -> Sets:
        """Remove folded cells. Return the plain ones that are to go."""

        def remove(names: Collection[bytes], plain: Cells, fold: Fold) -> Fold | None:
            kept = {name: value for name, value in fold.cells.items() if name not in names}
            return Fold(fold.written, kept) if len(kept) < len(fold.cells) else None

        if not (known := self._known(table, rows)):
            return rows
        left, stored = dict(rows), self._get(table, known)
        for key in known:
            names, cells = set(rows[key]), stored.get(key, {})
            self._change(table, key, cells, partial(remove, names))
            left[key] = names & cells.keys()
        return left

    def count_markers(self, table: str, rows: Sets) -> None:
        """Hear of plain cells that were pruned."""
        if len(self._markers) > REMEMBERED_ROWS:
            self._markers.clear()
        for key, names in rows.items():
            self._markers[table, key] = count = self._markers[table, key] + len(names)
            if count >= MARKERS:
                self._markers.pop((table, key), None)
                self._remember(table, key, time.time())

    def _known(self, table: str, keys: Collection[bytes]) -> list[bytes]:
        return [key for key in keys if (table, key) in self._written] if self._written else []

    def _remember(self, table: str, key: bytes, written: float) -> None:
        row = table, key
        with self._lock:
            self._written[row] = max(written, self._written.get(row, 0))
            self._written.move_to_end(row)
            if len(self._written) > REMEMBERED_ROWS:
                self._written.popitem(last=False)

    def _change(
        self, table: str, key: bytes, cells: Cells, change: Callable[[Cells, Fold], Fold | None]
    ) -> bool:
        """Replace a row's fold, unless `change` gives None. Say if it was replaced."""
        while new := change(cells, _unpack(old) if (old := cells.get(FOLD)) else Fold()):
            if self._swap(table, key, FOLD, old, _pack(new)):
                self._remember(table, key, new.written)
                return True
            cells = self._get(table, [key]).get(key, {})
        return False
