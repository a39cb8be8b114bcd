"""An expression means the same in a filter, a step and a total."""

import pytest

from tests.support.helpers import run, write
from tidemill import TidemillError, load_job
from tidemill.testing import Sandbox

JOB = """
name: prices
sources: {t: {key: id, fields: &f {id: int, g: int, p: int, at: timestamp, name: str}}}
tables:
  kept: {row_per: t, fields: *f}
  marked: {row_per: t, fields: {id: int, holds: bool}}
chains:
  t:
    few: {use: filter, input: t, where: &test %r}
    keep: {use: put, input: few, table: kept}
    made: {use: compute, input: t, set: {holds: *test}}
    slim: {use: select, input: made, fields: [id, holds]}
    mark: {use: put, input: slim, table: marked}
totals:
  counted: {from: t, by: id, where: *test, values: {n: count}}
  all: {from: t, by: g, values: {v: %r}}
"""
ROWS = [
    {"id": id, "g": 1, "p": p, "at": f"2020-01-0{id}T00:00:00Z", "name": name}
    for id, p, name in [(1, 0, "a"), (2, 1, "B"), (3, None, None)]
]


def job(folder, test="p > 0", value="count", top=""):
    return write(folder, job_yaml=JOB % (test, value) + top)


def passed(folder):
    """Return the ids that the test holds for: in the filter, in the step and in the total."""
    with Sandbox(folder, t=ROWS) as sandbox:
        marked = [row for row in sandbox.rows("marked") if row["holds"]]
        tables = sandbox.rows("kept"), marked, sandbox.rows("counted")
        return [[row["id"] for row in rows] for rows in tables]


@pytest.mark.parametrize("top", ["", "expressions: sql"])
@pytest.mark.parametrize(
    ("test", "ids"),
    [
        ("p > 0", [2]),
        ("p + 1 > 0", [1, 2]),
        ("not p > 0", [1]),
        ("p > 0 or id == 3", [2, 3]),
        ("name.lower() == 'b'", [2]),
        ("p is None", [3]),
        ("(p or 0) < 1", [1, 3]),
    ],
)
def test_a_null_fails_a_test_everywhere(tmp_path, test, ids, top):
    assert passed(job(tmp_path, test, top=top)) == [ids] * 3


def test_a_filter_that_passed_a_null_still_does_and_check_says_so(tmp_path):
    assert passed(job(tmp_path, "p != 0")) == [[2, 3], [2, 3], [2]]
    assert "step 'few' may pass a null" in run("check", tmp_path).stdout
    assert passed(job(tmp_path, "p != 0", top="expressions: sql")) == [[2]] * 3


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ('distinct("%02d" % p)', "2"),
        ("count(id % p == 0)", "1"),
        ("most(at if p > 0 else None)", "2020-01-02 00:00:00+00:00"),
        ("least(name.upper())", "A"),
        ("count(not (p > 0 or g - 1))", "1"),
        ("count(not (p > 0 and g - 1))", "3"),
        ("distinct(f'{name:>3}')", "2"),
        ("distinct('%s-%s' % (name, g))", "2"),
        ("count(any(each in name for each in 'ab'))", "1"),
        ("sum(max([p, g]))", "2"),
    ],
)
def test_a_total_of_an_expression(tmp_path, value, expected):
    with Sandbox(job(tmp_path, value=value), t=ROWS) as sandbox:
        assert str(sandbox.get("all", 1)["v"]) == expected


@pytest.mark.parametrize(
    "mistake",
    [
        {"test": "at > '2020-01-01'"},
        {"test": "name + 1"},
        {"test": "p.lower()"},
        {"value": "count(name > 0)"},
    ],
)
def test_check_finds_an_operation_on_the_wrong_types(tmp_path, mistake):
    with pytest.raises(TidemillError, match=r"cannot be (compared|combined) with|has no 'lower'"):
        load_job(job(tmp_path, **mistake))
