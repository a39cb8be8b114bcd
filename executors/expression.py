"""Python expressions over a record's fields. A job file is trusted like the code beside it."""

import ast
import builtins
import symtable
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator

_BUILTINS = "abs all any bool dict float int len list max min round set sorted str sum zip"
FUNCTIONS = {name: getattr(builtins, name) for name in _BUILTINS.split()}
FUNCTIONS |= {"Decimal": Decimal, "date": date, "datetime": datetime, "timedelta": timedelta}


class Expression:
    def __init__(self, text: str) -> None:
        try:
            tree = ast.parse(text.strip(), mode="eval")
            body = ast.unparse(tree)
            [scope] = symtable.symtable(f"lambda: ({body})", "", "eval").get_children()
        except SyntaxError as error:
            hint = "; equality is ==" if "=" in text and "==" not in text else ""
            raise ValueError(f"{text!r} is not a Python expression: {error.msg}{hint}") from None
        # `date` or `sum` may well be a field, so a name is a function only where it is called.
        called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
        self.names = sorted(_free(scope) - (called & FUNCTIONS.keys()))
        """The fields that it reads."""
        fields = ", ".join(f"record[{name!r}]" for name in self.names)
        function = eval(f"lambda {', '.join(self.names)}: ({body})", {"__builtins__": FUNCTIONS})
        self.of: Callable[[Mapping[str, Any]], Any] = eval(
            f"lambda record: function({fields})", {"function": function}
        )


def _free(scope: symtable.SymbolTable) -> set[str]:
    names = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return names.union(*map(_free, scope.get_children()))


def _valid(text: str) -> str:
    Expression(text)
    return text


ExpressionText = Annotated[str, AfterValidator(_valid)]
