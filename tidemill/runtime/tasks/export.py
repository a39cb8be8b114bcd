"""The tasks that write a table as files."""

import uuid
from collections.abc import Iterator

from tidemill.connectors.files.exports import ENDINGS, Layout, write_part
from tidemill.core.writer import Writer
from tidemill.model.records import Record
from tidemill.runtime.tasks.task import Task
from tidemill.state.rows import RowCodec


class TableRange(Task, frozen=True):
    table: str
    start: bytes
    stop: bytes | None

    def _pages(self, writer: Writer) -> Iterator[list[Record]]:
        codec = RowCodec(writer.state.job.tables[self.table], writer.state)
        size = writer.context.tuning.page_rows
        for page in writer.state.store.pages(self.table, self.start, self.stop, size):
            yield [codec.fitted(row, cells) for row, cells in page.items()]


class MeasureDecimals(TableRange, frozen=True, tag="MeasureDecimals"):
    """Find the places that some fields need. A column of Parquet has one scale."""

    fields: list[str]

    def run(self, writer: Writer) -> Iterator[None]:
        for records in self._pages(writer):
            for field in self.fields:
                exponents = (r[field].as_tuple().exponent for r in records if r[field] is not None)
                writer.counts[f"places {field}:{-min(exponents, default=0)}"] = 1
            yield


class Export(TableRange, frozen=True, tag="Export"):
    """Each attempt writes a file of its own. Only one that it reports at its end counts."""

    folder: str
    number: int
    layout: Layout

    def run(self, writer: Writer) -> Iterator[None]:
        table = writer.state.job.tables[self.table]
        name = f"part-{self.number:05}-{uuid.uuid4().hex[:8]}{ENDINGS[self.layout.format]}"
        for count in write_part(f"{self.folder}/{name}", table, self.layout, self._pages(writer)):
            writer.counts["exported"] += count
            yield
        writer.counts[f"part:{name}"] = 1
