"""A table map, and the rows of the events after it. Undeclared columns are only stepped over."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from tidemill.connectors.mysql import columns as types
from tidemill.connectors.mysql import events
from tidemill.connectors.mysql.columns import Column, Decode
from tidemill.connectors.mysql.events import Event, packed_int
from tidemill.model.errors import InputError
from tidemill.model.records import Record

META_BYTES = dict.fromkeys((types.FLOAT, types.DOUBLE, *types.LARGE, *types.WHOLE_SECOND_BYTES), 1)
META_BYTES |= dict.fromkeys((types.VARCHAR, types.VAR_STRING, types.STRING, types.BIT), 2)
META_BYTES |= dict.fromkeys((types.DECIMAL, types.COMPRESSED_VARCHAR), 2)
NUMERIC = {*types.INT_BYTES, types.FLOAT, types.DOUBLE, types.DECIMAL, types.YEAR}
TEXTUAL = {types.VARCHAR, types.VAR_STRING, types.STRING, types.BLOB, types.VECTOR}
TEXTUAL |= {types.COMPRESSED_BLOB, types.COMPRESSED_VARCHAR}
SIGNS, CHARSET, NAMES, SETS, ENUMS, LISTS_CHARSET = 1, 2, 4, 5, 6, 10
NO_FOREIGN_KEY_CHECKS = 2
ID_BYTES = 6


class Step(NamedTuple):
    """How to get past one value."""

    null_bit: int
    length_bytes: int
    size: int
    field: str
    decode: Decode | None


def table_name(table_map: bytes) -> tuple[str, str, int]:
    """Also returns the offset after it."""
    at, names = ID_BYTES + 2, []
    for _ in range(2):
        names.append(table_map[at + 1 : at + 1 + table_map[at]].decode())
        at += table_map[at] + 2
    return names[0], names[1], at


def read_columns(table_map: bytes, is_mariadb: bool) -> list[Column]:
    count, at = packed_int(table_map, table_name(table_map)[2])
    kinds, (_, at), columns = table_map[at : at + count], packed_int(table_map, at + count), []
    for kind in kinds:
        if kind not in META_BYTES and kind not in types.FIXED_BYTES:
            raise InputError(f"it has a column of the unknown type {kind}")
        columns.append(Column(kind, table_map[at : (at := at + META_BYTES.get(kind, 0))]))
    at, optional = at + (count + 7) // 8, {}
    while at < len(table_map):
        field, (size, at) = table_map[at], packed_int(table_map, at + 1)
        optional[field] = table_map[at : (at := at + size)]
    if NAMES not in optional:
        raise InputError(
            "it was logged without its columns' names: set binlog_row_metadata to FULL"
        )
    _describe(columns, optional, TEXTUAL | {types.GEOMETRY} if is_mariadb else TEXTUAL)
    return columns


def _describe(columns: list[Column], optional: dict[int, bytes], textual: set[int]) -> None:
    """Each part of the optional metadata has an entry for each column of certain types."""

    def among(*kinds: int) -> list[Column]:
        return [column for column in columns if column.type in kinds]

    for column, name in zip(columns, _texts(optional[NAMES], 0, len(columns))[0], strict=True):
        column.name = name.decode()
    for number, column in enumerate(among(*NUMERIC)):
        column.is_unsigned = bool(optional[SIGNS][number // 8] << number % 8 & 0x80)
    for field, kind in (SETS, types.SET), (ENUMS, types.ENUM):
        at = 0
        for column in among(kind):
            count, at = packed_int(optional[field], at)
            column.members, at = _texts(optional[field], at, count)
    for field, chosen in (CHARSET, among(*textual)), (LISTS_CHARSET, among(types.ENUM, types.SET)):
        if field in optional:  # the commonest, and then each exception after its number
            usual, *pairs = _numbers(optional[field])
            exceptions = dict(zip(pairs[::2], pairs[1::2], strict=True))
            collations = [exceptions.get(number, usual) for number in range(len(chosen))]
        else:  # the next part has one for each column
            collations = list(_numbers(optional.get(field + 1, b"")))
        for column, collation in zip(chosen, collations, strict=True):
            column.collation = collation


def _texts(data: bytes, at: int, count: int) -> tuple[list[bytes], int]:
    texts = []
    for _ in range(count):
        size, at = packed_int(data, at)
        texts.append(data[at : (at := at + size)])
    return texts, at


def _numbers(data: bytes) -> Iterator[int]:
    at = 0
    while at < len(data):
        number, at = packed_int(data, at)
        yield number


def checks_foreign_keys(event: Event) -> bool:
    return not event.body[ID_BYTES] & NO_FOREIGN_KEY_CHECKS


class RowReader:
    """Reads some of one table's columns. `wanted` has a field and a decoder, by column number."""

    def __init__(
        self,
        columns: list[Column],
        wanted: dict[int, tuple[str, Decode]],
        key: Collection[str] = (),
    ) -> None:
        """With `key`, an update that gives a whole new row has only those fields of the old."""
        self._columns, self._wanted, self._key = columns, wanted, key
        self._json = [n for n, column in enumerate(columns) if column.type == types.JSON]
        self._plans: dict[bytes, list[Step]] = {}

    def rows(self, event: Event) -> Iterator[tuple[Record, Record]]:
        """Yield each row before and after. For an insert or a delete, they are the same."""
        data, at, is_update = event.body, ID_BYTES + 2, events.ROWS[event.kind] == "update"
        if event.kind in events.WITH_EXTRA_DATA:
            at += int.from_bytes(data[at : at + 2], "little")
        count, at = packed_int(data, at)
        first = second = self._plan(data[at : (at := at + (count + 7) // 8)])
        if is_update:
            second = self._plan(data[at : (at := at + (count + 7) // 8)])
            if self._key and len(second) == len(self._columns):
                first = [s if s.field in self._key else s._replace(decode=None) for s in first]
        if event.kind in events.COMPRESSED_ROWS:
            data, at = events.inflated(data[at:]), 0
        while at < len(data):
            before, at = _image(first, data, at)
            if not is_update:
                yield before, before
                continue
            if event.kind == events.PARTIAL_UPDATE:
                at = self._past_partial_bits(data, at)
            after, at = _image(second, data, at)
            yield before, after
        if at != len(data):
            raise InputError("its rows do not fit their event")

    def _plan(self, bitmap: bytes) -> list[Step]:
        if bitmap not in self._plans:
            bits = int.from_bytes(bitmap, "little")
            present = [n for n in range(len(self._columns)) if bits >> n & 1]
            self._plans[bitmap] = [
                Step(1 << place, *self._columns[n].sizes(), *self._wanted.get(n, ("", None)))
                for place, n in enumerate(present)
            ]
        return self._plans[bitmap]

    def _past_partial_bits(self, data: bytes, at: int) -> int:
        has_bits, at = packed_int(data, at)
        size = (len(self._json) + 7) // 8 if has_bits else 0
        bits = int.from_bytes(data[at : at + size], "little")
        for place, number in enumerate(self._json):
            if bits >> place & 1 and number in self._wanted:
                raise InputError(
                    f"only a part of {self._columns[number].name} was logged: no session may set "
                    "binlog_row_value_options to PARTIAL_JSON"
                )
        return at + size


def _image(plan: list[Step], data: bytes, at: int) -> tuple[Record, int]:
    record: Record = {}
    nulls = int.from_bytes(data[at : (at := at + (len(plan) + 7) // 8)], "little")
    for null_bit, length_bytes, size, field, decode in plan:
        if nulls & null_bit:
            if decode:
                record[field] = None
            continue
        if length_bytes:
            size = int.from_bytes(data[at : (at := at + length_bytes)], "little")
        if decode:
            record[field] = decode(data[at : at + size])
        at += size
    return record, at
