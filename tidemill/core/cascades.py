"""Apply what a foreign key did upstream to the children of a parent that went.

Each child gets a cell at the parent's position that says: if the row names this parent by then,
delete it or set these fields. So the result is the same in whatever order its changes arrive.

A child may arrive after its parent has gone. So for a declared key, a writer stores the cascade and
then reads the children, and stores a child and then reads the cascades. One sees the other.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from tidemill.core.context import Context
from tidemill.core.pending import Pending
from tidemill.model.cascades import Cascade, ForeignKey, cascades
from tidemill.model.change import (
    CASCADES,
    CONDITION,
    CONDITIONAL,
    EVERY_KEY,
    SHARD,
    Change,
    position_of,
)
from tidemill.model.errors import InputError
from tidemill.model.records import pack
from tidemill.state.cells import fields_of, floor_for, newest, tag_of
from tidemill.state.indexes import Index
from tidemill.state.layout import CASCADE, CHILD, INDEX, MIRROR, STAMP
from tidemill.state.state import View
from tidemill.stores import Cells

_cascade = msgspec.msgpack.Decoder(Cascade).decode


def stored_cascades(source: str, rows: Iterable[Cells], view: View) -> Iterator[Change]:
    for stamp, value in (cell for cells in rows for cell in cells.items()):
        if stamp >= floor_for(stamp, view.floors[source]):
            yield Change(source, EVERY_KEY, stamp[STAMP.version], value, "")


class Cascader:
    """Turns cascades into changes of single rows. The writer absorbs those."""

    def __init__(self, context: Context) -> None:
        self._context, self._state, self._job = context, context.state, context.job
        self._declared = {(key.child, key.by) for key in self._job.foreign_keys}

    def owed(self, pending: Pending, view: View) -> Iterator[Change]:
        """Yield the stored cascades of the parents that some absorbed children name."""
        for child, by in self._declared:
            parents = pending.keys.get((child, by), ())
            rows = self._state.get([CASCADE.join((child, *by), parent) for parent in parents])
            yield from stored_cascades(child, rows.values(), view)

    def next_round(self, todo: list[Change]) -> list[Change]:
        """A child that gets a new parent must have it before any later cascade looks for it."""
        first = min(position_of(each.version) for each in todo)
        given = (_cascade(each.value).fields or {} for each in todo)
        moves = any(value is not None for fields in given for value in fields.values())
        return [each for each in todo if not moves or position_of(each.version) == first]

    def resolve(self, changes: Sequence[Change], view: View) -> Iterator[Change]:
        """Yield the changes of single children, and the cascades that go on from them."""
        by_key: dict[ForeignKey, dict[bytes, list[Change]]] = defaultdict(lambda: defaultdict(list))
        for change in changes:
            cascade = _cascade(change.value)
            by_key[cascade.foreign_key][cascade.old].append(change)
        for key, by_parent in by_key.items():
            index = Index(INDEX, self._job, key.child, key.by)
            if (key.child, key.by) in self._declared:
                self._store(key, by_parent, view)
            for page in self._candidates(key, index, by_parent):
                for row, cells in page.items():
                    for parent in index.parents(cells) & by_parent.keys():
                        for change in by_parent[parent]:
                            yield from self._child(change, index, row[MIRROR.key], cells, view)

    def _store(self, key: ForeignKey, by_parent: dict[bytes, list[Change]], view: View) -> None:
        start = CASCADE.join((key.child, *key.by))
        self._state.put(
            {
                start + parent: {view.generation + each.version: each.value for each in changes}
                for parent, changes in by_parent.items()
            }
        )

    def _candidates(
        self, key: ForeignKey, index: Index, parents: Iterable[bytes]
    ) -> Iterable[dict[bytes, Cells]]:
        """Return mirror rows among which the children are. With no index, that is all of them."""
        start = self._context.mirror.prefixes[key.child]
        if key.by not in self._context.mirror.indexes[key.child]:
            return self._state.pages(start, size=self._context.tuning.page_rows)
        copies = self._state.get([index.prefix + parent for parent in parents]).values()
        return [self._state.get({start + name[CHILD.key] for cells in copies for name in cells})]

    def _child(
        self, change: Change, index: Index, key: bytes, cells: Cells, view: View
    ) -> Iterator[Change]:
        job, cascade = self._job, _cascade(change.value)
        source, by = job.sources[change.source], cascade.foreign_key.by
        upstream, at = job.upstream_of(source, change.version), position_of(change.version)
        # Two foreign keys of one row may lead to the same parent, so each has a run of its own.
        version = upstream.version(source, at, CASCADES - zlib.crc32(pack(by)))
        stamp, floor = view.generation + version, view.floors[source.name]
        earlier = {s: v for s, v in cells.items() if s < stamp and tag_of(s) == tag_of(stamp)}
        if shard := cascade.foreign_key.child_shard:
            earlier = {
                s: v for s, v in earlier.items() if not v or fields_of(v).get(SHARD, shard) == shard
            }
        value, fields = newest(earlier, floor), cascade.fields
        is_rekeyed = bool(fields and fields.keys() & set(source.key.fields))
        if not value or index.parent(value) != cascade.old:
            is_parent = any(each.parent == source.name for each in cascade.others)
            if value and stamp in cells and (is_rekeyed or (is_parent and fields is None)):
                raise InputError(
                    f"{source.name} {source.key.describe(key)} had left its parent, but that "
                    "change came after a cascade had passed through it: run `tidemill full`. To "
                    "prevent this, send these tables' changes through one partition"
                )
            return
        record = fields_of(value)
        condition = {field: record[field] for field in by}, fields is None or is_rekeyed
        patch = CONDITIONAL + pack(
            (fields or {}) | {CONDITION: condition} | ({SHARD: shard} if shard else {})
        )
        yield Change(source.name, key, version, patch, change.place)
        new_key = (
            source.key.of(source.unpack(pack(record | fields))) if fields and is_rekeyed else b""
        )
        if fields and new_key:
            yield Change(source.name, new_key, version, pack(record | fields), change.place)
        if fields is None or new_key:
            old, new = source.key.decode(key), source.key.decode(new_key) if new_key else None
            keys, ours = cascade.others, shard or record.get(SHARD, "")
            yield from cascades(job.sources, keys, upstream, at, source.name, old, new, ours)
