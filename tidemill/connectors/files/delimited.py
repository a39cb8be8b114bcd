"""CSV and TSV, as databases, Hive and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Collection, Generator, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, Any

from tidemill.connectors.files.dialects import SPLITTERS, Lines
from tidemill.connectors.files.reader import FileReader, Unreadable
from tidemill.formats.lines import folded
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_RECORD_BYTES, TOO_LARGE
from tidemill.model.schemas import SourceSchema

SEPARATORS = "\x01\t,;|"
LINES_ABOVE_HEADER = 20
MAX_HEADER_CHARS = 1 << 18
ESCAPE = re.compile(r"\\[\\tnr0\t\r\n]")


def text_lines(file: IO[bytes], newline: str = "") -> Generator[str]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline=newline)
    try:
        for line in iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""):
            if len(line) > MAX_RECORD_BYTES:
                raise InputError(TOO_LARGE)
            yield line
    finally:
        if not file.closed:
            text.detach()


def headers(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each way to read one of these lines as a header: (line number, separator, names)."""
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            text = line[:MAX_HEADER_CHARS].rstrip("\r\n").replace("\r", " ")
            yield (
                number,
                separator,
                [
                    n.strip()
                    for n in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
                ],
            )


class Delimited(FileReader):
    def __init__(
        self,
        file: IO[bytes],
        source: SourceSchema,
        fields: Collection[str],
        is_sparks: bool = False,
    ) -> None:
        self._may_be_sparks = is_sparks and not source.options.dialect
        self._options, self._name, self._fields = source.options, source.name, fields
        self._text = text_lines(
            file, "" if source.options.dialect in (None, "quoted", "spark") else "\n"
        )
        self._texts = {field for field in fields if source.types[field].python in (str, bytes)}
        self._line = 0
        self._nulls_seen: set[str] = set()

    def __iter__(self) -> Iterator[dict[str, Any] | Unreadable]:
        try:
            yield from self._records()
        except UnicodeError:
            self._line = 0  # text is decoded ahead of the line in hand
            raise InputError("the text is not UTF-8; save it as UTF-8") from None

    def line(self) -> int:
        return self._line

    def _records(self) -> Iterator[dict[str, Any] | Unreadable]:
        top = list(islice(self._text, LINES_ABOVE_HEADER))
        if not any(map(str.strip, top)):
            return
        if top[0][:8].count("\0") > 2:
            raise UnicodeError
        self._line, separator, header = self._find_header(top)
        columns, names = self._match(self._fields, header), list(map(folded, header))
        width = max(n for n, name in enumerate(header, 1) if name)
        dialect = self._options.dialect or ("plain" if separator == "\x01" else "quoted")
        is_guess = separator == "\t" and not self._options.dialect
        header_line = top[self._line - 1] if self._line else ""
        quotes_all = '"' in header_line
        if dialect == "quoted" and header_line.count(f"{separator} ") == len(header) - 1 > 0:
            separator += " "
        lines = Lines(chain(top[self._line :], self._text), self._line)
        rows = SPLITTERS[dialect](lines, separator)
        while True:
            lines.start_row()
            self._line = lines.count + 1
            values, bare = next(rows, (None, None))
            if values is None:
                return
            if self._may_be_sparks and bare and re.search(r'\\["\\]', "".join(lines.row)):
                raise InputError(
                    f"Spark may have put this backslash there: set `dialect` on {self._name} to "
                    "spark, or to quoted if the file was written with a quote as its `escape`"
                )
            if is_guess:
                self._check_guess("".join(lines.row), values, None if quotes_all else bare)
            # Files that were joined end to end repeat their header.
            is_header = values and folded(values[0]) == names[0] and [*map(folded, values)] == names
            if is_header or not "".join(values).strip():
                continue
            if len(values) < width or any(values[len(header) :]):
                error = InputError(f"the row has {len(values)} fields, and the header has {width}")
                yield Unreadable(error, "".join(lines.row).encode())
                continue
            if quotes_all and bare and not any(bare):
                bare = self._all_quoted([values[columns[field]] for field in self._texts], bare)
            yield self._record(columns, values, bare, dialect)

    def _all_quoted(self, texts: list[str], bare: list[bool]) -> list[bool] | None:
        """A writer that quotes every value may quote its nulls too."""
        if self._options.nulls is not None:
            return None
        if "" in texts and not self._options.dialect:
            raise InputError(
                f'every value is in quotes, so "" may be null or text: set `nulls: [""]` on '
                f"{self._name} for null, or `dialect: quoted` for text"
            )
        return bare

    def _find_header(self, lines: Sequence[str]) -> tuple[int, str, list[str]]:
        """The header is the line that names the source's fields, which also shows the separator."""
        wanted, candidates = set(map(folded, self._fields)), list(headers(lines))

        def fields_in(header: list[str]) -> set[str]:
            return wanted.intersection(map(folded, self._unaliased(header)))

        best = max(candidates, key=lambda each: len(fields_in(each[2])))
        found = fields_in(best[2])
        if (columns := self._options.columns) and found != wanted:
            first = next(line for line in lines if line.strip())
            fitting = (separator for _, separator, row in candidates if len(row) == len(columns))
            return 0, next(fitting, max(SEPARATORS, key=first.count)), columns
        if not found:
            raise InputError(
                f"expected a header that names {', '.join(self._fields)}; if there is none, "
                f"list the file's columns in `columns` on {self._name}"
            )
        return best

    def _check_guess(self, raw: str, values: list[str], bare: list[bool] | None) -> None:
        """Spreadsheets put quotes in a TSV, and databases backslashes. A file may fit both."""
        needless = bare and any(
            not is_bare and value and not re.search(r'[\t\r\n",]', value)
            for value, is_bare in zip(values, bare, strict=True)
        )
        if needless or ESCAPE.search(raw):
            raise InputError(
                f"this {'quote' if needless else 'backslash'} may or may not be part of the value: "
                f"set `dialect` on {self._name} to escaped (MySQL, PostgreSQL), plain (Hive) or "
                "quoted (spreadsheets)"
            )

    def _record(
        self, columns: dict[str, int], values: list[str], bare: list[bool] | None, dialect: str
    ) -> dict[str, Any]:
        record: dict[str, Any] = {field: values[column] for field, column in columns.items()}
        nulls = self._options.nulls
        # Sqoop writes no header, and a null as this word.
        doubtful = ("", "\\N", "NULL", "null" if self._options.columns else "")
        for field, value in record.items():
            if value == "" and field not in self._texts:
                record[field] = None
            elif value in (nulls or doubtful) and (not bare or bare[columns[field]]):
                record[field] = None if self._is_null(value, dialect) else value
        return record

    def _is_null(self, value: str, dialect: str) -> bool:
        if self._options.nulls is not None:
            return value in self._options.nulls
        if dialect not in ("quoted", "spark") and value == "":
            return False
        self._nulls_seen.add(value)
        if value.upper() == "NULL" or len(self._nulls_seen) > 1:
            spelled = " or ".join(map(repr, sorted(self._nulls_seen))).replace("\\\\", "\\")
            raise InputError(
                f"{spelled} may be null or text: list what is null in `nulls` on {self._name}"
            )
        return True
