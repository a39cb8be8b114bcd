"""The passes of a `full`, in the order in which they run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from msgspec.structs import replace

from tidemill.connectors.files.parts import Part
from tidemill.core.restarts import log_mark
from tidemill.core.writer import Writer
from tidemill.model.errors import (
    NeedsDump,
    StepError,
    TakenOver,
    TidemillError,
)
from tidemill.model.times import AHEAD_MS, is_future
from tidemill.model.upstreams import Upstream
from tidemill.runtime import building, guards, sampling, trial, widening
from tidemill.runtime.dump import Dump
from tidemill.runtime.naming import Given
from tidemill.runtime.snapshots import Live, Origin, check_shards
from tidemill.runtime.stream.polls import Poller
from tidemill.runtime.tasks.events import Replay, Survey
from tidemill.runtime.tasks.history import AddCurrent, EndMissing, ReplayChanges
from tidemill.runtime.tasks.load import Compare, Load, has_each_key_once
from tidemill.runtime.tasks.mend import SweepIndex
from tidemill.runtime.tasks.ranges import Complete, Count, Prune, Recascade, is_replaced
from tidemill.state import batches, drifts, fences, releases
from tidemill.state.keys import after
from tidemill.state.layout import DOUBT, INDEX, MIRROR, POSITION, STAMP
from tidemill.state.letters import DeadLetters
from tidemill.state.needs import Needs, has_source, new_fields, of_epoch, of_history
from tidemill.state.state import State
from tidemill.state.values import RecordLetter, Release, SnapshotMark

MIRRORS = MIRROR.start, after(MIRROR.start)
MOST_SPANS = 1000
"""Each part's first and last key travel in the dump's reports."""


class Flags(NamedTuple):
    """How a command wants its snapshots loaded. Most are options of `tidemill full`."""

    as_of: Given = None
    allow_deletes: bool = False
    allow_gap: bool = False
    rewind: bool = False
    again: bool = False
    mend: bool = False
    """As a rebuild does. `verify --repair` asks for it."""
    sends: bool = True
    """False for `verify --repair`, which goes on to the receivers itself."""
    only: Sequence[str] = ()
    changed: bool = False
    rolls_back: str = ""
    """The revision that a rollback leaves."""


class Full:
    """The passes of one `full`, in the order in which they run."""

    def __init__(self, dump: Dump, origins: Sequence[Origin], flags: Flags) -> None:
        self._dump, self._state, self._job = dump, dump.state, dump.state.job
        self._origins, self._flags = {each.upstream.name: each for each in origins}, flags
        self._loaded = {
            name: (source, upstream)
            for name, (source, upstream) in self._job.floors.items()
            if upstream.name in self._origins and source.name in (flags.only or [source.name])
        }
        """Each source that it loads, with the upstream, by the name of their floor."""
        self._before = dump.before or self._state.ours
        self._needs_all = not dump.is_in_effect and (flags.rewind or self._check_lacking())
        self._taken = {name: origin.take(dump.run) for name, origin in self._origins.items()}
        parts = [part for taken in self._taken.values() for part in taken.parts]
        self._archive = [p for p in parts if isinstance(p, Part) and p.source in self._job.events]
        self._changes = [part for taken in self._taken.values() for part in taken.changes]
        self._parts = [part for part in parts if part.source in self._job.captured]
        self._polled = [source for source in self._job.inputs.values() if source.options.poll]

    def run(self) -> Counter[str]:
        dump, job = self._dump, self._job
        if not dump.is_in_effect:
            self._check_positions()
        revives = not dump.is_in_effect and self._survey()
        is_renewed = bool(revives or self._needs_all)
        if is_renewed or not dump.before:
            self._check_all_given()
        generation = self._before.generation + is_renewed
        stamps = self._stamps(generation)
        is_whole = not dump.is_resumed and stamps.keys() == job.floors.keys()
        lost = batches.overdue(self._state) if is_whole else set()
        counts = self._load(stamps)
        if not dump.is_in_effect:
            self._check_loaded(stamps, counts)
        marks = {} if dump.is_in_effect else {name: self._mark(name) for name in self._origins}

        dump.take_effect(lambda stored: self._following(stored, generation, stamps, marks, revives))

        counts += dump.do("replay", [Replay(part) for part in self._archive]) + self._poll()
        counts += self._rebuild_histories()
        holds = self._state.ours.holds
        release = dump.update(lambda ours: replace(ours, holds=holds, is_replaying=False))
        recascade(dump)
        mends = self._flags.mend or release.is_stale or bool(self._state.noted(DOUBT))
        whole = [n for n, s in job.captured.items() if self._origins.keys() >= set(s.upstreams)]
        counts += building.build(dump, release, mends, loaded=whole)
        batches.forget(self._state, lost)
        return self._prune(stamps, counts)

    def _rebuild_histories(self) -> Counter[str]:
        dump, loaded = self._dump, {source.name for source, _ in self._loaded.values()}
        counts = dump.do("history", [ReplayChanges(part) for part in self._changes])
        kept = {name: past.name for name, past in self._job.histories.items() if name in loaded}
        ranges = dump.driver.ranges
        dump.do("history", [AddCurrent(name, *edges) for name in kept for edges in ranges(name)])
        by_key = {n: INDEX.join((kept[n], *self._job.sources[n].key.fields)) for n in kept}
        ends = [EndMissing(n, *e, dump.started) for n in kept for e in ranges(kept[n], by_key[n])]
        dump.do("history", ends)
        return counts

    def _stamps(self, generation: int) -> dict[str, bytes]:
        run, taken = self._dump.run, self._taken
        return {
            name: STAMP.join(generation, up.version(source, taken[up.name].position, run))
            for name, (source, up) in self._loaded.items()
        }

    def _check_lacking(self) -> bool:
        """Say if the job needs more than the mirrors hold, beyond a new epoch of some upstreams."""
        lacking = set(releases.lacking(self._before, self._state.ours))
        for name, upstream in self._job.upstreams.items():
            if (need := of_epoch(upstream)) in lacking and name not in self._origins:
                raise NeedsDump(f"the store does not hold {need}: give --input {name}=... too")
            lacking.discard(need)
        return bool(lacking)

    def _check_all_given(self) -> None:
        upstreams = {upstream.name for _, upstream in self._job.floors.values()}
        if missing := sorted(upstreams - self._origins.keys()):
            listed = " ".join(f"--input {name}=..." for name in missing)
            raise NeedsDump(f"this dump has to load every upstream: give {listed} too")

    def _check_positions(self) -> None:
        self._check_floors()
        for name, origin in self._origins.items():
            if origin.is_typed and not self._flags.allow_gap:
                guards.check_gap(self._state, origin.upstream, self._taken[name].position)
        if not self._flags.allow_deletes:
            releases.check_keeps(self._before, self._state.ours)

    def _check_floors(self) -> None:
        for name, origin in self._origins.items() if not self._flags.rewind else ():
            at = self._taken[name].position
            guards.check_floor(self._state, origin.upstream, at, self._flags.only)

    def _check_loaded(self, stamps: Mapping[str, bytes], counts: Counter[str]) -> None:
        manifest = {}
        for name, (source, upstream) in self._loaded.items():
            if (given := self._taken[upstream.name].manifest) is None:
                manifest[name] = counts[f"read:{name}"] + counts[f"unread:{name}"]
            elif source.name in given:
                manifest[name] = given[source.name]
        guards.check_counts(stamps, counts, manifest, self._flags.allow_deletes)
        try_logic(self._dump, self._state.floors(stamps))
        self._try_polls()

    def _mark(self, name: str) -> SnapshotMark:
        taken, began = self._taken[name], self._dump.started
        return SnapshotMark(
            taken.position,
            began + AHEAD_MS,
            self._origins[name].end(),
            taken.tables,
            taken.database,
        )

    def _survey(self) -> bool:
        """Read the archive through. Say if it is to bring back events that have expired.

        A first archive does: a stream that began without it knew too little to let any expire.
        So does the first after `keep` has grown, or a total by period was added.
        """
        before = self._before
        archived = [name for name, each in self._job.events.items() if not each.options.poll]
        manifests = (taken.manifest or {} for taken in self._taken.values())
        manifest = {name: rows for each in manifests for name, rows in each.items()}
        is_first = not releases.following(before, self._state.ours).has_archive
        may_revive = self._flags.rewind or is_first
        horizons = before.horizons if may_revive else {}
        # In an empty store there is nothing to keep from harm, so only a count needs it.
        parts = [part for part in self._archive if self._dump.before or part.source in manifest]
        counts = self._dump.do("survey", [Survey(p, horizons.get(p.source, 0)) for p in parts])
        guards.check_counts(archived, counts, manifest, allow_deletes=True)
        histories = (of_history(self._job.inputs[name]) for name in self._job.histories)
        is_new_history = bool(before.horizons) and any(h not in before.holds for h in histories)
        return bool(counts["too old"]) or is_new_history or any(map(is_future, horizons.values()))

    def _load(self, stamps: dict[str, bytes]) -> Counter[str]:
        dump, job, rewinds = self._dump, self._job, self._flags.rewind
        labels = [job.upstreams[p.upstream].floor_name(job.sources[p.source]) for p in self._parts]
        parts = list(zip(self._parts, labels, strict=True))
        if not dump.is_resumed and any(taken.is_long for taken in self._taken.values()):
            sampling.try_sample(dump.driver, self._parts)
        is_first = not (dump.before or dump.is_resumed or self._state.scan(*MIRRORS, 1))
        checks = len(parts) <= MOST_SPANS  # whatever the store holds, so that a load can resume
        counts = dump.read("load", [Load(part, stamps[name], checks) for part, name in parts])
        ordered = [name for name in stamps if has_each_key_once(counts, name)]
        # With no earlier row, no stream so far and no repeated key, a count would find nothing.
        is_alone = is_first and not self._state.stored()
        known = [name for name in ordered if is_alone and len(self._loaded[name][0].upstreams) == 1]
        counts.update({f"keys:{name}": counts[f"read:{name}"] for name in known})
        tasks = [
            Count(source.name, *edges, upstream.name, stamps, rewinds)
            for name, (source, upstream) in self._loaded.items()
            if name not in known
            for edges in dump.driver.ranges(source.name)
        ]
        counts += dump.do("count", tasks)
        repeated = {name for name in stamps if counts[f"read:{name}"] > counts[f"keys:{name}"]}
        again = [Compare(part, stamps[name]) for part, name in parts if name in repeated]
        twice = counts + dump.read("compare", again)
        if not dump.is_in_effect:
            check_shards(self._state, self._origins, self._state.floors(stamps), twice)
        # A database's row that was loaded twice may have left a copy under an earlier parent.
        twice_loaded = {
            source.name
            for name, (source, upstream) in self._loaded.items()
            if isinstance(self._origins[upstream.name], Live)
            and (dump.is_resumed or name in repeated)
        }
        dump.do(
            "mend", [SweepIndex(n, *e) for n in sorted(twice_loaded) for e in dump.index_ranges(n)]
        )
        return counts

    def _following(
        self,
        stored: Release,
        generation: int,
        stamps: dict[str, bytes],
        marks: dict[str, SnapshotMark],
        revives: bool,
    ) -> Release:
        ours, before = self._state.ours, self._before
        is_narrower = generation == stored.generation and set(releases.lacking(stored, ours)) - set(
            releases.lacking(before, ours)
        )
        if is_narrower or (not stored.has_archive and stored.horizons != before.horizons):
            raise TakenOver("a stream began on this store while the dump was loading: run it again")
        self._check_floors()  # a truncate may have come since
        names = {source.name for source, _ in self._loaded.values()}
        release = fences.without(releases.following(stored, ours, generation), names)
        is_replaying = bool(self._archive or self._polled or self._job.histories)
        return replace(
            releases.without_horizons(release) if revives else release,
            # Workers wait until the mirrors hold all that they read.
            holds=release.holds if is_replaying else ours.holds,
            is_replaying=is_replaying,
            has_archive=release.has_archive or bool(self._archive),
            floors=stored.floors | stamps,
            snapshots=stored.snapshots | marks,
            reloads={name: mark for name, mark in stored.reloads.items() if name not in stamps},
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

    def _prune(self, stamps: Mapping[str, bytes], counts: Counter[str]) -> Counter[str]:
        """Return the counts for the dump's summary."""
        dump, letters = self._dump, DeadLetters(self._state)
        loaded = [(source.name, stamps[name], name) for name, (source, _) in self._loaded.items()]
        tasks = [
            Prune(source, *edges, stamp)
            for source, stamp, name in loaded
            if counts[f"old:{name}"]
            for edges in dump.driver.ranges(source) + dump.index_ranges(source)
        ]
        dump.do("prune", tasks)
        letters.remove(
            each.id
            for each in letters
            for source, stamp, _ in loaded
            if isinstance(each, RecordLetter) and each.source == source
            if is_replaced(stamp[STAMP.generation] + each.version, stamp)
        )
        read = {(source.name, upstream.name) for source, upstream in self._loaded.values()}
        drifts.forget(self._state, read, before=dump.started)
        counts["swept"] = sum(counts[f"swept:{name}"] for name in stamps)
        del counts["counted"]
        return counts


class Reload(Full):
    """`full --only`: the passes for some sources, which leave the others and the events alone."""

    def __init__(
        self, dump: Dump, origins: Sequence[Origin], flags: Flags, needs: Needs, era: int
    ) -> None:
        super().__init__(dump, origins, flags)
        self._needs, self._era, self._polled = needs, era, []

    def run(self) -> Counter[str]:
        dump, only = self._dump, self._flags.only
        if not dump.is_in_effect:
            self._check_positions()
        counts = self._load(stamps := self._stamps(self._before.generation))
        building.fill_indexes(dump, sorted({name for name, _ in self._needs.indexes} - {*only}))
        behind = self._complete(stamps)
        if not dump.is_in_effect:
            self._check_loaded(stamps, counts)
        marks = {name: self._mark(up.name) for name, (_, up) in self._loaded.items()}

        def following(stored: Release) -> Release:
            widening.check(self._state, stored, self._era)
            self._check_floors()  # a truncate may have come since
            release = fences.without(releases.following(stored, self._state.ours), only)
            if self._era:
                release = replace(release, holds=self._state.ours.holds)
            return replace(
                checked(self._state, release),
                floors=stored.floors | stamps,
                reloads=stored.reloads | marks,
                rereads=stored.rereads | {up: stored.rereads.get(up, 0) + 1 for up in behind},
            )

        release = dump.take_effect(following, self._job.parts_reading(only))
        counts += self._rebuild_histories()
        recascade(dump)
        counts += building.build(dump, release, release.is_stale, loaded=only)
        return self._prune(stamps, counts)

    def _check_lacking(self) -> bool:
        return False  # its needs have been checked

    def _complete(self, stamps: Mapping[str, bytes]) -> set[str]:
        """Deal with changes that lie after a snapshot, but were read before the widening.

        Only a snapshot in files can be that old. Return the upstreams that must be read again.
        """
        dump, behind = self._dump, set()
        for name, (source, upstream) in self._loaded.items():
            if source.name not in self._needs.sources:
                continue
            is_live = isinstance(self._origins[upstream.name], Live)
            was_held = has_source(self._before, source.name)
            ranges = dump.driver.ranges(source.name)
            fields = new_fields(self._before, source)
            tasks = [Complete(source.name, *e, stamps[name], fields, not is_live) for e in ranges]
            found = dump.do("count", tasks)
            if is_live and found["narrow"]:
                raise TidemillError(
                    f"a worker has written {name} without its new fields: try again"
                )
            if not is_live and (found["later"] or (not was_held and self._was_read(upstream))):
                guards.check_rereading(self._state, upstream)
                dump.do(
                    "mend", [SweepIndex(source.name, *e) for e in dump.index_ranges(source.name)]
                )
                behind.add(upstream.name)
        return behind

    def _was_read(self, upstream: Upstream) -> bool:
        """A stream may have skipped the changes of a source that is new."""
        return not releases.is_new_log(self._before, upstream) and bool(
            self._state.scan(POSITION.start, after(POSITION.start), 1)
            or log_mark(self._state, upstream).position > (0, 0, 0)
        )


def try_logic(dump: Dump, floors: Mapping[str, bytes]) -> None:
    """Refuse new logic that fails at once.

    It skips the chains that read layers or unloaded events: the dump has yet to write those.
    """
    job, before = dump.state.job, dump.before
    if before and before.logic != job.logic and not dump.driver.tuning.error_budget:
        whole = job.inputs if not releases.lacking(before, dump.state.ours) else job.captured
        chains = job.chains.values()
        tried = [c for c in chains if c.sources <= whole.keys()]
        try:
            trial.try_chains(dump.state, tried, floors)
        except StepError as error:
            if error.key:  # otherwise an executor did not start, as it may only on the cluster
                raise


def checked(state: State, release: Release) -> Release:
    """A version that has come meanwhile may have dropped what this one reads."""
    releases.check_mirrors(release, state.ours)
    return release


def recascade(dump: Dump) -> None:
    dump.do("cascade", [Recascade(key.child, key.by) for key in dump.state.job.foreign_keys])
