"""The options that commands share, and how a command opens its job, store and container."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Annotated

import typer

from tidemill.cli import terminal
from tidemill.core.feed import Input
from tidemill.jobfile.load import just_its_name, load_job
from tidemill.model.errors import JobError, ReceiverError, Stopped, StoreError, TidemillError
from tidemill.model.job import Job
from tidemill.model.times import now_ms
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
Conf = Annotated[str | None, typer.Option(help="A profile: a name in conf/, or a file.")]
Store = Annotated[str | None, typer.Option(help="A folder, or hbase://HOST:PORT/PREFIX.")]
On = Annotated[str, typer.Option(help="The engine to run on: local, hadoop, spark or beam.")]
AsOf = Annotated[
    list[str] | None,
    typer.Option(help="Log position of the first change that the snapshot lacks. Takes NAME=."),
]
Again = Annotated[
    bool, typer.Option("--again", help="Bring back a version that `publish --restore` rolled back.")
]
Budget = Annotated[
    int | None,
    typer.Option(min=0, help="Keep up to this many bad records as dead letters, and go on."),
]


def drive(
    command: str,
    path: str,
    on: str,
    conf: str | None,
    location: str | None,
    action: Callable[[Driver], Counter[str]],
    error_budget: int | None = None,
) -> Counter[str]:
    started, stop = time.monotonic(), terminal.stop_on_signal()
    job = load_job(path)
    profile = Profile(job, conf)
    if error_budget is not None:
        profile.tune(error_budget=error_budget)
    with (
        closing(profile.container(on)) as container,
        profile.store(location) as store,
        terminal.progress() as show,
    ):
        counts = action(Driver(State(job, store), container, profile.conf, stop, show))
    seconds = time.monotonic() - started
    print(
        f"{command} of {job.name}: {terminal.describe(counts)} in {seconds:.1f} s", file=sys.stderr
    )
    return counts


def written(
    path: str, conf: str | None, location: str | None, or_staged: bool = False
) -> AbstractContextManager[State]:
    """Open a store that holds the job or, with `or_staged`, a first dump of it."""
    return _opened(load_job(path), conf, location, or_staged)


@contextmanager
def running(
    path: str, conf: str | None, location: str | None, or_staged: bool = False
) -> Iterator[State]:
    """As `written`, but with the version that the workers run, even if these files are broken."""
    try:
        job, mistakes = load_job(path), None
    except JobError as error:
        if not (named := just_its_name(path)):
            raise
        job, mistakes = named, error
    with _opened(job, conf, location, or_staged) as state:
        if Profile(job, conf).conf.worker.live:
            state, id = revisions.running(state, revisions.id_of(job))
        if state.job is not job:
            print(f"using the store's version {id}, which differs from {path}", file=sys.stderr)
        elif mistakes:
            raise mistakes
        yield state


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
