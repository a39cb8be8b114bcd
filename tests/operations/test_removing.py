"""erase, purge and drop."""

import json
from contextlib import closing

import happybase
import lmdb

from tests.support.changing import Site
from tests.support.helpers import append, copying, run, status, streaming, table, write
from tests.support.messages import change

EMAIL = "b7@example.org"


def raw(location):
    """Return all the bytes of each table, as the store's own library reads them."""
    if location.startswith("hbase://"):
        prefix = location.rpartition("/")[2]
        with closing(happybase.Connection("127.0.0.1", table_prefix=prefix)) as hbase:
            return {n.decode(): repr([*hbase.table(n).scan()]).lower() for n in hbase.tables()}
    with lmdb.open(location, max_dbs=99, readonly=True) as env, env.begin() as txn:
        names = [name for name, _ in txn.cursor()]
        rows = {
            name.decode(): [*txn.cursor(env.open_db(name, txn, create=False))] for name in names
        }
    return {name: repr(each).lower() for name, each in rows.items() if each}


def holding(location, text=EMAIL):
    return sorted(name for name, data in raw(location).items() if text in data)


def test_no_trace_is_left(tmp_path, location):
    site = Site(tmp_path, location)
    site.job["tables"]["sales"]["publish"] = "queue://sold"
    site.job["sources"]["sale"]["fields"]["note"] = "str"
    site.job["totals"] = {"old": {"from": "sales", "by": "who", "values": {"n": "count"}}}
    steps = site.job["chains"]["sale"]
    steps["same"] = {"use": "children", "input": "sale", "source": "buyer", "by": "id", "of": "id"}
    for row in site.rows["sale"].values():
        row["note"] = f"for B{row['buyer_id']}@Example.org"
    site.full()
    del site.job["totals"], site.job["sources"]["sale"]["fields"]["note"]
    run("deploy", site.save(), "--store", location)
    bad = write(
        tmp_path / "bad", sale_csv="id,buyer_id,cents\n", buyer_csv=f"id,email\n{EMAIL},x\n"
    )
    run("full", *site.args, "--input", bad, "--as-of", "log.000001:5", status=1)
    run("full", *site.args, "--input", site.snapshot(), "--only", "buyer")
    append(site.log, [change("u", 5, {"id": "x", "email": EMAIL}, table="buyer")])
    erase = "erase", *site.args, "buyer", 7
    assert "delete it upstream" in run(*erase, "--value", EMAIL, status=1).stderr
    site.write("buyer", 7)
    site.stream(error_budget=1)
    assert holding(location) == ["old", "queue.sold", "shop.state"]
    before = site.table("sales", "who")
    done = run(*erase, input=f"{EMAIL}\n")
    assert holding(location) == [] and "1 dead letter removed" in done.stderr
    assert site.table("sales", "who") == before and "[erased]" in run("history", *site.args).stdout
    run("verify", *site.args)
    reader = copying(tmp_path / "reader", "{id: int, who: str}", source="table: sales")
    run("stream", reader, "--store", location, "--input", "queue://sold", "--until-idle")
    assert {id: row["who"] for id, row in table(reader, location).items()} == before


def test_what_still_decides_a_row_is_named_and_kept(tmp_path, embedded):
    site = Site(tmp_path, embedded).full()
    site.write("buyer", 8, email=EMAIL)
    site.write("buyer", 7)
    site.stream()
    done = run("erase", *site.args, "buyer", 7, "--value", EMAIL, "--json", status=1)
    assert {"the source buyer id=8", "sales '7'"} <= {*json.loads(done.stdout)["left"]}
    assert site.table("sales", "who")[7] == EMAIL


def test_any_letter_case_counts_and_a_refused_dump_loads_again(tmp_path, embedded):
    site = Site(tmp_path, embedded).full()
    site.write("buyer", 8, email="Иван Петров")
    site.write("buyer", 7)
    site.stream()
    site.rows["sale"] = {1: site.rows["sale"][1]}
    dump = "full", *site.args, "--input", site.snapshot()
    run(*dump, status=1)
    assert (
        "buyer id=8" in run("erase", *site.args, "buyer", 7, input="иван петров", status=1).stdout
    )
    run(*dump, "--allow-deletes")
    assert 8 in site.table("buyers", "id")


def test_a_value_is_found_under_any_of_jsons_escapes(tmp_path, embedded):
    site = Site(tmp_path, embedded).full()
    for spelled in r"Zo\u00EB O\u0027Hara\/\ud83d\ude42", r"zo\\u00eb o'hara/🙂":
        with site.log.open("a") as log:
            log.write(json.dumps(change("u", 5, {"id": "X"}, table="buyer")).replace("X", spelled))
            log.write("\n")
    site.write("buyer", 7)
    site.stream(error_budget=2)
    done = run("erase", *site.args, "buyer", 7, input="Zoë O'Hara/🙂")
    assert "2 dead letters removed" in done.stderr


def test_what_a_job_no_longer_has_is_listed_and_purged(tmp_path, embedded):
    site = Site(tmp_path, embedded).full()
    del site.job["chains"]["sale"], site.job["tables"]["sales"], site.job["sources"]["sale"]
    del site.job["sources"]["buyer"]["fields"]["email"]
    run("deploy", site.save(), "--store", embedded)
    run("erase", *site.args, "sale", 1, "--value", EMAIL)
    assert holding(embedded) == [] and holding(embedded, "b8@") == ["sales", "shop.state"]
    listed = run("purge", *site.args).stdout.splitlines()
    assert {"table sales", "source sale", "field buyer.email"} <= set(listed)
    assert "field sale.cents" in run("purge", *site.args, "sales", "sale", "--yes").stdout
    assert holding(embedded, "b8@") == ["shop.state"]
    run("purge", *site.args, "--yes")
    assert holding(embedded, "b8@") == [] and run("purge", *site.args).stdout == ""
    run("verify", *site.args)
    run("rollback", *site.args, "--input", site.snapshot())
    assert holding(embedded) == ["sales", "shop.state"]


def test_a_drop_lists_asks_and_waits_for_the_workers(tmp_path, location):
    site = Site(tmp_path, location).full()
    other = copying(tmp_path / "other", "{id: int}"), "--store", location
    run("full", *other, "--input", write(tmp_path / "rows", t_csv="id\n1\n"), "--as-of", 0)
    with streaming(site.path, location, site.log):
        assert "is alive" in run("drop", *site.args, "--yes", status=1).stderr
    listed = run("drop", *site.args, status=1).stdout
    assert listed == "table buyers\ntable sales\ntable shop.sets\ntable shop.state\n"
    (site.path / "steps.py").write_text("this is not Python")
    run("drop", *site.args, "--yes")
    assert raw(location).keys() - {"copy.sets"} == {"copy.state", "out", "tidemill.owners"}
    assert holding(location, "shop") == []
    assert status(site.full().path, location).problems == []
