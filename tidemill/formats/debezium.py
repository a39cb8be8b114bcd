"""Debezium's JSON: envelopes or flattened rows, with or without their schemas."""

import base64
import hashlib
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tidemill.formats import statements
from tidemill.formats.connect import spell
from tidemill.formats.json import encode_json, read_json
from tidemill.formats.message import Op, RowChange, Unfollowable, row_or_none
from tidemill.model.errors import InputError

OPS: dict[Any, Op] = {"c": "insert", "u": "update", "d": "delete", "r": "read", "t": "truncate"}
FLAT_FIELDS = "add.fields=op,db,table,source.ts_ms,file,pos,row (or schema and lsn)"
OTHER_DATABASES = {"sqlserver": "SQL Server", "oracle": "Oracle", "db2": "Db2", "vitess": "Vitess"}
UNAVAILABLE = "__debezium_unavailable_value"
_BYTES = UNAVAILABLE.encode()
_TEXTS = UNAVAILABLE, base64.b64encode(_BYTES).decode()
PLACEHOLDERS = (
    *_TEXTS,
    *([text] for text in _TEXTS),
    list(_BYTES),  # for an array of numbers
    [str(uuid.UUID(bytes=hashlib.md5(_BYTES).digest(), version=3))],
    {UNAVAILABLE: UNAVAILABLE},  # for an hstore, as a map or as JSON
    f'{{"{UNAVAILABLE}":"{UNAVAILABLE}"}}',
)
_PLACEHOLDER = re.compile("|".join(_TEXTS).encode()).search


def recognises(document: dict[str, Any]) -> bool:
    envelope = document.get("payload", document)
    if not isinstance(envelope, dict):
        return envelope is None or _is_flat(document)
    return "op" in envelope or _is_flat(envelope) or _is_flat(document) or _is_notice(envelope)


def parse(document: dict[str, Any], topic: tuple[str, ...]) -> Iterator[RowChange]:
    is_wrapped = "payload" in document and not _is_flat(document)
    if (envelope := document["payload"] if is_wrapped else document) is None:
        return
    schema = document.get("schema") if is_wrapped else None
    if _is_flat(envelope):
        envelope = _unflattened(envelope, topic)
        schema = schema and {"fields": [schema | {"field": "after"}]}
    elif "op" not in envelope or envelope["op"] == "m":
        yield from _truncates(envelope)
        return
    origin, op = envelope.get("source"), str(envelope["op"])
    if not isinstance(origin, dict) or op not in OPS:
        raise InputError(f"a change lacks its `source`, or has the unknown op {op[:20]!r}")
    if (connector := origin.get("connector")) == "mongodb":
        raise Unfollowable("this is a change from MongoDB, which Tidemill cannot read")
    before = row_or_none(envelope.get("before"))
    yield RowChange(
        OPS[op],
        str(origin.get("table")),
        (origin.get("db"), origin.get("schema")),
        before,
        row_or_none(envelope.get("after")),
        origin.get("ts_ms"),
        origin.get("row") or 0,
        origin.get("file"),
        origin.get("pos"),
        origin.get("lsn"),
        origin.get("server_id"),
        is_minimal=before is not None,
        spell=None if origin.get("tidemill_source") else partial(spell, schema, connector),
        is_plain=schema is None,
        position=origin.get("tidemill_position"),
        source=origin.get("tidemill_source", ""),
        new_key=row_or_none(envelope.get("tidemill_new_key")),
        connector=OTHER_DATABASES.get(connector, "") if isinstance(connector, str) else "",
    )


def tombstone(key: Any, topic: tuple[str, ...]) -> list[RowChange]:
    """Kafka's delete has only the row's key. Its table is that of the topic."""
    is_wrapped = isinstance(key, dict) and key.keys() == {"schema", "payload"}
    if not isinstance(row := key["payload"] if is_wrapped else key, dict):
        raise InputError("the key of a tombstone is not a JSON object")
    schema = {"fields": [key["schema"] | {"field": "after"}]} if is_wrapped else None
    *databases, table = topic[0].split(".")
    how: dict[str, Any] = {"spell": partial(spell, schema, None), "is_tombstone": True}
    return [RowChange("delete", table, tuple(databases[-1:]), row, None, None, **how)]


def with_new_key(message: bytes, key: bytes) -> bytes:
    """A change of a key comes as a delete and an insert, which only a header of Kafka's joins."""
    with suppress(AttributeError, InputError, TypeError):  # the decoder will say what is wrong
        document, new = read_json(message), read_json(key)
        document.get("payload", document)["tidemill_new_key"] = new.get("payload", new)
        return encode_json(document)
    return message


def _is_flat(row: dict[str, Any]) -> bool:
    return "__op" in row or "__deleted" in row


def _unflattened(flat: dict[str, Any], topic: tuple[str, ...]) -> dict[str, Any]:
    """Undo ExtractNewRecordState. Its `ts_ms` is when it was sent, so only the source's counts."""
    added = {name[2:]: value for name, value in flat.items() if name.startswith("__")}
    origin = {name.removeprefix("source_"): v for name, v in added.items() if name != "ts_ms"}
    origin.setdefault("table", (*topic, "")[0].rpartition(".")[2])
    op = "d" if str(added.get("deleted")).lower() == "true" else added.get("op", "u")
    row = {name: value for name, value in flat.items() if not name.startswith("__")}
    return {"op": op, "source": origin, "before" if op == "d" else "after": row}


def _truncates(notice: dict[str, Any]) -> Iterator[RowChange]:
    """By default Debezium skips truncates, and then only its topic of DDL tells of them."""
    ddl, origin = notice.get("ddl"), notice.get("source")
    if isinstance(ddl, str) and isinstance(origin, dict):
        current = str(notice.get("databaseName") or origin.get("db"))
        words = statements.named(ddl, current)
        if len(words) > 1 and words[0][1].upper() == "TRUNCATE":
            database, table = words[2 if words[1][1].upper() == "TABLE" and words[2:] else 1]
            at = origin.get("ts_ms"), 0, origin.get("file"), origin.get("pos")
            yield RowChange("truncate", table, (database, None), None, None, *at)


def encode(change: RowChange) -> bytes:
    """Spell a change that came with no message, so that a dead letter has a text to edit."""
    at = {"file": change.file, "pos": change.offset, "row": change.row, "lsn": change.lsn}
    at |= {"ts_ms": change.time_ms, "tidemill_position": change.position}
    at |= {"db": (*change.databases, None)[0], "tidemill_source": change.source or None}
    origin = {"table": change.table} | {name: v for name, v in at.items() if v is not None}
    op = next(letter for letter, name in OPS.items() if name == change.op)
    return encode_json({"op": op, "source": origin, "before": change.before, "after": change.after})


def is_unavailable(value: Any) -> bool:
    """PostgreSQL leaves a large value out of an update that does not change it."""
    return value in PLACEHOLDERS


def may_be_unavailable(packed: bytes) -> bool:
    return _PLACEHOLDER(packed) is not None


def _is_notice(envelope: dict[str, Any]) -> bool:
    """Heartbeats, schema changes and transaction markers carry no row."""
    marks_transaction = envelope.get("status") in ("BEGIN", "END")
    return (
        ("ts_ms" in envelope and envelope.keys() <= {"ts_ms", "ts_us", "ts_ns"})
        or "ddl" in envelope
        or marks_transaction
    )
