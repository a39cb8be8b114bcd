"""Files with a record on each line."""

import codecs
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import IO, Any

from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.formats.json import ONE_PER_LINE, decode_json, read_json
from tidemill.formats.lines import folded, read_line
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_IGNORED, MAX_RECORD_BYTES
from tidemill.model.schemas import SourceSchema


class JsonLines(FileReader):
    """The objects on the lines that begin in a range of bytes."""

    def __init__(
        self, file: IO[bytes], fields: Collection[str], start: int, stop: int | None
    ) -> None:
        self._file = file
        self._fields = set(fields)
        self._spellings = {folded(field): field for field in fields}
        self._stop = stop
        if start:
            file.seek(start - 1)
            self._skip_line()
        self._first = file.tell()
        self._lines = 0

    def __iter__(self) -> Iterator[dict[str, Any] | Unreadable]:
        offset, read, stop = self._first, self._file.readline, self._stop
        while (stop is None or offset < stop) and (line := read(MAX_RECORD_BYTES + 1)):
            offset += len(line)
            self._lines += 1
            try:
                raw = decode_json(line) if len(line) <= MAX_RECORD_BYTES else None
            except (ValueError, ArithmeticError, RecursionError):
                raw = None
            if type(raw) is dict and raw.keys() == self._fields:
                yield raw
            elif line.removeprefix(codecs.BOM_UTF8).strip():
                yield self._parse(line, raw)
            if len(line) > MAX_RECORD_BYTES and not line.endswith(b"\n"):
                offset += self._skip_line()

    def line(self) -> int:
        return self._lines_above + self._lines

    def _parse(self, line: bytes, raw: Any) -> dict[str, Any] | Unreadable:
        try:
            if line.startswith(b"["):
                raise InputError(f"{ONE_PER_LINE}, not an array: convert it with `jq -c '.[]'`")
            if not isinstance(raw := raw or read_json(line), dict):
                raise InputError(ONE_PER_LINE)
        except InputError as error:
            return Unreadable(error, line)
        if others := raw.keys() - self._fields - self.ignored:
            for name in others:
                alias_of = self.aliases.get(folded(name))
                if (field := alias_of or self._spellings.get(folded(name))) and field not in raw:
                    raw[field] = raw.pop(name)
                elif alias_of:
                    return Unreadable(InputError(f"two columns are named {alias_of!r}"), line)
                elif not field and len(self.ignored) < MAX_IGNORED:
                    self.ignored |= {name}
        return raw

    def _skip_line(self) -> int:
        skipped = 0
        while piece := self._file.readline(1 << 20):
            skipped += len(piece)
            if piece.endswith(b"\n"):
                break
        return skipped

    @cached_property
    def _lines_above(self) -> int:
        lines, left = 0, self._first
        if left:
            here = self._file.tell()
            self._file.seek(0)
            while left and (block := self._file.read(min(left, 1 << 20))):
                lines, left = lines + block.count(b"\n"), left - len(block)
            self._file.seek(here)
        return lines


class TextLines(JsonLines):
    def __init__(self, file: IO[bytes], source: SourceSchema, start: int, stop: int | None) -> None:
        super().__init__(file, (), start, stop)
        self._source = source

    def _parse(self, line: bytes, raw: Any) -> dict[str, Any] | Unreadable:
        try:
            return dict(read_line(self._source, line))
        except InputError as error:
            return Unreadable(error, line)
