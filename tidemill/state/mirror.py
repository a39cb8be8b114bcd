"""Each source's rows by version, and the copies of children that lie under their parents.

A mirror row has a cell for each stamp (generation and version), and the highest counts; if
it holds only some fields, those below it give the rest. An index row has a cell for each child's
key and stamp. All writes are blind, and commute.
"""

import zlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from itertools import pairwise

from tidemill.model.change import Change
from tidemill.state.cells import outdated
from tidemill.state.indexes import Index, KeyIndexes, Reading
from tidemill.state.layout import CHILD, INDEX, MIRROR, PREFIX
from tidemill.state.state import Garbage, State
from tidemill.stores import Cells

ROWS_PER_CUT = 1024
HELD_BYTES = 64 << 20
COPY_BYTES = 300  # what Python needs for a copy, beside its value
PARENTS_AT_ONCE = 10_000

Parent = tuple[str, tuple[str, ...], bytes, bytes]
"""An index's source and fields, a parent, and the key of a child that names it."""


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
        self, changes: Iterable[Change], generation: bytes, marks: Mapping[bytes, Cells] = {}
    ) -> dict[bytes, Change]:
        """Write collapsed changes, with any dirty marks. Return the newest by its row."""
        latest: dict[bytes, Change] = {}
        rows: dict[bytes, Cells] = defaultdict(dict)
        for change in changes:
            latest[row := self.prefixes[change.source] + change.key] = change
            rows[row][generation + change.version] = change.value
        for row, cells in marks.items():
            rows[row] = cells | rows[row]
        self._put(rows)
        return latest

    def load(
        self, source: str, pages: Iterable[Mapping[bytes, bytes]], stamp: bytes
    ) -> Iterator[None]:
        """Write and index a snapshot's packed records, by key, without reading anything back.

        Copies wait, to be written by parent: scattered writes cost more as a store grows.
        """
        start, copies, size = self.prefixes[source], defaultdict[bytes, Cells](dict), 0
        for values in pages:
            self._put({start + key: {stamp: value} for key, value in values.items()})
            if source in self.key_indexes.of:
                self.key_indexes.enter(source, values.items(), self._state.ticket())
            for index in self.indexes[source].values():
                for key, value in values.items():
                    if parent := index.parent(value):
                        copies[index.prefix + parent][key + stamp] = value
                size += sum(map(len, values.values())) + COPY_BYTES * len(values)
            if size > HELD_BYTES:
                self._put_copies(copies)
                size = 0
            yield
        self._put_copies(copies)

    def index(
        self,
        rows: Iterable[tuple[str, bytes, Cells]],
        floors: Mapping[str, bytes],
        ticket: int = 0,
        entered: Container[bytes] = (),
    ) -> tuple[Garbage, list[Parent]]:
        """Copy each (source, key, cells) under every parent that it names, or has named.

        Given a ticket from before the cells were read, it brings the key indexes up to date too.
        `entered` has the rows of which `Reading.is_entered` holds. Returns the cells that are now
        outdated, and each parent with each of its children.
        """
        copies: dict[bytes, Cells] = defaultdict(dict)
        garbage: Garbage = defaultdict(list)
        touched: list[Parent] = []
        moved: dict[bytes, dict[bytes, bytes]] = defaultdict(dict)
        keyed: dict[str, list[Reading]] = defaultdict(list)
        for source, key, cells in rows:
            needed, older = outdated(cells, floors[source]) if len(cells) > 1 else (cells, {})
            own_row = self.prefixes[source] + key
            if older:
                garbage[own_row] = list(older)
            if ticket and source in self.key_indexes.of:
                keyed[source].append(Reading(key, cells, needed, own_row in entered))
            for fields, index in self.indexes[source].items():
                parents = index.parents(cells)
                has_moved = older and (len(parents) > 1 or not index.parents(older))
                for parent in parents:
                    row = index.prefix + parent
                    for stamp, value in needed.items():
                        copies[row][key + stamp] = value
                    for stamp in older:
                        garbage[row].append(key + stamp)
                    if has_moved:
                        moved[row][key] = min(needed)
                    touched.append((source, fields, parent, key))
        self._put(copies)
        for source, found in keyed.items():
            self.key_indexes.update(source, found, ticket)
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
        left = []
        for row, gone in stamps.items() if source in self.key_indexes.of else ():
            staying = {stamp: value for stamp, value in rows[row].items() if stamp not in gone}
            left.append(Reading(row[MIRROR.key], rows[row], staying, is_entered=bool(staying)))
        self.key_indexes.update(source, left, ticket)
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

    def _put_copies(self, copies: dict[bytes, Cells]) -> None:
        """Empties them."""
        rows = sorted(copies)
        for at in range(0, len(rows), PARENTS_AT_ONCE):
            self._put({row: copies.pop(row) for row in rows[at : at + PARENTS_AT_ONCE]})

    def _put(self, rows: Mapping[bytes, Cells]) -> None:
        self._state.put(rows)
        # A sample of the keys lets a dump split a table evenly without scanning it first.
        cuts = defaultdict(list)
        for row in rows:
            if zlib.crc32(row) % ROWS_PER_CUT == 0:
                cuts[row[PREFIX]].append(row[MIRROR.key])
        if cuts:
            self._state.store.add(self._state.sets, cuts)
