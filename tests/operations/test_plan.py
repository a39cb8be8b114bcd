"""`plan` says what going live will do, and does none of it."""

import json
from collections import Counter
from random import Random

import pytest

from tests.simulation.world import FEATURES, SIZES, Shop, Version
from tests.support.changing import Site
from tests.support.helpers import driver, full, run, write
from tests.support.receivers import sending_copy
from tests.support.shop import write_lines
from tidemill import open_store
from tidemill.model.times import now_ms
from tidemill.operations.deploy import deploy
from tidemill.operations.plan import Planning
from tidemill.runtime.passes import Flags


def cells(location, tables):
    with open_store(location) as store:
        return {t: {k: c for page in store.pages(t) for k, c in page.items()} for t in tables}


def difference(before, after):
    found = Counter(added=len(after.keys() - before), removed=len(before.keys() - after))
    for row in (row for row in before.keys() & after if before[row] != after[row]):
        names = before[row].keys() | after[row]
        found.update(
            ["changed", *(n.decode() for n in names if before[row].get(n) != after[row].get(n))]
        )
    return +found


def predicted(table):
    found = Counter(added=table.added.count, removed=table.removed.count, changed=table.changed)
    return found + Counter({name: column.count for name, column in table.columns.items()})


def made_up(dice, features):
    version = Version(features, dice.choice((1, 2)), dice.random() < 0.5)._replace(
        total=dice.choice(("plain", "counted", "none")),
        lines=dice.choice(("joined", "mirrored", "none")),
        field=dice.choice(("name", "title")),
    )
    text = version.text().replace("% 4]", f"% {dice.choice((3, 4))}]")
    text = text.replace('"window": "2h"', f'"window": "{dice.choice("23")}h"')
    job, limit = json.loads(text), dice.choice((0, 0, 30, 60))
    steps = job["chains"]["order"]
    steps["kept"] = {"use": "filter", "input": "made", "where": f"cents > {limit}"}
    steps["save"]["input"] = "kept"
    return version, json.dumps(job)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 300))]
)
def test_it_predicts_just_what_going_live_does(tmp_path, embedded, seed):
    dice = Random(seed)
    features = frozenset(
        name for name in set(FEATURES) - {"receivers"} if Random(f"{seed}{name}").random() < 0.4
    )
    shop, (first, old), (_, new) = Shop(features), made_up(dice, features), made_up(dice, features)
    for name, size in SIZES.items():
        shop.rows[name] = {id: shop.made_up(dice, name, id) for id in range(1, 4 * size)}
    for id in range(9):
        shop.emit(
            "click", {"id": id, "at": now_ms() - dice.randint(4, 30) * 3_600_000, "page": id % 2}
        )
    as_of = shop.write_snapshot(snapshot := tmp_path / "snapshot", first)
    full(write(tmp_path / "old", job_yaml=old), embedded, snapshot, as_of, processes=1)
    with driver(write(tmp_path / "new", job_yaml=new), embedded, processes=1) as each:
        names = [*each.state.job.tables, "shop.state"]
        before = cells(embedded, names)
        plan = Planning(each, str(snapshot), as_of).run()
        assert cells(embedded, names) == before and not plan.unplanned
        deploy(each, str(snapshot), Flags(as_of))
    after = cells(embedded, names)
    made = {name: found for name in names[:-1] if (found := difference(before[name], after[name]))}
    assert {name: predicted(t) for name, t in plan.tables.items() if predicted(t)} == made


@pytest.fixture
def site(tmp_path, embedded):
    site = Site(tmp_path, embedded).full()
    site.job["chains"]["sale"]["big"] = {"use": "filter", "input": "row", "where": "id > 2"}
    site.job["chains"]["sale"]["save"]["input"] = "big"
    site.steps = site.steps.replace('sale["cents"]', 'sale["cents"] + 9 // (sale["id"] - 50)')
    site.save()
    return site


def test_it_shows_columns_and_failures_and_is_a_gate(site):
    shown = run("plan", *site.args, "--max-removed", "2%").stdout
    assert (
        "sales: 100 rows; 0 added, 2 removed, 56 changed\n  - 1\n  - 2\n  cents: 56 rows" in shown
    )
    assert '3: "3" -> "2"' in shown and "failed on sale id=50: ZeroDivisionError" in shown
    assert "rebuild sales from sale: 100 rows" in shown and "buyers" not in shown
    refused = run("plan", *site.args, "--max-removed", "1%", "--max-failed", 0, "--json", status=1)
    assert refused.stderr.count("and the limit is") == 2
    assert json.loads(refused.stdout)["plan"]["failures"]["count"] == 1


def test_a_table_that_leaves_the_job_counts_as_removed(site):
    del site.job["tables"]["buyers"], site.job["chains"]["buyer"]
    gate = "plan", site.save(), "--store", site.store, "--max-removed", "50%"
    assert "buyers: the job would no longer write it" in run(*gate, status=1).stderr


def test_a_sample_and_what_it_cannot_tell(site):
    site.job["totals"] = {"sums": {"from": "sales", "by": "who", "values": {"n": "count"}}}
    args = "plan", site.save(), "--store", site.store, "--sample", 10
    assert "sales: 10 sampled rows" in run(*args).stdout
    assert "sums: the limits cannot be checked" in run(*args, "--max-added", 0, status=1).stderr


@pytest.mark.parametrize("on", ["hadoop", "spark"])
def test_an_engine_runs_it(site, on):
    assert "2 removed, 56 changed" in run("plan", *site.args, "--on", on).stdout


def test_it_shows_the_alerts_that_a_rule_would_have_raised(tmp_path, embedded):
    text = """
    name: hits
    sources: {hit: {id: id, time: t, fields: {id: int, t: int, k: str}}}
    variables: {v: {from: hit, by: k, window: 1s, values: {n: count}}}
    rules: {busy: {when: v.n > 2}}
    """
    hits = [{"id": n, "t": t, "k": "x"} for n, t in enumerate((1, 2, 3, 1001, 1002))]
    job = write(tmp_path / "job", job_yaml=text)
    full(job, embedded, write_lines(write(tmp_path / "in") / "hit.jsonl", hits).parent)
    shown = run("plan", write(job, job_yaml=text.replace("> 2", "> 1")), "--store", embedded).stdout
    assert "busy: 1 alert; 1 would have been raised, 0 would not" in shown and "+ x|2000" in shown


def test_it_says_which_receiver_has_a_field_under_its_old_type(embedded, tmp_path):
    url = f"sqlite:///{tmp_path}/copy.db"
    job = sending_copy(tmp_path / "job", {"id": "int", "zip": "int"}, db=url)
    full(job, embedded, write(tmp_path / "rows", t_csv="id,zip\n1,150\n"), "log.1:4", processes=1)
    sending_copy(job, {"id": "int", "zip": "str"}, db=url)
    assert "zip as str to db, which has it as int" in run("plan", job, "--store", embedded).stdout
