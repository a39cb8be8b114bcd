"""How each receiver of rows stands, for `status`. It is all in the store: none is called."""

from collections.abc import Iterator
from itertools import islice

import msgspec

from tidemill.model.job import Route
from tidemill.model.times import now_ms
from tidemill.runtime.sending import rejection
from tidemill.state.layout import SENDING, UNSENT
from tidemill.state.letters import DeadLetters
from tidemill.state.outbox import KeyOutbox, oldest_ms
from tidemill.state.state import State

MOST_PAGES, PAGE_ROWS = 10, 1000


class ReceiverStatus(msgspec.Struct):
    table: str
    backlog: int
    """Keys in its outbox, counted up to 10,000."""
    lag_s: float
    """How long the oldest of those has waited."""
    is_filling: bool
    """It has yet to be compared with the whole table."""
    rejected: int
    problems: list[str]


def receiver_status(
    state: State, route: Route, has_worker: bool, max_lag_s: float
) -> ReceiverStatus:
    pages = islice(KeyOutbox(state, route.id).pages(PAGE_ROWS), MOST_PAGES)
    keys = [(key[UNSENT.row], oldest_ms(cells)) for page in pages for key, cells in page.items()]
    backlog, now = len({row for row, _ in keys}), now_ms()
    lag_s = max(0, now - min((since for _, since in keys), default=now)) / 1000
    release, letters = state.release(), list(DeadLetters(state).rejected(route.id))
    fill, command = release.fills.get(route.id), SENDING.cell.of(state.row(SENDING.join(route.id)))
    is_attended = bool(command and command.is_alive)
    is_owed, who = not fill or fill.is_owed, f"the receiver {route.receiver}"

    def problems() -> Iterator[str]:
        if command and command.error and (is_attended or (is_owed and not has_worker)):
            yield command.error
        if not (has_worker or is_attended or release.unfinished) and (backlog or is_owed):
            yield f"{who} lacks some rows, and nothing is sending them: start the stream"
        elif not (fill and fill.is_whole):
            yield f"{who} has yet to be filled"
        elif lag_s > max_lag_s:
            yield f"{who} is {lag_s:,.0f} s behind"
        if len(letters) > max((each.budget for each in letters), default=0):
            yield rejection(route.receiver, letters)

    return ReceiverStatus(route.table.name, backlog, lag_s, is_owed, len(letters), [*problems()])
