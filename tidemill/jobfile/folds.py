"""Check the folds: a user's own, sessions and sequences, and the timelines that `as_of` reads."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tidemill.jobfile.code import Code
from tidemill.jobfile.document import Where
from tidemill.jobfile.sources import check_key, check_time
from tidemill.jobfile.tables import Tables, tag
from tidemill.model import folds
from tidemill.model.aggregates import checked
from tidemill.model.errors import InputError, JobError
from tidemill.model.executor import DROP
from tidemill.model.folds import Advance, Fold
from tidemill.model.limits import MAX_GROUP_KEY_BYTES
from tidemill.model.periods import Periods
from tidemill.model.records import Key, Record, Schema
from tidemill.model.schemas import SourceSchema, Table, timeline_of
from tidemill.model.spec import Folding, FoldSpec, SequenceSpec, SessionSpec, Stored
from tidemill.model.times import END_OF_TIME, to_ms, to_us
from tidemill.model.types import TYPES, Type

SPAN = {"start": TYPES["timestamp"], "end": TYPES["timestamp"]}


class Variant(NamedTuple):
    """What tells one kind of fold from another."""

    fields: Mapping[str, Type]
    key: Sequence[str]
    payload_of: Callable[[Record], Any]
    """Gives what the fold needs of a record, or DROP."""
    payload: Any
    advance: Advance


class Folds:
    def __init__(self, known: Tables, code: Code) -> None:
        self._tables, self._document, self._code = known, known.document, code
        self.folds: dict[str, Fold] = {}
        known.declare("folds", self._fold)

    def timeline(self, name: str) -> Fold:
        """Return the fold that has a total as it was at any time. Raises ValueError."""
        if (hidden := timeline_of(name)) in self.folds:
            return self.folds[hidden]
        (spec, values, summed), total = self._tables.totals[name], self._tables.tables[name]
        assert total
        assert total.group
        root, time = total.root, spec.time or total.root.options.time
        if not time:
            raise ValueError(
                f"give the total {name} a `time`: the records of {root.name} have none"
            )
        if not check_time(self._document, ("totals", name, "time"), time, root.types):
            raise ValueError(f"the `time` of the total {name} has a mistake")

        def member(record: Record) -> Any:
            if (row := summed(record)) is DROP:
                return DROP
            return _members(total.key, row, record[time], row[""])

        chain = self._tables.gather(hidden, root, member)
        table = Table(hidden, Stored(), root, total.types, total.key.fields, chain=chain)
        self.folds[hidden] = Fold(
            table,
            total.key,
            Periods(spec.checkpoint),
            tag(spec, _typed(root)),
            values.summary,
            folds.running_total(values),
            expires_with=_expires_with(root, time),
            total=values,
        )
        return self.folds[hidden]

    def _fold(self, name: str, raw: Any) -> Table | None:
        document, where = self._document, ("folds", name)
        given = raw.keys() if isinstance(raw, dict) else set()
        is_sequence, model = given & {"first", "then"}, SessionSpec if "gap" in given else FoldSpec
        spec: Folding | None = document.validate(SequenceSpec if is_sequence else model, raw, where)
        if not spec or not (root := self._tables.source((*where, "from"), spec.source)):
            return None
        if not check_key(document, (*where, "by"), spec.by, root.types):
            return None
        time, condition = spec.time or root.options.time or "", None
        with document.watching() as problems:
            if time:
                check_time(document, (*where, "time"), time, root.types)
            else:
                document.report(where, f"name the `time` of {root.name}'s records", at_key=True)
            with document.catching((*where, "where")):
                condition = checked(spec.where, root.types) if spec.where else None
            variant = self._variant(where, spec, root)
        if problems or not variant:
            return None
        key = Key(spec.by, root.types)

        def member(record: Record) -> Any:
            if condition and not condition.of(record):
                return DROP
            return _members(key, record, record[time], variant.payload_of(record))

        use = spec.use if isinstance(spec, FoldSpec) else ""
        chain = self._tables.gather(name, root, member, use)
        start = None if use else "start"
        table = Table(name, spec, root, variant.fields, variant.key, time=start, chain=chain)
        self.folds[name] = Fold(
            table,
            key,
            Periods.of(spec.every, spec.timezone),
            tag(spec, _typed(root)),
            variant.payload,
            variant.advance,
            spec.wait,
            _expires_with(root, time),
            use,
            gap=spec.gap if isinstance(spec, SessionSpec) else 0,
        )
        return table

    def _variant(self, where: Where, spec: Folding, root: SourceSchema) -> Variant | None:
        if isinstance(spec, FoldSpec):
            return self._own(where, spec, root)
        by = {field: root.types[field] for field in spec.by}
        for field in SPAN.keys() & by.keys():
            self._document.report((*where, "by"), f"its rows have a field {field!r} of their own")
        if isinstance(spec, SequenceSpec):
            return self._sequences(where, spec, root, by)
        assert isinstance(spec, SessionSpec)
        _, values = self._tables.summing(where, spec, root, [*by, *SPAN])
        return Variant(
            by | SPAN | values.types,
            [*by, "start"],
            lambda record: values.start([record]),
            values.summary,
            folds.sessions(spec.gap, values),
        )

    def _own(self, where: Where, spec: FoldSpec, root: SourceSchema) -> Variant | None:
        document, types, key = self._document, Schema(spec.fields, ()).types, spec.key or spec.by
        if not key or key[: len(spec.by)] != spec.by:
            message = "give a `key` that begins with the fields of `by`"
            document.report((*where, "key") if spec.key else where, message, at_key=True)
        elif check_key(document, (*where, "key" if spec.key else "by"), key, types):
            for field in (f for f in spec.by if types[f].python is not root.types[f].python):
                message = f"{root.name} has it as {root.types[field].name}: declare them alike"
                document.report((*where, "fields", field), message)
        try:
            function = self._code.function(spec.use)
            inspect.signature(function).bind("state", "events", **spec.params)
        except JobError as error:
            document.report((*where, "use"), str(error))
        except TypeError as error:
            document.report((*where, "use"), f"it must take (state, events) and `params`: {error}")
        else:
            advance = folds.by_function(partial(function, **spec.params))
            return Variant(types, key, lambda record: record, root.typed, advance)
        return None

    def _sequences(
        self, where: Where, spec: SequenceSpec, root: SourceSchema, by: dict[str, Type]
    ) -> Variant:
        tests = []
        for option in "first", "then":
            with self._document.catching((*where, option)):
                tests.append(checked(getattr(spec, option), root.types).of)
        id = {field: root.types[field] for field in root.key.fields}
        then = {f"then_{field}": kind for field, kind in id.items()}
        for field in (SPAN.keys() & id.keys()) | (then.keys() & {*by, *id}):
            self._document.report(where, f"its rows have a field {field!r} of their own")

        def roles(record: Record) -> Any:
            found = folds.Roles(*(bool(test(record)) for test in tests))
            return found if any(found) else DROP

        advance = folds.sequences(spec.within, root.key)
        return Variant(by | id | SPAN | then, [*by | id], roles, folds.Roles, advance)


def _members(key: Key, record: Record, moment: Any, payload: Any) -> Any:
    """As in a total, a record with a null in its key or its time counts nowhere."""
    packed = key.encode([record[field] for field in key.fields])
    if packed is None or moment is None or payload is DROP:
        return DROP
    if len(packed) > MAX_GROUP_KEY_BYTES:
        raise InputError(f"its key is over the limit of {MAX_GROUP_KEY_BYTES} bytes")
    if abs(time := to_ms(moment)) >= END_OF_TIME:
        raise InputError("its time lies past the year 9999; an int counts milliseconds")
    return {"keys": [packed], "time": time, "payload": payload, "exact": to_us(moment)}


def _typed(root: SourceSchema) -> dict[str, str]:
    return {field: kind.name for field, kind in root.types.items()}


def _expires_with(root: SourceSchema, time: str) -> str:
    return root.name if root.is_event and time == root.options.time else ""
