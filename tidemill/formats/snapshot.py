"""A snapshot folder: which files hold each source, and the records in them."""

import gzip
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, cast

import msgspec

from tidemill.errors import InputError, unknown
from tidemill.formats.delimited import Delimited
from tidemill.formats.files import Entry, entries, is_url, open_file
from tidemill.formats.jsonl import JsonLines
from tidemill.job.model import Job, Source
from tidemill.protocol.change import Position, parse_position

KINDS = {".csv": "csv", ".json": "jsonl", ".jsonl": "jsonl", ".ndjson": "jsonl"}


class Part(msgspec.Struct, frozen=True):
    """The records of a file that begin in a range of its bytes."""

    source: str
    path: str
    start: int = 0
    stop: int | None = None
    copy: str = ""
    """Where a task finds the file, if it cannot reach `path`."""


class Snapshot:
    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._folder = folder.rstrip("/") if is_url(folder) else str(Path(folder).resolve())
        try:
            self._entries = {entry.name: entry for entry in entries(self._folder)}
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{folder}: expected a folder with a file for each source") from None
        except OSError as error:
            raise InputError(f"{folder}: {error}") from None
        self.files: dict[str, list[Entry]] = {}
        problems = []
        for source in job.sources.values():
            try:
                self.files[source.name] = self._find(source)
                _check_fields(source, self.files[source.name])
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise InputError("\n".join(problems))

    def position(self, as_of: str | None) -> Position:
        if as_of is None:
            if (note := self._read("_as_of")) is None:
                raise InputError(
                    f"{self._folder} has no _as_of: give --as-of the log position of the first "
                    "change that the snapshot lacks, or 0 if it comes before every change"
                )
            as_of = note.decode("utf-8-sig", errors="replace")
        return parse_position(as_of, self._job.versions)

    def manifest(self) -> dict[str, int]:
        """Return the number of rows that each source should have, as far as the folder says."""
        try:
            return msgspec.json.decode(self._read("_counts.json") or b"{}", type=dict[str, int])
        except msgspec.DecodeError as error:
            raise InputError(f'_counts.json: expected {{"SOURCE": ROWS, ...}}: {error}') from None

    def all_files(self) -> list[Entry]:
        return sorted({file for files in self.files.values() for file in files})

    def parts(self, size: int, copies: Mapping[str, str]) -> Iterator[Part]:
        for source, files in self.files.items():
            for path, _, length, _ in files:
                # In gzip, or in CSV with quoted line breaks, a record's start cannot be found.
                if _kind(path) == "jsonl" and not _is_gzip(path):
                    for start in range(0, length, size):
                        yield Part(source, path, start, start + size, copies.get(path, ""))
                else:
                    yield Part(source, path, copy=copies.get(path, ""))

    def _read(self, name: str) -> bytes | None:
        if name not in self._entries:
            return None
        with open_file(self._entries[name].path) as file:
            return file.read(1 << 20)

    def _find(self, source: Source) -> list[Entry]:
        names = {
            source.name.lower(),
            source.upstream.lower(),
            source.upstream.lower().split(".")[-1],
        }
        visible = _visible(self._entries.values())
        found = [entry for entry in visible if _stem(entry).lower() in names]
        if not found:
            raise InputError(f"{self._folder}: {unknown('file', source.name, map(_stem, visible))}")
        if len(found) > 1:
            raise InputError(
                f"{' and '.join(e.path for e in found)} both hold {source.name}; keep one"
            )
        return list(_walk(found[0]))


@contextmanager
def read_part(source: Source, part: Part) -> Iterator[JsonLines | Delimited]:
    """Open a part's raw records. An InputError in the block gains the file and the line."""
    path = part.path
    kind = _kind(path)
    try:
        with (
            open_file(part.copy or path) as stored,
            cast(IO[bytes], gzip.open(stored)) if _is_gzip(path) else stored as file,
        ):
            reader = (
                Delimited(file, source) if kind == "csv" else JsonLines(file, part.start, part.stop)
            )
            try:
                yield reader
            except InputError as error:
                line = reader.line()
                raise InputError(
                    f"{path}:{line}: {error}" if line else f"{path}: {error}"
                ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {error}") from None


def _check_fields(source: Source, files: list[Entry]) -> None:
    """Writers of JSON may leave nulls out, but a field that no record has is a mistake."""
    seen: set[str] = set()
    for file in files:
        with read_part(source, Part(source.name, file.path)) as records:
            for raw in records:
                seen |= raw.keys()
                if seen >= source.types.keys():
                    return
    if seen:
        missing = next(field for field in source.types if field not in seen)
        raise InputError(f"{files[0].path}: {unknown('field', missing, seen)}")


def _visible(found: Iterable[Entry]) -> list[Entry]:
    """Leave out `_SUCCESS`, `.crc` files and the like."""
    return [entry for entry in found if entry.name[:1] not in "._"]


def _walk(entry: Entry) -> Iterator[Entry]:
    if entry.is_folder:
        for inner in _visible(entries(entry.path)):
            yield from _walk(inner)
    else:
        yield entry


def _is_gzip(path: str) -> bool:
    return path.lower().endswith(".gz")


def _unzipped(path: str) -> PurePath:
    return PurePath(path[:-3] if _is_gzip(path) else path)


def _stem(entry: Entry) -> str:
    return entry.name if entry.is_folder else _unzipped(entry.name).stem


def _kind(path: str) -> str:
    suffix = _unzipped(path).suffix.lower()
    if suffix not in KINDS:
        raise InputError(f"{path}: a snapshot file ends in {', '.join(KINDS)}, and then maybe .gz")
    return KINDS[suffix]
