"""Notice changes that cannot belong to the job's log. They would be dropped as stale.

One sign is a change that is newer than all so far, and yet has a lower position: the log has
started again. Clocks are a little out of order anyway, so the closer the positions, the more time
it takes to be sure. The other sign is a second server.
"""

import time

import msgspec

from tidemill.formats.message import RowChange
from tidemill.model.change import Change, position_of
from tidemill.model.errors import InputError
from tidemill.model.times import AHEAD_MS, is_future, now_ms, time_text
from tidemill.state.layout import END_MARK, LOG_MARK
from tidemill.state.state import State
from tidemill.state.values import LogMark

SLACK_MS = {0: 3_600_000, 1: 60_000}
"""By how many binlog files lie between the two positions. More than these need no slack."""
REFRESH_S = 1


class Restarted(InputError):
    """Later messages would fail alike, so this is never a dead letter."""


class Restarts:
    """Looks at each change that one feed reads, and keeps the log's high mark in the store."""

    def __init__(self, state: State) -> None:
        self._state, notes = state, state.notes()
        self._high, self._snapshot, self._refresh_at = log_mark(state), LogMark(), 0.0
        cells = (cell.numbered(n) for cell in (LOG_MARK, END_MARK) for n in range(state.job.epoch))
        times = (mark.time_ms for cell in cells if (mark := cell.of(notes)))
        self._earlier_ms = max((each for each in times if not is_future(each)), default=-1)
        self._now, self._origin, self._server = now_ms(), tuple[object, ...](), ""

    def refresh(self) -> None:
        """Learn, now and then, of a new snapshot and of what other readers have seen."""
        self._now = now_ms()
        if time.monotonic() >= self._refresh_at:
            self._refresh_at = time.monotonic() + REFRESH_S
            self._snapshot = self._state.release().snapshot
            ours, theirs = self._high, log_mark(self._state)
            ours.servers = sorted({*ours.servers, *theirs.servers})

    def is_current(self, change: RowChange, made: Change) -> bool:
        """Say False for a change from an earlier epoch, which a snapshot has since replaced."""
        high, position = self._high, position_of(made.version)
        if self._state.job.position_kind == "time":
            if position[0] > self._now + AHEAD_MS:
                when = time_text(position[0])
                raise InputError(f"its time, {when}, is in the future: it would beat all others")
            high.position = max(high.position, position)
            return True
        time_ms = change.time_ms if type(change.time_ms) is int else None
        if time_ms is not None and time_ms <= self._earlier_ms:
            return False
        if change.op == "read":
            return True
        if (change.server, change.file) != self._origin:
            self._origin = change.server, change.file
            self._server = f"{change.server or ''} {str(change.file).rpartition('.')[0]}"
        server = self._server
        if time_ms is not None:
            for mark in high, self._snapshot:
                if position < mark.position and mark.time_ms:
                    slack = SLACK_MS.get(mark.position[0] - position[0], 0)
                    if time_ms > mark.time_ms + (slack if mark.server in ("", server) else 0):
                        self._stop(time_ms)
            if high.time_ms < time_ms <= self._now + AHEAD_MS:
                high.time_ms = time_ms
        if server not in high.servers:
            self._check_server(server, position < max(high.position, self._snapshot.position))
        if position > high.position:
            high.position, high.server = position, server
        return True

    def saving(self) -> LogMark | None:
        """Return what to `save` once the changes so far are written."""
        return msgspec.structs.replace(self._high) if any(self._high.position) else None

    def save(self, mark: LogMark | None) -> None:
        if mark:
            self._state.note(LOG_MARK.numbered(self._state.job.epoch), mark)

    def _check_server(self, server: str, is_lower: bool) -> None:
        """A replica's binlog holds changes of several servers, but has one name and one order."""
        id, _, binlog = server.partition(" ")
        known = [each.partition(" ") for each in self._high.servers]
        ids, binlogs = {each[0] for each in known} - {""}, {each[2] for each in known} - {""}
        if (binlog and binlogs - {binlog}) or (is_lower and id and ids and id not in ids):
            raise Restarted(
                f"this change is from {_named(server)}, but the job follows "
                f"{_named(self._high.server or self._high.servers[0])}. The positions of two logs "
                "cannot be compared: give each a job of its own. If this was a failover, set "
                f"`epoch: {self._state.job.epoch + 1}` in the job, and run `tidemill full`"
            )
        self._high.servers = [*self._high.servers, server]

    def _stop(self, time_ms: int) -> None:
        epoch = self._state.job.epoch
        # The next snapshot holds all up to now, so the next epoch can skip the old log's messages.
        self._state.note(
            END_MARK.numbered(epoch), LogMark(time_ms=min(time_ms, self._now + AHEAD_MS))
        )
        raise Restarted(
            "this change is newer than any before it, but its position is lower: the log has "
            f"started again, as after a failover. Set `epoch: {epoch + 1}` in the job, run "
            "`tidemill full` on a new snapshot, and stream again. If instead a position was "
            "mistyped, run `tidemill full --rewind` with the right one"
        )


def log_mark(state: State) -> LogMark:
    """Return how far the streams have followed this epoch's log."""
    rewinds = state.release().rewinds
    mark = state.noted(LOG_MARK.numbered(state.job.epoch))
    if not mark or mark.rewinds != rewinds:
        return LogMark(rewinds=rewinds)
    mark.time_ms = 0 if is_future(mark.time_ms) else mark.time_ms
    if mark.server and not mark.servers:  # as in format 1
        mark.servers = [mark.server]
    return mark


def _named(server: str) -> str:
    id, _, binlog = server.partition(" ")
    return " with ".join([f"server {id}"] * bool(id) + [f"the binlog {binlog}"] * bool(binlog))
