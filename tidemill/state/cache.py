"""Looked-up rows that a process keeps, and the tokens that say when they are out of date.

Whoever writes a mirror row then renews the token of its bucket, before looking for the roots that
read it. An entry counts only under the token, and the floor, that were read before it was. So a
builder that used an old entry has missed a change, and loses to the build which that one causes.
"""

import threading
import zlib
from collections.abc import Collection, Iterable, Mapping
from functools import cache

from cachetools import LRUCache

from tidemill.state.cells import newest
from tidemill.state.layout import PREFIX, TOKEN
from tidemill.state.state import State
from tidemill.stores import Cells

BUCKETS = 16
ENTRY_BYTES = 400  # what Python needs for an entry, beside its value


@cache
def _token_rows(mirror: bytes) -> list[bytes]:
    return [TOKEN.join(mirror, b"%x" % number) for number in range(BUCKETS)]


def token_row(row: bytes) -> bytes:
    return _token_rows(row[PREFIX])[zlib.crc32(row) % BUCKETS]


def renew_tokens(state: State, rows: Iterable[bytes], ticket: int) -> bytes:
    """Return the new token. It is a new ticket, so that a bucket never has the same one again."""
    token = b"%d" % ticket
    if buckets := set(map(token_row, rows)):
        cells = {TOKEN.cell.name: token}
        state.store.overwrite(state.table, dict.fromkeys(buckets, cells), ticket)
    return token


class Cache:
    """Shared by a worker's threads. It holds packed records, which no executor can alter."""

    def __init__(self, megabytes: float) -> None:
        self._entries: LRUCache[bytes, tuple[bytes, bytes]] = LRUCache(
            megabytes * 2**20, lambda entry: ENTRY_BYTES + len(entry[1])
        )
        self._tokens: dict[bytes, bytes] = {}
        """As last seen."""
        self._whole: dict[bytes, tuple[bytes, dict[bytes, bytes], dict[bytes, bytes]]] = {}
        """By mirror: the floor, the tokens and the values."""
        self._lock = threading.Lock()

    def read(
        self, state: State, floors: Mapping[bytes, bytes], others: Collection[bytes]
    ) -> tuple[dict[bytes, bytes], dict[bytes, Cells], int]:
        """Read the mirror rows that `floors` names, and `others` in the same store call.

        Returns the packed records, the cells of the others, and the number of hits.
        """
        buckets = {row: token_row(row) for row in floors}
        with self._lock:
            earlier = dict(self._tokens)
            held = {row: self._entries[row] for row in floors if row in self._entries}
        missing = floors.keys() - held.keys()
        rows = state.get([*set(buckets.values()), *missing, *others])
        tokens = _tokens(rows, set(buckets.values()))
        self._tokens.update(tokens)
        values = {r: v for r, (tag, v) in held.items() if tag == floors[r] + tokens[buckets[r]]}
        hits = len(values)
        # These were read together with the tokens, so only earlier tokens can vouch for them.
        new = {row: (earlier.get(buckets[row], b"?"), rows.get(row)) for row in missing}
        if stale := held.keys() - values.keys():
            again = state.get(stale)
            new |= {row: (tokens[buckets[row]], again.get(row)) for row in stale}
        values |= self.keep({row: (floors[row], *each) for row, each in new.items()})
        return values, rows, hits

    def keep(self, rows: Mapping[bytes, tuple[bytes, bytes, Cells | None]]) -> dict[bytes, bytes]:
        """Take each row's (floor, token, cells), and return its packed record."""
        values = {row: newest(cells, floor) for row, (floor, _, cells) in rows.items()}
        with self._lock:
            for row, (floor, token, _) in rows.items():
                if ENTRY_BYTES + len(values[row]) <= self._entries.maxsize:
                    self._entries[row] = floor + token, values[row]
        return values

    def whole(
        self, state: State, mirror: bytes, floor: bytes, wanted: Iterable[bytes]
    ) -> dict[bytes, bytes]:
        """Return all of a mirror's packed records, read again if a wanted one may have changed."""
        buckets = _token_rows(mirror)
        tokens = _tokens(state.get(buckets), buckets)
        then, earlier, values = self._whole.get(mirror, (None, {}, {}))
        if then != floor or any(earlier[b] != tokens[b] for b in set(map(token_row, wanted))):
            pages = state.pages(mirror)
            values = {row: newest(cells, floor) for page in pages for row, cells in page.items()}
            self._whole[mirror] = floor, tokens, values
        return values


def _tokens(rows: Mapping[bytes, Cells], buckets: Iterable[bytes]) -> dict[bytes, bytes]:
    return {bucket: rows.get(bucket, {}).get(TOKEN.cell.name, b"") for bucket in buckets}
