import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import typer

from tidemill import plugins
from tidemill.cli import terminal
from tidemill.cli.demo import run_demo
from tidemill.dump import passes
from tidemill.errors import TidemillError
from tidemill.job import load_job
from tidemill.job.graph import mermaid
from tidemill.protocol.change import describe_position, split_version
from tidemill.protocol.rows import Rows
from tidemill.protocol.state import State
from tidemill.run.driver import Driver
from tidemill.run.site import Site

app = typer.Typer(
    help="Run one job as a full dump and as a stream, and get the same table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobPath = Annotated[str, typer.Argument(metavar="JOB", help="The job's folder or file.")]
TableName = Annotated[str, typer.Argument(metavar="TABLE")]
Conf = Annotated[str | None, typer.Option(help="A profile: a name in conf/, or a file.")]
Store = Annotated[str | None, typer.Option(help="A folder, or hbase://HOST:PORT/PREFIX.")]
On = Annotated[str, typer.Option(help="The container: local, hadoop, spark or beam.")]


@app.command()
def full(
    job: JobPath,
    input: Annotated[str, typer.Option(help="A folder, hdfs://HOST/PATH or mysql://USER@HOST/DB.")],
    as_of: Annotated[
        str | None, typer.Option(help="Log position of the first change that the snapshot lacks.")
    ] = None,
    allow_deletes: Annotated[
        bool, typer.Option("--allow-deletes", help="Accept a source that lost over a tenth.")
    ] = False,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Load a snapshot and build every row. Run it again to resume."""
    _drive("full", job, on, conf, store, lambda d: passes.full(d, input, as_of, allow_deletes))


@app.command()
def stream(
    job: JobPath,
    input: Annotated[
        str, typer.Option(help="A file, a folder, kafka://HOST:PORT/TOPIC or mysql://USER@HOST/DB.")
    ],
    format: Annotated[str, typer.Option(help="The format of the changes.")] = "debezium",
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="End when there is nothing more to read.")
    ] = False,
    from_start: Annotated[
        bool, typer.Option("--from-start", help="Forget the positions, and read all that is there.")
    ] = False,
    on: Annotated[str, typer.Option(help="The container: local or beam.")] = "local",
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Keep the tables current from a log of changes."""

    def follow(driver: Driver) -> Counter[str]:
        if from_start:
            driver.state.join()
            driver.state.forget_positions()
        return driver.stream(input, format, until_idle)

    _drive("stream", job, on, conf, store, follow)


@app.command()
def rebuild(job: JobPath, on: On = "local", conf: Conf = None, store: Store = None) -> None:
    """Build every row again from the mirrors, after a change of logic."""
    _drive("rebuild", job, on, conf, store, passes.rebuild)


@app.command()
def export(job: JobPath, table: TableName, conf: Conf = None, store: Store = None) -> None:
    """Print a table as JSON Lines."""
    with _written(job, conf, store) as state:
        rows = Rows(state.job.table(table))
        sys.stdout.buffer.writelines(map(rows.line, rows.export(state.store)))
        sys.stdout.flush()


@app.command()
def get(
    job: JobPath,
    table: TableName,
    key: Annotated[list[str], typer.Argument(help="A value for each field of the key.")],
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Print one row as JSON. Exits 1 if there is none."""
    with _written(job, conf, store) as state:
        rows = Rows(state.job.table(table))
        if (record := rows.get(state.store, key)) is None:
            raise TidemillError(f"{table} has no row {' '.join(key)}")
        sys.stdout.buffer.write(rows.line(record))


@app.command()
def check(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """Report every mistake in a job and a profile. It does not open the store."""
    loaded = load_job(job)
    site = Site(loaded, conf)
    for name in plugins.installed("container").keys() & (site.conf.model_extra or {}):
        site.container(name).close()
    steps = sum(len(chain.steps) for chain in loaded.chains.values())
    print(f"{loaded.name} is fine: {steps} steps write {', '.join(loaded.tables)}")


@app.command()
def graph(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """Print the job as a Mermaid flowchart."""
    print(mermaid(load_job(job)))


@app.command()
def status(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """Show the last snapshot, an unfinished dump, and whether the store fits the job."""
    with _written(job, conf, store) as state:
        floor = max(state.floors().values())
        print("snapshot:", describe_position(split_version(floor[2:])[1]) if floor else "none")
        dump = passes.unfinished(state)
        print("unfinished:", f"{dump.command}, in its {dump.stage} pass" if dump else "nothing")
        lead_s = max(0, state.store.ticket(state.table) / 1000 - time.time())
        print(f"tickets: {lead_s:.0f} s ahead of the clock")
        state.join()


@app.command()
def demo() -> None:
    """Dump and stream the example job, and compare the table with a fresh dump."""
    run_demo()


def _drive(
    command: str,
    path: str,
    on: str,
    conf: str | None,
    location: str | None,
    action: Callable[[Driver], Counter[str]],
) -> None:
    started, stop = time.monotonic(), terminal.stop_on_signal()
    job = load_job(path)
    site = Site(job, conf)
    with (
        closing(site.container(on)) as container,
        site.store(location) as store,
        terminal.progress() as show,
    ):
        counts = action(Driver(State(job, store), container, site.conf, stop, show))
    seconds = time.monotonic() - started
    print(
        f"{command} of {job.name}: {terminal.describe(counts)} in {seconds:.1f} s", file=sys.stderr
    )


@contextmanager
def _written(path: str, conf: str | None, location: str | None) -> Iterator[State]:
    job = load_job(path)
    with Site(job, conf).store(location) as store:
        state = State(job, store)
        if not state.stored():
            raise TidemillError(f"{store.location} holds nothing of {job.name}; is --store right?")
        yield state
