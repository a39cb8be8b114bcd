import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from itertools import count
from typing import Any, Self

import msgspec

from tidemill import plugins
from tidemill.core.asynchronous import Loop
from tidemill.core.events.firing import Firing
from tidemill.core.writer import Writer
from tidemill.jobfile.code import as_executor
from tidemill.jobfile.load import JobLike, load_job
from tidemill.model.change import Change, event, upsert
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME, to_ms
from tidemill.state import outbox
from tidemill.state.rows import RowCodec
from tidemill.stores import Cells
from tidemill.stores.memory import MemoryStore


def run_executor(executor: Any, /, *inputs: Any, **params: Any) -> Any:
    """Run a class, a function or a built-in's name on one set of inputs, from init to cleanup.

    A generator's results come back as a list.
    """
    kind = as_executor(
        plugins.load("executor", executor) if isinstance(executor, str) else executor
    )
    instance: Any = kind()
    with closing(Loop()) as loop:
        loop.settle(instance.init(dict(kind.Params(**params)) if kind.Params else params))
        try:
            if hasattr(instance.execute, "takes_batches"):
                [result] = loop.settle(instance.execute(*([value] for value in inputs)))
                return result
            result = loop.settle(instance.execute(*inputs))
            return list(result) if inspect.isgenerator(result) else result
        finally:
            loop.settle(instance.cleanup())


def read_row(source: SourceSchema, row: Mapping[str, Any]) -> Record:
    """In a test, a field that the source lacks is a slip. One that the row lacks is null."""
    for field in row.keys() - source.types.keys():
        raise InputError(unknown(f"field in {source.name}", field, source.types))
    return dict.fromkeys(source.types) | dict(row)


class Sandbox:
    """A job on a store in memory, fed with rows written in the test. Omitted fields are null."""

    def __init__(self, job: JobLike, /, **rows: Iterable[Mapping[str, Any]]) -> None:
        self._job = load_job(job)
        self._store = MemoryStore()
        self._writer = Writer(self._job, self._store, Tuning())
        self._writer.state.claim_as_scratch()
        self._offsets = count(1)
        self._sent: dict[str, dict[bytes, Cells]] = {}
        self._apply(self._change(name, row, None) for name in rows for row in rows[name])

    def upsert(self, source: str, *rows: Mapping[str, Any]) -> None:
        """Insert rows, or replace those with the same keys."""
        self._apply(self._change(source, row, False) for row in rows)

    def emit(self, source: str, *events: Mapping[str, Any]) -> None:
        """Add events."""
        self._apply(self._change(source, row, True) for row in events)

    def advance(self, time_ms: int = END_OF_TIME) -> None:
        """Say that all events that arrived before this time are in, so that windows close."""
        for _ in Firing(self._writer).fire(time_ms, range(self._job.shards)):
            self._writer.finish()

    def delete(self, source: str, *key: Any, at: int | datetime | None = None) -> None:
        """Delete the row whose key has these values. In a `history`, it ends `at`, or else now."""
        schema = self._job.source(source)
        record = dict(zip(schema.key.fields, key, strict=True))
        upstream = self._job.upstream_of(schema)
        changes = self._job.deletion(schema, record, upstream, (0, next(self._offsets), 0))
        time = None if at is None else to_ms(at)
        self._apply(msgspec.structs.replace(change, time_ms=time) for change in changes)

    def get(self, table: str, *key: Any) -> Record | None:
        return RowCodec(self._job.table(table)).get(self._store, key)

    def rows(self, table: str) -> list[Record]:
        """Return the whole table, sorted by key."""
        schema = self._job.table(table)
        records = RowCodec(schema).export(self._store)
        return sorted(records, key=lambda record: [record[field] for field in schema.key.fields])

    def query(self, name: str, /, **options: Any) -> Any:
        """Return what one of the job's `queries` answers."""
        if name not in self._job.queries:
            raise InputError(unknown("query", name, self._job.queries))

        def get(table: str, keys: Sequence[Sequence[Any]]) -> list[Record | None]:
            return [self.get(table, *key) for key in keys]

        return self._job.queries[name].answer(get, options)

    def sent(self, receiver: str) -> dict[str, Record | None]:
        """Return, by id, what a receiver would have been sent since this was last asked.

        That is each row that has changed, or None if it has gone; or each alert. Nothing is sent.
        """
        if receiver not in self._job.receivers:
            raise InputError(unknown("receiver", receiver, self._job.receivers))
        if not (route := self._job.routes.get(receiver)):
            alerts = dict(outbox.waiting(self._writer.state, receiver))
            self._writer.state.delete(self._writer.state.get(alerts))
            return {alert.id: alert.record() for alert in alerts.values()}
        codec, before = RowCodec(route.table), self._sent.get(receiver, {})
        pages = self._store.pages(route.table.name)
        self._sent[receiver] = now = {row: cells for page in pages for row, cells in page.items()}
        return {
            codec.id(row).decode(): codec.record(row, now[row]) if row in now else None
            for row in sorted(before | now)
            if before.get(row) != now.get(row)
        }

    def close(self) -> None:
        """Clean the executors up."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _apply(self, changes: Iterable[Change]) -> None:
        self._writer.apply(changes)
        self._writer.finish()

    def _change(self, name: str, row: Mapping[str, Any], is_event: bool | None) -> Change:
        source = self._job.source(name, is_event)
        if source.is_event:
            return event(source, read_row(source, row), self._job.epoch)
        at = self._job.upstream_of(source).version(source, (0, next(self._offsets), 0))
        return upsert(source, read_row(source, row), at)
