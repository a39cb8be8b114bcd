"""What a foreign key does to children when their parent goes. MySQL's binlog leaves that out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from tidemill.model.change import EVERY_KEY, Change, Position
from tidemill.model.records import Key, pack
from tidemill.model.schemas import SourceSchema
from tidemill.model.upstreams import Upstream


class ForeignKey(msgspec.Struct, frozen=True, array_like=True):
    child: str
    by: tuple[str, ...]
    parent: str
    on_delete: str
    on_update: str
    """Each is `cascade`, `set_null` or `restrict`."""
    parent_shard: str = ""
    child_shard: str = ""
    """If the sources gather tables, the two that it joins."""


class Cascade(msgspec.Struct, frozen=True, array_like=True):
    """The value of a change with EVERY_KEY, which reaches all the children of one parent."""

    foreign_key: ForeignKey
    old: bytes
    """The parent's key, packed as the child's fields."""
    fields: dict[str, Any] | None
    """What the children get. None deletes them."""
    others: Sequence[ForeignKey]
    """By which it may go on to the children's children."""


def cascades(
    sources: Mapping[str, SourceSchema],
    keys: Sequence[ForeignKey],
    upstream: Upstream,
    at: Position,
    parent: str,
    old: Sequence[Any],
    new: Sequence[Any] | None = None,
    shard: str = "",
) -> Iterator[Change]:
    """Yield what follows when a parent with the key `old` is deleted, or gets the key `new`."""
    for key in (key for key in keys if key.parent == parent and key.parent_shard in ("", shard)):
        child, action = sources[key.child], key.on_delete if new is None else key.on_update
        by = Key(key.by, child.types)
        if action != "restrict" and upstream.name in child.upstreams:
            fields: dict[str, Any] | None = None
            if action == "set_null":
                fields = dict.fromkeys(key.by)
            elif new is not None:
                fields = dict(zip(key.by, by.decode(by.require(new)), strict=True))
            value = pack(Cascade(key, by.require(old), fields, keys))
            yield Change(child.name, EVERY_KEY, upstream.version(child, at), value, "")
