"""What the cells of a mirror row add up to.

The highest stamp counts. If its value holds only some fields, those below it give the rest. In a
source with shards that goes for each shard by itself, and the row is that of the shard that has it.
"""

from collections import defaultdict
from typing import Any

import msgspec

from tidemill.model.change import (
    CONDITION,
    CONDITIONAL,
    PARTIAL,
    SHARD,
    TAG,
    TOMBSTONE,
    VERSION_BYTES,
    just_above,
)
from tidemill.model.records import pack
from tidemill.state.layout import CHILD, RUN_FIRST_BYTE, STAMP
from tidemill.stores import Cells

STAMP_BYTES = STAMP.version.start + VERSION_BYTES
ABOVE_ALL = b"\xff" * STAMP_BYTES

_unpack = msgspec.msgpack.Decoder(dict[str, Any]).decode


class ShardFloors(bytes):
    """The floor of a source with shards: a stamp for each of its upstreams, end to end."""


def tag_of(stamp: bytes) -> bytes:
    return stamp[STAMP.version][TAG]


def floor_for(stamp: bytes, floor: bytes) -> bytes:
    """Return the floor of the upstream that a stamp is from."""
    if type(floor) is not ShardFloors:
        return floor
    floors = (floor[at : at + STAMP_BYTES] for at in range(0, len(floor), STAMP_BYTES))
    return next((each for each in floors if tag_of(each) == tag_of(stamp)), ABOVE_ALL)


def accepted(cells: Cells, floor: bytes) -> Cells:
    """Leave out the cells of dumps that the floor has not reached: their guards may refuse them."""
    return {
        stamp: value
        for stamp, value in cells.items()
        if stamp[RUN_FIRST_BYTE] or stamp <= just_above(floor_for(stamp, floor))
    }


def newest(cells: Cells | None, floor: bytes) -> bytes:
    """Return the packed record that a mirror row holds, or TOMBSTONE."""
    if not cells:
        return TOMBSTONE
    if type(floor) is ShardFloors:
        found = holders(cells, floor)
        return found[max(found)] if found else TOMBSTONE
    if (stamp := max(cells)) < floor:
        return TOMBSTONE
    if (stamp[RUN_FIRST_BYTE] or stamp == floor) and not cells[stamp].startswith(PARTIAL):
        return cells[stamp]
    if not (cells := accepted(cells, floor)):
        return TOMBSTONE
    base, *patches = in_use(cells, floor)
    if base < floor or cells[base][:1] in (TOMBSTONE, PARTIAL):
        return TOMBSTONE  # until the rest of the row arrives
    record = fields_of(cells[base])
    for stamp in patches:
        fields = fields_of(cells[stamp])
        parent, deletes = fields.pop(CONDITION, ({}, False))
        if all(record.get(name) == value for name, value in parent.items()):
            if deletes:
                return TOMBSTONE
            record |= fields
    return pack(record)


def holders(cells: Cells, floor: bytes) -> Cells:
    """Return the record of each shard that has this key, by its stamp. Two are one too many."""
    # A shard that had the key only before the snapshot must not take the snapshot's row as its own.
    current = {s: value for s, value in accepted(cells, floor).items() if s >= floor_for(s, floor)}
    shards = _by_shard(current)
    return {max(c): value for c in shards if (value := newest(c, floor_for(max(c), floor)))}


def children(cells: Cells | None, floor: bytes) -> list[bytes]:
    """Return the packed records that an index row holds. Some may have left this parent."""
    if not cells:
        return []
    is_dumped = floor and type(floor) is bytes and not floor[RUN_FIRST_BYTE]
    if is_dumped and all([name.endswith(floor) for name in cells]):  # noqa: C419
        return list(cells.values())  # as the last dump left them
    rows: dict[bytes, Cells] = defaultdict(dict)
    for name, value in cells.items():
        rows[name[CHILD.key]][name[CHILD.stamp]] = value
    return [value for row in rows.values() if (value := newest(row, floor))]


def in_use(cells: Cells, floor: bytes) -> list[bytes]:
    """Return, oldest first, the stamps that still give a field. Mostly that is just the newest."""
    if type(floor) is ShardFloors:
        return sorted({stamp for shard in _by_shard(cells) for stamp in in_use(shard, b"")})
    if cells and not cells[last := max(cells)].startswith(PARTIAL):
        return [last]
    stamps: list[bytes] = []
    covered: set[str] = set()
    for stamp in sorted(cells, reverse=True):
        if not cells[stamp].startswith(PARTIAL):
            return [stamp, *reversed(stamps)]
        if cells[stamp].startswith(CONDITIONAL):
            stamps.append(stamp)
            covered.clear()  # its condition reads the fields as they were
        elif not stamps or fields_of(cells[stamp]).keys() - covered:
            stamps.append(stamp)
            covered |= fields_of(cells[stamp]).keys()
    return stamps[::-1]


def outdated(cells: Cells, floor: bytes) -> tuple[Cells, Cells]:
    """Split a row's cells into those that are still needed, and those that nobody will read."""
    if len(cells) == 2 and type(floor) is bytes:  # as after most changes
        low, high = sorted(cells)
        are_accepted = high[RUN_FIRST_BYTE] and (low[RUN_FIRST_BYTE] or low <= floor)
        if are_accepted and not cells[high].startswith(PARTIAL):
            return {high: cells[high]}, {low: cells[low]}
    settled = accepted(cells, floor)
    used = in_use(settled, floor)
    older = {stamp: value for stamp, value in settled.items() if stamp not in used}
    return {stamp: value for stamp, value in cells.items() if stamp not in older}, older


def fields_of(value: bytes) -> dict[str, Any]:
    """Untyped, since a cell from an earlier generation may have other fields."""
    return _unpack(value.lstrip(PARTIAL))


def _by_shard(cells: Cells) -> list[Cells]:
    """A value that names no table, as from a file, counts in each table of its upstream."""
    upstreams: dict[bytes, dict[str, Cells]] = defaultdict(lambda: defaultdict(dict))
    for stamp, value in cells.items():
        fields = fields_of(value) if value else {}
        is_delete = fields.keys() <= {SHARD}
        upstreams[tag_of(stamp)][fields.get(SHARD, "")][stamp] = TOMBSTONE if is_delete else value
    shards = []
    for tables in upstreams.values():
        shared = tables.pop("", {})
        shards += [shared | each for each in tables.values()] or [shared]
    return shards
