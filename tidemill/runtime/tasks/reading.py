"""The records of one part of a snapshot, whether that is in a file or in a database."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from tidemill.connectors.files import parts
from tidemill.connectors.files.parts import Part
from tidemill.connectors.files.reader import FileReader
from tidemill.core.database import MAX_PAGE_ROWS, Database, open_database
from tidemill.core.feed import Input
from tidemill.formats.decoder import shard_name
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema
from tidemill.state.state import State
from tidemill.state.values import KeyRange


class DatabasePart(msgspec.Struct, frozen=True, tag=True):
    input: Input
    range: KeyRange
    rows_s: float | None
    """Most that this task may read in a second."""

    @property
    def source(self) -> str:
        return self.range.source

    @property
    def upstream(self) -> str:
        return self.input.upstream

    @property
    def path(self) -> str:
        return shard_name(self.range.database, self.range.table)

    @property
    def constants(self) -> dict[str, str | None]:
        return {}


class RangeReader(FileReader):
    def __init__(self, database: Database, source: SourceSchema, part: DatabasePart) -> None:
        self._database, self._source, self._part = database, source, part

    def __iter__(self) -> Iterator[dict[str, Any]]:
        keys, rows_s, due = self._part.range, self._part.rows_s, time.monotonic()
        table = self._database.describe(keys.database, keys.table).read_by(self._source)
        most = max(1, int(rows_s / 2)) if rows_s else MAX_PAGE_ROWS
        for page, _ in self._database.pages(self._source, table, keys.after, keys.until, most):
            yield from page
            if rows_s:  # time that was spent elsewhere earns no burst
                due = max(due + len(page) / rows_s, time.monotonic())
                time.sleep(max(0, due - time.monotonic()))

    def line(self) -> int:
        return 0


@contextmanager
def read_part(state: State, part: Part | DatabasePart) -> Iterator[FileReader]:
    """An InputError in the block gains the place."""
    source = state.job.sources[part.source]
    if isinstance(part, Part):
        with parts.read_part(source, part) as records:
            yield records
        return
    with closing(open_database(part.input, state)) as database:
        try:
            yield RangeReader(database, source, part)
        except InputError as error:
            raise InputError(f"{part.path}: {error}") from None


def place(part: Part | DatabasePart, reader: FileReader) -> str:
    return parts.place(part, reader) if isinstance(part, Part) else part.path
