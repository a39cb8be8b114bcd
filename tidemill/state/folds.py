"""Where a fold keeps each key's events and checkpoints.

A key's head lists blocks of periods, and a block the periods that have ever had an event. So the
period before any other is two batched reads away, however long the key's history is. Both lists
only grow, by blind writes. The head also has the marks, which say from when to fold again.
"""

import hashlib
import os
import zlib
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple

from tidemill.model.folds import Fold, Member
from tidemill.model.times import END_OF_TIME, key_time, time_key
from tidemill.state.keys import after
from tidemill.state.layout import (
    BLOCK_CELL,
    CHECKPOINT,
    FOLD_BLOCK,
    FOLD_EVENTS,
    FOLD_HEAD,
    GIVEN,
    MARK,
)
from tidemill.state.members import live
from tidemill.state.state import State
from tidemill.state.values import Checkpoint
from tidemill.stores import Cells

BLOCK_PERIODS = 256
BLOCKS_AT_ONCE = 4

KeyPeriod = tuple[bytes, int]
"""A packed key, and the start of one of its periods."""


class Head(NamedTuple):
    blocks: list[int]
    marks: list[bytes]
    """Both are in order of time."""

    @property
    def first_marked(self) -> int:
        return key_time(self.marks[0][MARK.time])


class Ledger:
    """One fold's state. It remembers the heads and blocks that it has read, so use it briefly."""

    def __init__(self, state: State, fold: Fold) -> None:
        self._state, self._fold = state, fold
        self._place = FOLD_HEAD.join(fold.place)[FOLD_HEAD.fold]  # hashed once, for all its keys
        self.logic = state.job.fingerprints[fold.table.chain]
        self._heads: dict[bytes, Head] = {}
        self._blocks: dict[KeyPeriod, list[int]] = {}

    def head_row(self, key: bytes) -> bytes:
        return FOLD_HEAD.join(self._place, zlib.crc32(key) % 256, key)

    def events_row(self, key: bytes, start: int) -> bytes:
        return FOLD_EVENTS.join(self._place, key, time_key(start))

    def checkpoint_row(self, key: bytes, start: int) -> bytes:
        return CHECKPOINT.join(self._place, key, time_key(start))

    def add(self, members: Mapping[KeyPeriod, Cells], times: Mapping[bytes, int]) -> None:
        """Store events, and then mark each key at the earliest time among them."""
        rows: dict[bytes, Cells] = defaultdict(dict)
        heads = {key: self._mark(time) for key, time in times.items()}
        for (key, start), cells in members.items():
            block = time_key(start - start % (BLOCK_PERIODS * self._fold.periods.length))
            rows[self.events_row(key, start)] = cells
            rows[FOLD_BLOCK.join(self._place, key, block)][time_key(start)] = b""
            heads[key][BLOCK_CELL.join(block)] = b""
        self._state.put(rows)
        self._state.put({self.head_row(key): cells for key, cells in heads.items()})

    def mark(self, times: Mapping[bytes, int]) -> None:
        if times:
            self._state.put({self.head_row(key): self._mark(times[key]) for key in times})

    def heads(self, keys: Collection[bytes]) -> dict[bytes, Head]:
        rows = self._state.get(list(map(self.head_row, keys)))
        self._heads = {row[FOLD_HEAD.key]: _head(cells) for row, cells in rows.items()}
        self._blocks = {}
        return self._heads

    def scan_heads(self, part: int = 0, parts: int = 1) -> Iterator[dict[bytes, Head]]:
        """Yield, in pages, one of so many shares of the keys."""
        start, end = FOLD_HEAD.join(self._place, 256 * part // parts), 256 * (part + 1) // parts
        stop = FOLD_HEAD.join(self._place, end) if end < 256 else after(FOLD_HEAD.join(self._place))
        for page in self._state.pages(start, stop):
            self._heads = {row[FOLD_HEAD.key]: _head(cells) for row, cells in page.items()}
            self._blocks = {}
            yield self._heads

    def previous(self, periods: Collection[KeyPeriod]) -> dict[KeyPeriod, int]:
        """Return the start of the key's last period before each, if it has one."""
        near = {}
        for key, start in periods:
            blocks = self._heads[key].blocks if key in self._heads else []
            near[key, start] = blocks[max(0, (at := bisect_left(blocks, start)) - 2) : at]
        self._load((key, block) for (key, _), blocks in near.items() for block in blocks[-1:])
        found = {}
        for (key, start), blocks in near.items():
            if blocks and (at := bisect_left(starts := self._blocks[key, blocks[-1]], start)):
                found[key, start] = starts[at - 1]
        left = {period: near[period][0] for period in near.keys() - found if near[period][1:]}
        self._load((key, block) for (key, _), block in left.items())
        earlier = {period: self._blocks[period[0], block] for period, block in left.items()}
        return found | {period: starts[-1] for period, starts in earlier.items() if starts}

    def following(self, since: Mapping[bytes, int]) -> dict[bytes, tuple[list[int], int | None]]:
        """Return some of each key's periods from a time on, and where any others begin."""
        ahead = {}
        for key, start in since.items():
            blocks = self._heads[key].blocks
            at = max(0, bisect_right(blocks, start) - 1)
            ahead[key] = blocks[at : at + BLOCKS_AT_ONCE + 1]
        self._load((key, block) for key in ahead for block in ahead[key][:BLOCKS_AT_ONCE])
        return {
            key: (
                [
                    s
                    for b in blocks[:BLOCKS_AT_ONCE]
                    for s in self._blocks[key, b]
                    if s >= since[key]
                ],
                self._fold.periods.end(blocks[-1] - 1) if blocks[BLOCKS_AT_ONCE:] else None,
            )
            for key, blocks in ahead.items()
        }

    def checkpoints(self, periods: Iterable[KeyPeriod]) -> dict[KeyPeriod, Checkpoint]:
        rows = {self.checkpoint_row(*period): period for period in periods}
        found = self._state.get(rows) if rows else {}
        return {rows[row]: CHECKPOINT.cell.decode(c[max(c)]) for row, c in found.items()}

    def resume(self, periods: Collection[KeyPeriod]) -> dict[KeyPeriod, tuple[Checkpoint, int]]:
        """Return the last checkpoint before each period, and the first period that it lacks.

        That is an earlier one only if a writer is still on that, or other logic has folded it.
        """
        found, lacking = {}, {period: period for period in periods}
        while lacking:
            before = self.previous(lacking.values())
            stored = self.checkpoints({(key, start) for (key, _), start in before.items()})
            for asked, (key, start) in list(lacking.items()):
                if (previous := before.get((key, start))) is None:
                    found[asked] = Checkpoint(self.logic), start
                elif (checkpoint := stored.get((key, previous))) and checkpoint.logic == self.logic:
                    found[asked] = checkpoint, start
                else:
                    lacking[asked] = key, previous
                    continue
                del lacking[asked]
        return found

    def members(self, periods: Iterable[KeyPeriod]) -> dict[KeyPeriod, Cells]:
        rows = {self.events_row(*period): period for period in periods}
        found = self._state.get(rows) if rows else {}
        return {period: found.get(row, {}) for row, period in rows.items()}

    def events(self, cells: Cells) -> list[Member]:
        """Return those that a period's members stand for, in order of time and id."""
        events: list[Member] = self._fold.unpack(live(cells, self._fold.tag))
        events.sort(key=itemgetter(0, 1))
        return events

    def note_given(self, rows: Iterable[tuple[bytes, int]]) -> None:
        """Say which periods give which row keys, before their checkpoints do."""
        if notes := {self._given(row, start): {b"g": b""} for row, start in rows}:
            self._state.put(notes)

    def last_given(self, key: bytes, row: bytes, before: int = END_OF_TIME) -> tuple[int, Cells]:
        """Return the last period before a time that gave a row, and its cells, if any did."""
        start = self._given(row, before - 1)
        for page in self._state.pages(start, after(start[: GIVEN.negated_period.start]), 4):
            found = self.checkpoints((key, -key_time(each[GIVEN.negated_period])) for each in page)
            for (_, period), checkpoint in sorted(found.items(), reverse=True):
                if row in checkpoint.rows:
                    return period, checkpoint.rows[row]
        return -END_OF_TIME, {}

    def forget(self, horizon: int) -> Iterator[None]:
        """Remove the periods whose events have all expired, and have been folded away."""
        state, periods = self._state, self._fold.periods
        stop, width = periods.start(horizon), BLOCK_PERIODS * periods.length
        for heads in self.scan_heads():
            settled = {key: head for key, head in heads.items() if not head.marks}
            blocks = [(key, b) for key, head in settled.items() for b in head.blocks if b < stop]
            self._load(blocks)
            for key, block in blocks:
                old = [start for start in self._blocks[key, block] if start < stop]
                rows = [row(key, s) for s in old for row in (self.events_row, self.checkpoint_row)]
                row = FOLD_BLOCK.join(self._place, key, time_key(block))
                state.delete({row: list(map(time_key, old)), **state.get(rows)} if old else {})
                if block + width <= stop:
                    state.prune({self.head_row(key): [BLOCK_CELL.join(time_key(block))]})
                yield
        for page in state.pages(GIVEN.join(self._place)):
            state.delete({r: page[r] for r in page if -key_time(r[GIVEN.negated_period]) < stop})
            yield

    def _load(self, blocks: Iterable[KeyPeriod]) -> None:
        wanted = set(blocks) - self._blocks.keys()
        rows = {FOLD_BLOCK.join(self._place, key, time_key(at)): (key, at) for key, at in wanted}
        found = self._state.get(rows) if rows else {}
        self._blocks |= {at: sorted(map(key_time, found.get(row, ()))) for row, at in rows.items()}

    def _mark(self, time: int) -> Cells:
        return {MARK.join(time_key(time), os.urandom(8)): b""}

    def _given(self, row: bytes, start: int) -> bytes:
        return GIVEN.join(
            self._place, hashlib.blake2b(row, digest_size=16).digest(), time_key(-start)
        )


def _head(cells: Cells) -> Head:
    names = sorted(cells)
    blocks = [key_time(n[BLOCK_CELL.time]) for n in names if n.startswith(BLOCK_CELL.start)]
    return Head(blocks, [name for name in names if name.startswith(MARK.start)])
