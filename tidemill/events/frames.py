"""A frame is what a variable or a rule came to, for all keys of one shard, at one window's end.

It is a cell under its ticket, and so also the claim on the table's rows that it stands for.
"""

from collections.abc import Collection, Mapping

import msgspec

from tidemill.errors import TidemillError
from tidemill.events import recent
from tidemill.events.intake import node_row
from tidemill.job.model import Node, Rule
from tidemill.job.variables import ALERT_ID
from tidemill.limits import MAX_RECORD_BYTES
from tidemill.protocol.rows import Rows
from tidemill.protocol.writer import Writer
from tidemill.schema import Record, pack
from tidemill.stores import Cells

Frame = dict[bytes, Record]
"""The values of each packed key. A rule's frame has its hits, and an id in each that alerted."""

_unpack = msgspec.msgpack.Decoder(Frame).decode


class Frames:
    def __init__(self, writer: Writer, node: Node, shard: int) -> None:
        self._writer, self._node, self._shard = writer, node, shard
        self._state, self._table = writer.state, writer.state.job.tables[node.name]

    def read(self, ends: Collection[int]) -> dict[int, Frame]:
        rows = self._state.store.get(self._state.table, [self._row(e) for e in ends if e > 0])
        return {_end(row): _unpack(cells[max(cells)]) for row, cells in rows.items()}

    def between(self, start: int, stop: int) -> dict[int, Frame]:
        """Return those with start <= end < stop that are not empty."""
        pages = self._state.store.pages(self._state.table, self._row(start), self._row(stop))
        frames = {_end(row): _unpack(c[max(c)]) for page in pages for row, c in page.items()}
        return {end: frame for end, frame in frames.items() if frame}

    def write(self, frames: Mapping[int, Frame], ticket: int, horizon: int) -> None:
        store, ours = self._state.store, ticket.to_bytes(8)
        packed = {self._row(end): {ours: pack(frame)} for end, frame in frames.items()}
        if any(len(cells[ours]) > MAX_RECORD_BYTES for cells in packed.values()):
            raise TidemillError(f"{self._node.name} has too many keys in a window: raise `shards`")
        store.put(self._state.table, packed)
        rows: dict[bytes, Cells] = {}
        outdated, ends = {}, dict[bytes, int]()
        for row, claims in store.get(self._state.table, packed).items():
            frame = frames[end := _end(row)]
            shown, given_up = self._shown(frame), set[bytes]()
            if claims.keys() != {ours}:
                claimed = {name: self._shown(_unpack(claim)) for name, claim in claims.items()}
                given_up = set(shown).union(*claimed.values()) - set(claimed[max(claimed)])
                outdated[row] = [name for name in claims if name < ours]
            if end >= horizon:
                made = self._rows(end, {key: frame[key] for key in shown} | dict.fromkeys(given_up))
                rows |= made
                ends |= dict.fromkeys(filter(made.get, made), end)
        self._writer.write_rows(self._table, rows, ticket)
        recent.note(self._state, self._table.name, ends)
        store.delete(self._state.table, outdated)

    def _shown(self, frame: Frame) -> Collection[bytes]:
        if isinstance(self._node, Rule):
            return [key for key, values in frame.items() if ALERT_ID in values]
        return frame.keys()

    def _rows(self, end: int, values: Mapping[bytes, Record | None]) -> dict[bytes, Cells]:
        spelling, fields, rows = Rows(self._table), self._table.key.fields, {}
        for key, record in values.items():
            whole = *self._node.key.decode(key), end
            cells = record and spelling.cells(dict(zip(fields, whole, strict=True)) | record)
            rows[spelling.key(pack(whole))] = cells or {}
        return rows

    def _row(self, end: int) -> bytes:
        return node_row(self._node.name, self._shard, end)


def _end(row: bytes) -> int:
    return int.from_bytes(row[7:15])
