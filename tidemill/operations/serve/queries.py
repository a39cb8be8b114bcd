"""Call one of a job's queries with a request's parameters."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, get_origin, get_type_hints

from fastapi import HTTPException
from pydantic import BaseModel, ValidationError, create_model

from tidemill.core.runner import blamed
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.queries import Tables
from tidemill.model.records import Record
from tidemill.model.spec import Options
from tidemill.operations.serve.service import Service
from tidemill.operations.serve.tables import TableReader

MAX_VALUES = 1000


def answer(service: Service, name: str, given: Sequence[tuple[str, str]]) -> Any:
    job = service.state.job
    if len(given) > MAX_VALUES:
        raise InputError(f"a query takes at most {MAX_VALUES} values")
    function, options = job.queries[name], _read(_options(job.queries[name]), given)

    def get(table: str, keys: Sequence[Sequence[Any]]) -> list[Record | None]:
        return TableReader(service, job.table(table)).get_values(keys)

    try:
        return function(Tables(get), **options)
    except TidemillError:
        raise
    except Exception as error:
        problem = f"query {name} failed: {blamed(error, function.__module__)}"
        raise HTTPException(500, problem) from error


@lru_cache(64)
def _options(function: Callable[..., Any]) -> type[BaseModel]:
    """The function's annotations say what its parameters are. One that has none is text."""
    hints, [_, *parameters] = (
        get_type_hints(function),
        inspect.signature(function).parameters.values(),
    )
    fields: dict[str, Any] = {
        each.name: (hints.get(each.name, str), ... if each.default is each.empty else each.default)
        for each in parameters
    }
    return create_model("Query", __base__=Options, **fields)


def _read(model: type[BaseModel], given: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """A parameter is repeated for each element of a list."""
    values: dict[str, list[str]] = defaultdict(list)
    for name, value in given:
        values[name].append(value)
    kinds = {name: field.annotation for name, field in model.model_fields.items()}
    lists = {name for name, kind in kinds.items() if list in (kind, get_origin(kind))}
    try:
        return dict(model(**{n: v if n in lists or v[1:] else v[0] for n, v in values.items()}))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"`{error['loc'][0]}`: {error['msg'].lower()}") from None
