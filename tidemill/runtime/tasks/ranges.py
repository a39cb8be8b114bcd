"""The tasks that go through a range of a mirror's keys."""

from collections.abc import Iterator

from tidemill.core.writer import Writer
from tidemill.runtime.tasks.task import Task
from tidemill.state.layout import CHILD, MIRROR
from tidemill.state.mirror import accepted, newest


class Range(Task, frozen=True):
    source: str
    start: bytes
    stop: bytes


class Count(Range, frozen=True, tag="Count"):
    """Count what the snapshot would sweep away."""

    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state, counts = writer.state, writer.counts
        floors = state.view().floors
        floor = floors[self.source]
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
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
    """Remove the cells below the floor, which nobody reads any more."""

    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        state = writer.state
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            old = {row: [n for n in page[row] if n[CHILD.stamp] < self.stamp] for row in page}
            state.delete({row: names for row, names in old.items() if names})
            writer.counts["pruned"] += sum(map(len, old.values()))
            yield
