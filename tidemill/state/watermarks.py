"""How far each partition of each input has been written. The least of them closes windows."""

from collections.abc import Collection, Iterable, Mapping

from tidemill.model.times import now_ms
from tidemill.state.heartbeat import heartbeats
from tidemill.state.layout import WATERMARK
from tidemill.state.state import State
from tidemill.state.values import Watermark

GRACE_MS = 30_000
"""How long a stopped input's watermark still counts, so that a restart closes no window early."""


class Watermarks:
    def __init__(self, state: State) -> None:
        self._state = state
        self._row = WATERMARK.join(state.reader_id())

    def hold(self, input: str, partitions: Iterable[str]) -> None:
        """Keep the clock from passing partitions that no reader has got to yet."""
        known = {mark.partition for mark in self.marks() if mark.input == input}
        self.save(input, dict.fromkeys(set(partitions) - known, 0), ())

    def save(self, input: str, times: Mapping[str, int], sources: Collection[str]) -> None:
        marks = [
            Watermark(input, name, time, now_ms(), sorted(sources)) for name, time in times.items()
        ]
        if marks:
            self._state.put({self._row: {_name(m): WATERMARK.cell.encode(m) for m in marks}})

    def release(self, input: str) -> None:
        if ours := [_name(mark) for mark in self.marks() if mark.input == input]:
            self._state.delete({self._row: ours})

    def marks(self) -> list[Watermark]:
        return list(map(WATERMARK.cell.decode, self._state.row(self._row).values()))

    def slowest_live(self) -> int | None:
        """Return the least time that a running or a paused stream has reached, if any."""
        beating = {each.input for each in heartbeats(self._state) if each.is_beating}
        return min((m.time for m in self.marks() if m.time and m.input in beating), default=None)

    def slowest(self) -> Watermark | None:
        """A stopped input holds the clock back, unless a running one now carries its sources."""
        marks, recent = self.marks(), now_ms() - GRACE_MS
        running = {mark.input for mark in marks if mark.seen > recent}
        if any(mark.input not in running for mark in marks):
            # A reader in a long batch saves no mark, but it still has a heartbeat.
            beating = {each.input for each in heartbeats(self._state) if each.is_alive}
            running |= {mark.input for mark in marks} & beating
        carried = {name for mark in marks if mark.input in running for name in mark.sources}
        needed = running | {m.input for m in marks if not running or set(m.sources) - carried}
        return min((m for m in marks if m.input in needed), key=lambda m: m.time, default=None)


def _name(mark: Watermark) -> bytes:
    return f"{mark.input} {mark.partition}".encode()
