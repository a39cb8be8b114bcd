"""A change that reaches very many roots leaves a task in the store, and the stream goes on.

A link's row has a cell for each pass over its roots that is owed. A pass that has begun is
finished, so that a row which keeps changing cannot starve the last roots. One new pass then serves
all that were asked for meanwhile.
"""

import os
import time
from collections.abc import Callable, Mapping

import msgspec

from tidemill.protocol.state import State

START, STOP = b"f/", b"f0"
PAGE_ROWS = 250
"""Small, so that other changes never wait long for the store."""
ABANDONED_S = 10
_PROCESS = os.urandom(8)


class Pass(msgspec.Struct, frozen=True):
    source: str
    place: str
    cursor: bytes
    """The roots up to this one are built."""
    owner: bytes
    touched: float


Owed = dict[bytes, Pass]
"""Each name begins with the time of the oldest change that the pass serves."""
_decode = msgspec.msgpack.Decoder(Pass).decode


def pending(state: State) -> dict[bytes, Owed]:
    return {
        row: {name: _decode(value) for name, value in sorted(cells.items())}
        for page in state.store.pages(state.table, START, STOP)
        for row, cells in page.items()
    }


class FanOuts:
    def __init__(self, state: State, build: Callable[[str, Mapping[bytes, str]], None]) -> None:
        self._state, self._build = state, build
        self.added = 0

    def add(self, link: bytes, source: str, place: str) -> None:
        self._save(START + link, time.time_ns().to_bytes(8) + os.urandom(8), source, place, b"")
        self.added += 1

    def advance(self, rows: int = PAGE_ROWS) -> bool:
        """Build a page for each fan-out that no other worker is on. Say if there was any."""
        recent, found = time.time() - ABANDONED_S, False
        for row, owed in pending(self._state).items():
            if (current := owed[_next(owed)]).owner == _PROCESS or current.touched < recent:
                self._step(row, owed, rows)
                found = True
        return found

    def finish(self, rows: int) -> None:
        """Do all that is owed now, whoever else is on it."""
        for row, owed in pending(self._state).items():
            while owed:
                self._step(row, owed, rows)

    def _step(self, row: bytes, owed: Owed, rows: int) -> None:
        state = self._state
        current, done = owed[name := _next(owed)], []
        if not current.cursor:
            # A new name, or another worker's cursor could stand for changes that it came before.
            done, name = list(owed), name[:8] + os.urandom(8)
        found = state.store.members(state.sets, [row.removeprefix(START)], rows, current.cursor)
        roots = [root for _, members in found for root in members]
        if current.source in state.job.chains:
            self._build(current.source, dict.fromkeys(roots, current.place))
        if len(roots) < rows:
            done.append(name)
        else:
            owed[name] = self._save(row, name, current.source, current.place, roots[-1])
        if done:
            state.store.delete(state.table, {row: done})
        for each in done:
            owed.pop(each, None)

    def _save(self, row: bytes, name: bytes, source: str, place: str, cursor: bytes) -> Pass:
        owed = Pass(source, place, cursor, _PROCESS, time.time())
        self._state.store.put(self._state.table, {row: {name: msgspec.msgpack.encode(owed)}})
        return owed


def _next(owed: Owed) -> bytes:
    return max(owed, key=lambda name: owed[name].cursor)
