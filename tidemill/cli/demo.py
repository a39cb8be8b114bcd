"""Show parity on the catalog job's sample data, in a temporary folder."""

import tempfile
from contextlib import closing
from importlib.resources import files
from pathlib import Path

from tidemill.cli.terminal import describe
from tidemill.jobfile.load import load_job
from tidemill.model.errors import TidemillError
from tidemill.runtime.driver import Driver
from tidemill.runtime.passes import full
from tidemill.runtime.profile import Profile
from tidemill.state.rows import RowCodec
from tidemill.state.state import State


def run_demo() -> None:
    folder = Path(str(files("tidemill.example")))
    job, sample = load_job(folder), folder / "sample"
    profile, rows = Profile(job), RowCodec(job.table("catalog"))
    with (
        tempfile.TemporaryDirectory(prefix="tidemill-") as scratch,
        closing(profile.container("local")) as container,
        profile.store(f"{scratch}/streamed") as streamed,
        profile.store(f"{scratch}/fresh") as fresh,
    ):
        driver = Driver(State(job, streamed), container)
        print("1. A full dump of a shop's items, skus, sellers and categories")
        print(f"   {describe(full(driver, str(sample / 'snapshot')))}")
        before = {row["id"]: row for row in rows.export(streamed)}

        print("2. A stream of the changes since then: shuffled, and some of them twice")
        changes = str(sample / "changes-shuffled.jsonl")
        print(f"   {describe(driver.stream(changes, until_idle=True))}")
        after = {row["id"]: row for row in rows.export(streamed)}
        key = next(key for key in after if before.get(key, after[key]) != after[key])
        for field, value in after[key].items():
            if value != before[key][field]:
                print(f"   item {key}, for one: {field} was {before[key][field]!r}, is {value!r}")

        print("3. A fresh full dump of the shop as it is now, into another store")
        print(f"   {describe(full(Driver(State(job, fresh), container), str(sample / 'final')))}")
        expected = {row["id"]: row for row in rows.export(fresh)}

    if wrong := sum(after.get(key) != expected.get(key) for key in after.keys() | expected.keys()):
        raise TidemillError(f"{wrong} rows of the streamed table differ from the fresh dump")
    print(f"The streamed table equals the fresh dump: {len(after)} rows, 0 wrong.")
