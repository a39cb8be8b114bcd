"""Aggregates whose partial results merge to the same value in any order and grouping."""

import ast
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Context, Decimal
from functools import reduce
from typing import Any, NamedTuple

from tidemill.model.errors import InputError, unknown
from tidemill.model.expression import Expression, parse
from tidemill.model.inference import NUMBERS, check_types, type_of
from tidemill.model.records import Record, convert
from tidemill.model.types import TYPES, Type

KINDS = "count", "sum", "average", "least", "most", "distinct"
# Wide enough to add any floats exactly, so that a sum does not depend on its order.
WIDE = Context(prec=4000, traps=[])
INT, FLOAT, DECIMAL = TYPES["int"], TYPES["float"], TYPES["decimal"]


class Aggregate(NamedTuple):
    kind: str
    type: Type
    partial: Any
    """The type of a partial result, as it is stored."""
    start: Callable[[Sequence[Record]], Any]
    merge: Callable[[Sequence[Any]], Any]
    finish: Callable[[Any], Any] = lambda partial: partial


class Aggregates:
    """A row's aggregates together. A summary is a partial result for each."""

    def __init__(self, each: Mapping[str, Aggregate]) -> None:
        self.each = each
        self.types = {name: aggregate.type for name, aggregate in each.items()}
        self.summary: Any = tuple[*(aggregate.partial for aggregate in each.values())]  # type: ignore[misc]
        self._starts = [aggregate.start for aggregate in each.values()]
        self._merges = [aggregate.merge for aggregate in each.values()]
        self._finishes = [aggregate.finish for aggregate in each.values()]

    def start(self, records: Sequence[Record]) -> Any:
        return [start(records) for start in self._starts]

    def merge(self, summaries: Sequence[Any]) -> Any:
        if len(summaries) == 1:
            return summaries[0]
        columns = zip(*summaries, strict=True)
        return [merge(column) for merge, column in zip(self._merges, columns, strict=True)]

    def finish(self, summary: Any) -> Record:
        parts = zip(self.each, self._finishes, summary, strict=True)
        return {name: finish(partial) for name, finish, partial in parts}


def aggregate(text: str, types: Mapping[str, Type]) -> Aggregate:
    """Read `count`, or `KIND(EXPRESSION)`. Raises ValueError."""
    match parse(text):
        case ast.Name("count"):
            return Aggregate("count", INT, int, len, sum)
        case ast.Call(ast.Name(kind), [argument], []) if kind in KINDS:
            expression = checked(ast.unparse(argument), types)
            return _aggregate(kind, expression.of, _type(kind, argument, expression, types))
        case ast.Call(ast.Name(kind)) | ast.Name(kind) if kind not in KINDS:
            raise ValueError(unknown("aggregate", kind, KINDS))
    raise ValueError(f"{text!r} is not an aggregate: write count, or one such as sum(price)")


def ranking(text: str, types: Mapping[str, Type]) -> tuple[Callable[[Record], Any], Type]:
    """Read an expression to order records by. Returns it, and its type. Raises ValueError."""
    expression = checked(text, types)
    kind = _type("order", parse(text), expression, types)

    def rank(record: Record) -> Any:
        value = expression.of(record)
        return convert("rank", kind, value) if value == value else None  # NaN has no place

    return rank, kind


def checked(text: str, fields: Iterable[str]) -> Expression:
    expression = Expression(text, null_safe=True)
    for name in set(expression.names).difference(fields):
        raise ValueError(unknown("field", name, fields))
    if isinstance(fields, Mapping):
        check_types(parse(text), fields)
    return expression


def number_type(tree: ast.expr, operands: Iterable[Type]) -> Type:
    """Return the type that arithmetic over these gives."""
    classes = {kind.python for kind in operands}
    classes |= {type(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    if Decimal in classes or any(getattr(node, "id", "") == "Decimal" for node in ast.walk(tree)):
        return DECIMAL
    divides = any(isinstance(n, ast.Div) or getattr(n, "id", "") == "float" for n in ast.walk(tree))
    return FLOAT if float in classes or divides else INT


def _type(kind: str, tree: ast.expr, expression: Expression, types: Mapping[str, Type]) -> Type:
    found = types[tree.id] if isinstance(tree, ast.Name) else type_of(tree, types)
    if not found or (found.python in NUMBERS and not isinstance(tree, ast.Name)):
        return number_type(tree, (types[name] for name in expression.names))
    is_number = found.python in (int, float, Decimal)
    if (kind in ("sum", "average") and not is_number) or (kind != "count" and found.python is Any):
        raise ValueError(f"{ast.unparse(tree)!r} is {found.name}, which has no {kind}")
    return found


def _aggregate(kind: str, of: Callable[[Record], Any], type_: Type) -> Aggregate:
    def known(records: Sequence[Record]) -> list[Any]:
        # NaN does not equal itself, and has no place in an order.
        return [value for value in map(of, records) if value is not None and value == value]

    def typed(records: Sequence[Record]) -> list[Any]:
        return [v if type(v) is type_.plain else convert(kind, type_, v) for v in known(records)]

    def summed(records: Sequence[Record]) -> tuple[int, Decimal]:
        if type_ is INT:
            values = [value + 0 for value in known(records)]
            # Whether it fits in 64 bits is asked of the whole sum, which names its group.
            whole = sum(values)
            return len(values), Decimal(whole if type(whole) is int else convert(kind, INT, whole))
        return len(values := typed(records)), _add(map(Decimal, values))

    def added(partials: Sequence[tuple[int, Decimal]]) -> tuple[int, Decimal]:
        return sum(count for count, _ in partials), _add(total for _, total in partials)

    def extreme(values: Iterable[Any]) -> Any:
        found = (min if kind == "least" else max)(
            (v for v in values if v is not None), default=None
        )
        return _plainest(found, type_)

    def counted(records: Sequence[Record]) -> int:
        return sum([value is not False for value in known(records)])

    def total(partial: tuple[int, Decimal]) -> Any:
        if type_ is INT and not -(2**63) <= partial[1] < 2**64:
            raise InputError("a sum of ints has passed 64 bits: sum decimals instead")
        return type_.python(partial[1]) if partial[0] else None

    def average(partial: tuple[int, Decimal]) -> float | None:
        return float(partial[1]) / partial[0] if partial[0] else None

    def spelled(records: Sequence[Record]) -> set[str]:
        return {v if type(v) is str else str(_plainest(v, type_)) for v in known(records)}

    match kind:
        case "count":
            return Aggregate(kind, INT, int, counted, sum)
        case "sum":
            return Aggregate(kind, type_, tuple[int, Decimal], summed, added, total)
        case "average":
            return Aggregate(kind, FLOAT, tuple[int, Decimal], summed, added, average)
        case "distinct":
            return Aggregate(kind, INT, set[str], spelled, lambda sets: set().union(*sets), len)
    return Aggregate(kind, type_, type_.python | None, lambda each: extreme(typed(each)), extreme)


def _add(numbers: Iterable[Decimal]) -> Decimal:
    return reduce(WIDE.add, numbers, Decimal(0))


def _plainest(value: Any, kind: Type) -> Any:
    """Of equal values, such as 1.0 and 1.00, always the same one."""
    if isinstance(value, Decimal) and kind.scale is None:
        return value.normalize(WIDE)
    return value + 0.0 if isinstance(value, float) else value
