"""Keep comparing the mirrors with their database, to find changes that were lost or misread.

A row that differs is only a suspect, since its change may be on its way. It is read again at a
known position, and judged once the stream has written all that came before that.
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Literal, NamedTuple

from tidemill.core.database import Relation, open_database
from tidemill.core.feed import Input
from tidemill.core.restarts import log_mark
from tidemill.core.source import source_class
from tidemill.core.writer import Writer
from tidemill.model.change import (
    TOMBSTONE,
    TOOLS_SNAPSHOT,
    Change,
    Position,
    just_above,
    just_before,
    keyed,
)
from tidemill.model.errors import InputError
from tidemill.model.records import Record, pack
from tidemill.model.schemas import SourceSchema
from tidemill.model.times import now_ms
from tidemill.state import drifts
from tidemill.state.cells import floor_for, newest, tag_of
from tidemill.state.heartbeat import heartbeats, share
from tidemill.state.keys import after
from tidemill.state.layout import AUDIT, MIRROR, RUN_FIRST_BYTE, STAMP
from tidemill.state.values import Drift
from tidemill.stores import Cells

MAX_SUSPECTS = 2000
PROBES = 20
MARGIN_MS = 2000
QUIET_MS = 30_000
"""A capture tool that has sent nothing new for this long is taken to have caught up."""
RETRY_S, PATIENCE_S, RECHECK_S = 5, 2, 60

Values = dict[bytes, bytes]
"""Packed records, by key. TOMBSTONE stands for no row."""

log = logging.getLogger("tidemill")


class Busy(Exception):
    """A long transaction is open, so there is no position to read at just now."""


class Look(NamedTuple):
    """Some suspects of one source, as the database had them."""

    source: SourceSchema
    values: Values
    position: Position
    floor: bytes
    time_ms: int


class Audit:
    """A background job of one worker of an input. It takes turns at three kinds of walk.

    One goes through each table's keys, and finds rows that the mirror lacks or has wrong. One goes
    through each mirror's, and finds those that the table lacks. The third samples new changes.
    """

    def __init__(self, writer: Writer, input: Input, latest: deque[Change]) -> None:
        assert input.audit
        self._writer, self._state, self._input, self._latest = writer, writer.state, input, latest
        self._database = open_database(input.audit, writer.state)
        self._upstream, self._rows_s = self._database.upstream, writer.context.tuning.audit_rows_s
        self._size = max(1, min(500, int(self._rows_s / 2)))
        self._is_direct = source_class(input.location)[1] is type(self._database)
        self._row = AUDIT.join(self._upstream.name)
        self._walks: Iterator[Callable[[], int]] | None = None
        self._catalog: list[tuple[str, str]] = []
        self._suspects: dict[str, set[bytes]] = defaultdict(set)
        self._looks: deque[Look] = deque()
        self._fetchable: set[str] = set()
        """The sources whose rows have been seen to come back when they are asked for by key."""
        self._reached: tuple[Position, int] = (0, 0, 0), now_ms()
        self._recheck_at = 0.0
        self.trouble = ""

    @property
    def lag_s(self) -> float:
        """How long the oldest suspects have waited for the stream to get as far as their look."""
        return max((now_ms() - look.time_ms for look in self._looks.copy()), default=0) / 1000

    def run(self, end: int | None) -> Iterator[float]:
        started, rows = time.monotonic(), 0
        if end or not share(self._state, self._input.worker, 1, self._input.name):
            self.trouble = ""
            return
        try:
            self._walks = self._walks or self._plan()
            self._judge()
            waiting = sum(len(look.values) for look in self._looks)
            if waiting + sum(map(len, self._suspects.values())) < MAX_SUSPECTS:
                rows += next(self._walks)()
            with suppress(Busy):
                rows += self._look_again()
            self.trouble = ""
        except InputError as error:
            self.trouble, self._walks = f"the audit cannot go on: {error}", None
            self._database.close()
            yield RETRY_S
            return
        yield max(0.05, rows / self._rows_s - (time.monotonic() - started))

    def close(self) -> None:
        self._database.close()
        self._writer.close()

    def _plan(self) -> Iterator[Callable[[], int]]:
        self._catalog = self._database.catalog()
        self._database.check()
        self._database.check_is_the_dumped_one()
        walks: list[Callable[[], int]] = [self._sample]
        for source in self._database.sources:
            walks += (
                partial(self._walk_table, source, t) for t in self._database.tables[source.name]
            )
            walks.append(partial(self._walk_mirror, source))
        return cycle(walks)

    def _walk_table(self, source: SourceSchema, table: Relation) -> int:
        """Each walk compares one page, and returns how many rows that has cost."""
        name = f"{source.name} {table.shard} {' '.join(table.key_within(source))}".encode()
        records, last = list[Record](), self._cursor(name)
        pages = self._database.pages(source, table, last, [], self._size)
        for page, last in pages:  # noqa: B007
            if len(records := records + page) >= self._size:
                break
        else:
            last = []
        values = self._packed(source, records)
        if values and source.name not in self._fetchable:
            self._try_fetching(source, table, list(values))
        self._compare(source, values)
        self._state.put({self._row: {name: AUDIT.cell.encode(last)}})
        return len(records)

    def _walk_mirror(self, source: SourceSchema) -> int:
        start, name = self._writer.mirror.prefixes[source.name], source.name.encode()
        last = bytes.fromhex("".join(self._cursor(name)))
        size = max(1, self._size // len(self._database.tables[source.name]))
        rows, floor = (
            self._state.scan(start + last + b"\0", after(start), size),
            self._floor(source),
        )
        keys = [r[MIRROR.key] for r, c in rows.items() if newest(self._ours(source, c), floor)]
        cost = self._compare_keys(source, keys)
        cursor = [max(rows)[MIRROR.key].hex()] if len(rows) == size else []
        self._state.put({self._row: {name: AUDIT.cell.encode(cursor)}})
        return cost

    def _sample(self) -> int:
        keys: dict[str, list[bytes]] = defaultdict(list)
        for change in (self._latest.popleft() for _ in range(min(self._size, len(self._latest)))):
            keys[change.source] += filter(None, [change.key])
        if time.monotonic() > self._recheck_at:  # so that drift which has ended is forgotten
            self._recheck_at = time.monotonic() + RECHECK_S
            for drift in islice(drifts.known(self._state), self._size):
                keys[drift.source].append(drift.key)
        return sum(self._compare_keys(each, keys[each.name]) for each in self._database.sources)

    def _try_fetching(self, source: SourceSchema, table: Relation, keys: list[bytes]) -> None:
        """If keys lost something on their way into the job's types, each row would look deleted."""
        probes = ((key, self._database.fetch(source, table, [key])) for key in keys[:PROBES])
        if any(key in self._packed(source, found) for key, found in probes):
            self._fetchable.add(source.name)
        elif len(keys) >= PROBES:  # fewer may just have been deleted
            raise InputError(
                f"the rows of {table.shard} cannot be found by the key of {source.name}"
            )

    def _can_fetch(self, source: SourceSchema) -> bool:
        return source.name in self._fetchable or set(source.key.classes) == {int}

    def _compare_keys(self, source: SourceSchema, keys: list[bytes]) -> int:
        if not (keys and self._can_fetch(source)):
            return 0
        self._compare(source, self._fetch(source, keys))
        return len(keys) * len(self._database.tables[source.name])

    def _compare(self, source: SourceSchema, values: Values) -> None:
        differing = {key for key, _, _ in self._differences(source, values)}
        self._writer.counts["audited"] += len(values)
        self._suspects[source.name] |= differing
        drifts.remove(self._state, self._upstream.name, source.name, values.keys() - differing)

    def _look_again(self) -> int:
        def wait(reason: str) -> None:
            if time.monotonic() > patience:
                raise Busy
            time.sleep(0.02)

        cost, patience = 0, time.monotonic() + PATIENCE_S
        for source in self._database.sources:
            waiting = {key for look in self._looks if look.source is source for key in look.values}
            if self._can_fetch(source) and (keys := self._suspects[source.name] - waiting):
                floor, position = self._floor(source), self._database.visible_position(wait)
                if self._database.catalog() != self._catalog:  # a new shard may hold the rows
                    self._walks = self._plan()
                self._looks.append(
                    Look(source, self._fetch(source, keys), position, floor, now_ms())
                )
                cost += len(keys)
            self._suspects[source.name].clear()
        return cost

    def _judge(self) -> None:
        while self._looks and self._is_written(self._looks[0]):
            look, found, mends = self._looks.popleft(), [], []
            source, view = look.source, self._state.view()
            read_at = view.generation + self._upstream.version(source, look.position, 0)
            floor = floor_for(read_at, view.floors[source.name])
            is_replaced = view.floors[source.name] != look.floor
            for key, kind, cells in self._differences(source, look.values):
                # A later change, or a later snapshot, explains the difference.
                if not (is_replaced or any(s >= read_at and s[RUN_FIRST_BYTE] for s in cells)):
                    found.append(Drift(self._upstream.name, source.name, key, kind, now_ms()))
                    mends.append(
                        Change(
                            source.name,
                            key,
                            self._before(look, floor),
                            look.values[key],
                            "the audit",
                        )
                    )
            self._report(source, found, mends)

    def _report(self, source: SourceSchema, found: list[Drift], mends: list[Change]) -> None:
        self._writer.counts["drifted"] += len(found)
        if found and self._input.mends:
            self._writer.apply(mends)
            self._writer.counts["mended"] += len(found)
            drifts.remove(self._state, self._upstream.name, source.name, (e.key for e in found))
            first = source.key.describe(found[0].key)
            log.warning(
                "the audit has mended rows of %s: %d, as %s", source.name, len(found), first
            )
        else:
            drifts.add(self._state, found)

    def _before(self, look: Look, floor: bytes) -> bytes:
        """Return a version that beats the mirror's, and loses to a later change or snapshot."""
        version = self._upstream.version(look.source, just_before(look.position), TOOLS_SNAPSHOT)
        return max(version, just_above(floor[STAMP.version]))

    def _is_written(self, look: Look) -> bool:
        """Say if the stream has written every change that the look may have seen."""
        ours = (each for each in heartbeats(self._state) if each.input == self._input.name)
        places = sorted(
            (p for each in ours for p in each.places.items()), key=lambda p: p[1].written
        )
        times = [place.time for place in dict(places).values()]
        if min(times, default=0) < look.time_ms + MARGIN_MS:
            return False
        # A topic may be read to its end while the tool that fills it is behind.
        if (reached := log_mark(self._state, self._upstream).position) != self._reached[0]:
            self._reached = reached, now_ms()
        is_quiet = now_ms() > max(self._reached[1], look.time_ms) + QUIET_MS
        return self._is_direct or reached >= look.position or is_quiet

    def _differences(
        self, source: SourceSchema, values: Values
    ) -> Iterator[tuple[bytes, Literal["missing", "extra", "different"], Cells]]:
        start, floor = self._writer.mirror.prefixes[source.name], self._floor(source)
        rows = self._state.get([start + key for key in values])
        for key, theirs in values.items():
            ours = newest(cells := self._ours(source, rows.get(start + key, {})), floor)
            if ours != theirs and not (ours and theirs):
                yield key, "extra" if ours else "missing", cells
            elif ours != theirs and _unlike(source.unpack(ours), source.unpack(theirs)):
                yield key, "different", cells

    def _ours(self, source: SourceSchema, cells: Cells) -> Cells:
        """Leave out what the source's other upstreams have."""
        tag = tag_of(STAMP.join(0, self._upstream.version(source, (0, 0, 0))))
        return {stamp: value for stamp, value in cells.items() if tag_of(stamp) == tag}

    def _floor(self, source: SourceSchema) -> bytes:
        return self._state.view().floors[source.name]

    def _fetch(self, source: SourceSchema, keys: Iterable[bytes]) -> Values:
        values = dict.fromkeys(keys, TOMBSTONE)
        for table in self._database.tables[source.name]:
            records = self._database.fetch(source, table, list(values))
            found = self._packed(source, records)
            for record in records:  # one that cannot be read is neither there nor gone
                with suppress(InputError):
                    if (key := source.key.of(record)) not in found:
                        values.pop(key, None)
            values |= {key: value for key, value in found.items() if key in values}
        return values

    def _packed(self, source: SourceSchema, records: list[Record]) -> Values:
        values = {}
        for record in records:
            with suppress(InputError):  # a dead letter
                key, value = keyed(source, record)
                values[key] = value
        return values

    def _cursor(self, name: bytes) -> list[str]:
        saved = self._state.row(self._row).get(name)
        return AUDIT.cell.decode(saved) if saved else []


def _unlike(ours: Record, theirs: Record) -> bool:
    """Packed, since NaN differs from itself."""
    return any(pack(ours.get(field)) != pack(value) for field, value in theirs.items())
