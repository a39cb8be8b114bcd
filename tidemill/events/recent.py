"""A list of the newest rows of each variable and rule, whose tables are in the order of keys."""

import heapq
from collections.abc import Mapping

from tidemill.protocol.rows import Rows
from tidemill.protocol.state import State
from tidemill.schema import Record

KEPT = 100


def note(state: State, table: str, ends: Mapping[bytes, int]) -> None:
    """Take the keys of some rows that were written, each with its time."""
    if names := heapq.nlargest(KEPT, (max(0, end).to_bytes(8) + row for row, end in ends.items())):
        state.store.put(state.table, {_row(table): dict.fromkeys(names, b"")})
        if older := _names(state, table)[KEPT:]:
            state.store.delete(state.table, {_row(table): older})


def newest(state: State, table: str) -> list[Record]:
    keys = [name[8:] for name in _names(state, table)]
    rows, spelling = state.store.get(table, keys), Rows(state.job.tables[table])
    return [spelling.record(key, rows[key]) for key in dict.fromkeys(keys) if key in rows]


def last_end(state: State, table: str) -> int:
    return max((int.from_bytes(name[:8]) for name in _names(state, table)), default=0)


def _names(state: State, table: str) -> list[bytes]:
    return sorted(state.store.get(state.table, [_row(table)]).get(_row(table), ()), reverse=True)


def _row(table: str) -> bytes:
    return f"recent/{table}".encode()
