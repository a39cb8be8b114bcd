"""A ticket is good for one lease, since tombstones are kept only that long.

A worker can be suspended just after it has looked at the clock, so no check before a write is
enough. It checks again after writing, and if it finds that it was late, has the work done again.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tidemill.core.context import Context
from tidemill.model.errors import TakenOver

LEASE_ATTEMPTS = 3
"""Work that outlasts this many in a row never fits in one."""


class Lease:
    """Takes a ticket from the store, and knows for how long writes under it are safe."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._expiry = time.time() + context.tuning.lease_s
        self.ticket = context.state.ticket()

    @property
    def is_over(self) -> bool:
        """By this machine's clock alone, which costs no call."""
        return time.time() >= self._expiry

    @contextmanager
    def redo_if_lapsed(self, do_again: Callable[[], None]) -> Iterator[None]:
        """Write within the block. If the lease has not lasted to its end, call `do_again`."""
        try:
            yield
        except TakenOver:
            if self._has_lapsed():
                do_again()
            raise
        if self._has_lapsed():
            do_again()

    def _has_lapsed(self) -> bool:
        """Tombstones of our own are removed by their tickets, which another clock may push on."""
        state, last = self._context.state, self.ticket + self._context.tuning.lease_ms
        return self.is_over or (
            not state.job.is_flat and state.store.last_ticket(state.table) > last
        )
