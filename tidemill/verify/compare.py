"""Work rows out again, and compare them cell by cell with the stored ones."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Literal

import msgspec

from tidemill.errors import StepError
from tidemill.job.conf import Tuning
from tidemill.job.model import Chain
from tidemill.job.schemas import Table
from tidemill.protocol.builder import Builder
from tidemill.protocol.rows import JSON_CELL, Rows
from tidemill.protocol.state import State
from tidemill.stores import Cells, open_store
from tidemill.verify.views import Overlay, ReadOnly


class Check(msgspec.Struct, frozen=True):
    """One run of verify."""

    run: int
    snapshot: str = ""
    """The store that the snapshot was loaded into, if there is one."""
    stamp: bytes = b""

    @property
    def prefix(self) -> bytes:
        """Begins the rows in which tasks leave their findings for the driver."""
        return b"suspect/%d/" % self.run


class Difference(msgspec.Struct, frozen=True):
    table: str
    row: bytes
    kind: Literal["missing", "extra", "different", "failed"]
    cells: dict[bytes, tuple[bytes | None, bytes | None]]
    """The expected and the stored value of each cell that differs."""
    error: str = ""

    @property
    def name(self) -> bytes:
        return hashlib.sha256(self.table.encode() + b"/" + self.row).digest()[:16]


class Comparer:
    def __init__(self, live: State, check: Check) -> None:
        self._live, self._check, self._stack = live, check, ExitStack()
        view = ReadOnly(live.store)
        if check.snapshot:
            view = Overlay(self._stack.enter_context(open_store(check.snapshot)), live, check.stamp)
        self.writer = self._stack.enter_context(closing(Builder(live.job, view, Tuning())))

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
            {k: Rows(table).root(k) for k in keys},
        )
        start = self.writer.mirror.prefixes[table.root.name]
        rows = self.writer.read_roots([start + root for root in set(roots.values()) if root])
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
        floors = {name: max(at, self._check.stamp) for name, at in self._live.view().floors.items()}
        tables, failures = self._live.job.tables.values(), list[StepError]()
        expected: dict[str, dict[bytes, Cells]] = {
            t.name: {} for t in tables if t.root is chain.root
        }
        for output in self.writer.compute(chain, rows, floors, failures.append):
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
