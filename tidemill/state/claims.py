"""Claims: how a builder learns which rows an earlier build gave, and it no longer does."""

from collections.abc import Callable, Iterable, Mapping

from tidemill.state.layout import TICKETED
from tidemill.state.state import Garbage, State


def claim(
    state: State,
    claims: Mapping[bytes, bytes],
    ticket: int,
    keys_of: Callable[[bytes], Iterable[bytes]],
) -> tuple[dict[bytes, set[bytes]], Garbage]:
    """Store each row's claim under a ticket, before writing the keys that it stands for.

    Of two builders that race, at least one then sees the other's claim. Returns, by row, the keys
    that the newest claim has given up. Also returns the older claims, to prune once those are gone.
    """
    ours, given_up, outdated = TICKETED.join(b"", ticket), {}, {}
    state.put({row: {ours: value} for row, value in claims.items()})
    for row, cells in state.get(claims).items():
        if cells.keys() != {ours}:
            claimed = {key for value in (claims[row], *cells.values()) for key in keys_of(value)}
            given_up[row] = claimed.difference(keys_of(cells[max(cells)]))
            outdated[row] = [name for name in cells if name < ours]
    return given_up, outdated


def claim_late(state: State, claims: Mapping[bytes, bytes], ticket: int) -> None:
    """Store claims again, which others may have pruned before their keys were written.

    Tickets are even, so the odd one below gives a name that no pruner has seen.
    """
    state.put({row: {TICKETED.join(b"", ticket - 1): value} for row, value in claims.items()})
