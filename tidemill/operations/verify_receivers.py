"""Compare what a receiver holds with its table, and mend it."""

import hashlib
import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from decimal import Decimal
from typing import Any

import msgspec

from tidemill.core import filling
from tidemill.core.context import Context
from tidemill.core.delivery import PAGE_ROWS, Delivery
from tidemill.model.errors import DamagedRow, Stopped
from tidemill.model.job import Route
from tidemill.model.schemas import Table
from tidemill.model.times import now_ms
from tidemill.model.types import EXACT, TYPES, Type, to_json
from tidemill.runtime.driver import Driver
from tidemill.state.heartbeat import peers
from tidemill.state.outbox import oldest_ms
from tidemill.state.values import Difference, Fill
from tidemill.stores import Cells, Store, open_store

LOOKS, PATIENCE_S = 3, 30
FOUND = b"difference"

log = logging.getLogger("tidemill")


def verify_receiver(
    driver: Driver, route: Route, repair: bool, report: Callable[[Difference, bool], None]
) -> Counter[str]:
    context = Context(driver.state.job, driver.state.store, driver.tuning)
    with (
        closing(Delivery(context, route)) as delivery,
        tempfile.TemporaryDirectory(prefix="tidemill-") as folder,
        open_store(folder) as scratch,
    ):
        with delivery.sink() as sink:
            if sink.held() is None:
                log.warning("the receiver %s cannot be read, and is not checked", route.receiver)
                return Counter()
        return _Comparison(driver, delivery, scratch).run(repair, report)


class _Comparison:
    """Each look copies the receiver into a scratch store, so that memory stays flat."""

    def __init__(self, driver: Driver, delivery: Delivery, scratch: Store) -> None:
        self._driver, self._delivery, self._scratch = driver, delivery, scratch
        self._store, self._table = delivery.state.store, delivery.route.table
        self._looks, self._checked = 0, 0

    def run(self, repair: bool, report: Callable[[Difference, bool], None]) -> Counter[str]:
        wrong = self._look()
        counts = Counter(received=self._checked)
        for _ in range(LOOKS - 1):
            if self._scratch.scan(wrong, b"", None, 1) and self._await_senders():
                wrong = self._look(like=wrong)
        left = wrong
        if repair:
            fill = filling.prepare(self._delivery, allow_extra_rows=True)
            for page in self._scratch.pages(wrong, size=PAGE_ROWS):
                self._delivery.mend([_difference(cells).row for cells in page.values()])
            self._finish_sending(fill)
            if self._scratch.scan(wrong, b"", None, 1):
                left = self._look(like=wrong)
        for page in self._scratch.pages(wrong):
            still = self._scratch.get(left, page)
            counts.update(wrong=len(page), repaired=len(page) - len(still))
            for name, cells in page.items():
                report(_difference(cells), name not in still)
        return counts

    def _finish_sending(self, fill: Fill) -> None:
        """Leave it owed nothing, so that `status` agrees."""
        delivery = self._delivery
        if fill.is_owed:
            filling.check_writers(delivery.state, delivery.route)
            for _ in filling.send_range(delivery):
                self._check_stop()
            filling.end(delivery.state, delivery.route, fill)
        if not peers(delivery.state):
            delivery.drain()

    def _look(self, like: str = "") -> str:
        """Return the scratch table of the differences: all, or those that are as in `like`."""
        self._looks += 1
        copy, found, scratch = f"copy{self._looks}", f"found{self._looks}", self._scratch
        for ticket, held in enumerate(filling.held_pages(self._delivery), 1):
            rows = {_name(id): self._held(id, record) for id, record in held.items()}
            scratch.replace(copy, rows, ticket)
            self._check_stop()
        for differences in self._differences(copy):
            rows = {_name(each.row): {FOUND: msgspec.msgpack.encode(each)} for each in differences}
            earlier = scratch.get(like, rows) if like else rows
            scratch.put(found, {name: c for name, c in rows.items() if earlier.get(name) == c})
            self._check_stop()
        return found

    def _held(self, id: bytes, record: Mapping[str, Any] | None) -> Cells:
        if record is None:
            return {}
        return {FOUND: msgspec.msgpack.encode((id, _texts(self._table, record)))}

    def _differences(self, copy: str) -> Iterator[list[Difference]]:
        codec, self._checked = self._delivery.codec, 0
        for page in self._store.pages(self._table.name):
            held, found = self._scratch.get(copy, [_name(codec.id(row)) for row in page]), []
            for row, cells in page.items():
                with suppress(DamagedRow):  # which the table's own check reports
                    ours, id = _texts(self._table, codec.fitted(row, cells)), codec.id(row)
                    theirs = _copied(held[_name(id)])[1] if _name(id) in held else None
                    if ours != theirs:
                        found.append(self._difference(id, ours, theirs))
            self._checked += len(page)
            yield found
        for page in self._scratch.pages(copy):
            copied = dict(map(_copied, page.values()))
            rows = {id: codec.row_of(id) for id in copied}
            kept = self._store.get(self._table.name, [*filter(None, rows.values())])
            yield [self._difference(id, None, copied[id]) for id in copied if rows[id] not in kept]

    def _difference(self, id: bytes, ours: Cells | None, theirs: Cells | None) -> Difference:
        kind: Any = "extra" if ours is None else "missing" if theirs is None else "different"
        ours, theirs = ours or {}, theirs or {}
        pairs = {name: (ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)}
        cells = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        return Difference(f"{self._table.name} in {self._delivery.route.receiver}", id, kind, cells)

    def _await_senders(self) -> bool:
        """Let the rows that are on their way arrive. Say if any may have been."""
        began, patience = now_ms(), time.monotonic() + PATIENCE_S
        while peers(self._driver.state):
            self._driver.stop.wait(0.5)
            self._check_stop()
            keys = (
                cells for page in self._delivery.outbox.pages(PAGE_ROWS) for cells in page.values()
            )
            if time.monotonic() > patience or all(oldest_ms(cells) > began for cells in keys):
                return True
        return False

    def _check_stop(self) -> None:
        if self._driver.stop.is_set():
            raise Stopped("stopped")


def _name(id: bytes) -> bytes:
    """A receiver's id may be empty, or longer than a store's key."""
    return id if 0 < len(id) < 200 else id[:200] + hashlib.sha256(id).digest()


def _copied(cells: Cells) -> tuple[bytes, Cells]:
    return msgspec.msgpack.decode(cells[FOUND], type=tuple[bytes, Cells])


def _difference(cells: Cells) -> Difference:
    return msgspec.msgpack.decode(cells[FOUND], type=Difference)


def _texts(table: Table, record: Mapping[str, Any]) -> Cells:
    texts = ((name, _text(kind, record.get(name))) for name, kind in table.types.items())
    return {name.encode(): text for name, text in texts if text is not None}


def _text(kind: Type, value: Any) -> bytes | None:
    """Spell a value alike however a receiver keeps it. JSON has no NaN, so that counts as null."""
    if value is None:
        return None
    try:
        if kind.is_nested:
            return to_json(TYPES["json"].convert(to_json(value).decode()))
        if kind.python is Decimal:
            return kind.to_text(TYPES["decimal"].convert(value).normalize(EXACT))
        value = kind.convert(value)
    except (OverflowError, TypeError, ValueError):
        return repr(value).encode()
    if value is None or (kind.python is float and not math.isfinite(value)):
        return None
    return kind.to_text(value + 0.0 if kind.python is float else value)
