"""Sources and tables, and what tells their kinds apart."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec

from tidemill.model.errors import InputError
from tidemill.model.periods import Periods
from tidemill.model.records import Record, Schema, convert, pack
from tidemill.model.spec import Alerting, SourceSpec, Stored
from tidemill.model.times import to_ms
from tidemill.model.types import TYPES, Moments, Type, parse_type

EVENT_ID = "event_id"
"""The field that an event with no `id` of its own gets: a hash of its content."""
END, ALERT_ID = "end_ms", "alert_id"
"""The field of a window's end, in a variable or a rule, and that of an alert's id."""
ENTRIES = "entries"
"""The field of a `newest` or `top` table that lists a key's records."""
SINCE = "(since)"
"""The field of a past version that says from when it held, in microseconds."""


def history_of(name: str) -> str:
    """Name a source's past versions. No job file can spell that."""
    return f"{name}~history"


def timeline_of(total: str) -> str:
    return f"{total}~timeline"


def declared_name(name: str) -> str:
    """Undo either."""
    return name.partition("~")[0]


class SourceSchema(Schema):
    """A declared source, or a table that serves as one: its fields, key and options.

    Connectors and mirrors go by the names of its columns, in `stored`. Chains go by those of its
    fields, in `view`. Both are this very object, unless `from` renames some field.
    """

    def __init__(self, name: str, spec: SourceSpec, table: "Table | None" = None) -> None:
        self.is_event, self.is_table = not spec.key, table is not None
        self.is_history = SINCE in spec.fields
        self.declared = list(spec.fields)
        hashed = {EVENT_ID: "str"} if self.is_event and not spec.id else {}
        types = {n: _with_options(parse_type(t), spec) for n, t in (spec.fields | hashed).items()}
        super().__init__(table.types if table else types, _key(spec))
        self.name = name
        self.tables = spec.table or [name]
        """Its names upstream, or patterns of them."""
        self.upstream = self.tables[0]
        self.upstreams = spec.upstream or [""]
        """The names of the logs that its changes come by."""
        self.gathers_tables = len(self.tables) > 1 or "*" in self.upstream
        self.is_sharded = self.gathers_tables or len(self.upstreams) > 1
        self.options = spec
        self.table = table
        self.origin: str | None = name if self.is_event else None
        """The source of the events that its rows expire with."""
        if table and table.is_per_root:
            self.origin = table.root.origin
        if self.is_event or self.is_history or table:
            self.unpack = self._tolerant(self.unpack)
        self.stored: SourceSchema = self
        self.view: SourceSchema = self
        self.aliases = {
            column.lower(): field for field, names in spec.read_from.items() for column in names
        }
        """In lower case, each name that a renamed column has had, with its field."""

    @classmethod
    def declared_as(cls, name: str, spec: SourceSpec) -> "SourceSchema":
        """Return the view."""
        view = cls(name, spec)
        if spec.read_from:
            view.stored = stored = cls(name, spec.as_stored())
            stored.view, names = view, list(zip(view.types, stored.types, strict=True))

            def unpack(value: bytes) -> Record:
                record = stored.unpack(value)
                return {field: record[column] for field, column in names}

            view.unpack = unpack
        return view

    def field_of(self, column: str) -> str | None:
        """Return the field that a column upstream is read into, in any letter case."""
        return self._fields_by_column.get(column.lower())

    @cached_property
    def _fields_by_column(self) -> dict[str, str]:
        return {field.lower(): field for field in self.types} | self.aliases

    def name_for(self, table: str, databases: Iterable[object] = ()) -> str | None:
        """Return the one of `tables` that names this table, in any letter case."""
        spellings = [table, *(f"{database}.{table}" for database in databases)]
        for name in self.tables:
            pattern = re.escape(name).replace(r"\*", "[^.]*")
            if any(re.fullmatch(pattern, each, re.IGNORECASE) for each in spellings):
                return name
        return None

    def times(self, record: Record) -> tuple[int, int]:
        """Return when it happened, and when it arrived."""
        time, arrived = record[self.options.time or ""], self.options.arrived
        return to_ms(time), to_ms(record.get(arrived or "") or time)

    def rank(self, record: Record) -> tuple[int, int]:
        """Of events with one id the least counts, as in a mirror: the first to arrive."""
        return self.times(record)[1], -zlib.crc32(pack(record))

    def is_late(self, record: Record) -> bool:
        time, arrived = self.times(record)
        return arrived - time > self.options.lateness

    def _tolerant(self, unpack: Callable[[bytes], Record]) -> Callable[[bytes], Record]:
        """An old event or version, or a row that awaits a rebuild, may be an earlier release's."""

        def fitting(name: str, value: Any) -> Any:
            try:
                return convert(name, self.types[name], value)
            except InputError:
                if self.is_event:
                    raise
                return None

        def tolerant(value: bytes) -> Record:
            try:
                return unpack(value)
            except msgspec.ValidationError:
                raw = msgspec.msgpack.decode(value)
                return {name: fitting(name, raw.get(name)) for name in self.types}

        return tolerant


def _with_options(kind: Type, spec: SourceSpec) -> Type:
    if kind.python in (date, datetime) and (spec.timezone or spec.infinity or spec.epoch_is_null):
        # A capture tool sends a count only for a column without a zone. An event's is a moment.
        how = Moments(spec.timezone, bool(spec.key), bool(spec.infinity), spec.epoch_is_null)
        return replace(kind, convert=partial(how.convert, kind), plain=None)
    return kind


def _key(spec: SourceSpec) -> list[str]:
    return spec.key or spec.id or [EVENT_ID]


@dataclass(frozen=True)
class Group:
    """How the records of many roots, which share a key, become one row."""

    tag: bytes
    """Tells its summaries from those of an earlier definition."""
    summary: Any
    """The type of a summary."""
    start: Callable[[bytes, Sequence[Record]], Any]
    """Sum up one root's records."""
    merge: Callable[[Sequence[Any]], Any]
    finish: Callable[[Any], Record]
    periods: Periods | None = None
    """Set if the last field of the key is the start of a period."""
    reads: tuple[str, ...] = ()
    """The fields of the root that a total's expressions read."""
    freezes_with: str = ""
    """If its periods go by the time of some events, their source. It outlives them."""
    rank: Callable[[Record], Any] | None = None
    """Set if it keeps the first few records by this."""


class Expiry(NamedTuple):
    """For a table that no chain writes: a row goes when its time is this long ago."""

    time: str
    keep: int


class Table(Schema):
    def __init__(
        self,
        name: str,
        spec: Stored,
        root: SourceSchema,
        fields: Mapping[str, str | Type],
        key: Sequence[str],
        *,
        group: Group | None = None,
        is_per_root: bool = False,
        time: str | None = None,
        expiry: Expiry | None = None,
        entry: Schema | None = None,
        chain: str = "",
    ) -> None:
        if entry:
            fields = {field: entry.types[field] for field in key} | {ENTRIES: _entries(entry)}
        super().__init__(fields, key)
        self.name = name
        self.root = root
        self.chain = chain or root.name
        """The name of the chain that writes it, or that gathers what it is worked out from."""
        self.layout, self.salt = spec.layout, spec.salt
        self.sinks = {spec.redis: "redis"} if spec.redis else {}
        """Each URL that gets the rows as they are written, with the name of its connector."""
        self.sinks |= {spec.publish: spec.publish.partition("://")[0]} if spec.publish else {}
        self.send = [] if isinstance(spec, Alerting) else spec.send
        """The receivers of its rows."""
        self.group = group
        self.is_per_root = is_per_root
        self.time = time
        self.expiry = expiry
        self.entry = entry
        """Set for a `newest` or `top` table: the fields of each record in its list."""

    def frozen_before(self, horizons: Mapping[str, int]) -> int | None:
        """Return the start of the first period that may still have events, or None if all may."""
        group = self.group
        if not (group and group.periods and (horizon := horizons.get(group.freezes_with))):
            return None
        # A horizon lies on the edges of all plain periods. It cannot on those of every calendar.
        periods = group.periods
        return periods.start(horizon) if periods.is_plain else periods.end(horizon - 1)

    @cached_property
    def as_source(self) -> SourceSchema:
        time = self.root.options.time if self.is_per_root else self.time
        spec = SourceSpec.model_construct(
            fields={}, key=list(self.key.fields), time=time if time in self.types else None
        )
        return SourceSchema(self.name, spec, self)


def _entries(entry: Schema) -> Type:
    def convert(records: Any) -> list[Record]:
        return list(map(entry.read, records))

    return replace(TYPES["json"], name="list", python=list[entry.typed], convert=convert)  # type: ignore[name-defined]
