import json

import pytest

from tests.support.helpers import full, rebuild, run, stream, table, write
from tests.support.messages import change
from tests.support.shop import write_lines
from tidemill import TidemillError

JOB = """
name: shares
sources: {t: {key: id, fields: {id: int, n: int}}}
tables: {out: {row_per: t, fields: {id: int, n: int}}}
chains:
  t:
    divide: {use: compute, input: t, set: {n: 100 // n}}
    save: {use: put, input: divide, table: out}
"""


@pytest.fixture
def job(tmp_path, location):
    full(
        write(tmp_path, job_yaml=JOB),
        location,
        write(tmp_path / "in", t_csv="id,n\n1,1\n2,2\n"),
        "0",
    )
    return tmp_path


def values(job, location):
    return {key: row["n"] for key, row in table(job, location).items()}


def letters(job, location, *arguments, **options):
    done = run("dead-letters", job, "--store", location, *arguments, **options)
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda letter: letter["place"])


def test_a_failing_step_leaves_the_old_row_until_a_fix_and_a_replay(job, location):
    log = write_lines(job / "log", [change("u", n, {"id": n, "n": 5 * (n - 1)}) for n in (1, 2)])
    done = run(
        "stream", job, "--store", location, "--input", log, "--until-idle", "--error-budget", 1
    )
    assert "1 kept as dead letter " in done.stderr
    assert values(job, location) == {1: 100, 2: 20}
    [letter] = letters(job, location)
    assert (letter["place"], letter["step"]) == (f"{log}:1", "divide")
    assert "on t id=1: ZeroDivisionError" in letter["error"]
    letters(job, location, "--replay", status=1)

    write(job, job_yaml=JOB.replace("100 // n", "n and 100 // n"))
    rebuild(job, location)
    letters(job, location, "--replay")
    assert letters(job, location) == []
    assert values(job, location) == {1: 0, 2: 20}


def test_a_later_good_change_frees_the_budget(job, location):
    for pos, n in enumerate([0, 4, 0, 5]):
        log = write_lines(job / f"{pos}.log", [change("u", pos, {"id": 1 + pos // 2, "n": n})])
        stream(job, location, log, error_budget=1)
    assert letters(job, location) == []


def test_a_replayed_record_never_beats_a_newer_change(job, location):
    messages = [change("u", 5, {"id": key, "n": "ten"}) for key in (1, 2)]
    log = write_lines(job / "log", [*messages, change("u", 6, {"id": 2, "n": 4})])
    stream(job, location, log, error_budget=2)
    listed = letters(job, location)
    assert [json.loads(letter["record"]) for letter in listed] == messages
    fixed = (letter | {"record": letter["record"].replace("ten", "10")} for letter in listed)
    letters(job, location, "--fixed", write_lines(job / "fixed", fixed))
    assert values(job, location) == {1: 10, 2: 25}
    assert letters(job, location) == []


def test_a_spent_budget_stops_the_run_and_a_rerun_loses_nothing(job, location):
    log = write(job, a_log="{\n[]\n" + json.dumps(change("c", 1, {"id": 3, "n": 4}))) / "a.log"
    for _ in range(2):
        with pytest.raises(TidemillError, match=r"a\.log:2: .* budget of 1 is spent"):
            stream(job, location, log, error_budget=1)
    stream(job, location, log, error_budget=2)
    assert values(job, location)[3] == 25
    first, second = letters(job, location)
    letters(job, location, "--drop", first["id"])
    assert letters(job, location) == [second]


def test_a_bad_snapshot_record_keeps_its_old_row(job, location):
    snapshot = write(job / "in", t_csv="id,n\n1,ten\n2,4\n3,0\n")
    assert full(job, location, snapshot, "1", error_budget=5)["rejected"] == 2
    assert values(job, location) == {1: 100, 2: 25}
    _, letter = letters(job, location)
    assert letter["place"].endswith("t.csv:2")
    fixed = write_lines(job / "fixed", [letter | {"record": '{"id": 1, "n": 10}'}])
    letters(job, location, "--fixed", fixed, status=1)
    assert values(job, location) == {1: 10, 2: 25}


def test_a_record_with_no_readable_key_holds_the_sweep_back(job, location):
    rows = "".join(f"{key},1\n" for key in range(2, 40))
    with pytest.raises(TidemillError, match="bad records that may be those rows"):
        full(job, location, write(job / "in", t_csv=f"id,n\n1\n{rows}"), "1", error_budget=5)
    full(job, location, write(job / "in", t_csv=f"id,n\n1,2\n{rows}"), "1")
    assert values(job, location)[1] == 50
    assert letters(job, location) == []


def test_a_root_that_passes_frees_the_budget_for_a_later_page(job, location):
    stream(
        job, location, write_lines(job / "a", [change("u", 1, {"id": 1, "n": 0})]), error_budget=1
    )
    log = write_lines(job / "b", [change("u", 2, {"id": key, "n": 2 - key}) for key in (1, 2)])
    stream(job, location, log, error_budget=1, page_rows=1, processes=1, threads=1)
    assert ["id=2" in letter["error"] for letter in letters(job, location)] == [True]
