"""Async executors and subchains."""

import asyncio

import pytest

from tests.support.helpers import write
from tidemill import TidemillError, load_job
from tidemill.testing import Sandbox, run_executor

JOB = """
name: steps
sources: {t: {key: id, fields: {id: int, up: int}}}
tables: {out: {row_per: t, fields: {id: int, up: int, n: int}}}
chains:
  t:
    row: %s
    save: {use: put, input: row, table: out}
subchains:
  parent:
    input: child
    output: found
    steps: {found: {use: lookup, input: child, source: t, by: up}}
  grandparent:
    input: child
    output: row
    steps:
      one: {use: parent, input: child}
      two: {use: parent, input: one}
      row: {use: compute, input: [child, two], set: {n: "two and two['id']"}}
"""
STEPS = """
import asyncio
from tidemill import Executor

class Slow(Executor):
    async def init(self, params):
        self.now, self.most, self.loop = 0, 0, asyncio.get_running_loop()

    async def execute(self, row):
        assert self.loop is asyncio.get_running_loop()
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(row["up"] / 1000)
        self.now -= 1
        return row | {"n": self.most}
"""


def test_async_calls_overlap_up_to_the_limit_and_keep_their_order(tmp_path):
    write(tmp_path, job_yaml=JOB % "{use: 'steps:Slow', input: t, concurrency: 4}", steps_py=STEPS)
    with Sandbox(tmp_path, t=[{"id": n, "up": 20 - n} for n in range(20)]) as box:
        assert box.rows("out") == [{"id": n, "up": 20 - n, "n": 4} for n in range(20)]


def test_an_async_call_that_takes_too_long_names_its_record(tmp_path):
    write(tmp_path, job_yaml=JOB % "{use: 'steps:Slow', input: t, timeout_s: 0.5}", steps_py=STEPS)
    with Sandbox(tmp_path) as box:
        with pytest.raises(TidemillError, match=r"'row' failed on t id=2: .*timeout_s of 0.5"):
            box.upsert("t", {"id": 1, "up": 1}, {"id": 2, "up": 99_000}, {"id": 3, "up": 1})


def test_an_async_function_is_tested_like_any_other():
    async def double(number, *, times=2):
        await asyncio.sleep(0)
        return number * times

    assert run_executor(double, 4, times=3) == 12


def test_a_subchain_is_one_step_and_may_use_another(tmp_path):
    write(tmp_path, job_yaml=JOB % "{use: grandparent, input: t}")
    names = [step.name for step in load_job(tmp_path).chains["t"].steps]
    assert names == ["row.one.found", "row.two.found", "row.row", "save"]
    with Sandbox(tmp_path, t=[{"id": n, "up": n + 1} for n in range(4)]) as box:
        assert [row["n"] for row in box.rows("out")] == [2, 3, None, None]
        box.upsert("t", {"id": 1, "up": 3})
        assert box.get("out", 0)["n"] == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("use: grandparent, input: t", "use: grandparent, input: [t, t]", r":6:.*inputs \(child\)"),
        ("one: {use: parent", "one: {use: grandparent", ":17:.*uses itself"),
        ("output: found", "output: fuond", ":11:.*did you mean 'found'"),
        ("by: up", "by: upp", ":12:.*did you mean 'up'"),
    ],
)
def test_a_mistake_in_a_subchain_has_its_line(old, new, message, tmp_path):
    write(tmp_path, job_yaml=(JOB % "{use: grandparent, input: t}").replace(old, new))
    with pytest.raises(TidemillError, match=message):
        load_job(tmp_path)
