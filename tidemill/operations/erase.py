"""Remove a deleted row's values from all that the store keeps, and then search it for them.

A mirror forgets a row's values with its delete, so the user names them. Whatever still holds one
and decides no row is removed. What does decide a row is only reported.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import replace

from tidemill.core.writer import Writer
from tidemill.model.change import Change
from tidemill.model.errors import Stopped, TidemillError
from tidemill.model.schemas import SourceSchema
from tidemill.operations import retire
from tidemill.runtime.driver import Driver
from tidemill.runtime.tasks.mend import SweepIndex
from tidemill.state import dumps, inventory, layout
from tidemill.state.cells import accepted, floor_for, newest
from tidemill.state.indexes import Index
from tidemill.state.keys import Keyspace
from tidemill.state.layout import BLOCK, CHILD, MIRROR, PREFIX, STAMP
from tidemill.state.values import MessageLetter, PatchLetter, RecordLetter
from tidemill.stores import Cells

SHORTEST, PAGE_ROWS, MASK = 4, 200, "[erased]"
DISPOSABLE: list[Keyspace[Any]] = [
    layout.TRACE,
    layout.SUSPECT,
    layout.RUNNING,
    layout.DONE,
    layout.STALL,
    layout.OUTBOX,
    layout.SILENCE,
    layout.STAGED,
]
MESSAGES = "place", "error", "detail", "ended", "refusal", "dropping", "troubles", "hot_keys"
MASKED: list[Keyspace[Any]] = [layout.LETTER, layout.HISTORY, layout.HEARTBEAT, layout.DUMP_NOTE]
Rows = dict[bytes, Cells]


class Erasure:
    def __init__(self, driver: Driver, values: Collection[str]) -> None:
        if not values or min(map(len, values)) < SHORTEST:
            raise TidemillError(f"give each value to erase, of {SHORTEST} characters or more")
        self._driver, self._state, self._store = driver, driver.state, driver.state.store
        longest_first = sorted(values, key=len, reverse=True)
        pattern = "|".join("".join(map(_spellings, value)) for value in longest_first)
        self._text = re.compile(pattern, re.IGNORECASE)
        self._search = re.compile(pattern.encode(), re.IGNORECASE).search
        self._release = retire.settled(self._state)
        self._known = inventory.ever(self._release)
        self.counts: Counter[str] = Counter()

    def run(self, name: str, key: Sequence[str]) -> list[str]:
        """Return the places that still hold a value. The source may have left the job."""
        state, rows = self._state, {}
        if name in state.job.inputs or f"{inventory.SOURCE} {name}" not in self._known:
            rows = state.get([row := MIRROR.join(name, state.job.source(name).key.require(key))])
            if newest(rows.get(row), state.floors()[name]):
                raise TidemillError(
                    f"the store still has this row of {name}: delete it upstream, and let the "
                    "stream read that. If the delete was lost, run `tidemill backfill` on its key"
                )
        retire.check_unchanged(state, self._release)
        # A dump that was stopped or refused may lose rows that it has loaded, so it cannot resume.
        dumps.forget(state, dumps.notes(state))
        with closing(Writer(state.job, self._store, self._driver.tuning)) as writer:
            writer.state.pin(self._release.era)
            if rows:
                self._clean_mirror(writer, state.job.sources[name], rows)
            for each in state.job.sources.values():
                self._clean_source(writer, each)
        self._clean_retired()
        self._clean_notes()
        for name in state.job.tables:  # a removed row leaves its key, for a worker that is late
            self._store.compact(name, state.ticket() - self._driver.tuning.lease_ms)
        if not any(next(self._hits(name), None) for name in state.job.tables):
            # So each item that holds a value has a later one, which a reader will get.
            for name in inventory.named(self._known, inventory.QUEUE):
                self._clean_queue(layout.QUEUE_TABLE.format(name))
        return list(self._traces())

    def _hits(self, table: str, start: bytes = b"") -> Iterator[Rows]:
        """Yield, in pages, the whole rows that hold a value anywhere."""
        store, search = self._store, self._search
        pages = (
            self._state.pages(start, size=PAGE_ROWS)
            if start
            else store.pages(table, size=PAGE_ROWS)
        )
        for page in pages:
            if self._driver.stop.is_set():
                raise Stopped("stopped before the end: run the same command again")
            self.counts["searched"] += len(page)
            self._driver.show("erase", self.counts, None)
            texts = {row: b"\0".join((row, *cells, *cells.values())) for row, cells in page.items()}
            if found := {row: page[row] for row, text in texts.items() if search(text)}:
                retire.check_unchanged(self._state, self._release)
                yield found

    def _clean_source(self, writer: Writer, source: SourceSchema) -> None:
        for rows in self._hits(self._state.table, MIRROR.join(source.name)):
            self._clean_mirror(writer, source, rows)
        for index in writer.mirror.indexes[source.name].values():
            for rows in self._hits(self._state.table, index.prefix):
                for row in rows:
                    list(SweepIndex(source.name, row, row + b"\0").run(writer))
                self._drop_departed(source, index, self._state.get(rows))
                self.counts["erased"] += len(rows)

    def _clean_mirror(self, writer: Writer, source: SourceSchema, rows: Rows) -> None:
        """Leave each row only the cells that count, and those only their declared fields."""
        state, floor = self._state, self._state.floors()[source.name]
        void, again, ticket = {}, [], state.ticket()
        rows = state.get(rows)  # after the ticket, as the key indexes need
        for row, cells in rows.items():
            counted = [s for s in accepted(cells, floor) if s >= floor_for(s, floor)]
            void[row] = cells.keys() - counted
            if len(counted) > 1:  # a worker was cut short, so do its work, which ends in pruning
                stamp = max(counted)
                again.append(
                    Change(source.name, row[MIRROR.key], stamp[STAMP.version], cells[stamp], "")
                )
        writer.mirror.remove(source.name, rows, void, ticket)
        if not (source.is_event or source.is_history):
            writer.apply(again)
        for chain in state.job.chains.values():
            if (
                chain.root.name == source.name
            ):  # no dump will find these again, to remove their rows
                writer.build_roots(chain.name, {row[MIRROR.key]: "" for row in void if void[row]})
        writer.finish()
        state.put(retire.without_fields(state.get(rows), source))
        now = state.get(rows)
        self.counts["erased"] += sum(cells != now.get(row) for row, cells in rows.items())

    def _drop_departed(self, source: SourceSchema, index: Index, rows: Rows) -> None:
        """An index's key holds the parent, which may be the value. It goes with its last copy."""
        floor, departed = self._state.floors()[source.name], {}
        for row, cells in rows.items():
            children = {name: MIRROR.join(source.name, name[CHILD.key]) for name in cells}
            mirrored = self._state.get(set(children.values()))
            parents = {key: index.parents(each) for key, each in mirrored.items()}
            departed[row] = [
                name
                for name, child in children.items()
                if row[MIRROR.key] not in parents.get(child, ())
                or not newest(mirrored[child], floor)
                if self._search(row)
            ]
        self._state.delete({row: names for row, names in departed.items() if names})

    def _clean_retired(self) -> None:
        state, retired = self._state, inventory.retired(self._release, self._state.ours)
        for name in inventory.named(retired, inventory.TABLE):
            for rows in self._hits(name):
                self._store.replace(name, {row: {} for row in rows}, state.ticket())
                self.counts["erased"] += len(rows)
            self._store.compact(name, state.ticket())
        starts = [start for each in retired.values() for start in each]
        for start in *starts, *(space.start for space in DISPOSABLE):
            for rows in self._hits(state.table, start):
                state.delete({row: self._holding(row, cells) for row, cells in rows.items()})
                self.counts["erased"] += len(rows)

    def _holding(self, row: bytes, cells: Cells) -> list[bytes]:
        return [name for name in cells if self._search(b"\0".join((row, name, cells[name])))]

    def _clean_notes(self) -> None:
        """A letter that holds a record goes. Elsewhere a value is in a message, and is masked."""
        state = self._state
        for space in MASKED:
            for rows in self._hits(state.table, space.start):
                for row, cells in rows.items():
                    value = space.cell.of(cells)
                    if isinstance(value, MessageLetter | RecordLetter | PatchLetter):
                        state.delete({row: cells})
                        self.counts["letters erased"] += 1
                    else:
                        state.save(space, {row: self._masked(value)})
                        self.counts["erased"] += 1
        if note := state.noted(layout.NOT_WIDENED):
            state.note(layout.NOT_WIDENED, self._text.sub(MASK, note))

    def _masked(self, value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            names = (name for name in MESSAGES if hasattr(value, name))
            return replace(value, **{name: self._masked(getattr(value, name)) for name in names})
        if isinstance(value, list):
            return list(map(self._masked, value))
        return self._text.sub(MASK, value) if isinstance(value, str) else value

    def _clean_queue(self, table: str) -> None:
        for rows in self._hits(table):
            for row, name, block in ((r, *cell) for r, c in rows.items() for cell in c.items()):
                if row.startswith(BLOCK.start):
                    items = BLOCK.cell.decode(block)
                    kept = [i for i in items if i.is_delete or not self._search(i.data)]
                    self._store.put(table, {row: {name: BLOCK.cell.encode(kept)}})
                    self.counts["erased"] += len(items) - len(kept)

    def _traces(self) -> Iterator[str]:
        state, queues = self._state, inventory.named(self._known, inventory.QUEUE)
        self.counts["searched"] = 0
        for table in (
            *inventory.named(self._known, inventory.TABLE),
            *map(layout.QUEUE_TABLE.format, queues),
        ):
            yield from (f"{table} {_shown(row)}" for rows in self._hits(table) for row in rows)
            for row in filter(self._search, self._store.removed(table)):
                yield f"{table} {_shown(row)}: a removed row's key. Erase again after `lease_s`"
        owners = {start: what for what, starts in self._known.items() for start in starts}
        for row in (row for rows in self._hits(state.table) for row in rows):
            yield self._described(row, owners)
        for key in self._store.set_keys(state.sets):
            last, is_found = b"", bool(self._search(key))
            while not is_found and (
                found := dict(self._store.members(state.sets, [key], 10_000, last))
            ):
                last, is_found = found[key][-1], any(map(self._search, found[key]))
            if is_found:
                yield f"{state.sets} {_shown(key)}: a key that was looked up, or that of a root"

    def _described(self, row: bytes, owners: Mapping[bytes, str]) -> str:
        for source in self._state.job.sources.values():
            if row[PREFIX] == MIRROR.join(source.name):
                key = source.key.describe(row[MIRROR.key])
                if source.is_history:
                    return (
                        f"{source.name} {key}: a past version, which goes only with its `history`"
                    )
                return f"the source {source.name} {key}"
        owner = owners.get(row[PREFIX])
        return f"{self._state.table} {_shown(row)}" + (f", of the {owner}" if owner else "")


def _spellings(character: str) -> str:
    """Return a pattern for it in either case, and under any depth of JSON's escapes."""
    if character.isascii() and character.isalnum():
        return character  # IGNORECASE folds these, in bytes too
    patterns = set()
    for each in character, character.lower(), character.upper():
        units = each.encode("utf-16-be").hex(" ", 2).split()
        patterns |= {re.escape(each), "".join(rf"\\+u{unit}" for unit in units)}
        patterns.add(r"\\+" + re.escape(json.dumps(each, ensure_ascii=False)[-2]))
    return f"(?:{'|'.join(sorted(patterns))})"


def _shown(row: bytes) -> str:
    return repr(row)[1:]
