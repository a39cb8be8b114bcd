"""Write a table as a folder of parts, which appears whole or not at all."""

import uuid
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec

import msgspec

from tidemill.connectors.files import paths
from tidemill.connectors.files.exports import Layout
from tidemill.connectors.files.webhdfs import without_tokens
from tidemill.core.meter import labelled
from tidemill.model.errors import TidemillError
from tidemill.model.schemas import Table
from tidemill.runtime.driver import Driver, absolute
from tidemill.runtime.tasks.export import Export, MeasureDecimals


def export(driver: Driver, table: Table, format: str, output: str) -> Counter[str]:
    folder = absolute(output).rstrip("/")
    _check(driver, format)
    if driver.container.is_remote and not paths.is_url(folder):
        raise TidemillError("a cluster cannot reach this folder: give --output hdfs://HOST/PATH")
    parent, _, name = folder.rpartition("/")
    staging = f"{parent}/.{name}.{uuid.uuid4().hex[:8]}"
    try:
        with suppress(FileNotFoundError):
            if paths.entries(folder):
                raise TidemillError(f"{output} is not empty: remove it, or choose another folder")
        paths.make_folder(staging)
        try:
            counts = _write(driver, table, format, staging)
            paths.rename(staging, folder)
        except BaseException:
            with suppress(OSError):
                paths.remove(staging)
            raise
    except OSError as error:
        raise TidemillError(f"{output}: {without_tokens(error)}") from None
    return counts


def _check(driver: Driver, format: str) -> None:
    if not (release := driver.state.stored()):
        raise TidemillError(
            f"{driver.state.store.location} holds nothing of {driver.state.job.name}"
        )
    if release.unfinished:
        raise TidemillError(f"a {release.unfinished} is unfinished: let it end, or run it again")
    if format == "parquet" and not find_spec("pyarrow"):
        raise TidemillError(
            "Parquet needs pyarrow: run pip install '.[parquet]' in Tidemill's folder"
        )


def _write(driver: Driver, table: Table, format: str, staging: str) -> Counter[str]:
    if paths.is_url(staging):  # so that the tasks are given the libraries for such a file
        driver.container.share([paths.Entry(f"{staging}/part.{format}", False, 0, 0)], "export")
    ranges, places = driver.table_ranges(table), {}
    unscaled = [name for name, kind in table.types.items() if kind.name == "decimal"]
    if unscaled and format == "parquet":
        found = driver.run_once(
            "measure", [MeasureDecimals(table.name, *e, unscaled) for e in ranges]
        )
        places = {n: max([0, *map(int, labelled(found, f"places {n}"))]) for n in unscaled}
    layout = Layout(format, places)
    tasks = [Export(table.name, *edges, staging, n, layout) for n, edges in enumerate(ranges)]
    counts = driver.run_once("export", tasks)
    for entry in paths.entries(staging):
        if entry.name not in labelled(counts, "part"):
            paths.remove(entry.path)
    # `full` checks the rows against the first, and Hadoop's tools look for the second.
    notes = {"_counts.json": msgspec.json.encode({table.name: counts["exported"]}), "_SUCCESS": b""}
    for name, text in notes.items():
        with paths.create_file(f"{staging}/{name}") as file:
            file.write(text)
    return counts
