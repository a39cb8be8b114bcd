"""The hook for metrics: each writer counts in a Counter of its own, as `KIND` or `KIND:LABEL`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any, TypeVar

from tidemill.model.errors import TidemillError
from tidemill.stores import Store

T = TypeVar("T")
MAX_OWN_NAMES = 100

counting: ContextVar[Counter[str] | None] = ContextVar("counting", default=None)
_own_names: set[str] = set()


def count(name: str, by: int = 1) -> None:
    """From inside an executor, add to the metric `tidemill_executor_total{name="NAME"}`.

    A record is counted each time that it is built, so this measures work, and not rows.
    """
    if name not in _own_names:
        if len(_own_names) >= MAX_OWN_NAMES:
            raise TidemillError(
                f"`count` takes {MAX_OWN_NAMES} names at most: keep data out of them"
            )
        _own_names.add(name)
    if (counts := counting.get()) is not None:
        counts[f"own:{name}"] += int(by)


def micros_since(started_ns: int) -> int:
    return (perf_counter_ns() - started_ns) // 1000


def labelled(counts: Mapping[str, T], kind: str) -> dict[str, T]:
    start = f"{kind}:"
    return {name[len(start) :]: value for name, value in counts.items() if name.startswith(start)}


def _timed(name: str, label: str = "") -> Any:
    label = label or name

    def call(self: "Metered", *arguments: Any) -> Any:
        started = perf_counter_ns()
        result = getattr(self._store, name)(*arguments)
        self._counts[f"store calls:{label}"] += 1
        self._counts[f"store micros:{label}"] += micros_since(started)
        return result

    return call


def _timed_lazily(name: str) -> Any:
    def call(self: "Metered", *arguments: Any) -> Iterator[Any]:
        found = getattr(self._store, name)(*arguments)
        self._counts["store calls:members"] += 1
        started = perf_counter_ns()
        for each in found:
            self._counts["store micros:members"] += micros_since(started)
            yield each
            started = perf_counter_ns()
        self._counts["store micros:members"] += micros_since(started)

    return call


class Metered(Store):
    """Counts and times the calls to another store."""

    def __init__(self, store: Store, counts: Counter[str]) -> None:
        self.location, self._store, self._counts = store.location, store, counts

    get, scan, put, delete, replace, ticket, add = map(
        _timed, ("get", "scan", "put", "delete", "replace", "ticket", "add")
    )
    overwrite, enter = _timed("overwrite", "replace"), _timed("enter", "add")
    withdraw, sweep = _timed("withdraw", "delete"), _timed("sweep", "delete")
    prune = _timed("prune", "delete")
    members, entries = _timed_lazily("members"), _timed_lazily("entries")

    def swap(self, table: str, key: bytes, name: bytes, old: bytes | None, new: bytes) -> bool:
        return self._store.swap(table, key, name, old, new)

    def last_ticket(self, table: str) -> int:
        return self._store.last_ticket(table)

    def compact(self, table: str, before: int) -> None:
        self._store.compact(table, before)

    def probe(self) -> None:
        self._store.probe()
