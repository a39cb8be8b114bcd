"""A table's rows in Avro, under a schema that a registry has."""

import io
import re
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec

from tidemill.formats.avro import Registry, fastavro
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.records import Record
from tidemill.model.schemas import Table
from tidemill.model.types import TYPES, Type, to_json

PRECISION = 38
"""The most that Spark, Flink and Hive take."""
AVRO_TYPES: dict[Any, Any] = {int: "long", float: "double", bool: "boolean", bytes: "bytes"}
AVRO_TYPES[date] = {"type": "int", "logicalType": "date"}
AVRO_TYPES[datetime] = {"type": "long", "logicalType": "timestamp-micros"}


class AvroRows:
    """Every field is nullable, with a default, so that one may be added or removed."""

    def __init__(self, table: Table, registry: Registry, subject: str) -> None:
        self._registry, self._subject = registry, subject
        for name in (n for n in table.types if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", n)):
            raise TidemillError(f"Avro cannot name a field {name!r}")
        fields = [
            {"name": name, "type": ["null", _avro_type(kind)], "default": None}
            for name, kind in table.types.items()
        ]
        self._schema = {"type": "record", "name": table.name.replace("-", "_"), "fields": fields}
        self._parsed = fastavro.parse_schema(self._schema)
        self._json = [name for name, kind in table.types.items() if kind.is_nested]
        self._texts = [name for name, kind in table.types.items() if kind is TYPES["decimal"]]

    def encode(self, record: Record) -> bytes:
        spelled = {n: to_json(record[n]).decode() for n in self._json if record[n] is not None}
        spelled |= {n: f"{record[n]:f}" for n in self._texts if record[n] is not None}
        (file := io.BytesIO()).write(self._start)
        try:
            fastavro.schemaless_writer(file, self._parsed, record | spelled)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"the row does not fit Avro's types: {error}") from None
        return file.getvalue()

    def decode(self, data: bytes) -> Record:
        record: Record = msgspec.json.decode(self._registry.as_json(data), type=dict)
        return record | {n: msgspec.json.decode(record[n]) for n in self._json if record.get(n)}

    @cached_property
    def _start(self) -> bytes:
        return b"\0" + self._registry.register(self._subject, self._schema).to_bytes(4)


def _avro_type(kind: Type) -> Any:
    if kind.python is Decimal and kind.scale is not None:
        sizes = {"precision": max(PRECISION, kind.scale), "scale": kind.scale}
        return {"type": "bytes", "logicalType": "decimal"} | sizes
    return AVRO_TYPES.get(kind.python, "string")
