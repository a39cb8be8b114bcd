"""`full --changed`."""

import time

import pytest

from tests.support.helpers import (
    CATALOG,
    copying,
    driver,
    full,
    rebuild,
    run,
    status,
    stream,
    table,
    write,
    wrong,
)
from tests.support.messages import change
from tests.support.shop import Event, write_lines
from tidemill import TidemillError, load_job
from tidemill.runtime import passes
from tidemill.runtime.differences import Differences
from tidemill.runtime.tasks.differences import ApplyDifferences
from tidemill.state.batches import BatchMarker
from tidemill.state.layout import BATCH, STAGED
from tidemill.state.state import State


class Copy:
    """A job that copies (id, n), dumped with twenty rows at offset 10."""

    def __init__(self, folder, location):
        self.job, self.folder = copying(folder / "job", "{id: int, n: int}"), folder
        self.location, self.rows = location, dict.fromkeys(range(20), 0)
        self.dump(10, changed=False)

    def dump(self, offset, more="", changed=True, error_budget=0, **flags):
        lines = "".join(f"{id},{n}\n" for id, n in self.rows.items())
        folder = write(self.folder / f"{time.time_ns()}", t_csv=f"id,n\n{lines}{more}")
        flags = passes.Flags(f"log.000001:{offset}", changed=changed, **flags)
        with driver(self.job, self.location, processes=1, error_budget=error_budget) as each:
            return passes.full(each, [str(folder)], flags)

    def stream(self, *changes):
        """Each is (offset, id, n)."""
        messages = (change("u", at, {"id": id, "n": n}) for at, id, n in changes)
        log = write_lines(self.folder / f"{time.time_ns()}.jsonl", messages)
        return stream(self.job, self.location, log, processes=1)

    def table(self):
        return {id: row["n"] for id, row in table(self.job, self.location).items()}


@pytest.fixture
def copy(tmp_path, embedded):
    return Copy(tmp_path, embedded)


@pytest.fixture
def state(copy, store):
    return State(load_job(copy.job), store)


@pytest.mark.parametrize(
    "on", ["local", pytest.param("beam", marks=pytest.mark.services), "spark", "hadoop"]
)
def test_it_makes_up_for_lost_changes_on_every_container(on, embedded, history, tmp_path):
    full(CATALOG, embedded, history.snapshot)
    some = write_lines(tmp_path / "log", map(Event.debezium, history.events[::2]))
    stream(CATALOG, embedded, some)
    site = "--store", embedded, "--input", history.final
    done = run("full", CATALOG, *site, "--changed", "--allow-deletes", "--on", on)
    assert "plain" not in done.stderr
    assert not wrong(embedded, history.after)
    assert stream(CATALOG, embedded, history.shuffled)["written"] == 0
    assert status(CATALOG, embedded).problems == []


def test_only_the_rows_that_differ_are_written(tmp_path, location):
    copy = Copy(tmp_path, location)
    assert copy.dump(10)["written"] == 0
    copy.rows |= {1: 5, 20: 0}
    del copy.rows[2]
    counts = copy.dump(20)
    assert (counts["changes"], counts["written"], counts["swept"]) == (3, 2, 1)
    assert copy.table() == copy.rows


def test_a_late_change_loses_to_an_equal_row_and_a_later_one_stays(copy):
    copy.stream((25, 2, 7), (26, 50, 7))
    copy.dump(20)
    assert copy.stream((15, 1, 9), (19, 60, 9), (20, 3, 7))["stale"] == 2
    assert copy.table() == copy.rows | {2: 7, 3: 7, 50: 7}


def test_a_late_change_during_the_comparison_is_undone(copy, monkeypatch):
    check = Differences._check_loaded
    monkeypatch.setattr(
        Differences, "_check_loaded", lambda *all: (copy.stream((15, 1, 9)), check(*all))
    )
    assert copy.dump(20)["changes"] == 1
    assert copy.table() == copy.rows


def test_a_later_dump_at_the_same_position_wins(copy):
    for n, changed in (1, True), (2, True), (3, False), (4, True):
        copy.rows[1] = n
        copy.dump(20, changed=changed)
        assert copy.table() == copy.rows


def test_the_guards_hold_and_a_refusal_leaves_nothing(copy, state):
    copy.dump(20)
    with pytest.raises(TidemillError, match="older than the last one"):
        copy.dump(19, changed=False)
    before, copy.rows = copy.rows, {1: 1}
    with pytest.raises(TidemillError, match="would delete 19 of the 20 rows"):
        copy.dump(30)
    assert not list(state.pages(STAGED.start))
    copy.stream((25, 1, 9))
    assert copy.table() == before | {1: 9}
    copy.dump(30, allow_deletes=True)
    assert copy.table() == {1: 1}
    assert not list(state.pages(STAGED.start))


def test_two_rows_with_one_key_are_refused(copy):
    with pytest.raises(TidemillError, match="two different rows have id=1"):
        copy.dump(20, more="1,5\n")


def test_a_bad_record_keeps_its_row(copy):
    del copy.rows[1]
    assert copy.dump(20, more="1,x\n", error_budget=1)["rejected"] == 1
    assert copy.table() == copy.rows | {1: 0}


def test_after_a_lost_batch_it_is_a_plain_dump_once(copy, state, caplog):
    (marker := BatchMarker(state)).begin()
    marker.close()
    assert copy.dump(20)["written"] == 20
    assert "left a batch unfinished, so this is a plain `full`" in caplog.text
    assert not list(state.pages(BATCH.start))
    assert copy.dump(30)["written"] == 0


def test_nothing_but_a_full_stands_in_for_one_that_died(copy, monkeypatch):
    copy.rows[1] = 5
    with monkeypatch.context() as patch, pytest.raises(TidemillError):
        patch.setattr(ApplyDifferences, "run", lambda *all: 1 / 0)
        copy.dump(20)
    rebuild(copy.job, copy.location)
    assert "run it again" in status(copy.job, copy.location).problems[0]
    copy.dump(20)
    assert copy.table() == copy.rows
    assert status(copy.job, copy.location).problems == []
