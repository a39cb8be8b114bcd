"""Sources that have no log, and are asked again and again: a SQL query, a URL, an HBase table."""

import logging
import os
import time
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from datetime import date, datetime
from itertools import islice
from typing import Any

import msgspec

from tidemill import plugins
from tidemill.core.feed import Input
from tidemill.core.source import Source, source_class
from tidemill.core.writer import Writer
from tidemill.formats.lines import respelled
from tidemill.model.change import TOMBSTONE, Change, event, ticket_version, upsert
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.records import convert
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import expand, section, without_secrets
from tidemill.model.times import now_ms, to_ms
from tidemill.state.layout import CURSOR, MIRROR, POLL, POLLED_BY
from tidemill.state.values import RecordLetter
from tidemill.state.watermarks import Watermarks

PAGE = 5000

log = logging.getLogger("tidemill")


class Unreachable(InputError):
    """The next poll may do better."""


class Poller:
    """Asks one source's connector for its rows, and applies what changed since the last poll."""

    def __init__(self, writer: Writer, source: SourceSchema) -> None:
        assert source.options.poll
        self.source = source
        self._writer, self._state, self._spec = writer, writer.state, source.options.poll
        self._name = f"the poll of {source.name}"
        self._watermarks = Watermarks(writer.state)
        self._row = POLL.join(writer.state.reader_id(), "poll", source.name)
        self.trouble = ""
        """Why the last poll failed, if it did."""
        self._id, self._due = os.urandom(8), 0.0
        self._seen: dict[bytes, int] = {}
        """A hash of each row that the last poll wrote, so that only changes cost anything."""

    def run(self, shards: Collection[int], end: int | None) -> Iterator[None]:
        """As a background job: poll if it is this worker's turn, or the input has ended."""
        shard = zlib.crc32(self.source.name.encode()) % self._state.job.shards
        if end:
            yield from self.poll()
            self._watermarks.release(self._name)
        elif shard in shards and time.monotonic() >= self._due:
            started = now_ms()
            self._watermarks.hold(self._name, [""] * bool(self.source.options.time))
            try:
                yield from self.poll()
                self.trouble = ""
                if self.source.options.time:
                    self._watermarks.save(self._name, {"": started}, [self.source.name])
            except Unreachable as error:
                log.warning("%s", error)
                self.trouble = str(error)
            self._due = time.monotonic() + self._spec.every / 1000
        elif shard not in shards:
            self.trouble = ""

    def probe(self) -> None:
        """Raise if a poll would fail at once. It writes nothing."""
        with closing(self._records(self._cursor(from_start=True))) as records:
            next(records, None)

    def poll(self, from_start: bool = False) -> Iterator[None]:
        state, source, field = self._state, self.source, self._spec.cursor
        ticket, cursor = state.ticket(), self._cursor(from_start)
        stored = state.row(self._row)
        # Another worker has polled since, so the mirror may not be as this one left it.
        known = self._seen if stored.get(POLLED_BY) == self._id else {}
        self._seen, seen = {}, dict[bytes, int]()
        state.put({self._row: {POLLED_BY: self._id}})
        with closing(self._records(cursor)) as records:
            while page := list(islice(records, PAGE)):
                changes = [change for raw in page for change in self._changes(raw, ticket, seen)]
                seen |= {change.key: hash(change.value) for change in changes}
                self._writer.apply(c for c in changes if known.get(c.key) != seen[c.key])
                if field:
                    values = (source.unpack(change.value)[field] for change in changes)
                    cursor = max([cursor, *filter(_may_be_cursor, values)])
                yield
        if field:
            state.put({self._row: {CURSOR: source.types[field].to_text(cursor)}})
        elif not source.is_event:
            self._delete_others(seen, ticket)
        self._seen = seen

    def _cursor(self, from_start: bool) -> Any:
        if not (field := self._spec.cursor):
            return None
        kind, state = self.source.types[field], self._state
        stored = state.row(self._row).get(CURSOR)
        if stored is not None and not from_start and _may_be_cursor(kind.from_text(stored)):
            return kind.from_text(stored)
        lowest = {date: "1970-01-01", datetime: "1970-01-01", str: "", bytes: ""}.get(
            kind.python, 0
        )
        return convert("start", kind, self._spec.start or lowest)

    def _changes(self, raw: Mapping[str, Any], ticket: int, seen: dict[bytes, int]) -> list[Change]:
        source, epoch = self.source, self._state.job.epoch
        at, raw = ticket_version(epoch, ticket), respelled(source, raw)
        try:
            if source.is_event:
                return [event(source, raw, epoch, self._name)]
            return [upsert(source, raw, at, self._name)]
        except InputError as error:
            data = msgspec.json.encode(raw, enc_hook=str)
            letter = RecordLetter(self._name, "decode", str(error), data, source.name, b"")
            self._writer.context.reject(letter, InputError(f"{self._name}: {error}"))
            with suppress(InputError):
                seen[source.key.of(raw)] = 0  # a bad row is not a deleted one
            return []

    def _delete_others(self, listed: Mapping[bytes, int], ticket: int) -> None:
        state, name = self._state, self.source.name
        start, at = self._writer.mirror.prefixes[name], ticket_version(state.job.epoch, ticket)
        for page in state.pages(start):
            keys = (row[MIRROR.key] for row, cells in page.items() if cells[max(cells)])
            if gone := [
                Change(name, k, at, TOMBSTONE, self._name) for k in keys if k not in listed
            ]:
                if not listed and self.source.options.on_truncate == "stop":
                    remedy = "if that may happen, set `on_truncate: delete` on the source"
                    raise Unreachable(f"{self._name} gave no rows, and would delete all: {remedy}")
                self._writer.apply(gone)

    def _records(self, cursor: Any) -> Any:
        try:
            name, kind = _connector(url := expand(self._spec.url))
            settings = section(kind.Params, name, self._writer.context.tuning)
            yield from kind(Input(url, settings=settings), self._state).rows(self.source, cursor)
        except Exception as error:
            problem = without_secrets(
                error, (self._spec.model_dump(), self._writer.context.tuning.connectors)
            )
            raise Unreachable(f"{self._name} failed: {problem}") from None


def _may_be_cursor(value: Any) -> bool:
    """One row from the future would hide every change until then."""
    return value is not None and not (isinstance(value, date) and to_ms(value) > now_ms())


def _connector(url: str) -> tuple[str, type[Source]]:
    """SQLAlchemy has a scheme for every database and driver, so it gets all that no other takes."""
    with suppress(TidemillError):
        if (found := source_class(url))[1].can_poll:
            return found
    return "sql", plugins.load("source", "sql")
