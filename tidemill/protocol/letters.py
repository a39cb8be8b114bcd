"""Dead letters: bad records that wait in the store, within a budget, while the run goes on."""

import hashlib
import time
from collections.abc import Iterable, Iterator

import msgspec

from tidemill.errors import TidemillError
from tidemill.protocol.change import Change
from tidemill.protocol.state import State

START, STOP = b"dead/", b"dead0"
CELL = b"letter"
RECOUNT_S = 1


class Letter(msgspec.Struct, frozen=True, tag=True):
    place: str
    step: str
    error: str

    @property
    def id(self) -> str:
        """The same for each failure of one record, so that a retry adds nothing."""
        return _id(*msgspec.structs.astuple(self)[3:])


class MessageLetter(Letter, frozen=True):
    """A message that could not be decoded."""

    data: bytes
    format: str
    offset: int
    epoch: int
    origin: tuple[str, ...] = ()
    time_ms: int = 0


class RecordLetter(Letter, frozen=True):
    """A snapshot's record that could not be decoded."""

    data: bytes
    source: str
    version: bytes


class PatchLetter(Letter, frozen=True):
    """A change to some fields of a row whose other fields are unknown."""

    change: Change
    generation: bytes


class RootLetter(Letter, frozen=True):
    """A root that a step failed on. Its rows stay as they were."""

    source: str
    key: bytes


_decode = msgspec.msgpack.Decoder(MessageLetter | RecordLetter | PatchLetter | RootLetter).decode


class DeadLetters:
    def __init__(self, state: State, budget: int = 0) -> None:
        self._store, self._table = state.store, state.table
        self.budget = budget
        self._held, self._counted_at = 0, -float(RECOUNT_S)

    def add(self, letter: Letter, error: TidemillError) -> None:
        """Store a letter, or raise the error if the budget has no room."""
        if not self.budget:
            raise error
        row = START + letter.id.encode()
        if not self._store.get(self._table, [row]):
            if self._held >= self.budget or time.monotonic() > self._counted_at + RECOUNT_S:
                pages = self._store.pages(self._table, START, STOP, 100)
                self._held, self._counted_at = sum(map(len, pages)), time.monotonic()
            if self._held >= self.budget:
                spent = f"The error budget of {self.budget} is spent"
                error.args = (f"{error}. {spent}: see `tidemill dead-letters`",)
                raise error
            self._held += 1
        self._store.put(self._table, {row: {CELL: msgspec.msgpack.encode(letter)}})

    def __iter__(self) -> Iterator[Letter]:
        for page in self._store.pages(self._table, START, STOP, 100):
            yield from (_decode(cells[CELL]) for cells in page.values())

    def remove(self, ids: Iterable[str]) -> None:
        self._store.delete(
            self._table, self._store.get(self._table, [START + id.encode() for id in ids])
        )

    def remove_roots(self, source: str, keys: Iterable[bytes]) -> None:
        if self._store.scan(self._table, START, STOP, 1):
            self.remove(_id(source, key) for key in keys)


def _id(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]
