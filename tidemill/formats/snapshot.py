"""A snapshot folder: which files hold each source, and the records in them."""

import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import msgspec

from tidemill.errors import InputError, unknown
from tidemill.formats.delimited import Delimited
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


class Snapshot:
    def __init__(self, job: Job, folder: str) -> None:
        self._job = job
        self._folder = Path(folder).resolve()
        if not self._folder.is_dir():
            raise InputError(f"{folder}: expected a folder with a file for each source")
        self.files: dict[str, list[Path]] = {}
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
            if not (file := self._folder / "_as_of").exists():
                raise InputError(
                    f"{self._folder} has no _as_of: give --as-of the log position of the first "
                    "change that the snapshot lacks, or 0 if it comes before every change"
                )
            as_of = file.read_text(encoding="utf-8-sig", errors="replace")
        return parse_position(as_of, self._job.versions)

    def manifest(self) -> dict[str, int]:
        """Return the number of rows that each source should have, as far as the folder says."""
        if not (file := self._folder / "_counts.json").exists():
            return {}
        try:
            return msgspec.json.decode(file.read_bytes(), type=dict[str, int])
        except msgspec.DecodeError as error:
            raise InputError(f'{file}: expected {{"SOURCE": ROWS, ...}}: {error}') from None

    def signature(self) -> list[Any]:
        """Changes whenever a file does."""
        paths = [path for paths in self.files.values() for path in paths]
        return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

    def parts(self, size: int) -> Iterator[Part]:
        for source, paths in self.files.items():
            for path in paths:
                # In gzip, or in CSV with quoted line breaks, a record's start cannot be found.
                if _kind(path) == "jsonl" and not _is_gzip(path):
                    for start in range(0, path.stat().st_size, size):
                        yield Part(source, str(path), start, start + size)
                else:
                    yield Part(source, str(path))

    def _find(self, source: Source) -> list[Path]:
        names = {
            source.name.lower(),
            source.upstream.lower(),
            source.upstream.lower().split(".")[-1],
        }
        entries = _visible(self._folder.iterdir())
        found = [entry for entry in entries if _stem(entry).lower() in names]
        if not found:
            raise InputError(f"{self._folder}: {unknown('file', source.name, map(_stem, entries))}")
        if len(found) > 1:
            raise InputError(f"{' and '.join(map(str, found))} both hold {source.name}; keep one")
        if found[0].is_file():
            return found
        return [path for path in _visible(found[0].rglob("*"), found[0]) if path.is_file()]


@contextmanager
def read_part(source: Source, part: Part) -> Iterator[JsonLines | Delimited]:
    """Open a part's raw records. An InputError in the block gains the file and the line."""
    path = Path(part.path)
    kind = _kind(path)
    try:
        with cast(IO[bytes], gzip.open(path) if _is_gzip(path) else path.open("rb")) as file:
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


def _check_fields(source: Source, paths: list[Path]) -> None:
    """Writers of JSON may leave nulls out, but a field that no record has is a mistake."""
    seen: set[str] = set()
    for path in paths:
        with read_part(source, Part(source.name, str(path))) as records:
            for raw in records:
                seen |= raw.keys()
                if seen >= source.types.keys():
                    return
    if seen:
        missing = next(field for field in source.types if field not in seen)
        raise InputError(f"{paths[0]}: {unknown('field', missing, seen)}")


def _visible(paths: Iterable[Path], folder: Path | None = None) -> list[Path]:
    """Leave out `_SUCCESS`, `.crc` files and the like."""
    return sorted(
        path
        for path in paths
        if not any(part[0] in "._" for part in path.relative_to(folder or path.parent).parts)
    )


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else (path.with_suffix("") if _is_gzip(path) else path).stem


def _kind(path: Path) -> str:
    suffix = (path.with_suffix("") if _is_gzip(path) else path).suffix.lower()
    if suffix not in KINDS:
        raise InputError(f"{path}: a snapshot file ends in {', '.join(KINDS)}, and then maybe .gz")
    return KINDS[suffix]
