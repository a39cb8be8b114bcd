"""A rule's alerts by time. Its table is in the order of keys, so the server keeps a list."""

import threading
import time
from concurrent.futures import Future
from itertools import islice
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from tidemill.model.records import Record
from tidemill.model.schemas import END
from tidemill.model.times import now_ms
from tidemill.operations.serve.service import Service
from tidemill.operations.serve.tables import TableReader
from tidemill.runtime.threads import in_background
from tidemill.state import recent
from tidemill.state.rows import SALT, RowCodec

MAX_LISTED, PAGE_ROWS, LISTINGS_KEPT = 200_000, 5000, 16
QUICK_S = 0.1
"""A list that takes no longer than this is made afresh for each request."""
RESTS_PER_SCAN = 10
"""So an open page keeps the store busy for a tenth of the time at most."""


class Listing(NamedTuple):
    ends: dict[bytes, int]
    """By row key."""
    time: int
    seconds: float


class AlertPage(msgspec.Struct):
    rows: list[Record]
    count: int
    counted: int
    """When the table was scanned. Of the alerts since then, the newest 100 are in."""
    is_whole: bool
    """If not, the scan ended at its limit: search by key."""


class Alerts:
    """A large table is scanned in the background, while requests get the list from before."""

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        self._listings: LRUCache[tuple[str, str], Listing] = LRUCache(LISTINGS_KEPT)
        self._scanning: Future[Listing] | None = None

    def page(
        self, rule: str, starts: str, times: tuple[int, int], offset: int, limit: int
    ) -> AlertPage:
        state = self._service.reach()
        table, listing = state.job.tables[rule], self._listing(rule, "")
        if starts and len(listing.ends) >= MAX_LISTED:
            listing = self._listing(rule, starts)
        newer = recent.ends(state, rule)
        gone = newer.keys() - state.store.get(rule, newer)
        prefix = TableReader(self._service, table).prefix(starts)
        salt = len(SALT % 0) if table.salt else 0
        found = [
            (-end, row)
            for row, end in (listing.ends | newer).items()
            if times[0] <= end <= times[1] and row.startswith(prefix, salt) and row not in gone
        ]
        keys = [row for _, row in sorted(found)[offset : offset + limit]]
        rows, codec = state.store.get(rule, keys), RowCodec(table, state)
        records = [codec.record(key, rows[key]) for key in keys if key in rows]
        return AlertPage(records, len(found), listing.time, len(listing.ends) < MAX_LISTED)

    def _listing(self, rule: str, starts: str) -> Listing:
        with self._lock:
            known = self._listings.get((rule, starts))
            is_due = known and now_ms() > known.time + 1000 * RESTS_PER_SCAN * known.seconds
            if known and known.seconds >= QUICK_S:
                if is_due and (not self._scanning or self._scanning.done()):
                    self._scanning = in_background(lambda: self._renew(rule, starts))
                return known
        return self._renew(rule, starts)

    def _renew(self, rule: str, starts: str) -> Listing:
        listing = self._scan(rule, starts)
        with self._lock:
            self._listings[rule, starts] = listing
        return listing

    def _scan(self, rule: str, starts: str) -> Listing:
        state, started, began = self._service.reach(), time.monotonic(), now_ms()
        table = state.job.tables[rule]
        rows = islice(
            TableReader(self._service, table).starting(starts, b"", PAGE_ROWS), MAX_LISTED
        )
        if table.key.fields[-1] == END:
            ends = {row: int(key.rpartition(b"|")[2]) for key, row, _ in rows}
        else:
            codec = RowCodec(table, state)
            ends = {row: codec.record(row, cells)[END] for _, row, cells in rows}
        return Listing(ends, began, time.monotonic() - started)
