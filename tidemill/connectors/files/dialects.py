"""Four ways to keep a separator or a line break inside a value.

Each splitter yields a row's values, and for each whether it was *bare*: not in quotes or escaped.
Only a bare value can mean null.
"""

import csv
import re
from collections.abc import Iterator

from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_RECORD_BYTES, TOO_LARGE

Row = tuple[list[str], list[bool] | None]
"""None says that every value was bare."""

ESCAPES = {"0": "\0", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "Z": "\x1a"}
csv.field_size_limit(2 * MAX_RECORD_BYTES)


class Lines(Iterator[str]):
    """Counts lines, and keeps those of the row in hand."""

    def __init__(self, lines: Iterator[str], count: int) -> None:
        self._lines = lines
        self.count = count
        self.start_row()

    def start_row(self) -> None:
        self.row: list[str] = []
        self._size = 0

    def __next__(self) -> str:
        line = next(self._lines)
        self.row.append(line)
        self.count += 1
        self._size += len(line)
        if self._size > MAX_RECORD_BYTES:
            raise InputError(f"{TOO_LARGE}; is a quote left open?" if self.row[1:] else TOO_LARGE)
        return line


def quoted(lines: Lines, separator: str) -> Iterator[Row]:
    """As spreadsheets and COPY ... CSV write it. The separator may have a space after it."""
    padded = separator.endswith(" ")
    try:
        for values in csv.reader(
            lines, delimiter=separator[0], skipinitialspace=padded, strict=True
        ):
            if '"' not in (raw := "".join(lines.row)):
                yield values, None
                continue
            # The csv module hides the quotes, so walk the raw row beside it.
            at, bare = 0, []
            for value in values:
                while padded and raw.startswith(" ", at):
                    at += 1
                bare.append(not raw.startswith('"', at))
                at += len(value) + 1 + (0 if bare[-1] else value.count('"') + 2)
            yield values, bare
    except csv.Error as error:
        hint = "set the source's `dialect`: spark if a backslash escapes quotes, or else plain"
        raise InputError(f"broken quoting, or a file cut short ({error}); {hint}") from None


def spark(lines: Lines, separator: str) -> Iterator[Row]:
    """As Spark writes it by default: in quotes, with a backslash before a quote or a backslash."""
    between = re.escape(separator)
    field = re.compile(rf'(?:"((?:[^"\\]++|\\.)*+)"|(?!")([^{between}]*+)){between}', re.DOTALL)
    for _ in lines:
        values, bare, at = list[str](), list[bool](), 0
        while at < len(text := _without_end("".join(lines.row)) + separator):
            if match := field.match(text, at):
                bare.append(match[1] is None)
                values.append(match[2] if bare[-1] else re.sub(r'\\(["\\])', r"\1", match[1]))
                at = match.end()
            elif not next(lines, ""):
                raise InputError("broken quoting, or a file cut short")
        yield values, bare


def escaped(lines: Lines, separator: str) -> Iterator[Row]:
    """As MySQL and PostgreSQL's text format write it: with backslashes."""
    field = re.compile(
        rf"((?:[^\\{re.escape(separator)}]++|\\.)*+){re.escape(separator)}", re.DOTALL
    )
    for line in lines:
        while _is_escaping(_without_end(line)):
            if not (line := next(lines, "")):
                raise InputError("the file is cut short after a backslash")
        raw = field.findall(_without_end("".join(lines.row)) + separator)
        bare = [text == "\\N" or "\\" not in text for text in raw]
        yield (
            [text if is_bare else _unescape(text) for text, is_bare in zip(raw, bare, strict=True)],
            bare,
        )


def plain(lines: Lines, separator: str) -> Iterator[Row]:
    """As Hive writes it: there is no way."""
    for line in lines:
        yield _without_end(line).split(separator), None


def _without_end(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def _is_escaping(text: str) -> bool:
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[1]), text, flags=re.DOTALL)


SPLITTERS = {"quoted": quoted, "escaped": escaped, "plain": plain, "spark": spark}
