"""Write what a page of roots came to, so that the highest ticket wins."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import msgspec

from tidemill.errors import InputError
from tidemill.job.schemas import Table
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import State, View, prefix
from tidemill.schema import Record, pack
from tidemill.stores import Cells

_unpack_keys = msgspec.msgpack.Decoder(list[bytes]).decode


class Sink(Protocol):
    state: State
    lease_ms: int
    quiet_until: int

    def write_rows(self, table: Table, rows: Mapping[bytes, Cells], ticket: int) -> None:
        """Set whole rows, and return once all that follows from them is written too."""


class Output:
    """The rows of one table that some roots own."""

    def __init__(self, table: Table, roots: Iterable[bytes]) -> None:
        self.table = table
        self._rows = Rows(table)
        self._many = len(table.key.fields) > len(table.root.key.fields)
        self.owned: dict[bytes, dict[bytes, Any]] = {root: {} for root in roots}

    def add(self, root: bytes, record: Any) -> None:
        if record is not None:
            if not isinstance(record, dict):
                raise InputError(f"a row is a dict, not {type(record).__name__}")
            self._add(root, record)

    def write(self, sink: Sink, ticket: int, view: View) -> None:
        rows = {row: cells for owned in self.owned.values() for row, cells in owned.items()}
        if not self._many:
            sink.write_rows(self.table, rows | self._vacant(), ticket)
            return
        with claiming(sink.state, self.table, self.owned, ticket) as given_up:
            rows |= {row: {} for keys in given_up.values() for row in keys}
            sink.write_rows(self.table, rows, ticket)

    def _add(self, root: bytes, record: Record) -> None:
        key, root_key = self.table.key, self.table.root.key
        start = packed = key.of(record)
        if self._many:
            start = pack(key.decode(packed)[: len(root_key.fields)])
        if start != root:
            raise InputError(f"the row's key ({key.describe(packed)}) must begin with the root's")
        if (row := self._rows.key(packed)) in (owned := self.owned[root]):
            raise InputError(f"two rows have the key {key.describe(packed)}")
        owned[row] = self._rows.cells(record)

    def _vacant(self) -> dict[bytes, Cells]:
        rows: dict[bytes, Cells] = {}
        for root, owned in self.owned.items():
            if not owned:
                with suppress(InputError):  # a key that no row can have leaves none to remove
                    rows[self._rows.key(root)] = {}
        return rows


def claim_prefix(table: Table) -> bytes:
    return prefix(b"o", table.name)


@contextmanager
def claiming(
    state: State, table: Table, owned: Mapping[bytes, Collection[bytes]], ticket: int
) -> Iterator[dict[bytes, set[bytes]]]:
    """Claim each root's keys before writing them, and give the keys that it has given up.

    Of two builders that race, at least one then sees the other's claim, and removes what only the
    older ticket has.
    """
    store, start, ours = state.store, claim_prefix(table), ticket.to_bytes(8)
    store.put(state.table, {start + root: {ours: pack(list(owned[root]))} for root in owned})
    given_up, outdated = {}, {}
    for key, claims in store.get(state.table, [start + root for root in owned]).items():
        if claims.keys() != {ours}:
            root = key.removeprefix(start)
            claimed = {row for claim in claims.values() for row in _unpack_keys(claim)}
            given_up[root] = claimed.union(owned[root]).difference(
                _unpack_keys(claims[max(claims)])
            )
            outdated[key] = [claim for claim in claims if claim < ours]
    yield given_up
    store.delete(state.table, outdated)
