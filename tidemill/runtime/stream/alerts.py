"""Empty the outbox: hand each alert to its receiver's sink, and try again until it is taken."""

import logging
import time
from collections.abc import Collection, Iterable
from functools import lru_cache

from tidemill.core.context import Context
from tidemill.core.sink import Sink, Update, open_receiver
from tidemill.model.settings import without_secrets
from tidemill.state import silences
from tidemill.state.heartbeat import fired_until, heartbeats
from tidemill.state.layout import OUTBOX
from tidemill.state.outbox import waiting
from tidemill.state.values import Alert

FIRST_PAUSE_S, LONGEST_PAUSE_S = 1, 300
FAILURES_IN_A_ROW = 3
"""After so many, the receiver is probably down, and the rest wait too."""
LONGEST_REST_S = 30
"""Shorter than an alert's pause, so that a few which it always refuses cannot block the rest."""

log = logging.getLogger("tidemill")


class AlertSender:
    """Empties one receiver's part of the outbox."""

    def __init__(self, context: Context, name: str) -> None:
        self._state, self._tuning, self._counts = context.state, context.tuning, context.counts
        self._name, self._spec = name, context.job.receivers[name]
        self._sink: Sink | None = None
        self._retries: dict[bytes, tuple[float, float]] = {}
        """For each alert that failed: its last pause, and when to try it again."""
        self._rest, self._rest_until = FIRST_PAUSE_S / 2, 0.0
        self._silences = lru_cache(1)(lambda second: silences.stored(self._state))
        self._fired = lru_cache(1)(lambda second: fired_until(heartbeats(self._state)) or 0)
        """Both are read once a second at most, and only while alerts wait."""
        self.trouble = ""

    def run(self, shards: Collection[int], end: int | None) -> Iterable[None]:
        if time.monotonic() < self._rest_until:
            return
        state, failures, is_clear = self._state, 0, True
        for row, alert in waiting(state, self._name):
            if int(alert.id, 16) % state.job.shards not in shards:
                continue
            pause, due = self._retries.get(row, (FIRST_PAUSE_S / 2, 0))
            if not end and alert.held_until and alert.held_until > self._fired(_second()):
                continue
            if alert.row and not state.store.get(alert.rule, [alert.row]):
                self._remove(row, "withdrawn")
            elif silences.covers(self._silences(_second()), alert):
                self._remove(row, "silenced")
            elif time.monotonic() < due:
                is_clear = False
            elif problem := self._send(alert):
                pause, failures, is_clear = min(2 * pause, LONGEST_PAUSE_S), failures + 1, False
                self._retries[row] = pause, time.monotonic() + pause
                self._counts["sends failed"] += 1
                self.trouble = f"the receiver {self._name}: it does not take alerts: {problem}"
                log.warning("%s did not take alert %s: %s", self._name, alert.id, problem)
                if failures == FAILURES_IN_A_ROW:
                    self._rest = min(2 * self._rest, LONGEST_REST_S)
                    self._rest_until = time.monotonic() + self._rest
                    return
            else:
                self._remove(row, "sent")
                failures, self._rest = 0, FIRST_PAUSE_S / 2
            yield
        if is_clear:
            self.trouble = ""

    def close(self) -> None:
        if self._sink:
            self._sink.close()

    def _remove(self, row: bytes, reason: str) -> None:
        self._state.delete({row: [OUTBOX.cell.name]})
        self._retries.pop(row, None)
        self._counts[reason] += 1

    def _send(self, alert: Alert) -> str | None:
        """Return what went wrong, if anything."""
        try:
            self._sink = self._sink or open_receiver(self._spec, self._state, self._tuning)
            self._sink.write([Update(alert.id.encode(), {"id": alert.id}, alert.record(), 0, {})])
        except Exception as error:
            return without_secrets(error, (self._spec.model_dump(), self._tuning.connectors))
        return None


def _second() -> int:
    return int(time.monotonic())
