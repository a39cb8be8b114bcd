"""Alerts wait here, a copy for each receiver, until that receiver has taken them."""

from collections.abc import Collection, Iterable

from tidemill.state.layout import OUTBOX
from tidemill.state.state import State
from tidemill.state.values import Alert


def post(state: State, receivers: Iterable[str], alerts: Collection[Alert]) -> None:
    state.save(OUTBOX, {OUTBOX.join(r, a.end_ms, a.id): a for r in receivers for a in alerts})


def waiting(state: State, receiver: str) -> Iterable[tuple[bytes, Alert]]:
    """Oldest first."""
    return state.load(OUTBOX, receiver)
