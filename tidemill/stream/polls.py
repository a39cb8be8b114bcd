"""Sources that have no log, and are asked again and again: a SQL query, a URL, an HBase table."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from datetime import date, datetime
from itertools import islice
from typing import Any

import msgspec

from tidemill import web
from tidemill.errors import InputError, unknown
from tidemill.events.progress import Progress
from tidemill.formats.jsonl import read_json
from tidemill.formats.lines import respelled
from tidemill.job.conf import expand, without_secrets
from tidemill.job.schemas import Source
from tidemill.job.spec import PollSpec
from tidemill.protocol.change import TOMBSTONE, Change, event, ticket_version, upsert
from tidemill.protocol.letters import RecordLetter
from tidemill.protocol.mirror import PREFIX_BYTES
from tidemill.protocol.writer import Writer
from tidemill.schema import convert
from tidemill.times import now_ms

PAGE = 5000
TIMEOUT_S = 30

log = logging.getLogger("tidemill")


class Unreachable(InputError):
    """The next poll may do better."""


class Poller:
    def __init__(self, writer: Writer, source: Source) -> None:
        assert source.options.poll
        self.source, self.shards = source, writer.state.job.shards
        self._writer, self._state, self._spec = writer, writer.state, source.options.poll
        self._name = f"the poll of {source.name}"
        self._progress = Progress(writer.state)
        self._row = f"position/{writer.state.reader_id()}/poll/{source.name}".encode()
        self._id, self._due = os.urandom(8), 0.0
        self._seen: dict[bytes, int] = {}
        """A hash of each row that the last poll wrote, so that only changes cost anything."""

    def tick(self) -> Iterator[None]:
        if time.monotonic() >= self._due:
            started = now_ms()
            self._progress.hold(self._name, [""] * bool(self.source.options.time))
            try:
                yield from self.poll()
                if self.source.options.time:
                    self._progress.save(self._name, {"": started}, [self.source.name])
            except Unreachable as error:
                log.warning("%s", error)
            self._due = time.monotonic() + self._spec.every / 1000

    def finish(self) -> Iterator[None]:
        yield from self.poll()
        self._progress.release(self._name)

    def poll(self, from_start: bool = False) -> Iterator[None]:
        state, source, field = self._state, self.source, self._spec.cursor
        ticket, cursor = state.store.ticket(state.table), self._cursor(from_start)
        stored = state.store.get(state.table, [self._row]).get(self._row, {})
        # Another worker has polled since, so the mirror may not be as this one left it.
        known = self._seen if stored.get(b"by") == self._id else {}
        self._seen, seen = {}, dict[bytes, int]()
        state.store.put(state.table, {self._row: {b"by": self._id}})
        with closing(self._records(cursor)) as records:
            while page := list(islice(records, PAGE)):
                changes = [change for raw in page for change in self._changes(raw, ticket, seen)]
                seen |= {change.key: hash(change.value) for change in changes}
                self._writer.apply(c for c in changes if known.get(c.key) != seen[c.key])
                if field:
                    values = (source.unpack(change.value)[field] for change in changes)
                    cursor = max([cursor, *(value for value in values if value is not None)])
                yield
        if field:
            state.store.put(
                state.table, {self._row: {b"cursor": source.types[field].to_text(cursor)}}
            )
        elif not source.is_event:
            self._delete_others(seen, ticket)
        self._seen = seen

    def _cursor(self, from_start: bool) -> Any:
        if not (field := self._spec.cursor):
            return None
        kind, state = self.source.types[field], self._state
        stored = state.store.get(state.table, [self._row]).get(self._row, {}).get(b"cursor")
        if stored is not None and not from_start:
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
            self._writer.letters.add(letter, InputError(f"{self._name}: {error}"))
            self._writer.counts["rejected"] += 1
            with suppress(InputError):
                seen[source.key.of(raw)] = 0  # a bad row is not a deleted one
            return []

    def _delete_others(self, listed: Mapping[bytes, int], ticket: int) -> None:
        state, name = self._state, self.source.name
        start, at = self._writer.mirror.prefixes[name], ticket_version(state.job.epoch, ticket)
        for page in state.store.pages(state.table, start, start + b"\xff"):
            keys = (row[PREFIX_BYTES:] for row, cells in page.items() if cells[max(cells)])
            if gone := [
                Change(name, k, at, TOMBSTONE, self._name) for k in keys if k not in listed
            ]:
                if not listed and self.source.options.on_truncate == "stop":
                    remedy = "if that may happen, set `on_truncate: delete` on the source"
                    raise Unreachable(f"{self._name} gave no rows, and would delete all: {remedy}")
                self._writer.apply(gone)

    def _records(self, cursor: Any) -> Any:
        try:
            url = expand(self._spec.url)
            fetch = FETCHERS.get(url.partition("://")[0], _from_database)
            yield from fetch(url, self._spec, self.source, cursor)
        except Exception as error:
            problem = without_secrets(error, self._spec.model_dump())
            raise Unreachable(f"{self._name} failed: {problem}") from None


def _from_database(url: str, spec: PollSpec, source: Source, cursor: Any) -> Iterator[Any]:
    import sqlalchemy as sql

    if not spec.query:
        raise InputError("a database needs a `query`")
    query = sql.text(spec.query)
    if isinstance(cursor, datetime) and url.startswith("sqlite"):
        cursor = cursor.replace(tzinfo=None).isoformat(" ")  # it compares texts, so add no .000000
    if spec.cursor:
        query = query.bindparams(sql.bindparam("cursor", cursor))
    with (
        sql.create_engine(url, poolclass=sql.NullPool).connect() as connection,
        connection.execution_options(stream_results=True).execute(query) as result,
    ):
        columns = respelled(source, dict.fromkeys(result.keys()))
        for field in set(source.declared) - columns.keys():
            raise InputError(unknown("column", field, columns))
        yield from map(dict, result.mappings())


def _from_url(url: str, spec: PollSpec, source: Source, cursor: Any) -> Iterator[Any]:
    found = read_json(web.request(url, expand(spec.headers), None, TIMEOUT_S))
    for name in spec.path.split(".") if spec.path else ():
        if not isinstance(found, dict) or name not in found:
            raise InputError(f"the answer has no {name!r}")
        found = found[name]
    if not (isinstance(found, list) and all(isinstance(each, dict) for each in found)):
        raise InputError("expected a list of JSON objects; if it lies deeper, give its `path`")
    given = {name for each in found for name in respelled(source, each)}
    for field in set(source.declared) - given if found and not source.is_event else ():
        raise InputError(unknown("field", field, given))
    yield from found


def _from_hbase(url: str, spec: PollSpec, source: Source, cursor: Any) -> Iterator[Any]:
    from tidemill.stores.foreign import ForeignTable

    first = (source.options.key or source.options.id or ["row"])[0]
    with closing(ForeignTable(url)) as table:
        for row, cells in table.scan():
            texts = {name.partition(":")[2]: value for name, value in cells.items()} | {first: row}
            yield {
                name: value if source.types[name].python is bytes else value.decode()
                for name, value in respelled(source, texts).items()
                if name in source.types
            }


FETCHERS = {"http": _from_url, "https": _from_url, "hbase": _from_hbase}
