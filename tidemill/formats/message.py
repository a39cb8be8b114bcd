"""What every format of changes comes down to."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

Row = dict[str, Any]
Op = Literal["insert", "update", "delete", "read", "truncate"]


class Unfollowable(InputError):
    """Later messages would fail alike, or be wrong, so this is never a dead letter."""


class Message(msgspec.Struct, frozen=True, gc=False):
    """Bytes as they came from a file or a broker: changes in some format, or one event."""

    data: bytes
    place: str
    offset: int = 0
    """Orders the messages of one second, in a format that has no log position."""
    origin: tuple[str, ...] = ()
    """Names of its file or topic, one of which may be that of a source of events."""
    time_ms: int = 0
    """When the broker got it."""
    partition: str = ""
    key: bytes = b""
    """Kafka's key, as JSON. It counts only in a tombstone, whose `data` is `null`."""


class RowChange(msgspec.Struct, frozen=True, gc=False):
    """What happened to one row upstream, before the job's types and keys are applied to it."""

    op: Op
    table: str
    databases: tuple[Any, ...]
    before: Row | None
    after: Row | None
    time_ms: Any
    row: Any = 0
    """Its number among the rows at its position."""
    file: Any = None
    offset: Any = None
    lsn: Any = None
    server: Any = None
    is_minimal: bool = False
    """Its before image may be one that holds only the key. If so, `after` holds what changed."""
    spell: Callable[[SourceSchema, Mapping[str, Any]], Mapping[str, Any]] | None = None
    """Undoes the format's own encodings of values."""
    is_plain: bool = False
    """A value that has its field's type is in no such encoding."""
    position: str | int | None = None
    """As a user would write it. If it is set, it counts in place of those above."""
    place: str = ""
    partition: str = ""
    """Both are set by a feed that gives it with no message around it."""
    source: str = ""
    """Set by a feed that knows which source the table belongs to."""
    new_key: Row | None = None
    """For a delete that is the first half of a change of the key."""
    cascades: bool = True
    """False if the database did not look at its foreign keys."""
    lacks_nulls: bool = False
    """A column that an insert leaves out is null."""
    connector: str = ""
    """The name of its database, if that has positions of a kind that we do not know."""
    is_tombstone: bool = False
    """It has no position of its own."""


def row_or_none(value: Any) -> Row | None:
    if value is not None and not isinstance(value, dict):
        raise InputError("expected a row to be a JSON object")
    return value


def published(
    table: str, row: Row, is_delete: bool, ticket: int, place: str, partition: str
) -> RowChange:
    """Return a change to another job's table. Its ticket serves as every kind of position."""
    op: Op = "delete" if is_delete else "insert"
    before, after = (row, None) if is_delete else (None, row)
    at: Row = {"file": "queue.0", "offset": ticket, "lsn": ticket, "is_plain": True}
    return RowChange(op, table, (), before, after, ticket, place=place, partition=partition, **at)
