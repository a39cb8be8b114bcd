"""JSON, with numbers kept exact."""

import codecs
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import msgspec

from tidemill.errors import InputError

_decode = msgspec.json.Decoder(float_hook=Decimal).decode


def read_json(text: bytes) -> Any:
    try:
        return _decode(text.removeprefix(codecs.BOM_UTF8))
    except UnicodeError:
        raise InputError("the text is not UTF-8; save it as UTF-8") from None
    except (msgspec.DecodeError, ArithmeticError, RecursionError) as error:
        if b"\0" in text[:4]:
            raise InputError("the text is not UTF-8; save it as UTF-8") from None
        raise InputError(f"expected one whole JSON object on each line: {error}") from None


class JsonLines:
    """The objects on the lines that begin in a range of bytes."""

    def __init__(self, file: IO[bytes], start: int, stop: int | None) -> None:
        self._file = file
        self._stop = stop
        if start:
            file.seek(start - 1)
            file.readline()
        self._first = file.tell()
        self._lines = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        offset = self._first
        for line in self._file:
            if self._stop is not None and offset >= self._stop:
                return
            offset += len(line)
            self._lines += 1
            if line.removeprefix(codecs.BOM_UTF8).strip():
                if not isinstance(raw := read_json(line), dict):
                    raise InputError("expected one JSON object on each line")
                yield raw

    def line(self) -> int:
        """Return the number of the line last read. Reading cannot go on after this."""
        self._file.seek(0)
        lines, left = self._lines, self._first
        while left and (block := self._file.read(min(left, 1 << 20))):
            lines, left = lines + block.count(b"\n"), left - len(block)
        return lines
