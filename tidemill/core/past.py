"""Answer reads with `as_of`: from a source's past versions, or from a total's timeline."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import msgspec

from tidemill.core.context import Context
from tidemill.model import history
from tidemill.model.errors import InputError
from tidemill.model.folds import Fold
from tidemill.model.job import Chain
from tidemill.model.limits import MAX_KEY_BYTES
from tidemill.model.records import Key, Record, convert, pack
from tidemill.model.schemas import SINCE, SourceSchema, declared_name
from tidemill.model.times import from_ms, time_key, time_text
from tidemill.model.wiring import At, Read
from tidemill.state.cells import children
from tidemill.state.folds import KeyPeriod, Ledger
from tidemill.state.layout import INDEX
from tidemill.state.state import State
from tidemill.state.walks import link_prefix
from tidemill.stores import Cells

Moment = tuple[bytes, int]
"""A packed key, and the time in microseconds as of which its row is wanted."""
Asked = dict[Moment, list[bytes]]
"""With the roots that want each."""


class PastReads:
    """The part of `Lookups` for such reads. With a ticket, it stores their links."""

    def __init__(self, context: Context, chain: Chain, ticket: int) -> None:
        self._state, self._mirror, self._job = context.state, context.mirror, context.job
        self._chain, self._ticket = chain, ticket
        self._asked: dict[Read, Asked] = defaultdict(lambda: defaultdict(list))
        self._versions: dict[Read, Versions] = {}
        self._totals: dict[Read, dict[Moment, Record | InputError]] = {}

    def ask(self, read: Read, roots: Iterable[bytes], wanted: Iterable[Any]) -> Iterator[Any]:
        for root, at in zip(roots, wanted, strict=True):
            if type(at) is list:
                yield list(self.ask(read, [root] * len(at), at))
            elif at and not read.timeline and self._is_forgotten(read.source, at.time):
                raise InputError(
                    f"{declared_name(read.source)} has no history from before "
                    f"{time_text(self._horizons[read.source])}: give it a longer one, and run "
                    "`tidemill full` with the `_changes` from then"
                )
            elif at and (key := self._key(read, at)) and len(key) <= MAX_KEY_BYTES:
                self._asked[read][key, at.time].append(root)
                yield key, at.time
            else:
                yield None

    def fetch(self) -> None:
        asked, self._asked = self._asked, defaultdict(lambda: defaultdict(list))
        for read in sorted(asked, key=lambda read: not read.then):
            if read.then:  # a child that once named the parent may have left it since
                versions = self._read(read, asked[read])
                for moment, roots in asked[read].items():
                    for child in versions.keys_until(*moment):
                        asked[read.then][child, moment[1]] += roots
        for read in (read for read in asked if not read.then):
            if read.timeline:
                self._link(read, asked[read])
                fold = self._job.folds[read.timeline]
                self._totals[read] = totals(self._state, fold, asked[read])
            else:
                self._read(read, asked[read])

    def answer(self, read: Read, asked: Any) -> Any:
        if type(asked) is list:
            return [self.answer(read, each) for each in asked]
        if not asked:
            return [] if read.then else None
        if read.timeline:
            if isinstance(found := self._totals[read].get(asked), InputError):
                raise found
            return found and dict(found)
        if not read.then:
            return self._versions[read].row(*asked)
        (parent, time), versions = asked, self._versions[read]
        rows = (self._versions[read.then].row(key, time) for key in versions.keys_until(*asked))
        kept = (row for row in rows if row and versions.parent(row) == parent)
        return sorted(kept, key=itemgetter(*versions.key.fields))

    def _is_forgotten(self, source: str, time: int) -> bool:
        return source in self._horizons and time < 1000 * self._horizons[source]

    @cached_property
    def _horizons(self) -> Mapping[str, int]:
        return self._state.release().horizons

    def _key(self, read: Read, at: At) -> bytes | None:
        if not read.timeline:
            return self._mirror.indexes[read.source][read.fields].key.encode(at.values)
        group = self._job.tables[declared_name(read.timeline)].group
        start = [from_ms(group.periods.start(at.time // 1000))] if group and group.periods else []
        return self._job.folds[read.timeline].key.encode([*at.values, *start])

    def _read(self, read: Read, asked: Asked) -> "Versions":
        self._link(read, asked)
        start = self._mirror.indexes[read.source][read.fields].prefix
        rows = self._state.get({start + key for key, _ in asked}) if asked else {}
        by_key = {row[INDEX.parent]: cells for row, cells in rows.items()}
        self._versions[read] = Versions(self._job.sources[read.source], read.fields, by_key)
        return self._versions[read]

    def _link(self, read: Read, asked: Asked) -> None:
        """Before the read, so that a change which it misses is sure to find the root."""
        start, sets = link_prefix(self._chain, read), defaultdict[bytes, set[bytes]](set)
        for (key, time), roots in asked.items() if self._ticket else ():
            sets[start + key].update(time_key(time // 1000) + root for root in roots)
        if sets:
            self._state.store.enter(self._state.sets, sets, self._ticket)


class Versions:
    """Those in some rows of one index of a history. Each is unpacked once, however many ask."""

    def __init__(
        self, source: SourceSchema, by: Sequence[str], rows: Mapping[bytes, Cells]
    ) -> None:
        self._view = view = source.view
        fields = {view.options.stored_name(field): field for field in view.types}
        self._rows, self._by = rows, Key([fields[column] for column in by], view.types)
        self.key = Key(view.key.fields[:-2], view.types)
        self._known: dict[bytes, list[Record]] = {}

    def row(self, key: bytes, time: int) -> Record | None:
        """Return a fresh copy of the version that held."""
        if held := history.as_of(self._of(key), time):
            if any(type(value) in (dict, list) for value in held.values()):
                held = msgspec.msgpack.decode(pack(held), type=self._view.typed)
            return history.row_of(held)
        return None

    def keys_until(self, parent: bytes, time: int) -> set[bytes]:
        """Return the keys of the children that have named a parent by this time."""
        return {self.key.of(each) for each in self._of(parent) if each[SINCE] <= time}

    def parent(self, row: Record) -> bytes | None:
        return self._by.encode([row[field] for field in self._by.fields])

    def _of(self, row: bytes) -> list[Record]:
        if row not in self._known:
            self._known[row] = list(map(self._view.unpack, children(self._rows.get(row), b"")))
        return self._known[row]


def totals(
    state: State, fold: Fold, asked: Collection[Moment]
) -> dict[Moment, Record | InputError]:
    """Return the rows that a total had just before these times, where it had one."""
    assert fold.total
    ledger, values, found = Ledger(state, fold), fold.total, dict[Moment, Record | InputError]()
    times: dict[KeyPeriod, list[int]] = defaultdict(list)
    for key, time in sorted(asked):
        times[key, fold.periods.start(time // 1000)].append(time)
    heads = ledger.heads({key for key, _ in times})
    periods = [period for period in times if period[0] in heads]
    resumed, members = ledger.resume(periods), ledger.members(periods)
    unpack = msgspec.msgpack.Decoder(values.summary).decode
    for period in periods:
        checkpoint, events, done = resumed[period][0], ledger.events(members[period]), 0
        parts = [unpack(checkpoint.state)] if checkpoint.state else []
        named = dict(zip(fold.key.fields, fold.key.decode(period[0]), strict=True))
        for time in times[period]:
            until = bisect_left(events, time, done, key=itemgetter(0))
            parts, done = parts + [summary for _, _, summary in events[done:until]], until
            try:
                if checkpoint.error:
                    raise InputError(checkpoint.error)
                if parts:
                    parts = [values.merge(parts)]
                    made = values.finish(parts[0]).items()
                    typed = {name: convert(name, values.types[name], v) for name, v in made}
                    found[period[0], time] = named | typed
            except InputError as error:  # which is the failure of the roots that asked
                found[period[0], time] = error
    return found
