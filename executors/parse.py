import re
from typing import Any, Self

import msgspec
from pydantic import Field, model_validator

from tidemill import Executor, Record
from tidemill.model.records import Schema
from tidemill.model.spec import Fields, Options, Pattern
from tidemill.model.types import parse_type
from tidemill.model.wiring import Shape, Wiring


class Parse(Executor):
    """Add typed fields from one that holds a JSON object, key-value pairs or text by pattern."""

    class Params(Options):
        field: str = Field(description="The field to parse.")
        into: Fields = Field(description="The fields to add, with their types. Absent means null.")
        pattern: Pattern | None = Field(
            None, description="A regular expression with a named group for each field."
        )
        pairs: tuple[str, str] | None = Field(
            None, description='What stands between pairs and within one, such as [";", ":"].'
        )

        @model_validator(mode="after")
        def _one_way(self) -> Self:
            if self.pattern and self.pairs:
                raise ValueError("give `pattern` or `pairs`, not both")
            return self

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        shape, into = step.record(), step.params["into"]
        step.require("field", [step.params["field"]], shape.fields)
        if pattern := step.params["pattern"]:
            step.require("into", into, re.compile(pattern).groupindex)
        added = {name: parse_type(spelling) for name, spelling in into.items()}
        return Shape(shape.fields and {**shape.fields, **added}, shape.key)

    def init(self, params: dict[str, Any]) -> None:
        self._field, self._pairs = params["field"], params["pairs"]
        self._pattern = params["pattern"] and re.compile(params["pattern"])
        self._schema = Schema(params["into"], ())

    def execute(self, record: Record | None) -> Record | None:
        if record is None:
            return None
        text = record[self._field]
        return record | self._schema.read(self._split(text) if text else {})

    def _split(self, text: Any) -> Any:
        if self._pattern:
            match = self._pattern.search(text)
            return match.groupdict() if match else {}
        if self._pairs:
            pairs = (pair.partition(self._pairs[1]) for pair in text.split(self._pairs[0]))
            return {name.strip(): value.strip() or None for name, _, value in pairs}
        return text if isinstance(text, dict) else _read_object(text)


_read_object = msgspec.json.Decoder(dict[str, Any], float_hook=parse_type("decimal").convert).decode
