"""The background jobs that change tables as the watermark moves."""

from collections.abc import Collection, Iterator

from tidemill.core.events import expiry
from tidemill.core.events.firing import Firing
from tidemill.core.events.intake import keeps
from tidemill.core.writer import Writer
from tidemill.state.timers import oldest_timer
from tidemill.state.values import Heartbeat
from tidemill.state.watermarks import Watermarks


class Timekeeper:
    def __init__(self, writer: Writer, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._writer, self._state = writer, writer.state
        self._firing, self._watermarks = Firing(writer), Watermarks(writer.state)

    def fire(self, shards: Collection[int], end: int | None) -> Iterator[None]:
        if (progress := self._reached(end)) is not None:
            yield from (self._firing.fire if end else self._firing.tick)(progress, shards)
            self._heartbeat.fired_until = max(self._heartbeat.fired_until, progress)

    def expire(self, shards: Collection[int], end: int | None) -> Iterator[None]:
        state = self._state
        if 0 in shards and keeps(state.job) and (progress := self._reached(end)) is not None:
            expiry.advance(state, min(progress, oldest_timer(state) or progress))
            yield from expiry.catch_up(self._writer)

    def _reached(self, end: int | None) -> int | None:
        slowest = self._watermarks.slowest()
        return min(slowest.time, end or slowest.time) if slowest else end
