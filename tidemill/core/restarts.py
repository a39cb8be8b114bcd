"""Notice a log whose positions have started again. Its changes would be dropped as stale.

The sign is a change that is newer than all so far, and yet has a lower position. Clocks are a
little out of order anyway, so the closer the positions, the more time it takes to be sure.
"""

import msgspec

from tidemill.formats.message import RowChange
from tidemill.model.change import Change, Position, split_version
from tidemill.model.errors import InputError
from tidemill.model.times import now_ms
from tidemill.state.keys import Cell
from tidemill.state.layout import END_MARK, LOG_MARK, SNAPSHOT_MARK
from tidemill.state.state import State
from tidemill.state.values import LogMark

SLACK_MS = {0: 3_600_000, 1: 60_000}
"""By how many binlog files lie between the two positions. More than these need no slack."""
SNAPSHOT_SLACK_MS = 300_000  # for our clock against the database's


class Restarted(InputError):
    """Later messages would fail alike, so this is never a dead letter."""


class Restarts:
    def __init__(self, state: State) -> None:
        self._state, notes = state, state.notes()
        self._high, self._snapshot = _read(state, LOG_MARK), _read(state, SNAPSHOT_MARK)
        cells = (cell.numbered(n) for cell in (LOG_MARK, END_MARK) for n in range(state.job.epoch))
        self._earlier_ms = max((m.time_ms for cell in cells if (m := cell.of(notes))), default=-1)

    def is_current(self, change: RowChange, made: Change) -> bool:
        """Say False for a change from an earlier epoch, which a snapshot has since replaced."""
        if type(change.time_ms) is not int or self._state.job.position_kind == "time":
            return True
        if change.time_ms <= self._earlier_ms:
            return False
        if change.op == "read":
            return True
        high, position = self._high, split_version(made.version).position
        server = f"{change.server or ''} {str(change.file).rpartition('.')[0]}"
        for mark in high, self._snapshot:
            if position < mark.position:
                moved = mark.server not in ("", server)
                if change.time_ms > mark.time_ms + (
                    0 if moved else SLACK_MS.get(mark.position[0] - position[0], 0)
                ):
                    self._stop(change.time_ms)
        high.time_ms = max(high.time_ms, change.time_ms)
        if position > high.position:
            high.position, high.server = position, server
        return True

    def saving(self) -> LogMark | None:
        """Return what to `save` once the changes so far are written."""
        return msgspec.structs.replace(self._high) if self._high.time_ms else None

    def save(self, mark: LogMark | None) -> None:
        if mark:
            self._state.note(LOG_MARK.numbered(self._state.job.epoch), mark)

    def _stop(self, time_ms: int) -> None:
        epoch = self._state.job.epoch
        # The next snapshot holds all up to now, so the next epoch can skip the old log's messages.
        self._state.note(END_MARK.numbered(epoch), LogMark(time_ms=time_ms))
        raise Restarted(
            "this change is newer than any before it, but its position is lower: the log has "
            f"started again, as after a failover. Set `epoch: {epoch + 1}` in the job, run "
            "`tidemill full` on a new snapshot, and stream again"
        )


def note_snapshot(state: State, position: Position) -> None:
    """No change that happens from now on can rightly lie before the snapshot."""
    mark = LogMark(position, now_ms() + SNAPSHOT_SLACK_MS)
    state.note(SNAPSHOT_MARK.numbered(state.job.epoch), mark)


def snapshot_position(state: State) -> Position:
    return _read(state, SNAPSHOT_MARK).position


def _read(state: State, cell: Cell[LogMark]) -> LogMark:
    return state.noted(cell.numbered(state.job.epoch)) or LogMark()
