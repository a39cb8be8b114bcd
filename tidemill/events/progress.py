"""How far each partition of each input has been written. The least of them drives the clock."""

from collections.abc import Collection, Iterable, Mapping

import msgspec

from tidemill.protocol.state import State
from tidemill.times import now_ms
from tidemill.watch.pulse import pulses

STALE_MS = 30_000


class Mark(msgspec.Struct, frozen=True):
    input: str
    partition: str
    time: int
    """All that arrived before this is written."""
    seen: int
    sources: list[str]
    """Those that the input has been seen to carry."""


class Progress:
    def __init__(self, state: State) -> None:
        self._state = state
        self._store, self._table = state.store, state.table
        self._row = b"progress/" + state.reader_id().encode()

    def hold(self, input: str, partitions: Iterable[str]) -> None:
        """Keep the clock from passing partitions that no reader has got to yet."""
        known = {mark.partition for mark in self.marks() if mark.input == input}
        self.save(input, dict.fromkeys(set(partitions) - known, 0), ())

    def save(self, input: str, times: Mapping[str, int], sources: Collection[str]) -> None:
        marks = [Mark(input, name, time, now_ms(), sorted(sources)) for name, time in times.items()]
        if marks:
            self._store.put(self._table, {self._row: {_name(m): _encode(m) for m in marks}})

    def release(self, input: str) -> None:
        if ours := [_name(mark) for mark in self.marks() if mark.input == input]:
            self._store.delete(self._table, {self._row: ours})

    def marks(self) -> list[Mark]:
        cells = self._store.get(self._table, [self._row]).get(self._row, {})
        return [msgspec.json.decode(value, type=Mark) for value in cells.values()]

    def slowest(self) -> Mark | None:
        """A stopped input holds the clock back, unless a running one now carries its sources."""
        marks, recent = self.marks(), now_ms() - STALE_MS
        running = {mark.input for mark in marks if mark.seen > recent}
        if any(mark.input not in running for mark in marks):
            # A reader in a long batch saves no mark, but its heart still beats.
            beating = {pulse.input for pulse in pulses(self._state) if pulse.is_alive}
            running |= {mark.input for mark in marks} & beating
        carried = {name for mark in marks if mark.input in running for name in mark.sources}
        needed = running | {m.input for m in marks if not running or set(m.sources) - carried}
        return min((m for m in marks if m.input in needed), key=lambda m: m.time, default=None)


def _name(mark: Mark) -> bytes:
    return f"{mark.input} {mark.partition}".encode()


_encode = msgspec.json.encode
