"""Turn a message of any format into changes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tidemill.formats import canal, debezium, maxwell
from tidemill.formats.json import read_json
from tidemill.formats.lines import read_line
from tidemill.formats.message import Message, Row, RowChange
from tidemill.model import change
from tidemill.model.change import Change, Position, parse_position, version
from tidemill.model.errors import InputError, unknown
from tidemill.model.job import Job
from tidemill.model.limits import MAX_IGNORED, MAX_RECORD_BYTES
from tidemill.model.schemas import SourceSchema

FORMATS = {"debezium": debezium, "canal": canal, "maxwell": maxwell}
MAX_KNOWN_TABLES = 10_000
FULL_ROWS = "binlog_row_image=FULL on MySQL, or REPLICA IDENTITY FULL on PostgreSQL"


class WrongFormat(InputError):
    """Every message would fail alike, so this is never a dead letter."""


class Decoder:
    """Matches messages with the job's sources, and gives each change its key and version."""

    def __init__(self, job: Job, format: str, epoch: int) -> None:
        self._position_kind, self._format, self._epoch = job.position_kind, format, epoch
        self._sources: dict[str, list[SourceSchema]] = {}
        self._job = job
        self._named: dict[tuple[str, ...], list[SourceSchema]] = {}
        for source in job.captured.values():
            self._sources.setdefault(source.upstream.lower(), []).append(source)
        self._known_tables: dict[tuple[Any, ...], list[SourceSchema]] = {}
        self.ignored: set[str] = set()
        """Columns that changes had, and the job does not declare."""
        self.other_tables: set[str] = set()

    def event_sources(self, origin: tuple[str, ...]) -> list[SourceSchema]:
        """Return the sources whose events come under these names. With none, they are changes."""
        if origin not in self._named:
            fed = [source for source in self._job.events.values() if not source.options.poll]
            named = ([s for s in fed if name.lower() in _names(s)] for name in origin)
            found = next(filter(None, named), [])
            if not (found or self._job.captured):
                if len(fed) != 1:
                    names = [source.upstream for source in fed]
                    raise WrongFormat(unknown("source of events", (*origin, "")[0], names))
                found = fed
            self._named[origin] = found
        return self._named[origin]

    def events(self, sources: list[SourceSchema], message: Message) -> list[Change]:
        changes = []
        for source in sources if message.data != b"null" else ():
            raw = read_line(source, message.data)
            if not raw.keys() <= source.types.keys():
                self._ignore(source, raw)
            changes.append(change.event(source, raw, self._epoch, message.place, message.time_ms))
        return changes

    def decode(self, message: Message | RowChange) -> list[tuple[RowChange, list[Change]]]:
        """Return each row change of a source, with its changes. A heartbeat or DDL has none."""
        if isinstance(message, RowChange):
            return self._convert(message, Message(b"", message.place))
        if (document := read_json(message.data)) is None:
            return []
        if not isinstance(document, dict):
            raise InputError(f"expected a {self._format} message, which is a JSON object")
        if not FORMATS[self._format].recognises(document):
            for name, other in FORMATS.items():
                if other.recognises(document):
                    raise WrongFormat(f"this is not {self._format}'s format; try --format {name}")
            events = " or ".join(source.upstream for source in self._job.events.values())
            hint = f"; events come in a file or topic named {events}" * bool(events)
            raise InputError(f"this is not a {self._format} message, with its envelope{hint}")
        return [
            (given, self._changes(source, given, message))
            for given in FORMATS[self._format].parse(document)
            for source in self._sources_of(given)
        ]

    def _convert(self, given: RowChange, message: Message) -> list[tuple[RowChange, list[Change]]]:
        """Return the changes of each source that mirrors this row's table."""
        return [(given, self._changes(each, given, message)) for each in self._sources_of(given)]

    def _sources_of(self, given: RowChange) -> list[SourceSchema]:
        try:
            return self._known_tables[given.table, given.databases]
        except (KeyError, TypeError):
            pass
        names = {given.table, *(f"{each}.{given.table}" for each in given.databases)}
        sources = [source for name in names for source in self._sources.get(name.lower(), ())]
        if not sources and len(self.other_tables) < MAX_IGNORED:
            self.other_tables.add(given.table[:64])
        if len(self._known_tables) < MAX_KNOWN_TABLES:
            with suppress(TypeError):
                self._known_tables[given.table, given.databases] = sources
        return sources

    def _changes(self, source: SourceSchema, given: RowChange, message: Message) -> list[Change]:
        position, place = self._position(given, message), message.place
        # A row of the tool's own snapshot comes before a change at its position.
        run = change.TOOLS_SNAPSHOT if given.op == "read" else change.AFTER_EVERY_RUN
        at = version(self._epoch, position, run)
        if given.op == "truncate":
            return [Change(source.name, change.EVERY_KEY, at, change.TOMBSTONE, place)]
        if (row := given.before if given.op == "delete" else given.after) is None:
            raise InputError(f"the {given.op} lacks its row")
        if given.op != "delete" and (new := self._plain(source, given, row, at, place)):
            return [new]
        old_key = {
            f: v for f in source.key.fields if (v := (given.before or {}).get(f)) is not None
        }
        spell = given.spell or (lambda source, row: row)
        if given.op == "delete":
            return [change.delete(source, spell(source, old_key), at, place)]
        row = self._known(source, given, old_key | row)
        make = change.upsert if len(row) == len(source.types) else change.patch
        new = make(source, spell(source, row), at, place)
        if given.op == "update" and old_key:
            key = {field: row.get(field) for field in source.key.fields} | old_key
            if (old := change.delete(source, spell(source, key), at, place)).key != new.key:
                if make is change.patch:
                    raise InputError(f"the key changes, but fields are left out: set {FULL_ROWS}")
                return [new, old]
        return [new]

    def _plain(
        self, source: SourceSchema, given: RowChange, row: Row, at: bytes, place: str
    ) -> Change | None:
        """The short way, for a whole row that keeps its key and needs no converting."""
        if not (given.is_plain and row.keys() >= source.types.keys()):
            return None
        before, value = given.before or row, source.pack_plain(row)
        if not value or len(value) > MAX_RECORD_BYTES or debezium.may_be_unavailable(value):
            return None
        for field in source.key.fields:
            if before.get(field) != row[field]:
                return None
        if len(row) > len(source.types):
            self._ignore(source, row)
        return Change(source.name, source.key.of(row), at, value, place)

    def _ignore(self, source: SourceSchema, row: Mapping[str, Any]) -> None:
        if len(self.ignored) < MAX_IGNORED:
            others = row.keys() - source.types.keys()
            self.ignored |= {f"{source.name}.{name[:64]}" for name in others}

    def _known(self, source: SourceSchema, given: RowChange, row: Row) -> Row:
        """Return the declared fields whose values the row change tells."""
        if row.keys() != source.types.keys():
            self._ignore(source, row)
            only_key = (given.before or {}).keys() <= set(source.key.fields)
            for field in source.types:
                if field not in row and not (
                    given.op == "update" and given.is_minimal and only_key
                ):
                    raise InputError(
                        f"the change lacks {source.name}.{field}. If the column has gone, take it "
                        f"out of the job; if not, set {FULL_ROWS}"
                    )
        known = {field: row[field] for field in source.types if field in row}
        for field in [field for field, value in known.items() if debezium.is_unavailable(value)]:
            known[field] = (given.before or {}).get(field)
            if known[field] is None or debezium.is_unavailable(known[field]):
                del known[field]
        return known

    def _position(self, given: RowChange, message: Message) -> Position:
        if given.position is not None:
            return parse_position(given.position, self._position_kind)
        try:
            if self._position_kind == "time":
                return _whole(given.time_ms), message.offset * bool(given.time_ms), given.row
            if self._position_kind == "lsn":
                return 0, _whole(given.lsn), 0
            return _whole(given.file.rpartition(".")[2]), _whole(given.offset), given.row
        except (AttributeError, ValueError):
            problem = f"the change has no {self._position_kind} position"
        kind = "lsn" if given.lsn else "binlog" if given.file else "time"
        if self._position_kind in ("time", kind) or (self._format == "debezium" and kind == "time"):
            raise InputError(problem)
        remedy = f"set `versions: {kind}` in the job"
        hint = ", or output_binlog_position=true in Maxwell" * (self._format == "maxwell")
        raise WrongFormat(f"{problem}: {remedy}{hint}")


def _names(source: SourceSchema) -> set[str]:
    return {source.name.lower(), source.upstream.lower()}


def _whole(value: Any) -> int:
    if not isinstance(value, int | str):
        raise ValueError
    return int(value)
