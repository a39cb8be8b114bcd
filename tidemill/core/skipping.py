"""Which changes alter no declared field, and so need no build.

Say that a row holds A at version 1, and version 2 brings A too. Then 2 builds nothing. If the
writer of 1 died before it built, 1 is read again, has nothing equal below it, and is built.

That holds only where a retry has the same version. Any other writer puts a *dirty mark* just below
its cell: a tombstone, which keeps the row from looking settled until some build has pruned it.
"""

from collections.abc import Iterable, Mapping

from tidemill.model.change import (
    AFTER_EVERY_RUN,
    CONDITIONAL,
    PARTIAL,
    TOMBSTONE,
    Change,
    just_below,
    split_version,
)
from tidemill.state import guesses
from tidemill.state.cells import ShardFloors, accepted, floor_for, in_use, newest, tag_of
from tidemill.state.layout import MIRROR, RUN_FIRST_BYTE, STAMP
from tidemill.state.state import Garbage, State, View
from tidemill.stores import Cells

MOST_PATCHES = 16
"""Adding up each of a row's versions takes quadratic time."""


class Skipper:
    """For one set of collapsed changes. Make it before they are written."""

    def __init__(
        self, state: State, changes: Iterable[Change], view: View, is_logged: bool
    ) -> None:
        """Changes that come from a log are read again, as they are, if this writer dies."""
        self._generation = view.generation
        self._lowest: dict[bytes, bytes] = {}
        """By mirror row that may be skipped, the lowest version among its changes."""
        self.marks: dict[bytes, Cells] = {}
        needs_no_marks = is_logged and not view.release.rereads  # shards can have none
        starts = {
            name: MIRROR.join(name)
            for name, source in state.job.sources.items()
            if not (source.is_event or source.is_history)
            and (needs_no_marks or type(view.floors[name]) is not ShardFloors)
        }
        rows = [(starts[c.source] + c.key, c) for c in changes if c.source in starts]
        # A change that is read again for its new fields overwrites the value that was built.
        guessed = guesses.noted(state, [row for row, _ in rows]) if view.release.rereads else ()
        for row, change in rows:
            if row not in guessed:
                self._lowest.setdefault(row, change.replaces or change.version)
            if (row in guessed or not is_logged) and _can_be_marked(change):
                mark = view.generation + just_below(change.version)
                self.marks.setdefault(row, {})[mark] = TOMBSTONE

    def take_marks(self, rows: Mapping[bytes, Cells]) -> Garbage:
        """Take this writer's own out of the rows that were read back. They are pruned last."""
        for row in self.marks.keys() & rows.keys():
            for mark in self.marks[row].keys() & rows[row].keys():
                del rows[row][mark]
        return {row: list(marks) for row, marks in self.marks.items()}

    def has_predecessor(self, row: bytes, cells: Cells, floor: bytes) -> bool:
        """Say if the row's lowest cell counts, and is below all of this writer's changes."""
        if row not in self._lowest or type(floor) is not bytes:
            return False
        first = min(cells)
        is_accepted = first == floor or (first[RUN_FIRST_BYTE] and first > floor)
        return bool(is_accepted) and first < self._generation + self._lowest[row]

    def skips(self, row: bytes, cells: Cells, floor: bytes) -> bool:
        """Say if the row was the same before its changes, and at each version since."""
        if len(cells) < 2 or row not in self._lowest:
            return False
        if len(cells) == 2 and cells[max(cells)][:1] != PARTIAL and len(set(cells.values())) > 1:
            return False  # as for most real changes
        lowest, cells = self._generation + self._lowest[row], accepted(cells, floor)
        if not (lower := [stamp for stamp in cells if stamp < lowest]):
            return False
        values = set(cells.values())
        if any(value.startswith(PARTIAL) for value in values):
            return _patches_alter_nothing(cells, floor, since=max(lower))
        is_equal = len(values) == 1 and min(cells) >= floor_for(lowest, floor)
        return is_equal and (type(floor) is not ShardFloors or _is_one_log(cells))


def _patches_alter_nothing(cells: Cells, floor: bytes, since: bytes) -> bool:
    if type(floor) is ShardFloors or len(cells) > MOST_PATCHES:
        return False
    if any(value.startswith(CONDITIONAL) for value in cells.values()):
        return False
    # Patches stay for as long as they give a field. One that gives none is not yet built.
    first = min([since, *cells.keys() - in_use(cells, floor)])
    stages = ({s: v for s, v in cells.items() if s <= last} for last in cells if last >= first)
    return len({newest(stage, floor) for stage in stages}) == 1


def _can_be_marked(change: Change) -> bool:
    """A mark would hide a patch's base, or take the place of a dump's cell."""
    return change.value[:1] not in (TOMBSTONE, PARTIAL) and bool(change.version[RUN_FIRST_BYTE])


def _is_one_log(cells: Cells) -> bool:
    """A tombstone names no shard, so such rows have no marks, and only a log's cells will do."""
    changes = (stamp[STAMP.version] for stamp in cells if stamp[RUN_FIRST_BYTE])
    is_logged = all(split_version(version).run == AFTER_EVERY_RUN for version in changes)
    return is_logged and len(set(map(tag_of, cells))) == 1
