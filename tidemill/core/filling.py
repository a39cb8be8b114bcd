"""Make a whole receiver equal to its table: when it is new, has lost rows, or after a dump.

A fill goes through every key, and sends only what differs from the digests. So one that is cut
short loses little by starting again.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from tidemill.core.delivery import PAGE_ROWS, Delivery, sent_rows
from tidemill.model.errors import ReceiverError
from tidemill.model.job import Route
from tidemill.model.records import Record
from tidemill.state.fills import with_fills
from tidemill.state.heartbeat import DUMP, heartbeats
from tidemill.state.state import State
from tidemill.state.values import Fill, Release

MOST_EXTRA_ROWS = 100_000
Held = dict[bytes, Record | None]


def prepare(delivery: Delivery, allow_extra_rows: bool = False) -> Fill:
    """Make the receiver if it is missing, and return how it stands.

    One that is new, is in another place than before, or has lost its rows, is owed a fill.
    """
    state, id = delivery.state, delivery.route.id
    known = state.view().release.fills.get(id)
    delivery.recover()
    if not (known or allow_extra_rows):  # before `prepare`, which may add columns to it
        _refuse_extra_rows(delivery, None)
    with delivery.sink() as sink:
        identity = sink.prepare()
    if known and known.identity == identity and delivery.probe(known):
        return known
    if known and known.identity != identity and not allow_extra_rows:
        _refuse_extra_rows(delivery, known)
    new = Fill(identity, state.ticket())

    def renew(release: Release) -> Release:
        if release.fills.get(id) != known:  # another sender was first
            return release
        return with_fills(release, {id: replace(new, turn=known.turn + 1 if known else 0)})

    return state.update(renew).fills[id]


def check_writers(state: State, route: Route) -> None:
    """Rows that a worker writes behind a fill would be missed, unless it knows the receiver."""
    for worker in heartbeats(state):
        if worker.is_alive and worker.id != DUMP and route.id not in worker.routes:
            raise ReceiverError(
                f"the receiver {route.receiver} waits for worker {worker.id} on {worker.host}, "
                "whose version of the job lacks it"
            )


def sweep(delivery: Delivery) -> Iterator[None]:
    """Remove the rows that it has and the table lacks, as after it was restored from a backup."""
    for page in held_pages(delivery):
        if ids := _extra_ids(delivery, page):
            delivery.mend(ids)
        yield


def send_range(delivery: Delivery, start: bytes = b"", stop: bytes | None = None) -> Iterator[None]:
    """Send the deletes, and then the changed rows, of a range of keys. Yields after each page."""
    store, table = delivery.state.store, delivery.route.table.name
    for rows in sent_rows(delivery.state, delivery.route, start, stop):
        if gone := rows - store.get(table, rows).keys():
            delivery.send(gone)
        yield
    while last := delivery.send_next(start, stop):
        start = last + b"\0"
        yield


def end(state: State, route: Route, fill: Fill) -> None:
    """Record a whole pass, unless something has happened since it began that needs another."""

    def ended(release: Release) -> Release:
        if release.fills[route.id] != fill:
            return release
        return with_fills(release, {route.id: replace(fill, is_owed=False, is_whole=True)})

    state.update(ended)


def held_pages(delivery: Delivery) -> Iterator[Held]:
    """Yield all that the receiver has, by id. A later page overrides an earlier."""
    with delivery.sink() as sink:
        held = sink.held() or iter(())
    while True:
        with delivery.sink():
            page = dict(islice(held, PAGE_ROWS))
        if not page:
            return
        yield page


def _extra_ids(delivery: Delivery, page: Held) -> set[bytes]:
    rows = {id: delivery.codec.row_of(id) for id, record in page.items() if record is not None}
    found = delivery.state.store.get(delivery.route.table.name, [*filter(None, rows.values())])
    return {id for id, row in rows.items() if row not in found}


def _refuse_extra_rows(delivery: Delivery, known: Fill | None) -> None:
    """A mistake in a URL, or in its variables, must not empty someone else's index or table."""
    extra: set[bytes] = set()
    for page in held_pages(delivery):
        extra -= page.keys()
        extra |= _extra_ids(delivery, page)
        if len(extra) > MOST_EXTRA_ROWS:
            break
    route = delivery.route
    extra -= delivery.sent_ids(extra)  # whose deletes are on their way
    is_unclaimed = delivery.state.release().fills.get(route.id) == known  # by another sender
    if extra and is_unclaimed:
        example = min(extra).decode(errors="backslashreplace")
        raise ReceiverError(
            f"the receiver {route.receiver} has rows that this store never sent and "
            f"{route.table.name} lacks, such as {example!r}. If it is the right place, `tidemill "
            "verify --repair` removes them, and sends the table",
            is_lasting=True,
        )
