"""Each source's rows by version, and the copies of children that lie under their parents.

A mirror row has a cell for each stamp (generation and version), and the highest counts; if
it holds only some fields, those below it give the rest. An index row has a cell for each child's
key and stamp. All writes are blind, and commute.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise

import msgspec

from tidemill.model.change import Change
from tidemill.state.cells import accepted, in_use
from tidemill.state.indexes import Index, KeyIndexes
from tidemill.state.layout import CHILD, INDEX, MIRROR, PREFIX
from tidemill.state.state import Garbage, State
from tidemill.stores import Cells

ROWS_PER_CUT = 1024
HELD_BYTES = 16 << 20
COPIES_AT_ONCE = 25_000

Parent = tuple[str, tuple[str, ...], bytes, bytes]
"""An index's source and fields, a parent, and the key of a child that names it."""

_pack = msgspec.msgpack.Encoder().encode
_unpack_copy = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes]).decode


class Mirror:
    """The stored copies of a job's sources, and their indexes.

    The writer and a dump's tasks write through it, and the module `cells` reads what it wrote.
    Its writes may come in any order and any number of times, and readers still see the same record.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self.prefixes = {name: MIRROR.join(name) for name in state.job.sources}
        self.indexes: dict[str, dict[tuple[str, ...], Index]] = {name: {} for name in self.prefixes}
        for source, fields in state.job.indexes:
            self.indexes[source][fields] = Index(INDEX, state.job, source, fields)
        self.key_indexes = KeyIndexes(state)

    def write(
        self, changes: Iterable[Change], generation: bytes, guards: Mapping[bytes, Cells] = {}
    ) -> dict[bytes, Change]:
        """Write collapsed changes, each row's with its guards. Return the newest by its row."""
        latest: dict[bytes, Change] = {}
        rows: dict[bytes, Cells] = defaultdict(dict)
        for change in changes:
            latest[row := self.prefixes[change.source] + change.key] = change
            rows[row][generation + change.version] = change.value
        for row, cells in guards.items():
            rows[row] = cells | rows[row]
        self._put(rows)
        return latest

    def load(
        self, source: str, pages: Iterable[Mapping[bytes, bytes]], stamp: bytes
    ) -> Iterator[None]:
        """Write and index a snapshot's packed records, by key, without reading anything back.

        Copies wait, to be written by parent: scattered writes cost more as a store grows.
        """
        start, copies = self.prefixes[source], list[bytes]()
        for values in pages:
            self._put({start + key: {stamp: value} for key, value in values.items()})
            if source in self.key_indexes.of:
                rows = ((key, {stamp: value}) for key, value in values.items())
                self.key_indexes.enter(source, rows, self._state.ticket())
            for index in self.indexes[source].values():
                copies += (
                    _pack((index.prefix + parent, key, value))
                    for key, value in values.items()
                    if (parent := index.parent(value))
                )
            if sum(map(len, copies)) > HELD_BYTES:
                self._put_copies(copies, stamp)
                copies = []
            yield
        self._put_copies(copies, stamp)

    def index(
        self, rows: Iterable[tuple[str, bytes, Cells]], floors: Mapping[str, bytes], ticket: int = 0
    ) -> tuple[Garbage, list[Parent]]:
        """Copy each (source, key, cells) under every parent that it names, or has named.

        Given a ticket from before the cells were read, it brings the key indexes up to date too.
        Returns the cells that are now outdated, and each parent with each of its children.
        """
        copies: dict[bytes, Cells] = defaultdict(dict)
        garbage: Garbage = defaultdict(list)
        touched: list[Parent] = []
        moved: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
        keyed: dict[str, list[tuple[bytes, Cells, Cells]]] = defaultdict(list)
        for source, key, cells in rows:
            needed, older = list(cells), {}
            if len(cells) > 1:
                settled = accepted(cells, floor := floors[source])
                needed = [*in_use(settled, floor), *(cells.keys() - settled.keys())]
                older = {stamp: cells[stamp] for stamp in cells if stamp not in needed}
            if older:
                garbage[self.prefixes[source] + key] = list(older)
            if ticket and source in self.key_indexes.of:
                keyed[source].append((key, cells, {stamp: cells[stamp] for stamp in needed}))
            for fields, index in self.indexes[source].items():
                parents = index.parents(cells)
                has_moved = older and (len(parents) > 1 or not index.parents(older))
                for parent in parents:
                    row = index.prefix + parent
                    copies[row] |= {key + stamp: cells[stamp] for stamp in needed}
                    if has_moved:
                        moved[row][key] = min(needed)
                    if older:
                        garbage[row] += [key + stamp for stamp in older]
                    touched.append((source, fields, parent, key))
        self._put(copies)
        for source, found in keyed.items():
            self.key_indexes.enter(source, ((key, needed) for key, _, needed in found), ticket)
            self.key_indexes.withdraw(source, found, ticket)
        # A child leaves a copy under its old parent, which the mirror has forgotten if it returns.
        for row, cells in self._state.get(moved).items() if moved else ():
            left = {n for n in cells if n[CHILD.stamp] < moved[row].get(n[CHILD.key], b"")}
            garbage[row] = list(left.union(garbage[row]).intersection(cells))
        return garbage, touched

    def remove(
        self,
        source: str,
        rows: Mapping[bytes, Cells],
        stamps: Mapping[bytes, Collection[bytes]],
        ticket: int,
    ) -> None:
        """Delete some cells of mirror rows, which were read after the ticket was taken."""
        stamps = {row: gone for row, gone in stamps.items() if gone}
        left = (
            (row[MIRROR.key], rows[row], {s: v for s, v in rows[row].items() if s not in gone})
            for row, gone in stamps.items()
        )
        self.key_indexes.withdraw(source, left, ticket)
        self._state.delete(stamps)

    def ranges(self, prefix: bytes, rows: int) -> list[tuple[bytes, bytes]]:
        """Split the keys that begin with a prefix into ranges of about this many rows."""
        step = max(1, rows // ROWS_PER_CUT)
        cuts = self.cuts(prefix)
        # No packed key begins with this byte.
        edges = [prefix, *(prefix + cut for cut in cuts[step - 1 :: step]), prefix + b"\xff"]
        return list(pairwise(edges))

    def cuts(self, prefix: bytes) -> list[bytes]:
        """Return about one in ROWS_PER_CUT of the keys that follow a prefix."""
        return dict(self._state.store.members(self._state.sets, [prefix], 1 << 30)).get(prefix, [])

    def _put_copies(self, copies: list[bytes], stamp: bytes) -> None:
        copies.sort()
        for at in range(0, len(copies), COPIES_AT_ONCE):
            rows: dict[bytes, Cells] = defaultdict(dict)
            for row, key, value in map(_unpack_copy, copies[at : at + COPIES_AT_ONCE]):
                rows[row][key + stamp] = value
            self._put(rows)

    def _put(self, rows: Mapping[bytes, Cells]) -> None:
        self._state.put(rows)
        # A sample of the keys lets a dump split a table evenly without scanning it first.
        cuts = defaultdict(list)
        for row in rows:
            if zlib.crc32(row) % ROWS_PER_CUT == 0:
                cuts[row[PREFIX]].append(row[MIRROR.key])
        if cuts:
            self._state.store.add(self._state.sets, cuts)
