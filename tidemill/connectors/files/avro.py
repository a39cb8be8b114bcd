"""Avro's object container files, as Sqoop, Spark and Hive write them."""

import uuid
from collections.abc import Collection, Iterator
from datetime import time
from typing import IO, Any

from tidemill.connectors.files.reader import FileReader
from tidemill.formats.avro import fastavro
from tidemill.model.errors import InputError
from tidemill.model.types import short_float


class Avro(FileReader):
    def __init__(self, file: IO[bytes], fields: Collection[str]) -> None:
        self._file, self._fields, self._row = file, fields, 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            records: Any = fastavro.reader(self._file)
            columns = records.writer_schema["fields"]
            chosen = self._match(self._fields, [each["name"] for each in columns])
            for record in records:
                self._row += 1
                yield {f: _value(record[columns[n]["name"]], columns[n]) for f, n in chosen.items()}
        except (EOFError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"this is not Avro of records, or is cut short: {error}") from None

    def line(self) -> int:
        return self._row


def _value(value: Any, column: dict[str, Any]) -> Any:
    if isinstance(value, float) and column["type"] in (
        "float",
        ["null", "float"],
        ["float", "null"],
    ):
        return short_float(value)
    if isinstance(value, time):
        return value.isoformat().rstrip("0") if value.microsecond else value.isoformat()
    return str(value) if isinstance(value, uuid.UUID) else value
