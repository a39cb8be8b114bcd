"""Executors that filter and reshape records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from tidemill import DROP, Executor, Record
from tidemill.model.errors import unknown
from tidemill.model.expression import ExpressionText, in_step
from tidemill.model.spec import Names, Options
from tidemill.model.types import Type
from tidemill.model.wiring import Shape, Wiring


def _visible(step: Wiring) -> dict[str, Type | None] | None:
    """An expression sees the first input's fields, and each further input under its name."""
    step.params["others"] = step.names[1:]
    fields = step.record().fields
    return None if fields is None else {**fields, **dict.fromkeys(step.names[1:])}


def _scope(record: Record, names: Sequence[str], others: Sequence[Any]) -> Record:
    return record | dict(zip(names, others, strict=True)) if others else record


class Filter(Executor):
    """Pass the first input on if the expression is true. None is dropped."""

    class Params(Options):
        where: ExpressionText = Field(description="A Python expression.")

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        step.expression("where", step.params["where"], _visible(step))
        return step.inputs[0]

    def init(self, params: dict[str, Any]) -> None:
        self._where = in_step(params["where"], params.get("null_safe", False))
        self._others = params.get("others", ())

    def execute(self, record: Record | None, *others: Any) -> Any:
        if record is None:
            return DROP
        return (
            record
            if self._where(_scope(record, self._others, others) if others else record)
            else DROP
        )


class Compute(Executor):
    """Add or replace fields of the first input. None stays None."""

    class Params(Options):
        set: dict[str, ExpressionText] = Field(
            description="An expression for each field, in order."
        )

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        visible = _visible(step)
        for field, text in step.params["set"].items():
            step.expression("set", text, visible)
            visible = visible and {**visible, field: None}
        shape = step.inputs[0]
        fields = shape.fields and {**shape.fields, **dict.fromkeys(step.params["set"])}
        return Shape(fields, shape.key)

    def init(self, params: dict[str, Any]) -> None:
        null_safe = params.get("null_safe", False)
        self._fields = {field: in_step(text, null_safe) for field, text in params["set"].items()}
        self._others = params.get("others", ())

    def execute(self, record: Record | None, *others: Any) -> Record | None:
        if record is None:
            return None
        result = dict(record)
        for field, expression in self._fields.items():
            result[field] = expression(_scope(result, self._others, others))
        return result


class Select(Executor):
    """Keep and rename fields, of a record or of each in a list. None stays None."""

    class Params(Options):
        fields: Names | None = Field(None, description="The fields to keep as they are.")
        rename: dict[str, str] = Field({}, description="Fields to keep under a new name, OLD: NEW.")

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        [shape], kept, rename = step.inputs, step.params["fields"], step.params["rename"]
        step.require("fields", kept or (), shape.fields)
        step.require("rename", rename, shape.fields)
        if not (kept or shape.fields):
            return Shape(is_list=shape.is_list)
        known = shape.fields or {}
        fields = {rename.get(name, name): known.get(name) for name in [*(kept or known), *rename]}
        return Shape(fields, is_list=shape.is_list)

    def init(self, params: dict[str, Any]) -> None:
        self._kept, self._rename = params["fields"], params["rename"]

    def execute(self, record: Any) -> Any:
        if record is None:
            return None
        if isinstance(record, list):
            return [self.execute(each) for each in record]
        names = [*(self._kept or record), *self._rename]
        return {self._rename.get(name, name): record[name] for name in names}


class Explode(Executor):
    """Give one record for each element of a list: the input itself, or one of its fields."""

    class Params(Options):
        field: str | None = Field(None, description="The list field, which each element replaces.")

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        if field := step.params["field"]:
            fields = step.record().fields
            step.require("field", [field], fields)
            return Shape(fields and {**fields, field: None})
        if step.inputs[0].fields and not step.inputs[0].is_list:
            step.report("input", f"{step.names[0]!r} is not a list; name one in `field`")
        return replace(step.inputs[0], is_list=False)

    def init(self, params: dict[str, Any]) -> None:
        self._field = params["field"]

    def execute(self, value: Any) -> Iterator[Any]:
        elements = value[self._field] if self._field and value is not None else value
        if not isinstance(elements, list | tuple | None):
            raise TypeError(f"expected a list, got {type(elements).__name__}")
        for element in elements or ():
            yield {**value, self._field: element} if self._field else element


class Merge(Executor):
    """Join the fields of several records into one. The fields of a missing record are null."""

    class Params(Options):
        prefix: dict[str, str] = Field({}, description="Text to put before an input's field names.")

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        for name in step.params["prefix"].keys() - set(step.names):
            step.report("prefix", unknown("input", name, step.names))
        prefixes = [step.params["prefix"].get(name, "") for name in step.names]
        fields: dict[str, Any] = {}
        for index, (name, prefix) in enumerate(zip(step.names, prefixes, strict=True)):
            added = {prefix + f: kind for f, kind in (step.record(index).fields or {}).items()}
            if twice := ", ".join(field for field in added if field in fields):
                step.report("input", f"{name!r} repeats {twice}; add prefix: {{{name}: {name}_}}")
            fields |= added
        is_known = all(shape.fields for shape in step.inputs)
        step.params.update(prefixes=prefixes, known=list(fields), is_known=is_known)
        return Shape(fields if is_known else None)

    def init(self, params: dict[str, Any]) -> None:
        self._prefixes = params.get("prefixes")
        self._nulls = dict.fromkeys(params.get("known", ()))

    def execute(self, first: Record | None, *others: Record | None) -> Record:
        merged = dict(self._nulls)
        for index, record in enumerate((first, *others)):
            prefix = self._prefixes[index] if self._prefixes else ""
            merged |= {prefix + name: value for name, value in (record or {}).items()}
        return merged
