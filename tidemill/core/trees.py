"""A group is a tree in the store, so a change costs one small read a level, however large it is.

A node holds up to LEAF members, each under its ticket. A fuller one is split for good: its members
move down to 16 children, by their hashes, and it holds each child's summary.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from tidemill.core.context import Context
from tidemill.core.lease import Lease
from tidemill.model.limits import MAX_RECORD_BYTES
from tidemill.model.records import pack
from tidemill.model.schemas import Group, Table
from tidemill.state.layout import BRANCH, DOUBT, MEMBER, NODE, SPLIT, SUMMARY, TICKETED
from tidemill.state.members import GONE, latest
from tidemill.state.state import Garbage, View
from tidemill.stores import Cells

LEAF = 128
OVERSIZED = b"\xc1"
"""Stands for a summary that no cell can hold, and so for all above it. Nothing packs to it."""
MAX_SUMMARY_BYTES = MAX_RECORD_BYTES + (1 << 20)


class Sums(NamedTuple):
    """Some nodes, as they were read under one ticket."""

    ticket: int
    view: View
    summaries: dict[bytes, Any]


def packed(group: Group, summary: Any) -> bytes:
    """Return the value of a member's or a branch's cell."""
    if summary is None:
        return GONE
    data = OVERSIZED if summary is OVERSIZED else pack(summary)
    return group.tag + (OVERSIZED if len(data) > MAX_SUMMARY_BYTES else data)


class Trees:
    """The groups of one table."""

    def __init__(self, context: Context, table: Table) -> None:
        assert table.group
        self._context, self._state, self._group = context, context.state, table.group
        self._decode = msgspec.msgpack.Decoder(list[table.group.summary]).decode  # type: ignore[name-defined]

    def settle(self, new: Mapping[bytes, Cells], depth: int = 0) -> Sums:
        """Add members below these nodes, and return what each node then sums up to."""
        state = self._state
        rows, kept, moving = state.get(new), {}, {}
        for node, cells in new.items():
            held = rows.get(node, {})
            if SPLIT not in held and len({name[TICKETED.subject] for name in held | cells}) <= LEAF:
                kept[node] = cells
            else:
                moving[node] = cells
                if SPLIT not in held:
                    kept[node] = {SPLIT: b"1"}
        state.put({node: cells for node, cells in kept.items() if cells})
        self._push_down(moving, depth)
        while True:
            lease = Lease(self._context)
            rows, view = state.get_with_view(new)
            # Whoever finds members in a split node moves them, so no sum ever lacks them.
            found = ((node, _members(cells)) for node, cells in rows.items() if SPLIT in cells)
            if not (moving := {node: cells for node, cells in found if cells}):
                break
            with lease.redo_if_lapsed(partial(self._check_move, moving)):
                self._push_down(moving, depth)
            state.delete(moving)
        garbage: Garbage = defaultdict(list)
        summaries = {n: self._sum(rows.get(n, {}), lease.ticket, garbage[n]) for n in new}
        state.prune({node: names for node, names in garbage.items() if names})
        return Sums(lease.ticket, view, summaries)

    def clear(self, nodes: Mapping[bytes, Cells], since: int, spared: Collection[bytes]) -> None:
        """Remove the members of these nodes that no build has written since a ticket."""
        gone: dict[bytes, Cells] = defaultdict(dict)
        for node, cells in nodes.items():
            top, digits = node[: NODE.digits.start], node[NODE.digits]
            for name in _latest(cells):
                if cells[name] == GONE or int.from_bytes(name[TICKETED.ticket]) >= since:
                    continue
                if name.startswith(BRANCH.start):
                    # No root has this id. It makes the branch be summed again, even if it is empty.
                    gone[top][
                        MEMBER.join((digits + name[BRANCH.digit]).ljust(12, b"\0"), since)
                    ] = GONE
                elif name[MEMBER.root] not in spared:
                    gone[top][MEMBER.join(name[MEMBER.root], since)] = GONE
        if gone:
            self.settle(gone)

    def _push_down(self, members: Mapping[bytes, Cells], depth: int) -> None:
        below: dict[bytes, Cells] = defaultdict(dict)
        for node, cells in members.items():
            for name, value in cells.items():
                below[node + bytes([name[MEMBER.root][depth] & 15])][name] = value
        if below:
            ticket, _, summaries = self.settle(below, depth + 1)
            parents: dict[bytes, Cells] = defaultdict(dict)
            for child, summary in summaries.items():
                parents[child[:-1]][BRANCH.join(child[-1:], ticket)] = packed(self._group, summary)
            self._state.put(parents)

    def _check_move(self, moved: Mapping[bytes, Cells]) -> None:
        """If another worker moved them long ago, this one may have brought some back to life.

        A member has only a hash of its root, so nothing short of a rebuild can tell.
        """
        rows = self._state.get(moved)
        if any(cells.keys() - rows.get(node, {}).keys() for node, cells in moved.items()):
            self._state.note(DOUBT, self._state.ticket())

    def _sum(self, cells: Cells, ticket: int, garbage: list[bytes]) -> Any:
        newest, tag, values = _latest(cells), self._group.tag, []
        if len(newest) + (SPLIT in cells) < len(cells):
            garbage += cells.keys() - newest - {SPLIT}
        oldest = ticket - self._context.tuning.lease_ms
        for name in newest:
            if (value := cells[name]).startswith(tag):
                values.append(value[SUMMARY.packed])
            elif not value and int.from_bytes(name[TICKETED.ticket]) < oldest:
                garbage.append(name)  # no ticket that it would turn away is still in use
        if OVERSIZED in values:
            return OVERSIZED
        summaries = self._unpack(values)
        return self._group.merge(summaries) if summaries else None

    def _unpack(self, values: list[bytes]) -> list[Any]:
        """Leave out those that an earlier release summed from fields of other types."""
        with suppress(msgspec.DecodeError):
            return list(self._decode(pack(list(map(msgspec.Raw, values)))))
        return [each for value in values for each in self._unpack([value])] if values[1:] else []


def _members(cells: Cells) -> Cells:
    return {name: value for name, value in cells.items() if name.startswith(MEMBER.start)}


def _latest(cells: Cells) -> list[bytes]:
    """Return the name that has the highest ticket, for each member and branch."""
    return [name for name in latest(cells) if name != SPLIT]
