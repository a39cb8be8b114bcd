"""Silences keep alerts from their receivers. The rule's table has them still, so parity holds."""

import hashlib
from collections.abc import Iterable

import msgspec

from tidemill.model.times import UNITS, now_ms
from tidemill.state.layout import SILENCE
from tidemill.state.state import State
from tidemill.state.values import Alert, Silence

KEPT_MS = UNITS["w"]
"""After its end, for a stream that is behind and has yet to raise the alerts of that time."""


def stored(state: State) -> list[Silence]:
    return [each for _, each in state.load(SILENCE)]


def current(state: State) -> list[Silence]:
    return [each for each in stored(state) if each.until > now_ms()]


def save(state: State, silence: Silence) -> None:
    """It replaces one with the same rule, key and start."""
    name = msgspec.json.encode([silence.rule, silence.key, silence.since])
    state.save(SILENCE, {SILENCE.join(hashlib.sha256(name).hexdigest()[:16]): silence})
    old = (row for row, each in state.load(SILENCE) if each.until < now_ms() - KEPT_MS)
    if rows := {row: [SILENCE.cell.name] for row in old}:
        state.delete(rows)


def covers(silences: Iterable[Silence], alert: Alert) -> bool:
    """Say if one of them holds now, or held at the alert's own time."""
    return any(
        each.rule == alert.rule
        and each.key.items() <= alert.key.items()
        and (now_ms() < each.until or each.since <= alert.end_ms < each.until)
        for each in silences
    )
