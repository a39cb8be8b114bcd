"""Stores that an earlier Tidemill left halfway through a stream go on, and end right.

python -m tests.state.test_stored_formats adds the current format's file. An existing one never
changes.
"""

import gzip
import tempfile
from pathlib import Path

import lmdb
import msgspec
import pytest

from tests.support.helpers import CATALOG, ROOT, full, run, stream, table
from tidemill import load_job
from tidemill.runtime.work import files_of, unpack
from tidemill.state import layout

FOLDER = ROOT / "tests" / "formats"
JOBS = "catalog", "orders", "traffic", "behaviour"


def tables(job, location):
    rows = {name: list(table(job, location, name).values()) for name in load_job(job).tables}
    return msgspec.json.decode(msgspec.json.encode(rows))


def feed(folder, files):
    return unpack(tuple(files.items()), folder).parent


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.gz")), ids=lambda path: path.name)
def test_a_stream_goes_on(path, name, embedded, tmp_path):
    kept = msgspec.msgpack.decode(gzip.decompress(path.read_bytes()))[name]
    with lmdb.open(embedded, max_dbs=100) as env, env.begin(write=True) as writing:
        for database, pairs in kept["store"].items():
            handle = env.open_db(database, writing, dupsort=database.endswith(b".sets"))
            writing.cursor(handle).putmulti(map(tuple, pairs))
    job = unpack(kept["job"], tmp_path / "job")
    assert tables(job, embedded) == kept["before"]
    stream(job, embedded, feed(tmp_path / "feed", kept["rest"]), processes=1)
    assert tables(job, embedded) == kept["after"] != kept["before"]
    run("status", job, "--store", embedded)


def halfway(name, folder):
    job, location = ROOT / "jobs" / name, str(folder / "store")
    paths = [*(job / "sample").glob("changes*"), *(job / "sample").glob("feed/*")]
    lines = {path.name: path.read_bytes().splitlines(keepends=True) for path in paths}
    first = {name: b"".join(each[: len(each) // 2]) for name, each in lines.items()}
    rest = {name: b"".join(each[len(each) // 2 :]) for name, each in lines.items()}
    if job == CATALOG:
        full(job, location, job / "sample" / "snapshot")
    stream(job, location, feed(folder / "first", first))
    kept = {"job": files_of(load_job(job)), "rest": rest, "before": tables(job, location)}
    with lmdb.open(location, max_dbs=100) as env, env.begin(write=True) as reading:
        names = list(reading.cursor().iternext(values=False))
        handles = {n: env.open_db(n, reading, dupsort=n.endswith(b".sets")) for n in names}
        kept["store"] = {name: list(reading.cursor(each)) for name, each in handles.items()}
    stream(job, location, feed(folder / "rest", rest))
    run("verify", job, "--store", location)
    return kept | {"after": tables(job, location)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        made = {name: halfway(name, Path(scratch, name)) for name in JOBS}
    with (FOLDER / f"{layout.FORMAT}.msgpack.gz").open("xb") as file:
        file.write(gzip.compress(msgspec.msgpack.encode(made)))
