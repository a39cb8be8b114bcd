"""`full --changed`: apply only what differs between a snapshot and the mirrors.

A plain dump raises each floor, which voids all that came before. This one leaves the equal rows as
they are, so it sets a *fence* instead: writers drop each change below it. That is sound only if
every batch from before the fence has ended. Wherever that or anything else is in doubt, it falls
back to a plain `full`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from tidemill.core.meter import labelled
from tidemill.model.change import BACKFILLS, position_of
from tidemill.model.errors import Stopped, StoreError, TidemillError
from tidemill.runtime.driver import Driver
from tidemill.runtime.dump import Dump
from tidemill.runtime.loading import Flags, Full
from tidemill.runtime.snapshots import Origin
from tidemill.runtime.tasks.differences import CUTS, ApplyDifferences, Differ, FinishFanOuts, Stage
from tidemill.state import batches, releases, staging
from tidemill.state.layout import DOUBT, MIRROR, STAMP
from tidemill.state.staging import Pile
from tidemill.state.values import Release, SnapshotMark


class NeedsAll(TidemillError):
    """The differences alone would not do. The message says why."""


def check(driver: Driver, origins: Sequence[Origin], flags: Flags) -> None:
    """Raise NeedsAll for what can be told before a snapshot is read."""
    for obstacle in _obstacles(driver, origins, flags):
        raise NeedsAll(obstacle)


def _obstacles(driver: Driver, origins: Sequence[Origin], flags: Flags) -> Iterator[str]:
    state, job = driver.state, driver.state.job
    release, floors = state.release(), state.floors()
    if flags.rewind:
        yield "--rewind loads every row"
    if release.logic != job.logic or release.is_stale or releases.lacking(release, state.ours):
        yield "the job has changed since its rows were built"
    if release.unfinished:
        yield f"a {release.unfinished} is unfinished"
    if release.has_format_1_links:
        yield "the store has had no dump since it was upgraded"
    if state.noted(DOUBT):
        yield "a worker may have spoilt a total"
    for source in (each for origin in origins for each in job.captured_by(origin.upstream.name)):
        if source.name in (flags.only or [source.name]):
            if source.is_sharded:
                yield f"{source.name} has shards"
            if not floors[source.name]:
                yield f"no snapshot of {source.name} has been loaded yet"
    if batches.overdue(state):
        yield "a worker has left a batch unfinished"


class Differences(Full):
    """The passes of one such dump. It never resumes, since the mirrors move on."""

    def __init__(self, dump: Dump, origins: Sequence[Origin], flags: Flags) -> None:
        super().__init__(dump, origins, flags)
        self._ranges = {name: dump.driver.ranges(name) for name in self._loaded}
        self._fences: dict[str, bytes] = {}
        """A source has none if its snapshot stands where the last plain one did."""
        self._at: dict[str, bytes] = {}
        """By source, the stamp that the snapshot stands at."""
        floors = self._state.floors()
        for name, (source, upstream) in self._loaded.items():
            position, floor = self._taken[upstream.name].position, floors[name][STAMP.version]
            version = upstream.correction(source, position, floor, BACKFILLS + dump.run)
            if position > position_of(floor):
                self._fences[name] = version
            self._at[name] = STAMP.join(self._before.generation, version)

    def run(self) -> Counter[str]:
        if self._archive or self._changes or (self._polled and not self._flags.only):
            raise NeedsAll("an archive and a poll are always read whole")
        self._check_positions()
        try:
            return self._prune(self._at, self._passes())
        except TidemillError:
            with suppress(StoreError):
                self._state.store.probe()
                self._stop_watching()
                staging.forget(self._state, self._dump.run)
            raise

    def _passes(self) -> Counter[str]:
        dump, read, look = self._dump, self._stage(), "first look"
        self._state.update(lambda release: replace(release, coming_fences=self._fences))
        self._await_batches()
        found = self._compare(look, read)
        self._check_loaded(self._at, read + found)
        marks = {name: self._mark(up.name) for name, (_, up) in self._loaded.items()}

        dump.take_effect(lambda stored: self._fenced(stored, marks), parts=())

        self._await_batches()
        if not self._stop_watching():  # a late change may have altered a row that was found equal
            found = self._compare(look := "second look", read)
        tasks = [ApplyDifferences(pile, self._at[pile.source]) for pile, _ in self._piles(look)]
        applied = dump.do("apply", tasks)
        if applied["changes"] != sum(labelled(found, "differing").values()):
            raise NeedsAll("some of the differences went missing")
        applied += dump.do("build", [FinishFanOuts()])
        dump.update(lambda release: replace(release, unapplied=[]))
        return read + found + applied

    def _stage(self) -> Counter[str]:
        run = self._dump.run
        for name, ranges in self._ranges.items():
            cuts = [(start[MIRROR.key], b"") for start, _ in ranges[1:]]
            staging.stage(self._state, [(Pile(run, CUTS, name, 0), cuts)])
        return self._dump.read(
            "load", [Stage(p, self._at[p.source], run_id=run) for p in self._parts]
        )

    def _compare(self, look: str, read: Counter[str]) -> Counter[str]:
        tasks = [Differ(p.source, *edges, self._at[p.source], p) for p, edges in self._piles(look)]
        found = self._dump.do("compare", tasks)
        for name in self._loaded:
            if found[f"crowded:{name}"]:
                raise NeedsAll(f"the snapshot has very many rows of {name} that the store lacks")
            if found[f"keys:{name}"] < read[f"read:{name}"]:
                raise NeedsAll(f"the snapshot repeats a key of {name}")
            if found[f"differing:{name}"] and name not in self._fences:
                raise NeedsAll(f"{name} differs from the last snapshot, which had this position")
        return found

    def _piles(self, kind: str) -> Iterator[tuple[Pile, tuple[bytes, bytes]]]:
        for name, ranges in self._ranges.items():
            for number, edges in enumerate(ranges):
                yield Pile(self._dump.run, kind, name, number), edges

    def _fenced(self, stored: Release, marks: dict[str, SnapshotMark]) -> Release:
        self._check_floors()  # a truncate may have come since
        if stored.unfinished:
            raise NeedsAll(f"a {stored.unfinished} is unfinished")
        release = releases.following(stored, self._state.ours)
        release = replace(release, fences=stored.fences | self._fences, unapplied=[*self._fences])
        if self._flags.only:
            return replace(release, reloads=stored.reloads | marks)
        return replace(
            release,
            snapshots=stored.snapshots | {self._loaded[n][1].name: marks[n] for n in marks},
            reloads={name: mark for name, mark in stored.reloads.items() if name not in marks},
        )

    def _stop_watching(self) -> bool:
        """Say if no writer has had a change below the fences since they were announced."""
        if is_ours := self._state.release().coming_fences == self._fences:
            self._state.update(lambda release: replace(release, coming_fences={}))
        return is_ours

    def _await_batches(self) -> None:
        for _ in batches.awaited(self._state):
            if batches.overdue(self._state):
                raise NeedsAll("a worker has left a batch unfinished")
            if self._dump.driver.stop.wait(0.05):
                raise Stopped("stopped")
