"""Python expressions over a record's fields. A job file is trusted like the code beside it."""

import ast
import builtins
import symtable
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cache
from itertools import count
from typing import Annotated, Any

from pydantic import AfterValidator

_BUILTINS = "abs all any bool dict float int len list max min round set sorted str sum zip"
FUNCTIONS = {name: getattr(builtins, name) for name in _BUILTINS.split()}
FUNCTIONS |= {"Decimal": Decimal, "date": date, "datetime": datetime, "timedelta": timedelta}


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
        is_logic = isinstance(node, ast.BoolOp) and _is_test(node)
        super().generic_visit(node)
        if is_logic and isinstance(node, ast.BoolOp):
            final, names = isinstance(node.op, ast.Or), [next(self._names) for _ in node.values]
            pairs = zip(names, map(ast.unparse, node.values), strict=True)
            decided = " or ".join(f"({name} := ({text})) is {final}" for name, text in pairs)
            return parse(
                f"{final} if {decided} else None if None in [{', '.join(names)}] else {not final}"
            )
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
                node.left, node.right = guard(node.left), guard(node.right)
                left_name, right_name = map(ast.unparse, (node.left, node.right))
                # On text it formats, and a zero is as good as any number.
                is_text = f"{left_name}.__class__ in (''.__class__, b''.__class__)"
                tests.append(f"({right_name} == 0 and not {is_text})")
            case ast.BinOp(op=ast.Div() | ast.FloorDiv()):
                node.left, node.right = guard(node.left), guard(node.right, "{} in (None, 0)")
            case ast.BinOp():
                node.left, node.right = guard(node.left), guard(node.right)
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


def _is_test(node: ast.expr) -> bool:
    """Between tests, `and` and `or` have three values. Elsewhere `a or 0` keeps its meaning."""
    if isinstance(node, ast.BoolOp):
        return all(map(_is_test, node.values))
    return isinstance(node, ast.Compare) or isinstance(getattr(node, "op", None), ast.Not)


def _free(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_free, scope.get_children()))


def _valid(text: str) -> str:
    Expression(text)
    return text


ExpressionText = Annotated[str, AfterValidator(_valid)]
