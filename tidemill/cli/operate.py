"""The commands of the person on call."""

import shlex
import sys
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Annotated

import msgspec
import typer

from tidemill.cli import reports, terminal
from tidemill.cli.shared import Conf, JobPath, Json, Key, On, Store, TableName, running, written
from tidemill.jobfile.load import job_file, load_job, outline
from tidemill.model.errors import SignatureError, TidemillError, unknown
from tidemill.operations import explain as explaining
from tidemill.operations import history
from tidemill.operations import publish as publishing
from tidemill.operations import status as statuses
from tidemill.operations import trace as tracing
from tidemill.operations.doctor import Doctor
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.profile import Profile
from tidemill.runtime.work import unpack
from tidemill.state.state import State
from tidemill.state.values import TraceRequest
from tidemill.stores import open_store

MaxLag = Annotated[float, typer.Option(min=0, help="Seconds of lag above which it is unhealthy.")]


def status(
    job: JobPath,
    json: Json = False,
    max_lag: MaxLag = 60,
    forget: Annotated[
        bool, typer.Option("--forget", help="Drop the workers and staged dumps that have gone.")
    ] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Show the workers, the lag and any dump. Exits 1 if the job is unhealthy."""
    refusals = []
    with ExitStack() as stack:
        opened = partial(running, job, conf, store, or_staged=True, runs=False)
        try:
            state = stack.enter_context(opened())
        except SignatureError as error:  # just when the workers and the lag are most wanted
            state, refusals = stack.enter_context(opened(follows=False)), [str(error)]
        if forget:
            statuses.forget_the_gone(state)
        found, _ = statuses.read(state, max_lag)
    found.problems += refusals
    print(msgspec.json.encode(found).decode() if json else reports.status(found))
    if found.problems:
        raise TidemillError("\n".join(map(reports.printable, found.problems)))


def doctor(
    job: JobPath,
    input: Annotated[
        list[str] | None, typer.Option(help="An input to check as well. Takes NAME=.")
    ] = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Check the store, its clock, the inputs, the receivers and the engine. Exits 1 on a fault."""
    profile, failures = Profile(loaded := load_job(job), conf), 0
    with open_store(profile.location(store)) as opened, closing(profile.container(on)) as container:
        driver = Driver(State(loaded, opened), container, profile.conf)
        for verdict, subject, text in Doctor(driver, on, input).findings():
            print(reports.printable(f"{verdict:4}  {subject}: {text}"), flush=True)
            failures += verdict == "FAIL"
    raise typer.Exit(bool(failures))


def explain(
    job: JobPath,
    table: TableName,
    key: Key,
    json: Json = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Show how a row comes about, or why there is none. Exits 1 if the stored row is wrong."""
    with running(job, conf, store) as state:
        found = explaining.explain(state, table, key)
    print(msgspec.json.encode(found).decode() if json else reports.explanation(found))
    raise typer.Exit(found.is_wrong)


def trace(
    job: JobPath,
    source: Annotated[str | None, typer.Argument(help="The root of a chain, or events.")] = None,
    key: Annotated[list[str] | None, typer.Argument(help="The values of one row's key.")] = None,
    sample: Annotated[
        float | None, typer.Option(min=0, max=1, help="The share to show; 0.01 without a key.")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="End after this many.")] = None,
    json: Json = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Show records as running workers build them, step by step."""
    stop = terminal.stop_on_signal()
    with running(job, conf, store) as state:
        roots = (chain.root.name for chain in state.job.chains.values())
        if source and source not in (known := {*roots, *state.job.events}):
            raise TidemillError(unknown("root of a chain, or source of events,", source, known))
        packed = state.job.sources[source].key.require(key) if source and key else None
        request = TraceRequest(source, packed, (1 if key else 0.01) if sample is None else sample)
        print("waiting for records; Ctrl-C ends", file=sys.stderr)
        with closing(tracing.follow(state, request, stop)) as traces:
            for each in islice(traces, count):
                text = msgspec.json.encode(each).decode() if json else reports.trace(each, True)
                print(text, flush=True)


def publish(
    job: JobPath,
    restore: Annotated[
        bool, typer.Option("--restore", help="Go back to the version before the running one.")
    ] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Have running workers take a changed job. One that would fail is refused."""
    with (running if restore else written)(job, conf, store) as state:
        location = store or (None if conf else state.store.location)
        tuning = Profile(job_file(job), conf).conf.worker
        if restore:
            earlier = publishing.earlier_revision(state)
            folder = job_file(job).resolve().parent / ".tidemill" / "versions" / earlier
            job = str(unpack(revisions.files(state, earlier), folder))
            state = State(load_job(job), state.store)
            print(f"the files of version {earlier} are in {folder}")
        before = state.release()
        try:
            with history.recorded(state, "publish --restore" if restore else "publish"):
                id, workers = publishing.publish(state, tuning, restore)
        except TidemillError as error:
            raise TidemillError(f"{error}\nrefused: the job runs on as it was") from error
        print(f"version {id} is published: {terminal.counted(len(workers), 'worker(s)')} took it")
        release = state.stored() or before
        if not restore and before.rolled_back.keys() - release.rolled_back.keys():
            print("this brings back a version that had been rolled back")
        if release.unready:
            print(
                f"until a rebuild, these keep the rows that they have: {', '.join(release.unready)}"
            )
        if release.is_stale:
            profile = ["--conf", conf] if conf else []
            profile += ["--store", location] if location and (store or restore) else []
            print("earlier logic wrote the rows that are there; to bring them up to date, run:")
            print(" ", shlex.join(["tidemill", "rebuild", job, *profile]))


def serve(
    job: JobPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8470,
    host: Annotated[
        str, typer.Option(help="The address to bind. Any but loopback needs TIDEMILL_TOKEN.")
    ] = "127.0.0.1",
    push: Annotated[
        str | None, typer.Option(help="Push the metrics to this OpenTSDB, as http://HOST:PORT.")
    ] = None,
    max_lag: MaxLag = 60,
    control: Annotated[
        bool,
        typer.Option(
            "--control", help="Let the console run and edit the job. Needs TIDEMILL_CONTROL_TOKEN."
        ),
    ] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Serve the tables, the metrics and the console over HTTP."""
    try:
        from tidemill.operations.serve.app import run
    except ModuleNotFoundError as error:
        remedy = "run pip install '.[serve]' in Tidemill's folder"
        raise TidemillError(f"serve needs {error.name}: {remedy}") from error
    loaded = outline(job)
    profile = Profile(loaded, conf)
    run(loaded, profile, profile.location(store), (host, port), push, max_lag, control)
