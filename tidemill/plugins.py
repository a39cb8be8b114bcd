"""Executors, stores, containers, sources and sinks, ours too, are found by entry point."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tidemill.model.errors import TidemillError, unknown


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"tidemill.{kind}s")}


def load(kind: str, name: str) -> Any:
    if name not in installed(kind):
        raise TidemillError(unknown(kind, name, installed(kind)))
    entry = installed(kind)[name]
    try:
        return entry.load()
    except ModuleNotFoundError as error:
        ours = entry.module.startswith("tidemill.")
        remedy = f"run pip install '.[{name}]' in Tidemill's folder" if ours else "install it"
        raise TidemillError(f"the {name} {kind} needs {error.name}: {remedy}") from error


def sink_for(url: str) -> str:
    """Name a receiver's sink. Any scheme that none has is taken for one of SQLAlchemy's."""
    scheme = url.partition("://")[0].removesuffix("+https")
    return scheme if scheme in installed("sink") else "sql"
