"""All derived state follows from the mirrors, and no one record does lasting harm."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import till
from tests.support.helpers import TIDEMILL, full, rebuild, run, status, stream, table, write
from tests.support.shop import write_lines
from tests.support.till import WITHOUT_TOTAL, Suspending, log, payment, revenues, snapshot
from tidemill import TidemillError, Worker, load_job, open_store
from tidemill.core.writer import Writer
from tidemill.model.change import upsert, version
from tidemill.model.settings import Tuning
from tidemill.state import layout
from tidemill.state.keys import after

FAMILY = """
name: family
sources:
  parent: {key: id, fields: {id: int, text: str}}
  child: {key: id, fields: {id: int, parent_id: int}}
tables:
  parents: {row_per: parent, fields: {id: int, text: str, n: int}}
chains:
  parent:
    found: {use: children, input: parent, source: child, by: parent_id}
    counted: {use: compute, input: [parent, found], set: {n: len(found)}}
    save: {use: put, input: counted, table: parents}
"""


def test_a_rebuild_removes_the_member_of_a_root_that_has_gone(location, tmp_path):
    job = till.job(tmp_path / "job")
    full(job, location, snapshot(tmp_path / "a", [1, 2, 3]), "1")
    full(till.job(job, WITHOUT_TOTAL), location, snapshot(tmp_path / "b", [1, 2]), "2", True)
    rebuild(till.job(job), location)
    assert revenues(job, location) == {1: 20}


def test_a_worker_that_sleeps_past_its_lease_counts_nothing_twice(location, tmp_path):
    folder = till.job(tmp_path)
    job, tuning = load_job(folder), Tuning(lease_s=1)

    def apply(writer, offset, row):
        writer.apply([upsert(job.sources["payment"], row, version(0, (1, offset, 0)))])
        writer.finish()

    with open_store(location) as store, closing(Writer(job, store, tuning)) as other:
        other.state.join()
        apply(other, 1, payment(2, cents=5))
        suspending = Suspending(store, layout.GROUP.start)
        with closing(Writer(job, suspending, tuning)) as sleeper, ThreadPoolExecutor() as pool:
            late = pool.submit(apply, sleeper, 2, payment(1, seller=1))
            assert suspending.is_suspended.wait(60)
            apply(other, 3, payment(1, seller=2))
            time.sleep(1.2)
            apply(other, 4, payment(2, cents=5))  # which forgets that payment 1 has left
            suspending.may_go_on.set()
            late.result()
    assert revenues(folder, location) == {1: 5, 2: 10}


@pytest.mark.parametrize("space", ["GROUP", "CLAIM", "INDEX"])
def test_repair_ends_clean_whatever_the_state_held(space, store, embedded, tmp_path):
    total = "totals: {sizes: {from: child, by: parent_id, values: {n: count}}}"
    job, start = write(tmp_path, job_yaml=FAMILY + total), getattr(layout, space).start
    with Worker(load_job(job), store) as worker:
        for id in 1, 2:
            worker.upsert("parent", {"id": id, "text": ""}, 1)
            worker.upsert("child", {"id": id, "parent_id": 1}, 1)
        worker.flush()
        old = store.scan("family.state", start, after(start), 99)
        worker.upsert("child", {"id": 1, "parent_id": 2}, 2)
    store.delete("family.state", store.scan("family.state", start, after(start), 99))
    store.put("family.state", old)
    assert old
    for name in "parents", "sizes":
        store.replace(name, {b"1": {}, b"7": {b"n": b"1"}}, store.ticket("family.state"))
    run("verify", job, "--store", embedded, "--repair")
    run("verify", job, "--store", embedded)
    for name in "parents", "sizes":
        assert {id: row["n"] for id, row in table(job, embedded, name).items()} == {1: 1, 2: 1}


def test_a_child_that_cycles_through_parents_leaves_one_copy_under_each(store, tmp_path):
    with Worker(load_job(write(tmp_path, job_yaml=FAMILY)), store) as worker:
        for position in range(1, 13):
            worker.upsert("child", {"id": 1, "parent_id": position % 3}, position)
            worker.flush()
    rows = store.scan("family.state", layout.INDEX.start, after(layout.INDEX.start), 99)
    assert list(map(len, rows.values())) == [1, 1, 1]


def test_a_sum_past_64_bits_is_a_dead_letter_until_it_fits(embedded, tmp_path):
    job, path = till.job(tmp_path / "job"), tmp_path / "log"
    log(path, 4, *(payment(id, 2**63 - 1) for id in (1, 2, 3)), payment(4, seller=2))
    with pytest.raises(TidemillError, match="sales seller=1: "):
        stream(job, embedded, path)
    stream(job, embedded, path, error_budget=1)
    [line] = run("dead-letters", job, "--store", embedded).stdout.splitlines()
    assert json.loads(line)["error"].startswith("sales seller=1: ")
    assert revenues(job, embedded) == {2: 10}
    stream(job, embedded, log(path, 50, payment(2, 0), payment(3, 0)), error_budget=1)
    assert revenues(job, embedded) == {1: 2**63 - 1, 2: 10}
    assert status(job, embedded).dead_letters == 0


def test_newest_records_that_outgrow_their_row_are_a_dead_letter(embedded, tmp_path):
    text = """
    name: notes
    sources: {note: {id: id, time: at, fields: &f {id: int, at: int, user: int, text: str}}}
    tables: {latest: {row_per: note, key: user, time: at, newest: 2, fields: *f}}
    chains: {note: {save: {use: put, input: note, table: latest}}}
    """
    job = write(tmp_path / "job", job_yaml=text)
    notes = [{"id": id, "at": id, "user": id // 2, "text": "x" * 5_000_000} for id in range(3)]
    stream(job, embedded, write_lines(tmp_path / "note.jsonl", notes), error_budget=1)
    assert list(table(job, embedded)) == [1]
    assert "latest user=0: " in run("dead-letters", job, "--store", embedded).stdout


def test_600_roots_that_look_up_one_row_of_5_mb_fit_in_500_mb(embedded, tmp_path):
    text = FAMILY[: FAMILY.index("tables:")] + (
        "tables: {out: {row_per: child, fields: {id: int, parent_id: int, n: int}}}\n"
        "chains:\n  child:\n"
        "    p: {use: lookup, input: child, source: parent, by: parent_id}\n"
        "    made: {use: compute, input: [child, p], set: {n: \"len(p['text'])\"}}\n"
        "    save: {use: put, input: made, table: out}\n"
    )
    job = write(tmp_path, job_yaml=text)
    write_lines(job / "parent.jsonl", [{"id": 1, "text": "x" * 5_000_000}])
    write_lines(job / "child.jsonl", ({"id": id, "parent_id": 1} for id in range(600)))
    # From a small process, since a child's peak starts at its parent's size.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = *TIDEMILL, "full", job, "--input", job, "--as-of", "1", "--store", embedded
    peak_kb = int(subprocess.check_output([sys.executable, "-c", measure, *command]))
    assert peak_kb < 500_000
    assert [row["n"] for row in table(job, embedded).values()] == [5_000_000] * 600
