"""Write what a page of roots came to, so that the highest ticket wins."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from tidemill.errors import InputError
from tidemill.job.model import Table
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import State, prefix
from tidemill.schema import pack
from tidemill.stores import Cells

_unpack_keys = msgspec.msgpack.Decoder(list[bytes]).decode


class Output:
    """The rows of one table that some roots own."""

    def __init__(self, state: State, table: Table, roots: Iterable[bytes]) -> None:
        self._state = state
        self.table = table
        self._rows = Rows(table)
        self._many = len(table.key.fields) > len(table.root.key.fields)
        self.owned: dict[bytes, dict[bytes, Cells]] = {root: {} for root in roots}

    def add(self, root: bytes, record: Any) -> None:
        if record is None:
            return
        if not isinstance(record, dict):
            raise InputError(f"a row is a dict, not {type(record).__name__}")
        key, root_key = self.table.key, self.table.root.key
        start = packed = key.of(record)
        if self._many:
            start = pack(key.decode(packed)[: len(root_key.fields)])
        if start != root:
            raise InputError(f"the row's key ({key.describe(packed)}) must begin with the root's")
        if (row := self._rows.key(packed)) in (owned := self.owned[root]):
            raise InputError(f"two rows have the key {key.describe(packed)}")
        owned[row] = self._rows.cells(record)

    def write(self, ticket: int) -> Counter[str]:
        rows = {row: cells for owned in self.owned.values() for row, cells in owned.items()}
        written = len(rows)
        if self._many:
            self._write_claimed(rows, ticket)
        else:
            for root, owned in self.owned.items():
                if not owned:
                    with suppress(InputError):  # a key that no row can have leaves none to remove
                        rows[self._rows.key(root)] = {}
            self._state.store.replace(self.table.name, rows, ticket)
        return Counter(written=written)

    def _write_claimed(self, rows: dict[bytes, Cells], ticket: int) -> None:
        """Claim each root's row keys before writing them.

        Of two builders that race, at least one then sees the other's claim, and removes the rows
        that only the older ticket has.
        """
        store, state, ours = self._state.store, self._state.table, ticket.to_bytes(8)
        start = prefix(b"o", self.table.name)
        store.put(state, {start + root: {ours: pack(list(o))} for root, o in self.owned.items()})
        outdated: dict[bytes, Collection[bytes]] = {}
        for key, claims in store.get(state, [start + root for root in self.owned]).items():
            claimed = {row for claim in claims.values() for row in _unpack_keys(claim)}
            claimed |= self.owned[key.removeprefix(start)].keys()
            rows |= {row: {} for row in claimed.difference(_unpack_keys(claims[max(claims)]))}
            outdated[key] = [claim for claim in claims if claim < ours]
        store.replace(self.table.name, rows, ticket)
        store.delete(state, outdated)
