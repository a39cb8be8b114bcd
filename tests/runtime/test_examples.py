"""The example jobs on events, against SQL, on every container and through kills."""

import os
import random
import signal
import subprocess
import time

import pytest

from tests.support.helpers import eventually, full, rebuild, run, running, stream, table
from tests.support.worlds import WORLDS, Behaviour
from tidemill import open_store

SIZES = {"traffic": 2500, "orders": 700, "behaviour": 1200}
RULES = {"traffic": ("failing", "dropped"), "orders": ("unpaid",), "behaviour": ()}
OUTBOXES = "traffic_alerts", "order_alerts"


@pytest.fixture(scope="module", params=WORLDS)
def world(request, tmp_path_factory):
    made = WORLDS[request.param](tmp_path_factory.mktemp("world"), SIZES[request.param])
    assert all(len(rows) > 1 for _, rows in made.expected.values())
    return made


def alerts(world, location):
    rules = RULES[world.job.name]
    return {row["alert_id"] for rule in rules for row in table(world.job, location, rule).values()}


def sent(location):
    with open_store(location) as store:
        return {row.decode() for name in OUTBOXES for page in store.pages(name) for row in page}


def kill_a_few_times(location, name, *arguments):
    """Each run is killed, with all its processes, a moment after it has taken some tickets."""
    dice, quiet = random.Random(1), {"stderr": subprocess.DEVNULL, "start_new_session": True}

    def size():
        with open_store(location) as store:
            return hash(str(list(store.pages(f"{name}.state", b"g", b"x"))))

    for _ in range(2):
        before = size()
        with running(*arguments, **quiet) as process:
            eventually(lambda: size() != before or process.poll() is not None)  # noqa: B023
            time.sleep(dice.random() / 3)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_a_replay_and_a_stream_give_what_sql_gives(world, location, tmp_path):
    replayed = str(tmp_path / "replayed")
    full(world.job, replayed, world.archive, processes=1)
    assert world.wrong(replayed) == {}
    assert sent(replayed) == set()

    stream(world.job, location, world.feed, batch_records=150, processes=1)
    assert world.wrong(location) == {}
    assert sent(location) >= alerts(world, location) == alerts(world, replayed)

    before = sent(location)
    rebuild(world.job, location, processes=1)
    full(world.job, location, world.archive, processes=1)
    assert world.wrong(location) == {}
    assert sent(location) == before


def test_a_stream_after_a_replay_sends_nothing_that_the_replay_showed(world, embedded):
    full(world.job, embedded, world.archive, processes=1)
    stream(world.job, embedded, world.feed, processes=1)
    assert world.wrong(embedded) == {}
    assert sent(embedded) == set()


@pytest.mark.slow
@pytest.mark.parametrize("on", ["hadoop", "spark"])
def test_a_killed_replay_resumes_on_an_engine(world, location, on):
    command = "full", world.job, "--input", world.archive, "--on", on, "--store", location
    kill_a_few_times(location, world.job.name, *command)
    run(*command)
    assert world.wrong(location) == {}
    assert sent(location) == set()


@pytest.mark.parametrize("on", ["local", pytest.param("beam", marks=pytest.mark.slow)])
def test_a_killed_stream_resumes(world, location, on, tmp_path):
    (conf := tmp_path / "small.yaml").write_text("worker: {batch_records: 100, processes: 1}")
    command = "stream", world.job, "--input", world.feed, "--on", on, "--store", location
    kill_a_few_times(location, world.job.name, *command, "--conf", conf)
    run(*command, "--until-idle")
    assert world.wrong(location) == {}
    assert sent(location) >= alerts(world, location)


@pytest.mark.parametrize(
    ("name", "on"), [("traffic", "hadoop"), ("orders", "spark"), ("behaviour", "beam")]
)
def test_each_engine_runs_an_example(name, on, embedded, tmp_path):
    world = WORLDS[name](tmp_path, 300)
    how = ["stream", "--input", world.feed, "--until-idle"]
    how = how if on == "beam" else ["full", "--input", world.archive]
    run(*how, world.job, "--on", on, "--store", embedded)
    assert world.wrong(embedded) == {}


def test_verify_finds_and_mends_what_was_edited(world, location):
    stream(world.job, location, world.feed, processes=1)
    where = "--store", location
    run("verify", world.job, "--input", world.archive, *where)
    name = world.TABLES[1]
    with open_store(location) as store:
        rows = store.scan(name, b"", None, 2)
        first, second = rows
        edits = {first: {}, second: rows[first], b"4242|4242": rows[second]}
        store.replace(name, edits, store.ticket(f"{world.job.name}.state"))
    found = run("verify", world.job, *where, status=1)
    assert all(kind in found.stdout for kind in ("missing", "different", "extra"))
    assert "3 repaired" in run("verify", world.job, "--repair", *where).stderr
    assert world.wrong(location) == {}


def test_old_clicks_expire_alike_in_a_replay_and_a_stream(location, tmp_path):
    class Longer(Behaviour):
        DAYS = 70

    Longer.__name__ = "Behaviour"
    world, replayed = Longer(tmp_path, 900), str(tmp_path / "replayed")
    assert full(world.job, replayed, world.archive, processes=1)["expired"] > 300
    assert world.wrong(replayed) == {}

    (changes := tmp_path / "changes.jsonl").write_bytes((world.feed / "changes.jsonl").read_bytes())
    stream(world.job, location, changes, processes=1)
    lines = (world.archive / "click.jsonl").read_text().splitlines(keepends=True)
    for at in range(0, len(lines), 200):
        with (tmp_path / "click.jsonl").open("a") as file:
            file.writelines(lines[at : at + 200] + lines[:5])
        stream(world.job, location, tmp_path / "click.jsonl", processes=1, lease_s=2)
    assert world.wrong(location) == {}
    rebuild(world.job, location, processes=1)
    assert world.wrong(location) == {}
    run("verify", world.job, "--store", location)
