"""One file of a snapshot: its kind, its parts, and the records in a part."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, cast

import msgspec

from tidemill.connectors.files.delimited import Delimited
from tidemill.connectors.files.exports import ENDINGS, ExportedCsv
from tidemill.connectors.files.jsonl import JsonLines, TextLines
from tidemill.connectors.files.paths import open_file
from tidemill.connectors.files.reader import FileReader
from tidemill.connectors.files.webhdfs import without_tokens
from tidemill.model.errors import InputError
from tidemill.model.schemas import SourceSchema

KINDS = dict.fromkeys((".csv", ".tsv", ".tab"), "delimited")
KINDS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "jsonl") | {".parquet": "parquet"}
KINDS[".avro"] = "avro"
MAGIC = {b"PAR1": "parquet", b"Obj\x01": "avro"}
SPARKS_PART = re.compile(r"/part-\d+.*[-.]c\d{3}\.csv")
UNTELLING = ("", ".txt", ".dat")


class Part(msgspec.Struct, frozen=True, tag=True):
    """The records of a file that begin in a range of its bytes, or of its row groups."""

    source: str
    """Empty for a file of the log's messages."""
    path: str
    kind: str
    constants: dict[str, str | None] = {}
    """Fields that Hive's partition folders give, as in `country=NO/`."""
    start: int = 0
    stop: int | None = None
    copy: str = ""
    """Where a task finds the file, if it cannot reach `path`."""
    upstream: str = ""


def unzipped(path: str) -> PurePath:
    return PurePath(path[:-3] if _is_gzip(path) else path)


def kind_of(path: str) -> str:
    suffix = PurePath(re.sub(r"\.\d+$", "", unzipped(path).name)).suffix.lower()  # as in a.jsonl.1
    if suffix in KINDS:
        return KINDS[suffix]
    if suffix not in UNTELLING:
        raise InputError(f"{path}: a snapshot file ends in {', '.join(KINDS)}, and then maybe .gz")
    with open_part(Part("", path, "")) as file:  # Hive's parts have no ending
        start = file.read(4)
    return MAGIC.get(start, "jsonl" if start[:1] == b"{" else "delimited")


def split(whole: Part, length: int, size: int) -> list[Part]:
    """In gzip, or in CSV with quoted line breaks, a record's start cannot be found."""
    if whole.kind == "parquet":
        from tidemill.connectors.files.parquet import row_groups

        with open_part(whole) as file:
            ranges = list(row_groups(file, size))
    elif whole.kind in ("jsonl", "lines") and not _is_gzip(whole.path):
        ranges = [(start, start + size) for start in range(0, length, size)]
    else:
        return [whole]
    return [msgspec.structs.replace(whole, start=start, stop=stop) for start, stop in ranges]


@contextmanager
def open_part(part: Part) -> Iterator[IO[bytes]]:
    try:
        with (
            open_file(part.copy or part.path) as stored,
            cast(IO[bytes], gzip.open(stored)) if _is_gzip(part.path) else stored as file,
        ):
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{part.path}: {without_tokens(error)}") from None


@contextmanager
def read_part(source: SourceSchema, part: Part) -> Iterator[FileReader]:
    """Open a part's raw records. An InputError in the block gains the file and the line."""
    fields = [field for field in source.declared if field not in part.constants]
    with open_part(part) as file:
        reader: FileReader
        if part.kind == "parquet":
            from tidemill.connectors.files.parquet import Parquet

            reader = Parquet(file, source, fields, part.start, part.stop)
        elif part.kind == "avro":
            from tidemill.connectors.files.avro import Avro

            reader = Avro(file, fields)
        elif part.kind == "jsonl":
            reader = JsonLines(file, fields, part.start, part.stop)
        elif part.kind == "lines":
            reader = TextLines(file, source, part.start, part.stop)
        elif unzipped(part.path).name.endswith(ENDINGS["csv"]):
            reader = ExportedCsv(file, fields)
        else:
            reader = Delimited(file, source, fields, bool(SPARKS_PART.search(part.path)))
        reader.aliases = source.aliases
        try:
            yield reader
        except InputError as error:
            raise InputError(f"{place(part, reader)}: {error}") from None


def place(part: Part, reader: FileReader) -> str:
    return f"{part.path}:{line}" if (line := reader.line()) else part.path


def _is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")
