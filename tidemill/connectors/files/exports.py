"""The parts of an exported table, and how a snapshot reads one in CSV back."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, datetime
from decimal import Decimal
from typing import IO, Any

import msgspec

from tidemill.connectors.files.delimited import text_lines
from tidemill.connectors.files.dialects import Lines, quoted
from tidemill.connectors.files.paths import create_file
from tidemill.connectors.files.reader import FileReader
from tidemill.connectors.files.webhdfs import without_tokens
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.model.types import Type, to_json

ENDINGS = {"jsonl": ".jsonl", "csv": ".tidemill.csv", "parquet": ".parquet"}
"""By format. That of CSV tells a reader that the file guards its formulas."""
FORMULA = re.compile(r"'*[=+\-@\t\r]")
"""A spreadsheet would run a text that begins so, unless an apostrophe stands before it."""
PRECISION = 38
"""The most that Spark, Flink and Hive take."""
ROW_GROUP_BYTES = 32 << 20

Pages = Iterable[list[Record]]


class Layout(msgspec.Struct, frozen=True):
    format: str
    places: dict[str, int] = {}
    """For Parquet, the scale of each decimal field that declares none."""


def write_part(path: str, table: Table, layout: Layout, pages: Pages) -> Iterator[int]:
    """Yield the size of each page once it is written."""
    try:
        with create_file(path) as file:
            if layout.format == "parquet":
                yield from _write_parquet(file, table, layout.places, pages)
            elif layout.format == "jsonl":
                yield from write_lines(file, table, "jsonl", _with_strings_quoted(table, pages))
            else:
                yield from write_lines(file, table, "csv", pages)
    except OSError as error:
        raise TidemillError(f"{path}: {without_tokens(error)}") from None


def write_lines(file: IO[bytes], table: Table, format: str, pages: Pages) -> Iterator[int]:
    cells = [(name, _csv_cell(kind)) for name, kind in table.types.items()]

    def csv_line(record: Record) -> bytes:
        return b",".join(b"" if record[n] is None else cell(record[n]) for n, cell in cells)

    if format == "csv":
        names = (n.encode() if n.isidentifier() else _csv_text(n) for n in table.types)
        file.write(b",".join(names) + b"\n")
    line = csv_line if format == "csv" else msgspec.json.encode
    for records in pages:
        file.write(b"".join(line(record) + b"\n" for record in records))
        yield len(records)


class ExportedCsv(FileReader):
    """Nothing in it is in doubt: all text is in quotes, and only a null is empty without them."""

    def __init__(self, file: IO[bytes], fields: Collection[str]) -> None:
        self._lines, self._fields = Lines(text_lines(file), 0), fields

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            rows = map(self._values, quoted(self._lines, ","))
            header = [name or "" for name in next(rows, [])]
            columns = self._match(self._fields, header)
            for values in filter(None, rows):
                if len(values) != len(header):
                    raise InputError(f"the row has {len(values)} fields, not {len(header)}")
                yield {field: values[column] for field, column in columns.items()}
        except UnicodeError:
            raise InputError("the text is not UTF-8; save it as UTF-8") from None

    def line(self) -> int:
        return self._lines.count

    def _values(self, row: tuple[list[str], list[bool] | None]) -> list[str | None]:
        self._lines.start_row()
        values, bare = row
        return [
            None if is_bare and not text else _unguarded(text)
            for text, is_bare in zip(values, bare or [True] * len(values), strict=True)
        ]


def _with_strings_quoted(table: Table, pages: Pages) -> Pages:
    """A snapshot takes a string in a `json` field for JSON text, so "12" would come back as 12."""
    names = [name for name, kind in table.types.items() if kind.is_nested]
    for records in pages:
        yield [
            each | {n: to_json(each[n]).decode() for n in names if isinstance(each[n], str)}
            for each in records
        ]


def _csv_text(text: str) -> bytes:
    return b'"%s"' % ("'" * bool(FORMULA.match(text)) + text.replace('"', '""')).encode()


def _csv_cell(kind: Type) -> Callable[[Any], bytes]:
    if kind.python is str:
        return _csv_text
    if kind.python is bytes:
        return lambda value: _csv_text(to_json(value).decode()[1:-1])
    return (lambda value: _csv_text(to_json(value).decode())) if kind.is_nested else kind.to_text


def _write_parquet(
    file: IO[bytes], table: Table, places: dict[str, int], pages: Pages
) -> Iterator[int]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def arrow_type(name: str, kind: Type) -> Any:
        if kind.python is Decimal:
            scale = places.get(name, kind.scale or 0)
            return (
                pa.decimal128(PRECISION, scale) if scale < PRECISION else pa.decimal256(76, scale)
            )
        plain = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}
        plain |= {date: pa.date32(), datetime: pa.timestamp("us", "UTC")}
        return plain.get(kind.python, pa.string())

    def column(field: Any, records: list[Record]) -> Any:
        values = [record[field.name] for record in records]
        if table.types[field.name].is_nested:
            values = [None if each is None else to_json(each).decode() for each in values]
        try:
            return pa.array(values, field.type)
        except (pa.ArrowException, OverflowError) as error:
            problem = f"a value of {table.name}.{field.name} does not fit {field.type}: {error}"
            raise TidemillError(f"{problem}. Export it as CSV") from None

    schema = pa.schema((name, arrow_type(name, kind)) for name, kind in table.types.items())
    with pq.ParquetWriter(file, schema) as writer:
        batches: list[Any] = []
        for records in pages:
            batches.append(pa.record_batch([column(f, records) for f in schema], schema=schema))
            if sum(batch.nbytes for batch in batches) > ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches.clear()
            yield len(records)
        if batches:
            writer.write_table(pa.Table.from_batches(batches))


def _unguarded(text: str) -> str:
    """Take off the apostrophe that kept a spreadsheet from running it."""
    return text.removeprefix("'") if FORMULA.match(text) else text
