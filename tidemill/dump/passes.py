"""The order of a dump's passes, its guards, and how it resumes."""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from tidemill import plugins
from tidemill.dump.events import Expire, Fire, Redo, Replay
from tidemill.dump.load import Compare, Load
from tidemill.dump.ranges import Build, Count, Prune
from tidemill.dump.task import Task
from tidemill.errors import InputError, StepError, TidemillError
from tidemill.events import expiry
from tidemill.events.clock import oldest_timer
from tidemill.events.intake import keeps
from tidemill.events.progress import Progress
from tidemill.formats.parts import place, read_part
from tidemill.formats.snapshot import Snapshot
from tidemill.protocol.change import Position, describe_position, split_version, version
from tidemill.protocol.copies import copy_of
from tidemill.protocol.letters import DeadLetters, RecordLetter
from tidemill.protocol.mirror import ROWS_PER_CUT, Mirror
from tidemill.protocol.state import State
from tidemill.protocol.writer import Writer
from tidemill.run import versions
from tidemill.run.board import Board, Stopped
from tidemill.run.driver import Driver
from tidemill.stream.polls import Poller
from tidemill.stream.restarts import note_snapshot
from tidemill.times import now_ms
from tidemill.watch.pulse import DUMP, Heart, Pulse

MAX_SWEPT_SHARE = 0.1
MAX_SEARCHED_BYTES = 256 << 20


class Unfinished(msgspec.Struct, frozen=True):
    command: str
    signature: str
    run: int
    stage: str = "start"


def unfinished(state: State) -> Unfinished | None:
    note = state.noted("dump")
    return msgspec.json.decode(note, type=Unfinished) if note else None


def full(
    driver: Driver, folder: str, as_of: str | None = None, allow_deletes: bool = False
) -> Counter[str]:
    """Make the tables what the snapshot, and every change known to be later, give."""
    with open_snapshot(driver, folder) as snapshot:
        return load(driver, snapshot, as_of, allow_deletes)


@contextmanager
def open_snapshot(driver: Driver, location: str) -> Iterator[Snapshot]:
    if location and not location.startswith("mysql://"):
        yield Snapshot(driver.state.job, location)
        return
    with tempfile.TemporaryDirectory(prefix="tidemill-") as folder:
        copy = plugins.load("feed", "mysql").snapshot if location else lambda *nothing: ()
        for counts in copy(driver.input(location), driver.state, Path(folder)):
            driver.show("copy", counts, None)
            if driver.stop.is_set():
                raise Stopped("stopped before the end of the copy")
        yield Snapshot(driver.state.job, folder)


def load(
    driver: Driver, snapshot: Snapshot, as_of: str | None, allow_deletes: bool
) -> Counter[str]:
    state, job = driver.state, driver.state.job
    position, manifest = snapshot.position(as_of), snapshot.manifest()
    check_floor(state, position)
    parts = driver.parts(snapshot)
    dump = _Dump(driver, "full", [position, snapshot.entries()])
    stamp = state.view().generation + version(job.epoch, position, dump.run)
    archive = [part for part in parts if part.source in job.events]
    parts = [part for part in parts if part.source in job.captured]

    counts = dump.do("load", [Load(part, stamp) for part in parts])
    ranges = [(name, *edges) for name in job.captured for edges in dump.ranges(name)]
    counts += dump.do("count", [Count(*each, stamp) for each in ranges])
    repeated = [
        part for part in parts if counts[f"read:{part.source}"] > counts[f"keys:{part.source}"]
    ]
    dump.do("compare", [Compare(part, stamp) for part in repeated])
    _check_counts(job.captured, counts, manifest, allow_deletes)

    check_floor(state, position)
    state.view()
    if job.captured:
        state.raise_floors(stamp, job.captured)
        note_snapshot(state, position)
    counts += dump.do("replay", [Replay(part) for part in archive])
    _check_counts({part.source for part in archive}, counts, manifest, allow_deletes=True)
    counts += dump.poll()
    state.publish(loaded=True)
    try:
        counts += dump.build()
    except StepError as error:
        raise StepError(f"{_place(driver, snapshot, error)}{error}") from error.__cause__
    outdated = [name for name in job.captured if counts[f"old:{name}"]]
    ranges = [(name, *edges) for name in outdated for edges in dump.ranges(name, indexes=True)]
    dump.do("prune", [Prune(*each, stamp) for each in ranges])
    letters = DeadLetters(state)
    records = (each for each in letters if isinstance(each, RecordLetter))
    letters.remove(e.id for e in records if e.source in job.captured and e.version < stamp[2:])
    dump.finish()
    counts["swept"] = sum(counts[f"swept:{name}"] for name in job.captured)
    del counts["counted"]
    return counts


def rebuild(driver: Driver) -> Counter[str]:
    """Build every row again from the mirrors."""
    if not (stored := driver.state.stored()):
        raise TidemillError("the store holds nothing of this job: run `tidemill full` first")
    driver.state.check_mirrors(stored)
    dump = _Dump(driver, "rebuild", [])
    counts = dump.build()
    dump.finish()
    return counts


class _Dump:
    """One run of passes. It carries on an unfinished one that had the same job and input."""

    def __init__(self, driver: Driver, command: str, input: object) -> None:
        self._show, self._driver = driver.show, replace(driver, show=self._report)
        self._state = state = driver.state
        self._heart, self._counts = Heart(state, Pulse(DUMP)), Counter[str]()
        copied = [] if state.noted("scratch") else [t for t in state.job.tables.values() if t.redis]
        self._copies = [copy_of(state.job, table) for table in copied]
        self._mirror = Mirror(state)
        text = msgspec.json.encode([command, state.job.logic, state.job.epoch, input])
        signature = hashlib.sha256(text).hexdigest()
        earlier = unfinished(state)
        if earlier and earlier.signature == signature:
            self._note = earlier
        else:
            for copy in self._copies:
                copy.begin_filling()
            versions.take_over(state)
            self._note = Unfinished(command, signature, state.store.ticket(state.table))
            if earlier:
                Board(state, "", earlier.run).clear(finished=True)
        self.run = self._note.run
        state.note("dump", msgspec.json.encode(self._note))

    def do(self, stage: str, tasks: Sequence[Task]) -> Counter[str]:
        if self._driver.stop.is_set():
            raise Stopped("stopped before the end: the same command resumes from here")
        if not tasks:
            return Counter()
        self._leave(msgspec.json.encode(msgspec.structs.replace(self._note, stage=stage)))
        counts = self._driver.run(stage, self.run, {task.name: task.encode() for task in tasks})
        self._counts += counts
        return counts

    def _report(self, stage: str, counts: Counter[str], done: float | None) -> None:
        self._show(stage, counts, done)
        if now_ms() >= self._heart.pulse.seen + 1000:
            self._heart.pulse.done = done
            self._heart.beat(self._counts + counts)

    def build(self) -> Counter[str]:
        """One pass for each layer, and then those that go by time."""
        job, counts = self._state.job, Counter[str]()
        for roots in job.levels:
            counts += self.do("build", [Build(r, *e) for r in roots for e in self.ranges(r)])
        shards = range(job.shards if job.nodes or job.absences else 0)
        counts += self.do("windows", [Redo(shard) for shard in shards if job.nodes])
        counts += self.do("windows", [Fire(shard) for shard in shards])
        if keeps(job):
            # A stream beside this dump may be behind it.
            slowest, oldest = Progress(self._state).slowest(), oldest_timer(self._state)
            limit = min(self.run, slowest.time if slowest else self.run, oldest or self.run)
            horizons = expiry.advance(self._state, limit)
            for name in (each.name for each in expiry.expiring(job) if each.name in horizons):
                counts += self.do("expire", [Expire(name, *edges) for edges in self.ranges(name)])
            tables = [name for name in job.tables if f"table {name}" in horizons]
            counts += self.do("expire", list(map(Expire, tables)))
        return counts

    def poll(self) -> Counter[str]:
        with closing(self._writer()) as writer:
            for source in self._state.job.inputs.values():
                for _ in (
                    Poller(writer, source).poll(from_start=True) if source.options.poll else ()
                ):
                    self._driver.show("poll", writer.counts, None)
            writer.finish()
            return writer.counts

    def _writer(self) -> Writer:
        writer = Writer(self._state.job, self._state.store, self._driver.tuning)
        writer.quiet_until = self.run
        return writer

    def ranges(self, source: str, indexes: bool = False) -> list[tuple[bytes, bytes]]:
        prefixes = [self._mirror.prefixes[source]]
        if indexes:
            prefixes += [index.prefix for index in self._mirror.indexes[source].values()]
        total = ROWS_PER_CUT * len(self._mirror.cuts(prefixes[0]))
        rows = self._driver.task_size(self._driver.tuning.task_rows, total, 8 * ROWS_PER_CUT)
        return [edges for prefix in prefixes for edges in self._mirror.ranges(prefix, rows)]

    def finish(self) -> None:
        for copy in self._copies:
            copy.end_filling()
        if (stored := self._state.stored()) and stored.logic == self._state.job.logic:
            self._state.note("stale", b"")
        self._heart.pulse.ended = "finished"
        self._heart.beat(self._counts)
        self._leave(b"")
        Board(self._state, "", self.run).clear(finished=True)

    def _leave(self, note: bytes) -> None:
        """Update the note of this run, unless another dump has put its own there."""
        if (current := unfinished(self._state)) and current.run == self.run:
            self._state.note("dump", note)


def check_floor(state: State, position: Position) -> None:
    for floor in filter(None, state.floors().values()):
        epoch, reached = split_version(floor[2:])
        if (state.job.epoch, position) < (epoch, reached):
            ours, theirs = (describe_position(p, state.job.versions) for p in (position, reached))
            raise TidemillError(
                f"this snapshot ({ours}) is older than the last one, or the last truncate "
                f"({theirs}): take a newer one, or raise `epoch` if the log has started again"
            )


def _check_counts(
    sources: Iterable[str], counts: Counter[str], manifest: dict[str, int], allow_deletes: bool
) -> None:
    problems = []
    for name in sources:
        read, kept, swept = (counts[f"{what}:{name}"] for what in ("read", "kept", "swept"))
        read += counts[f"unread:{name}"]
        if manifest.get(name, read) != read:
            problems.append(f"{name} has {read:,} rows, but _counts.json says {manifest[name]:,}")
        elif allow_deletes:
            continue
        elif swept > MAX_SWEPT_SHARE * (kept + swept):
            problem = f"the snapshot would delete {swept:,} of the {kept + swept:,} rows of {name}"
            problems.append(f"{problem}; if it is not cut short, add --allow-deletes")
        elif swept and counts[f"keyless:{name}"]:
            problem = f"the snapshot would delete {swept:,} rows of {name}, but has bad records"
            problems.append(f"{problem} that may be those rows; if not, add --allow-deletes")
        elif not read and name not in manifest:
            problems.append(f"the snapshot has no rows of {name}; if so, add --allow-deletes")
    if problems:
        raise InputError("\n".join(problems))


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
