"""With a key, a right to write to the store is no right to run code."""

import os

import pytest
from msgspec.structs import replace

from tests.support.helpers import append, eventually, run, served, streaming, table, write
from tidemill import load_job, open_store
from tidemill.runtime import revisions
from tidemill.runtime.signing import VARIABLE
from tidemill.state.layout import FILES
from tidemill.state.state import State
from tidemill.state.values import Revision

JOB = """
name: copy
sources: {t: {key: id, fields: {id: int}}}
tables: {out: {row_per: t, fields: {id: int}}}
chains: {t: {same: {use: "steps:same", input: t}, save: {use: put, input: same, table: out}}}
"""
STEPS = """
import os
from pathlib import Path

Path(os.environ["WITNESS"]).touch()

def same(row):
    return row
"""
KEY, OTHER = "a" * 32, "b" * 32


@pytest.fixture
def job(tmp_path, embedded, monkeypatch):
    monkeypatch.setenv(VARIABLE, KEY)
    monkeypatch.setenv("WITNESS", str(tmp_path / "witness"))
    job = write(tmp_path / "job", job_yaml=JOB, steps_py=STEPS)
    run(
        "full",
        job,
        "--input",
        write(tmp_path / "in", t_csv="id\n1"),
        "--as-of",
        0,
        "--store",
        embedded,
    )
    return job


def insert(id):
    return [{"op": "c", "after": {"id": id}, "source": {"table": "t", "file": "l.1", "pos": id}}]


def plant(job, location, folder, change=bytes):
    """Store a signed version that differs by a comment, `change` its bytes, and make it current."""
    edited = write(folder, job_yaml=JOB + "# Version 2", steps_py=STEPS)
    with open_store(location) as store:
        id = revisions.save(state := State(load_job(edited), store))
        state.save(FILES, {row: change(data) for row, data in state.load(FILES, id)})
        state.update(lambda old: replace(old, revisions=[Revision(id, 1), *old.revisions]))


@pytest.mark.services
def test_a_changed_byte_is_refused_and_the_old_version_runs_on(job, embedded, tmp_path):
    where, cause = ("--store", embedded), "was altered, or signed with another key"
    append(log := tmp_path / "log", insert(2))
    with streaming(job, embedded, log), served(job, embedded) as ask:
        eventually(lambda: 2 in table(job, embedded))
        ask("/tables/out/explain/1")
        plant(job, embedded, tmp_path / "edited", lambda data: data.replace(b"n 2", b"n 3"))
        assert cause in run("explain", job, "out", 1, *where, status=1).stderr
        assert cause in run("status", job, *where, "--json", status=1).stdout
        assert cause in run("doctor", job, *where, status=1).stdout
        eventually(lambda: cause in ask("/tables/out/explain/1", None).text)
        eventually(lambda: sum(cause in each for each in ask("/status").json()["problems"]) == 2)
        append(log, insert(3))
        eventually(lambda: 3 in table(job, embedded))

        assert "1 worker took it" in run("publish", job, *where).stdout
        eventually(lambda: not ask("/status").json()["problems"])
        ask("/tables/out/explain/1")


@pytest.mark.parametrize(("key", "cause"), [("", "is not signed"), (OTHER, "with another key")])
@pytest.mark.services
def test_workers_refuse_what_another_key_publishes(job, embedded, tmp_path, key, cause):
    append(log := tmp_path / "log", insert(2))
    edited = write(tmp_path / "edited", job_yaml=JOB, steps_py=STEPS + "X = 1")
    with streaming(job, embedded, log):
        eventually(lambda: 2 in table(job, embedded))
        theirs = os.environ | {VARIABLE: key}
        assert cause in run("publish", edited, "--store", embedded, env=theirs, status=1).stderr
        append(log, insert(3))
        eventually(lambda: 3 in table(job, embedded))


def test_any_of_several_keys_verifies(job, embedded, tmp_path):
    plant(job, embedded, tmp_path / "edited")
    both = os.environ | {VARIABLE: f"{OTHER},{KEY}"}
    assert (
        "using the store's" in run("explain", job, "out", 1, "--store", embedded, env=both).stderr
    )


def test_status_and_metrics_run_no_code_even_without_a_key(job, embedded, tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    plant(job, embedded, tmp_path / "edited")
    (witness := tmp_path / "witness").unlink()
    assert "using the store's" in run("status", job, "--store", embedded).stderr
    with served(job, embedded) as ask:
        assert "tidemill_healthy" in ask("/metrics").text
        assert not witness.exists()
        ask("/tables/out/explain/1")
        assert witness.exists()
    assert "can run code on every worker" in run("doctor", job, "--store", embedded).stdout


@pytest.mark.parametrize("name", ["job.py", "../outside.yaml"])
def test_stored_names_cannot_make_status_run_or_overwrite_a_file(
    job, embedded, tmp_path, monkeypatch, name
):
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setattr(revisions, "files_of", lambda job: ((name, STEPS.encode()),))
    plant(job, embedded, tmp_path / "edited")
    (witness := tmp_path / "witness").unlink()
    assert "did not store" in run("status", job, "--store", embedded, status=1).stderr
    assert not witness.exists()


def test_a_wrong_key_does_not_spoil_the_signature_that_is_there(job, embedded):
    run("publish", job, "--store", embedded, env=os.environ | {VARIABLE: OTHER})
    assert "verifies" in run("doctor", job, "--store", embedded).stdout
