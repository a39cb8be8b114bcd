"""The laws that every container keeps, each in its library's local mode."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.helpers import CATALOG, eventually, run, running, table, write, wrong
from tests.support.shop import write_lines

DUMPS = pytest.mark.parametrize("on", ["local", "hadoop", "spark", "beam"])
STREAMS = pytest.mark.parametrize("on", ["local", "beam"])
JOB = """
name: halves
sources: {n: {key: id, fields: {id: int, n: int}}}
tables: {half: {row_per: n, fields: {id: int, n: int, engine: str}}}
chains:
  n:
    halve: {use: "steps:Halve", input: n}
    save: {use: put, input: halve, table: half}
"""
STEPS = """
import os
import sys, traceback
from tidemill import Executor

class Halve(Executor):
    def init(self, params):
        self.log("init")

    def execute(self, row):
        print("chatter\twith a tab")
        engines = {"mrjob": "hadoop", "pyspark": "spark", "apache_beam": "beam"}
        engine = "local"
        for top in sys._current_frames().values():  # a stream's steps run in the reader's threads
            modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(top)]
            for module in modules if "tidemill.runtime.session" in modules else ():
                engine = engines.get(module.split(".")[0], engine)
        return {"id": row["id"], "n": 100 // row["n"], "engine": engine}

    def cleanup(self):
        self.log("cleanup")

    def log(self, word):
        with open(os.environ["CALLS"], "a") as file:
            print(word, file=file)
"""


def change(key, n):
    source = {"table": "n", "file": "log.1", "pos": 4 + key}
    return {"op": "c", "after": {"id": key, "n": n}, "source": source}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    return write(tmp_path / "a job", job_yaml=JOB, steps_py=STEPS)


@DUMPS
def test_a_full_dump_gives_the_right_table(on, location, history):
    done = run("full", CATALOG, "--input", history.snapshot, "--on", on, "--store", location)
    assert wrong(location, history.before) == []
    assert f"{len(history.before)} rows written" in done.stderr


@DUMPS
def test_the_engine_runs_the_steps_and_their_errors_reach_the_terminal(on, job, embedded, tmp_path):
    command = "full", job, "--input", tmp_path / "in", "--as-of", 0, "--on", on, "--store", embedded
    write(tmp_path / "in", n_csv="id,n\n1,50\n2,0\n")
    error = run(*command, status=1).stderr
    assert "n.csv:3: step 'halve' failed on n id=2: ZeroDivisionError" in error
    assert "Traceback" not in error

    write(tmp_path / "in", n_csv="id,n\n1,50\n2,5\n")
    run(*command)
    assert [(row["n"], row["engine"]) for row in table(job, embedded).values()] == [
        (2, on),
        (20, on),
    ]
    calls = (tmp_path / "calls").read_text().split()
    assert calls[-1] == "cleanup"


@STREAMS
def test_a_stream_gives_the_right_table(on, location, history):
    site = CATALOG, "--store", location, "--input"
    run("full", *site, history.snapshot)
    command = "stream", *site, history.shuffled, "--until-idle", "--on", on
    assert "changes applied" in run(*command).stderr
    assert wrong(location, history.after) == []
    assert "nothing new" in run(*command).stderr


@STREAMS
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stream_follows_its_file_until_a_signal(on, number, job, embedded, tmp_path):
    log = write_lines(tmp_path / "log", [change(1, 50)])
    command = "stream", job, "--input", log, "--on", on, "--store", embedded
    with running(*command, stderr=subprocess.PIPE) as process:
        eventually(lambda: table(job, embedded))
        with log.open("a") as file:
            print(json.dumps(change(2, 5)), file=file)
        assert eventually(lambda: table(job, embedded).get(2)) == {"id": 2, "n": 20, "engine": on}
        process.send_signal(number)
        assert "2 changes applied" in process.communicate(timeout=60)[1]
    assert process.returncode == 0
    calls = (tmp_path / "calls").read_text().split()
    assert calls.count("init") == calls.count("cleanup") > 0


@STREAMS
def test_a_bad_change_stops_the_stream_and_a_rerun_loses_nothing(on, job, embedded, tmp_path):
    log = write_lines(tmp_path / "log", [change(1, 50), change(2, 0), change(3, 4)])
    command = "stream", job, "--input", log, "--on", on, "--store", embedded, "--until-idle"
    assert f"{log}:2: step 'halve' failed on n id=2" in run(*command, status=1).stderr
    write_lines(log, [change(1, 50), change(2, 0), change(3, 4), change(2, 1) | {"op": "u"}])
    run(*command)
    assert [row["n"] for row in table(job, embedded).values()] == [2, 100, 25]


@pytest.mark.parametrize(
    ("on", "module"), [("hadoop", "mrjob"), ("spark", "pyspark"), ("beam", "apache_beam")]
)
def test_a_missing_extra_gives_a_one_line_remedy(on, module, embedded):
    script = f"import sys; sys.modules[{module!r}] = None; from tidemill.cli import main; main()"
    command = [sys.executable, "-c", script, "rebuild", CATALOG, "--on", on, "--store", embedded]
    [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert f"pip install '.[{on}]'" in line


def test_a_missing_java_gives_a_one_line_remedy(embedded, tmp_path):
    env = os.environ | {"JAVA_HOME": str(tmp_path)}
    error = run("rebuild", CATALOG, "--on", "spark", "--store", embedded, env=env, status=1).stderr
    assert error == "Spark needs Java 17 or later: install it, or set JAVA_HOME\n"
