"""A snapshot folder, and which of its files hold each source."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import msgspec

from tidemill.connectors.files.parts import Part, kind_of, read_part, split, unzipped
from tidemill.connectors.files.paths import Entry, entries, is_url, open_file
from tidemill.connectors.files.webhdfs import without_tokens
from tidemill.core.source import Source
from tidemill.formats.json import encode_json
from tidemill.formats.lines import is_text, stems
from tidemill.model.change import Position, parse_position
from tidemill.model.errors import InputError, unknown
from tidemill.model.job import Job
from tidemill.model.schemas import SourceSchema

ROWS_PER_REPORT = 10_000
CHANGES = "_changes"
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Folder:
    def __init__(self, location: str) -> None:
        self.path = location.rstrip("/") if is_url(location) else str(Path(location).resolve())
        try:
            self._entries = {entry.name: entry for entry in entries(self.path)}
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{location}: expected a folder with a file for each source") from None
        except OSError as error:
            raise InputError(f"{location}: {without_tokens(error)}") from None

    def tables(self) -> list[tuple[str, Entry]]:
        return [
            (entry.name if entry.is_folder else unzipped(entry.name).stem, entry)
            for entry in self._entries.values()
            if _is_visible(entry)
        ]

    def named(self, stem: str) -> list[Entry]:
        return [entry for name, entry in self._entries.items() if name.partition(".")[0] == stem]

    def read(self, name: str) -> bytes | None:
        if name not in self._entries:
            return None
        with open_file(self._entries[name].path) as file:
            return file.read(1 << 20)


class Snapshot:
    """The files of one upstream's sources, and by default those of the events too."""

    def __init__(
        self,
        job: Job,
        location: str,
        upstream: str = "",
        has_events: bool = True,
        only: Collection[str] = (),
        has_changes: bool = False,
    ) -> None:
        self._job, self._upstream, self._folder = job, job.upstreams[upstream], Folder(location)
        self.files: list[tuple[Part, Entry]] = []
        self.changes: list[tuple[Part, Entry]] = []
        """The archive of the log, if some source keeps history."""
        problems = []
        events = [each for each in job.events.values() if has_events and not each.options.poll]
        for source in *_captured(job, upstream, only), *events:
            try:
                files = [each for top in self._find(source) for each in source_files(source, top)]
                _check_fields(source, [part for part, _ in files])
                self.files += files
            except InputError as error:
                problems.append(str(error))
        if any(source.options.history for source in _captured(job, upstream, only)):
            found = [entry for top in self._folder.named(CHANGES) for entry in walk(top)]
            self.changes = [(Part("", entry.path, CHANGES), entry) for entry in found]
            if has_changes and not self._folder.named(CHANGES):
                problems.append(
                    f"{self._folder.path} has no {CHANGES}, from which a `history` is rebuilt: put "
                    "the log's messages in a folder of that name, or leave it empty to begin now"
                )
        if problems:
            raise InputError("\n".join(problems))

    def given_position(self, as_of: str | None) -> Position | None:
        if as_of is None and (note := self._folder.read("_as_of")) is not None:
            as_of = note.decode("utf-8-sig", errors="replace")
        if as_of is None:
            return None
        position = parse_position(as_of, self._upstream.kind)
        if self._upstream.kind == "time" and position[0]:
            # Changes carry whole seconds, so the snapshot may lack any from its own second.
            return position[0] // 1000 * 1000, 0, 0
        return position

    def position(self, as_of: str | None) -> Position:
        if not self._job.captured_by(self._upstream.name):
            return 0, 0, 0
        if (position := self.given_position(as_of)) is None:
            raise InputError(
                f"{self._folder.path} has no _as_of: give --as-of the log position of the first "
                "change that the snapshot lacks, or 0 if it comes before every change"
            )
        return position

    def manifest(self) -> dict[str, int]:
        """Return the number of rows that each source should have, as far as the folder says."""
        counted, sources = self._counted(), self._job.inputs.values()
        renamed = {s.name: counted[s.upstream] for s in sources if s.upstream in counted}
        return renamed | counted

    def _counted(self) -> dict[str, int]:
        try:
            return msgspec.json.decode(
                self._folder.read("_counts.json") or b"{}", type=dict[str, int]
            )
        except msgspec.DecodeError as error:
            raise InputError(f'_counts.json: expected {{"SOURCE": ROWS, ...}}: {error}') from None

    def entries(self) -> list[Entry]:
        return sorted({entry for _, entry in (*self.files, *self.changes)})

    def parts(self, size: int, copies: Mapping[str, str]) -> Iterator[Part]:
        for whole, entry in *self.files, *self.changes:
            for part in split(whole, entry.size, size):
                yield msgspec.structs.replace(
                    part, copy=copies.get(part.path, ""), upstream=self._upstream.name
                )

    def _find(self, source: SourceSchema) -> list[Entry]:
        upstream, tables = source.upstream.lower(), self._folder.tables()
        names = {source.name.lower(), upstream, upstream.rpartition(".")[2]}
        patterns = [name.lower().rpartition(".")[2] for name in source.tables]
        tables = [each for each in tables if not each[1].name.endswith(".sql")]  # mysqldump's
        found = [entry for name, entry in tables if name.lower() in names]
        if source.gathers_tables:
            bare = ((name.lower().rpartition(".")[2], entry) for name, entry in tables)
            shards = (e for name, e in bare if any(fnmatchcase(name, each) for each in patterns))
            found = list(dict.fromkeys([*found, *shards]))
        if source.is_event:  # whose logs are rotated
            others = {each.upstream.lower() for each in self._job.inputs.values()} - names
            named = ((entry, set(stems(entry.name.lower()))) for _, entry in tables)
            found += [e for e, its in named if its & names and not its & others and e not in found]
        if not found and names & {name.lower() for name in self._counted()}:
            parts = [entry for name, entry in tables if name.startswith("part-")]
            if parts and len(parts) == len(tables):  # as `export` writes one table
                return parts
        if not found:
            raise InputError(f"{self._folder.path}: {unknown('file', source.name, dict(tables))}")
        if len(found) > 1 and not (source.is_event or source.gathers_tables):
            raise InputError(
                f"{' and '.join(e.path for e in found)} both hold {source.name}; keep one"
            )
        return found


def write_snapshot(
    job: Job, source: Source, folder: Path, only: Collection[str] = ()
) -> Iterator[Counter[str]]:
    """Copy a connector's snapshot into a folder, yielding the figures so far now and then."""
    sources = {each.name: each for each in _captured(job, source.input.upstream, only)}
    counts = dict.fromkeys(sources, 0)
    with source.snapshot() as position:
        (folder / "_as_of").write_text(str(position))
        for name, schema in sources.items():
            with (folder / f"{name}.jsonl").open("wb") as file:
                for row in source.rows(schema):
                    counts[name] += 1
                    file.write(encode_json(row) + b"\n")
                    if counts[name] % ROWS_PER_REPORT == 1:
                        yield Counter(copied=sum(counts.values()))
    (folder / "_counts.json").write_bytes(msgspec.json.encode(counts))


def walk(entry: Entry) -> Iterator[Entry]:
    if entry.is_folder:
        for inner in filter(_is_visible, entries(entry.path)):
            yield from walk(inner)
    else:
        yield entry


def source_files(source: SourceSchema, top: Entry) -> Iterator[tuple[Part, Entry]]:
    fields = {field.lower(): field for field in source.types}
    for entry in walk(top):
        folders = (name.partition("=") for name in entry.path[len(top.path) :].split("/")[:-1])
        constants = {
            fields[name.lower()]: None if value == HIVE_NULL else unquote(value)
            for name, is_partition, value in folders
            if is_partition and name.lower() in fields
        }
        kind = "lines" if is_text(source) else kind_of(entry.path)
        yield Part(source.name, entry.path, kind, constants), entry


def _captured(job: Job, upstream: str, only: Collection[str]) -> list[SourceSchema]:
    return [source for source in job.captured_by(upstream) if not only or source.name in only]


def _check_fields(source: SourceSchema, files: list[Part]) -> None:
    """Writers of JSON may leave nulls out, but a field that no record has is a mistake."""
    seen, needed = set[str](), source.declared
    for file in files:
        with read_part(source, file) as records:
            for raw in records if file.kind in ("jsonl", "lines") else islice(records, 1):
                if isinstance(raw, dict):
                    seen |= raw.keys() | file.constants.keys()
                if seen.issuperset(needed):
                    return
    if seen:
        missing = next(field for field in needed if field not in seen)
        raise InputError(f"{files[0].path}: {unknown('field', missing, seen)}")


def _is_visible(entry: Entry) -> bool:
    """Leave out `_SUCCESS`, `.crc` files and the like."""
    return entry.name[:1] not in "._"
