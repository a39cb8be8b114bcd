"""Windows, formulas, rules, thresholds, the watermark and expiry."""

import json
import time

import pytest

from tests.support.helpers import eventually, full, rebuild, run, running, stream, table, write
from tests.support.shop import write_lines
from tidemill import TidemillError, Worker, load_job, open_store
from tidemill.model.expression import Expression
from tidemill.state.heartbeat import Reporter
from tidemill.state.state import State
from tidemill.state.values import Heartbeat
from tidemill.state.watermarks import Watermarks
from tidemill.testing import Sandbox

DAY = 86_400_000
HEAD = """
name: hits
shards: 2
sources:
  hit: {id: id, time: t, fields: {id: int, t: int, k: str, n: int, tags: str}}
variables:
  v: {from: hit, by: k, window: 1s, values: {hits: count, n: sum(n)}}
"""


def job(folder, more="", head=HEAD):
    return write(folder / "job", job_yaml=head + more)


def hits(*counts, k="a"):
    """So many in each second."""
    times = [1000 * second for second, count in enumerate(counts) for _ in range(count)]
    return [{"id": n, "t": t, "k": k, "n": 1, "tags": ""} for n, t in enumerate(times)]


def closed(path, events, name):
    with Sandbox(path, hit=events) as box:
        box.advance()
        return box.rows(name)


@pytest.mark.parametrize(
    "text",
    ["a + 1", "a != 1", "not a", "1 / b", "1 % b", "abs(a)", "a.lower()", "a[0]", "0 < a < 2"],
)
def test_an_operation_on_nothing_gives_nothing(text):
    assert Expression(text, null_safe=True).of({"a": None, "b": 0}) is None


def test_a_filter_and_a_split(tmp_path):
    more = """  tagged:
    from: hit
    where: n > 0
    split: {tag: "tags.split(',')"}
    by: [k, tag]
    window: 1s
    values: {hits: count}
    """
    events = [("x,y,x", 1), ("y,z", 1), ("z", 0), (None, 1), ("x", None)]
    events = [{"id": i, "t": 0, "k": "a", "tags": t, "n": n} for i, (t, n) in enumerate(events)]
    rows = closed(job(tmp_path, more), events, "tagged")
    assert {row["tag"]: row["hits"] for row in rows} == {"x": 1, "y": 2, "z": 1}


def test_a_formula_merges_variables_and_looks_back(tmp_path):
    more = """  w: {from: hit, by: k, window: 2s, every: 1s, values: {hits: count}}
  f: {values: {share: v.hits / w.hits, week: v.hits / v.ago("7d").hits, up: v.n > v.previous.n}}
    """
    events = [*hits(2, 6), {"id": -1, "t": 7 * DAY, "k": "a", "n": 1}]
    rows = {
        row["end_ms"]: list(row.values())[2:] for row in closed(job(tmp_path, more), events, "f")
    }
    assert rows[1000] == [1.0, None, None]
    assert rows[2000] == [0.75, None, True]
    assert rows[3000] == [0.0, None, None]
    assert rows[7 * DAY + 1000] == [1.0, 0.5, None]
    assert rows[7 * DAY + 2000] == [0.0, 0.0, None]


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ("", [1, 2, 4, 7, 8, 9]),
        (", cooldown: 3s", [1, 4, 7]),
        (", hits: 2, within: 2s", [2, 8, 9]),
        (", hits: 3, within: 4s, cooldown: 5s", [4, 9]),
    ],
)
def test_hits_and_cooldown(tmp_path, options, seconds):
    path = job(tmp_path, f"rules: {{r: {{when: v.hits > 1{options}}}}}")
    events = hits(2, 2, 1, 2, 0, 0, 2, 2, 2)
    assert [row["end_ms"] // 1000 for row in closed(path, events, "r")] == seconds
    with Sandbox(path) as box:  # the same when each window has closed too soon
        for event in reversed(events):
            box.emit("hit", event)
            box.advance()
        assert [row["end_ms"] // 1000 for row in box.rows("r")] == seconds


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "Limits\n\nK;Time;Threshold\n;1970-01-01 00:00:02;9\nb;3000;0\nb;4000;\n"),
        (
            "t.jsonl",
            '{"time": 2000, "threshold": 9}\n{"k": "b", "time": 3000, "threshold": 0}\n'
            '{"k": "b", "time": 4000, "threshold": null}',
        ),
    ],
)
def test_floating_thresholds_hold_by_key_and_from_their_time(tmp_path, embedded, name, text):
    path = job(tmp_path, "rules: {r: {when: v.hits > threshold, threshold: 1}}")
    (tmp_path / name).write_text(text)
    done = run("thresholds", path, "r", tmp_path / name, "--store", embedded)
    assert "3 thresholds loaded" in done.stderr
    others = [event | {"id": -1 - event["id"]} for event in hits(2, 2, 2, 2, k="b")]
    stream(path, embedded, write_lines(tmp_path / "hit.jsonl", hits(2, 2, 2, 2) + others))
    alerts = table(path, embedded, "r")
    assert sorted(alerts) == [("a", 1000), ("b", 1000), ("b", 3000)]
    assert alerts["b", 3000]["values"] == {"v.hits": 2, "threshold": 0}


def test_a_rebuild_applies_a_changed_variable_and_rule(tmp_path, embedded):
    path = job(tmp_path, "rules: {r: {when: v.hits > 0}}")
    stream(path, embedded, write_lines(tmp_path / "hit.jsonl", hits(1, 2)))
    job(tmp_path, "rules: {r: {when: v.hits > 0}}", HEAD.replace("by: k,", "by: k, where: t > 0,"))
    rebuild(path, embedded)
    assert list(table(path, embedded, "v")) == list(table(path, embedded, "r")) == [("a", 2000)]
    job(tmp_path, "", HEAD.replace("by: k", "by: tags"))
    with pytest.raises(TidemillError, match=r"events of hit by \(tags\) every 1s: run `tidemill f"):
        rebuild(path, embedded)


def test_a_slow_partition_holds_windows_open_and_status_names_it(tmp_path, embedded):
    path = job(tmp_path)
    with open_store(embedded) as store, Worker(load_job(path), store) as worker:
        progress = Watermarks(State(load_job(path), store))
        progress.save("kafka://broker/hit", {"hit[3]": 1000}, ["hit"])
        for event in hits(1, 1, 1):
            worker.emit("hit", event)
        worker.advance(2000)
        eventually(lambda: table(path, embedded, "v"))
        worker.flush()
        assert len(table(path, embedded, "v")) == 1
        assert "hit[3]" in run("status", path, "--store", embedded).stdout
        progress.release("kafka://broker/hit")
        worker.flush()
        assert len(table(path, embedded, "v")) == 2
    assert len(table(path, embedded, "v")) == 3


@pytest.mark.parametrize("on", ["local", "beam"])
def test_an_idle_stream_closes_windows_by_the_clock(tmp_path, embedded, on):
    path, log = job(tmp_path), write_lines(tmp_path / "any name", [])
    with running("stream", path, "--input", log, "--store", embedded, "--on", on):
        write_lines(log, [{"id": 1, "t": int(time.time() * 1000) + 2000, "k": "a"}])
        [row] = eventually(lambda: table(path, embedded, "v")).values()
        assert row["end_ms"] <= time.time() * 1000


@pytest.mark.services
def test_stored_state_stops_growing(tmp_path, location):
    more = """rules: {r: {when: v.hits > v.previous.hits, cooldown: 3s, keep: 10s}}
totals: {by_key: {from: detail, by: k, values: {hits: count}}}
tables:
  detail: {row_per: hit, fields: &f {id: int, t: int, k: str, n: int, tags: str}}
  last: {row_per: hit, key: k, time: t, newest: 2, fields: *f}
chains: {hit: {a: {use: put, input: hit, table: detail}, b: {use: put, input: hit, table: last}}}
"""
    head = HEAD.replace("time: t,", "time: t, keep: 10s,").replace("1s,", "1s, keep: 10s,")
    path, sizes = job(tmp_path, more, head), []
    for turn in range(4):
        numbers = range(turn * 200, turn * 200 + 200)
        events = ({"id": n, "t": DAY + n * 100, "k": f"k{n // 3}"} for n in numbers)
        log = write_lines(tmp_path / "hit.jsonl", events)
        stream(path, location, log, processes=1, lease_s=2)
        time.sleep(3.1)
        stream(path, location, log, processes=1, lease_s=2)
        with open_store(location) as store:
            names = "hits.state", *load_job(path).tables
            pages = (page for name in names for page in store.pages(name))
            sizes.append(sum(len(cells) for page in pages for cells in page.values()))
    assert max(sizes) < 1.05 * sizes[0]
    assert len(table(path, location, "detail")) == 110
    assert sum(row["hits"] for row in table(path, location, "by_key").values()) == 110


def test_a_failing_expression_names_its_variable(tmp_path):
    path = job(tmp_path, "  w: {from: hit, by: k, window: 1s, values: {x: sum(int(k))}}")
    with pytest.raises(TidemillError, match="an expression of w failed: ValueError"):
        closed(path, hits(1), "w")


def test_a_huge_key_is_a_dead_letter_in_both_modes(tmp_path, embedded):
    path, archive = job(tmp_path), tmp_path / "archive"
    archive.mkdir()
    write_lines(archive / "hit.jsonl", [*hits(1), {"id": 7, "t": 0, "k": "x" * 300}])
    for load in full, stream:
        with pytest.raises(TidemillError, match=r"hit.jsonl.*id=7: \(k\) is over the limit"):
            load(path, embedded + load.__name__, archive)
        assert load(path, embedded + load.__name__, archive, error_budget=1)["rejected"] == 1
        assert len(table(path, embedded + load.__name__, "v")) == 1
    letter = json.loads(run("dead-letters", path, "--store", f"{embedded}full").stdout)
    write_lines(tmp_path / "fixed", [letter | {"record": letter["record"].replace("x" * 299, "")}])
    run("dead-letters", path, "--fixed", tmp_path / "fixed", "--store", f"{embedded}full")
    stream(path, f"{embedded}full", write_lines(tmp_path / "empty", []))
    assert sorted(table(path, f"{embedded}full", "v")) == [("a", 1000), ("x", 1000)]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("  w: {from: hot, window: 1s, values: {n: count}}", "did you mean 'hit'"),
        ("  w: {from: hit, window: 5, values: {n: count}}", "as in 30s"),
        ("  w: {from: hit, window: 5s, every: 2s, values: {n: count}}", "times as long"),
        ("  w: {from: hit, window: 1s, values: {n: avg(n)}}", "no aggregate named 'avg'"),
        ("  w: {from: hit, window: 1s, values: {n: sum(k)}}", "'k' is str, which has no sum"),
        ("  w: {from: hit, window: 1s, values: {n: sum(tag)}}", "did you mean 'tags'"),
        ("  w: {from: v, window: 1s, values: {n: count}}", "has timers of its own"),
        ("  w: {values: {n: w.n}}", "feed each other: w -> w"),
        ("  w: {values: {n: v.hit}}", "did you mean 'hits'"),
        ("  w: {values: {n: v.ago('1500ms').n}}", "end every 1s"),
        ("rules: {r: {when: v.hits > 1, hits: 3}}", "need `within: 3s`"),
        ("rules: {r: {when: v.hits > 1, send: pager}}", "no receiver named 'pager'"),
        ("rules: {r: {when: 1 > 0}}", "reads no variable"),
        ("rules: {v: {when: v.hits > 1}}", "also in `variables`"),
        ("rules: {r: {after: hit, expect: hit, by: key, within: 1s}}", "no field named 'key'"),
        ("totals: {a: {from: a, by: k, values: {n: count}}}", "a -> a"),
        ("totals: {a: {from: hit, values: {n: count}}}", "give `by`, `every` or both"),
        (
            "totals: {a: {from: hit, by: k, values: {n: count}}}\n"
            "chains: {hit: {x: {use: lookup, input: hit, source: a, by: k}}}",
            "or their own: hit -> hit",
        ),
    ],
)
def test_check_names_each_mistake(tmp_path, more, message):
    with pytest.raises(TidemillError, match=r"job.yaml:\d+:\d+: ") as raised:
        load_job(job(tmp_path, more))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a > 1 or b > 1", None),
        ("a > 1 or b < 1", True),
        ("a > 1 and b > 1", False),
        ("a > 1 and b < 1", None),
        ("a or b", 0),
    ],
)
def test_logic_has_three_values(text, value):
    assert Expression(text, null_safe=True).of({"a": None, "b": 0}) is value


def test_an_event_that_a_window_fails_on_is_a_dead_letter_in_both_modes(tmp_path, embedded):
    path = job(tmp_path, "  w: {from: hit, window: 1s, values: {x: sum(int(k))}}")
    archive = write(tmp_path / "archive")
    write_lines(archive / "hit.jsonl", [*hits(2, k="5"), {"id": 7, "t": 0, "k": "x"}])
    for load in full, stream:
        with pytest.raises(TidemillError, match="hit id=7: an expression of w failed"):
            load(path, embedded + load.__name__, archive)
        load(path, embedded + load.__name__, archive, error_budget=1)
        assert table(path, embedded + load.__name__, "w")[1000]["x"] == 10


def test_keys_that_cannot_be_stored_may_be_left_out(tmp_path):
    head = HEAD.replace("by: k,", "by: k, where: len(k) < 9,")
    path = job(tmp_path, "totals: {t: {from: hit, by: tags, values: {n: count}}}", head)
    events = [*hits(1), {"id": 7, "t": 0, "k": "x" * 300, "tags": "b"}]
    assert [row["k"] for row in closed(path, events, "v")] == ["a"]
    assert closed(path, events, "t") == [{"tags": "b", "n": 1}]


def test_a_formula_may_give_text(tmp_path):
    path = job(tmp_path, """  f: {values: {level: '"high" if v.hits > 1 else "low"'}}""")
    assert [row["level"] for row in closed(path, hits(1, 2), "f")] == ["low", "high"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("  w: {from: hit, window: 1s, values: {x: sum(price * 0.1)}}", "do not mix"),
        ("receivers: {r: {url: 'htp:/x'}}", "begins with its kind"),
        ("receivers: {r: {url: 'smtp://x'}}", "needs `to`"),
    ],
)
def test_what_could_only_fail_later_is_refused_at_once(tmp_path, more, message):
    with pytest.raises(TidemillError, match=message):
        load_job(job(tmp_path, more, HEAD.replace("n: int,", "n: int, price: decimal,")))


def test_a_sum_past_64_bits_is_named(tmp_path):
    with pytest.raises(TidemillError, match="of v failed: a sum of ints has passed 64 bits"):
        closed(job(tmp_path), [each | {"n": 2**63} for each in hits(2)], "v")


def test_a_reader_in_a_long_batch_holds_the_clock_and_a_stopped_one_does_not(store, tmp_path):
    state = State(load_job(job(tmp_path)), store)
    state.join()
    progress, heart = Watermarks(state), Reporter(state, Heartbeat(input="slow"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tidemill.state.watermarks.now_ms", lambda: 0)
        progress.save("slow", {"": 1000}, ["hit"])
    progress.save("quick", {"": 9000}, ["hit"])
    heart.beat({})
    assert progress.slowest().time == 1000
    heart.heartbeat.ended = "stopped"
    heart.beat({})
    assert progress.slowest().time == 9000
