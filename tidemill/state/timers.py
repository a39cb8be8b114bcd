"""Work that is due when the watermark passes a time. A timer is set first and deleted last.

Each setting makes a row of its own, so that firing one timer never deletes a later one unseen.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tidemill.model.times import is_future
from tidemill.state.keys import after
from tidemill.state.layout import TIMER
from tidemill.state.state import State
from tidemill.stores import Cells


class Timer(NamedTuple):
    row: bytes
    due: int
    quiet_until: int
    """Above zero if a replay set it: the time up to which it raises alerts without sending."""
    cells: list[bytes]
    """Each begins with the number of a shard."""


class Timers:
    """Those of one variable, rule or fold."""

    def __init__(self, state: State, name: str) -> None:
        self._state, self._name = state, name

    def rows(self, cells: Mapping[int, Collection[bytes]], quiet_until: int) -> dict[bytes, Cells]:
        # Nothing is firing one that lies far ahead, so each dump may set that very row again.
        near, far = (quiet_until, os.urandom(8)), (min(quiet_until, 1), bytes(8))
        rows = {
            due: TIMER.join(self._name, due, *(far if is_future(due) else near)) for due in cells
        }
        return {row: dict.fromkeys(cells[due], b"") for due, row in rows.items()}

    def set(self, cells: Mapping[int, Collection[bytes]], quiet_until: int) -> None:
        self._state.put(self.rows(cells, quiet_until))

    def due(self, since: int, until: int, size: int = 1000) -> Iterator[list[Timer]]:
        for page in self._state.pages(self._at(since), self._at(until + 1), size):
            yield [
                Timer(row, _due(row), int.from_bytes(row[TIMER.quiet_until]), list(cells))
                for row, cells in page.items()
            ]

    def first(self) -> int | None:
        rows = self._state.scan(self._at(0), after(TIMER.join(self._name)), 1)
        return _due(min(rows)) if rows else None

    def delete(self, timers: Collection[Timer]) -> None:
        self._state.delete({timer.row: timer.cells for timer in timers})

    def _at(self, due: int) -> bytes:
        return TIMER.join(self._name, due)


def _due(row: bytes) -> int:
    return int.from_bytes(row[TIMER.due])


def oldest_timer(state: State) -> int | None:
    found = (Timers(state, name).first() for name in state.job.timed)
    return min((due for due in found if due is not None), default=None)
