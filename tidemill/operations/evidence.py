"""What bears on a row: the source rows that its build read, and the dead letters about them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from typing import Any

import msgspec

from tidemill.core.trace import plain
from tidemill.formats.json import read_json
from tidemill.model.change import TOOLS_SNAPSHOT, split_version
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema, Table
from tidemill.model.times import END_OF_TIME, time_text
from tidemill.state.cells import accepted, floor_for, newest
from tidemill.state.layout import CHILD, MIRROR, PREFIX, STAMP
from tidemill.state.letters import DeadLetters
from tidemill.state.mirror import Mirror
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import (
    GroupLetter,
    Letter,
    MessageLetter,
    PatchLetter,
    RecordLetter,
    RootLetter,
    SendLetter,
)
from tidemill.stores import Cells, Store
from tidemill.stores.readonly import ReadOnly

MAX_LETTERS, LETTERS_SHOWN = 10_000, 5


class SourceRow(msgspec.Struct, frozen=True):
    source: str
    key: str
    version: str
    record: Any = None
    """Null if the source has no such row."""


class Recording(ReadOnly):
    """Finds what a build reads, by watching its calls to the store."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.rows: dict[bytes, Cells] = {}

    def get(self, table: str, keys: Collection[bytes]) -> dict[bytes, Cells]:
        found = super().get(table, keys)
        self.rows |= {key: found.get(key, {}) for key in keys}
        return found


def source_rows(state: State, rows: Mapping[bytes, Cells]) -> Iterator[SourceRow]:
    mirror, floors = Mirror(state), state.floors()
    mirrors = {start: name for name, start in mirror.prefixes.items()}
    indexes = {i.prefix: (n, i) for n, each in mirror.indexes.items() for i in each.values()}

    def described(name: str, key: bytes, cells: Cells) -> SourceRow:
        source, value = state.job.sources[name].view, newest(cells, floors[name])
        stamp = max(accepted(cells, floors[name]), default=b"")
        version = _version(state, source, stamp[STAMP.version]) if stamp else "never seen"
        if stamp and not value:
            version = (
                "not in the last snapshot"
                if stamp < floor_for(stamp, floors[name])
                else f"gone at {version}"
            )
        record = plain(source.unpack(value)) if value else None
        return SourceRow(name, source.key.describe(key), version, record)

    for row, cells in rows.items():
        start, key = row[PREFIX], row[MIRROR.key]
        if start in mirrors:
            yield described(mirrors[start], key, cells)
        elif start in indexes:
            (name, index), children = indexes[start], dict[bytes, Cells]()
            for cell, value in cells.items():
                children.setdefault(cell[CHILD.key], {})[cell[CHILD.stamp]] = value
            for child, versions in children.items():
                if (value := newest(versions, floors[name])) and index.parent(value) == key:
                    yield described(name, child, versions)


def letter_caveats(state: State, table: Table, key: bytes, rows: list[SourceRow]) -> Iterator[str]:
    """A change that became a dead letter is not in the mirrors, so they cannot show it."""
    read = {(row.source, row.key) for row in rows}
    sources = [state.job.sources[name] for name in {row.source for row in rows}]
    ours, unread = list[Letter](), 0

    def is_read(source: SourceSchema | None, key: bytes | None) -> bool:
        return bool(source and key and (source.name, source.key.describe(key)) in read)

    for letter in islice(DeadLetters(state), MAX_LETTERS):
        match letter:
            case MessageLetter() | RecordLetter():
                is_ours = any(is_read(s, k) for s in sources for k in _keys_in(letter, s))
                unread += not is_ours
            case PatchLetter():
                is_ours = is_read(state.job.sources.get(letter.change.source), letter.change.key)
            case RootLetter():
                is_ours = letter.source == table.chain and is_read(table.root, letter.key)
            case GroupLetter():
                is_ours = (letter.table, letter.key) == (table.name, key)
            case SendLetter():
                routes = (each.id for each in state.job.routes.values() if each.table is table)
                is_ours = letter.route in routes and letter.row == RowCodec(table).key(key)
        ours += [letter] * is_ours
    for letter in ours[:LETTERS_SHOWN]:
        yield f"The dead letter {letter.id} is about this row, or one that it reads: {letter.error}"
    if unread and not ours:
        yield f"Dead letters that could not be read, and may hold a change to it: {unread:,}."


def _keys_in(letter: MessageLetter | RecordLetter, source: SourceSchema) -> Iterator[bytes | None]:
    """Every capture tool has the row as a JSON object somewhere, and its table's name beside it."""
    if isinstance(letter, RecordLetter) and letter.source != source.name:
        return
    with suppress(InputError):
        objects = list(_objects([read_json(letter.data)]))
        named = [each["table"] for each in objects if isinstance(each.get("table"), str)]
        patterns = [each.rpartition(".")[2] for each in source.tables]
        if named and not any(fnmatch(name, each) for name in named for each in patterns):
            return
        for each in objects:
            with suppress(InputError):
                yield source.key.encode([each.get(field) for field in source.key.fields])


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value:
        if isinstance(inner, dict | list):
            yield from _objects(inner)


def _version(state: State, source: SourceSchema, version: bytes) -> str:
    _, position, run = split_version(version)
    if source.is_event and position[0] <= END_OF_TIME:
        return f"arrived {time_text(END_OF_TIME - position[0])}"
    if source.is_history:
        return "a past version"
    if source.name not in state.job.captured:
        return f"written {time_text(position[1])}"
    return "snapshot at " * (run <= TOOLS_SNAPSHOT) + state.job.upstream_of(
        source, version
    ).describe(position)
