"""The options that commands share, and how a command opens its job, store and container."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import Annotated, Any, TextIO

import msgspec
import typer

from tidemill.cli import terminal
from tidemill.core.feed import Input
from tidemill.jobfile.load import just_its_name, load_job, outline
from tidemill.model.errors import (
    JobError,
    ReceiverError,
    Stopped,
    StoreError,
    TidemillError,
    described,
    outcome_of,
)
from tidemill.model.job import Job
from tidemill.model.times import now_ms
from tidemill.operations import history
from tidemill.operations.control import StopRequests
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver, absolute
from tidemill.runtime.profile import Profile
from tidemill.state import dumps
from tidemill.state.heartbeat import note_failed_start
from tidemill.state.state import State

JobPath = Annotated[str, typer.Argument(metavar="JOB", help="The job's folder or file.")]
TableName = Annotated[str, typer.Argument(metavar="TABLE")]
Key = Annotated[list[str], typer.Argument(help="A value for each field of the key.")]
Json = Annotated[bool, typer.Option("--json", help="Print it as JSON.")]
Summary = Annotated[bool, typer.Option("--json", help="Print a summary as JSON, even on failure.")]
Yes = Annotated[bool, typer.Option("--yes", help="Go ahead without asking.")]
Scratch = Annotated[str | None, typer.Option(help="An unused store to work in.")]
AllowDeletes = Annotated[
    bool,
    typer.Option(
        "--allow-deletes", help="Accept a snapshot that deletes over a tenth of a source."
    ),
]
AllowGap = Annotated[
    bool, typer.Option("--allow-gap", help="Accept a position far ahead of the live stream.")
]
Conf = Annotated[str | None, typer.Option(help="A profile: a name in conf/, or a file.")]
Store = Annotated[str | None, typer.Option(help="A folder, or hbase://HOST:PORT/PREFIX.")]
On = Annotated[str, typer.Option(help="The engine to run on: local, hadoop, spark or beam.")]
AsOf = Annotated[
    list[str] | None,
    typer.Option(help="Log position of the first change that the snapshot lacks. Takes NAME=."),
]
Again = Annotated[bool, typer.Option("--again", help="Bring back a version that was rolled back.")]
BasedOn = Annotated[
    str,
    typer.Option(
        metavar="VERSION",
        help="Refuse unless the store runs this version. Changed rules count as edits of it.",
    ),
]
Budget = Annotated[
    int | None,
    typer.Option(min=0, help="Keep up to this many bad records as dead letters, and go on."),
]


WITHOUT_FIGURES = "plan", "deploy", "rollback"
RECORDED = "full", "rebuild", "deploy", "rollback", "backfill", "erase", "purge", "verify"


def drive(
    command: str,
    job: str | Job,
    on: str,
    conf: str | None,
    location: str | None,
    action: Callable[[Driver], Counter[str]],
    error_budget: int | None = None,
    based_on: str = "",
) -> Counter[str]:
    started, stop = time.monotonic(), terminal.stop_on_signal()
    job = replace(load_job(job), based_on=based_on) if based_on else load_job(job)
    profile = Profile(job, conf)
    if error_budget is not None:
        profile.tune(error_budget=error_budget)
    with ExitStack() as stack:
        container = stack.enter_context(closing(profile.container(on)))
        state, figures = State(job, stack.enter_context(profile.store(location))), Counter[str]()
        if command in RECORDED:
            figures = stack.enter_context(history.recorded(state, command))
        show = stack.enter_context(terminal.progress())
        requests = StopRequests(state, is_stream=command == "stream")

        def watch(stage: str, counts: Counter[str], done: float | None) -> None:
            show(stage, counts, done)
            if requests.has_new():
                stop.set()

        counts = action(Driver(state, container, profile.conf, stop, watch))
        figures.update(terminal.figures(counts))
    seconds = time.monotonic() - started
    # A plan, or a deploy that only switches the workers, has no figures and yet has news.
    what = terminal.describe(counts, "done" if command in WITHOUT_FIGURES else "nothing new")
    print(f"{command} of {job.name}: {what} in {seconds:.1f} s", file=sys.stderr)
    return counts


@contextmanager
def summary(command: str, is_wanted: bool, file: TextIO | None = None) -> Iterator[dict[str, Any]]:
    """For `--json`: print one line however the block ends. It may add `counts`, and more."""
    started = time.monotonic()
    found: dict[str, Any] = {"command": command, "outcome": "ok", "error": None}
    try:
        yield found
    except Exception as error:
        found |= {"outcome": outcome_of(error), "error": described(error)}
        raise
    finally:
        if is_wanted:
            counts = terminal.figures(found.get("counts", {}))
            more = {"counts": counts, "seconds": round(time.monotonic() - started, 1)}
            print(msgspec.json.encode(found | more).decode(), file=file, flush=True)


def written(
    path: str | Job, conf: str | None, location: str | None, or_staged: bool = False
) -> AbstractContextManager[State]:
    """Open a store that holds the job or, with `or_staged`, a first dump of it."""
    return _opened(load_job(path), conf, location, or_staged)


@contextmanager
def running(
    path: str,
    conf: str | None,
    location: str | None,
    or_staged: bool = False,
    runs: bool = True,
    follows: bool = True,
) -> Iterator[State]:
    """As `written`, but with the version that the workers run, even if these files are broken.

    Unless the command `runs` the job, it gets only an outline. Unless it `follows` the store, that
    is of these files.
    """
    try:
        job, mistakes = (load_job if runs else outline)(path), None
    except JobError as error:
        if not (named := just_its_name(path)):
            raise
        job, mistakes = named, error
    with _opened(job, conf, location, or_staged) as state:
        is_live = follows and Profile(job, conf).conf.worker.live
        id = ours = revisions.id_of(job) if is_live else ""
        if ours or not runs:
            state, id = (revisions.running if runs else revisions.outlined)(state, ours)
        if id != ours:
            print(f"using the store's version {id}, which differs from {path}", file=sys.stderr)
        elif mistakes:
            raise mistakes
        yield state


def live_job(path: str, conf: str | None, location: str | None) -> Job:
    """Return the version that wrote the rows, if these files have other logic, as after an edit."""
    with _opened(job := load_job(path), conf, location) as state:
        if state.release().logic == job.logic or not Profile(job, conf).conf.worker.live:
            return job
        live, id = revisions.running(state, revisions.id_of(job))
    print(f"using the store's version {id}, which differs from {path}", file=sys.stderr)
    return replace(live.job, place=job.place or job.path)


def stored_job(path: str, conf: str | None, location: str | None) -> Job:
    """Return the version that the workers run or, if the store has none, these files."""
    named = just_its_name(path) or load_job(path)
    profile = Profile(named, conf)
    with profile.store(location) as store:
        state = State(named, store)
        if not (profile.conf.worker.live and revisions.history(state)):
            return load_job(path)
        live, id = revisions.running(state, "")
    return replace(live.job, place=named.path, based_on=id)


def by_name(path: str, conf: str | None, location: str | None) -> AbstractContextManager[State]:
    """Open the store for a command that needs none of the job's code, even if that is broken."""
    return _opened(just_its_name(path) or load_job(path), conf, location, or_staged=True)


@contextmanager
def noting_failure(
    path: str, conf: str | None, location: str | None, inputs: list[str] | None
) -> Iterator[None]:
    """Have `status` show a stream that fails before it has a worker, even on a broken job file."""
    started = now_ms()
    try:
        yield
    except Exception as error:
        if not isinstance(error, Stopped | StoreError | ReceiverError):
            with suppress(TidemillError):
                with _opened(just_its_name(path) or load_job(path), conf, location) as state:
                    note_failed_start(state, _names(state, inputs), error, started)
        raise


def _names(state: State, inputs: list[str] | None) -> dict[str, str]:
    """Return each input's upstream, by its name. The job file may not load, so ask the store."""
    upstreams = list(state.release().epochs)
    found = {}
    for text in inputs or [""]:
        name, _, location = text.partition("=")
        if name not in upstreams:
            name, location = upstreams[0] if len(upstreams) == 1 else "", text
        found[Input(absolute(location)).name] = name
    return found


@contextmanager
def _opened(
    job: Job, conf: str | None, location: str | None, or_staged: bool = False
) -> Iterator[State]:
    with Profile(job, conf).store(location) as store:
        state = State(job, store)
        if not (state.stored() or (or_staged and dumps.notes(state))):
            remedy = "check --store and --conf, or run `tidemill full` first"
            raise TidemillError(f"{store.location} holds nothing of {job.name}: {remedy}")
        yield state
