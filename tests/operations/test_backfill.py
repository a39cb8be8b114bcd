import json
from contextlib import closing

import pytest

from tests.support.changing import Site
from tests.support.helpers import copying, run, table, write
from tests.support.upstream import MYSQL_8, database
from tidemill import load_job


@pytest.fixture
def site(tmp_path, embedded):
    """Upstream has changed, and the log has not told of it."""
    site = Site(tmp_path, embedded).full()
    for id in 1, 2, 21:
        site.write("sale", id, is_logged=False, cents=0)
    for id in 3, 41:
        site.write("sale", id, is_logged=False)
    return site


def backfill(site, *options, status=0):
    command = "backfill", *site.args, "sale", "--input", site.snapshot("sale"), *options
    return run(*command, status=status)


def changed(site):
    rows = site.table("sales", "cents")
    return {id: rows.get(id) for id in range(1, 101) if rows.get(id) != id}


def test_a_condition_sweeps_nothing_outside_it(site):
    assert (
        "would delete 1 of the 5 rows"
        in backfill(site, "--where", "buyer_id == 2", status=1).stderr
    )
    assert changed(site) == {}
    done = backfill(site, "--where", "buyer_id == 2", "--allow-deletes", "--json")
    assert changed(site) == {1: 0, 21: 0, 41: None}
    assert json.loads(done.stdout)["counts"]["swept"] == 1


def test_keys_and_later_changes_and_dumps_win(site, tmp_path):
    keys = write(tmp_path, keys_csv="Keys to mend\nID;note\n2;x\n\n") / "keys.csv"
    backfill(site, "--key", 1, "--keys", keys)
    assert changed(site) == {1: 0, 2: 0}
    site.rows["sale"][2]["cents"] = 9
    assert changed(site.full())[2] == 9
    site.write("sale", 1, cents=7)
    site.stream()
    assert changed(site)[1] == 7


def test_a_key_that_is_gone_stays_gone_when_the_stream_catches_up(site):
    site.write("sale", 5, cents=0)
    site.write("sale", 5, is_logged=False)
    backfill(site, "--key", 5, "--allow-deletes")
    site.stream()
    assert changed(site) == {5: None}


def test_a_row_that_has_only_left_the_part_comes_back_with_its_change(site):
    site.write("sale", 61, buyer_id=5)
    moved = site.rows["sale"].pop(61)  # from an export of buyer 2 alone
    backfill(site, "--where", "buyer_id == 2", "--allow-deletes")
    site.stream()
    assert site.table("sales", "who")[moved["id"]] == "b5@example.org"


def test_a_delete_passes_the_fence_of_a_dump_of_the_differences(tmp_path, embedded):
    job = copying(tmp_path / "job", "{id: int, n: int}")
    steps = ["full"], ["full", "--changed"], ["backfill", "t", "--where", "n == 0"]
    for at, (command, *options) in enumerate(steps, 1):
        rows = write(tmp_path / "rows", t_csv="id,n\n1,0\n" + "2,0\n" * (command == "full"))
        site = "--store", embedded, "--input", rows, "--as-of", f"log.000001:{at}00"
        run(command, job, *options, *site, "--allow-deletes")
    assert list(table(job, embedded)) == [1]


def test_it_builds_a_row_again_whose_source_has_not_changed(site, store):
    store.replace("sales", {b"50": {}}, store.ticket(f"{load_job(site.args[0]).name}.state"))
    assert changed(site) == {50: None}
    backfill(site, "--key", 50)
    assert changed(site) == {}


def test_a_row_is_not_corrected_twice_at_the_position_of_its_dump(tmp_path, embedded):
    job = copying(tmp_path / "job", "{id: int, n: int}")

    def load(command, n, status=0):
        rows = write(tmp_path / "rows", t_csv=f"id,n\n1,{n}\n")
        done = run(*command, "--store", embedded, "--input", rows, "--as-of", 0, status=status)
        return table(job, embedded)[1]["n"], done.stderr

    dump, part = ("full", job), ("backfill", job, "t", "--key", 1)
    assert [load(dump, 1)[0], load(part, 2)[0]] == [1, 2]
    assert "corrected at this position already" in load(part, 3, status=1)[1]
    assert load(dump, 4)[0] == 4


@pytest.mark.services
def test_a_database_is_asked_for_the_keys(tmp_path, embedded):
    with closing(database(MYSQL_8)) as db:
        db("create table t (id int primary key, n int)")
        db("insert into t values (1, 0), (2, 0), (3, 0)")
        site = copying(tmp_path, "{id: int, n: int}"), "--store", embedded, "--input", db.url
        run("full", *site)
        for statement in "set sql_log_bin = 0", "update t set n = 1", "delete from t where id = 2":
            db(statement)
        run("backfill", *site, "t", "--key", 1, "--key", 2)
        assert {id: row["n"] for id, row in table(site[0], embedded).items()} == {1: 1, 3: 0}
