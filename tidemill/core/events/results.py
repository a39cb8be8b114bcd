"""A result is what a variable or a rule came to, for all keys of one shard, at one window's end.

It is a cell under its ticket, and so also the claim on the table's rows that it stands for.
"""

from collections.abc import Collection, Mapping

import msgspec

from tidemill.core.writer import Writer
from tidemill.model.errors import TidemillError
from tidemill.model.job import Node, Rule
from tidemill.model.limits import MAX_RECORD_BYTES
from tidemill.model.records import Record, pack
from tidemill.model.schemas import ALERT_ID
from tidemill.state import recent
from tidemill.state.claims import claim, claim_late
from tidemill.state.layout import WINDOW
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.stores import Cells

Result = dict[bytes, Record]
"""The values of each packed key. A rule's result has its hits, and an id in each that alerted."""

_unpack = msgspec.msgpack.Decoder(Result).decode


class Results:
    def __init__(self, state: State, node: Node, shard: int) -> None:
        self._state, self._node, self._shard = state, node, shard
        self._table = state.job.tables[node.name]

    def read(self, ends: Collection[int]) -> dict[int, Result]:
        rows = self._state.get([self._row(e) for e in ends if e > 0])
        return {_end(row): _unpack(cells[max(cells)]) for row, cells in rows.items()}

    def between(self, start: int, stop: int) -> dict[int, Result]:
        """Return those with start <= end < stop that are not empty."""
        pages = self._state.pages(self._row(start), self._row(stop))
        results = {_end(row): _unpack(c[max(c)]) for page in pages for row, c in page.items()}
        return {end: result for end, result in results.items() if result}

    def write(
        self, writer: Writer, results: Mapping[int, Result], ticket: int, horizon: int
    ) -> None:
        packed = {self._row(end): pack(result) for end, result in results.items()}
        if any(len(value) > MAX_RECORD_BYTES for value in packed.values()):
            raise TidemillError(f"{self._node.name} has too many keys in a window: raise `shards`")
        given_up, outdated = claim(self._state, packed, ticket, lambda v: self.shown(_unpack(v)))
        rows, ends = dict[bytes, Cells](), dict[bytes, int]()
        for end, result in results.items():
            if end >= horizon:
                gone = dict.fromkeys(given_up.get(self._row(end), ()))
                rows |= (made := self._rows(end, {k: result[k] for k in self.shown(result)} | gone))
                ends |= dict.fromkeys(filter(made.get, made), end)
        writer.propagate(writer.write(self._table, rows, ticket))
        made_keys = (pack((*self._node.key.decode(k), e)) for e in results for k in results[e])
        writer.context.letters.clear_rows(self._table.name, made_keys, ticket)
        recent.note(self._state, self._table.name, ends)
        self._state.prune(outdated)

    def claim_again(self, results: Mapping[int, Result], ticket: int) -> None:
        claim_late(self._state, {self._row(end): pack(results[end]) for end in results}, ticket)

    def shown(self, result: Result) -> Collection[bytes]:
        """Return the keys that have a row in the table."""
        if isinstance(self._node, Rule):
            return [key for key, values in result.items() if ALERT_ID in values]
        return result.keys()

    def _rows(self, end: int, values: Mapping[bytes, Record | None]) -> dict[bytes, Cells]:
        codec, fields, rows = RowCodec(self._table), self._table.key.fields, {}
        for key, record in values.items():
            whole = *self._node.key.decode(key), end
            cells = record and codec.cells(dict(zip(fields, whole, strict=True)) | record)
            rows[codec.key(pack(whole))] = cells or {}
        return rows

    def _row(self, end: int) -> bytes:
        return WINDOW.join(self._node.name, self._shard, end)


def _end(row: bytes) -> int:
    return int.from_bytes(row[WINDOW.end])
