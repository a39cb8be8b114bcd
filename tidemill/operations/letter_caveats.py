"""The dead letters that may bear on one row, for its explanation."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from typing import Any

from tidemill.formats.json import read_json
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema, Table
from tidemill.operations.evidence import SourceRow
from tidemill.state.letters import DeadLetters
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

MAX_LETTERS, LETTERS_SHOWN = 10_000, 5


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
