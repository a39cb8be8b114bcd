"""The tasks that go through a range of a mirror's keys."""

from collections.abc import Iterator

from tidemill.dump.task import Task
from tidemill.job.conf import Tuning
from tidemill.protocol.mirror import PREFIX_BYTES, accepted, newest
from tidemill.protocol.state import STAMP_BYTES
from tidemill.protocol.writer import Writer


class Range(Task, frozen=True):
    source: str
    start: bytes
    stop: bytes


class Count(Range, frozen=True):
    """Count what the snapshot would sweep away."""

    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state, counts = writer.state, writer.counts
        floors = state.view().floors
        floor = floors[self.source]
        for page in state.store.pages(state.table, self.start, self.stop, tuning.page_rows):
            mixed = {row: c for row, c in page.items() if len(c) > 1 or self.stamp not in c}
            absent = [cells for cells in mixed.values() if self.stamp not in cells]
            older = [c for c in absent if max(accepted(c, floor), default=b"") < self.stamp]
            counts[f"keys:{self.source}"] += len(page) - len(absent)
            counts["counted"] += len(page)
            counts[f"kept:{self.source}"] += len(page) - len(older)
            counts[f"swept:{self.source}"] += sum(bool(newest(cells, floor)) for cells in older)
            counts[f"old:{self.source}"] += sum(min(cells) < self.stamp for cells in mixed.values())
            # Loading is blind, so it may have put a child under a parent that it has since left.
            newer = {row: cells for row, cells in mixed.items() if max(cells) > self.stamp}
            writer.mirror.index(((self.source, r[PREFIX_BYTES:], newer[r]) for r in newer), floors)
            yield


class Build(Range, frozen=True):
    """Build every root in the mirror, so that swept ones lose their rows."""

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        return writer.build_range(writer.state.job.chains[self.source], self.start, self.stop)


class Prune(Range, frozen=True):
    """Remove the cells below the floor, which nobody reads any more."""

    stamp: bytes

    def run(self, writer: Writer, tuning: Tuning) -> Iterator[None]:
        state = writer.state
        for page in state.store.pages(state.table, self.start, self.stop, tuning.page_rows):
            old = {row: [n for n in page[row] if n[-STAMP_BYTES:] < self.stamp] for row in page}
            state.store.delete(state.table, {row: names for row, names in old.items() if names})
            writer.counts["pruned"] += sum(map(len, old.values()))
            yield
