"""`full` and `rebuild`: the order of their passes."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tidemill.connectors.files.parts import Part, place, read_part
from tidemill.connectors.files.snapshot import Snapshot, write_snapshot
from tidemill.core.source import source_class
from tidemill.core.writer import Writer
from tidemill.model.change import Position, version
from tidemill.model.errors import InputError, StepError, Stopped, TakenOver, TidemillError
from tidemill.model.times import AHEAD_MS, is_future
from tidemill.runtime import building, guards, trial
from tidemill.runtime.driver import Driver
from tidemill.runtime.dump import Dump
from tidemill.runtime.stream.polls import Poller
from tidemill.runtime.tasks.events import Replay, Survey
from tidemill.runtime.tasks.load import Compare, Load
from tidemill.runtime.tasks.ranges import Count, Prune, is_replaced
from tidemill.state import releases
from tidemill.state.layout import DOUBT, STAMP
from tidemill.state.letters import DeadLetters
from tidemill.state.values import LogMark, RecordLetter, Release

MAX_SEARCHED_BYTES = 256 << 20


class Flags(NamedTuple):
    """Those of `tidemill full`."""

    as_of: str | None = None
    allow_deletes: bool = False
    allow_gap: bool = False
    rewind: bool = False
    again: bool = False
    mend: bool = False
    """As a rebuild does. `verify --repair` asks for it."""


NO_FLAGS = Flags()


def full(driver: Driver, folder: str, flags: Flags = NO_FLAGS) -> Counter[str]:
    """Make the tables what the snapshot, and every change known to be later, give."""
    with open_snapshot(driver, folder) as snapshot:
        return load(driver, snapshot, flags)


def rebuild(driver: Driver, again: bool = False, mend: bool = True) -> Counter[str]:
    """Make all derived state again from the mirrors."""
    state = driver.state
    if not (stored := state.stored()):
        raise TidemillError("the store holds nothing of this job: run `tidemill full` first")
    releases.check_mirrors(stored, state.ours)
    with Dump(driver, "rebuild", [], again) as dump:
        _try_logic(dump, state.floors())
        return building.build(
            dump, dump.take_effect(lambda r: releases.following(r, state.ours)), mend
        )


@contextmanager
def open_snapshot(driver: Driver, location: str) -> Iterator[Snapshot]:
    """Tasks read files, so a snapshot that is not a folder is first copied to one."""
    job = driver.state.job
    source = source_class(location)[1](driver.input(location), driver.state) if location else None
    with tempfile.TemporaryDirectory(prefix="tidemill-") as copy:
        if source and not source.folder():
            for counts in write_snapshot(job, source, Path(copy)):
                driver.show("copy", counts, None)
                if driver.stop.is_set():
                    raise Stopped("stopped before the end of the copy")
        folder = source and source.folder()
        yield Snapshot(job, folder or copy, is_copy=not folder)


def load(driver: Driver, snapshot: Snapshot, flags: Flags) -> Counter[str]:
    position = snapshot.position(flags.as_of)
    with Dump(driver, "full", [position, snapshot.entries(), flags.rewind], flags.again) as dump:
        if not (dump.is_in_effect or flags.rewind):
            guards.check_floor(driver.state, position)
        if not (dump.is_in_effect or flags.allow_gap or (snapshot.is_copy and not flags.as_of)):
            guards.check_gap(driver.state, position)
        if dump.before and not flags.allow_deletes:
            releases.check_keeps(dump.before, driver.state.ours)
        try:
            return _Full(dump, driver.parts(snapshot), position, flags).run(snapshot.manifest())
        except StepError as error:
            raise StepError(f"{_place(driver, snapshot, error)}{error}") from error.__cause__


class _Full:
    """The passes of one `full`, in the order in which they run."""

    def __init__(self, dump: Dump, parts: Sequence[Part], position: Position, flags: Flags) -> None:
        self._dump, self._state, self._job = dump, dump.state, dump.state.job
        self._position, self._flags = position, flags
        self._archive = [part for part in parts if part.source in self._job.events]
        self._parts = [part for part in parts if part.source in self._job.captured]
        self._polled = [source for source in self._job.inputs.values() if source.options.poll]

    def run(self, manifest: Mapping[str, int]) -> Counter[str]:
        dump, job, before = self._dump, self._job, self._dump.before or self._state.ours
        revives = not dump.is_in_effect and self._survey(manifest, before)
        is_renewed = revives or self._flags.rewind or releases.lacking(before, self._state.ours)
        generation = before.generation + bool(is_renewed and not dump.is_in_effect)
        stamp = STAMP.join(generation, version(job.epoch, self._position, dump.run))
        counts = self._load(stamp)
        if not dump.is_in_effect:
            guards.check_counts(job.captured, counts, manifest, self._flags.allow_deletes)
            _try_logic(dump, self._state.floors() | dict.fromkeys(job.captured, stamp))
            self._try_polls()

        dump.take_effect(lambda stored: self._following(stored, stamp, revives))

        counts += dump.do("replay", [Replay(part) for part in self._archive]) + self._poll()
        holds = self._state.ours.holds
        release = dump.update(lambda ours: replace(ours, holds=holds, is_replaying=False))
        mends = self._flags.mend or release.is_stale or bool(self._state.noted(DOUBT))
        counts += building.build(dump, release, mends, loaded=job.captured)
        self._prune([name for name in job.captured if counts[f"old:{name}"]], stamp)
        counts["swept"] = sum(counts[f"swept:{name}"] for name in job.captured)
        del counts["counted"]
        return counts

    def _survey(self, manifest: Mapping[str, int], before: Release) -> bool:
        """Read the archive through. Say if it is to bring back events that have expired.

        A first archive does: a stream that began without it knew too little to let any expire.
        So does the first after `keep` has grown, or a total by period was added.
        """
        is_first = not releases.following(before, self._state.ours).has_archive
        may_revive = self._flags.rewind or is_first
        horizons = before.horizons if may_revive else {}
        # In an empty store there is nothing to keep from harm, so only a count needs it.
        parts = [part for part in self._archive if self._dump.before or part.source in manifest]
        counts = self._dump.do("survey", [Survey(p, horizons.get(p.source, 0)) for p in parts])
        archived = (name for name, each in self._job.events.items() if not each.options.poll)
        guards.check_counts(archived, counts, manifest, allow_deletes=True)
        return bool(counts["too old"]) or any(map(is_future, horizons.values()))

    def _load(self, stamp: bytes) -> Counter[str]:
        dump, job = self._dump, self._job
        counts = dump.do("load", [Load(part, stamp) for part in self._parts])
        ranges = [(name, *edges) for name in job.captured for edges in dump.ranges(name)]
        counts += dump.do("count", [Count(*each, stamp, self._flags.rewind) for each in ranges])
        repeated = {
            name for name in job.captured if counts[f"read:{name}"] > counts[f"keys:{name}"]
        }
        dump.do(
            "compare", [Compare(part, stamp) for part in self._parts if part.source in repeated]
        )
        return counts

    def _following(self, stored: Release, stamp: bytes, revives: bool) -> Release:
        ours, generation = self._state.ours, int.from_bytes(stamp[STAMP.generation])
        before = self._dump.before or ours
        is_narrower = generation == stored.generation and releases.lacking(stored, ours)
        if is_narrower or (not stored.has_archive and stored.horizons != before.horizons):
            raise TakenOver("a stream began on this store while the dump was loading: run it again")
        if not self._flags.rewind:
            guards.check_floor(self._state, self._position)  # a truncate may have come since
        release = releases.following(stored, ours, generation)
        is_replaying = bool(self._archive or self._polled)
        return replace(
            releases.without_horizons(release) if revives else release,
            # Workers wait until the mirrors hold all that they read.
            holds=release.holds if is_replaying else ours.holds,
            is_replaying=is_replaying,
            has_archive=release.has_archive or bool(self._archive),
            floors=stored.floors | dict.fromkeys(self._job.captured, stamp),
            # No change that was made after the dump began can rightly lie before the snapshot.
            snapshot=LogMark(self._position, self._dump.started + AHEAD_MS),
            rewinds=stored.rewinds + self._flags.rewind,
        )

    def _try_polls(self) -> None:
        if self._polled and self._dump.before:
            tuning = self._dump.driver.tuning
            with closing(Writer(self._job, self._state.store, tuning)) as writer:
                for source in self._polled:
                    Poller(writer, source).probe()

    def _poll(self) -> Counter[str]:
        driver, quiet_until = self._dump.driver, self._dump.quiet_until
        if not self._polled:
            return Counter()
        writer = Writer(self._job, self._state.store, driver.tuning, quiet_until=quiet_until)
        with closing(writer):
            for source in self._polled:
                for _ in Poller(writer, source).poll(from_start=True):
                    driver.show("poll", writer.counts, None)
            writer.finish()
            return writer.counts

    def _prune(self, sources: list[str], stamp: bytes) -> None:
        dump, letters = self._dump, DeadLetters(self._state)
        ranges = ((n, *e) for n in sources for e in dump.ranges(n) + dump.index_ranges(n))
        dump.do("prune", [Prune(*each, stamp) for each in ranges])
        records = (each for each in letters if isinstance(each, RecordLetter))
        letters.remove(
            each.id
            for each in records
            if each.source in self._job.captured and is_replaced(each.version, stamp[STAMP.version])
        )


def _try_logic(dump: Dump, floors: Mapping[str, bytes]) -> None:
    """Refuse new logic that fails at once.

    It skips the chains that read layers or unloaded events: the dump has yet to write those.
    """
    job, before = dump.state.job, dump.before
    if before and before.logic != job.logic and not dump.driver.tuning.error_budget:
        whole = job.inputs if not releases.lacking(before, dump.state.ours) else job.captured
        chains = job.chains.values()
        tried = [c for c in chains if {c.root.name, *(r.source for r in c.reads)} <= whole.keys()]
        try:
            trial.try_chains(dump.state, tried, floors)
        except StepError as error:
            if error.key:  # otherwise an executor did not start, as it may only on the cluster
                raise


def _place(driver: Driver, snapshot: Snapshot, error: StepError) -> str:
    """Find the line of the root that a step failed on. Mirrors do not keep it, so search."""
    files = [each for each in snapshot.files if each[0].source == error.source and error.key]
    if sum(entry.size for _, entry in files) <= MAX_SEARCHED_BYTES:
        for part, _ in files:
            source = driver.state.job.sources[error.source]
            with read_part(source, part) as records:
                for raw in records:
                    with suppress(InputError):
                        if (
                            isinstance(raw, dict)
                            and source.key.of(raw | part.constants) == error.key
                        ):
                            return f"{place(part, records)}: "
    return ""
