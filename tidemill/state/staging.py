"""The records that `full --changed` sets aside, in blocks, by their range of the mirror."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tidemill.state.layout import STAGED
from tidemill.state.state import State

BLOCK_BYTES = 256 << 10
BLOCKS_AT_ONCE = 16

Records = list[tuple[bytes, bytes]]
"""Packed keys, each with its packed record or TOMBSTONE."""


class Pile(NamedTuple):
    """The blocks of one kind, for one range. They are named by content, so a retry is harmless."""

    run: int
    kind: str
    source: str
    range: int

    def blocks(self, state: State) -> Iterator[Records]:
        return (block for _, block in state.load(STAGED, *self, "", size=BLOCKS_AT_ONCE))

    def remove(self, state: State) -> None:
        _remove(state, STAGED.join(*self, ""))


def stage(state: State, piles: Iterable[tuple[Pile, Records]]) -> None:
    rows = {}
    for pile, records in piles:
        for block in map(STAGED.cell.encode, _blocks(records)):
            digest = hashlib.blake2b(block, digest_size=16).hexdigest()
            rows[STAGED.join(*pile, digest)] = {STAGED.cell.name: block}
    state.put(rows)


def forget(state: State, run: int) -> None:
    _remove(state, STAGED.join(run, ""))


def _blocks(records: Records) -> Iterator[Records]:
    start = size = 0
    for at, (key, value) in enumerate(records, 1):
        if (size := size + len(key) + len(value)) >= BLOCK_BYTES or at == len(records):
            yield records[start:at]
            start, size = at, 0


def _remove(state: State, prefix: bytes) -> None:
    for page in state.pages(prefix, size=BLOCKS_AT_ONCE):
        state.delete(page)
