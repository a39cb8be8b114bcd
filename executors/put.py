from typing import Any

from pydantic import Field

from tidemill import Executor
from tidemill.model.errors import unknown
from tidemill.model.spec import Options
from tidemill.model.wiring import Shape, Wiring


class Put(Executor):
    """Write the record as a row of a table. None writes nothing."""

    class Params(Options):
        table: str = Field(description="The table to write.")

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        shape = step.record()
        if table := step.choose("table", "table", step.tables):
            step.table = table.name
            if table.root.name != step.root:
                message = f"{table.name} has a row per {table.root.name}; put it from that chain"
                step.report("table", message)
            types = (table.entry or table).types
            for field in shape.fields or ():
                if field not in types:
                    problem = unknown(f"field in {table.name}", field, types)
                    step.report("input", f"{problem} (select drops a field)")
            step.require("input", table.key.fields, shape.fields)
        return shape

    def execute(self, record: Any) -> Any:
        return record
