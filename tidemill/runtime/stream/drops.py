"""Notices a stream that keeps up with its input, and yet drops all that it reads."""

from collections import Counter

from tidemill.core.meter import labelled
from tidemill.core.restarts import log_mark
from tidemill.model.times import AHEAD_MS, UNITS, now_ms
from tidemill.model.upstreams import Upstream
from tidemill.state.state import State
from tidemill.state.values import SnapshotMark

REMEMBERED_MS = 600_000
"""On a quiet input nothing may come to clear an alarm."""
CURRENT_MS = 10_000
LEAST_LOST = 10
"""A few expired or bad records in a row are no cause for alarm."""


class Drops:
    """One worker's, updated with each heartbeat.

    A stream that is catching up rightly drops much, so only what it reads while current counts.
    """

    def __init__(self, state: State, upstream: Upstream) -> None:
        self._upstream = upstream
        self._state, self._counts, self._is_current = state, Counter[str](), False
        self._snapshot = self._last_snapshot()
        self._passed: SnapshotMark | None = None
        """The last snapshot that a change is known to lie beyond."""
        self.latest_ms = 0
        """When upstream made the last change that was read. The reader sets it."""
        self._lost = 0
        self._alarms: dict[str, tuple[str, int]] = {}

    def update(self, reached: int, counts: Counter[str]) -> str:
        """Take the time up to which the input is written, and the counts. Return any alarm."""
        new, self._counts = counts - self._counts, counts
        if sum(new[f"from:{name}"] for name in self._state.job.captured) > new["stale"]:
            self._passed = self._snapshot  # as it was read before these changes were
            self._alarms.pop("stale", None)
        self._snapshot = self._last_snapshot()
        if self._is_current and new["stale"] and self._is_suspect():
            at = self._upstream.describe(self._snapshot.position)
            remedy = "If that position is wrong, run `tidemill full --rewind` with the right one"
            self._alarms["stale"] = (
                f"its changes are older than the snapshot ({at}). {remedy}",
                now_ms(),
            )
        if new["changes"] > new["expired"]:
            self._lost = 0
            self._alarms.pop("lost", None)
        elif reason := self._why_lost(new):
            self._alarms["lost"] = reason, now_ms()
        self._is_current = reached > now_ms() - CURRENT_MS
        return next((why for why, at in self._alarms.values() if now_ms() < at + REMEMBERED_MS), "")

    def _last_snapshot(self) -> SnapshotMark:
        release, upstream = self._state.release(), self._upstream
        sources = self._state.job.captured_by(upstream.name)
        marks = (release.snapshot_of(source, upstream) for source in sources)
        return max(marks, key=lambda mark: mark.time_ms, default=SnapshotMark())

    def _is_suspect(self) -> bool:
        """A change that was made shortly before the dump began has just been slow to come."""
        began = self._snapshot.time_ms - AHEAD_MS
        is_slow = began - UNITS["d"] < self.latest_ms <= began + 1000
        return self._passed != self._snapshot and not is_slow

    def _why_lost(self, new: Counter[str]) -> str:
        if self._is_current and (lost := new["expired"] + new["rejected"]):
            self._lost += lost
            why = "its events are older than `keep`" if new["expired"] else "all are dead letters"
            return why if self._lost >= LEAST_LOST else ""
        others = sorted(labelled(self._counts, "other"))
        if new["skipped"] and others and not self._counts["changes"]:
            is_known = any(log_mark(self._state, self._upstream).position)  # ours may just be quiet
            return "" if is_known else f"it has only tables that the job lacks, such as {others[0]}"
        return ""
