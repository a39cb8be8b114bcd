"""Floating thresholds: for one key or for all, each from a time on."""

from collections.abc import Callable, Collection

from tidemill.model.job import Rule
from tidemill.state.layout import THRESHOLD
from tidemill.state.state import State

ALL_KEYS = b""


def read(state: State, rule: Rule, keys: Collection[bytes]) -> Callable[[bytes, int], float | None]:
    """Return the function that gives the threshold of one of these keys at a time."""
    start = THRESHOLD.join(rule.name)
    rows = state.get([start + key for key in {*keys, ALL_KEYS}])

    def at(key: bytes, time: int) -> float | None:
        for cells in rows.get(start + key, {}), rows.get(start + ALL_KEYS, {}):
            since = max((name for name in cells if int.from_bytes(name) <= time), default=None)
            if since and cells[since]:
                return float(cells[since])
        return rule.options.threshold

    return at
