"""An HBase table that Tidemill did not write, as a polled source."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from tidemill.core.source import Source
from tidemill.formats.lines import respelled
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.stores.foreign import ForeignTable


class HBaseTable(Source):
    def rows(self, source: SourceSchema, cursor: Any = None) -> Iterator[Record]:
        first = (source.options.key or source.options.id or ["row"])[0]
        with closing(ForeignTable(self.input.location)) as table:
            for row, cells in table.scan():
                texts = {name.partition(":")[2]: v for name, v in cells.items()} | {first: row}
                yield {
                    name: value if source.types[name].python is bytes else value.decode()
                    for name, value in respelled(source, texts).items()
                    if name in source.types
                }
