"""Taking a change live and back: deploy, rollback, `full --only`, renames and history."""

import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from itertools import count
from shutil import copytree

import pytest

from tests.support.changing import JOB, STEPS, Site
from tests.support.helpers import (
    driver,
    eventually,
    run,
    served,
    status,
    streaming,
    write,
)
from tests.support.shop import write_lines
from tests.support.upstream import MYSQL_8, POSTGRES, database
from tidemill import TidemillError, load_job
from tidemill.operations.deploy import course, deploy, way_back
from tidemill.runtime import building, passes, revisions, sampling, snapshots
from tidemill.runtime.loading import Reload
from tidemill.runtime.tasks.load import Load
from tidemill.state.state import State


@pytest.fixture
def site(tmp_path, embedded):
    return Site(tmp_path, embedded).full()


def deployed(site, *inputs):
    with driver(site.save(), site.store) as each:
        return deploy(each, list(map(str, inputs)), passes.NO_FLAGS)


def parts(site):
    with driver(site.save(), site.store) as each:
        return course(each.state).parts


def test_a_comment_or_a_reformat_changes_nothing(site):
    site.steps = site.steps.replace('"', "'").replace("    return", '    """Doc."""\n    return')
    site.steps += "# A comment.\ndef unused(): pass\n"
    site.job["chains"]["sale"] = dict(reversed(site.job["chains"]["sale"].items()))
    site.job["chains"]["buyer"]["row"]["input"] = ["buyer"]
    assert parts(site) == []
    site.stream()
    assert not deployed(site)["built"] and not status(site.path, site.store).needs_rebuild


@pytest.mark.parametrize(
    ("steps", "edit", "changed"),
    [
        ("", ("len(sales)", "7"), ["buyer"]),
        ("RATE = 1", ("RATE = 1", "RATE = 2"), ["buyer", "sale"]),
        ("def len(x): return 1", ("return 1", "return 2"), ["buyer"]),
        ("def f(): return 1\nX = f()", ("return 1", "return 2"), ["buyer", "sale"]),
        ("def f(): return 1\ndef g(): globals()", ("return 1", "return 2"), ["buyer", "sale"]),
    ],
)
def test_a_chain_changes_with_the_code_that_it_may_run(site, steps, edit, changed):
    site.steps += steps
    deployed(site)
    site.steps = site.steps.replace(*edit)
    assert sorted(parts(site)) == changed


def test_the_logic_is_the_same_on_every_python(site):
    assert load_job(site.path).logic == "bc94faf3dd3c0465"


def test_only_changed_chains_and_their_layers_are_rebuilt(site):
    site.job["totals"] = {"all": {"from": "buyers", "by": "n", "values": {"many": "count"}}}
    assert deployed(site)["built"] == 20
    site.steps = site.steps.replace("len(sales)", "7")
    assert deployed(site)["built"] == 20 + 20
    assert site.table("all", "many") == {7: 20}
    assert status(site.path, site.store).problems == []


def test_a_new_index_is_made_from_the_mirrors(site):
    steps = site.job["chains"]["buyer"]
    steps["sales"] = {"use": "children", "input": "buyer", "source": "sale", "by": "buyer_id"}
    steps["row"]["input"] = ["buyer", "sales"]
    run("rebuild", site.save(), "--store", site.store)
    site.write("sale", 1, buyer_id=3)
    site.stream()
    assert site.table("buyers", "n") == dict.fromkeys(range(1, 21), 5) | {2: 4, 3: 6}


def test_a_new_field_loads_its_source_alone_from_a_snapshot_that_the_stream_has_passed(site):
    snapshot = site.snapshot("buyer")
    site.write("buyer", 2, town="Bergen")
    site.stream()
    site.show_town()
    with pytest.raises(TidemillError, match="give --input, a snapshot of buyer"):
        deployed(site)
    refusal = run("full", *site.args, "--input", site.snapshot(), "--only", "sale", status=1)
    assert "--only sale --only buyer" in refusal.stderr
    done = run("full", *site.args, "--input", snapshot, "--only", "buyer", "--json")
    assert json.loads(done.stdout)["counts"]["read"] == 20
    assert "buyer id=2 may have an old town" in status(site.path, site.store).problems[0]
    site.stream()
    assert status(site.path, site.store).problems == []
    towns = {id: "Bergen" if id % 20 == 1 else "Oslo" for id in range(1, 101)}
    assert site.table("sales", "who") == towns


def test_a_field_that_the_stream_cannot_read_leaves_it_as_it_was(site, monkeypatch):
    reload, snapshot = Reload.run, site.snapshot("buyer")

    def after_a_change_without_it(passes):
        del site.rows["buyer"][1]["town"]
        site.write("buyer", 1, email="new@example.org")
        eventually(lambda: site.table("sales", "who")[20] == "new@example.org")
        return reload(passes)

    monkeypatch.setattr(Reload, "run", after_a_change_without_it)
    first = copytree(site.path, site.folder / "first")
    with streaming(first, site.store, site.log, "--error-budget", "9") as process:
        site.show_town()
        with pytest.raises(TidemillError, match=r"runs on as it was.*lacks buyer\.town"):
            deployed(site, snapshot)
        eventually(lambda: not status(first, site.store).problems)
        assert process.poll() is None and not status(first, site.store).dead_letters


def test_a_field_or_its_column_is_renamed_with_no_dump(site):
    buyer = site.job["sources"]["buyer"]
    buyer |= {"key": "no", "fields": {"no": "int", "mail": "str"}}
    site.job["tables"]["buyers"]["key"] = "id"
    buyer["from"] = {"no": "id", "mail": ["address", "email"]}
    site.steps = site.steps.replace('["email"]', '["mail"]').replace('buyer["id"]', 'buyer["no"]')
    assert not deployed(site)["read"]
    site.write("buyer", 1, email="one")
    for row in site.rows["buyer"].values():
        row["Address"] = row.pop("email")
    site.write("buyer", 2, Address="two")
    site.stream()
    expected = site.table("sales", "who")
    assert (expected[20], expected[1], expected[2]) == ("one", "two", "b3@example.org")
    assert site.full().table("sales", "who") == expected
    buyer["from"]["mail"] = "town"
    with pytest.raises(TidemillError, match=r"does not hold buyer\.town"):
        deployed(site)


def test_an_option_that_is_given_up_needs_a_dump(site):
    site.job["sources"]["buyer"]["timezone"] = "Asia/Shanghai"
    del site.full().job["sources"]["buyer"]["timezone"]
    with pytest.raises(TidemillError, match="does not hold buyer without `timezone: Asia"):
        deployed(site)
    deployed(site, site.snapshot())


def test_a_new_foreign_key_loads_its_child_though_the_index_is_there(site):
    steps = site.job["chains"]["buyer"]
    steps["sales"] = {"use": "children", "input": "buyer", "source": "sale", "by": "buyer_id"}
    deployed(site)
    site.job["sources"]["sale"]["foreign_keys"] = [{"by": "buyer_id", "source": "buyer"}]
    assert deployed(site, site.snapshot())["read"] == 100


def test_a_field_comes_back_in_another_type(site):
    fields, snapshot = site.job["sources"]["buyer"]["fields"], site.snapshot("buyer")
    site.write("buyer", 1, town="7")
    site.show_town()
    deployed(site, snapshot)
    site.stream()
    del fields["town"]
    site.steps = site.steps.replace('buyer["town"]', 'repr(buyer.get("town"))')
    deployed(site)
    fields["town"] = "int"
    rows = [{"id": id, "email": "", "town": 1} for id in range(1, 21)]
    deployed(site, write_lines(snapshot / "buyer.jsonl", rows).parent)
    site.stream()
    assert [site.table("sales", "who")[id] for id in (19, 20)] == ["1", "7"]


def test_what_json_would_spell_alike_is_told_apart(tmp_path):
    def logic(option, data="a_txt"):
        folder = write(tmp_path / f"{len([*tmp_path.iterdir()])}", **{data: "x"})
        job = deepcopy(JOB) | {"files": ["*.txt"]}
        job["chains"]["buyer"]["row"]["names"] = option
        steps = STEPS.replace("sales=()", "sales=(), *, names")
        return load_job(job, write(folder, steps_py=steps)).logic

    assert logic({1: "a"}) == logic({1: "a"})
    assert len({logic({1: "a"}), logic({"1": "a"}), logic({1: "a"}, "b_txt")}) == 3


def test_events_with_no_id_keep_their_fields(tmp_path, embedded):
    text = """
    name: hits
    sources: {hit: {time: t, fields: {t: int, k: str, more: str}}}
    totals: {ever: {from: hit, by: k, values: {n: count}}}
    """
    archive = write(tmp_path / "in", hit_csv="t,k,more\n1,a,b\n")
    run("full", write(tmp_path, job_yaml=text), "--store", embedded, "--input", archive)
    job = write(tmp_path, job_yaml=text.replace(", more: str", ""))
    assert "which has no `id`" in run("deploy", job, "--store", embedded, status=1).stderr


def test_a_rollback_that_is_run_again_goes_no_further(site, monkeypatch):
    for factor in 2, 3, 4:
        site.steps = STEPS.replace('sale["cents"]', f'{factor} * sale["cents"]')
        deployed(site)
    with driver(site.path, site.store) as each, monkeypatch.context() as patch:
        patch.setattr(building, "build", None)
        id, left = way_back(each.state)
        each.state = State(load_job(revisions.path(each.state, id)), each.state.store)
        with pytest.raises(TypeError):
            deploy(each, None, passes.Flags(again=True, rolls_back=left))
        assert way_back(each.state) == (id, "")
        run("rollback", *site.args)
        with pytest.raises(TypeError):
            passes.rebuild(each)
    run("rollback", *site.args)
    assert site.table("sales", "cents")[1] == 2


def test_a_rollback_and_the_history(site):
    site.steps = site.steps.replace('sale["cents"]', '2 * sale["cents"]')
    site.job["tables"]["sales"]["fields"]["cents"] = "str"
    run("deploy", site.save(), "--store", site.store)
    assert site.table("sales", "cents")[3] == "6"
    run("rollback", *site.args)
    assert (
        run("get", *site.args, "sales", 3).stdout == '{"id":3,"cents":3,"who":"b4@example.org"}\n'
    )
    assert "rolled back" in run("plan", *site.args, status=1).stderr
    assert "rolled back" in run("deploy", *site.args, status=1).stderr
    listed = map(json.loads, run("history", *site.args, "--json").stdout.splitlines())
    assert [
        (e["command"], e["outcome"], e["counts"].get("written")) for e in listed if e["who"]
    ] == [
        ("deploy", "refused", None),
        ("rollback", "ok", 100),
        ("deploy", "ok", 100),
    ]
    assert run("history", *site.args).stdout.count("went live") == 3


def test_a_summary_tells_the_outcomes_apart(site, tmp_path):
    def outcome(*arguments, store=site.store):
        done = run("full", site.path, "--store", store, "--json", "--input", *arguments, status=1)
        return json.loads(done.stdout)["outcome"]

    buyers = {"buyer_csv": "id,email\n1,a\n"}
    short = write(tmp_path / "short", sale_csv="id,buyer_id,cents\n1,1,1\n", **buyers)
    bad = write(tmp_path / "bad", sale_csv="id,buyer_id,cents\n1,1,1\n2,1,x\n", **buyers)
    assert outcome(short, "--as-of", "log.000001:9") == "refused"
    assert outcome(bad, "--as-of", "log.000001:9") == "bad_input"
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert outcome(f"mysql://root@{address}/shop") == "outage"
        assert outcome(site.snapshot(), store=f"hbase://{address}/x") == "outage"


def test_a_slip_shows_before_a_long_load(tmp_path, embedded, monkeypatch):
    monkeypatch.setattr(snapshots, "LONG_LOAD_BYTES", 0)
    monkeypatch.setattr(sampling, "SAMPLED_ROWS", 5)
    site = Site(tmp_path, embedded)
    site.steps = site.steps.replace("buyer and buyer", "buyer")  # which fails only on a sample
    site.full()
    site.steps = site.steps.replace('sale["cents"]', 'sale["cent"]')
    monkeypatch.setattr(Load, "run", None)
    with pytest.raises(TidemillError, match=r"sale\.jsonl:1: step 'row' failed on sale id=1"):
        site.full()


@pytest.mark.services
@pytest.mark.parametrize("port", [MYSQL_8, POSTGRES])
def test_a_column_and_a_table_are_added_and_rolled_back_beside_a_stream(tmp_path, hbase, port):
    site, dice, stop, torn = Site(tmp_path, hbase), random.Random(1), threading.Event(), []
    site.job |= {"versions": "lsn"} if port == POSTGRES else {}
    with closing(database(port)) as db, ThreadPoolExecutor() as pool, ExitStack() as stack:
        db("create table buyer (id int primary key, email text)")
        db("create table sale (id int primary key, buyer_id int, cents int)")
        db(f"insert into buyer values {', '.join(f'({n}, {n})' for n in range(1, 21))}")
        db(f"insert into sale values {', '.join(f'({n}, {n % 20 + 1}, 0)' for n in range(500))}")
        run("full", site.save(), "--store", hbase, "--input", db.url)
        first, lock = copytree(site.path, tmp_path / "first"), threading.Lock()
        process = stack.enter_context(streaming(first, hbase, db.url))
        ask = stack.enter_context(served(first, hbase))

        def sql(statement):
            with lock:
                return db(statement)

        def trade():
            for cents in count(1):
                sql(f"update buyer set email = 'e{cents}' where id = {dice.randint(1, 20)}")
                sql(f"update sale set cents = {cents} where id = 0")
                written = time.monotonic()
                while (row := ask("/tables/sales/rows/0").json())["cents"] != cents:
                    torn.extend([row] * (not row["who"]))
                    assert time.monotonic() < written + 60
                if stop.wait(0.05):
                    return

        def is_right(who):
            joined = f"select s.id, {who} from sale s join buyer b on b.id = buyer_id"
            with lock:
                return dict(db(joined)) == site.table("sales", "who")

        trading = pool.submit(trade)
        stack.callback(stop.set)
        sql("alter table buyer add town varchar(9) default 'Oslo'")
        sql("create table tag (id int primary key)")
        sql("insert into tag values (1)")
        site.job["sources"]["tag"] = {"key": "id", "fields": {"id": "int"}}
        site.job["tables"]["tags"] = {"row_per": "tag", "fields": {"id": "int"}}
        site.job["chains"]["tag"] = {"save": {"use": "put", "input": "tag", "table": "tags"}}
        site.show_town()
        planned = json.loads(run("plan", *site.args, "--input", db.url, "--json").stdout)["plan"]
        assert planned["tables"]["sales"]["columns"]["who"]["count"] == 500
        done = json.loads(run("deploy", *site.args, "--input", db.url, "--json").stdout)
        assert done["counts"]["read"] == 20 + 1
        sql("update buyer set town = 'Bergen' where id = 3")
        sql("insert into tag values (2)")
        eventually(lambda: is_right("town") and list(site.table("tags", "id")) == [1, 2])
        run("rollback", *site.args)
        stop.set()
        trading.result()
        eventually(lambda: is_right("email"))
        assert process.poll() is None and not torn
        eventually(lambda: not status(first, hbase).problems)


@pytest.mark.services
@pytest.mark.parametrize("port", [MYSQL_8, POSTGRES])
def test_a_column_is_renamed_upstream_with_no_dump(tmp_path, embedded, port):
    site = Site(tmp_path, embedded)
    site.job |= {"versions": "lsn"} if port == POSTGRES else {}
    with closing(database(port)) as db:
        db("create table buyer (id int primary key, email text)")
        db("create table sale (id int primary key, buyer_id int, cents int)")
        db("insert into buyer values (1, 'a'), (2, 'b')")
        db("insert into sale values (1, 1, 0), (2, 2, 0)")
        run("full", site.save(), "--store", embedded, "--input", db.url)
        db("update buyer set email = 'before' where id = 1")
        db("alter table buyer rename column email to address")
        db("alter table buyer rename column id to number")
        db("update buyer set address = 'after' where number = 2")
        site.job["sources"]["buyer"]["from"] = {
            "email": ["address", "email"],
            "id": ["number", "id"],
        }
        run("stream", site.save(), "--store", embedded, "--input", db.url, "--until-idle")
        assert site.table("sales", "who") == {1: "before", 2: "after"}
        run("verify", *site.args, "--input", db.url)
        with streaming(site.path, embedded, db.url):
            assert "no column in" in run("rollback", *site.args, status=1).stderr
            assert status(site.path, embedded).problems == []
