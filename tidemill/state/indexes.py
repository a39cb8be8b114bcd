"""Which parents a row names, and the key indexes that lead from a parent back to such rows.

A writer takes a ticket after it has written a mirror, and before it reads the row back. Under that
it enters the row for the parents that it names now, and withdraws it from those that it has left.
So a withdrawal that missed a later version loses to the entry which that version's writer makes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import product
from typing import Any, NamedTuple

import msgspec

from tidemill.model.change import PARTIAL
from tidemill.model.errors import InputError
from tidemill.model.job import Job
from tidemill.model.records import Key, pack
from tidemill.state.cells import fields_of
from tidemill.state.keys import Keyspace
from tidemill.state.layout import KEY_INDEX
from tidemill.state.state import State
from tidemill.stores import Cells


class Index:
    """Finds a source's rows by the fields that name their parent."""

    def __init__(
        self, space: Keyspace[bytes], job: Job, source: str, fields: tuple[str, ...]
    ) -> None:
        self.key = Key(fields, job.sources[source].types)
        self.prefix = space.join((source, *fields))
        self._number = _number_reader(fields[0]) if self.key.classes == (int,) else None

    def parent(self, value: bytes) -> bytes | None:
        if self._number:
            try:
                number = self._number(value).number
                return None if number is None else pack((number,))
            except msgspec.DecodeError:  # a patch, or a value of an earlier type
                pass
        try:
            return self.key.of(fields_of(value))
        except InputError:
            return None

    def parents(self, cells: Cells) -> set[bytes]:
        """Return each parent that any of a row's versions names, or could in another order."""
        values, fields = list(filter(None, cells.values())), self.key.fields
        if len(fields) > 1 and any(value.startswith(PARTIAL) for value in values):
            named = product(
                *({fields_of(value).get(field) for value in values} for field in fields)
            )
            values = [pack(dict(zip(fields, each, strict=True))) for each in named]
        return set(filter(None, map(self.parent, values)))

    def is_steady(self, cells: Cells) -> bool:
        """Say if every version names the same parent, or each names none."""
        values = cells.values()
        is_whole = all(value and not value.startswith(PARTIAL) for value in values)
        return is_whole and len(set(map(self.parent, values))) == 1


class Reading(NamedTuple):
    """A mirror row that was read after a ticket was taken."""

    key: bytes
    cells: Cells
    staying: Cells
    """Those of the cells that are not about to be pruned."""
    is_entered: bool = False
    """One of its cells is another writer's, who has entered it or will be retried."""


class KeyIndexes:
    """Those of a job. `of` has them by source."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.of: dict[str, list[Index]] = {}
        for source, fields in state.job.key_indexes:
            self.of.setdefault(source, []).append(Index(KEY_INDEX, state.job, source, fields))

    def enter(self, source: str, records: Collection[tuple[bytes, bytes]], ticket: int) -> None:
        """Enter each (key, packed record) for the parents that it names."""
        entries = defaultdict(list)
        for index in self.of.get(source, ()):
            for key, value in records:
                if parent := index.parent(value):
                    entries[index.prefix + parent].append(key)
        if entries:
            self._state.store.enter(self._state.sets, entries, ticket)

    def update(self, source: str, rows: Collection[Reading], ticket: int) -> None:
        """Enter each for the parents that its staying cells name. Withdraw it from the others."""
        entered, withdrawn = defaultdict(list), defaultdict(list)
        for index in self.of.get(source, ()):
            for key, cells, staying, is_entered in rows:
                if is_entered and index.is_steady(cells):
                    continue
                for parent in (named := index.parents(staying)):
                    entered[index.prefix + parent].append(key)
                for parent in index.parents(cells) - named if len(staying) < len(cells) else ():
                    withdrawn[index.prefix + parent].append(key)
        if entered:
            self._state.store.enter(self._state.sets, entered, ticket)
        if withdrawn:
            self._state.store.withdraw(self._state.sets, withdrawn, ticket)


def _number_reader(field: str) -> Callable[[bytes], Any]:
    """It passes over a record's other fields, and so takes a fifth of the time."""
    spec = [("number", int | None, None)]
    named = msgspec.defstruct("Named", spec, rename={"number": field}, gc=False)
    return msgspec.msgpack.Decoder(named).decode
