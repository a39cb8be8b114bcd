"""Check the tables, of every kind. One may be the source of the next, in any order in the file."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tidemill.jobfile.code import as_executor
from tidemill.jobfile.document import Document, Where
from tidemill.jobfile.sources import check_key, check_source, check_time
from tidemill.model.aggregates import Aggregates, aggregate, checked, ranking
from tidemill.model.errors import unknown
from tidemill.model.executor import DROP
from tidemill.model.expression import Expression
from tidemill.model.job import Chain, Step
from tidemill.model.periods import Periods
from tidemill.model.rankings import Ranking, first
from tidemill.model.records import Record, Schema
from tidemill.model.schemas import ENTRIES, Expiry, Group, SourceSchema, Table, declared_name
from tidemill.model.spec import SessionSpec, Stored, Summing, TableSpec, TotalSpec
from tidemill.model.times import from_ms, to_ms

Maker = Callable[[str, Any], Table | None]
FOR_TOP = {"top", "rank", "order"}
SINCE_FORMAT_2 = {*FOR_TOP, "timezone", "lateness"}
"""A definition that has none of these options keeps the tag that format 1 gave it."""


class Total(NamedTuple):
    """What a total's timeline needs to know of it."""

    spec: TotalSpec
    values: Aggregates
    member: Callable[[Record], Any]
    """Gives DROP, or the fields of the key with the record's summary under an empty name."""


class Tables(Mapping[str, SourceSchema | None]):
    """Everything that can serve as a source, by name. One with mistakes is None."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.inputs = {
            n: check_source(document, n, r) for n, r in document.section("sources").items()
        }
        self.tables: dict[str, Table | None] = {}
        self.steps: dict[str, list[Step]] = {}
        """Steps that no chain spells out, by their root."""
        self.gatherers: dict[str, Chain] = {}
        """The chains of folds and of windows over tables, by name."""
        self.totals: dict[str, Total] = {}
        self._makers: dict[str, tuple[str, Callable[[], Table | None]]] = {}
        self._open: list[str] = []
        self.declare("tables", self._table)
        self.declare("totals", self._total)

    def declare(self, section: str, make: Maker) -> None:
        for name, raw in self.document.section(section).items():
            if name in self._makers:
                message = f"{name!r} is also in `{self._makers[name][0]}`, and each is a table"
                self.document.report((section, name), message, at_key=True)
            self._makers.setdefault(name, (section, partial(make, name, raw)))

    def add_late_table(self, source: SourceSchema) -> None:
        name, options = f"{source.name}_late", source.options
        if options.arrived and options.time and name not in self._makers:
            key = dict.fromkeys([*source.key.fields, options.arrived])
            expiry = Expiry(options.time, options.keep) if options.keep else None
            self.tables[name] = Table(name, Stored(), source, source.types, [*key], expiry=expiry)
        elif name in self._makers and options.arrived:
            message = f"{name!r} is the table of the late events of {source.name}: rename this one"
            self.document.report((self._makers[name][0], name), message, at_key=True)

    def table(self, name: str) -> Table | None:
        if name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(name) :], name])
            where = self._makers[name][0], name
            self.document.report(where, f"these feed each other: {cycle}", at_key=True)
            return None
        if name not in self.tables:
            self._open.append(name)
            self.tables[name] = self._makers[name][1]()
            self._open.pop()
        return self.tables[name]

    def check_all(self) -> None:
        for name in self._makers:
            self.table(name)

    def source(self, where: Where, name: str) -> SourceSchema | None:
        if name not in self:
            self.document.report(where, unknown("source", name, self))
        return self.get(name)

    def __getitem__(self, name: str) -> SourceSchema | None:
        if name in self.inputs:
            return self.inputs[name]
        if name not in self._makers:
            raise KeyError(name)
        return table.as_source if (table := self.table(name)) else None

    def __contains__(self, name: object) -> bool:
        return name in self.inputs or name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.inputs | self._makers)

    def __len__(self) -> int:
        return len(self.inputs | self._makers)

    def gather(
        self, table: str, root: SourceSchema, member: Callable[[Record], Any], use: str = ""
    ) -> str:
        """Add a chain whose one step gives each root's members. Return its name."""
        step = own_step(declared_name(table), member, [root.name], table=table)
        name = f"{root.name}>{table}"
        self.gatherers[name] = Chain(root, (replace(step, use=use or step.use),), name)
        return name

    def summing(
        self, where: Where, spec: Summing | SessionSpec, source: SourceSchema, key: list[str]
    ) -> tuple[Expression | None, Aggregates]:
        """Check a filter and some aggregates."""
        condition, values = None, {}
        if spec.where and isinstance(spec, Summing):  # any fold checks its own
            with self.document.catching((*where, "where")):
                condition = checked(spec.where, source.types)
        for name, text in spec.values.items():
            with self.document.catching((*where, "values", name)):
                if name in key:
                    raise ValueError(f"{name!r} is a field of the key: give the value another name")
                values[name] = aggregate(text, source.types)
        return condition, Aggregates(values)

    def _table(self, name: str, raw: Any) -> Table | None:
        document, where = self.document, ("tables", name)
        spec = document.validate(TableSpec, raw, where)
        if not spec or not (root := self.source((*where, "row_per"), spec.row_per)):
            return None
        types = Schema(spec.fields, ()).types
        if spec.time or spec.newest or spec.sub_key or spec.model_fields_set & FOR_TOP:
            return self._shared(name, spec, root)
        key = spec.key or list(root.key.fields)
        start = ", ".join(f"{field}: {root.types[field].name}" for field in root.key.fields)
        if not spec.key and not types.keys() >= set(key):
            message = (
                f"a row needs the key of {root.name}: add {start}, or name its fields in `key`"
            )
            document.report((*where, "fields"), message)
        elif check_key(document, (*where, "key"), key, types):
            table = Table(name, spec, root, types, key, is_per_root=True)
            if table.key.classes[: len(root.key.classes)] == root.key.classes:
                return table
            message = f"the key must begin with that of {root.name} ({start}), or give `time`"
            document.report((*where, "key"), message)
        return None

    def _shared(self, name: str, spec: TableSpec, root: SourceSchema) -> Table | None:
        """A table whose key is not its root's, so that many roots may write one row."""
        document, where, entry = self.document, ("tables", name), Schema(spec.fields, ())
        count = spec.newest or spec.top
        if spec.model_fields_set & FOR_TOP:
            if not (spec.key and spec.top and spec.rank) or spec.newest or spec.time:
                message = "`top` and `rank` go together, with `key` and with no `time` or `newest`"
                document.report(where, message, at_key=True)
                return None
        elif not (spec.key and spec.time and (spec.newest or not spec.sub_key)):
            message = "`time` needs `key`, `newest` needs both, and `sub_key` needs all three"
            document.report(where, message, at_key=True)
            return None
        with document.watching() as problems:
            check_key(document, (*where, "key"), spec.key, entry.types)
            check_key(document, (*where, "sub_key"), spec.sub_key or (), entry.types)
            if time := spec.time:
                check_time(document, (*where, "time"), time, entry.types)
                order = Ranking(lambda record: to_ms(record[time]), int)
            else:
                with document.catching((*where, "rank")):
                    rank, kind = ranking(spec.rank or "", entry.types)
                    order = Ranking(rank, kind.python, spec.order == "highest")
            if count and (ENTRIES in spec.key or spec.layout != "columns"):
                option = "top" if spec.top else "newest"
                message = f"a `{option}` table has its own layout, and a field named {ENTRIES!r}"
                document.report((*where, option), message, at_key=True)
        if problems:
            return None
        group = replace(first(entry, root, order, count or 1, spec.sub_key or ()), tag=tag(spec))
        if not count:
            group = replace(group, finish=lambda summary: summary[0][3])
        listed = entry if count else None
        return Table(name, spec, root, entry.types, spec.key, group=group, time=time, entry=listed)

    def _total(self, name: str, raw: Any) -> Table | None:
        document, where = self.document, ("totals", name)
        spec = document.validate(TotalSpec, raw, where)
        if not spec or not (root := self.source((*where, "from"), spec.source)):
            return None
        every = Periods.of(spec.every, spec.timezone) if spec.every else None
        time = spec.time or root.options.time
        key = [*spec.by, *["start"] * bool(every)]
        with document.watching() as problems:
            check_key(document, (*where, "by"), spec.by, root.types)
            condition, values = self.summing(where, spec, root, key)
            if not key or len(set(key)) < len(key):
                message = "give `by`, `every` or both; `every` adds the field `start` to the key"
                document.report(where, message, at_key=True)
            elif every and not time:
                document.report((*where, "every"), f"name the `time` of {root.name}'s records")
            elif time and every:
                check_time(document, (*where, "time"), time, root.types)
            if spec.timezone and not every:
                document.report((*where, "timezone"), "`timezone` is for the periods of `every`")
        if problems:
            return None

        def member(record: Record) -> Any:
            row = {field: record[field] for field in spec.by}
            if every:
                moment = record[time or ""]
                row["start"] = None if moment is None else from_ms(every.start(to_ms(moment)))
            is_keyless = None in row.values() or [*row.values()] == [""]  # no row key is empty
            if is_keyless or (condition and not condition.of(record)):
                return DROP
            return row | {"": values.start([record])}

        def summary(root: bytes, members: Any) -> Any:
            return members[0][""]

        self.steps.setdefault(root.name, []).append(own_step(name, member, [root.name], table=name))
        self.totals[name] = Total(spec, values, member)
        named = {name for text in spec.values.values() for name in Expression(text).names}
        reads = tuple(field for field in root.types if field in named)
        group = Group(tag(spec), values.summary, summary, values.merge, values.finish, every, reads)
        if every and (root.options.time in (None, time) or time == root.options.arrived):
            group = replace(group, freezes_with=root.origin or "")
        fields = {field: root.types.get(field, "timestamp") for field in spec.by}
        fields |= {"start": "timestamp"} if every else {}
        start = "start" if every else None
        return Table(name, spec, root, {**fields, **values.types}, key, group=group, time=start)


def tag(spec: Stored, *more: Any) -> bytes:
    """Four bytes that change whenever the meaning of a definition does."""
    unused = SINCE_FORMAT_2 - spec.model_fields_set | {"checkpoint"}
    meaning = spec.model_dump(exclude={*Stored.model_fields, "send", "keep", *unused})
    return hashlib.sha256(json.dumps([meaning, more], default=str).encode()).digest()[:4]


def own_step(name: str, function: Callable[..., Any], inputs: list[str], **options: Any) -> Step:
    """Its output has a name that no job file can spell."""
    given: dict[str, Any] = {"params": {}, "many": False, "round": 0}
    given |= dict.fromkeys(("read", "table", "pace"))
    return Step(
        name=name,
        use=function.__name__,
        create=as_executor(function),
        inputs=tuple(inputs),
        outputs=(f"{name}\0{function.__name__}",),
        depths=(0,) * len(inputs),
        **given | options,
    )
