"""The write path: absorb, find roots, build, write, next layer, prune."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any, Literal, Protocol, TypeVar

from tidemill.core.builder import Builder, Page
from tidemill.core.cascades import Cascader
from tidemill.core.context import Context
from tidemill.core.events.intake import Intake, expire_again, keeps
from tidemill.core.folds import FoldRunner
from tidemill.core.members import note_tools_snapshot
from tidemill.core.pending import Pending, Roots, affected, merged, split
from tidemill.core.runner import Watch
from tidemill.core.sink import TableSinks
from tidemill.core.skipping import Skipper
from tidemill.core.versions import changed_times, check_wholesale, past_versions
from tidemill.formats.decoder import FULL_ROWS
from tidemill.model.change import (
    CONDITIONAL,
    EVERY_KEY,
    PARTIAL,
    TOMBSTONE,
    Change,
    Changes,
    collapse,
    position_of,
    ticket_version,
)
from tidemill.model.errors import InputError, TakenOver
from tidemill.model.job import Chain, Job
from tidemill.model.records import pack
from tidemill.model.schemas import Table
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME
from tidemill.state import clashes, fences
from tidemill.state.batches import BatchMarker
from tidemill.state.cache import Cache, renew_tokens
from tidemill.state.cells import accepted, floor_for, newest
from tidemill.state.fanouts import PAGE_ROWS, FanOuts
from tidemill.state.keys import after
from tidemill.state.layout import MIRROR
from tidemill.state.mirror import Parent
from tidemill.state.outbox import KeyOutbox
from tidemill.state.rows import RowCodec, full_width
from tidemill.state.state import TAKEN_OVER, Garbage, View
from tidemill.state.values import PatchLetter
from tidemill.stores import Cells, Store

T = TypeVar("T")
R = TypeVar("R")
RootPage = tuple[str, Roots]
ROOTS_AT_ONCE = 200_000

Role = Literal["stream", "dump", "command"]
"""A dump puts no keys in the outboxes, since it ends by filling each receiver. A stream alone takes
it that the stored rows are right: it skips what alters nothing, and saves a delete for most rows.
"""


class Helpers(Protocol):
    """Writers in other processes. The runtime's process pool is the one implementation."""

    def spread(
        self,
        writer: "Writer",
        call: Callable[["Writer", T], R],
        items: Sequence[T],
        prefer_helper: bool = False,
    ) -> list[R]:
        """Call for each item, on this writer or on another. Return the results in order."""


class Writer:
    """Turns changes into output rows. Each thread of a worker, and each task, has one.

    Any number of writers may apply any changes at once, late or twice, and die at any point. Once
    every change has been through a call of `apply` that returned, the tables are right.
    docs/concepts/protocol.md gives the reasons. The public methods stand in running order.
    """

    def __init__(
        self,
        job: Job,
        store: Store,
        tuning: Tuning,
        cache: Cache | None = None,
        *,
        helpers: Helpers | None = None,
        worker: str = "",
        quiet_until: int = 0,
        watch: Watch | None = None,
        role: Role = "command",
    ) -> None:
        self._cache = cache or Cache(tuning.cache_mb)
        self.context = context = Context(job, store, tuning, self._cache, quiet_until)
        self.state, self.mirror, self.counts = context.state, context.mirror, context.counts
        self.fanouts = FanOuts(self.state, self.build_roots, worker)
        self._job, self._tuning, self._helpers, self._role = job, tuning, helpers, role
        self._builder, self._intake = Builder(context, watch), Intake(context)
        self._batch, self._sinks = BatchMarker(self.state), TableSinks(self.state, tuning)
        routes = () if role == "dump" else job.routes.values()
        self._outboxes = [(route.table.name, KeyOutbox(self.state, route.id)) for route in routes]
        reads = (read for chain in job.chains.values() for read in chain.reads)
        self._looked_up = {
            read.source for read in reads if not (read.children or read.own or read.as_of)
        }
        self._sharded = {name for name, source in job.captured.items() if source.is_sharded}
        self._cascader = Cascader(context)
        self._expires = bool(keeps(job))
        self._last_view: View | None = None

    def apply(
        self,
        changes: Iterable[Change],
        await_earlier: Callable[[], None] = lambda: None,
        *,
        is_logged: bool = False,
        defer: Callable[[Pending], None] | None = None,
    ) -> None:
        """Return once every row that these changes affect is written, or left to a fan-out.

        `await_earlier` returns when other threads have written the changes that came before.
        If the changes are read again after a crash, with the same versions, say `is_logged`.
        `defer` may be given the indirect part of the work, and must then see to its `propagate`.
        """
        changes = list(changes)
        counts = Counter(map(attrgetter("source"), changes))
        with self._batch.in_progress():  # first, so that a new fence waits for an earlier view
            view = self._view(afresh=True)
            past = past_versions(self._job, changes)  # which a snapshot does not make stale
            changes = fences.not_stale(self.state, changes, view)
            stale, changes = counts.total() - len(changes), changes + past
            wholesale = [change for change in changes if change.key == EVERY_KEY]
            check_wholesale(self._job, wholesale)
            note_tools_snapshot(self.state, changes)
            cascades = [change for change in wholesale if change.value]
            changes = self.admit([c for c in changes if c.key != EVERY_KEY], bool(cascades))
            absorb = partial(Writer.absorb, view=view, is_logged=is_logged)
            pieces = list(map(Changes, _pieces(changes, 2 * self._tuning.page_rows)))
            pending = merged(self._each(absorb, pieces))
            del changes, pieces  # the mirrors have them now, and building needs the memory
            if cascades := [*cascades, *self._cascader.owed(pending, view)]:
                pending = merged([pending, *self._cascade(cascades, view)])
            if (
                defer
                and not (wholesale or pending.patches)
                and (parts := split(pending, self._job))
            ):
                self.propagate(parts.direct)
                defer(parts.indirect)
            else:
                self.propagate(pending)
            for change in (change for change in wholesale if not change.value):
                self._truncate(change, view.generation)
        if pending.patches:
            await_earlier()
            self._reject_patches(pending.patches, view.generation)
        self.counts.update(changes=counts.total(), stale=stale)
        self.counts.update({f"from:{source}": number for source, number in counts.items()})

    def admit(self, changes: list[Change], keeps_all: bool = False) -> list[Change]:
        """Log events for their windows, and return the changes that the mirrors should get.

        A cascade needs to see each row as it was at the time, so its batch `keeps_all` versions.
        """
        changes = self._intake.take(changes) if self._job.events and changes else changes
        return collapse(changes, spared=self._job.sources if keeps_all else self._sharded)

    def absorb(
        self, changes: list[Change], view: View | None = None, is_logged: bool = False
    ) -> Pending:
        """Write collapsed changes to the mirrors and their indexes. Return what is left to do."""
        view, expiry = view or self._view(), time.time() + self._tuning.lease_s
        generation, floors = view.generation, view.floors
        skipper = Skipper(self.state, [] if self._role == "dump" else changes, view, is_logged)
        latest = self.mirror.write(changes, generation, skipper.marks)
        looked_up = {row: c.source for row, c in latest.items() if c.source in self._looked_up}
        is_indexed = any(change.source in self.mirror.key_indexes.of for change in changes)
        ticket = self.state.ticket() if looked_up or is_indexed else 0
        token = renew_tokens(self.state, looked_up, ticket)
        # Reading back shows the versions that others wrote, and so the parents that a child left.
        rows, current = self.state.get_with_view(latest)
        if current.generation != generation:
            raise TakenOver(TAKEN_OVER)
        fences.check_not_overtaken(view.release, current.release)
        marks = skipper.take_marks(rows)
        self._cache.keep({r: (floors[s], token, rows.get(r)) for r, s in looked_up.items()})
        read_back = ((latest[row].source, latest[row].key, cells) for row, cells in rows.items())
        entered_before = {
            row
            for row, cells in (rows.items() if is_indexed else ())
            if cells and skipper.has_predecessor(row, cells, current.floors[latest[row].source])
        }
        garbage, parents = self.mirror.index(read_back, floors, ticket, entered_before)
        for name in self._sharded:
            ours = {row: cells for row, cells in rows.items() if latest[row].source == name}
            clashes.note(self.state, name, ours, floors[name])
        if self._expires and (
            time.time() > expiry or self._view(afresh=True).horizons != view.horizons
        ):
            # Expiry may have come and gone. It finds a row's copies by way of its mirror.
            self.mirror.write(changes, generation, skipper.marks)
            expire_again(self.state)
        altering = [
            change
            for row, change in latest.items()
            if self._role != "stream"
            or not skipper.skips(row, rows.get(row, {}), current.floors[change.source])
        ]
        self.counts["unchanged"] += len(latest) - len(altering)
        keys = _changed_keys(altering, parents)
        for row, stamps in marks.items():
            garbage.setdefault(row, []).extend(stamps)
        times = changed_times(self._job, parents) if self._job.histories else {}
        return Pending(len(changes), keys, [garbage], _lacking(latest, rows, floors), times=times)

    def propagate(
        self, pending: Pending, give_way: Callable[[], None] | None = None, folds: bool = True
    ) -> None:
        """Build and write all that follows from some absorbed changes, layer by layer, and prune.

        The newest work goes first, so that only one share of each layer is in memory. Work in the
        background goes in small pages, and calls `give_way` before each. Unless it `folds`, it
        only marks their keys, and `fold_all` must follow.
        """
        self._fold_marked(pending.unfolded if folds else {})
        work = [(pending, self.find_roots(pending))]
        while work:
            pending, shares = work[-1]
            if pages := next(shares, None):
                next_layer = merged(self._build_all(pages, give_way))
                self._fold_marked(next_layer.unfolded if folds else {})
                work.append((next_layer, self.find_roots(next_layer)))
            else:
                self.prune(pending)
                work.pop()

    def find_roots(self, pending: Pending) -> Iterator[list[RootPage]]:
        """Yield the roots that changes reach, as lists of (chain, a page of its roots)."""
        for source, chain in self._job.chains.items():
            found = affected(self.context, chain, pending, self.fanouts, self._view().release)
            roots: Roots = {}
            while some := dict(islice(found, ROOTS_AT_ONCE // 4)):
                roots |= some
                if len(roots) >= ROOTS_AT_ONCE:
                    yield self._pages(source, roots)
                    roots = {}
            if roots:
                yield self._pages(source, roots)

    def build(self, page: RootPage) -> Pending:
        """Work a page of roots out under a new ticket, and write its rows."""
        (source, roots), parts = page, []
        chain, left = self._job.chains[source], list(roots)
        while left:  # more than once only if they look up very large rows
            built = self._builder.build(
                chain, lambda most: self._builder.read_roots(chain.root.name, left[:most]), roots
            )
            parts.append(self._write_page(source, built))
            del left[: len(built.roots)], built
        return merged(parts)

    def write(self, table: Table, rows: Mapping[bytes, Cells], ticket: int) -> Pending:
        """Set whole rows: in the store, its sinks and outboxes, and the next layer's mirror."""
        if not rows:
            return Pending()
        store, others = self.state.store, rows
        if self._role == "stream" and (width := full_width(table, self._view().release)):
            if whole := {row: cells for row, cells in rows.items() if len(cells) == width}:
                store.overwrite(table.name, whole, ticket)
            others = {row: cells for row, cells in rows.items() if len(cells) != width}
        if others:
            store.replace(table.name, others, ticket)
        self.counts["written"] += sum(map(bool, rows.values()))
        if table.sinks and not self._view().is_scratch:
            self._sinks.write(table, rows, ticket)
        if table.send:
            self.tell_receivers(table, rows)
        if (source := self._job.sources.get(table.name)) and source.is_table:
            at = ticket_version(self._job.epoch, ticket)
            return self.absorb(as_changes(RowCodec(table), rows, at))
        return Pending()

    def fold(
        self, name: str, keys: Collection[bytes], until: int = END_OF_TIME
    ) -> Iterator[Pending]:
        """Fold these keys as far as their marks ask. The caller propagates or prunes each round."""
        return FoldRunner(self.context, self._job.folds[name], until).run(sorted(keys), self.write)

    def fold_all(self, name: str, until: int, part: int = 0, parts: int = 1) -> Iterator[Pending]:
        runner = FoldRunner(self.context, self._job.folds[name], until)
        return runner.run_all(self.write, part, parts)

    def tell_receivers(self, table: Table, rows: Collection[bytes]) -> None:
        for name, outbox in self._outboxes:
            if name == table.name and not self._view().is_scratch:
                outbox.add(rows)

    def prune(self, pending: Pending) -> None:
        """Remove old versions and claims.

        A dump calls this in place of `propagate` where a later pass builds every root anyway.
        """
        garbage: Garbage = {}
        while pending.garbage:
            for row, names in pending.garbage.pop().items():
                garbage[row] = garbage[row] + names if row in garbage else names
        # In order, since a store's cost goes by the pages or regions that each call touches.
        for rows in _pieces(sorted(garbage), 4 * self._tuning.page_rows):
            self.state.prune({row: garbage[row] for row in rows})

    def build_roots(self, source: str, roots: Mapping[bytes, str]) -> None:
        """Build roots that no change led to just now, as for a fan-out or a repair."""
        for page in self._pages(source, roots):
            self.propagate(merged(self._each(Writer.build, [page], prefer_helper=True)))

    def build_range(self, chain: Chain, start: bytes, stop: bytes) -> Iterator[Pending]:
        """Build the roots in a range of mirror keys. The caller propagates or prunes each page."""
        while (page := self._builder.build(chain, partial(self.state.scan, start, stop), {})).roots:
            start, pending = max(page.roots) + b"\0", self._write_page(chain.name, page)
            del page  # or two pages would be in memory at once
            yield pending

    def finish(self) -> None:
        """Work off every fan-out that is owed now."""
        self.fanouts.finish(self._tuning.page_rows)

    def close(self) -> None:
        with closing(self._batch), closing(self._sinks):
            self._builder.close()

    def _view(self, afresh: bool = False) -> View:
        """Each batch and each page reads it afresh, and what follows from them uses that."""
        if afresh or not self._last_view:
            self._last_view = self.state.view()
        return self._last_view

    def _fold_marked(self, marked: Mapping[str, Collection[bytes]]) -> None:
        for name, keys in marked.items():
            for folded in self.fold(name, keys):
                self.propagate(folded)

    def _each(
        self, call: Callable[["Writer", T], R], items: Sequence[T], prefer_helper: bool = False
    ) -> list[R]:
        if self._helpers and (prefer_helper or len(items) > 1):
            return self._helpers.spread(self, call, items, prefer_helper)
        return [call(self, item) for item in items]

    def _build_all(
        self, pages: list[RootPage], give_way: Callable[[], None] | None
    ) -> Iterator[Pending]:
        if not give_way:
            yield from self._each(Writer.build, pages)
            return
        for small in (small for page in pages for small in self._pages(*page, PAGE_ROWS)):
            give_way()
            yield from self._each(Writer.build, [small], prefer_helper=True)

    def _pages(self, source: str, roots: Mapping[bytes, str], size: int = 0) -> list[RootPage]:
        pages = _pieces(sorted(roots), size or self._tuning.page_rows)
        return [(source, {key: roots[key] for key in keys}) for keys in pages]

    def _write_page(self, source: str, page: Page) -> Pending:
        self._last_view, parts = page.view, list[Pending]()

        def build_again() -> None:
            for output in page.outputs:
                output.claim_again(self.state, page.lease.ticket)
            self.fanouts.add_roots(source, (row[MIRROR.key] for row in page.roots))

        with page.lease.redo_if_lapsed(build_again):
            for output in page.outputs:
                rows, ticket, claims, keys = output.stage(
                    self.context, page.lease.ticket, page.view
                )
                marked = {output.table.name: set(keys)} if keys else {}
                written = self.write(output.table, rows, ticket)
                parts += written, Pending(garbage=[claims], unfolded=marked)
        self.context.letters.clear_roots(source, (key for o in page.outputs for key in o.owned))
        self.counts["built"] += len(page.roots)
        return merged(parts)

    def _cascade(self, todo: list[Change], view: View) -> Iterator[Pending]:
        """Absorb what cascades do to children, and to their children in turn."""
        done: set[Change] = set()
        while todo := [each for each in todo if each not in done]:
            done.update(now := self._cascader.next_round(todo))
            made = list(self._cascader.resolve(now, view))
            todo += (change for change in made if change.key == EVERY_KEY)
            rows = self.admit([c for c in made if c.key != EVERY_KEY], keeps_all=True)
            for piece in _pieces(rows, self._tuning.page_rows):
                # Their versions follow from the parent's delete, so a retry has the same ones.
                yield (pending := self.absorb(piece, view, is_logged=True))
                todo += self._cascader.owed(pending, view)

    def _reject_patches(self, patches: dict[bytes, Change], generation: bytes) -> None:
        for change in _lacking(patches, self.state.get(patches), self.state.floors()).values():
            source = self._job.sources[change.source]
            upstream = self._job.upstream_of(source, change.version)
            if position_of(change.version) < self._view().release.snapshot_of(source, upstream).end:
                continue  # the row was deleted before the snapshot got to it
            if self._job.narrow and source.name not in self._job.narrow.sources:
                continue  # its snapshot is yet to be loaded
            problem = (
                f"{change.source} {source.key.describe(change.key)}: the "
                "change leaves fields out, and the store has no row to take them from. Run "
                f"`tidemill full` first, or set {FULL_ROWS}"
            )
            letter = PatchLetter(change.place, "mirror", problem, change, generation)
            self.context.reject(letter, InputError(f"{change.place}: {problem}"))

    def _truncate(self, change: Change, generation: bytes) -> None:
        name, source = change.source, self._job.sources[change.source]
        if source.gathers_tables:
            raise InputError(
                f"{change.place}: one of the tables of {name} was truncated: run `tidemill full "
                "--allow-deletes` on a new snapshot"
            )
        if source.options.on_truncate == "stop":
            raise InputError(
                f"{change.place}: {name} was truncated: set `on_truncate: delete` on the source, "
                "or run `tidemill full --allow-deletes` on a new snapshot"
            )
        floor = self._job.upstream_of(source, change.version).floor_name(source)
        self.state.truncate(floor, generation + change.version)
        for chain in self._job.chains.values():
            if name in chain.sources:
                start = self.mirror.prefixes[chain.root.name]
                for pending in self.build_range(chain, start, after(start)):
                    self.propagate(pending)


def _changed_keys(changes: list[Change], parents: list[Parent]) -> dict[Any, dict[bytes, str]]:
    """Return `Pending.keys`: those of the changes, and of the parents that they name or named."""
    keys: dict[Any, dict[bytes, str]] = defaultdict(dict)
    for change in changes:
        keys[change.source, None][change.key] = change.place
    for source, fields, parent, key in parents:
        if (place := keys[source, None].get(key)) is not None:
            keys[source, fields][parent] = place
    return keys


def _pieces(items: list[T], size: int) -> list[list[T]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def as_changes(codec: RowCodec, rows: Mapping[bytes, Cells], at: bytes) -> list[Change]:
    """Each is read back from its cells, so a later layer sees just what a client would."""
    table = codec.table
    return [
        Change(table.name, key, at, pack(codec.record(row, cells)) if cells else TOMBSTONE, "")
        for row, cells in rows.items()
        if (key := codec.packed(row, table.key))
    ]


def _lacking(
    changes: Mapping[bytes, Change], rows: Mapping[bytes, Cells], floors: Mapping[str, bytes]
) -> dict[bytes, Change]:
    """Return the patches that are the newest in their rows, and do not add up to a record."""
    return {
        row: change
        for row, change in changes.items()
        if change.value.startswith(PARTIAL)
        and (cells := accepted(rows.get(row, {}), floors[change.source]))
        and max(cells) >= floor_for(max(cells), floors[change.source])
        and cells[max(cells)].startswith(PARTIAL)
        and not any(value.startswith(CONDITIONAL) for value in cells.values())
        and not newest(cells, floors[change.source])
    }
