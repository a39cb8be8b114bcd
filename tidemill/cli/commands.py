import shlex
import sys
from collections import Counter
from contextlib import closing
from functools import partial
from importlib import metadata
from itertools import starmap
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
import typer

from tidemill import plugins
from tidemill.cli import changing, control, operate, removing, repair
from tidemill.cli.demo import run_demo
from tidemill.cli.shared import (
    Again,
    AllowDeletes,
    AllowGap,
    AsOf,
    BasedOn,
    Budget,
    Conf,
    JobPath,
    Key,
    On,
    Store,
    Summary,
    TableName,
    drive,
    live_job,
    noting_failure,
    summary,
    written,
)
from tidemill.cli.terminal import counted
from tidemill.connectors.files.exports import ENDINGS, write_lines
from tidemill.jobfile.load import load_job
from tidemill.jobfile.schema import job_schema
from tidemill.model.caveats import caveats, link_notes, null_caveats
from tidemill.model.errors import TidemillError, unknown
from tidemill.model.graph import mermaid
from tidemill.operations.ddl import for_java, for_the_shell
from tidemill.operations.draft.write import new_job
from tidemill.operations.export import export as export_folder
from tidemill.operations.history import recorded
from tidemill.operations.thresholds import load as load_thresholds
from tidemill.runtime import passes, sending
from tidemill.runtime.driver import Driver
from tidemill.runtime.profile import Profile
from tidemill.runtime.snapshots import open_origins
from tidemill.state.rows import RowCodec
from tidemill.state.state import State
from tidemill.stores.memory import MemoryStore

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tidemill {metadata.version('tidemill')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run one job as a full dump and as a stream, and get the same table."""


@app.command()
def full(
    job: JobPath,
    input: Annotated[
        list[str] | None,
        typer.Option(
            help="A folder, hdfs://HOST/PATH, mysql://USER@HOST/DB, postgresql://USER@HOST/DB, "
            "or a plugin's URL. With upstreams, NAME= before each."
        ),
    ] = None,
    as_of: AsOf = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Load just this source, while the stream runs on.")
    ] = None,
    changed: Annotated[
        bool, typer.Option("--changed", help="Apply only the rows that differ from the store's.")
    ] = False,
    allow_deletes: AllowDeletes = False,
    allow_gap: AllowGap = False,
    rewind: Annotated[
        bool,
        typer.Option(
            "--rewind", help="Take a wrong position or expiry back. Streams read their input again."
        ),
    ] = False,
    again: Again = False,
    error_budget: Budget = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Load a snapshot or an archive, and build every row. Run it again to resume."""
    flags = passes.Flags(
        as_of, allow_deletes, allow_gap, rewind, again, only=only or (), changed=changed
    )
    with summary("full", json) as found:
        action = partial(passes.full, inputs=input, flags=flags)
        found["counts"] = drive("full", job, on, conf, store, action, error_budget)


@app.command()
def stream(
    job: JobPath,
    input: Annotated[
        list[str] | None,
        typer.Option(
            help="A file, a folder, kafka://HOST:PORT/TOPIC, mysql://USER@HOST/DB, "
            "postgresql://USER@HOST/DB, queue://NAME, or a plugin's URL. Give several, with NAME= "
            "before each upstream's."
        ),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(help="debezium (the default), canal or maxwell. Takes NAME=."),
    ] = None,
    audit: Annotated[
        list[str] | None,
        typer.Option(help="Keep comparing rows with the database at this URL. Takes NAME=."),
    ] = None,
    mend: Annotated[bool, typer.Option("--mend", help="Put right what the audit finds.")] = False,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="End when there is nothing more to read.")
    ] = False,
    from_start: Annotated[
        bool,
        typer.Option(
            "--from-start", help="Read the input from its start, not from the saved position."
        ),
    ] = False,
    error_budget: Budget = None,
    on: Annotated[str, typer.Option(help="The engine to run on: local or beam.")] = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Keep the tables current from a log of changes or events."""

    def follow(driver: Driver) -> Counter[str]:
        if from_start and driver.state.stored():
            driver.state.forget_positions()
        counts = driver.stream(input, format, until_idle, audit, mend)
        return counts + sending.after_stream(driver) if until_idle else counts

    with summary("stream", json) as found, noting_failure(job, conf, store, input):
        found["counts"] = drive("stream", job, on, conf, store, follow, error_budget)


@app.command()
def rebuild(
    job: JobPath,
    again: Again = False,
    based_on: BasedOn = "",
    error_budget: Budget = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Make every row, and all state behind it, again from the stored copies of the sources."""
    with summary("rebuild", json) as found:
        action = partial(passes.rebuild, flags=passes.Flags(again=again, mend=True))
        found["counts"] = drive("rebuild", job, on, conf, store, action, error_budget, based_on)


app.command()(control.start)
app.command()(control.pause)
app.command()(control.resume)
app.command()(control.stop)
app.command()(control.silence)
app.command()(changing.plan)
app.command()(changing.deploy)
app.command()(changing.rollback)
app.command()(changing.edits)
app.command()(changing.history)
app.command()(repair.backfill)
app.command()(removing.erase)
app.command()(removing.purge)
app.command()(removing.drop)
app.command()(repair.verify)
app.command()(repair.dead_letters)
app.command()(operate.status)
app.command()(operate.doctor)
app.command()(operate.explain)
app.command()(operate.trace)
app.command()(operate.publish)
app.command()(operate.serve)


@app.command()
def thresholds(
    job: JobPath,
    rule: Annotated[str, typer.Argument(metavar="RULE")],
    file: Annotated[
        str, typer.Argument(help="CSV or JSON Lines: the key's fields, time, threshold.")
    ],
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Load a rule's floating thresholds. Each holds from its time on."""
    loaded = load_job(job)
    with Profile(loaded, conf).store(store) as opened:
        with recorded(state := State(loaded, opened), "thresholds", rule) as counts:
            counts["thresholds"] = count = load_thresholds(state, rule, file)
    print(counted(count, "threshold(s) loaded"), file=sys.stderr)


@app.command()
def export(
    job: JobPath,
    table: TableName,
    format: Annotated[str, typer.Option(help="jsonl, csv or parquet.")] = "jsonl",
    output: Annotated[
        str | None, typer.Option(help="A new folder, or hdfs://HOST/PATH, to write parts in.")
    ] = None,
    on: On = "local",
    conf: Conf = None,
    store: Store = None,
    json: Summary = False,
) -> None:
    """Print a table, or write it as a folder that `full` can read."""
    if format not in ENDINGS:
        raise TidemillError(unknown("format", format, ENDINGS))
    if output:

        def write(driver: Driver) -> Counter[str]:
            return export_folder(driver, driver.state.job.table(table), format, output)

        with summary("export", json) as found:
            found["counts"] = drive("export", live_job(job, conf, store), on, conf, store, write)
    elif format == "parquet" or on != "local" or json:
        raise TidemillError("Parquet, --json, and any engine but `local`, need --output FOLDER")
    else:
        with written(live_job(job, conf, store), conf, store) as state:
            rows = RowCodec(state.job.table(table), state)
            read = rows.fitted if format == "csv" else rows.record
            pages = (list(starmap(read, p.items())) for p in state.store.pages(table))
            for _ in write_lines(sys.stdout.buffer, rows.table, format, pages):
                pass
            sys.stdout.flush()


@app.command()
def get(
    job: JobPath,
    table: TableName,
    key: Key,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Print one row as JSON. Exits 1 if there is none."""
    with written(live_job(job, conf, store), conf, store) as state:
        rows = RowCodec(state.job.table(table), state)
        if (record := rows.get(state.store, key)) is None:
            raise TidemillError(f"{table} has no row {' '.join(key)}")
        sys.stdout.buffer.write(rows.line(record))


@app.command()
def check(
    job: JobPath,
    input: Annotated[
        list[str] | None,
        typer.Option(help="Also check the job against this database or folder. Takes NAME=."),
    ] = None,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Report every mistake in a job and a profile. It does not open the store."""
    loaded = load_job(job)
    profile = Profile(loaded, conf)
    for name in plugins.installed("container").keys() & (profile.conf.model_extra or {}):
        profile.container(name).close()
    if input:
        with closing(profile.container("local")) as container:
            driver = Driver(State(loaded, MemoryStore()), container, profile.conf)
            with open_origins(driver, input, None):
                pass  # opening is what checks them
    steps = sum(len(chain.steps) for chain in loaded.chains.values())
    steps += sum(name in loaded.tables for name in loaded.nodes)
    print(f"{loaded.name} is fine: {steps} steps write {', '.join(loaded.tables)}")
    for caveat in *caveats(loaded), *null_caveats(loaded), *link_notes(loaded):
        print(caveat)
    if not loaded.is_flat and not caveats(loaded):
        print("it has parity: a replay gives the same tables as the stream")


@app.command()
def graph(job: JobPath, conf: Conf = None, store: Store = None) -> None:
    """Print the job as a Mermaid flowchart."""
    print(mermaid(load_job(job)))


@app.command()
def schema() -> None:
    """Print the JSON Schema of the job file, for editors."""
    print(msgspec.json.format(msgspec.json.encode(job_schema()), indent=1).decode())


@app.command()
def ddl(
    job: JobPath,
    prefix: Annotated[str, typer.Option(help="The PREFIX of the store's URL.")] = "",
    java: Annotated[bool, typer.Option("--java", help="Print a Java program instead.")] = False,
    conf: Conf = None,
    store: Store = None,
) -> None:
    """Print commands for `hbase shell` that create the job's tables, pre-split."""
    loaded = load_job(job)
    location = Profile(loaded, conf).location(store)
    if location.startswith("hbase://"):
        prefix = prefix or urlsplit(location).path.strip("/")
    print(for_java(loaded, prefix) if java else "\n".join(for_the_shell(loaded, prefix)))


@app.command()
def new(
    name: Annotated[Path, typer.Argument(help="The folder to make, which also names the job.")],
    input: Annotated[
        str | None, typer.Option(help="A folder or database to draft it from.")
    ] = None,
    root: Annotated[str | None, typer.Option(help="The source to have a row for.")] = None,
) -> None:
    """Write a working job, with an executor, sample data and tests."""
    plan = new_job(name, input, root)
    joined = ", ".join(join.table.name for join in plan.joins) or "nothing"
    folder, data = shlex.quote(str(name)), shlex.quote(input or f"{name}/sample")
    print(f"{name} has a row per {plan.root.name}, joined with {joined}. Read job.yaml, then:\n")
    data += "" if plan.versions else " --as-of 0"
    print(f"  pytest {folder}\n  tidemill full {folder} --input {data}")
    print(f"  tidemill verify {folder} --input {data}")
    print(f"  tidemill export {folder} {name.resolve().name}")


@app.command()
def demo() -> None:
    """Dump and stream the example job, and compare the table with a fresh dump."""
    run_demo()
