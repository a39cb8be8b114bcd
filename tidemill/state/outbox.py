"""What receivers have yet to take: alerts, and the keys of rows that may have changed."""

import os
import time
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping

from tidemill.model.times import now_ms
from tidemill.state.keys import after
from tidemill.state.layout import OUTBOX, OWED, ROUND, UNSENT
from tidemill.state.state import State
from tidemill.state.values import Alert, Round
from tidemill.stores import Cells

ROUND_MS = 15_000


def post(state: State, receivers: Iterable[str], alerts: Collection[Alert]) -> None:
    state.save(OUTBOX, {OUTBOX.join(r, a.end_ms, a.id): a for r in receivers for a in alerts})


def waiting(state: State, receiver: str) -> Iterable[tuple[bytes, Alert]]:
    """Oldest first."""
    return state.load(OUTBOX, receiver)


def oldest_ms(cells: Cells) -> int:
    """Return since when a key has been in an outbox."""
    return int.from_bytes(min(cells)[OWED.since_ns]) // 1_000_000


def of_shards(page: Mapping[bytes, Cells], shards: Collection[int], of: int) -> dict[bytes, Cells]:
    return {key: c for key, c in page.items() if zlib.crc32(key[UNSENT.row]) % of in shards}


class KeyOutbox:
    """One route's keys. Each addition is a cell of its own, so a sender removes only what it saw.

    HBase steps over each deleted cell until it compacts, so a queue in one range of keys would get
    ever slower to scan. So keys go into numbered rounds, of which only the last two are scanned. A
    new round begins only when the older of those is empty, so a backlog has a key twice at most.
    """

    def __init__(self, state: State, route: str) -> None:
        self._state, self._route = state, route
        self._round: Round | None = None

    def add(self, rows: Collection[bytes]) -> None:
        """Call it after the rows are written."""
        if not rows:
            return
        state, round = self._state, self._round or self._read_round()
        outdated: dict[bytes, list[bytes]] = {}
        name = OWED.join(time.time_ns(), os.urandom(8))
        while True:
            start = UNSENT.join(self._route, round.number)
            keys = [start + row for row in rows]
            if now_ms() > round.since + 2 * ROUND_MS:
                # There is a backlog, so collapse repeats. The oldest stays, to tell the lag.
                outdated |= {key: sorted(cells)[1:] for key, cells in state.get(keys).items()}
            state.put({key: {name: b""} for key in keys})
            used, round = round, self._read_round()
            if used == round:
                break
            outdated |= {key: [*outdated.get(key, ()), name] for key in keys}  # it may be closed
        if outdated := {key: names for key, names in outdated.items() if names}:
            state.delete(outdated)

    def pages(self, size: int) -> Iterator[dict[bytes, Cells]]:
        start = UNSENT.join(self._route, (self._round or self._read_round()).number - 1)
        return self._state.pages(start, after(UNSENT.join(self._route)), size)

    def remove(self, page: Mapping[bytes, Cells]) -> None:
        self._state.delete(page)

    def next_round(self) -> None:
        """Begin one if it is due, and may be."""
        state, round = self._state, self._read_round()
        older = UNSENT.join(self._route, round.number - 1), UNSENT.join(self._route, round.number)
        if now_ms() > round.since + ROUND_MS and not state.scan(*older, 1):
            old = ROUND.cell.encode(round) if round.number else None
            new = ROUND.cell.encode(Round(round.number + 1, now_ms()))
            state.store.swap(state.table, ROUND.join(self._route), ROUND.cell.name, old, new)

    def _read_round(self) -> Round:
        self._round = ROUND.cell.of(self._state.row(ROUND.join(self._route))) or Round()
        return self._round
