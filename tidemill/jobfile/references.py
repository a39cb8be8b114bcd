"""What a formula or a rule reads of the variables: their values, and baselines of those."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from tidemill.model.aggregates import FLOAT
from tidemill.model.errors import unknown
from tidemill.model.inference import NUMBERS
from tidemill.model.job import Node, Reference, Window
from tidemill.model.limits import MAX_BASELINE
from tidemill.model.periods import parse_length
from tidemill.model.schemas import Table
from tidemill.model.types import Type

MOVING, ACROSS = ("mean", "spread"), ("mean_of_all", "spread_of_all")


class References(ast.NodeTransformer):
    """Puts a plain name in the place of each `a.b`, `a.ago("7d").b` and `mean(a.b, "7d")`."""

    def __init__(self, read: Callable[[str], tuple[Node, Table] | None]) -> None:
        self._read = read
        self.found: dict[str, Reference] = {}
        self.types: dict[str, Type] = {}
        self.is_broken = False

    def visit_Call(self, call: ast.Call) -> ast.AST:
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Name):
            return call  # a method of a key's field
        if (function := getattr(call.func, "id", "")) not in (*MOVING, *ACROSS):
            return self.generic_visit(call)
        match call.args:
            case [ast.Attribute(ast.Name()) as value, ast.Constant(span)] if function in MOVING:
                reference, node, kind = self._reference(value)
                if not 0 < (back := _back(node, span)) <= MAX_BASELINE * node.periods.length:
                    raise ValueError(f"a baseline goes over 1 to {MAX_BASELINE} windows")
            case [ast.Attribute(ast.Name()) as value] if function in ACROSS:
                (reference, node, kind), back = self._reference(value), 0
            case _:
                rest = ', "7d"' * (function in MOVING)
                raise ValueError(f"write {function}(VARIABLE.x{rest})")
        if kind.python not in NUMBERS:
            raise ValueError(f"{reference.text} is {kind.name}, which has no {function}")
        reference = replace(reference, text=ast.unparse(call), back=back)
        return self._named(
            replace(reference, statistic="mean" if "mean" in function else "spread"), FLOAT
        )

    def visit_Attribute(self, tree: ast.Attribute) -> ast.AST:
        reference, _, kind = self._reference(tree)
        return self._named(reference, kind)

    def _reference(self, tree: ast.Attribute) -> tuple[Reference, Node, Type]:
        match tree.value:
            case ast.Name(name):
                (node, table), back = self._variable(name), 0
            case ast.Attribute(ast.Name(name), "previous"):
                node, table = self._variable(name)
                back = node.size if isinstance(node, Window) else node.periods.length
            case ast.Call(ast.Attribute(ast.Name(name), "ago"), [ast.Constant(span)]):
                node, table = self._variable(name)
                back = _back(node, span)
            case _:
                raise ValueError('write VARIABLE.x, VARIABLE.previous.x or VARIABLE.ago("7d").x')
        if tree.attr not in (values := table.types.keys() - table.key.fields):
            raise ValueError(unknown(f"value of {name}", tree.attr, values))
        default = 0 if not back and _is_zero_if_absent(node, tree.attr) else None
        reference = Reference(ast.unparse(tree), name, back, tree.attr, default)
        return reference, node, table.types[tree.attr]

    def _variable(self, name: str) -> tuple[Node, Table]:
        if not (read := self._read(name)):
            self.is_broken = True
            raise ValueError(f"the variable {name} has a mistake")
        return read

    def _named(self, reference: Reference, kind: Type) -> ast.Name:
        alias = f"{reference.variable}_{reference.back}{reference.statistic}_{reference.field}"
        self.found[alias], self.types[alias] = reference, kind
        return ast.Name(alias)


def _back(node: Node, span: object) -> int:
    length = 0 if re.fullmatch(r"0[a-z ]*", str(span)) else parse_length(span)
    if (back := node.periods.span(length)) is None:
        raise ValueError(f"the windows of {node.name} end every {node.periods}")
    return back


def _is_zero_if_absent(node: Node, field: str) -> bool:
    """A sum of no events has been null since the first release. That of no rows is zero."""
    if not isinstance(node, Window):
        return False
    kind = node.values.each[field].kind
    return kind in ("count", "distinct") or (kind == "sum" and not node.log.source.is_event)
