"""Forget what is past `keep`.

A horizon follows the latest arrival, and not the clock, so a replay ends with the same one. Raising
it deletes the events below it, through the protocol. A lease later, when no writer can still hold
one of them, their traces are removed as well.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from msgspec.structs import replace

from tidemill.core.delivery import sent_rows
from tidemill.core.events.intake import keeps, step
from tidemill.core.groups import tree_prefix
from tidemill.core.history import forget_versions
from tidemill.core.writer import Writer
from tidemill.model.change import TOMBSTONE, Change, split_version, ticket_version
from tidemill.model.job import Job, Rule
from tidemill.model.periods import DAY
from tidemill.model.records import pack
from tidemill.model.schemas import SourceSchema, Table
from tidemill.model.times import END_OF_TIME, is_future, now_ms, to_ms
from tidemill.state import dumps
from tidemill.state.folds import Ledger
from tidemill.state.keys import after
from tidemill.state.layout import (
    CHILD,
    CLAIM,
    EXPIRED,
    JOB,
    LATEST,
    MIRROR,
    SPLIT,
    STAMP,
    TICKETED,
    WINDOW,
)
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.state.values import Expired, Release

TOMBSTONES = TOMBSTONE, pack([])


def advance(state: State, limit: int, for_run: int | None = None) -> dict[str, int]:
    """Raise the horizons as far as the events that arrived by `limit` allow, and return them.

    A dump that has built all its rows gives its run, so that it does not wait for itself.
    """
    job, view = state.job, state.view()
    steps = sorted(state.row(LATEST.start))
    newest = max((at for at in steps if not is_future(int.from_bytes(at))), default=b"")
    if others := [at for at in steps if at != newest]:
        state.delete({LATEST.start: others})
    limit = min(limit, now_ms())
    latest = min(int.from_bytes(newest) if job.events else limit, limit - limit % step(job))
    wanted = {name: _rounded(job, latest - keep) for name, keep in keeps(job).items()}
    wanted |= _behind_their_readers(state, wanted)

    def raised(release: Release) -> Release:
        higher = {name: at for name, at in wanted.items() if at > release.horizons.get(name, 0)}
        is_ours = release.turn == view.release.turn
        if higher and is_ours and not _must_wait(state, release, for_run):
            return replace(release, horizons=release.horizons | higher)
        return release

    return view.horizons if raised(view.release) is view.release else state.update(raised).horizons


def _behind_their_readers(state: State, wanted: Mapping[str, int]) -> dict[str, int]:
    """Hold each history's horizon below the roots that read it and have yet to be deleted."""
    job = state.job
    deleted = done.deleted if job.histories and (done := state.noted(EXPIRED)) else {}
    held: dict[str, int] = {}
    for chain in job.chains.values():
        for name in (past.name for past in job.histories.values() if past.name in chain.sources):
            if name in wanted:
                held[name] = min(
                    held.get(name, wanted[name]), deleted.get(chain.root.origin or "", 0)
                )
    return held


def _rounded(job: Job, horizon: int) -> int:
    """Lower it, so that no period of a total loses some events while it may still gain others."""
    grids = [t.group.periods for t in job.tables.values() if t.group and t.group.periods]
    whole = math.lcm(*(each.length for each in grids if each.is_plain))
    return min([horizon, *(each.start(horizon) for each in grids)]) // whole * whole


def _must_wait(state: State, release: Release, for_run: int | None) -> bool:
    """A period freezes as it stands, so first a dump must have counted all of its events."""
    staged = (note for note in dumps.notes(state) if dumps.is_staged(note, release))
    is_building = release.unfinished and release.run != for_run
    if is_building or release.is_replaying or release.unready:
        return True
    return not release.has_archive and any(not note.refusal for note in staged)


def catch_up(writer: Writer) -> Iterator[None]:
    """Delete what lies below the horizons, and tidy up after what was deleted a lease ago."""
    state, cells = writer.state, writer.state.notes()
    release, done = state.view(cells).release, EXPIRED.of(cells)
    before = done = done if done and done.era == release.era else Expired(release.era)
    if done.deleted != release.horizons:
        for source in expiring(state.job):
            start = writer.mirror.prefixes[source.name]
            yield from delete_events(writer, source, start, after(start))
        for name in (name for name, fold in state.job.folds.items() if fold.wait is None):
            for folded in writer.fold_all(name, END_OF_TIME):
                writer.propagate(folded)
                yield
        for table in state.job.tables.values():
            yield from delete_rows(writer, table)
        done = replace(done, deleted=release.horizons)
    if done.waiting and now_ms() > done.ticket + writer.context.tuning.lease_ms:
        yield from _tidy(writer, done.waiting, done.ticket)
        done = replace(done, tidied=done.waiting, waiting={})
    if not done.waiting and done.tidied != done.deleted:
        done = replace(done, waiting=done.deleted, ticket=state.ticket())
    if done != before:  # unless a writer has asked meanwhile for it all to be done again
        old, new = cells.get(EXPIRED.name), EXPIRED.encode(done)
        state.store.swap(state.table, JOB.start, EXPIRED.name, old, new)


def expiring(job: Job) -> list[SourceSchema]:
    """The start of a wait goes before what ended it, or an alert would seem due."""
    awaited = {rule.options.expect for rule in job.absences.values()}
    sources = (s for s in job.events.values() if s.options.keep and s.name in job.mirrored)
    return sorted(sources, key=lambda source: source.name in awaited)


def delete_events(
    writer: Writer, source: SourceSchema, start: bytes, stop: bytes
) -> Iterator[None]:
    """It only marks the folds' keys, since each page would fold their whole history again."""
    state = writer.state
    horizon = state.view().horizons.get(source.name, 0)
    for page in state.pages(start, stop) if horizon else ():
        old = [
            row[MIRROR.key]
            for row, cells in page.items()
            if any(v and source.times(source.unpack(v))[0] < horizon for v in cells.values())
        ]
        if old:
            at = ticket_version(state.job.epoch, state.ticket(), expires=True)
            gone = [Change(source.name, key, at, TOMBSTONE, "") for key in old]
            writer.propagate(writer.absorb(gone), folds=False)
            writer.counts["expired"] += len(old)
        yield


def delete_rows(writer: Writer, table: Table) -> Iterator[None]:
    state, codec = writer.state, RowCodec(table, writer.state)
    horizon = state.view().horizons.get(f"table {table.name}", 0)
    for page in state.store.pages(table.name) if horizon and table.expiry else ():
        assert table.expiry
        times = {row: to_ms(codec.record(row, c)[table.expiry.time]) for row, c in page.items()}
        if old := [row for row, time in times.items() if time < horizon]:
            writer.propagate(writer.write(table, {row: {} for row in old}, state.ticket()))
        yield
    # A run that was killed may have removed rows, and not told of them. The scan cannot show that.
    for route in (state.job.routes[name] for name in table.send if horizon and table.expiry):
        for rows in sent_rows(state, route):
            writer.tell_receivers(table, rows - state.store.get(table.name, rows).keys())
            yield


def _tidy(writer: Writer, horizons: Mapping[str, int], before: int) -> Iterator[None]:
    """Remove what nobody reads any more, and tombstones below a ticket. It changes no table."""
    state, job = writer.state, writer.state.job
    state.ticket()  # by which a writer whose clock is slow sees that its lease is over
    for start, stop in _dead_ranges(job, horizons):
        for page in state.pages(start, stop, 100):
            state.view()  # which raises if the horizons have been taken back
            state.delete(page)
            yield
    for name, source in job.sources.items():
        if source.is_table or source.options.keep:
            for start in (
                writer.mirror.prefixes[name],
                *(index.prefix for index in writer.mirror.indexes[name].values()),
            ):
                yield from _remove_tombstones(state, start, CHILD.key, _expired_at, before)
    for table in (job.tables | {name: fold.table for name, fold in job.folds.items()}).values():
        for start in CLAIM.join(table.name), tree_prefix(table):
            yield from _remove_tombstones(state, start, TICKETED.subject, _written_at, before)
    for name in job.tables:
        state.store.compact(name, before)
    for fold in job.folds.values():
        if horizon := horizons.get(fold.expires_with):
            yield from Ledger(state, fold).forget(horizon)
    for name, past in job.histories.items():
        if horizon := horizons.get(past.name):
            yield from forget_versions(writer, job.sources[name], past, horizon)


def _dead_ranges(job: Job, horizons: Mapping[str, int]) -> Iterator[tuple[bytes, bytes]]:
    for table in job.tables.values():
        if (first_live := table.frozen_before(horizons)) is not None:
            yield tree_prefix(table), tree_prefix(table, first_live)
    for node in job.nodes.values():
        # A window that ends above the horizon may yet be worked out again, with all it reads.
        backs = [b for each in job.nodes.values() for name, b in each.reads if name == node.name]
        stop = job.horizon_of(node, horizons)
        stop -= node.memory if isinstance(node, Rule) else max(backs, default=0)
        stop -= 0 if node.periods.is_plain else DAY  # for daylight saving
        for shard in range(job.shards) if stop > 0 else ():
            yield WINDOW.join(node.name, shard, 0), WINDOW.join(node.name, shard, stop)


def _remove_tombstones(
    state: State, start: bytes, subject: slice, ticket: Callable[[bytes], int], before: int
) -> Iterator[None]:
    """A tombstone with an older cell of its subject beside it is still in flight."""
    for page in state.pages(start):
        garbage = {}
        for row, cells in page.items():
            subjects = defaultdict(list)
            for name in cells.keys() - {SPLIT}:
                subjects[name[subject]].append(name)
            alone = (names[0] for names in subjects.values() if len(names) == 1)
            dead = [n for n in alone if cells[n] in TOMBSTONES and ticket(n) < before]
            if dead:
                garbage[row] = dead
        state.delete(garbage)
        yield


def _expired_at(name: bytes) -> int:
    return split_version(name[CHILD.stamp][STAMP.version]).position[1]


def _written_at(name: bytes) -> int:
    return int.from_bytes(name[TICKETED.ticket])
