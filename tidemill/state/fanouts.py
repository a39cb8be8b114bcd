"""A change that reaches very many roots leaves a task in the store, and the stream goes on.

A set's row has a cell for each walk over its members that is owed. A walk that has begun is
finished, so that a row which keeps changing cannot starve the last roots. One new walk then serves
all that were asked for meanwhile.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tidemill.model.records import pack
from tidemill.state.heartbeat import peers
from tidemill.state.layout import FANOUT, OWED, TIMED_ROOT
from tidemill.state.mirror import Mirror
from tidemill.state.state import State
from tidemill.state.values import FanOut
from tidemill.state.walks import Cause, Detour, Walk, read_sets

PAGE_ROWS = 250
"""Small, so that other changes never wait long for the store."""


STUCK_S = 10
"""A walk that has not moved for this long is anyone's, even if its worker has a heartbeat."""

Owed = dict[bytes, FanOut]
"""The walks over one set, by their cells' names."""


def pending(state: State) -> dict[bytes, Owed]:
    return {
        row: {name: FANOUT.cell.decode(value) for name, value in sorted(cells.items())}
        for page in state.pages(FANOUT.start)
        for row, cells in page.items()
    }


def is_attended(state: State, owed: Owed, but: str | None = None) -> bool:
    """Say if a worker, other than `but`, is alive and getting on with these walks."""
    current = owed[_next(owed)]
    owner = current.owner.decode(errors="replace")
    return owner != but and current.touched > time.time() - STUCK_S and owner in peers(state)


class FanOuts:
    """Adds fan-outs, and works them off in pages by calling `build(source, roots)`."""

    def __init__(
        self, state: State, build: Callable[[str, Mapping[bytes, str]], None], worker: str = ""
    ) -> None:
        self._state, self._mirror, self._build, self._worker = state, Mirror(state), build, worker
        self.added = 0

    def add(self, source: str, detours: Iterable[Detour], since_ns: bytes = b"") -> None:
        """Leave sets for later. Those that a fan-out comes to have been owed since it was."""
        name, rows = OWED.join(since_ns or time.time_ns(), os.urandom(8)), {}
        for set_key, way, place, since in detours:
            owner, now = self._worker.encode(), time.time()
            owed = FanOut(source, place, b"", owner, now, [], set_key, way, since)
            walk = hashlib.sha256(pack((source, set_key, way)) + since).digest()[:16]
            rows[FANOUT.join(walk)] = {name: FANOUT.cell.encode(owed)}
        if rows:
            self._state.put(rows)
            self.added += len(rows)

    def add_roots(self, source: str, roots: Iterable[bytes]) -> None:
        """Have these roots built again, by whichever worker gets to them."""
        owed, name = FanOut(source, "", b"", b"", 0, list(roots)), OWED.join(time.time_ns(), 0)
        self._state.put({FANOUT.join(os.urandom(8)): {name: FANOUT.cell.encode(owed)}})
        self.added += 1

    def advance(self, rows: int = PAGE_ROWS) -> bool:
        """Build a page for each fan-out that no other worker is on. Say if there was any."""
        found = False
        for row, owed in pending(self._state).items():
            if not is_attended(self._state, owed, but=self._worker):
                self._step(row, owed, rows)
                found = True
        return found

    def finish(self, rows: int) -> None:
        """Do all that is owed now, whoever else is on it, and the fan-outs that this leaves."""
        chains = self._state.job.chains.values()
        longest = max((len(read.way or ()) for c in chains for read in c.reads), default=0)
        # Each hop of each layer may leave one more round. A live stream would add them for ever.
        for _ in range(max(1, longest) * len(self._state.job.levels)):
            if not (walks := pending(self._state)):
                return
            for row, owed in walks.items():
                while owed:
                    self._step(row, owed, rows)

    def _step(self, row: bytes, owed: Owed, rows: int) -> None:
        state = self._state
        current, done = owed[name := _next(owed)], []
        if not current.cursor:
            # A new name, or another worker's cursor could stand for changes that it came before.
            done, name = list(owed), OWED.join(name[OWED.since_ns], os.urandom(8))
        set_key, after = current.set_key or row[FANOUT.walk], current.cursor or current.since
        found = read_sets(state, [set_key], rows, after)
        keys = current.roots or [key for _, members in found for key in members]
        if current.source in state.job.chains:
            walk, cause = Walk(state, self._mirror, rows), Cause(b"", current.place)
            bare = [key[TIMED_ROOT.root] for key in keys] if current.since else keys
            roots = dict(walk.from_keys(dict.fromkeys(bare, cause), current.way))
            self.add(current.source, walk.left_out, name[OWED.since_ns])
            self._build(current.source, roots)
        if current.roots or len(keys) < rows:
            done.append(name)
        else:
            owed[name] = self._save(row, name, msgspec.structs.replace(current, cursor=keys[-1]))
        if done:
            state.prune({row: done})
        for each in done:
            owed.pop(each, None)

    def _save(self, row: bytes, name: bytes, owed: FanOut) -> FanOut:
        owed = msgspec.structs.replace(owed, owner=self._worker.encode(), touched=time.time())
        self._state.put({row: {name: FANOUT.cell.encode(owed)}})
        return owed


def _next(owed: Owed) -> bytes:
    return max(owed, key=lambda name: owed[name].cursor)
