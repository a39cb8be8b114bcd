"""Debezium's messages in Avro, with their schemas in a registry. They become plain JSON."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import msgspec

from tidemill import web
from tidemill.formats.connect import by_schema
from tidemill.formats.json import encode_json
from tidemill.model.errors import InputError, TidemillError
from tidemill.model.types import short_float

try:
    import fastavro as fastavro
except ModuleNotFoundError:
    raise InputError(
        "Avro needs fastavro: run pip install '.[avro]' in Tidemill's folder"
    ) from None

HEADER_BYTES = 5
"""A zero, and the id of the schema."""


class Registry:
    """One that speaks Confluent's protocol. `credentials` are USER:PASSWORD."""

    def __init__(self, url: str, credentials: str) -> None:
        token = base64.b64encode(credentials.encode()).decode()
        self._url, self._headers = (
            url.rstrip("/"),
            {"Authorization": f"Basic {token}"} if token else {},
        )
        self._schemas: dict[bytes, tuple[Any, dict[str, Any]]] = {}

    def as_json(self, data: bytes) -> bytes:
        """Return the bytes as they are if they do not fit their schema."""
        if (id := data[1:HEADER_BYTES]) not in self._schemas:
            self._schemas[id] = self._fetch(int.from_bytes(id))
        schema, named = self._schemas[id]
        try:
            record = fastavro.schemaless_reader(io.BytesIO(data[HEADER_BYTES:]), schema, None)
            return encode_json(_spelled(record, schema, named))
        except (ArithmeticError, EOFError, LookupError, TypeError, ValueError):
            return data

    def register(self, subject: str, schema: Mapping[str, Any]) -> int:
        """Return the id of a schema, which may be new to the subject."""
        body = msgspec.json.encode({"schema": msgspec.json.encode(schema).decode()})
        headers = self._headers | {"Content-Type": "application/vnd.schemaregistry.v1+json"}
        try:
            answer = web.request(f"{self._url}/subjects/{subject}/versions", headers, body, 30)
        except InputError as error:
            kind = ConnectionError if "answered 5" in str(error) else TidemillError
            raise kind(f"the registry did not take the schema of {subject}: {error}") from None
        return int(msgspec.json.decode(answer)["id"])

    def _fetch(self, id: int) -> tuple[Any, dict[str, Any]]:
        named: dict[str, Any] = {}
        try:
            answer = web.request(f"{self._url}/schemas/ids/{id}", self._headers, None, 30)
            schema = msgspec.json.decode(msgspec.json.decode(answer)["schema"])
            return fastavro.parse_schema(schema, named), named
        except Exception as error:
            raise InputError(f"the schema registry gave no Avro schema {id}: {error}") from None


def _spelled(value: Any, schema: Any, named: Mapping[str, Any]) -> Any:
    """Undo Debezium's own encodings. fastavro has undone those that Avro knows."""
    if value is None:
        return None
    if isinstance(schema, list):  # Kafka Connect makes unions only with null
        schema = next(each for each in schema if each != "null")
    if isinstance(schema, str):
        schema = named.get(schema, {"type": schema})
    name = schema.get("connect.name", "")
    if schema["type"] == "record":
        value = {f["name"]: _spelled(value[f["name"]], f["type"], named) for f in schema["fields"]}
    elif schema["type"] == "array":
        return [_spelled(each, schema["items"], named) for each in value]
    elif schema["type"] == "float":
        return short_float(value)
    elif "logicalType" in schema:
        return value
    elif isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    return by_schema(value, {"name": name, "parameters": schema.get("connect.parameters")})
