"""What a table's new rows mean to those who read it: later chains, and other jobs."""

from collections.abc import Iterator, Mapping

import msgspec

from tidemill.job.schemas import Table
from tidemill.protocol.change import TOMBSTONE, Change, ticket_version
from tidemill.protocol.queue import Item
from tidemill.protocol.rows import Rows
from tidemill.schema import pack
from tidemill.stores import Cells
from tidemill.types import TYPES, to_json

_to_json = msgspec.json.Encoder(decimal_format="number").encode


def as_changes(table: Table, rows: Mapping[bytes, Cells], epoch: int, ticket: int) -> list[Change]:
    """Each is read back from its cells, so a later layer sees just what a client would."""
    spelling, at = Rows(table), ticket_version(epoch, ticket)
    return [
        Change(table.name, key, at, pack(spelling.record(row, cells)) if cells else TOMBSTONE, "")
        for row, cells in rows.items()
        if (key := spelling.packed(row, table.key))
    ]


def as_items(
    table: Table, rows: Mapping[bytes, Cells], ticket: int
) -> Iterator[tuple[bytes, Item]]:
    spelling = Rows(table)
    texts = [field for field, kind in table.types.items() if kind is TYPES["json"]]
    for row, cells in rows.items():
        if cells:
            record = spelling.record(row, cells)
            # As a database hands a JSON column over, or a string in one would be parsed again.
            record |= {f: to_json(record[f]).decode() for f in texts if record[f] is not None}
        elif key := spelling.packed(row, table.key):
            record = dict(zip(table.key.fields, table.key.decode(key), strict=True))
        else:
            continue
        yield row, Item(_to_json(record), table.name, ticket, not cells)
