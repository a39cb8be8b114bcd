"""Figures are counted in a writer's own Counter, as `KIND` or `KIND:LABEL`, and so need no lock."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any, TypeVar

from tidemill.errors import TidemillError
from tidemill.stores import Cells, Store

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


class Metered(Store):
    """Counts and times the calls to another store."""

    def __init__(self, store: Store, counts: Counter[str]) -> None:
        self.location, self._store, self._counts = store.location, store, counts

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        return self._call("get", self._store.get, table, keys)

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        return self._call("scan", self._store.scan, table, start, stop, limit)

    def put(self, table: str, rows: Mapping[bytes, Cells]) -> None:
        self._call("put", self._store.put, table, rows)

    def delete(self, table: str, rows: Mapping[bytes, Collection[bytes]]) -> None:
        self._call("delete", self._store.delete, table, rows)

    def replace(self, table: str, rows: Mapping[bytes, Cells], ticket: int) -> None:
        self._call("replace", self._store.replace, table, rows, ticket)

    def ticket(self, table: str) -> int:
        return self._call("ticket", self._store.ticket, table)

    def add(self, table: str, sets: Mapping[bytes, Collection[bytes]]) -> None:
        self._call("add", self._store.add, table, sets)

    def members(
        self, table: str, keys: Collection[bytes], limit: int, after: bytes = b""
    ) -> Iterator[tuple[bytes, list[bytes]]]:
        found = self._store.members(table, keys, limit, after)
        self._counts["store calls:members"] += 1
        started = perf_counter_ns()
        for each in found:
            self._counts["store micros:members"] += micros_since(started)
            yield each
            started = perf_counter_ns()
        self._counts["store micros:members"] += micros_since(started)

    def compact(self, table: str, before: int) -> None:
        self._store.compact(table, before)

    def probe(self) -> None:
        self._store.probe()

    def _call(self, name: str, method: Callable[..., T], *arguments: Any) -> T:
        started = perf_counter_ns()
        result = method(*arguments)
        self._counts[f"store calls:{name}"] += 1
        self._counts[f"store micros:{name}"] += micros_since(started)
        return result
