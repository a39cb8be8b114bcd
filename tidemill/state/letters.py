"""Dead letters: bad records that wait in the store, within a budget, while the run goes on."""

import time
from collections.abc import Iterable, Iterator

from tidemill.model.errors import TidemillError
from tidemill.model.times import now_ms
from tidemill.state.cells import floor_for
from tidemill.state.keys import after
from tidemill.state.layout import FAILED_AT, LETTER, STAMP
from tidemill.state.state import State
from tidemill.state.values import GroupLetter, Letter, RecordLetter, SendLetter, letter_id

RECOUNT_S = 1


class DeadLetters:
    def __init__(self, state: State, budget: int = 0) -> None:
        self._state, self.budget = state, budget
        self._held, self._counted_at = 0, -float(RECOUNT_S)

    def add(self, letter: Letter, error: TidemillError) -> None:
        """Store a letter, or raise the error if the budget has no room."""
        if not self.budget:
            raise error
        if not self.get(letter.id):
            if self._held >= self.budget or time.monotonic() > self._counted_at + RECOUNT_S:
                self._held, self._counted_at = self._count(letter), time.monotonic()
            if self._held >= self.budget:
                spent = f"The error budget of {self.budget} is spent"
                error.args = (f"{error}. {spent}: see `tidemill dead-letters`",)
                raise error
            self._held += 1
        self._save([letter])

    def add_rejected(self, letters: Iterable[SendLetter]) -> None:
        """These need no room, since a receiver must never stop its table."""
        self._save(letters)

    def rejected(self, route: str) -> Iterator[SendLetter]:
        return (each for each in self if isinstance(each, SendLetter) and each.route == route)

    def __iter__(self) -> Iterator[Letter]:
        return (letter for _, letter in self.dated())

    def dated(self) -> Iterator[tuple[int, Letter]]:
        """Each comes with the time at which it last failed. Format 1 kept none, which gives 0."""
        for page in self._state.pages(LETTER.start, size=100):
            for cells in page.values():
                if letter := LETTER.cell.of(cells):
                    yield int(cells.get(FAILED_AT, 0)), letter

    def get(self, id: str) -> Letter | None:
        return LETTER.cell.of(self._state.row(LETTER.join(id)))

    def remove(self, ids: Iterable[str]) -> None:
        self._state.delete(self._state.get(list(map(LETTER.join, ids))))

    def clear_roots(self, source: str, keys: Iterable[bytes]) -> None:
        """Remove the letters of these roots, which have been built after all."""
        if self._may_hold_any():
            self.remove(letter_id(source, key) for key in keys)

    def clear_rows(self, table: str, keys: Iterable[bytes], ticket: int) -> None:
        """The same for the rows of groups or windows, unless a later ticket has failed on them."""
        if self._may_hold_any():
            rows = self._state.get([LETTER.join(letter_id("row", table, key)) for key in keys])
            found = (LETTER.cell.of(cells) for cells in rows.values())
            self.remove(e.id for e in found if isinstance(e, GroupLetter) and e.ticket < ticket)

    def _save(self, letters: Iterable[Letter]) -> None:
        cell, at = LETTER.cell, {FAILED_AT: b"%d" % now_ms()}
        self._state.put({LETTER.join(e.id): {cell.name: cell.encode(e)} | at for e in letters})

    def _may_hold_any(self) -> bool:
        return bool(self.budget and self._state.scan(LETTER.start, after(LETTER.start), 1))

    def _count(self, new: Letter) -> int:
        """The bad records of a snapshot that has not taken effect use up only its own budget."""
        floors = self._state.floors()

        def is_staged(letter: Letter) -> bool:
            if not isinstance(letter, RecordLetter) or letter.version == getattr(new, "version", 0):
                return False
            floor = floor_for(STAMP.join(0, letter.version), floors.get(letter.source, b""))
            return letter.version > floor[STAMP.version]

        return sum(not (is_staged(each) or isinstance(each, SendLetter)) for each in self)
