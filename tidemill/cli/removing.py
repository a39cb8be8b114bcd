"""The commands that remove data for good."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Annotated

import typer

from tidemill.cli import terminal
from tidemill.cli.reports import printable
from tidemill.cli.shared import (
    Conf,
    JobPath,
    Key,
    Store,
    Summary,
    Yes,
    by_name,
    drive,
    live_job,
    summary,
    written,
)
from tidemill.model.errors import TidemillError, WrongRows, unknown
from tidemill.operations import retire
from tidemill.operations.erase import Erasure
from tidemill.runtime.driver import Driver
from tidemill.state import inventory

TRACES_SHOWN = 50


def erase(
    job: JobPath,
    source: Annotated[str, typer.Argument(metavar="SOURCE")],
    key: Key,
    value: Annotated[
        list[str] | None,
        typer.Option(help="A value that the row had. Without any, they are the lines of stdin."),
    ] = None,
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Remove a deleted row's values from the store, and search it. Exits 1 if any is left."""
    with summary("erase", json) as found:
        values = value or [*filter(None, map(str.strip, () if sys.stdin.isatty() else sys.stdin))]

        def run(driver: Driver) -> Counter[str]:
            traces = (erasure := Erasure(driver, values)).run(source, key)
            found["counts"], found["left"] = erasure.counts, traces[:TRACES_SHOWN]
            for place in () if json else traces[:TRACES_SHOWN]:
                print(printable(place))
            if traces:
                raise WrongRows(
                    f"a value is still in {terminal.counted(len(traces), 'place(s)')}. Delete or "
                    "change those rows upstream, or `tidemill deploy` if earlier logic wrote them"
                )
            return erasure.counts

        drive("erase", live_job(job, conf, store), "local", conf, store, run)
        print(
            "no trace is left in any table. The store's files keep one until they are compacted",
            file=sys.stderr,
        )


def purge(
    job: JobPath,
    names: Annotated[
        list[str] | None, typer.Argument(help="Tables, sources or SOURCE.FIELD. By default, all.")
    ] = None,
    yes: Yes = False,
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """List the tables and fields that the job no longer has, and remove them if you agree."""
    with summary("purge", json) as found:
        with written(live := live_job(job, conf, store), conf, store) as state:
            retired = list(inventory.retired(retire.settled(state), state.ours))
        known = {what: inventory.subject(what) for what in retired}
        for name in set(names or ()) - {*known.values()}:
            raise TidemillError(unknown("retired table, source or field", name, known.values()))
        found["retired"] = chosen = [
            what
            for what, name in known.items()
            if not names or name in names or name.partition(".")[0] in names
        ]
        if not chosen:
            print("the store holds nothing that the job no longer has", file=sys.stderr)
        elif _agrees(chosen, yes, is_quiet=json):

            def run(driver: Driver) -> Counter[str]:
                return retire.purge(driver.state, chosen)

            found["counts"] = drive("purge", live, "local", conf, store, run)
        else:
            print("nothing was removed: add --yes for that", file=sys.stderr)


def drop(job: JobPath, yes: Yes = False, conf: Conf = None, store: Store = None) -> None:
    """List all that the job has in the store, and remove it if you agree."""
    with by_name(job, conf, store) as state:
        retire.check_idle(state)
        for what in retire.left_by_drop(state):
            print(f"this does not remove {what}", file=sys.stderr)
        if not _agrees((f"table {name}" for name in retire.tables_to_drop(state)), yes):
            raise TidemillError("nothing was removed: add --yes for that")
        retire.drop(state)
        print(f"{state.job.name} is dropped from {state.store.location}", file=sys.stderr)


def _agrees(things: Iterable[str], yes: bool, is_quiet: bool = False) -> bool:
    for each in () if is_quiet else things:
        print(printable(each), flush=True)
    can_ask = sys.stdin.isatty() and not is_quiet
    return yes or (can_ask and typer.confirm("Remove these for good?", err=True))
