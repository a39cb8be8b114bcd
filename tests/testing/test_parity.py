import subprocess
import sys
from decimal import Decimal

import pytest

from tests.support.helpers import run, table, write
from tidemill import load_job
from tidemill.testing import check_parity

JOB = """
name: marks
sources: {t: {key: id, fields: {id: int, n: int}}}
tables: {out: {row_per: t, fields: {id: int, n: int, mark: str}}}
chains:
  t:
    before: {use: filter, input: t, where: n > 0}
    stamp: {use: "steps:stamp", input: before}
    after: {use: compute, input: stamp, set: {mark: str(mark)}}
    save: {use: put, input: after, table: out}
"""
ROWS = {"t": [{"id": key, "n": key % 4} for key in range(8)]}
FUNCTION = (
    "import datetime, itertools, random\nseen = {}\ndef stamp(row):\n    return row | {'mark': %s}"
)
COUNTER = """
import tidemill
class stamp(tidemill.Executor):
    count = 0
    def execute(self, row):
        self.count += 1
        return row | {"mark": self.count}
"""


def job(folder, steps):
    return write(folder, job_yaml=JOB, steps_py=steps)


@pytest.mark.parametrize(
    ("steps", "length"),
    [
        (FUNCTION % "datetime.date.today()", 1),
        (FUNCTION % "random.random()", 1),
        (FUNCTION % "seen.setdefault(row['id'], row['n'])", 2),
        (COUNTER, 2),
    ],
    ids=["clock", "chance", "cache", "counter"],
)
def test_it_names_the_cell_and_the_step_with_the_shortest_history(tmp_path, steps, length):
    with pytest.raises(AssertionError) as failure:
        check_parity(job(tmp_path, steps), ROWS)
    cell, step, _, *history = str(failure.value).splitlines()
    assert "cell 'mark'" in cell
    assert step.startswith("Step 'stamp' gave different results")
    assert len(history) == length


def test_a_pure_job_passes_and_a_raising_one_does_not(tmp_path):
    check_parity(job(tmp_path, FUNCTION % "row['n'] * 2"), ROWS)
    with pytest.raises(AssertionError, match=r"step 'stamp' failed on t id=\d: ZeroDivisionError"):
        check_parity(job(tmp_path, FUNCTION % "1 / (row['n'] - 3)"), ROWS)


def test_rows_that_never_reach_the_table_prove_nothing(tmp_path):
    with pytest.raises(AssertionError, match="no history wrote a row"):
        check_parity(job(tmp_path, FUNCTION % "1"), {"t": [{"id": 1, "n": 0}]})


def passes_its_own_tests(folder):
    command = [sys.executable, "-m", "pytest", "-q"]
    return "2 passed" in subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_a_new_job_works_as_it_is(tmp_path):
    run("new", "my-shop", cwd=tmp_path)
    assert passes_its_own_tests(tmp_path / "my-shop")
    run("full", "my-shop", "--input", "my-shop/sample", cwd=tmp_path)
    assert '"customer_name":"North' in run("get", "my-shop", "my-shop", 1, cwd=tmp_path).stdout
    assert "already exists" in run("new", "my-shop", cwd=tmp_path, status=1).stderr


def test_a_new_job_is_drafted_from_a_snapshot(tmp_path, embedded):
    snapshot = write(
        tmp_path / "in",
        Book_csv="Books;;\nBookId;ClassId;Price;Code;Out;Note\n1;7;0.5;007;2020-07-17;\n2;;12.25;8;;x\n",
        Class_jsonl='{"id": 7, "Name": "Poetry", "Tags": ["a"]}',
        Shelf_tsv="ShelfId\tLabel\n1\tTop\n2\tLow\n",
        ShelfBook_csv="ShelfId,BookId\n1,1\n2,1\n1,2\n",
        README_md="Not data.",
    )
    run("new", job := tmp_path / "books", "--input", snapshot)
    assert load_job(job).source("ShelfBook").key.fields == ("ShelfId", "BookId")
    assert passes_its_own_tests(job)
    run("full", job, "--input", snapshot, "--as-of", 0, "--store", embedded)
    run("verify", job, "--input", snapshot, "--store", embedded)
    row = table(job, embedded)[1]
    assert (row["Price"], row["Code"], row["Out"].day, row["Note"]) == (
        Decimal("0.50"),
        "007",
        17,
        None,
    )
    assert (row["class__name"], row["shelf_labels"]) == ("Poetry", ["Top", "Low"])
