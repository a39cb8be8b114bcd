"""Folds: a user's own, sessions and sequences."""

import json
import time
from decimal import Decimal

import pytest

from tests.support.helpers import append, full, rebuild, run, stream, table, write
from tidemill import TidemillError, open_store
from tidemill.state.keys import after
from tidemill.state.layout import CHECKPOINT
from tidemill.testing import Sandbox, check_parity

JOB = """
name: bank
sources:
  move: {id: id, time: at, fields: {id: int, account: int, amount: decimal(2), at: int}}
folds:
  balance:
    from: move
    by: account
    every: 10ms
    use: "steps:balance"
    fields: {account: int, balance: decimal(2), ids: json}
  visit: {from: move, by: account, gap: 15ms, every: 10ms, values: {sum: sum(amount)}}
  undone: {from: move, by: account, every: 10ms, first: amount > 0, then: amount < 0, within: 20ms}
"""
STEPS = """
def balance(state, moves):
    total, ids = state or (0, [])
    for move in moves:
        if (total := total + move["amount"]) < -100:
            raise ValueError("overdrawn")
    ids = [*ids, *(move["id"] for move in moves)][-5:]
    return (total, ids), [{"balance": total, "ids": ids}]
"""
DAY = 86_400_000


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "job", job_yaml=JOB, steps_py=STEPS)


def move(id, at, amount=1, account=1):
    return {"id": id, "account": account, "amount": amount, "at": at}


def feed(folder, *moves):
    append(path := write(folder) / "move.jsonl", moves)
    return path


def ms(rows, *fields):
    return [tuple(round(row[field].timestamp() * 1000) for field in fields) for row in rows]


def test_events_come_in_order_of_time_and_id_whenever_they_arrive(job):
    with Sandbox(job, move=[move(9, 35, "0.10"), move(10, 5, "0.20")]) as bank:
        bank.emit("move", move(2, 35), move(9, 35, "0.10"))
        bank.emit("move", move(30, 4))
        assert bank.rows("balance") == [
            {"account": 1, "balance": Decimal("2.30"), "ids": [30, 10, 2, 9]}
        ]


def test_a_late_event_joins_two_sessions(job):
    with Sandbox(job, move=[move(1, 100), move(2, 115), move(3, 140), move(4, 156)]) as bank:
        assert ms(bank.rows("visit"), "start", "end") == [(100, 115), (140, 140), (156, 156)]
        bank.emit("move", move(5, 127))
        assert ms(bank.rows("visit"), "start", "end") == [(100, 140), (156, 156)]
        assert [row["sum"] for row in bank.rows("visit")] == [4, 1]


def test_a_sequence_ends_at_the_first_event_that_completes_it(job):
    moves = [move(1, 0), move(2, 15), move(3, 21, -1), move(4, 22, -1)]
    with Sandbox(job, move=moves) as bank:
        assert [(row["id"], row["then_id"]) for row in bank.rows("undone")] == [(2, 3)]
        bank.emit("move", move(5, 20, -1))
        assert [(row["id"], row["then_id"]) for row in bank.rows("undone")] == [(1, 5), (2, 5)]


def test_the_work_follows_the_disorder_and_not_the_history(embedded, tmp_path):
    job = write(tmp_path / "job", job_yaml=JOB.partition("  visit")[0], steps_py=STEPS)
    moves = [move(n, 70 * n) for n in range(3000)]
    full(job, embedded, feed(tmp_path / "archive", *moves).parent, processes=1)
    for id, at, folded in (-1, 70 * 3000, 1), (-2, 70 * 2990 - 30, 12), (-3, 30, 3002):
        assert stream(job, embedded, feed(tmp_path, move(id, at)), processes=1)["folded"] == folded
    assert table(job, embedded)[1] == {
        "account": 1,
        "balance": 3003,
        "ids": [*range(2996, 3000), -1],
    }


def test_a_fold_that_raises_names_its_key_and_can_be_a_dead_letter(job, embedded, tmp_path):
    log = feed(tmp_path, move(1, 5), move(2, 25, -200), move(3, 45), move(4, 5, account=2))
    cause = r"fold balance failed on account=1, in the period from 1970.*overdrawn \(steps.py:5\)"
    for _ in range(2):
        with pytest.raises(TidemillError, match=cause):
            stream(job, embedded, log, processes=1)
    stream(job, embedded, log, processes=1, error_budget=1)
    assert {key: row["ids"] for key, row in table(job, embedded, "balance").items()} == {
        1: [1],
        2: [4],
    }
    where = job, "--store", embedded
    assert "account=1" in run("dead-letters", *where).stdout
    assert "overdrawn" in run("explain", job, "balance", 1, *where[1:], status=1).stdout
    assert "overdrawn" in run("dead-letters", *where, "--replay", status=1).stderr

    stream(job, embedded, feed(tmp_path, move(5, 15, 150)), processes=1, error_budget=1)
    assert table(job, embedded, "balance")[1]["ids"] == [1, 5, 2, 3]
    assert run("dead-letters", *where).stdout == ""


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("{1, 2}, []", "stored as data, which a set is not"),
        ("[{'model': object()}], []", "which a object is not"),
        ("'x' * (9 << 20), []", "over the limit of 8 MiB"),
        ("{(moves[0]['amount'], 1): 2}, []", "a key in a fold's state is a number"),
        ("1", r"returns \(state, rows\), not int"),
        ("1, [{'account': 7}]", "a row of another key, account=7"),
        ("1, [{'blance': 7}]", "did you mean 'balance'"),
    ],
)
def test_what_a_fold_cannot_return(tmp_path, result, cause):
    job = write(tmp_path, job_yaml=JOB, steps_py=f"def balance(state, moves): return {result}")
    with pytest.raises(TidemillError, match=f"fold balance failed on account=1.*{cause}"):
        Sandbox(job, move=[move(1, 5)])


def test_a_changed_fold_is_planned_rebuilt_explained_and_verified(job, location, tmp_path):
    stream(job, location, feed(tmp_path, *(move(n, 7 * n, account=n % 2) for n in range(40))))
    where = "--store", location
    write(job, steps_py=STEPS.replace("(0, [])", "(100, [])"))
    planned = json.loads(run("plan", job, *where, "--json").stdout)["plan"]
    assert {name: each["changed"] for name, each in planned["tables"].items()} == {"balance": 2}
    write(job, job_yaml=JOB.replace("gap: 15ms, every: 10ms", "gap: 5ms, every: 30ms"))
    rebuild(job, location, processes=1)
    assert [row["balance"] for row in table(job, location, "balance").values()] == [120, 120]
    assert len(table(job, location, "visit")) == 40
    assert "last given in the period" in run("explain", job, "balance", 1, *where).stdout

    with open_store(location) as store:
        rows = store.scan("balance", b"", None, 2)
        store.replace(
            "balance", {b"0": {}, b"1": rows[b"0"], b"7": rows[b"1"]}, store.ticket("bank.state")
        )
    run("explain", job, "balance", 1, *where, status=1)
    assert "3 repaired" in run("verify", job, "--repair", *where).stderr


@pytest.mark.services
def test_a_fold_forgets_the_events_that_expire(embedded, tmp_path):
    text = JOB.replace("time: at,", "time: at, keep: 10d,").replace("10ms", "1h")
    job = write(tmp_path / "job", job_yaml=text, steps_py=STEPS)
    moves = [move(n, n * DAY + 1) for n in range(50)]
    stream(job, embedded, feed(tmp_path, *moves[:25]), processes=1, lease_s=1)
    for some in moves[25:], [], []:
        stream(job, embedded, feed(tmp_path, *some), processes=1, lease_s=1)
        time.sleep(1.1)  # what has expired is tidied away a lease later
    full(job, dumped := str(tmp_path / "dumped"), feed(tmp_path / "archive", *moves).parent)
    for location in embedded, dumped:
        assert table(job, location, "balance")[1]["balance"] == 11
        assert len(table(job, location, "visit")) == 11
    with open_store(embedded) as store:
        assert (
            len(store.scan("bank.state", CHECKPOINT.start, after(CHECKPOINT.start), 999)) == 3 * 11
        )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("steps:balance", "steps:balanse", "did you mean 'balance'"),
        ("    every: 10ms\n", "", "'every' is missing"),
        ("    by: account\n", "", "give a `key`"),
        ("{account: int, balance", "{account: str, balance", "declare them alike"),
        ("    by: account\n", "    by: account\n    params: {rate: 1}\n", "'rate'"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, cause):
    with pytest.raises(TidemillError, match=cause):
        Sandbox(write(tmp_path, job_yaml=JOB.replace(old, new), steps_py=STEPS))


def test_check_parity_passes_a_pure_fold_and_names_one_that_is_not(job):
    moves = {"move": [move(n, 6 * n, n % 3 - 1, n % 2) for n in range(12)]}
    check_parity(job, moves)
    write(job, steps_py="import time\n" + STEPS.replace('"ids": ids', '"ids": time.time()'))
    with pytest.raises(AssertionError, match="The fold steps:balance gave different results"):
        check_parity(job, moves)


def test_events_of_one_millisecond_go_by_their_microseconds(tmp_path):
    job = write(tmp_path, job_yaml=JOB.replace("at: int", "at: timestamp"), steps_py=STEPS)
    moves = [move(1, "2024-01-01T00:00:00.000900Z", -1), move(2, "2024-01-01T00:00:00.000100Z")]
    with Sandbox(job, move=moves) as bank:
        assert bank.get("balance", 1)["ids"] == [2, 1]
        assert [(row["id"], row["then_id"]) for row in bank.rows("undone")] == [(2, 1)]


def test_a_waiting_fold_never_goes_back_to_an_earlier_watermark(tmp_path):
    text = JOB.replace("    every: 10ms\n", "    every: 10ms\n    wait: 5ms\n")
    with Sandbox(write(tmp_path, job_yaml=text, steps_py=STEPS)) as bank:
        bank.emit("move", move(1, 5), move(2, 15), move(3, 25))
        bank.advance(100)
        bank.emit("move", move(4, 6))
        bank.advance(20)
        assert bank.get("balance", 1)["ids"] == [1, 2, 3]
        bank.advance(100)
        assert bank.get("balance", 1)["ids"] == [1, 4, 2, 3]


@pytest.mark.services
def test_verify_checks_the_keys_that_a_waiting_fold_is_done_with(embedded, tmp_path):
    text = JOB.replace("    every: 10ms\n", "    every: 10ms\n    wait: 1s\n")
    job, now = write(tmp_path / "job", job_yaml=text, steps_py=STEPS), int(time.time() * 1000)
    full(
        job,
        embedded,
        feed(tmp_path / "in", move(1, 5), move(2, now, account=2)).parent,
        processes=1,
    )
    time.sleep(1)
    run("verify", job, "--store", embedded)
    with open_store(embedded) as store:
        store.replace("balance", {b"1": {}}, store.ticket("bank.state"))
    assert "missing" in run("verify", job, "--store", embedded, status=1).stdout
