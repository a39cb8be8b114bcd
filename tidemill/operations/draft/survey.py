"""Guess each table's fields, types and key from its first rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from itertools import islice
from typing import Any

from tidemill.connectors.files.delimited import LINES_ABOVE_HEADER, headers, text_lines
from tidemill.connectors.files.jsonl import JsonLines
from tidemill.connectors.files.parts import Part, kind_of, open_part, read_part
from tidemill.connectors.files.paths import Entry
from tidemill.connectors.files.snapshot import Folder, source_files, walk
from tidemill.model.errors import InputError
from tidemill.model.records import Record
from tidemill.model.schemas import SourceSchema
from tidemill.model.spec import SourceSpec
from tidemill.model.types import TYPES

ROWS = 100_000
MAX_KEY_FIELDS = 3
# Text that could lose something as a number, such as the zeros of 007, stays text.
SPELLINGS = {
    "int": r"-?(0|[1-9]\d{0,17})",
    "decimal": r"-?(0|[1-9]\d*)(\.\d+)?",
    "bool": r"(?i:true|false)",
    "date": r"\d{4}-\d\d-\d\d",
    "timestamp": r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d.*",
}
CLASSES = {int: "int", float: "float", Decimal: "decimal", bool: "bool", bytes: "bytes"}
CLASSES |= {date: "date", datetime: "timestamp", dict: "json", list: "json"}


@dataclass
class Surveyed:
    name: str
    file: str
    fields: dict[str, str]
    key: list[str]
    rows: list[Record]
    references: dict[str, str] | None = None
    """If a database has told them: the table that each foreign key leads to, by its field."""


def survey(location: str) -> list[Surveyed]:
    tables = []
    for file, entry in Folder(location).tables():
        if not entry.is_folder and not _is_data(entry):
            continue
        name = source_name(file.rpartition(".")[2])
        if rows := list(islice(_rows(name, entry), ROWS)):
            fields = {field: _type([row[field] for row in rows]) for field in rows[0]}
            source = SourceSchema(name, SourceSpec(key=list(fields)[:1], fields=fields))
            rows = [source.read(row) for row in rows]
            tables.append(Surveyed(name, file, fields, _key(name, fields, rows), rows))
    if not tables:
        raise InputError(f"{location} holds no CSV, TSV, JSON Lines or Parquet file with rows")
    return tables


def _is_data(entry: Entry) -> bool:
    try:
        return "." in entry.name and not entry.name.endswith(".txt") and bool(kind_of(entry.path))
    except InputError:
        return False  # a README, say


def _rows(name: str, top: Entry) -> Iterator[Record]:
    columns = next(filter(None, (_columns(file.path) for file in walk(top))), [])
    if not columns:
        return
    columns += re.findall(r"/(\w+)=", next(walk(top)).path[len(top.path) :])
    # Read as bytes, a Parquet file's binary columns stay as they are.
    source = SourceSchema(name, SourceSpec(key=columns[:1], fields=dict.fromkeys(columns, "bytes")))
    for part, _ in source_files(source, top):
        with read_part(source, part) as records:
            for raw in records:
                if not isinstance(raw, dict):
                    raise raw.error
                yield {column: raw.get(column) for column in columns} | part.constants


def _columns(path: str) -> list[str]:
    with open_part(Part("", path, kind := kind_of(path))) as file:
        if kind == "parquet":
            from tidemill.connectors.files.parquet import opened

            with opened(file) as parquet:
                return list(parquet.schema_arrow.names)
        if kind == "jsonl":
            rows = islice(JsonLines(file, (), 0, None), ROWS)
            return list({name: None for row in rows if isinstance(row, dict) for name in row})
        try:
            with closing(text_lines(file)) as lines:
                top = list(headers(list(islice(lines, LINES_ABOVE_HEADER))))
        except UnicodeError:
            raise InputError(f"{path}: the text is not UTF-8; save it as UTF-8") from None
    # The header is the first of the lines with the most cells that could be names.
    named = (
        [name for name in row if re.fullmatch(r"[^\W\d][\w .#()/-]*", name)] for *_, row in top
    )
    return max(named, key=len, default=[])


def _type(values: Sequence[Any]) -> str:
    values = [value for value in values if value is not None]
    kinds = {CLASSES.get(type(value)) or _spelled(str(value)) for value in values}
    if "json" in kinds:
        return "json"
    if kinds in ({"decimal"}, {"int", "decimal"}):
        scale = max(len(f"{Decimal(value):f}".partition(".")[2]) for value in values)
        return f"decimal({scale})" if scale <= 8 else "float"
    kind = kinds.pop() if len(kinds) == 1 else "str"
    try:
        for value in values if kind in ("date", "timestamp") else ():
            TYPES[kind].convert(value)
    except ValueError:
        return "str"
    return kind


def _spelled(text: str) -> str:
    return next((kind for kind, pattern in SPELLINGS.items() if re.fullmatch(pattern, text)), "str")


def _key(name: str, fields: dict[str, str], rows: Sequence[Record]) -> list[str]:
    usable = [field for field, kind in fields.items() if kind != "json"]
    named = [[f] for f in usable if bare(f) in ("id", f"{bare(name)}id", f"{bare(name)[:-1]}id")]
    for key in *named, *(usable[:count] for count in range(1, MAX_KEY_FIELDS + 1)):
        values = {tuple(row[field] for field in key) for row in rows}
        if key and len(values) == len(rows) and not any(None in value for value in values):
            return key
    raise InputError(
        f"{name} seems to have no key: add an id column, or put the key's columns first"
    )


def source_name(table: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", table)


def bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
