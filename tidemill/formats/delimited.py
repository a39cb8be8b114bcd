"""CSV, as databases and spreadsheets write it."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from tidemill.errors import InputError, unknown
from tidemill.job.model import Source

SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 20
csv.field_size_limit(16 << 20)


class Delimited:
    def __init__(self, file: IO[bytes], source: Source) -> None:
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
        self._source = source
        self._line = 0
        self._raw: list[str] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        try:
            yield from self._records()
        except UnicodeError:
            self._line = 0  # text is decoded ahead of the line in hand
            raise InputError("the text is not UTF-8; save it as UTF-8") from None
        except csv.Error as error:
            raise InputError(f"broken quoting, or a file cut short: {error}") from None

    def line(self) -> int:
        """Return the number of the line on which the last record began."""
        return self._line

    def _records(self) -> Iterator[dict[str, Any]]:
        top = list(islice(self._text, LINES_ABOVE_HEADER))
        if not "".join(top).strip():
            return
        self._line, separator, header = self._find_header(top)
        columns = {field: header.index(_plain(field)) for field in self._source.types}
        width = max(n for n, name in enumerate(header, 1) if name)
        lines = self._keep(chain(top[self._line :], self._text))
        reader = csv.reader(lines, delimiter=separator, strict=True)
        above = self._line
        while True:
            self._raw.clear()
            self._line = above + reader.line_num + 1
            if (row := next(reader, None)) is None:
                return
            if not "".join(row).strip() or (_plain(row[0]) == header[0] and _same(row, header)):
                continue
            if len(row) < width or any(row[len(header) :]):
                raise InputError(f"the row has {len(row)} fields, and the header has {width}")
            values = self._with_nulls(row)
            yield {field: values[column] for field, column in columns.items()}

    def _keep(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._raw.append(line)
            yield line

    def _find_header(self, lines: Sequence[str]) -> tuple[int, str, list[str]]:
        """The header is the line that names the source's fields, which also shows the separator."""
        wanted = {_plain(field): field for field in self._source.types}
        candidates = [
            (
                number,
                separator,
                [_plain(name) for name in next(csv.reader([line], delimiter=separator))],
            )
            for number, line in enumerate(lines, 1)
            for separator in SEPARATORS
        ]
        best = max(candidates, key=lambda candidate: len(wanted.keys() & candidate[2]))
        self._line, _, header = best
        if "\0" in lines[0]:
            raise UnicodeError
        if not wanted.keys() & header:
            raise InputError(f"expected a header that names {', '.join(wanted.values())}")
        for name, field in wanted.items():
            if name not in header:
                raise InputError(unknown("column", field, set(header) - wanted.keys() or header))
            if header.count(name) > 1:
                raise InputError(f"two columns are named {field!r}")
        return best

    def _with_nulls(self, row: list[str]) -> Sequence[str | None]:
        if (nulls := self._source.nulls) is not None:
            return [None if value in nulls else value for value in row]
        if "" not in row and "\\N" not in row:
            return row
        # Quotes tell text from null. The csv module hides them, so walk the raw row beside it.
        raw, at, values = "".join(self._raw), 0, []
        for value in row:
            quoted = raw.startswith('"', at)
            values.append(None if value in ("", "\\N") and not quoted else value)
            at += len(value) + 1 + (value.count('"') + 2 if quoted else 0)
        return values


def _plain(name: str) -> str:
    return name.strip().lower()


def _same(row: list[str], header: list[str]) -> bool:
    """Files that were joined end to end repeat their header."""
    return list(map(_plain, row)) == header
