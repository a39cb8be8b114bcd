"""The tasks of `full --changed`.

A scan costs a fraction of as many gets. So the snapshot is first sorted into the mirror's ranges,
and then each range is scanned once, beside its part of the snapshot.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator

from tidemill.core.writer import Writer
from tidemill.model.change import PARTIAL, TOMBSTONE, Change
from tidemill.runtime.tasks.load import Load, count_ignored
from tidemill.runtime.tasks.ranges import Range
from tidemill.runtime.tasks.reading import read_part
from tidemill.runtime.tasks.task import Task
from tidemill.state.cells import accepted, newest
from tidemill.state.layout import MIRROR, STAMP
from tidemill.state.staging import Pile, Records, stage
from tidemill.stores import Cells

CUTS, SNAPSHOT = "cuts", "snapshot"
"""The kinds of pile that hold the first key of each range but the first, and the records."""
MOST_BYTES = 128 << 20
"""Of the snapshot, in one range. It has far more only if the mirror lacks most of it."""


class Stage(Load, frozen=True, tag="Stage"):
    """Set a part of the snapshot aside, by range."""

    run_id: int = 0

    def run(self, writer: Writer) -> Iterator[None]:
        state, source = writer.state, self.part.source
        blocks = Pile(self.run_id, CUTS, source, 0).blocks(state)
        cuts = sorted(cut for block in blocks for cut, _ in block)
        with read_part(state, self.part) as records:
            for page in self._pages(writer, records):
                ranges: dict[int, Records] = defaultdict(list)
                for record in page.items():
                    ranges[bisect(cuts, record[0])].append(record)
                stage(state, ((Pile(self.run_id, SNAPSHOT, source, n), ranges[n]) for n in ranges))
                yield
            count_ignored(writer, source, records)


class Differ(Range, frozen=True, tag="Differ"):
    """Set aside what would make one range equal to the snapshot, and count it for the guards."""

    stamp: bytes
    """The snapshot holds all that the cells up to this one do."""
    into: Pile

    def run(self, writer: Writer) -> Iterator[None]:
        state, counts, name = writer.state, writer.counts, self.source
        floor, snapshot, size = state.floors()[name], dict[bytes, bytes](), 0
        for block in self.into._replace(kind=SNAPSHOT).blocks(state):
            snapshot.update(block)
            if (size := size + sum([len(value) for _, value in block])) > MOST_BYTES:
                counts[f"crowded:{name}"] += 1
                return
        counts.update({f"keys:{name}": len(snapshot), f"kept:{name}": len(snapshot)})
        differences: Records = []
        for page in state.pages(self.start, self.stop, writer.context.tuning.page_rows):
            for row, cells in page.items():
                value = snapshot.pop(key := row[MIRROR.key], TOMBSTONE)
                if len(cells) == 1 and cells.get(floor) == value:  # as most are
                    continue
                held = self._as_of_snapshot(cells, floor)
                if held not in (value, None):
                    differences.append((key, value))
                if not value and held != TOMBSTONE:
                    counts[f"swept:{name}" if held else f"kept:{name}"] += 1
            counts["counted"] += len(page)
            yield
        differences += snapshot.items()
        stage(state, [(self.into, differences)])
        counts[f"differing:{name}"] += len(differences)

    def _as_of_snapshot(self, cells: Cells, floor: bytes) -> bytes | None:
        """Return the row as it was then, or None if a later change has replaced all of it."""
        cells = accepted(cells, floor)
        if any(stamp > self.stamp and not cells[stamp].startswith(PARTIAL) for stamp in cells):
            return None
        return newest({stamp: cells[stamp] for stamp in cells if stamp <= self.stamp}, floor)


class ApplyDifferences(Task, frozen=True, tag="ApplyDifferences"):
    """Take one range's differences through the write path, as a stream would."""

    pile: Pile
    stamp: bytes

    def run(self, writer: Writer) -> Iterator[None]:
        source, version = self.pile.source, self.stamp[STAMP.version]
        for block in self.pile.blocks(writer.state):
            writer.apply(Change(source, key, version, value, "") for key, value in block)
            yield
        self.pile._replace(kind=SNAPSHOT).remove(writer.state)


class FinishFanOuts(Task, frozen=True, tag="FinishFanOuts"):
    def run(self, writer: Writer) -> Iterator[None]:
        writer.finish()
        yield
