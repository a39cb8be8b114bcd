"""Executors that read other sources. Each says what it wants, and the worker fetches it."""

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any

from pydantic import Field

from tidemill import Executor
from tidemill.model.expression import Expression, ExpressionText
from tidemill.model.schemas import ENTRIES, SourceSchema
from tidemill.model.spec import Names, Options
from tidemill.model.times import to_ms, to_us
from tidemill.model.types import TYPES
from tidemill.model.wiring import At, Read, Shape, Wiring

FOLLOW = "Build the row again when what was read changes. By default, unless the root is an event."
AS_OF = "The input's field with the time as of which to read."


def _match(
    step: Wiring, option: str, ours: Sequence[str], source: SourceSchema, theirs: Sequence[str]
) -> bool:
    """Check that our fields can equal theirs, and say whether they are just the root's key."""
    [shape] = step.inputs
    if len(ours) != len(theirs):
        wanted = f"({', '.join(theirs)}) of {source.name}"
        step.report(option, f"({', '.join(ours)}) cannot match {wanted}: give as many fields")
        return False
    if not step.require(option, ours, shape.fields) or not shape.fields:
        return False
    alike = True
    for mine, other in zip(ours, theirs, strict=True):
        kind, wanted_kind = shape.fields[mine], source.types[other]
        alike &= kind is not None and kind.python is wanted_kind.python
        if kind and kind is not TYPES["json"] and kind.python is not wanted_kind.python:
            there = f"{source.name}.{other} is {wanted_kind.name}"
            step.report(option, f"{mine!r} is {kind.name}, but {there}; declare them alike")
    return alike and shape.is_root and tuple(ours) == shape.key


def _by_key(step: Wiring, source: SourceSchema, own: bool) -> Read:
    root, follow = step.sources.get(step.root), step.params["follow"]
    if follow is None:
        follow = not (root and root.is_event)
    return Read(source.name, source.key.fields, children=False, own=own, follow=follow or own)


def _ask(value: Any, fields: Sequence[str]) -> Any:
    if value is None:
        return None
    if type(value) is not dict and isinstance(value, list):
        return [_ask(element, fields) for element in value]
    if len(fields) > 1:
        return tuple(value[field] for field in fields)
    key = value[fields[0]]
    return [(element,) for element in key] if isinstance(key, list) else (key,)


def _check_as_of(step: Wiring) -> None:
    known, field = step.inputs[0].fields, step.params["as_of"]
    step.require("as_of", [field], known)
    if (kind := (known or {}).get(field)) and kind.python not in (int, date, datetime):
        step.report("as_of", f"{field!r} is {kind.name}, not a timestamp or an int of ms")


def _ask_at(value: Any, fields: Sequence[str], as_of: str) -> Any:
    if isinstance(value, list):
        return [_ask_at(element, fields, as_of) for element in value]
    if value is None or value[as_of] is None:
        return None
    asked, time = _ask(value, fields), to_us(value[as_of])
    return [At(key, time) for key in asked] if isinstance(asked, list) else At(asked, time)


class Lookup(Executor):
    """Give the source's row with this key, or None. Over a list, give a list."""

    class Params(Options):
        source: str = Field(description="The source to read.")
        by: Names = Field(description="The input's field or fields that hold the source's key.")
        day: str | None = Field(
            None, description="A date or timestamp, which picks the date in the source's key."
        )
        days_before: int = Field(2, description="How many days before `day` that date lies.")
        as_of: str | None = Field(None, description=AS_OF)
        follow: bool | None = Field(None, description=FOLLOW)

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        if not (source := step.choose("source", "source", step.sources)):
            step.require("by", step.params["by"], step.inputs[0].fields)
            return Shape(is_broken=True)
        fields = list(source.key.fields)
        if step.params["as_of"]:
            return _wire_as_of(step, source)
        if step.params["day"]:
            fields = _undated(step, source)
        own = bool(fields) and _match(step, "by", step.params["by"], source, fields)
        own &= not step.params["day"]
        step.read = _by_key(step, source, own)
        return Shape(source.types, source.key.fields, is_list=step.inputs[0].is_list)

    def init(self, params: dict[str, Any]) -> None:
        self._by, self._day, self._as_of = params["by"], params["day"], params["as_of"]
        self._before, self._at = timedelta(params["days_before"]), params.get("date_at", 0)

    def execute(self, record: Any) -> Any:
        if self._as_of:
            return _ask_at(record, self._by, self._as_of)
        return self._dated(record) if self._day else _ask(record, self._by)

    def _dated(self, record: Any) -> Any:
        if isinstance(record, list):
            return [self._dated(each) for each in record]
        if record is None or (day := record[self._day]) is None:
            return None
        key = [record[field] for field in self._by]
        key.insert(self._at, (day.date() if isinstance(day, datetime) else day) - self._before)
        return tuple(key)


def _wire_as_of(step: Wiring, source: SourceSchema) -> Shape:
    _check_as_of(step)
    if step.params["day"] or step.params["follow"] is False:
        step.report("as_of", "it takes no `day`, and always follows corrections")
    group = source.table and source.table.group
    # The time picks a total's period too.
    fields = source.key.fields[:-1] if group and group.periods else source.key.fields
    _match(step, "by", step.params["by"], source, fields)
    step.read = Read(source.name, fields, children=False, own=False, as_of=True)
    return Shape(source.types, source.key.fields, is_list=step.inputs[0].is_list)


def _undated(step: Wiring, source: SourceSchema) -> list[str]:
    """Return the fields of a dated source's key, but for the date."""
    known, day = step.inputs[0].fields, step.params["day"]
    step.require("day", [day], known)
    if (kind := (known or {}).get(day)) and kind.python not in (date, datetime):
        step.report("day", f"{day!r} is {kind.name}, not a date or a timestamp")
    if source.key.classes.count(date) != 1 or len(source.key.fields) < 2:
        step.report("day", f"the key of {source.name} must have one date, and other fields")
        return []
    at = step.params["date_at"] = source.key.classes.index(date)
    return [field for number, field in enumerate(source.key.fields) if number != at]


class Children(Executor):
    """Give the source's rows that name this one, sorted by key. Over a list, give lists."""

    class Params(Options):
        source: str = Field(description="The source to read.")
        by: Names = Field(description="The source's field or fields that name the parent.")
        of: Names | None = Field(None, description="What they hold; by default the input's key.")
        as_of: str | None = Field(None, description=AS_OF)

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        source, by = step.choose("source", "source", step.sources), step.params["by"]
        if not source or not step.require("by", by, source.types):
            return Shape(is_list=True, is_broken=True)
        if any(source.types[field] is TYPES["json"] for field in by):
            step.report("by", "a json field cannot name a parent")
        elif of := step.params["of"] or step.inputs[0].key:
            step.params["of"] = of
            own = _match(step, "of", of, source, by)
            if as_of := bool(step.params["as_of"]):
                _check_as_of(step)
            step.read = Read(source.name, tuple(by), True, own=own and not as_of, as_of=as_of)
        elif not step.inputs[0].is_broken:
            step.report("input", f"{step.names[0]!r} is not a source's row; name its key in `of`")
        return Shape(source.types, source.key.fields, is_list=True)

    def init(self, params: dict[str, Any]) -> None:
        self._of, self._as_of = params["of"], params["as_of"]

    def execute(self, parent: Any) -> Any:
        return _ask_at(parent, self._of, self._as_of) if self._as_of else _ask(parent, self._of)


class _Range(tuple[Any, ...]):
    """A key, and the times that are wanted of its records."""

    edges: list[int | None]


class Get(Executor):
    """Give a key's records in a `newest` or `top` table, in their order."""

    class Params(Options):
        source: str = Field(description="The table to read.")
        by: Names = Field(description="The input's field or fields that hold the table's key.")
        newest: int | None = Field(None, gt=0, description="Give at most this many.")
        since: ExpressionText | None = Field(None, description="The earliest time to give.")
        until: ExpressionText | None = Field(None, description="Give only times before this.")
        follow: bool | None = Field(None, description=FOLLOW)

    @classmethod
    def wire(cls, step: Wiring) -> Shape:
        source, shape = step.choose("source", "source", step.sources), step.record()
        for option in "since", "until":
            if text := step.params[option]:
                step.require(option, Expression(text).names, shape.fields)
        if not (source and source.table and source.table.entry):
            if source:
                step.report(
                    "source", f"{source.name} is not a table with `newest` or `top`; use lookup"
                )
            return Shape(is_list=True, is_broken=True)
        for option in () if source.table.time else ("since", "until"):
            if step.params[option]:
                step.report(option, f"the records of {source.name} go by rank, and have no time")
        own = _match(step, "by", step.params["by"], source, source.key.fields)
        step.read, step.params["time"] = _by_key(step, source, own), source.table.time
        return Shape(source.table.entry.types, is_list=True)

    def init(self, params: dict[str, Any]) -> None:
        self._by, self._newest, self._time = params["by"], params["newest"], params["time"]
        texts = params["since"] or "None", params["until"] or "None"
        self._edges = [Expression(text, null_safe=True).of for text in texts]

    def execute(self, record: Any) -> Any:
        if record is None:
            return None
        wanted = _Range(record[field] for field in self._by)
        edges = (edge(record) for edge in self._edges)
        wanted.edges = [None if edge is None else to_ms(edge) for edge in edges]
        return wanted

    def found(self, wanted: _Range, row: Any) -> list[Any]:
        if not row:
            return []
        since, until = wanted.edges
        if since is until is None:
            return list(row[ENTRIES][: self._newest])
        times = ((to_ms(each[self._time]), each) for each in row[ENTRIES])
        times = (pair for pair in times if since is None or pair[0] >= since)
        return [each for time, each in times if until is None or time < until][: self._newest]
