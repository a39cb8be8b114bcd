"""The rows that a page of roots gives in one table, and the earlier rows that must go."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from tidemill.core.context import Context
from tidemill.model.errors import InputError
from tidemill.model.records import Record, pack
from tidemill.model.schemas import Table
from tidemill.state.claims import claim, claim_late
from tidemill.state.layout import CLAIM
from tidemill.state.rows import RowCodec
from tidemill.state.state import Garbage, State, View
from tidemill.stores import Cells

claimed_keys = msgspec.msgpack.Decoder(list[bytes]).decode


class Staged(NamedTuple):
    """Rows that are ready to write. One with no cells is to be removed."""

    rows: dict[bytes, Cells]
    ticket: int
    outdated_claims: Garbage
    unfolded: Collection[bytes] = ()
    """For a fold: the keys whose events have changed."""


class Output:
    """The rows of one table that some roots own."""

    def __init__(self, table: Table, roots: Iterable[bytes]) -> None:
        self.table = table
        self._rows = RowCodec(table)
        self._many = len(table.key.fields) > len(table.root.key.fields)
        self.owned: dict[bytes, dict[bytes, Any]] = {root: {} for root in roots}
        self._given_up: dict[bytes, set[bytes]] | None = None
        """By root, once its claims are stored."""

    def add(self, root: bytes, record: Any) -> None:
        if record is not None:
            if not isinstance(record, dict):
                raise InputError(f"a row is a dict, not {type(record).__name__}")
            self._add(root, record)

    def stage(self, context: Context, ticket: int, view: View) -> Staged:
        """Store whatever must come before the rows, and return them."""
        rows = {row: cells for owned in self.owned.values() for row, cells in owned.items()}
        if not self._many:
            return Staged(rows | self._vacant(), ticket, {})
        given_up, outdated = self._claim(context.state, ticket)
        rows |= {row: {} for keys in given_up.values() for row in keys}
        return Staged(rows, ticket, outdated)

    def claim_again(self, state: State, ticket: int) -> None:
        """After writing too late, have each root's next build look at all that this one touched."""
        if (given_up := self._given_up) is not None:
            start, owned = CLAIM.join(self.table.name), self.owned
            keys = {start + root: pack([*owned[root], *given_up.get(root, ())]) for root in owned}
            claim_late(state, keys, ticket)

    def _claim(self, state: State, ticket: int) -> tuple[dict[bytes, set[bytes]], Garbage]:
        """Return the keys that each root has given up, and the claims that named them."""
        start = CLAIM.join(self.table.name)
        claims = {start + root: pack(list(owned)) for root, owned in self.owned.items()}
        given_up, outdated = claim(state, claims, ticket, claimed_keys)
        self._given_up = {row[CLAIM.root]: keys for row, keys in given_up.items()}
        return self._given_up, outdated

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
