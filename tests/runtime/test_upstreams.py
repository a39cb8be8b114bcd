"""Several logs in one job, and shards in one source."""

import random

import pytest

from tests.support.helpers import append, copying, full, run, status, stream, table, write
from tests.support.messages import change
from tests.support.shop import write_lines
from tidemill import TidemillError, Worker, load_job
from tidemill.testing import check_parity

JOB = """
name: joined
upstreams: {east: {}, west: {}, crm: {versions: lsn}}
sources:
  order: {upstream: [east, west], table: "shop_*.orders_*", key: id,
          fields: {id: int, user_id: int}}
  user: {upstream: crm, key: id, fields: {id: int, name: str}}
tables: {wide: {row_per: order, fields: {id: int, user_id: int, name: str}}}
chains:
  order:
    by: {use: lookup, input: order, source: user, by: user_id}
    named: {use: compute, input: [order, by], set: {name: "by and by['name']"}}
    save: {use: put, input: named, table: wide}
"""
POSITIONS = ["east=east.000090:4", "west=west.000002:4", "crm=0/100"]


def order(shard, file, offset, id, user_id=None):
    """With no user, it is a delete."""
    source = {"db": "shop_1", "table": f"orders_{shard}", "file": file, "pos": offset}
    row = {"id": id, "user_id": user_id}
    return {"op": "u" if user_id else "d", "after" if user_id else "before": row, "source": source}


def user(lsn, name):
    return {"op": "u", "after": {"id": 1, "name": name}, "source": {"table": "user", "lsn": lsn}}


class Site:
    def __init__(self, folder, location):
        self.folder, self.location, self.job = folder, location, write(folder / "job", job_yaml=JOB)
        self.snapshot("east", order=[{"id": 1, "user_id": 1}])
        self.snapshot("west", order=[{"id": 2, "user_id": 1}])
        self.snapshot("crm", user=[{"id": 1, "name": "a"}])

    def snapshot(self, upstream, **sources):
        for name, rows in sources.items():
            write_lines(write(self.folder / upstream) / f"{name}.jsonl", rows)

    def full(self, *positions):
        inputs = [f"{name}={self.folder / name}" for name, _ in (p.split("=") for p in positions)]
        return full(self.job, self.location, inputs, positions, True, processes=1)

    def stream(self, **logs):
        for name, messages in logs.items():
            append(self.folder / f"{name}.log", messages)
        inputs = [f"{name}={self.folder / name}.log" for name in logs]
        return stream(self.job, self.location, inputs, processes=1)

    def names(self):
        return {id: row["name"] for id, row in table(self.job, self.location).items()}


@pytest.fixture
def site(tmp_path, embedded):
    (site := Site(tmp_path, embedded)).full(*POSITIONS)
    return site


def test_each_upstream_has_positions_of_its_own(site):
    counts = site.stream(
        east=[order(0, "east.000089", 4, 7, 1), order(0, "east.000090", 9, 3, 1)],
        west=[order(0, "west.000002", 9, 2), order(1, "west.000003", 4, 4, 1)],
        crm=[user(255, "stale"), user(256, "b")],
    )
    assert (site.names(), counts["stale"]) == ({1: "b", 3: "b", 4: "b"}, 2)
    found = status(site.job, site.location)
    assert found.snapshot == "east binlog 90, offset 4; west binlog 2, offset 4; crm 256"
    assert (found.problems, len(found.workers)) == ([], 3)
    inputs = (f"--input={name}={site.folder / name}" for name in ("east", "west", "crm"))
    run("verify", site.job, "--store", site.location, *inputs, *(f"--as-of={p}" for p in POSITIONS))


def test_one_upstream_is_loaded_or_fails_over_by_itself(site):
    site.stream(east=[order(0, "east.000090", 9, 3, 1)], west=[order(0, "west.000005", 4, 4, 1)])
    write(site.job, job_yaml=JOB.replace("west: {}", "west: {epoch: 1}"))
    with pytest.raises(TidemillError, match="does not hold epoch 1 of west: give --input west"):
        site.full("east=east.000091:4")
    site.snapshot("west", order=[{"id": 5, "user_id": 1}])
    site.full("west=new.000001:4")
    assert sorted(site.names()) == [1, 3, 5]
    (site.folder / "west.log").unlink()
    counts = site.stream(east=[], west=[order(0, "new.000001", 9, 6, 1)])
    assert (sorted(site.names()), counts["changes"]) == ([1, 3, 5, 6], 1)


def test_a_first_dump_or_a_new_field_needs_every_upstream(site, tmp_path):
    with pytest.raises(TidemillError, match=r"give --input crm=\S+ --input west=\S+ too"):
        Site(tmp_path, str(tmp_path / "empty")).full(POSITIONS[0])
    write(
        site.job, job_yaml=JOB.replace("name: str}}\ntables", "name: str}, timezone: UTC}\ntables")
    )
    with pytest.raises(TidemillError, match="has to load every upstream"):
        site.full(POSITIONS[2])


@pytest.mark.parametrize("seed", range(4))
def test_a_row_moves_between_shards_in_any_order(site, seed):
    east = [order(0, "east.000090", 10, 1), order(1, "east.000090", 9, 1, 1)]
    east += [order(1, "east.000090", 11, 1), order(1, "east.000090", 11, 2, 2)]
    west = [order(0, "west.000002", 5, 1, 2), order(0, "west.000002", 6, 2)]
    for each in east, west:
        random.Random(seed).shuffle(each)
    site.stream(east=east, west=west)
    assert site.names() == {1: None, 2: None}


@pytest.mark.parametrize(
    ("shard", "upstream", "shards"),
    [
        (0, "west", "east shop_1.orders_0 and west"),
        (1, "east", "orders_0 and east shop_1.orders_1"),
    ],
)
def test_one_key_on_two_shards_is_reported_while_it_lasts(site, shard, upstream, shards):
    site.stream(east=[order(0, "east.000090", 9, 3, 1)])
    with pytest.raises(TidemillError, match=f"order id=3 is on two shards, .*{shards}"):
        site.stream(**{upstream: [order(shard, f"{upstream}.000090", 10, 3, 2)]})
    site.stream(**{upstream: [order(shard, f"{upstream}.000090", 11, 3)]})
    assert (site.names()[3], status(site.job, site.location).problems) == ("a", [])


def test_a_snapshot_with_one_key_on_two_servers_is_refused(site):
    site.snapshot("west", order=[{"id": 1, "user_id": 1}])
    with pytest.raises(TidemillError, match="order id=1 is on two shards, east and west"):
        site.full(*POSITIONS)
    assert sorted(site.names()) == [1, 2]


def test_an_input_needs_the_name_of_its_upstream(site):
    for input, message in ("", "say which upstream"), ("eastt=", "did you mean 'east'"):
        with pytest.raises(TidemillError, match=message):
            stream(site.job, site.location, f"{input}{site.folder}")


def test_when_one_input_fails_the_stream_ends_and_names_it(site):
    files = write(site.folder, good_log="", bad_log="{\n")
    inputs = f"--input=east={files / 'good.log'}", f"--input=crm={files / 'bad.log'}"
    assert (
        "bad.log:1" in run("stream", site.job, "--store", site.location, *inputs, status=1).stderr
    )


def test_a_program_names_the_upstream_of_a_sharded_source(site, store):
    with Worker(load_job(site.job), store) as worker:
        worker.upsert("order", {"id": 9, "user_id": 1}, "west.000002:5", "west")
        worker.upsert("user", {"id": 1, "name": "b"}, "0/200")
        with pytest.raises(TidemillError, match="choose from east, west"):
            worker.delete("order", {"id": 9}, 1)
    assert site.names()[9] == "b"
    check_parity(site.job, {"order": [{"id": 1, "user_id": 1}], "user": [{"id": 1}]}, histories=5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("upstream: crm, ", "", "give its `upstream`: east, west, crm"),
        ("upstream: crm", "upstream: crn", "did you mean 'crm'"),
        ("[east, west]", "east", "no source has this upstream"),
        ("name: joined", "name: joined\nversions: lsn", "each has its own `versions`"),
        (
            "user_id: int}}\n",
            "user_id: int}, foreign_keys: [{by: user_id, source: user}]}\n",
            "one upstream",
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(TidemillError, match=message):
        load_job(write(tmp_path, job_yaml=JOB.replace(old, new, 1)))


def test_a_shard_that_a_row_left_before_its_snapshot_does_not_keep_it(tmp_path, embedded):
    job, row = copying(tmp_path / "job", "{id: int}", source="table: t_*"), {"id": 1}
    log = tmp_path / "log"
    append(log, [change("c", 1, row, table="t_1"), change("d", 2, before=row, table="t_0")])
    append(log, [change("d", 9, before=row, table="t_1")])
    stream(job, embedded, log)
    full(job, embedded, write(tmp_path / "rows", t_csv="id\n1\n"), "log.000001:5")
    assert table(job, embedded) == {}
