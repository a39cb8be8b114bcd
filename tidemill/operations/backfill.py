"""Load a part of one source again: some keys, or the rows that meet a condition.

The rows are applied as changes from just before the snapshot. So no floor rises, nothing outside
the part is swept, and every later change or snapshot wins.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import NamedTuple

from tidemill.connectors.files.reader import Unreadable
from tidemill.core.writer import Writer
from tidemill.model import change
from tidemill.model.aggregates import checked
from tidemill.model.change import BACKFILLS, LAST_ROW, TOMBSTONE, Change, Position, just_above
from tidemill.model.errors import InputError, Stopped, TidemillError, unknown
from tidemill.model.schemas import SourceSchema
from tidemill.model.upstreams import Upstream
from tidemill.runtime import guards, sending
from tidemill.runtime.driver import Driver
from tidemill.runtime.loading import Flags
from tidemill.runtime.naming import Given
from tidemill.runtime.snapshots import Live, Origin, open_origins
from tidemill.runtime.tasks.reading import DatabasePart, read_part
from tidemill.state.cells import accepted, floor_for, newest, tag_of
from tidemill.state.layout import MIRROR, RUN_FIRST_BYTE, STAMP
from tidemill.state.state import State
from tidemill.stores import Cells

MOST_ROWS, MOST_BYTES = 1_000_000, 512 << 20


class Scope(NamedTuple):
    """The part: the rows of a source that have one of the `keys`, or else that `where` picks."""

    source: str
    keys: Collection[bytes] = ()
    where: str = ""


def source_named(state: State, name: str) -> SourceSchema:
    if name not in state.job.captured:
        raise TidemillError(unknown("source with a snapshot", name, state.job.captured))
    return state.job.captured[name]


def backfill(driver: Driver, scope: Scope, inputs: Given, flags: Flags) -> Counter[str]:
    state, source = driver.state, source_named(driver.state, scope.source)
    if not (release := state.stored()) or not state.floors()[source.name]:
        raise TidemillError(f"no snapshot of {source.name} has been loaded: run `tidemill full`")
    state.check(release)
    if release.unfinished or release.widening:
        raise TidemillError("a dump is unfinished: let it end, or run it again")
    with closing(Writer(state.job, state.store, driver.tuning)) as writer:
        writer.state.pin(release.era)
        reading = _Reading(driver, source, scope, flags)
        with open_origins(driver, inputs, flags.as_of, [source.name]) as origins:
            changes = [each for origin in origins for each in reading.changes(origin)]
        state.join()
        for at in range(0, len(changes), size := driver.tuning.batch_records):
            writer.apply(changes[at : at + size])
            driver.show("backfill", writer.counts, (at + size) / max(at + size, len(changes)))
            _check_stop(driver)
        writer.finish()
        counts = writer.counts + Counter(swept=reading.swept)
    return counts + sending.after_stream(driver)


class _Reading:
    """Works out the changes that make the scope's rows those of a snapshot."""

    def __init__(self, driver: Driver, source: SourceSchema, scope: Scope, flags: Flags) -> None:
        self._driver, self._state, self._source, self._flags = driver, driver.state, source, flags
        self._keys, self._floor = set(scope.keys), driver.state.floors()[source.name]
        try:
            self._where = checked(scope.where, source.view.types) if scope.where else None
        except ValueError as error:
            raise TidemillError(f"--where: {error}") from None
        self.swept = 0

    def changes(self, origin: Origin) -> list[Change]:
        source, upstream = self._source, origin.upstream
        position, rows = self._snapshot(origin)
        guards.check_floor(self._state, upstream, position, [source.name])
        if origin.is_typed and not self._flags.allow_gap:
            guards.check_gap(self._state, upstream, position)
        run, generation = BACKFILLS + self._state.ticket(), self._state.view().generation
        floor = floor_for(generation + upstream.version(source, position), self._floor)
        version = upstream.correction(source, position, floor[STAMP.version], run)
        held, fence = dict(self._held(floor)), self._state.release().fences.get(source.name, b"")
        values = self._values(rows, held)
        changes = [Change(source.name, key, version, value, "") for key, value in values.items()]
        for key in (k for k in held.keys() - values.keys() if held[k] < generation + version):
            at, last = version, held[key][STAMP.version]
            if self._where and not isinstance(origin, Live):
                # The file may lack a row that has only left the part. Its next change must win.
                at = min(version, _just_after(upstream, source, max(last, fence), run))
            changes.append(Change(source.name, key, at, TOMBSTONE, ""))
        self._check(origin, changes, len(values), generation)
        return changes

    def _snapshot(self, origin: Origin) -> tuple[Position, Iterator[tuple[bytes, bytes]]]:
        source = self._source

        def keyed(shard: str, raw: dict[str, object]) -> tuple[bytes, bytes]:
            key, value = change.keyed(source, raw)
            return key, change.from_shard(
                value, shard
            ) if shard and source.gathers_tables else value

        if isinstance(origin, Live) and self._keys:
            return origin.position(), (keyed(*row) for row in origin.fetch(source, [*self._keys]))
        taken = origin.take(None)

        def read() -> Iterator[tuple[bytes, bytes]]:
            counts = Counter[str]()
            for part in taken.parts:
                with read_part(self._state, part) as records:
                    for raw in records:
                        if isinstance(raw, Unreadable):
                            raise raw.error
                        shard = part.path if isinstance(part, DatabasePart) else ""
                        counts[f"read:{source.name}"] += 1
                        yield keyed(shard, raw | part.constants)
                _check_stop(self._driver)
            guards.check_counts([source.name], counts, taken.manifest or {}, allow_deletes=True)

        return taken.position, read()

    def _held(self, floor: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the mirror's keys in the part, each with its highest stamp of this upstream."""
        start = MIRROR.join(self._source.name)
        pages = [self._state.get([start + key for key in self._keys])] if self._keys else None
        for page in pages or self._state.pages(start):
            for row, cells in page.items():
                ours: Cells = {s: v for s, v in cells.items() if tag_of(s) == tag_of(floor)}
                if (value := newest(ours, self._floor)) and self._has(row[MIRROR.key], value):
                    yield row[MIRROR.key], max(accepted(ours, self._floor))

    def _has(self, key: bytes, value: bytes) -> bool:
        if not self._where:
            return key in self._keys
        try:
            return bool(self._where.of(self._source.view.unpack(value)))
        except Exception as error:
            raise InputError(
                f"--where fails on {self._source.key.describe(key)}: {error}"
            ) from None

    def _values(
        self, rows: Iterator[tuple[bytes, bytes]], held: Collection[bytes]
    ) -> dict[bytes, bytes]:
        values, size = dict[bytes, bytes](), 0
        for key, value in rows:
            if key in held or self._has(key, value):
                if values.setdefault(key, value) != value:
                    raise InputError(f"two different rows have {self._source.key.describe(key)}")
                if (size := size + len(value)) > MOST_BYTES or len(values) > MOST_ROWS:
                    raise TidemillError(
                        f"a backfill takes {MOST_ROWS:,} rows, or {MOST_BYTES >> 20} MiB, at most: "
                        f"run `tidemill full --only {self._source.name}`"
                    )
        return values

    def _check(self, origin: Origin, changes: list[Change], kept: int, generation: bytes) -> None:
        name, swept = self._source.name, len(changes) - kept
        self.swept += swept
        if swept and not (isinstance(origin, Live) and self._keys):  # which it was asked for
            counts = Counter({f"read:{name}": kept, f"kept:{name}": kept, f"swept:{name}": swept})
            guards.check_counts([name], counts, {}, self._flags.allow_deletes)
        rows = self._state.get([MIRROR.join(name, each.key) for each in changes])
        for each in changes:
            cells = rows.get(MIRROR.join(name, each.key), {})
            # An index would keep the copy of the cell that is written over.
            if cells.get(generation + each.version, each.value) != each.value:
                raise TidemillError(
                    f"{name} {self._source.key.describe(each.key)} has been corrected at this "
                    f"position already: give a later one, or run `tidemill full --only {name}`"
                )


def _just_after(upstream: Upstream, source: SourceSchema, version: bytes, run: int) -> bytes:
    if not version[RUN_FIRST_BYTE]:  # a dump's
        return just_above(version)
    number, offset, row = change.position_of(version)
    return max(version, upstream.version(source, (number, offset, min(row + 1, LAST_ROW)), run))


def _check_stop(driver: Driver) -> None:
    if driver.stop.is_set():
        raise Stopped("stopped before the end: run the same command again")
