"""Alerts wait here, a copy for each receiver, until that receiver has taken them."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import msgspec

from tidemill.protocol.state import State, prefix

CELL = b"alert"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 300
FAILURES_IN_A_ROW = 3
"""After so many, the receiver is probably down, and the rest wait too."""
LONGEST_REST_S = 30
"""Shorter than an alert's pause, so that a few which it always refuses cannot block the rest."""

log = logging.getLogger("tidemill")


class Alert(msgspec.Struct, frozen=True):
    id: str
    rule: str
    key: dict[str, Any]
    end_ms: int
    values: dict[str, Any]


def post(state: State, receivers: Iterable[str], alerts: Collection[Alert]) -> None:
    rows = {
        prefix(b"x", name) + max(0, each.end_ms).to_bytes(8) + each.id.encode(): {
            CELL: msgspec.json.encode(each)
        }
        for name in receivers
        for each in alerts
    }
    state.store.put(state.table, rows)


def waiting(state: State, receiver: str) -> Iterable[tuple[bytes, Alert]]:
    """Oldest first."""
    start = prefix(b"x", receiver)
    for page in state.store.pages(state.table, start, start + b"\xff", 100):
        for row, cells in page.items():
            yield row, msgspec.json.decode(cells[CELL], type=Alert)


class Sender:
    """Empties one receiver's part of the outbox."""

    def __init__(self, state: State, name: str, counts: Counter[str]) -> None:
        from tidemill.events.receivers import Receiver  # which imports much that tasks never need

        self._state, self._name, self._counts = state, name, counts
        self._receiver = Receiver(state.job.receivers[name], state.store)
        self._retries: dict[bytes, tuple[float, float]] = {}
        """For each alert that failed: its last pause, and when to try it again."""
        self._rest, self._rest_until = FIRST_PAUSE_S / 2, 0.0

    def send(self, shards: Collection[int]) -> Iterable[None]:
        state, failures = self._state, 0
        for row, alert in (
            waiting(state, self._name) if time.monotonic() >= self._rest_until else ()
        ):
            pause, due = self._retries.get(row, (FIRST_PAUSE_S / 2, 0))
            if int(alert.id, 16) % state.job.shards not in shards or time.monotonic() < due:
                continue
            if problem := self._receiver.send(alert):
                pause, failures = min(2 * pause, LONGEST_PAUSE_S), failures + 1
                self._retries[row] = pause, time.monotonic() + pause
                self._counts["sends failed"] += 1
                log.warning("%s did not take alert %s: %s", self._name, alert.id, problem)
                if failures == FAILURES_IN_A_ROW:
                    self._rest = min(2 * self._rest, LONGEST_REST_S)
                    self._rest_until = time.monotonic() + self._rest
                    return
            else:
                state.store.delete(state.table, {row: [CELL]})
                self._retries.pop(row, None)
                self._counts["sent"] += 1
                failures, self._rest = 0, FIRST_PAUSE_S / 2
            yield

    def close(self) -> None:
        self._receiver.close()
