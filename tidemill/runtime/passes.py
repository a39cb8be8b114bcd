"""`full` and `rebuild`: the order of their passes, and the guards."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tidemill.connectors.files.parts import place, read_part
from tidemill.connectors.files.snapshot import Snapshot, write_snapshot
from tidemill.core.restarts import note_snapshot
from tidemill.core.source import source_class
from tidemill.model.change import Position, describe_position, split_version, version
from tidemill.model.errors import InputError, StepError, Stopped, TidemillError
from tidemill.runtime.driver import Driver
from tidemill.runtime.dump import Dump
from tidemill.runtime.tasks.events import Replay
from tidemill.runtime.tasks.load import Compare, Load
from tidemill.runtime.tasks.ranges import Count, Prune
from tidemill.state.layout import STAMP
from tidemill.state.letters import DeadLetters
from tidemill.state.state import State
from tidemill.state.values import RecordLetter

MAX_SWEPT_SHARE = 0.1
MAX_SEARCHED_BYTES = 256 << 20


def full(
    driver: Driver, folder: str, as_of: str | None = None, allow_deletes: bool = False
) -> Counter[str]:
    """Make the tables what the snapshot, and every change known to be later, give."""
    with open_snapshot(driver, folder) as snapshot:
        return load(driver, snapshot, as_of, allow_deletes)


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
        yield Snapshot(job, (source and source.folder()) or copy)


def load(
    driver: Driver, snapshot: Snapshot, as_of: str | None, allow_deletes: bool
) -> Counter[str]:
    state, job = driver.state, driver.state.job
    position, manifest = snapshot.position(as_of), snapshot.manifest()
    check_floor(state, position)
    parts = driver.parts(snapshot)
    with Dump(driver, "full", [position, snapshot.entries()]) as dump:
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
        letters.remove(
            e.id for e in records if e.source in job.captured and e.version < stamp[STAMP.version]
        )
        counts["swept"] = sum(counts[f"swept:{name}"] for name in job.captured)
        del counts["counted"]
        return counts


def rebuild(driver: Driver) -> Counter[str]:
    """Build every row again from the mirrors."""
    if not (stored := driver.state.stored()):
        raise TidemillError("the store holds nothing of this job: run `tidemill full` first")
    driver.state.check_mirrors(stored)
    with Dump(driver, "rebuild", []) as dump:
        return dump.build()


def check_floor(state: State, position: Position) -> None:
    for floor in filter(None, state.floors().values()):
        epoch, reached, _ = split_version(floor[STAMP.version])
        if (state.job.epoch, position) < (epoch, reached):
            ours, theirs = (
                describe_position(p, state.job.position_kind) for p in (position, reached)
            )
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
