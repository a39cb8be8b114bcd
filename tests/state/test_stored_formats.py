"""Stores that an earlier Tidemill left halfway through a stream go on, and end right.

python -m tests.state.test_stored_formats adds the current format's file. An existing one never
changes.
"""

import gzip
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path
from subprocess import PIPE

import lmdb
import msgspec
import pytest

from tests.support.helpers import (
    CATALOG,
    ROOT,
    append,
    eventually,
    full,
    run,
    running,
    status,
    stream,
    table,
    wrong,
)
from tests.support.shop import Event
from tidemill import load_job, open_store
from tidemill.model.settings import Tuning
from tidemill.runtime import revisions
from tidemill.runtime.work import files_of, unpack
from tidemill.state import layout
from tidemill.state.state import State

RELEASE_1 = "ff97911"
FOLDER = ROOT / "tests" / "formats"
JOBS = "catalog", "orders", "traffic", "behaviour"


def tables(job, location):
    rows = {name: list(table(job, location, name).values()) for name in load_job(job).tables}
    return msgspec.json.decode(msgspec.json.encode(rows))


def feed(folder, files):
    return unpack(tuple(files.items()), folder).parent


def restored(path, name, location):
    kept = msgspec.msgpack.decode(gzip.decompress(path.read_bytes()))[name]
    with lmdb.open(location, max_dbs=100) as env, env.begin(write=True) as writing:
        for database, pairs in kept["store"].items():
            handle = env.open_db(database, writing, dupsort=database.endswith(b".sets"))
            writing.cursor(handle).putmulti(map(tuple, pairs))
    return kept


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.gz")), ids=lambda path: path.name)
def test_a_stream_goes_on(path, name, embedded, tmp_path):
    kept = restored(path, name, embedded)
    job = unpack(kept["job"], tmp_path / "job")
    assert tables(job, embedded) == kept["before"]
    stream(job, embedded, feed(tmp_path / "feed", kept["rest"]), processes=1)
    assert tables(job, embedded) == kept["after"] != kept["before"]
    assert status(job, embedded).problems == []


def test_an_upgrade_may_be_killed_at_each_of_its_writes(tmp_path):
    for writes in count():
        kept = restored(FOLDER / "1.msgpack.gz", "orders", location := str(tmp_path / f"{writes}"))
        job = unpack(kept["job"], tmp_path / "job")
        if is_upgraded(job, location, writes):
            break
        assert tables(job, location) == kept["before"]
        stream(job, location, feed(tmp_path / "feed", kept["rest"]), processes=1)
        assert tables(job, location) == kept["after"]
    assert writes > 2


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 2, 99])
def test_the_stream_of_release_1_hands_over(release_1, location, history, tmp_path, writes):
    site, log = (CATALOG, "--store", location, "--input"), tmp_path / "log"
    run("full", *site, history.snapshot, env=release_1, cwd=tmp_path)
    append(log, map(Event.debezium, history.mixed[:900]))
    with running("stream", *site, log, env=release_1, cwd=tmp_path, stderr=PIPE) as old:
        eventually(
            lambda: [p.position for p in status(CATALOG, location).partitions] == ["log:900"]
        )
        assert is_upgraded(CATALOG, location, writes) == (writes == 99)
        if writes > 1:
            append(log, map(Event.debezium, history.mixed[900:]))
            assert old.wait(60) == 1
            assert "the store has format 2: upgrade Tidemill" in old.stderr.read()
    append(log, map(Event.debezium, history.mixed[900:]))
    stream(CATALOG, location, log)
    assert (wrong(location, history.after), status(CATALOG, location).problems) == ([], [])


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    """The environment in which `python -m tidemill` is that release."""
    folder = tmp_path_factory.mktemp("release")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder
    subprocess.run([*pip, f"git+file://{ROOT}@{RELEASE_1}"], check=True)
    return os.environ | {"PYTHONPATH": str(folder)}


def is_upgraded(job, location, writes):
    """Upgrade a store as a stream does when it starts, but die after a number of writes."""
    left = iter(range(writes))

    class Killed(Exception):
        pass

    def mortal(call):
        def write(*arguments):
            if next(left, None) is None:
                raise Killed
            return call(*arguments)

        return write

    with open_store(location) as store, suppress(Killed):
        store.put, store.swap = mortal(store.put), mortal(store.swap)
        revisions.adopt(State(load_job(job), store), Tuning())
        return True
    return False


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
