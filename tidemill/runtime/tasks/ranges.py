"""The tasks that go through a range of a mirror's keys."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec

from tidemill.core.cascades import stored_cascades
from tidemill.core.writer import Writer
from tidemill.model.change import GUESSED, PARTIAL, SHARD
from tidemill.model.records import pack
from tidemill.model.schemas import SourceSchema, Table
from tidemill.runtime.tasks.task import Task, note_twice
from tidemill.state import guesses
from tidemill.state.cells import accepted, fields_of, floor_for, holders, newest, tag_of
from tidemill.state.layout import CASCADE, CHILD, MIRROR, RUN_FIRST_BYTE, STAMP
from tidemill.state.rows import RowCodec
from tidemill.stores.base import Cells


class Range(Task, frozen=True):
    source: str
    start: bytes
    stop: bytes


class Count(Range, frozen=True, tag="Count"):
    """Count what the snapshot would sweep away."""

    upstream: str
    stamps: dict[str, bytes]
    """The floors that the dump would set."""
    rewinds: bool = False

    def run(self, writer: Writer) -> Iterator[None]:
        state, counts, source = writer.state, writer.counts, writer.state.job.sources[self.source]
        name = state.job.upstreams[self.upstream].floor_name(source)
        floors, stamp, raised = state.floors(), self.stamps[name], state.floors(self.stamps)
        floor, version, ticket = floors[self.source], stamp[STAMP.version], state.ticket()

        def is_older(cells: Cells) -> bool:
            # In a new generation the stream will bring the later changes again.
            return self.rewinds or max(accepted(cells, floor), default=b"")[STAMP.version] < version

        def ours(row: bytes, cells: Cells) -> Cells:
            if stamp in cells and len(cells) > 1 and len(holders(cells, raised[self.source])) > 1:
                note_twice(counts, self.source, row[MIRROR.key])
            return {each: value for each, value in cells.items() if tag_of(each) == tag_of(stamp)}

        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            if len(source.upstreams) > 1:
                page = {row: found for row, cells in page.items() if (found := ours(row, cells))}
            mixed = {row: c for row, c in page.items() if len(c) > 1 or stamp not in c}
            absent = [cells for cells in mixed.values() if stamp not in cells]
            older = list(filter(is_older, absent))
            counts[f"keys:{name}"] += len(page) - len(absent)
            counts["counted"] += len(page)
            counts[f"kept:{name}"] += len(page) - len(older)
            counts[f"swept:{name}"] += sum(bool(newest(cells, floor)) for cells in older)
            counts[f"old:{name}"] += sum(is_replaced(n, stamp) for c in mixed.values() for n in c)
            # Loading is blind, so it may have put a child under a parent that it has since left.
            newer = {row: cells for row, cells in mixed.items() if max(cells) > stamp}
            # And a fence relies on the key indexes, which a writer that died may not have updated.
            # A source with shards gets no fence, and here it may lack some of its cells.
            rows = ((self.source, row[MIRROR.key], cells) for row, cells in newer.items())
            writer.mirror.index(rows, floors, 0 if source.is_sharded else ticket)
            yield


class Complete(Range, frozen=True, tag="Complete"):
    """Find the cells after a snapshot that lack a new field, and with `fills` give it to them.

    They get the snapshot's value, which stands until the stream has read their changes again.
    """

    stamp: bytes
    fields: list[str]
    fills: bool

    def run(self, writer: Writer) -> Iterator[None]:
        state, source = writer.state, writer.state.job.sources[self.source]
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            filled: dict[bytes, Cells] = defaultdict(dict)
            for row, cells in page.items():
                for stamp in filter(self._is_later, cells):
                    writer.counts["later"] += 1
                    if _is_narrow(source, cells[stamp]):
                        loaded = fields_of(cells[self.stamp]) if self.stamp in cells else {}
                        record = fields_of(cells[stamp]) | {f: loaded.get(f) for f in self.fields}
                        record[GUESSED] = sorted({*self.fields, *(record.get(GUESSED) or ())})
                        filled[row][stamp] = pack(record)
            writer.counts["narrow"] += len(filled)
            if self.fills:
                guesses.note(state, self.source, filled)
                state.put(filled)
            yield

    def _is_later(self, stamp: bytes) -> bool:
        is_change = bool(stamp[RUN_FIRST_BYTE])
        return is_change and stamp > self.stamp and tag_of(stamp) == tag_of(self.stamp)


class Build(Range, frozen=True, tag="Build"):
    """Build every root in the mirror, so that swept ones lose their rows. `source` is a chain."""

    def run(self, writer: Writer) -> Iterator[None]:
        chain = writer.state.job.chains[self.source]
        for pending in writer.build_range(chain, self.start, self.stop):
            writer.prune(pending)  # the next layer has a pass of its own
            yield


class Prune(Range, frozen=True, tag="Prune"):
    """Remove the cells that nobody reads any more."""

    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state, ticket = writer.state, writer.state.ticket()
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            old = {
                row: [n for n in page[row] if is_replaced(n[CHILD.stamp], self.stamp)]
                for row in page
            }
            if self.start.startswith(MIRROR.start):
                writer.mirror.remove(self.source, page, old, ticket)
            else:
                state.delete({row: names for row, names in old.items() if names})
            writer.counts["pruned"] += sum(map(len, old.values()))
            yield


class Recascade(Task, frozen=True, tag="Recascade"):
    """Apply a foreign key's stored cascades to the snapshot's rows, and forget the earlier ones."""

    source: str
    by: tuple[str, ...]

    def run(self, writer: Writer) -> Iterator[None]:
        state, view = writer.state, writer.state.view()
        for page in state.pages(CASCADE.join((self.source, *self.by))):
            writer.apply(stored_cascades(self.source, page.values(), view))
            floor = view.floors[self.source]
            old = {row: [s for s in page[row] if s < floor_for(s, floor)] for row in page}
            state.delete({row: stamps for row, stamps in old.items() if stamps})
            yield


def _is_narrow(source: SourceSchema, value: bytes) -> bool:
    """Say if it is a whole row that lacks a field, or has it in the type of an earlier version."""
    if not value or value.startswith(PARTIAL) or fields_of(value).keys() <= {SHARD}:
        return False
    try:
        source.unpack(value)
    except msgspec.ValidationError:
        return True
    return False


def is_replaced(stamp: bytes, floor: bytes) -> bool:
    """It is below a dump's floor, or of an earlier dump that now can never take effect."""
    if tag_of(stamp) != tag_of(floor):  # another upstream's, which has a floor of its own
        return stamp[STAMP.generation] < floor[STAMP.generation]
    return stamp < floor or stamp[RUN_FIRST_BYTE:] < floor[RUN_FIRST_BYTE:]


def row_ranges(table: Table, roots: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes | None]]:
    """Split a table with rows per root about as finely as these ranges split its root's mirror."""
    key, salts = table.root.key, RowCodec(table).salts
    cuts = {key.types[0].to_text(key.decode(start[MIRROR.key])[0]) for start, _ in roots[1:]}
    starts = sorted(cuts)[:: len(salts) or 1]
    edges = sorted({b"", *(salt + start for salt in salts or [b""] for start in (b"", *starts))})
    return list(zip(edges, [*edges[1:], None], strict=True))
