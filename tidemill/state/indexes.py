"""Which parents a row names, and the key indexes that lead from a parent back to such rows.

A writer takes a ticket after it has written a mirror, and before it reads the row back. Under that
it enters the row for the parents that it names now, and withdraws it from those that it has left.
So a withdrawal that missed a later version loses to the entry which that version's writer makes.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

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

    def parent(self, value: bytes) -> bytes | None:
        try:
            return self.key.of(fields_of(value))
        except InputError:
            return None

    def parents(self, cells: Cells) -> set[bytes]:
        """Return each parent that any of a row's versions names, or could in another order."""
        values, fields = [value for value in cells.values() if value], self.key.fields
        if len(values) == 1:  # as most rows have
            return {parent} if (parent := self.parent(values[0])) else set()
        if PARTIAL in [value[:1] for value in values]:
            named = product(
                *({fields_of(value).get(field) for value in values} for field in fields)
            )
            values = [pack(dict(zip(fields, each, strict=True))) for each in named]
        return set(filter(None, map(self.parent, values)))


class KeyIndexes:
    """Those of a job. `of` has them by source."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.of: dict[str, list[Index]] = {}
        for source, fields in state.job.key_indexes:
            self.of.setdefault(source, []).append(Index(KEY_INDEX, state.job, source, fields))

    def enter(self, source: str, rows: Iterable[tuple[bytes, Cells]], ticket: int) -> None:
        """Enter each (key, cells) for every parent that those cells name."""
        entries, indexes = defaultdict(list), self.of.get(source, ())
        for key, cells in rows if indexes else ():
            for index in indexes:
                for parent in index.parents(cells):
                    entries[index.prefix + parent].append(key)
        if entries:
            self._state.store.enter(self._state.sets, entries, ticket)

    def withdraw(
        self, source: str, rows: Iterable[tuple[bytes, Cells, Cells]], ticket: int
    ) -> None:
        """Withdraw each (key, cells, those that stay) from the parents that only the rest name."""
        entries, indexes = defaultdict(list), self.of.get(source, ())
        for key, cells, staying in rows if indexes else ():
            if not set(cells.values()) <= set(staying.values()):
                for index in indexes:
                    for parent in index.parents(cells) - index.parents(staying):
                        entries[index.prefix + parent].append(key)
        if entries:
            self._state.store.withdraw(self._state.sets, entries, ticket)
