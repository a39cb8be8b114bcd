"""Each source's rows by version, and the copies of children that lie under their parents.

A mirror row has a cell for each stamp (generation and version), and the highest counts. An index
row has a cell for each child's key and stamp. All writes are blind, and commute.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import msgspec

from tidemill.errors import InputError
from tidemill.protocol.change import TOMBSTONE, Change
from tidemill.protocol.state import STAMP_BYTES, State, prefix
from tidemill.schema import MAX_KEY_BYTES, Key
from tidemill.stores import Cells

PREFIX_BYTES = 6
ROWS_PER_CUT = 1024

Garbage = dict[bytes, list[bytes]]
_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode


def newest(cells: Cells | None, floor: bytes) -> bytes:
    """Return the packed record that a mirror row holds, or TOMBSTONE."""
    return cells[stamp] if cells and (stamp := max(cells)) >= floor else TOMBSTONE


def children(cells: Cells | None, floor: bytes) -> list[bytes]:
    """Return the packed records that an index row holds."""
    if not cells:
        return []
    latest = {n[:-STAMP_BYTES]: cells[n] for n in sorted(cells) if n[-STAMP_BYTES:] >= floor}
    return [value for value in latest.values() if value]


class Index:
    def __init__(self, source: str, key: Key) -> None:
        self.key = key
        self.prefix = prefix(b"c", source, *key.fields)

    def parent(self, value: bytes) -> bytes | None:
        """Return the parent that a packed record names, if any."""
        if not value:
            return None
        # Untyped, since a cell from an earlier generation may have other fields.
        record = _unpack(value)
        try:
            parent = self.key.encode([record.get(field) for field in self.key.fields])
        except InputError:
            return None
        return parent if parent and len(parent) <= MAX_KEY_BYTES else None


class Mirror:
    def __init__(self, state: State) -> None:
        self._state = state
        self._store = state.store
        self.prefixes = {name: prefix(b"m", name) for name in state.job.sources}
        self.indexes: dict[str, dict[tuple[str, ...], Index]] = {name: {} for name in self.prefixes}
        for source, fields in state.job.indexes:
            key = Key(fields, state.job.sources[source].types)
            self.indexes[source][fields] = Index(source, key)

    def write(self, changes: Iterable[Change], generation: bytes) -> dict[bytes, Change]:
        """Write the newest change to each row, and return those by their rows' keys."""
        latest: dict[bytes, Change] = {}
        for change in changes:
            row = self.prefixes[change.source] + change.key
            if row not in latest or latest[row].version <= change.version:
                latest[row] = change
        self._put({row: {generation + c.version: c.value} for row, c in latest.items()})
        return latest

    def index(self, rows: Iterable[tuple[str, bytes, Cells]]) -> tuple[Garbage, dict[Any, bytes]]:
        """Put each (source, key, cells) under the parent that it names, and out of earlier ones.

        Returns the cells that are now outdated, and a child for each (source, fields, parent).
        """
        copies: dict[bytes, Cells] = defaultdict(dict)
        garbage: Garbage = defaultdict(list)
        touched = {}
        for source, key, cells in rows:
            *older, top = sorted(cells)
            if older:
                garbage[self.prefixes[source] + key] = older
            for fields, index in self.indexes[source].items():
                current = index.parent(cells[top])
                parents = {current, *(index.parent(cells[stamp]) for stamp in older)}
                for parent in filter(None, parents):
                    row = index.prefix + parent
                    copies[row][key + top] = cells[top] if parent == current else TOMBSTONE
                    if older:
                        garbage[row] += [key + stamp for stamp in older]
                    touched[source, fields, parent] = key
        self._put(copies)
        return garbage, touched

    def ranges(self, prefix: bytes, rows: int) -> list[tuple[bytes, bytes]]:
        """Split the keys that begin with a prefix into ranges of about this many rows."""
        step = max(1, rows // ROWS_PER_CUT)
        cuts = sorted(member for _, member in self._store.members(self._state.sets, [prefix]))
        # No packed key begins with this byte.
        edges = [prefix, *(prefix + cut for cut in cuts[step - 1 :: step]), prefix + b"\xff"]
        return list(pairwise(edges))

    def _put(self, rows: Mapping[bytes, Cells]) -> None:
        self._store.put(self._state.table, rows)
        # A sample of the keys lets a dump split a table evenly without scanning it first.
        cuts = defaultdict(list)
        for row in rows:
            if zlib.crc32(row) % ROWS_PER_CUT == 0:
                cuts[row[:PREFIX_BYTES]].append(row[PREFIX_BYTES:])
        if cuts:
            self._store.add(self._state.sets, cuts)
