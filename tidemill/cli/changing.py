"""The commands that show a change of the job, take it live and take it back."""

import sys
from collections import Counter
from functools import partial
from typing import Annotated

import msgspec
import typer

from tidemill.cli import reports
from tidemill.cli.shared import (
    Again,
    AllowDeletes,
    AllowGap,
    AsOf,
    BasedOn,
    Budget,
    Conf,
    JobPath,
    Json,
    On,
    Scratch,
    Store,
    Summary,
    by_name,
    drive,
    summary,
)
from tidemill.model.errors import TidemillError
from tidemill.operations import deploy as deploying
from tidemill.operations import editing, publish
from tidemill.operations import history as recording
from tidemill.operations.plan import Planning, broken_limits, check_limit
from tidemill.runtime import revisions
from tidemill.runtime.driver import Driver
from tidemill.runtime.edits import check_based_on
from tidemill.runtime.loading import Flags
from tidemill.runtime.tasks.preview import MAX_EXAMPLES

Snapshot = Annotated[
    list[str] | None,
    typer.Option(help="A snapshot, as for `full`. Only what the store lacks is read from it."),
]


def _limit(rows: str) -> object:
    return typer.Option(help=f"Exit 1 if more {rows}: a number, or a share such as 1%.")


def plan(
    job: JobPath,
    input: Snapshot = None,
    as_of: AsOf = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Build about this many roots.")] = None,
    examples: Annotated[
        int, typer.Option(min=0, max=MAX_EXAMPLES, help="Show this many rows of each kind.")
    ] = 3,
    max_added: Annotated[str | None, _limit("rows are added to a table")] = None,
    max_removed: Annotated[str | None, _limit("of a table's rows are removed")] = None,
    max_changed: Annotated[str | None, _limit("of a table's rows change")] = None,
    max_failed: Annotated[str | None, _limit("records fail")] = None,
    again: Again = False,
    based_on: BasedOn = "",
    scratch: Scratch = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Show what a changed job would do to the stored rows. Nothing is changed."""
    given = {
        "added": max_added,
        "removed": max_removed,
        "changed": max_changed,
        "failed": max_failed,
    }
    with summary("plan", json) as found:
        limits = {
            kind: check_limit(text, bool(sample))
            for kind, text in given.items()
            if text is not None
        }

        def run(driver: Driver) -> Counter[str]:
            found["plan"] = (
                planning := Planning(driver, input, as_of, scratch, sample, again, examples)
            ).run()
            return planning.counts

        found["counts"] = drive("plan", job, on, conf, store, run, based_on=based_on)
        if not json:
            print(reports.plan(found["plan"]))
        if broken := list(broken_limits(found["plan"], limits)):
            raise TidemillError("\n".join(broken))


def deploy(
    job: JobPath,
    input: Snapshot = None,
    as_of: AsOf = None,
    allow_deletes: AllowDeletes = False,
    allow_gap: AllowGap = False,
    again: Again = False,
    based_on: BasedOn = "",
    error_budget: Budget = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Take a changed job live: load what it lacks, switch, and rebuild what has changed."""
    action = partial(_deploy, input, Flags(as_of, allow_deletes, allow_gap, again=again))
    with summary("deploy", json) as found:
        found["counts"] = drive("deploy", job, on, conf, store, action, error_budget, based_on)


def rollback(
    job: JobPath,
    input: Snapshot = None,
    as_of: AsOf = None,
    allow_deletes: AllowDeletes = False,
    allow_gap: AllowGap = False,
    based_on: Annotated[
        str, typer.Option(metavar="VERSION", help="Refuse unless the store runs this version.")
    ] = "",
    error_budget: Budget = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Deploy the version before the running one. Your own files are left as they are."""
    with summary("rollback", json) as found:
        with by_name(job, conf, store) as state:
            check_based_on(state.release(), based_on)
            id, left = deploying.way_back(state)
            earlier = publish.restored(state, id)
        action = partial(
            _deploy, input, Flags(as_of, allow_deletes, allow_gap, again=True, rolls_back=left)
        )
        found["counts"] = drive("rollback", earlier, on, conf, store, action, error_budget)


def edits(
    job: JobPath,
    forget: Annotated[
        bool, typer.Option("--forget", help="Let files that lack the edits replace them.")
    ] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Print the edits of the console as a patch, for `patch -p1` in the job's folder."""
    with by_name(job, conf, store) as state:
        if not editing.running(state).base:
            typer.echo("the store's version has no edits", err=True)
        elif forget:
            with recording.recorded(state, "edits --forget"):
                names = ", ".join(editing.forget(state))
            typer.echo(f"the next version may replace {names or 'the comments'}", err=True)
        else:
            sys.stdout.buffer.write(editing.patch(state).encode())


def history(job: JobPath, conf: Conf = None, store: Store = None, json: Json = False) -> None:
    """List the versions, the dumps and the other changes, the latest first, with their results."""
    with by_name(job, conf, store) as state:
        for entry in recording.entries(state):
            print(msgspec.json.encode(entry).decode() if json else reports.entry(entry))


def _deploy(inputs: list[str] | None, flags: Flags, driver: Driver) -> Counter[str]:
    counts = deploying.deploy(driver, inputs, flags)
    typer.echo(f"version {revisions.id_of(driver.state.job)} is live", err=True)
    for worker in publish.failed_since(driver.state, 0):
        typer.echo(f"the stream of {worker.input} has failed before: start it again", err=True)
    return counts
