"""Work rows out again, and compare them cell by cell with the stored ones."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Literal

import msgspec

from tidemill.core.builder import Builder
from tidemill.core.context import Context
from tidemill.model.errors import StepError
from tidemill.model.job import Chain
from tidemill.model.schemas import Table
from tidemill.model.settings import Tuning
from tidemill.state.cells import floor_for
from tidemill.state.layout import CHILD, PREFIX
from tidemill.state.mirror import Mirror
from tidemill.state.rows import JSON_CELL, RowCodec
from tidemill.state.state import State
from tidemill.state.values import Difference
from tidemill.stores import Cells, Store, open_store
from tidemill.stores.readonly import ReadOnly


class Check(msgspec.Struct, frozen=True):
    """One run of verify."""

    run: int
    snapshot: str = ""
    """The store that the snapshot was loaded into, if there is one."""
    stamps: dict[str, bytes] = {}
    """The floors that it would set. Each lies above any dump at its position."""


class Comparer:
    """Builds roots on a store that is read only, and sets the result beside the live tables."""

    def __init__(self, live: State, check: Check) -> None:
        self._live, self._check, self._stack = live, check, ExitStack()
        view = ReadOnly(live.store)
        if check.snapshot:
            view = Overlay(
                self._stack.enter_context(open_store(check.snapshot)), live, check.stamps
            )
        self.context = Context(live.job, view, Tuning())
        self._builder = self._stack.enter_context(closing(Builder(self.context)))

    def roots(self, chain: Chain, rows: Mapping[bytes, Cells]) -> Iterator[Difference]:
        """Find the rows of these mirror rows that are missing or different."""
        expected, failures = self._expected(chain, rows)
        for name, wanted in expected.items():
            yield from differences(
                self._live.job.tables[name], wanted, self._live.store.get(name, wanted), wanted
            )
            for error in failures:
                key = chain.root.key.describe(error.key).encode()
                yield Difference(name, key, "failed", {}, str(error))

    def rows(self, table: Table, keys: Collection[bytes]) -> Iterator[Difference]:
        """Find any difference at these row keys."""
        chain, roots = (
            self._live.job.chains[table.root.name],
            {k: RowCodec(table).root(k) for k in keys},
        )
        rows = self._builder.read_roots(table.root.name, filter(None, roots.values()))
        expected, failures = self._expected(chain, rows)
        failed = {error.key for error in failures}
        keys = [key for key in keys if roots[key] not in failed]
        return differences(
            table, expected[table.name], self._live.store.get(table.name, keys), keys
        )

    def again(self, suspects: Iterable[Difference]) -> dict[bytes, Difference]:
        """Look at the same rows once more, and return those that differ now, by name."""
        by_table: dict[str, list[bytes]] = defaultdict(list)
        for each in suspects:
            by_table[each.table].append(each.row)
        tables = self._live.job.tables
        return {d.name: d for name, keys in by_table.items() for d in self.rows(tables[name], keys)}

    def close(self) -> None:
        self._stack.close()

    def _expected(
        self, chain: Chain, rows: Mapping[bytes, Cells]
    ) -> tuple[dict[str, dict[bytes, Cells]], list[StepError]]:
        self._live.view()  # which raises if another version of the job has taken over
        floors = self._live.floors(self._check.stamps)
        tables, failures = self._live.job.tables.values(), list[StepError]()
        expected: dict[str, dict[bytes, Cells]] = {
            t.name: {} for t in tables if t.root is chain.root
        }
        for output in self._builder.compute(chain, rows, floors, failures.append):
            for owned in output.owned.values():
                expected[output.table.name] |= owned
        return expected, failures


def differences(
    table: Table,
    expected: Mapping[bytes, Cells],
    stored: Mapping[bytes, Cells],
    keys: Iterable[bytes],
) -> Iterator[Difference]:
    for key in keys:
        if (ours := expected.get(key, {})) != (theirs := stored.get(key, {})):
            kind: Literal["missing", "extra", "different"]
            kind = "missing" if not theirs else "extra" if not ours else "different"
            if table.layout == "json" and _fields(ours) != _fields(theirs):
                ours, theirs = _fields(ours), _fields(theirs)
            pairs = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
            yield Difference(
                table.name, key, kind, {n: p for n, p in pairs.items() if p[0] != p[1]}
            )


def _fields(cells: Cells) -> Cells:
    """Take the one cell of the JSON layout apart."""
    with suppress(KeyError, ValueError):
        fields = msgspec.json.decode(cells[JSON_CELL], type=dict[str, msgspec.Raw])
        others = {name: value for name, value in cells.items() if name != JSON_CELL}
        return {name.encode(): bytes(value) for name, value in fields.items()} | others
    return cells


class Overlay(ReadOnly):
    """A snapshot's mirrors, with the live store's later changes on top: what a dump would leave."""

    def __init__(self, snapshot: Store, live: State, stamps: Mapping[str, bytes]) -> None:
        super().__init__(snapshot)
        self._live = live.store
        mirror, floors = Mirror(live), live.floors(stamps)
        self._floors = {mirror.prefixes[name]: floor for name, floor in floors.items()}
        self._mirror_of = {
            index.prefix: mirror.prefixes[source]
            for source, indexes in mirror.indexes.items()
            for index in indexes.values()
        }

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        rows = super().get(table, keys)
        # The stream may never have seen a child under the parent that the snapshot caught it with.
        kids = [
            (cells, start, name[CHILD.key])
            for row, cells in rows.items()
            if (start := self._mirror_of.get(row[PREFIX]))
            for name in cells
        ]
        later = self._merge({}, self._live.get(table, {start + key for _, start, key in kids}))
        for cells, start, key in kids:
            cells |= {key + stamp: value for stamp, value in later.get(start + key, {}).items()}
        return self._merge(rows, self._live.get(table, keys))

    def scan(self, table: str, start: bytes, stop: bytes | None, limit: int) -> dict[bytes, Cells]:
        pages = (store.scan(table, start, stop, limit) for store in (self._store, self._live))
        return dict(sorted(self._merge(*pages).items())[:limit])

    def _merge(self, rows: dict[bytes, Cells], live: dict[bytes, Cells]) -> dict[bytes, Cells]:
        for key, cells in live.items():
            floor = self._floors.get(self._mirror_of.get(key[PREFIX], key[PREFIX]), b"")
            stamps = {name: name[CHILD.stamp] for name in cells}
            later = {n: cells[n] for n, stamp in stamps.items() if stamp >= floor_for(stamp, floor)}
            rows[key] = rows.get(key, {}) | later
        return rows
