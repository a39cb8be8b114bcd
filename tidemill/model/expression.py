"""Python expressions over a record's fields. A job file is trusted like the code beside it."""

import ast
import builtins
import symtable
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache, partial
from itertools import count
from typing import Annotated, Any

from pydantic import AfterValidator

_BUILTINS = "abs all any bool dict float int len list max min round set sorted str sum zip"
FUNCTIONS = {name: getattr(builtins, name) for name in _BUILTINS.split()}
FUNCTIONS |= {"Decimal": Decimal, "date": date, "datetime": datetime, "timedelta": timedelta}
COLLECTIONS = ast.List, ast.Tuple, ast.Set, ast.comprehension


def parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError as error:
        hint = "; equality is ==" if "=" in text and "==" not in text else ""
        raise ValueError(f"{text!r} is not a Python expression: {error.msg}{hint}") from None


class Expression:
    def __init__(self, text: str, null_safe: bool = False) -> None:
        """If `null_safe`, an operation on None, or a division by zero, gives None as in SQL."""
        tree = parse(text)
        # `date` or `sum` may well be a field, so a name is a function only where it is called.
        called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        body = ast.unparse(_NullSafe().visit(tree) if null_safe else tree)
        try:
            [scope] = symtable.symtable(f"lambda: ({body})", "", "eval").get_children()
        except SyntaxError as error:
            raise ValueError(f"{text!r} is not a Python expression: {error.msg}") from None
        self.names = sorted(_free(scope) - (called & FUNCTIONS.keys()))
        """The fields that it reads."""
        fields = ", ".join(f"record[{name!r}]" for name in self.names)
        function = eval(f"lambda {', '.join(self.names)}: ({body})", {"__builtins__": FUNCTIONS})
        self.of: Callable[[Mapping[str, Any]], Any] = eval(
            f"lambda record: function({fields})", {"function": function}
        )
        if null_safe and any(isinstance(node, COLLECTIONS) for node in ast.walk(parse(text))):
            self.of = partial(_null_if_failing_on_one, self.of, self.names)


def _null_if_failing_on_one(
    of: Callable[[Mapping[str, Any]], Any], names: list[str], record: Mapping[str, Any]
) -> Any:
    """For a null within a list or a comprehension, where `_NullSafe` cannot test for it."""
    try:
        return of(record)
    except (TypeError, AttributeError):
        if any(record[name] is None for name in names):
            return None
        raise


@cache
def in_step(text: str, null_safe: bool) -> Callable[[Mapping[str, Any]], Any]:
    """Return a step's expression. Where Python would fail on a null, it gives what a total does.

    With `null_safe` it does so everywhere, as in `p != 0`, which Python holds true of None.
    """
    as_in_total = Expression(text, null_safe=True).of
    if null_safe:
        return as_in_total
    as_in_python = Expression(text).of

    def of(record: Mapping[str, Any]) -> Any:
        try:
            return as_in_python(record)
        except (TypeError, AttributeError):
            return as_in_total(record)  # which fails again, unless a null was the cause

    return of


def passes_nulls(text: str) -> bool:
    """Say if Python may hold this test true of a null, which a total would leave out."""
    nodes = list(ast.walk(parse(text)))
    is_negated = any(isinstance(node, ast.NotEq | ast.NotIn | ast.Not) for node in nodes)
    return is_negated and not any(map(_is_none, nodes))


class _NullSafe(ast.NodeTransformer):
    """Turns `a / b` into `None if (x := a) is None or not (y := b) else x / y`, and so on."""

    def __init__(self) -> None:
        self._names = (f"_{number}_" for number in count())

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
            return node  # in which Python allows no :=
        if isinstance(node, ast.FormattedValue):  # whose format is text, and no expression
            node.value = self.visit(node.value)
            return node
        is_logic = isinstance(node, ast.BoolOp) and _is_logic(node)
        super().generic_visit(node)
        if is_logic and isinstance(node, ast.BoolOp):
            names = [next(self._names) for _ in node.values]
            decides = "" if isinstance(node.op, ast.Or) else " is not None and not {0}"
            choices = (
                f"{name} if ({name} := ({ast.unparse(value)})){decides.format(name)} else "
                for name, value in zip(names, node.values, strict=True)
            )
            return parse(f"{''.join(choices)}None if None in [{', '.join(names)}] else {names[-1]}")
        tests: list[str] = []

        def guard(operand: ast.expr, test: str = "{} is None") -> ast.expr:
            name = next(self._names)
            tests.append(test.format(f"({name} := ({ast.unparse(operand)}))"))
            return ast.Name(name)

        match node:
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]) if _is_none(
                left
            ) or _is_none(right):
                node.ops = [ast.Is() if isinstance(op, ast.Eq) else ast.IsNot()]
            case ast.BinOp(op=ast.Mod()):
                if isinstance(values := node.right, ast.Tuple):
                    values.elts = list(map(guard, values.elts))
                node.left, node.right = guard(node.left), guard(node.right)
                left_name, right_name = map(ast.unparse, (node.left, node.right))
                # On text it formats, and a zero is as good as any number.
                is_text = f"{left_name}.__class__ in (''.__class__, b''.__class__)"
                tests.append(f"({right_name} == 0 and not {is_text})")
            case ast.BinOp(op=ast.Div() | ast.FloorDiv()):
                node.left, node.right = guard(node.left), guard(node.right, "{} in (None, 0)")
            case ast.BinOp():
                node.left, node.right = guard(node.left), guard(node.right)
            case ast.JoinedStr(parts):
                for part in parts:
                    if isinstance(part, ast.FormattedValue):
                        part.value = guard(part.value)
            case ast.UnaryOp():
                node.operand = guard(node.operand)
            case ast.Compare(ops=[op, *_]) if not isinstance(op, ast.Is | ast.IsNot):
                node.left, *node.comparators = map(guard, [node.left, *node.comparators])
            case ast.Attribute() | ast.Subscript():
                node.value = guard(node.value)
            case ast.Call() if not any(isinstance(each, ast.Starred) for each in node.args):
                node.func = node.func if isinstance(node.func, ast.Name) else guard(node.func)
                node.args = [each if _is_none(each) else guard(each) for each in node.args]
        return parse(f"None if {' or '.join(tests)} else {ast.unparse(node)}") if tests else node


def _is_none(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _is_logic(node: ast.BoolOp) -> bool:
    """Beside a test, `and` and `or` have three values. `a or 0` keeps its meaning."""
    return any(map(_is_test, node.values)) and not isinstance(node.values[-1], ast.Constant)


def _is_test(node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp):
        return _is_logic(node)
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)


def _free(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_free, scope.get_children()))


def _valid(text: str) -> str:
    Expression(text)
    return text


ExpressionText = Annotated[str, AfterValidator(_valid)]
