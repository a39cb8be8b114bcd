"""The tasks that go through a range of a mirror's keys."""

from collections.abc import Iterator

from tidemill.core.writer import Writer
from tidemill.model.schemas import Table
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import CHILD, MIRROR, RUN_FIRST_BYTE, STAMP
from tidemill.state.mirror import accepted, newest
from tidemill.state.rows import RowCodec
from tidemill.stores.base import Cells


class Range(Task, frozen=True):
    source: str
    start: bytes
    stop: bytes


class Count(Range, frozen=True, tag="Count"):
    """Count what the snapshot would sweep away."""

    stamp: bytes
    rewinds: bool = False

    def run(self, writer: Writer) -> Iterator[None]:
        state, counts = writer.state, writer.counts
        floors, version = state.floors(), self.stamp[STAMP.version]
        floor = floors[self.source]

        def is_older(cells: Cells) -> bool:
            # In a new generation the stream will bring the later changes again.
            return self.rewinds or max(accepted(cells, floor), default=b"")[STAMP.version] < version

        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            mixed = {row: c for row, c in page.items() if len(c) > 1 or self.stamp not in c}
            absent = [cells for cells in mixed.values() if self.stamp not in cells]
            older = list(filter(is_older, absent))
            counts[f"keys:{self.source}"] += len(page) - len(absent)
            counts["counted"] += len(page)
            counts[f"kept:{self.source}"] += len(page) - len(older)
            counts[f"swept:{self.source}"] += sum(bool(newest(cells, floor)) for cells in older)
            counts[f"old:{self.source}"] += sum(
                is_replaced(n, self.stamp) for c in mixed.values() for n in c
            )
            # Loading is blind, so it may have put a child under a parent that it has since left.
            newer = {row: cells for row, cells in mixed.items() if max(cells) > self.stamp}
            writer.mirror.index(((self.source, r[MIRROR.key], newer[r]) for r in newer), floors)
            yield


class Build(Range, frozen=True, tag="Build"):
    """Build every root in the mirror, so that swept ones lose their rows."""

    def run(self, writer: Writer) -> Iterator[None]:
        chain = writer.state.job.chains[self.source]
        for pending in writer.build_range(chain, self.start, self.stop):
            writer.prune(pending)  # the next layer has a pass of its own
            yield


class Prune(Range, frozen=True, tag="Prune"):
    """Remove the cells that nobody reads any more."""

    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state = writer.state
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            old = {
                row: [n for n in page[row] if is_replaced(n[CHILD.stamp], self.stamp)]
                for row in page
            }
            state.delete({row: names for row, names in old.items() if names})
            writer.counts["pruned"] += sum(map(len, old.values()))
            yield


def is_replaced(stamp: bytes, floor: bytes) -> bool:
    """It is below a dump's floor, or of an earlier dump that now can never take effect."""
    return stamp < floor or stamp[RUN_FIRST_BYTE:] < floor[RUN_FIRST_BYTE:]


def row_ranges(table: Table, roots: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes | None]]:
    """Split a table with rows per root about as finely as these ranges split its root's mirror."""
    key, salts = table.root.key, RowCodec(table).salts
    cuts = {key.types[0].to_text(key.decode(start[MIRROR.key])[0]) for start, _ in roots[1:]}
    starts = sorted(cuts)[:: len(salts) or 1]
    edges = sorted({b"", *(salt + start for salt in salts or [b""] for start in (b"", *starts))})
    return list(zip(edges, [*edges[1:], None], strict=True))
