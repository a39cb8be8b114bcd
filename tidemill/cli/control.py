"""The commands that start, pause, stop and silence a job."""

import sys
from collections import Counter
from functools import partial
from typing import Annotated

import typer

from tidemill.cli.shared import (
    Conf,
    JobPath,
    Store,
    Summary,
    by_name,
    drive,
    noting_failure,
    running,
    stored_job,
    summary,
)
from tidemill.cli.terminal import counted
from tidemill.core.feed import Input
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.settings import NamedDump, NamedStream, expand
from tidemill.model.times import parse_span, time_text
from tidemill.operations import control
from tidemill.operations.history import recorded
from tidemill.runtime import passes
from tidemill.runtime.driver import Driver, absolute
from tidemill.runtime.naming import named
from tidemill.runtime.profile import Profile
from tidemill.state.state import State


def start(
    job: JobPath,
    name: Annotated[str, typer.Argument(metavar="NAME")],
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Run one of the profile's `streams` or `dumps`, as the store's version of the job."""
    with summary("start", json) as found:
        loaded = stored_job(job, conf, store)
        profile = Profile(loaded, conf)
        if name not in (known := profile.conf.runs(loaded.name)):
            raise TidemillError(unknown("stream or dump in the profile", name, known))
        run = known[name]
        inputs = list(map(expand, run.input))
        with profile.store(store) as opened:
            if isinstance(run, NamedDump):
                control.check_no_dump(State(loaded, opened))
            else:
                names = {Input(absolute(location)).name for _, location in named(loaded, inputs)}
                control.check_unread(State(loaded, opened), names or {""})
        driven = partial(drive, job=loaded, on=run.on, conf=conf, location=store)
        if isinstance(run, NamedDump):
            flags = passes.Flags(run.as_of, only=run.only, changed=run.changed)
            dump = partial(passes.full, inputs=inputs, flags=flags)
            found["counts"] = driven("full", action=dump, error_budget=run.error_budget)
        else:
            with noting_failure(job, conf, store, inputs):
                follow = partial(_follow, name, run, inputs)
                found["counts"] = driven("stream", action=follow, error_budget=run.error_budget)


def _follow(name: str, run: NamedStream, inputs: list[str], driver: Driver) -> Counter[str]:
    with recorded(driver.state, "start", name):
        return driver.stream(inputs, run.format, False, list(map(expand, run.audit)), run.mend)


def pause(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """Have every stream finish its batch and wait, even across a restart, until `resume`."""
    with by_name(job, conf, store) as state, recorded(state, "pause"):
        print(f"paused, with {counted(control.pause(state), 'worker(s)')}", file=sys.stderr)


def resume(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """End a pause. The streams go on from where they were."""
    with by_name(job, conf, store) as state, recorded(state, "resume"):
        print(f"resumed, with {counted(control.resume(state), 'worker(s)')}", file=sys.stderr)


def stop(
    job: JobPath,
    dump: Annotated[
        bool, typer.Option("--dump", help="Stop any dump, verify or other long command instead.")
    ] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """End the job's streams, on whichever machine, as SIGTERM does."""
    with by_name(job, conf, store) as state, recorded(state, "stop" + " --dump" * dump):
        count = control.stop_dumps(state) if dump else control.stop_streams(state)
    done = (
        "dump(s) stopped, and any other long command is asked to" if dump else "worker(s) stopped"
    )
    print(counted(count, done), file=sys.stderr)


def silence(
    job: JobPath,
    rule: Annotated[str, typer.Argument(metavar="RULE")],
    span: Annotated[str, typer.Option("--for", help="How long, as in 30m or 2h. 0 ends it.")],
    key: Annotated[
        list[str] | None, typer.Argument(help="The values of one key; by default every key.")
    ] = None,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Keep a rule's alerts from its receivers for a time. They still go to its table."""
    try:
        span_ms = 0 if span == "0" else parse_span(span)
    except ValueError as error:
        raise TidemillError(str(error)) from None
    detail = " ".join([rule, *(key or ()), "for", span])
    with running(job, conf, store, runs=False) as state, recorded(state, "silence", detail):
        until = control.silence(state, rule, key or (), span_ms).until
    print(f"silenced until {time_text(until)}" if span_ms else "the silence ends", file=sys.stderr)
