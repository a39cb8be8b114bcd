"""A job's queries: functions over its tables, which `serve` calls with a request's parameters."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import ValidationError, create_model

from tidemill.model.errors import InputError, described
from tidemill.model.records import Record
from tidemill.model.spec import Options

Reader = Callable[[str, Sequence[Sequence[Any]]], list[Record | None]]


class QueryTables:
    """What a query sees of the job: the rows as they are now. A key's values may be text."""

    def __init__(self, read: Reader) -> None:
        self._read = read

    def get(self, table: str, *key: Any) -> Record | None:
        return self._read(table, [key])[0]

    def get_many(self, table: str, keys: Iterable[Any]) -> list[Record | None]:
        """Read them in one call. A key of several fields is a tuple."""
        return self._read(table, [key if isinstance(key, tuple) else (key,) for key in keys])


class Query:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Its annotations say what its parameters are, by default text. Raises ValueError."""
        self.function, parameters = function, inspect.signature(function).parameters.values()
        if not parameters or any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters):
            raise ValueError("a query takes the tables, and then only parameters that have names")
        try:
            hints = get_type_hints(function)
            fields: dict[str, Any] = {
                p.name: (hints.get(p.name, str), ... if p.default is p.empty else p.default)
                for p in list(parameters)[1:]
            }
            self._options = create_model("Query", __base__=Options, **fields)
        except Exception as error:
            problem = described(error).partition(". ")[0]
            raise ValueError(f"no request can give its parameters: {problem}") from None
        self._lists = {name for name, (kind, _) in fields.items() if _is_list(kind)}

    def options(self, pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
        """Gather a request's parameters. One is repeated for each element of a list."""
        values: dict[str, list[str]] = defaultdict(list)
        for name, value in pairs:
            values[name].append(value)
        return {name: v if name in self._lists or v[1:] else v[0] for name, v in values.items()}

    def answer(self, read: Reader, options: Mapping[str, Any]) -> Any:
        try:
            checked = dict(self._options(**options))
        except ValidationError as failure:
            error = failure.errors()[0]
            raise InputError(f"`{error['loc'][0]}`: {error['msg'].lower()}") from None
        return self.function(QueryTables(read), **checked)


def _is_list(kind: Any) -> bool:
    kinds = kind, *get_args(kind)  # as in `list[int] | None`
    return any((get_origin(each) or each) in (list, tuple, set) for each in kinds)
