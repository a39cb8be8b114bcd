"""A YAML file that collects its mistakes, each with its line and column."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tidemill.model.errors import JobError, TidemillError, unknown

M = TypeVar("M", bound=BaseModel)
Where = tuple[str | int, ...]


class Document:
    def __init__(self, path: Path, mapping: Mapping[str, Any] | None = None) -> None:
        """A mapping stands for the text of the file. Its mistakes are placed by their keys."""
        self.path, self.is_file = path, mapping is None
        self._problems: dict[tuple[int, int, str], None] = {}
        try:
            self.text = path.read_text(encoding="utf-8-sig") if self.is_file else _yaml(mapping)
            self._tree = _parse(self.text)
        except MarkedYAMLError as error:
            place = f"{path}:{error.problem_mark.line + 1}:{error.problem_mark.column + 1}"
            raise JobError(f"{place}: {str(error.problem).partition(' with value')[0]}") from None
        except (OSError, ValueError, YAMLError) as error:
            raise JobError(f"{path}: {error}") from None
        self.data = _plain(self._tree)

    def report(self, where: Where, message: str, *, at_key: bool = False) -> None:
        if where and not self.is_file:
            message = f"{'.'.join(map(str, where))}: {message}"
        self._problems[*self._locate(where, at_key), message] = None

    @contextmanager
    def watching(self) -> Iterator[list[object]]:
        """Give a list that, after the block, holds the mistakes that were reported in it."""
        before, found = len(self._problems), list[object]()
        yield found
        found += list(self._problems)[before:]

    @contextmanager
    def catching(self, where: Where) -> Iterator[None]:
        try:
            yield
        except (ValueError, TidemillError) as error:
            self.report(where, str(error))

    def section(self, name: str) -> dict[str, Any]:
        found = self.data.get(name) if isinstance(self.data, dict) else None
        return {str(key): value for key, value in found.items()} if isinstance(found, dict) else {}

    def validate(self, model: type[M], value: Any, where: Where = ()) -> M | None:
        """Return the value as the model, or report everything that stands in the way."""
        try:
            return model.model_validate(value)
        except ValidationError as failure:
            for error in failure.errors():
                at = (*where, *(part for part in error["loc"] if part != "[key]"))
                name = at[-1] if at else "the file"
                if error["type"] == "extra_forbidden":
                    fields = _model_at(model, error["loc"][:-1]).model_fields
                    known = [field.alias or each for each, field in fields.items()]
                    self.report(at, unknown("option", name, known), at_key=True)
                elif error["type"] == "missing":
                    self.report(at[:-1], f"{name!r} is missing", at_key=True)
                elif error["type"] in ("model_type", "dict_type"):
                    self.report(at, f"{name}: expected a mapping of names to values")
                elif error["type"] == "value_error":
                    message = str(error["ctx"]["error"])
                    self.report(at, message, at_key="[key]" in error["loc"])
                else:
                    self.report(at, f"{name}: {error['msg'][0].lower()}{error['msg'][1:]}")
            return None

    def raise_problems(self) -> None:
        lines = [
            f"{self.path}:{line}:{column}: {text}" if self.is_file else text
            for line, column, text in sorted(self._problems)
        ]
        if lines:
            raise JobError("\n".join(lines))

    def _locate(self, where: Where, at_key: bool) -> tuple[int, int]:
        """Find the deepest part of `where` that the file spells out."""
        node, (line, column) = self._tree, (0, 0)
        for depth, part in enumerate(where, 1):
            try:
                if isinstance(node, list):
                    line, column = node.lc.item(part)  # type: ignore[attr-defined]
                elif at_key and depth == len(where):
                    line, column = node.lc.key(part)
                else:
                    line, column = node.lc.value(part)
                node = node[part]
            except (AttributeError, LookupError, TypeError):
                break
        return line + 1, column + 1


@lru_cache(maxsize=16)
def _parse(text: str) -> Any:
    """Slow, and every session loads its job. Nothing alters the tree."""
    return YAML().load(text)


def _yaml(mapping: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if callable(value):
            raise ValueError(
                f'give {value!r} as text: a type as "int", an executor as "MODULE:NAME"'
            )
        return value

    YAML().dump(plain(mapping), text := io.StringIO())
    return text.getvalue()


def _model_at(model: Any, where: Where) -> Any:
    for part in where:
        inner = model.model_fields[part].annotation if part in model.model_fields else None
        inner = next(iter(get_args(inner)), inner)  # of an optional one
        model = inner if hasattr(inner, "model_fields") else model
    return model


def _plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {_plain(key): _plain(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_plain(item) for item in node]
    kinds = [] if isinstance(node, bool) else [k for k in (str, int, float) if isinstance(node, k)]
    return kinds[0](node) if kinds else node
