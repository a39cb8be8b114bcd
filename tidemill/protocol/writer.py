"""Apply changes. Any number of writers may do so at once, late or twice."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar

from tidemill.errors import InputError
from tidemill.events.intake import Intake
from tidemill.job.conf import Tuning
from tidemill.job.model import Chain, Job
from tidemill.job.schemas import Table
from tidemill.protocol.builder import Builder
from tidemill.protocol.cache import Cache, renew_tokens
from tidemill.protocol.change import EVERY_KEY, PARTIAL, Change, collapse
from tidemill.protocol.copies import copy_of
from tidemill.protocol.fanouts import FanOuts
from tidemill.protocol.flights import Flight
from tidemill.protocol.layers import as_changes, as_items
from tidemill.protocol.letters import PatchLetter
from tidemill.protocol.mirror import Garbage, accepted, newest
from tidemill.protocol.queue import Queue
from tidemill.protocol.reads import link_prefix
from tidemill.protocol.state import View
from tidemill.stores import Cells, Store

T = TypeVar("T")
ROOTS_AT_ONCE = 200_000

Causes = dict[tuple[str, tuple[str, ...] | None], dict[bytes, str]]
"""By source, and the fields that name a parent: the keys that changed, each with a place."""


class Absorbed(NamedTuple):
    causes: Causes
    garbage: Garbage
    doubtful: dict[bytes, Change]
    """The patches that found no row to patch."""


class Helpers(Protocol):
    def spread(
        self, writer: "Writer", method: str, calls: Sequence[tuple[Any, ...]], aside: bool = False
    ) -> list[Any]:
        """Make each call to this writer or to one elsewhere. `aside` prefers elsewhere."""


class Writer(Builder):
    def __init__(
        self,
        job: Job,
        store: Store,
        tuning: Tuning,
        cache: Cache | None = None,
        helpers: Helpers | None = None,
    ) -> None:
        super().__init__(job, store, tuning, cache or Cache(tuning.cache_mb))
        self.fanouts = FanOuts(self.state, self._build_aside)
        self._helpers = helpers
        self._flight = Flight(self.state)
        reads = (read for chain in job.chains.values() for read in chain.reads)
        self._looked_up = {read.source for read in reads if not (read.children or read.own)}
        self._queues: dict[str, Queue] = {}
        self._intake = Intake(self)
        self.is_in_pass = False
        """A later pass will build every root of the next layer, so none need be built now."""

    def apply(
        self, changes: Iterable[Change], await_earlier: Callable[[], None] = lambda: None
    ) -> None:
        """Return once every row that these changes affect is written, or left to a fan-out.

        `await_earlier` returns when other threads have written the changes that came before.
        """
        view = self._view = self._view or self.state.view()
        changes, lowest = list(changes), {name: floor[2:] for name, floor in view.floors.items()}
        counts = Counter(map(attrgetter("source"), changes))
        changes = [c for c in changes if c.version >= lowest[c.source]]
        stale = counts.total() - len(changes)
        truncates = [change for change in changes if change.key == EVERY_KEY]
        with self._flight.under_way():
            changes = collapse(self.admit([c for c in changes if c.key != EVERY_KEY]))
            doubtful = self._apply(changes, view)
            for change in truncates:
                self._truncate(change, view.generation)
        if doubtful:
            await_earlier()
            self._reject_patches(doubtful, view.generation)
        self.counts.update(changes=counts.total(), stale=stale)
        self.counts.update({f"from:{source}": number for source, number in counts.items()})

    def finish(self) -> None:
        """Do all that changes have left for later."""
        for _ in self._job.levels:  # a fan-out may leave another in the next layer
            self.fanouts.finish(self._tuning.page_rows)

    def admit(self, changes: list[Change]) -> list[Change]:
        """Hand events to the variables, and return the changes that the mirrors should get."""
        return self._intake.take(changes) if self._job.events and changes else changes

    def pass_on(self, changes: list[Change]) -> None:
        """Apply changes that Tidemill made itself, one to a row."""
        view = self._view = self._view or self.state.view()
        if self.is_in_pass:
            self.prune(self.absorb(changes, view).garbage)
        else:
            self._apply(list(changes), view)

    def write_rows(self, table: Table, rows: Mapping[bytes, Cells], ticket: int) -> None:
        super().write_rows(table, rows, ticket)
        if rows and table.redis and not (self._view or self.state.view()).is_scratch:
            copy_of(self._job, table).replace(rows, ticket, self.lease_ms)
        if rows and table.publish:
            queue = self._queues.setdefault(table.publish, Queue(self._store, table.publish))
            queue.write(as_items(table, rows, ticket))
        if rows and (source := self._job.sources.get(table.name)) and source.is_table:
            self.pass_on(as_changes(table, rows, self._job.epoch, ticket))

    def absorb(self, changes: list[Change], view: View) -> Absorbed:
        """Write changes to the mirrors and the child indexes."""
        latest = self.mirror.write(changes, view.generation)
        looked_up = {row: c.source for row, c in latest.items() if c.source in self._looked_up}
        token = renew_tokens(self.state, looked_up)
        # Reading back shows the versions that others wrote, and so the parents that a child left.
        rows = self._store.get(self.state.table, latest)
        if self._cache:
            floors = view.floors
            self._cache.keep({r: (floors[s], token, rows.get(r)) for r, s in looked_up.items()})
        garbage, parents = self.mirror.index(
            ((latest[row].source, latest[row].key, cells) for row, cells in rows.items()),
            view.floors,
        )
        causes: Causes = defaultdict(dict)
        for change in latest.values():
            causes[change.source, None][change.key] = change.place
        for (source, fields, parent), key in parents.items():
            causes[source, fields][parent] = causes[source, None][key]
        return Absorbed(causes, garbage, _lacking(latest, rows, view.floors))

    def prune(self, garbage: Garbage) -> None:
        self._store.delete(self.state.table, garbage)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._flight.close()

    def _apply(self, changes: list[Change], view: View) -> dict[bytes, Change]:
        """Empties the list once the mirrors have it, so that building can use its memory."""
        size = self._tuning.page_rows
        absorbed: list[Absorbed] = self._spread(
            "absorb", [(piece, view) for piece in _pieces(changes, size)]
        )
        causes: Causes = defaultdict(dict)
        for each in absorbed:
            for kind, keys in each.causes.items():
                causes[kind] |= keys
        # A large batch is behind anyway, and builds a root once for all that reach it.
        limit = max(self._tuning.fanout_rows, 2 * len(changes))
        changes.clear()
        for source, chain in self._job.chains.items():
            affected = self._affected(chain, causes, limit)
            while roots := dict(islice(affected, ROOTS_AT_ONCE)):
                pages = _pieces(sorted(roots), size)
                self._spread("build_roots", [(source, {k: roots[k] for k in p}) for p in pages])
        # Prune last: until now, a retry needed the old versions to find those parents.
        self._spread("prune", [(each.garbage,) for each in absorbed])
        return {row: change for each in absorbed for row, change in each.doubtful.items()}

    def _affected(self, chain: Chain, causes: Causes, limit: int) -> Iterator[tuple[bytes, str]]:
        """Yield each root that the changes reach, with the place of one that does."""
        linked: dict[bytes, str] = {}
        direct = [causes[chain.root.name, None]]
        for read in chain.reads:
            keys = causes[read.source, read.fields if read.children else None]
            if read.own:
                direct.append(keys)
            elif read.follow:
                start = link_prefix(chain, read)
                linked |= {start + key: place for key, place in keys.items()}
        for link, roots in (
            self._store.members(self.state.sets, linked, limit + 1) if linked else ()
        ):
            if len(roots) > limit:
                self.fanouts.add(link, chain.root.name, linked[link])
            else:
                yield from dict.fromkeys(roots, linked[link]).items()
        for keys in reversed(direct):
            yield from keys.items()

    def _spread(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._helpers and len(calls) > 1:
            return self._helpers.spread(self, method, calls)
        return [getattr(self, method)(*call) for call in calls]

    def _build_aside(self, source: str, roots: Mapping[bytes, str]) -> None:
        if self._helpers:
            self._helpers.spread(self, "build_roots", [(source, roots)], aside=True)
        else:
            self.build_roots(source, roots)

    def _reject_patches(self, patches: dict[bytes, Change], generation: bytes) -> None:
        rows = self._store.get(self.state.table, patches)
        for change in _lacking(patches, rows, self.state.floors()).values():
            problem = (
                f"{change.source} {self._job.sources[change.source].key.describe(change.key)}: the "
                "change leaves fields out, and the store has no row to take them from. Run "
                "`tidemill full` first, or set binlog_row_image=FULL on MySQL, or REPLICA IDENTITY "
                "FULL on PostgreSQL"
            )
            letter = PatchLetter(change.place, "mirror", problem, change, generation)
            self.letters.add(letter, InputError(f"{change.place}: {problem}"))
            self.counts["rejected"] += 1

    def _truncate(self, change: Change, generation: bytes) -> None:
        name = change.source
        if self._job.sources[name].options.on_truncate == "stop":
            raise InputError(
                f"{change.place}: {name} was truncated: set `on_truncate: delete` on the source, "
                "or run `tidemill full --allow-deletes` on a new snapshot"
            )
        self.state.raise_floors(generation + change.version, [name])
        for root, chain in self._job.chains.items():
            if name in (root, *(read.source for read in chain.reads)):
                start = self.mirror.prefixes[root]
                for _ in self.build_range(chain, start, start + b"\xff"):
                    pass


def _pieces(items: list[T], size: int) -> list[list[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _lacking(
    changes: Mapping[bytes, Change], rows: Mapping[bytes, Cells], floors: Mapping[str, bytes]
) -> dict[bytes, Change]:
    """Return the patches that are the newest in their rows, and do not add up to a record."""
    return {
        row: change
        for row, change in changes.items()
        if change.value.startswith(PARTIAL)
        and (cells := accepted(rows.get(row, {}), floors[change.source]))
        and max(cells) >= floors[change.source]
        and cells[max(cells)]
        and not newest(cells, floors[change.source])
    }
