"""Read a table as the routes ask: by key, under a key, and in pages."""

import base64
import binascii
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tidemill.core.sink import replicas
from tidemill.jobfile.variables import END
from tidemill.model.errors import InputError, StoreError
from tidemill.model.records import Key, Record
from tidemill.model.schemas import ENTRIES, Table
from tidemill.model.times import END_OF_TIME, now_ms, to_ms
from tidemill.model.types import TYPES
from tidemill.operations.serve.service import Service
from tidemill.state.rows import RowCodec, split_key
from tidemill.stores import Cells

THIRTEEN_DIGITS = 10**12
"""From 2001 on, times in milliseconds sort as their texts do."""


class TableReader:
    """It asks the table's replica first, if it has one. The store answers what that cannot."""

    def __init__(self, service: Service, table: Table) -> None:
        self._service, self._table = service, table
        self._rows = RowCodec(table, service.state)
        self._replica = replicas(service.state, service.tuning, [table]).get(table.name)

    def get(self, texts: Sequence[str]) -> list[Record | None]:
        return self.get_values([values_of(self._table.key, text) for text in texts])

    def get_values(self, values: Sequence[Sequence[Any]]) -> list[Record | None]:
        keys = [self._rows.key(self._table.key.require(each)) for each in values]
        found = self._get(keys)
        return [self._rows.record(key, found[key]) if key in found else None for key in keys]

    def page(
        self, under: str | None, after: str | None, limit: int
    ) -> tuple[list[Record], str | None]:
        """Return rows in the order of their row keys, and the cursor for the next page."""
        start, stop = (b"", None) if under is None else self._range(under)
        try:
            start = (
                max(start, base64.b64decode(after, "-_", validate=True) + b"\0") if after else start
            )
        except (binascii.Error, ValueError):
            raise InputError("`after` takes the `next` of the page before") from None
        rows = self._scan(start, stop, limit + 1)
        keys = list(rows)[:limit]
        cursor = base64.urlsafe_b64encode(keys[-1]).decode() if len(rows) > limit else None
        return [self._rows.record(key, rows[key]) for key in keys], cursor

    def latest(self, text: str | None, every: int) -> Record | None:
        """No store scans backwards, so look ever further back from now."""
        start, stop = (b"", None) if text is None else self._range(text)
        back = 4 * every
        while True:
            since = now_ms() - back if now_ms() - back >= THIRTEEN_DIGITS else 0
            best, at = None, start + b"%d" % since
            while rows := self._scan(at, stop, 1000):
                records = (self._rows.record(*each) for each in rows.items())
                records = (each for each in records if each[END] >= since)
                best = max([*records, *filter(None, [best])], key=lambda r: r[END], default=None)
                at = max(rows) + b"\0"
            if best or not since:
                return best
            back *= 4

    def _range(self, under: str) -> tuple[bytes, bytes]:
        fields, parts = self._table.key.fields, split_key(under.encode())
        if len(parts) >= len(fields):
            raise InputError(f"give the first fields of ({', '.join(fields)}), but not all")
        key = Key(fields[: len(parts)], self._table.types)
        start = self._rows.start(key.decode(packed(key, under, is_escaped=True)))
        return start, start[:-1] + b"}"  # which follows |

    def _get(self, keys: list[bytes]) -> dict[bytes, Cells]:
        with suppress(StoreError):
            if self._replica:
                return self._replica.get(keys)
        return self._service.reach().store.get(self._table.name, keys)

    def _scan(self, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        with suppress(StoreError):
            if self._replica:
                return self._replica.scan(start, stop, limit)
        return self._service.reach().store.scan(self._table.name, start, stop, limit)


def values_of(key: Key, text: str, is_escaped: bool = False) -> list[str]:
    """A key of several fields is spelled as in a row key, with | between them."""
    if len(key.fields) == 1 and not is_escaped:
        return [text]
    return [part.decode() for part in split_key(text.encode())]


def packed(key: Key, text: str, is_escaped: bool = False) -> bytes:
    return key.require(values_of(key, text, is_escaped))


def narrowed(
    table: Table, record: Record, newest: int | None, since: str | None, until: str | None
) -> Record:
    """Keep the newest entries of a row, or those with since <= time < until."""
    if not (newest or since or until):
        return record
    if table.entry and not (since or until):
        return record | {ENTRIES: record[ENTRIES][:newest]}
    if not (table.entry and table.time):
        raise InputError(
            f"{table.name} is not a `newest` table, so its rows have no entries by time"
        )
    low, high = _ms(since) if since else -END_OF_TIME, _ms(until) if until else END_OF_TIME
    entries = [each for each in record[ENTRIES] if low <= to_ms(each[table.time]) < high]
    return record | {ENTRIES: entries[:newest]}


def _ms(text: str) -> int:
    try:
        return int(text) if text.isdigit() else to_ms(TYPES["timestamp"].convert(text))
    except (ValueError, OverflowError):
        raise InputError(f"{text!r} is neither a time nor a number of milliseconds") from None
