"""Parity as a unit test: stream made-up histories, and compare each with a full dump."""

import random
from collections.abc import Iterable, Mapping
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import time_machine
from msgspec.structs import replace

from tidemill.connectors.files.parts import read_part
from tidemill.connectors.files.snapshot import Snapshot
from tidemill.core.events.firing import Firing
from tidemill.core.runner import Column
from tidemill.core.versions import past_versions
from tidemill.core.writer import Role, Writer
from tidemill.jobfile.code import forget_modules
from tidemill.jobfile.load import JobLike, load_job
from tidemill.model.change import Change, collapse, delete, event, upsert
from tidemill.model.errors import FoldError, InputError, StepError
from tidemill.model.job import Job, Step
from tidemill.model.records import Record
from tidemill.model.settings import Tuning
from tidemill.model.times import END_OF_TIME
from tidemill.state.keys import after
from tidemill.state.rows import RowCodec
from tidemill.stores import Cells
from tidemill.stores.memory import MemoryStore
from tidemill.testing.histories import Delivery, make, shrink
from tidemill.testing.sandbox import read_row

ROWS_FROM_A_FOLDER = 30
IMPURE = "for the same inputs. Does it read the clock or chance, or keep state between records?"
LATER = timedelta(days=400, hours=7, minutes=11, seconds=13)
"""When the dump runs: no part of the date or the time is the same as for the stream."""


def check_parity(
    job: JobLike,
    rows: Mapping[str, Iterable[Mapping[str, Any]]] | str | Path,
    *,
    histories: int = 30,
    seed: int = 0,
) -> None:
    """Raise AssertionError, with a short history, if streaming can differ from a full dump.

    `rows` gives a few rows for each source, or names a snapshot folder to take them from.
    """
    __tracebackhide__ = True
    loaded, dice = load_job(job), random.Random(seed)
    given = _from_folder(loaded, str(rows)) if isinstance(rows, str | Path) else rows
    records = {
        name: [read_row(loaded.source(name, None), row) for row in given[name]] for name in given
    }
    if not any(records.values()):
        raise InputError("check_parity needs some rows")
    written = 0
    for _ in range(histories):
        history = make(loaded, records, dice)
        problem, count = _compare(loaded.path, history)
        written += count
        if problem:
            short = shrink(history, lambda each: bool(_compare(loaded.path, each)[0]))
            # A step that depends on chance may not fail twice.
            again = _compare(loaded.path, short)[0]
            lines = (f"  {each}" for each in (short if again else history))
            raise AssertionError("\n".join([again or problem, f"History (seed {seed}):", *lines]))
    if not written:
        raise AssertionError("no history wrote a row: give rows that pass the job's filters")


class _Crash(BaseException):
    pass


class _FragileStore(MemoryStore):
    calls_left: int | None = None

    def __getattribute__(self, name: str) -> Any:
        calls = "get", "put", "delete", "replace", "add", "members", "enter", "withdraw"
        if name in calls and self.calls_left:
            self.calls_left -= 1
            if not self.calls_left:
                raise _Crash
        return super().__getattribute__(name)


class _Run:
    """A job as in a new process, with what each step gave when each root was last built."""

    def __init__(self, path: Path) -> None:
        forget_modules()
        self.job, self.store = load_job(path), _FragileStore()
        self.values: dict[tuple[str, bytes], dict[str, str]] = {}

    def writer(self, role: Role = "command") -> Writer:
        tuning = Tuning(fanout_rows=1)
        writer = Writer(self.job, self.store, tuning, watch=self._remember, role=role)
        writer.state.claim_as_scratch()
        return writer

    def change(self, delivery: Delivery) -> Change:
        if delivery.source in self.job.events:
            return event(self.job.events[delivery.source], delivery.row, self.job.epoch)
        source = self.job.sources[delivery.source]
        at = self.job.upstream_of(source).version(source, (0, delivery.position, 0))
        made = (delete if delivery.is_delete else upsert)(source, delivery.row, at)
        return replace(made, time_ms=delivery.time_ms)

    def table(self, name: str) -> dict[bytes, Cells]:
        return {key: cells for page in self.store.pages(name) for key, cells in page.items()}

    def _remember(self, step: Step | None, columns: Mapping[str, Column], micros: float) -> None:
        root = next(iter(columns))
        for name in step.outputs if step else ():
            texts = {at[0]: "" for at in columns[root].lineages}
            for at, value in zip(*columns[name], strict=True):
                texts[at[0]] += repr(value)
            for key, text in texts.items():
                self.values.setdefault((root, key), {})[name] = text


def _stream(path: Path, history: list[Delivery]) -> _Run:
    run = _Run(path)
    writer = run.writer("stream")
    try:
        for (_, crash), batch in groupby(history, lambda each: (each.batch, each.crash)):
            changes, run.store.calls_left = list(map(run.change, batch)), crash
            try:
                writer.apply(changes, is_logged=True)
                if crash:  # the windows close too early, as they would on a disordered input
                    _fire(writer)
            except _Crash:
                writer.close()
                writer = run.writer("stream")
                writer.apply(changes, is_logged=True)
        run.store.calls_left = None
        writer.finish()
        _fire(writer)
    finally:
        run.store.calls_left = None
        writer.close()
    return run


def _dump(path: Path, history: list[Delivery]) -> _Run:
    with time_machine.travel(datetime.now(UTC) + LATER):
        run = _Run(path)
        changes = list(map(run.change, history))
        with closing(run.writer()) as writer:
            changes = collapse(writer.admit(changes + past_versions(writer.state.job, changes)))
            writer.prune(writer.absorb([change for change in changes if change.value]))
            for chain in (run.job.chains[name] for level in run.job.levels for name in level):
                start = writer.mirror.prefixes[chain.root.name]
                for pending in writer.build_range(chain, start, after(start)):
                    writer.prune(pending)
                for name in run.job.folds.keys() & chain.tables:
                    for folded in writer.fold_all(name, END_OF_TIME):
                        writer.prune(folded)
            _fire(writer)
    return run


def _fire(writer: Writer) -> None:
    for _ in Firing(writer).fire(END_OF_TIME, range(writer.state.job.shards)):
        writer.finish()


def _compare(path: Path, history: list[Delivery]) -> tuple[str, int]:
    """Return what went wrong, if anything, and the number of rows that were compared."""
    try:
        streamed, dumped = _stream(path, history), _dump(path, history)
    except (StepError, FoldError) as error:
        return str(error), 0
    compared = 0
    for name, table in dumped.job.tables.items():
        ours, theirs = streamed.table(name), dumped.table(name)
        compared += len(theirs)
        for key in sorted(ours.keys() | theirs.keys()):
            if ours.get(key) == theirs.get(key):
                continue
            place = f"{name}, row {key.decode(errors='replace')}"
            problem = f"{place}: only the {'stream' if key in ours else 'full dump'} has it"
            if key in ours and key in theirs:
                left, right = (RowCodec(table).record(key, rows[key]) for rows in (ours, theirs))
                field = next(field for field in left if repr(left[field]) != repr(right[field]))
                problem = (
                    f"{place}, cell {field!r}: streamed {left[field]!r}, dumped {right[field]!r}"
                )
            own = [(table.root.name, RowCodec(table).root(key) or b"")] if table.is_per_root else []
            if (fold := dumped.job.folds.get(name)) and fold.use and not _differs(streamed, dumped):
                return f"{problem}\nThe fold {fold.use} gave different results {IMPURE}", 0
            return f"{problem}\n{_blame(streamed, dumped, own)}", 0
    return "", compared


def _blame(streamed: _Run, dumped: _Run, roots: list[tuple[str, bytes]]) -> str:
    step = _differs(streamed, dumped, roots)
    return f"Step {step!r} gave different results {IMPURE}" if step else "No step's results differ."


def _differs(streamed: _Run, dumped: _Run, roots: Iterable[tuple[str, bytes]] = ()) -> str:
    """Name the first step that does, for these roots or else for any."""
    for root in roots or dumped.values:
        ours, theirs = (run.values.get(root, {}) for run in (streamed, dumped))
        chain = dumped.job.chains.get(root[0])
        for step in chain.steps if chain else ():
            if any(ours.get(name) != theirs.get(name) for name in step.outputs):
                return step.name
    return ""


def _from_folder(job: Job, folder: str) -> dict[str, list[Record]]:
    rows: dict[str, list[Record]] = {name: [] for name in job.inputs}
    snapshots = (Snapshot(job, folder, name, has_events=not name) for name in job.upstreams)
    for part in {
        (part.source, part.path): part for each in snapshots for part, _ in each.files
    }.values():
        source = job.sources[part.source]
        with read_part(source, part) as records:
            for raw in islice(records, ROWS_FROM_A_FOLDER - len(rows[source.name])):
                if not isinstance(raw, dict):
                    raise raw.error
                rows[source.name].append(
                    {f: (raw | part.constants).get(f) for f in source.declared}
                )
    return rows
