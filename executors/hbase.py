from typing import Any

from pydantic import Field

from tidemill import Executor, Record, batch
from tidemill.model.expression import ExpressionText, in_step
from tidemill.model.records import convert
from tidemill.model.settings import expand
from tidemill.model.spec import Name, Options, TypeName
from tidemill.model.types import parse_type
from tidemill.model.wiring import Shape, Wiring
from tidemill.stores.foreign import ForeignTable


class HBaseGet(Executor):
    """Give a row of an HBase table that Tidemill did not write, or None. It is not followed."""

    class Params(Options):
        url: str = Field(description="The table, as hbase://HOST:PORT/TABLE.")
        row: ExpressionText = Field(description="The row key: text, bytes, or a number as text.")
        family: str = Field("d", description="The column family.")
        fields: dict[Name, TypeName] = Field(
            description="The qualifiers, and what their text holds."
        )

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        step.expression("row", step.params["row"], step.record().fields)
        return Shape({field: parse_type(kind) for field, kind in step.params["fields"].items()})

    def init(self, params: dict[str, Any]) -> None:
        self._table = ForeignTable(expand(params["url"]))
        self._row = in_step(params["row"], params.get("null_safe", False))
        self._columns = {
            f"{params['family']}:{field}": (field, parse_type(kind))
            for field, kind in params["fields"].items()
        }

    @batch
    def execute(self, records: list[Record | None]) -> list[Record | None]:
        wanted = (record and self._row(record) for record in records)
        keys = [k if k is None or isinstance(k, bytes) else str(k).encode() for k in wanted]
        rows = self._table.get(set(filter(None, keys)), self._columns)
        return [self._record(rows[key]) if key in rows else None for key in keys]

    def cleanup(self) -> None:
        self._table.close()

    def _record(self, cells: dict[str, bytes]) -> Record:
        record: Record = {}
        for column, (field, kind) in self._columns.items():
            value = cells.get(column)
            is_text = value is not None and kind.python is not bytes
            record[field] = convert(field, kind, (value or b"").decode() if is_text else value)
        return record
