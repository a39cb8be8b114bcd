"""Turn a message of any format into changes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tidemill.formats import canal, debezium, maxwell
from tidemill.formats.json import read_json
from tidemill.formats.lines import read_line, respelled
from tidemill.formats.message import Message, Row, RowChange, Unfollowable
from tidemill.model import change, history
from tidemill.model.cascades import cascades
from tidemill.model.change import Change, Position, parse_position
from tidemill.model.errors import InputError, unknown
from tidemill.model.job import Job
from tidemill.model.limits import MAX_IGNORED, MAX_RECORD_BYTES
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import to_ms
from tidemill.model.upstreams import Upstream

FORMATS = {"debezium": debezium, "canal": canal, "maxwell": maxwell}
MAX_KNOWN_TABLES = 10_000
FULL_ROWS = "binlog_row_image=FULL on MySQL, or REPLICA IDENTITY FULL on PostgreSQL"
LOWEST = 0, 0, 0


class Decoder:
    """Matches one upstream's messages with sources, and gives each change its key and version."""

    def __init__(
        self,
        job: Job,
        format: str,
        upstream: Upstream,
        check_table: Callable[[RowChange, list[SourceSchema]], None] = lambda *first: None,
    ) -> None:
        self._job, self._format, self._upstream = job, format, upstream
        self._check_table, self._captured = check_table, job.captured_by(upstream.name)
        self._named: dict[tuple[str, ...], list[SourceSchema]] = {}
        self._known_tables: dict[tuple[Any, ...], list[SourceSchema]] = {}
        self.foreign_keys = list(job.foreign_keys)
        self.parents: dict[str, SourceSchema] = {}
        """Tables that are no sources, and matter only for what they cascade to."""
        self.snapshots: dict[str, Position] = {}
        """The position of each source's."""
        self.notes: set[str] = set()
        """For the summary: `ignored:` columns, `absent:` fields and `other:` tables."""

    def event_sources(self, origin: tuple[str, ...]) -> list[SourceSchema]:
        """Return the sources whose events come under these names. With none, they are changes."""
        if origin not in self._named:
            fed = [source for source in self._job.events.values() if not source.options.poll]
            named = ([s for s in fed if name.lower() in _names(s)] for name in origin)
            found = next(filter(None, named), [])
            if not (found or self._captured):
                if len(fed) != 1:
                    names = [source.upstream for source in fed]
                    raise Unfollowable(unknown("source of events", (*origin, "")[0], names))
                found = fed
            self._named[origin] = found
        return self._named[origin]

    def events(self, sources: list[SourceSchema], message: Message) -> list[Change]:
        changes = []
        for source in sources if message.data != b"null" else ():
            raw = read_line(source, message.data)
            if not raw.keys() <= source.types.keys():
                self._ignore(source, raw)
            changes.append(
                change.event(source, raw, self._job.epoch, message.place, message.time_ms)
            )
        return changes

    def decode(self, message: Message | RowChange) -> list[tuple[RowChange, list[Change]]]:
        """Return each row change of a source, with its changes. A heartbeat or DDL has none."""
        if isinstance(message, RowChange):
            parsed, message = [message], Message(b"", message.place)
        else:
            parsed = self._parse(message)
        return [
            (given, made)
            for given in parsed
            for source in self._sources_of(given)
            if (made := self._changes(source, given, message))
        ]

    def _parse(self, message: Message) -> list[RowChange]:
        if (document := read_json(message.data)) is None:
            is_keyed = message.key and self._format == "debezium"
            return debezium.tombstone(read_json(message.key), message.origin) if is_keyed else []
        if not isinstance(document, dict):
            raise InputError(f"expected a {self._format} message, which is a JSON object")
        if FORMATS[self._format].recognises(document):
            return list(FORMATS[self._format].parse(document, message.origin))
        for name, other in FORMATS.items():
            if other.recognises(document):
                raise Unfollowable(f"this is not {self._format}'s format; try --format {name}")
        if "record-type" in str(document.get("metadata")):
            raise Unfollowable("this is a message of AWS DMS, which Tidemill cannot read")
        events = " or ".join(source.upstream for source in self._job.events.values())
        hint = f"; events come in a file or topic named {events}" * bool(events)
        hint += f"; a flattened one needs {debezium.FLAT_FIELDS}" * (self._format == "debezium")
        raise InputError(f"this is not a {self._format} message, with its envelope{hint}")

    def _sources_of(self, given: RowChange) -> list[SourceSchema]:
        if given.source:
            known = self._job.captured.get(given.source) or self.parents.get(given.source)
            return [known] if known else []
        try:
            return self._known_tables[given.table, given.databases]
        except (KeyError, TypeError):
            pass
        sources = [each for each in self._captured if each.name_for(given.table, given.databases)]
        self._check_table(given, sources)
        if not sources:
            self._note(f"other:{given.table[:64]}")
        if len(self._known_tables) < MAX_KNOWN_TABLES:
            with suppress(TypeError):
                self._known_tables[given.table, given.databases] = sources
        return sources

    def _changes(self, source: SourceSchema, given: RowChange, message: Message) -> list[Change]:
        position = self._position(given, message)
        snapshot = self.snapshots.get(source.name, LOWEST)
        if position == LOWEST < snapshot and given.op == "read":
            return []  # the dump has loaded that row, or knows it to be gone
        # A row of the tool's own snapshot comes before a change at its position.
        run = change.TOOLS_SNAPSHOT if given.op == "read" else change.AFTER_EVERY_RUN
        try:
            made = self._of_row(
                source, given, self._upstream.version(source, position, run), message.place
            )
        except InputError:
            if position < snapshot and not given.is_tombstone:
                return []  # as from before a column was added. It would be dropped anyway
            raise
        if self.foreign_keys and given.cascades:
            following = self._cascades(source, given, position, made)
        else:
            following = []
        if source.name in self._job.histories and given.op != "truncate":
            made = self._dated(source, given, message, made)
        if source.gathers_tables and given.op != "truncate" and not given.is_tombstone:
            shard = _shard(given)
            made = [replace(each, value=change.from_shard(each.value, shard)) for each in made]
        return following if source.name in self.parents else made + following

    def _dated(
        self, source: SourceSchema, given: RowChange, message: Message, made: list[Change]
    ) -> list[Change]:
        """Add what a history needs: the time of a delete, and the row as it was before.

        Where the archive begins, that is the only trace of the version that a change replaced.
        """
        time = given.time_ms if type(given.time_ms) is int else message.time_ms or None
        if time is None and not made[-1].value:
            raise InputError(f"{source.name} keeps `history`, so a delete needs its time, as ts_ms")
        for each in made:
            history.check(source, each)
        before = b""
        with suppress(InputError):
            before = self._before(source, given)
        return [replace(each, time_ms=time, before=before) for each in made]

    def _before(self, source: SourceSchema, given: RowChange) -> bytes:
        """Return the record that a change replaced, or nothing unless it tells all of that."""
        row = respelled(source, given.before or {})
        if any(f not in row or debezium.is_unavailable(row[f]) for f in source.types):
            return b""
        known = {field: row[field] for field in source.types}
        _, value = change.keyed(source, given.spell(source, known) if given.spell else known)
        time = source.unpack(value)[source.options.time or ""]
        # Where PostgreSQL logs only the key, Debezium fills columns that are NOT NULL with zeros.
        return b"" if time is None or (given.lsn and not to_ms(time)) else value

    def _cascades(
        self, source: SourceSchema, given: RowChange, at: Position, made: list[Change]
    ) -> list[Change]:
        if made[-1].value or not made[-1].key:
            return []
        new = source.key.decode(made[0].key) if len(made) > 1 else None
        if given.new_key:
            new = tuple(respelled(source, given.new_key).get(f) for f in source.key.fields)
        old, keys = source.key.decode(made[-1].key), self.foreign_keys
        shard, sources = _shard(given), self._job.sources
        for key in keys if source.gathers_tables else ():
            if (
                key.parent == source.name
                and sources[key.child].gathers_tables
                and not key.child_shard
            ):
                raise Unfollowable(
                    f"a row of {shard} has gone, and the message cannot say which table of "
                    f"{key.child} that cascades to: stream from mysql://, which knows"
                )
        return list(cascades(sources, keys, self._upstream, at, source.name, old, new, shard))

    def _of_row(
        self, source: SourceSchema, given: RowChange, at: bytes, place: str
    ) -> list[Change]:
        """Return one change, or for a new key that one and then the delete of the old."""
        if given.op == "truncate":
            return [Change(source.name, change.EVERY_KEY, at, change.TOMBSTONE, place)]
        if (row := given.before if given.op == "delete" else given.after) is None:
            raise InputError(f"the {given.op} lacks its row")
        if given.op != "delete" and (new := self._plain(source, given, row, at, place)):
            return [new]
        before = respelled(source, given.before or {})
        old_key = {f: v for f in source.key.fields if (v := before.get(f)) is not None}
        spell = given.spell or (lambda source, row: row)
        if given.op == "delete":
            return [change.delete(source, spell(source, old_key), at, place)]
        row = {**old_key, **respelled(source, row)}
        known = self._absent(source, given, before, row)
        known |= spell(source, self._known(source, before, row))
        make = change.upsert if len(known) == len(source.types) else change.patch
        new = make(source, known, at, place)
        if given.op == "update" and old_key:
            key = {**known, **spell(source, old_key)}
            if (old := change.delete(source, key, at, place)).key != new.key:
                if make is change.patch:
                    raise InputError(f"the key changes, but fields are left out: set {FULL_ROWS}")
                return [new, old]
        return [new]

    def _plain(
        self, source: SourceSchema, given: RowChange, row: Row, at: bytes, place: str
    ) -> Change | None:
        """The short way, for a whole row that keeps its key and has no value in an encoding."""
        is_whole = given.is_plain and row.keys() >= source.types.keys()
        if not is_whole or source.options.encodings or source.aliases:
            return None
        before = given.before or row
        for field in source.key.fields:
            if before.get(field) != row[field]:
                return None
        if not given.spell:
            key, value = change.keyed(source, row)
        elif (packed := source.pack_plain(row)) and len(packed) <= MAX_RECORD_BYTES:
            key, value = source.key.of(row), packed
        else:
            return None
        if debezium.may_be_unavailable(value):
            return None
        if len(row) > len(source.types):
            self._ignore(source, row)
        return Change(source.name, key, at, value, place)

    def _note(self, note: str) -> None:
        if len(self.notes) < 3 * MAX_IGNORED:
            self.notes.add(note)

    def _ignore(self, source: SourceSchema, row: Mapping[str, Any]) -> None:
        for name in row.keys() - source.types.keys():
            self._note(f"ignored:{source.name}.{name[:64]}")

    def _known(self, source: SourceSchema, before: Mapping[str, Any], row: Row) -> Row:
        """Return the declared fields whose values the row tells."""
        self._ignore(source, row)
        known = {field: row[field] for field in source.types if field in row}
        for field in [field for field, value in known.items() if debezium.is_unavailable(value)]:
            known[field] = before.get(field)
            if known[field] is None or debezium.is_unavailable(known[field]):
                del known[field]
        return known

    def _absent(
        self, source: SourceSchema, given: RowChange, before: Mapping[str, Any], row: Row
    ) -> Row:
        """Return values for the fields that a row lacks, unless they keep those that they had."""
        values, defaults = {}, source.options.defaults
        is_patch = (
            given.op == "update" and given.is_minimal and before.keys() <= {*source.key.fields}
        )
        for field in (field for field in source.types if field not in row and not is_patch):
            if field in defaults:
                values[field] = defaults[field]
            elif given.lacks_nulls and (given.op != "update" or field in before):
                values[field] = None
                self._note(f"absent:{source.name}.{field}")
            else:
                raise InputError(
                    f"the change lacks {source.name}.{field}. If the column has gone, take it out "
                    "of the job. If it was added later, or nulls are left out, give its value in "
                    f"the source's `defaults`. If neither, set {FULL_ROWS}"
                )
        return values

    def _position(self, given: RowChange, message: Message) -> Position:
        ours = self._upstream.kind
        if given.position is not None:
            return parse_position(given.position, ours)
        try:
            if ours == "time":
                return _whole(given.time_ms), message.offset * bool(given.time_ms), given.row
            if ours == "lsn":
                return 0, _whole(given.lsn), 0
            return _whole(given.file.rpartition(".")[2]), _whole(given.offset), given.row
        except (AttributeError, ValueError):
            problem = f"the change has no {ours} position"
        kind = "lsn" if given.lsn else "binlog" if given.file else "time"
        if given.is_tombstone or (given.op == "read" and kind == "time" and not given.connector):
            return LOWEST  # as in an incremental snapshot. Any change must beat it
        if given.connector:
            raise Unfollowable(
                f"{given.connector}'s positions cannot be compared: set `versions: time` "
                f"{self._upstream.where}, if a row's changes share a partition"
            )
        if ours in ("time", kind) or (self._format == "debezium" and kind == "time"):
            hint = f"; a flattened one needs {debezium.FLAT_FIELDS}" * (not any(given.databases))
            raise InputError(problem + hint)
        remedy = f"set `versions: {kind}` {self._upstream.where}"
        hint = ", or output_binlog_position=true in Maxwell" * (self._format == "maxwell")
        raise Unfollowable(f"{problem}: {remedy}{hint}")


def shard_name(database: object, table: str) -> str:
    """For PostgreSQL, the database is the schema."""
    return f"{database}.{table}".lower()


def _shard(given: RowChange) -> str:
    return shard_name(next(filter(None, given.databases[::-1]), ""), given.table)


def _names(source: SourceSchema) -> set[str]:
    return {source.name.lower(), source.upstream.lower()}


def _whole(value: Any) -> int:
    if type(value) is not int and not isinstance(value, int | str):
        raise ValueError
    return int(value)
