"""The positions that Debezium gives wrongly or not at all, made up from the order of its messages.

The changes of one row share a partition, and so keep their order in it.
"""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from tidemill.formats.message import Row, RowChange
from tidemill.model.change import (
    BEFORE_MESSAGE,
    LAST_ROW,
    Change,
    Position,
    position_of,
    split_version,
)
from tidemill.model.upstreams import Upstream
from tidemill.state.cells import accepted, floor_for, tag_of
from tidemill.state.layout import MIRROR, STAMP
from tidemill.state.state import State
from tidemill.state.values import LogMark


class Partition:
    def __init__(self) -> None:
        self.last: Position = (0, 0, 0)
        self.events = 0
        """How many binlog offsets it has shown since the feed began."""
        self.rows: dict[tuple[str, bytes], tuple[int, Row | None]] = {}
        """At the last of those: each key's highest row number, and its latest value."""
        self.tombstones: list[Change] = []


class Ordering:
    """Gives one feed's Debezium messages their true positions."""

    def __init__(self, state: State, upstream: Upstream, mark: LogMark) -> None:
        self._state, self._upstream, self._mark = state, upstream, mark
        self._partitions: dict[str, Partition] = defaultdict(Partition)

    def placed(self, name: str, given: RowChange, made: list[Change]) -> list[Change]:
        """Return a message's changes with their true versions, after any tombstones before it."""
        partition, position = self._partitions[name], position_of(made[0].version)
        if given.is_tombstone:
            partition.tombstones += made
            return []
        if self._upstream.kind == "lsn":
            true = self._past_snapshot(given, position)
        elif self._upstream.kind == "binlog" and given.op != "read":
            true = self._within_event(partition, given, made[0], position)
        else:
            true = position
        if true != position:
            made = [self._at(change, true) for change in made]
        if partition.tombstones and given.op != "read":
            made = [*self._deletes(partition, true), *made]
        partition.last = true
        return made

    def leftovers(self) -> Iterator[Change]:
        """Yield the tombstones that end their partitions. No later change can have been applied."""
        for partition in self._partitions.values():
            yield from self._deletes(partition, None)

    def _deletes(self, partition: Partition, following: Position | None) -> list[Change]:
        """A tombstone has no position. It goes just before the message that follows it."""
        deletes = []
        for change in partition.tombstones:
            if change.key:  # otherwise it is the cascade of the one before
                at = following or _after(max(self._stored(change), default=(0, 0, 0)))
            deletes.append(self._at(change, max(at, _after(partition.last)), BEFORE_MESSAGE))
        partition.tombstones = []
        return deletes

    def _within_event(
        self, partition: Partition, given: RowChange, change: Change, at: Position
    ) -> Position:
        """The statements of a compressed transaction share an offset, and each counts rows anew."""
        if at[:2] != partition.last[:2]:
            partition.events, partition.rows = partition.events + 1, {}
        row, key = at[2], (change.source, change.key)
        if key in partition.rows:
            highest, latest = partition.rows[key]
            is_next = given.before == latest and given.after != latest
            row = highest + 1 if is_next and row <= highest else row
            partition.rows[key] = max(row, highest), given.after
        else:
            if partition.events == 1 and given.before:  # an earlier run may have ended within it
                row = max([row, *(p[2] + 1 for p in self._stored(change) if p[:2] == at[:2])])
            partition.rows[key] = row, given.after
        return at[0], at[1], row

    def _past_snapshot(self, given: RowChange, at: Position) -> Position:
        """A transaction that was open while Debezium took its snapshot has a lower LSN than it."""
        mark, time_ms = self._mark, given.time_ms if type(given.time_ms) is int else 0
        if given.op == "read":
            if at > mark.read:
                mark.read, mark.read_ms = at, time_ms
        elif at < mark.read and time_ms >= mark.read_ms > 0:
            return 0, mark.read[1], max(0, LAST_ROW - (mark.read[1] - at[1]))
        return at

    def _stored(self, change: Change) -> list[Position]:
        """Return the positions of what the mirror holds for this key, and of its floor."""
        floor, ours = self._state.floors()[change.source], STAMP.join(0, change.version)
        cells = accepted(self._state.row(MIRROR.join(change.source, change.key)), floor)
        stamps = filter(None, [*cells, floor_for(ours, floor)])
        versions = (stamp[STAMP.version] for stamp in stamps if tag_of(stamp) == tag_of(ours))
        return [
            at for epoch, at, _ in map(split_version, versions) if epoch == self._upstream.epoch
        ]

    def _at(self, change: Change, position: Position, *run: int) -> Change:
        source = self._state.job.sources[change.source]
        return replace(change, version=self._upstream.version(source, position, *run))


def _after(at: Position) -> Position:
    return (at[0], at[1], at[2] + 1) if at[2] < LAST_ROW else (at[0], at[1] + 1, 0)
