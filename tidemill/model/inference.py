"""What `check` can tell of an expression from the declared types of its fields."""

import ast
from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any

from tidemill.model.types import TYPES, Type

Types = Mapping[str, Type | None]
NUMBERS = int, float, Decimal, bool
STR = TYPES["str"]
CALLED = {"str": STR, "date": TYPES["date"], "datetime": TYPES["timestamp"]}
TEXT_METHODS = {"lower", "upper", "title", "strip", "lstrip", "rstrip", "replace", "format", "join"}
TO_TEXT = {"strftime", "isoformat"}


def type_of(tree: ast.expr, types: Types) -> Type | None:
    """Return None if it cannot be told. Of arithmetic on numbers it cannot."""
    match tree:
        case ast.Name(name):
            found = types.get(name)
            return found if found and found.python is not Any else None
        case ast.Constant(value):
            return TYPES.get(type(value).__name__)
        case ast.JoinedStr():
            return STR
        case ast.IfExp(_, body, orelse):
            return _common([body, orelse], types)
        case ast.BoolOp(ast.Or(), values):
            return _common(values, types)
        case ast.Call(ast.Name("min" | "max"), [_, _, *_] as values):
            return _common(values, types)
        case ast.Call(ast.Name(name)):
            return CALLED.get(name)
        case ast.Call(ast.Attribute(value, method)) if found := type_of(value, types):
            if method in TO_TEXT or (found is STR and method in TEXT_METHODS):
                return STR
            return TYPES["date"] if method == "date" else found if method == "replace" else None
        case ast.Subscript(value) | ast.BinOp(value) if type_of(value, types) is STR:
            return STR
        case ast.BinOp(moment, ast.Add() | ast.Sub(), ast.Call(ast.Name("timedelta"))):
            return type_of(moment, types)
    return None


def check_types(tree: ast.expr, types: Types) -> None:
    """Raise ValueError for an operation that would fail on any record without nulls."""
    if any(isinstance(node, ast.comprehension | ast.Lambda) for node in ast.walk(tree)):
        return  # its own names may hide fields
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            for op, sides in zip(node.ops, pairwise([node.left, *node.comparators]), strict=True):
                if isinstance(op, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                    _check_alike(sides, types, "compared with")
        elif isinstance(node, ast.Attribute) and (kind := type_of(node.value, types)):
            if isinstance(kind.python, type) and not hasattr(kind.python, node.attr):
                raise ValueError(f"{ast.unparse(node.value)} ({kind.name}) has no {node.attr!r}")
        elif isinstance(node, ast.BinOp):
            kinds = [type_of(side, types) for side in (node.left, node.right)]
            if {kind.python for kind in kinds if kind} == {Decimal, float}:
                raise ValueError(
                    'a decimal and a float do not mix: write Decimal("0.1"), or float(x)'
                )
            if isinstance(node.op, ast.Add | ast.Sub):
                _check_alike((node.left, node.right), types, "combined with")


def _check_alike(sides: tuple[ast.expr, ast.expr], types: Types, verb: str) -> None:
    left, right = (type_of(side, types) for side in sides)
    if left and right and _family(left) != _family(right):
        ours, theirs = map(ast.unparse, sides)
        is_time = {left.python, right.python} & {date, datetime}
        hint = ": write a time as date(2020, 1, 31), or a span as timedelta(days=1)" * bool(is_time)
        raise ValueError(f"{ours} ({left.name}) cannot be {verb} {theirs} ({right.name}){hint}")


def _common(choices: list[ast.expr], types: Types) -> Type | None:
    """The type of one among several, of which some may be the constant None."""
    found = [type_of(each, types) for each in choices if ast.unparse(each) != "None"]
    return found[0] if len({kind and kind.python for kind in found}) == 1 else None


def _family(kind: Type) -> object:
    return NUMBERS if kind.python in NUMBERS else kind.python
