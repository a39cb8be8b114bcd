"""Records and keys under declared fields: one decoder for snapshots, changes and tests."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, TypedDict

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_KEY_BYTES
from tidemill.model.types import EXACT, Type, parse_type

Record = dict[str, Any]

pack = msgspec.msgpack.Encoder().encode


def convert(field: str, kind: Type, value: Any) -> Any:
    try:
        return None if value is None else kind.convert(value)
    except (ValueError, OverflowError) as error:
        why = f": {error}" if str(error) else ""
        message = f"field {field!r}: {reprlib.repr(value)} is not a valid {kind.name}{why}"
        raise InputError(message) from None


class Key:
    """Some fields of a record, as bytes that are equal whenever the values are."""

    def __init__(self, fields: Sequence[str], types: Mapping[str, Type]) -> None:
        self.fields = tuple(fields)
        self.types = tuple(types[field] for field in fields)
        self.classes = tuple(kind.python for kind in self.types)
        self._plain = tuple(kind.plain if kind.python is not float else None for kind in self.types)
        self._only = self._plain[0] if len(self._plain) == 1 else None
        self.decode = msgspec.msgpack.Decoder(tuple[self.classes]).decode  # type: ignore[name-defined]

    def encode(self, values: Sequence[Any]) -> bytes | None:
        """Return None if any value is null."""
        is_one_plain = len(values) == 1 and type(values[0]) is self._only
        if not is_one_plain and tuple(map(type, values)) != self._plain:
            values = [_canonical(convert(*part)) for part in self._parts(values)]
            if None in values:
                return None
        try:
            return pack(values)
        except (OverflowError, UnicodeError) as error:
            raise InputError(f"key {reprlib.repr(values)} cannot be stored: {error}") from None

    def require(self, values: Sequence[Any]) -> bytes:
        if (key := self.encode(values)) is None:
            raise InputError(f"give a value for each of ({', '.join(self.fields)})")
        return key

    def of(self, record: Mapping[str, Any]) -> bytes:
        if (
            self._only is int
            and type(value := record.get(self.fields[0])) is int
            and 0 <= value < 2**64
        ):
            return pack((value,))
        key = self.encode([record.get(field) for field in self.fields])
        if key is None:
            raise InputError(f"the key ({', '.join(self.fields)}) is null or missing")
        if len(key) > MAX_KEY_BYTES:
            raise InputError(f"the key takes {len(key)} bytes, and the limit is {MAX_KEY_BYTES}")
        return key

    def describe(self, key: bytes) -> str:
        parts = zip(self.fields, self.decode(key), strict=True)
        return ", ".join(f"{f}={v!r}" if isinstance(v, str) else f"{f}={v}" for f, v in parts)

    def _parts(self, values: Sequence[Any]) -> list[tuple[str, Type, Any]]:
        if len(values) != len(self.fields):
            raise InputError(f"the key is ({', '.join(self.fields)}), but got {list(values)}")
        return list(zip(self.fields, self.types, values, strict=True))


def _canonical(value: Any) -> Any:
    if isinstance(value, Decimal):
        return value.normalize(EXACT)
    return value + 0.0 if isinstance(value, float) else value  # -0.0 is 0.0


class Schema:
    def __init__(self, fields: Mapping[str, str | Type], key: Sequence[str]) -> None:
        self.types = {n: parse_type(t) if isinstance(t, str) else t for n, t in fields.items()}
        self.key = Key(key, self.types)
        self._columns = [(name, kind.plain, kind) for name, kind in self.types.items()]
        stored = {name: kind.python | None for name, kind in self.types.items()}
        self.typed: Any = TypedDict("Stored", stored)  # type: ignore[misc]
        self.unpack: Callable[[bytes], Record] = msgspec.msgpack.Decoder[Any](self.typed).decode
        self._struct = _struct(self.types)

    def pack_plain(self, raw: Mapping[str, Any]) -> bytes | None:
        """Return `pack(self.read(raw))`, much sooner, or None if some value needs converting."""
        try:
            return self._struct and pack(msgspec.convert(raw, self._struct))
        except (ValueError, OverflowError):
            return None

    def read(self, raw: Mapping[str, Any]) -> Record:
        """Return the declared fields as their types. A field that `raw` lacks is null."""
        record = {}
        for name, plain, kind in self._columns:
            value = raw.get(name)
            record[name] = value if type(value) is plain else convert(name, kind, value)
        return record


def _struct(types: Mapping[str, Type]) -> Any:
    if all(
        kind.plain in (int, str, bool, float) and name.isidentifier()
        for name, kind in types.items()
    ):
        names = {f"f{number}": name for number, name in enumerate(types)}
        fields = [(alias, types[name].python | None, None) for alias, name in names.items()]
        return msgspec.defstruct("Plain", fields, rename=names, gc=False)
    return None
