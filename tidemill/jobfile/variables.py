"""Check the variables and the rules."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date, datetime
from typing import Any

from tidemill.jobfile.document import Where
from tidemill.jobfile.references import References
from tidemill.jobfile.sources import check_key, check_time
from tidemill.jobfile.tables import Tables, own_step, tag
from tidemill.model.aggregates import DECIMAL, FLOAT, Aggregates, checked, number_type
from tidemill.model.errors import InputError, unknown
from tidemill.model.executor import DROP
from tidemill.model.expression import Expression, parse
from tidemill.model.job import Absence, Chain, Formula, Log, Node, Rule, Window
from tidemill.model.limits import MAX_GROUP_KEY_BYTES, MAX_PERIODS
from tidemill.model.periods import Periods
from tidemill.model.records import Key, Record
from tidemill.model.schemas import ALERT_ID, END, Expiry, SourceSchema, Table
from tidemill.model.spec import AbsenceSpec, FormulaSpec, RuleSpec, WindowSpec
from tidemill.model.times import END_OF_TIME, span_text, to_ms
from tidemill.model.types import TYPES, Type
from tidemill.model.wiring import Read


class Variables:
    def __init__(self, known: Tables) -> None:
        self._tables, self._document = known, known.document
        self.nodes: dict[str, Node] = {}
        self.absences: dict[str, Absence] = {}
        known.declare("variables", self._variable)
        known.declare("rules", self._rule)

    def _variable(self, name: str, raw: Any) -> Table | None:
        where = "variables", name
        if not isinstance(raw, dict) or raw.keys() & {"from", "window", "by"}:
            window = self._document.validate(WindowSpec, raw, where)
            return self._window(name, window) if window else None
        spec = self._document.validate(FormulaSpec, raw, where)
        if not spec:
            return None
        texts: dict[Where, str] = {(*where, "values", n): text for n, text in spec.values.items()}
        if not (found := self._formula(name, texts, set())):
            return None
        for field in spec.values.keys() & {END, *found[0].key.fields}:
            self._document.report((*where, "values", field), f"{field!r} is a field of the key")
        return self._add(found[0], spec, found[1])

    def _rule(self, name: str, raw: Any) -> Table | None:
        document, where = self._document, ("rules", name)
        is_absence = isinstance(raw, dict) and raw.keys() & {"after", "expect"}
        spec = document.validate(AbsenceSpec if is_absence else RuleSpec, raw, where)
        for index, receiver in enumerate(spec.send if spec else ()):
            if receiver not in (known := document.section("receivers")):
                document.report((*where, "send", index), unknown("receiver", receiver, known))
        if isinstance(spec, AbsenceSpec):
            return self._absence(name, spec)
        if not isinstance(spec, RuleSpec):
            return None
        if not (found := self._formula(name, {(*where, "when"): spec.when}, {"threshold"})):
            return None
        if (spec.hits - 1) * (every := found[0].periods.length) >= (spec.within or 1):
            message = f"{spec.hits} hits need `within: {span_text(spec.hits * every)}`"
            document.report((*where, "hits"), f"{message}, or longer")
        for field in {ALERT_ID, "values"} & set(found[0].key.fields):
            document.report(
                (*where, "when"),
                f"an alert has a field {field!r} of its own, so it cannot be in `by`",
            )
        rule = Rule(**vars(found[0]), options=spec, digest=tag(spec).hex())
        return self._add(rule, spec, {ALERT_ID: TYPES["str"], "values": TYPES["json"]})

    def _window(self, name: str, spec: WindowSpec) -> Table | None:
        document, where = self._document, ("variables", name)
        if not (source := self._tables.source((*where, "from"), spec.source)):
            return None
        every, options = Periods.of(spec.every or spec.window, spec.timezone), source.options
        size = every.span(spec.window) or 0
        types = source.types | dict.fromkeys(spec.split, TYPES["str"])
        with document.watching() as problems:
            check_key(document, (*where, "by"), spec.by, types)
            condition, values = self._tables.summing(where, spec, source, [*spec.by, END])
            for part, text in spec.split.items():
                with document.catching((*where, "split", part)):
                    checked(text, source.types)
                    if part not in spec.by:
                        raise ValueError(f"name {part!r} in `by`")
            self._check_time(where, spec, source)
            if not 0 < size <= MAX_PERIODS * every.length:
                message = f"a window is 1 to {MAX_PERIODS} times as long as `every`"
                document.report((*where, "window"), message)
            if options.keep and options.keep < size + options.lateness:
                message = f"the `keep` of {source.name} must cover its lateness and this window"
                document.report((*where, "window"), message)
        if problems:
            return None
        key = Key(spec.by, types)
        by = ", ".join(f"{f} in {spec.split[f]}" if f in spec.split else f for f in spec.by)
        title = f"the events of {source.name} by ({by}) every {every}"
        log, chain = (
            Log(title, key, every, options.lateness, (), source, _keys(key, spec.split)),
            "",
        )
        if source.is_event:
            self._tables.add_late_table(source)
        else:
            typed = {field: kind.name for field, kind in source.types.items()}
            title = f"the rows of {source.name} in {name}"
            log = replace(log, name=title, lateness=spec.lateness, tag=tag(spec, typed))
            member = _member(log, spec.time or options.time or "", condition, values)
            chain = self._tables.gather(name, source, member)
        self.nodes.setdefault(title, log)
        reads = tuple((title, back) for back in range(0, size, every.length))
        window = Window(name, key, every, log.lateness, reads, log, size, condition, values)
        return self._add(window, spec, values.types, source, chain)

    def _check_time(self, where: Where, spec: WindowSpec, source: SourceSchema) -> None:
        report, time = self._document.report, spec.time or source.options.time
        if source.is_event:
            for option in {"time", "lateness"} & spec.model_fields_set:
                report((*where, option), f"events have the `{option}` of their source", at_key=True)
            return
        if time:
            check_time(self._document, (*where, "time"), time, source.types)
        else:
            report((*where, "from"), f"name the `time` of {source.name}'s rows")
        origin = source
        while origin.table and not (origin.table.group and origin.table.group.freezes_with):
            origin = origin.table.root
        if origin.options.keep:
            report(
                (*where, "from"),
                f"its rows expire with {origin.name}, which would look like a fall: read those "
                "events, or a total of them by period",
            )

    def _formula(
        self, name: str, texts: Mapping[Where, str], names: set[str]
    ) -> tuple[Formula, dict[str, Type]] | None:
        finder, values, types = References(self._read), {}, {}
        with self._document.watching() as problems:
            for where, text in texts.items():
                with self._document.catching(where):
                    tree = finder.visit(parse(text))
                    nodes = [self.nodes[each.variable] for each in finder.found.values()]
                    if not nodes:
                        raise ValueError("this reads no variable: write VARIABLE.VALUE")
                    if len({(n.key.fields, n.key.classes, n.periods) for n in nodes}) > 1:
                        raise ValueError("these variables must have the same `by` and `every`")
                    known = {*finder.found, *nodes[0].key.fields, *names}
                    values[field := str(where[-1])] = checked(ast.unparse(tree), known)
                    types[field] = _type(tree, [finder.types.get(n) for n in values[field].names])
        if problems or finder.is_broken:
            return None
        first, lateness = nodes[0], max(node.lateness for node in nodes)
        found, step = finder.found.values(), first.periods.length
        reads = tuple(
            sorted({(each.variable, back) for each in found for back in each.backs(step)})
        )
        return Formula(name, first.key, first.periods, lateness, reads, finder.found, values), types

    def _read(self, name: str) -> tuple[Node, Table] | None:
        if name not in (known := self._document.section("variables")):
            raise ValueError(unknown("variable", name, known))
        table = self._tables.table(name)
        return (self.nodes[name], table) if table and name in self.nodes else None

    def _add(
        self,
        node: Node,
        spec: WindowSpec | FormulaSpec | RuleSpec,
        types: Mapping[str, Type],
        root: SourceSchema | None = None,
        chain: str = "",
    ) -> Table:
        self.nodes[node.name] = node
        if not root:
            first = self._tables.tables[node.reads[0][0]]
            assert first
            root = first.root
        key = dict(zip(node.key.fields, node.key.types, strict=True)) | {END: TYPES["int"]}
        expiry = Expiry(END, spec.keep) if spec.keep else None
        fields = {**key, **types}
        return Table(node.name, spec, root, fields, [*key], time=END, expiry=expiry, chain=chain)

    def _absence(self, name: str, spec: AbsenceSpec) -> Table | None:
        document, where = self._document, ("rules", name)
        after, expect = (self._timed(where, option, spec) for option in ("after", "expect"))
        if not (after and expect):
            return None
        ours, theirs = Key(spec.by, after.types), Key(spec.by, expect.types)
        kept, lateness = after.options.keep, max(s.options.lateness for s in (after, expect))
        if ours.classes != theirs.classes:
            document.report((*where, "by"), f"{after.name} and {expect.name} declare it unalike")
        if expect.options.keep and not (kept and kept <= expect.options.keep):
            message = f"{expect.name} would expire first, and seem absent: keep it at least as long"
            document.report((*where, "expect"), message)
        if kept and kept < spec.within + lateness:
            message = f"the `keep` of {after.name} must cover the lateness and this wait"
            document.report((*where, "within"), message)
        fields = list(dict.fromkeys([*after.key.fields, *spec.by]))

        def counts(source: SourceSchema, record: Record) -> bool:
            return record[source.options.time or ""] is not None and not source.is_late(record)

        def ask(record: Record) -> Any:
            return tuple(record[field] for field in spec.by)

        def absent(record: Record, found: list[Record]) -> Record | None:
            if None in ask(record) or not counts(after, record):
                return None
            end = (start := after.times(record)[0]) + spec.within
            if any(
                counts(expect, each) and start <= expect.times(each)[0] <= end for each in found
            ):
                return None
            return {field: record[field] for field in fields} | {END: end}

        columns = tuple(map(expect.options.stored_name, ours.fields))
        read = Read(expect.name, columns, children=True, own=ours.fields == after.key.fields)
        asking = own_step(name, ask, [after.name], read=read)
        steps = asking, own_step(name, absent, [after.name, *asking.outputs], table=name, round=1)
        self._tables.steps.setdefault(after.name, []).extend(steps)
        self.absences[name] = Absence(name, spec, tag(spec).hex(), lateness, Chain(after, steps))
        for source in after, expect:
            self._tables.add_late_table(source)
        types = {f: after.types[f] for f in fields} | {END: TYPES["int"], ALERT_ID: TYPES["str"]}
        return Table(name, spec, after, types, after.key.fields, is_per_root=True)

    def _timed(self, where: Where, option: str, spec: AbsenceSpec) -> SourceSchema | None:
        name, inputs = getattr(spec, option), self._tables.inputs
        if name not in inputs:
            self._document.report((*where, option), unknown("source", name, inputs))
        elif (source := inputs[name]) and not source.options.time:
            self._document.report((*where, option), f"give the source {name} a `time`")
        elif source and check_key(self._document, (*where, "by"), spec.by, source.types):
            return source
        return None


def _type(tree: ast.expr, operands: list[Type | None]) -> Type:
    """A formula sees decimals as floats, so that it can mix them with any number."""
    if isinstance(tree, ast.Compare) or isinstance(getattr(tree, "op", None), ast.Not):
        return TYPES["bool"]
    if isinstance(tree, ast.BoolOp) and isinstance(tree.values[-1], ast.Compare):
        return TYPES["bool"]
    if isinstance(tree, ast.IfExp) and _type(tree.body, operands) in (TYPES["str"], TYPES["bool"]):
        return _type(tree.body, operands)
    if isinstance(tree, ast.JoinedStr) or isinstance(getattr(tree, "value", None), str):
        return TYPES["str"]
    if isinstance(tree, ast.BinOp) and any(o and o.python in (date, datetime) for o in operands):
        raise ValueError("a formula does arithmetic on numbers: keep this time as an int of ms")
    found = operands[0] if isinstance(tree, ast.Name) else None
    found = found or number_type(tree, filter(None, operands))
    return FLOAT if found.python is DECIMAL.python else found


def _member(
    log: Log, time: str, condition: Expression | None, values: Aggregates
) -> Callable[[Record], Any]:
    """Return the step that gives what a table's row adds to a window."""

    def member(record: Record) -> Any:
        if record[time] is None or (condition and not condition.of(record)):
            return DROP
        if not 0 <= (at := to_ms(record[time])) < END_OF_TIME:
            raise InputError("a window's times lie between 1970 and 9999; an int counts ms")
        return {"keys": log.keys(record), "time": at, "payload": values.start([record])}

    return member


def _keys(key: Key, split: Mapping[str, str]) -> Callable[[Record], list[bytes]]:
    """Return the function that gives an event's keys. One with a null in its key has none."""
    fields, encode = key.fields, key.encode

    def whole(record: Record) -> list[bytes]:
        if (packed := encode([record[field] for field in fields])) is None:
            return []
        if len(packed) > MAX_GROUP_KEY_BYTES:
            raise InputError(
                f"({', '.join(fields)}) is over the limit of {MAX_GROUP_KEY_BYTES} bytes"
            )
        return [packed]

    if not split:
        return whole
    [(name, text)] = split.items()
    parts_of = Expression(text, null_safe=True).of

    def each(record: Record) -> list[bytes]:
        try:
            if not isinstance(parts := parts_of(record) or [], list | tuple | set):
                raise TypeError(f"it gave {type(parts).__name__}, not a list")
        except Exception as error:
            raise InputError(f"`split` failed: {error}") from None
        return list({key for part in parts for key in whole(record | {name: part})})

    return each
