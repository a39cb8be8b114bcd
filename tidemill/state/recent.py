"""A list of the newest rows of each variable and rule, whose tables are in the order of keys."""

import heapq
from collections.abc import Mapping

from tidemill.model.records import Record
from tidemill.state.layout import DATED, RECENT
from tidemill.state.rows import RowCodec
from tidemill.state.state import State

KEPT = 100


def note(state: State, table: str, ends: Mapping[bytes, int]) -> None:
    """Take the keys of some rows that were written, each with its time."""
    if names := heapq.nlargest(KEPT, (DATED.join(end, row) for row, end in ends.items())):
        state.put({RECENT.join(table): dict.fromkeys(names, b"")})
        if older := _names(state, table)[KEPT:]:
            state.delete({RECENT.join(table): older})


def newest(state: State, table: str) -> list[Record]:
    keys = [name[DATED.row] for name in _names(state, table)]
    rows, codec = state.store.get(table, keys), RowCodec(state.job.tables[table], state)
    return [codec.record(key, rows[key]) for key in dict.fromkeys(keys) if key in rows]


def ends(state: State, table: str) -> dict[bytes, int]:
    """By row key. Some of the rows may have gone since."""
    return {name[DATED.row]: int.from_bytes(name[DATED.end]) for name in _names(state, table)[::-1]}


def last_end(state: State, table: str) -> int:
    return max(ends(state, table).values(), default=0)


def _names(state: State, table: str) -> list[bytes]:
    return sorted(state.row(RECENT.join(table)), reverse=True)
