"""Keep one receiver equal to its table: empty its outbox, and fill it when that is owed."""

import logging
import time
from collections.abc import Collection, Iterator

from tidemill.core import filling
from tidemill.core.context import Context
from tidemill.core.delivery import PAGE_ROWS, Delivery
from tidemill.model.errors import ReceiverError
from tidemill.model.job import Route
from tidemill.state.layout import SENDING
from tidemill.state.outbox import of_shards
from tidemill.state.values import Fill

REST_S, BUSY_REST_S, CHECK_S = 0.1, 0.01, 3
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 8

log = logging.getLogger("tidemill")


class RowSender:
    """Workers divide the keys by shard, so that they seldom race. The one with shard 0 fills."""

    def __init__(self, context: Context, route: Route) -> None:
        self._delivery, self._state, self._route = Delivery(context, route), context.state, route
        self._fill: Fill | None = None
        self._filling: Iterator[None] | None = None
        self._pause_s, self._check_due = FIRST_PAUSE_S, 0.0
        self.trouble = ""

    def run(self, shards: Collection[int], end: int | None) -> Iterator[float | None]:
        """At the end of an input it tries once more. The command then waits for what is left."""
        try:
            is_busy = False
            self._check()
            for page in self._delivery.outbox.pages(PAGE_ROWS):
                if ours := of_shards(page, shards, self._state.job.shards):
                    self._delivery.send_page(ours)
                    is_busy = True
                self._check()
                yield None
            while 0 in shards and self._fill_a_page():
                is_busy = True
                yield None
                if not end:
                    break
            self.trouble, self._pause_s = "", FIRST_PAUSE_S
            yield BUSY_REST_S if is_busy else REST_S
        except ReceiverError as error:
            if str(error) != self.trouble:
                log.warning("%s; retrying", error)
            self.trouble, self._filling, self._check_due = str(error), None, 0.0
            yield self._pause_s
            self._pause_s = min(2 * self._pause_s, LONGEST_PAUSE_S)

    def close(self) -> None:
        self._delivery.close()

    def _check(self) -> None:
        if time.monotonic() >= self._check_due:
            self._delivery.outbox.next_round()
            if (fill := filling.prepare(self._delivery)) != self._fill:
                self._fill, self._filling = fill, None
            self._check_due = time.monotonic() + CHECK_S

    def _fill_a_page(self) -> bool:
        if not (self._fill and self._fill.is_owed) or self._is_left_to_a_dump():
            return False
        self._filling = self._filling or self._pass(self._fill)
        for _ in self._filling:
            return True
        return False

    def _is_left_to_a_dump(self) -> bool:
        command = SENDING.cell.of(self._state.row(SENDING.join(self._route.id)))
        return bool((command and command.is_alive) or self._state.release().unfinished)

    def _pass(self, fill: Fill) -> Iterator[None]:
        if self._state.release().fills[self._route.id] == fill:  # or a dump has done it
            filling.check_writers(self._state, self._route)
            if not fill.is_whole:
                yield from filling.sweep(self._delivery)
            yield from filling.send_range(self._delivery)
            filling.end(self._state, self._route, fill)
        self._check_due = 0.0
