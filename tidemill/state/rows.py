"""An output row as text that any HBase client can read. See docs/concepts/stores.md."""

import base64
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import starmap
from typing import Any

import msgspec

from tidemill.model.errors import DamagedRow, InputError, unknown
from tidemill.model.limits import MAX_KEY_BYTES, MAX_RECORD_BYTES, TOO_LARGE
from tidemill.model.records import Key, Record, Schema, convert
from tidemill.model.schemas import ENTRIES, Table
from tidemill.model.types import TYPES, Type, to_json
from tidemill.state.state import State
from tidemill.state.values import Release
from tidemill.stores import Cells, Store

JSON_CELL = b"json"
JSON = TYPES["json"]
SALT = b"%02x|"


class RowCodec:
    """Turns one output table's records into row keys and cells, and back.

    Given the state, it also reads rows that another release wrote, as that release declared them.
    """

    def __init__(self, table: Table, state: State | None = None) -> None:
        self.table, self._state = table, state
        self._spellings = {n: (n.encode(), k.plain, k.to_text) for n, k in table.types.items()}
        self._is_number = table.key.classes == (int,) and not table.salt
        layout: str = "list" if table.entry else table.layout
        self._readings = [(layout, (table.entry or table).types)]

    @property
    def salts(self) -> list[bytes]:
        """What the row keys of a salted table begin with."""
        return [SALT % number for number in range(self.table.salt)]

    def key(self, packed: bytes) -> bytes:
        """Spell a packed key as text."""
        values = self.table.key.decode(packed)
        return b"%d" % values[0] if self._is_number else self._spelled(values)

    def start(self, values: Sequence[Any]) -> bytes:
        """Return what the keys begin with whose first fields have these values."""
        return self._spelled(values, b"|")

    def _spelled(self, values: Sequence[Any], ending: bytes = b"") -> bytes:
        types = self.table.key.types
        if len(types) == 1:
            text = types[0].to_text(values[0])
        else:
            parts = (kind.to_text(value) for kind, value in zip(types, values, strict=False))
            text = b"|".join(part.replace(b"\\", b"\\\\").replace(b"|", b"\\|") for part in parts)
        if salt := self.table.salt:
            text = SALT % (zlib.crc32(types[0].to_text(values[0])) % salt) + text
        if not 0 < len(text := text + ending) <= MAX_KEY_BYTES:
            raise InputError(f"a row key takes 1 to {MAX_KEY_BYTES} bytes, not {len(text)}")
        return text

    def id(self, row: bytes) -> bytes:
        """Spell a row key for a receiver: without its salt, and as text."""
        row = row[len(SALT % 0) :] if self.table.salt else row
        return base64.urlsafe_b64encode(row) if bytes in self.table.key.classes else row

    def row_of(self, id: bytes) -> bytes | None:
        """Undo `id`. Return None if no row of the table could have it."""
        with suppress(InputError, ValueError):
            text = base64.urlsafe_b64decode(id) if bytes in self.table.key.classes else id
            packed = self.packed(SALT % 0 + text if self.table.salt else text, self.table.key)
            if packed and self.id(row := self.key(packed)) == id:
                return row
        return None

    def root(self, row: bytes) -> bytes | None:
        """Return the packed key of the root that a row key names, if it can name one."""
        return self.packed(row, self.table.root.key)

    def packed(self, row: bytes, key: Key) -> bytes | None:
        """Read a row key as the table's key, or as one that begins it."""
        row = row[len(SALT % 0) :] if self.table.salt else row
        parts = split_key(row) if len(self.table.key.fields) > 1 else [row]
        try:
            values = [kind.from_text(part) for kind, part in zip(key.types, parts, strict=False)]
            return key.of(dict(zip(key.fields, values, strict=True)))
        except (InputError, ValueError):
            return None

    def cells(self, record: Mapping[str, Any]) -> Cells:
        if not record.keys() <= self._spellings.keys():
            extra = next(name for name in record if name not in self.table.types)
            raise InputError(unknown(f"field in {self.table.name}", extra, self.table.types))
        if self.table.entry:
            cells = {b"%03d" % n: to_json(each) for n, each in enumerate(record[ENTRIES])}
        elif self.table.layout == "json":
            cells = {
                JSON_CELL: to_json({n: self._typed(n, record.get(n)) for n in self._spellings})
            }
        else:
            cells = {}
            for name, value in record.items():
                column, plain, to_text = self._spellings[name]
                if type(value) is plain or (value := self._typed(name, value)) is not None:
                    cells[column] = to_text(value)
        if sum(map(len, cells.values())) > MAX_RECORD_BYTES:
            raise InputError(TOO_LARGE)
        return cells

    def record(self, row: bytes, cells: Cells) -> Record:
        if (record := self._read(cells)) is None and self._state:
            release, name = self._state.release(), self.table.name
            shapes = [release.shapes.get(name), *release.earlier_shapes.get(name, ())]
            self._readings[1:] = ((s.layout, Schema(s.fields, ()).types) for s in shapes if s)
            record = self._read(cells)
        if record is None:
            raise DamagedRow(
                f"row {row.decode(errors='backslashreplace')!r} of {self.table.name} does not fit"
                " the job's fields: `tidemill verify` shows its wrong cells, and --repair mends it"
            )
        return record

    def fitted(self, row: bytes, cells: Cells) -> Record:
        """As `record`, but in this job's fields and types, whichever release wrote it."""
        with suppress(InputError, KeyError, ValueError):
            return _decoded(*self._readings[0], self.table.key.fields, cells)
        record = self.record(row, cells)
        try:
            return {name: self._typed(name, record.get(name)) for name in self.table.types}
        except InputError as error:
            raise DamagedRow(
                f"an earlier version of the job wrote {self.table.name} ({error}): run `tidemill "
                "rebuild`"
            ) from None

    def line(self, record: Record) -> bytes:
        """Spell a record as `export` prints it."""
        return msgspec.json.encode(record) + b"\n"

    def get(self, store: Store, key: Sequence[Any]) -> Record | None:
        if (packed := self.table.key.encode(key)) is None:
            return None
        cells = store.get(self.table.name, [row := self.key(packed)]).get(row)
        return self.record(row, cells) if cells else None

    def export(self, store: Store) -> Iterator[Record]:
        for page in store.pages(self.table.name):
            yield from starmap(self.record, page.items())

    def _read(self, cells: Cells) -> Record | None:
        for layout, types in self._readings:
            with suppress(InputError, KeyError, ValueError):
                return _decoded(layout, types, self.table.key.fields, cells)
        return None

    def _typed(self, name: str, value: Any) -> Any:
        # Unlike input, a step's text in a json field is a JSON string.
        kind = self.table.types[name]
        return value if kind is JSON else convert(name, kind, value)


def full_width(table: Table, release: Release) -> int:
    """Return how many cells a row has that leaves room for no other, or 0 if none is sure to."""
    if table.entry or release.stale or release.building or release.has_format_1_links:
        return 0
    for earlier in release.earlier_shapes.get(table.name, ()):  # a root that fails keeps its row
        if earlier.layout != table.layout or not earlier.fields.keys() <= table.types.keys():
            return 0
    return 1 if table.layout == "json" else len(table.types)


def split_key(text: bytes) -> list[bytes]:
    escaped = re.findall(rb"((?:\\.|[^|\\])*)\|", text + b"|", re.DOTALL)
    return [re.sub(rb"\\(.)", rb"\1", part, flags=re.DOTALL) for part in escaped]


def _decoded(layout: str, types: Mapping[str, Type], key: Sequence[str], cells: Cells) -> Record:
    if layout == "list":
        entries = [_from_json(types, cells[rank]) for rank in sorted(cells, key=int)]
        return {field: entries[0][field] for field in key} | {ENTRIES: entries}
    if layout == "json":
        return _from_json(types, cells[JSON_CELL])
    record = {
        name: None if (text := cells.get(name.encode())) is None else kind.from_text(text)
        for name, kind in types.items()
    }
    if all(value is None for value in record.values()):
        raise ValueError("the row has another layout")
    return record


def _from_json(types: Mapping[str, Type], text: bytes) -> Record:
    raw = msgspec.json.decode(text, type=dict)
    return {
        name: raw.get(name) if kind is JSON else convert(name, kind, raw.get(name))
        for name, kind in types.items()
    }
