"""The means by which `layout` declares keys and cells."""

import hashlib
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import msgspec

from tidemill.stores import Cells

T = TypeVar("T")
REST = 0
"""The width of a part that takes whatever bytes the others leave."""
HASH = 5
"""The width of a part that stands for some names, however long they are."""

KeyPart = bytes | int | str | tuple[str, ...]


class Parts:
    """Bytes that are made of named parts, each with its width.

    With `STAMP = Parts(generation=2, version=30)`, `STAMP.join(1, version)` makes a stamp, and
    `stamp[STAMP.version]` takes a part out again.
    """

    def __init__(self, **widths: int) -> None:
        self.widths, sizes = widths, list(widths.values())
        for at, name in enumerate(widths):
            start = -sum(sizes[at:]) if REST in sizes[:at] else sum(sizes[:at])
            stop = -sum(sizes[at + 1 :]) if REST in sizes[: at + 1] else start + sizes[at]
            setattr(self, name, slice(start, stop or None))

    def join(self, *parts: KeyPart) -> bytes:
        """Given only the first parts, it returns a prefix."""
        return b"".join(map(_bytes, parts, self.widths.values()))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> slice: ...


class Cell(Generic[T]):
    """A cell's name, and the type of its value. Bytes and text are stored as they are."""

    def __init__(self, name: bytes, kind: type[T], codec: Any = msgspec.json) -> None:
        self.name, self.kind, self.codec = name, kind, codec

    def encode(self, value: T | None) -> bytes:
        if value is None or isinstance(value, bytes | str):
            return _bytes(value or b"", REST)
        return bytes(self.codec.encode(value))

    def decode(self, data: bytes) -> T:
        if self.kind in (bytes, str):
            return cast(T, data.decode() if self.kind is str else data)
        return cast(T, self.codec.decode(data, type=self.kind))

    def of(self, cells: Cells) -> T | None:
        """Return its value among these cells, or None if it is missing or empty."""
        return self.decode(cells[self.name]) if cells.get(self.name) else None

    def numbered(self, number: int, upstream: str = "") -> "Cell[T]":
        ending = f"{number}@{upstream}" if upstream else str(number)
        return Cell(self.name + ending.encode(), self.kind, self.codec)


class Keyspace(Parts, Generic[T]):
    """The keys that begin with `start`, and the cell of their rows that holds a structure.

    If `start` ends in a slash, the parts are text with slashes between them.
    """

    def __init__(self, start: bytes, cell: Cell[T] | None = None, **widths: int) -> None:
        super().__init__(**({"first": len(start)} if start else {}), **widths)
        self.start, self.own_widths = start, widths
        self.cell: Cell[T] = cell or Cell(b"", cast(Any, bytes))

    def join(self, *parts: KeyPart) -> bytes:
        between = b"/" if self.start.endswith(b"/") else b""
        return self.start + between.join(map(_bytes, parts, self.own_widths.values()))


def after(prefix: bytes) -> bytes:
    """Return the first key that is above all those with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return (int.from_bytes(stem) + 1).to_bytes(len(stem))


def _bytes(part: KeyPart, width: int) -> bytes:
    if isinstance(part, bytes):
        return part
    if isinstance(part, int):
        return max(part, 0).to_bytes(width) if width else b"%d" % part
    text = (part if isinstance(part, str) else "\0".join(part)).encode()
    return hashlib.sha256(text).digest()[:width] if width else text
