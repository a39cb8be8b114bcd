"""Rows that many roots make together: totals, and the latest records of a key.

A group is a tree in the store. A node holds up to LEAF members, each under its ticket. A fuller one
is split for good: its members move down to 16 children, by their hashes, and it holds each child's
summary. So a change costs one small read for each level, however large its group.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec

from tidemill.core.context import Context
from tidemill.core.output import Output, Staged
from tidemill.model.errors import InputError, unknown
from tidemill.model.records import Record, pack
from tidemill.model.schemas import Group, Table
from tidemill.model.times import END_OF_TIME, to_ms
from tidemill.state.layout import BRANCH, GROUP, MEMBER, SPLIT, SUMMARY, TICKETED
from tidemill.state.state import View
from tidemill.stores import Cells

LEAF = 128
GONE = b""


def tree_prefix(table: Table, start_ms: int | None = None) -> bytes:
    """Trees lie in the order of their periods, so that the frozen ones are one range."""
    start = b"" if start_ms is None else (start_ms + END_OF_TIME).to_bytes(8)
    return GROUP.join(table.name, start)


class GroupOutput(Output):
    """`owned` has each root's records, by the packed key of their group."""

    def _add(self, root: bytes, record: Record) -> None:
        if "" not in record:  # which marks a total's member
            schema = self.table.entry or self.table
            for extra in record.keys() - schema.types.keys():
                raise InputError(unknown(f"field in {self.table.name}", extra, schema.types))
            record = schema.read(record)
            if record[self.table.time or ""] is None:
                raise InputError(f"the record lacks its time, {self.table.time!r}")
        self._rows.key(key := self.table.key.of(record))  # a long key is this root's fault
        self.owned[root].setdefault(key, []).append(record)

    def stage(self, context: Context, ticket: int, view: View) -> Staged:
        table, group = self.table, self.table.group
        assert group
        members: dict[bytes, Cells] = defaultdict(dict)
        given_up, outdated = self._claim(context.state, ticket)
        for root, owned in self.owned.items():
            name = MEMBER.join(hashlib.blake2b(root, digest_size=12).digest(), ticket)
            for key, records in owned.items():
                members[key][name] = group.tag + pack(group.start(root, records))
            for key in given_up.get(root, ()):
                members[key][name] = GONE
        # A period below the horizon has lost its events, so its row stays as it is.
        frozen, keys = view.horizons.get(table.root.origin or "") if group.every else None, {}
        for key in members:
            start = to_ms(table.key.decode(key)[-1]) if group.every else 0
            if frozen is None or start >= frozen:
                keys[tree_prefix(table, start) + hashlib.blake2b(key, digest_size=16).digest()] = (
                    key
                )
        if not keys:
            return Staged({}, ticket, outdated)
        ticket, summaries = _Trees(context, group).settle({n: members[keys[n]] for n in keys})
        return Staged(
            dict(self._row(key, summaries[n]) for n, key in keys.items()), ticket, outdated
        )

    def _row(self, key: bytes, summary: Any) -> tuple[bytes, Cells]:
        assert self.table.group
        if summary is None:
            return self._rows.key(key), {}
        record = dict(zip(self.table.key.fields, self.table.key.decode(key), strict=True))
        return self._rows.key(key), self._rows.cells(record | self.table.group.finish(summary))


class _Trees:
    def __init__(self, context: Context, group: Group) -> None:
        self._state, self._group, self._lease_ms = context.state, group, context.tuning.lease_ms
        self._decode = msgspec.msgpack.Decoder(list[group.summary]).decode  # type: ignore[name-defined]

    def settle(self, new: Mapping[bytes, Cells], depth: int = 0) -> tuple[int, dict[bytes, Any]]:
        """Add members below these nodes. Returns a ticket, and what each node then sums up to."""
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
        state.put(kept)
        self._push_down(moving, depth)
        while True:
            ticket, rows = state.ticket(), state.get(new)
            # Whoever finds members in a split node moves them, so no sum ever lacks them.
            split = ((node, cells) for node, cells in rows.items() if SPLIT in cells)
            found = (
                (node, {n: cells[n] for n in cells if n.startswith(MEMBER.start)})
                for node, cells in split
            )
            if not (moving := {node: cells for node, cells in found if cells}):
                break
            self._push_down(moving, depth)
            state.delete(moving)
        garbage: dict[bytes, list[bytes]] = defaultdict(list)
        summaries = {n: self._sum(rows.get(n, {}), ticket, garbage, n) for n in new}
        state.delete(garbage)
        return ticket, summaries

    def _push_down(self, members: Mapping[bytes, Cells], depth: int) -> None:
        below: dict[bytes, Cells] = defaultdict(dict)
        for node, cells in members.items():
            for name, value in cells.items():
                below[node + bytes([name[MEMBER.root][depth] & 15])][name] = value
        if below:
            ticket, summaries = self.settle(below, depth + 1)
            parents: dict[bytes, Cells] = defaultdict(dict)
            for child, summary in summaries.items():
                value = GONE if summary is None else self._group.tag + pack(summary)
                parents[child[:-1]][BRANCH.join(child[-1:], ticket)] = value
            self._state.put(parents)

    def _sum(
        self, cells: Cells, ticket: int, garbage: dict[bytes, list[bytes]], node: bytes
    ) -> Any:
        latest = {name[TICKETED.subject]: name for name in sorted(cells) if name != SPLIT}
        values, tag = [], self._group.tag
        if len(latest) + (SPLIT in cells) < len(cells):
            garbage[node] = list(cells.keys() - latest.values() - {SPLIT})
        for name in latest.values():
            if (value := cells[name]).startswith(tag):
                values.append(msgspec.Raw(value[SUMMARY.packed]))
            elif not value and int.from_bytes(name[TICKETED.ticket]) < ticket - self._lease_ms:
                garbage[node].append(name)  # no ticket that it would turn away is still in use
        return self._group.merge(self._decode(pack(values))) if values else None
