"""Notice a log whose positions have started again. Its changes would be dropped as stale.

The sign is a change that is newer than all so far, and yet has a lower position. Clocks are a
little out of order anyway, so the closer the positions, the more time it takes to be sure.
"""

import time

import msgspec

from tidemill.errors import InputError
from tidemill.formats.event import Event
from tidemill.protocol.change import Position
from tidemill.protocol.state import State

SLACK_MS = {0: 3_600_000, 1: 60_000}
"""By how many binlog files lie between the two positions. More than these need no slack."""
SNAPSHOT_SLACK_MS = 300_000  # for our clock against the database's


class Mark(msgspec.Struct):
    """The highest position and the latest time that were seen in one epoch."""

    position: Position = (0, 0, 0)
    time_ms: int = 0
    server: str = ""


class Restarted(InputError):
    """Later messages would fail alike, so this is never a dead letter."""


class Restarts:
    def __init__(self, state: State) -> None:
        self._state, epoch = state, state.job.epoch
        self._high, self._snapshot = _read(state, f"log:{epoch}"), _read(state, f"snapshot:{epoch}")
        self._earlier_ms = max(
            (
                msgspec.json.decode(note, type=Mark).time_ms
                for name, note in state.notes(("log:", "end:")).items()
                if int(name[4:]) < epoch
            ),
            default=-1,
        )

    def is_current(self, event: Event, position: Position) -> bool:
        """Say False for a change from an earlier epoch, which a snapshot has since replaced."""
        if type(event.time_ms) is not int or self._state.job.versions == "time":
            return True
        if event.time_ms <= self._earlier_ms:
            return False
        if event.op == "read":
            return True
        high = self._high
        server = f"{event.server or ''} {str(event.file).rpartition('.')[0]}"
        for mark in high, self._snapshot:
            if position < mark.position:
                moved = mark.server not in ("", server)
                if event.time_ms > mark.time_ms + (
                    0 if moved else SLACK_MS.get(mark.position[0] - position[0], 0)
                ):
                    self._stop(event.time_ms)
        high.time_ms = max(high.time_ms, event.time_ms)
        if position > high.position:
            high.position, high.server = position, server
        return True

    def saving(self) -> bytes:
        """Return what to `save` once the changes so far are written."""
        return msgspec.json.encode(self._high) if self._high.time_ms else b""

    def save(self, mark: bytes) -> None:
        if mark:
            self._state.note(f"log:{self._state.job.epoch}", mark)

    def _stop(self, time_ms: int) -> None:
        epoch = self._state.job.epoch
        # The next snapshot holds all up to now, so the next epoch can skip the old log's messages.
        self._state.note(f"end:{epoch}", msgspec.json.encode(Mark(time_ms=time_ms)))
        raise Restarted(
            "this change is newer than any before it, but its position is lower: the log has "
            f"started again, as after a failover. Set `epoch: {epoch + 1}` in the job, run "
            "`tidemill full` on a new snapshot, and stream again"
        )


def note_snapshot(state: State, position: Position) -> None:
    """No change that happens from now on can rightly lie before the snapshot."""
    mark = Mark(position, int(time.time() * 1000) + SNAPSHOT_SLACK_MS)
    state.note(f"snapshot:{state.job.epoch}", msgspec.json.encode(mark))


def snapshot_position(state: State) -> Position:
    return _read(state, f"snapshot:{state.job.epoch}").position


def _read(state: State, name: str) -> Mark:
    return msgspec.json.decode(state.noted(name) or b"{}", type=Mark)
