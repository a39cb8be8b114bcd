from decimal import Decimal

import pytest

from tests.support.helpers import write
from tidemill import DROP, Executor, TidemillError, batch
from tidemill.testing import Sandbox, run_executor

HEAD = """
name: blog
sources:
  post: {key: id, fields: {id: int, text: str, tags: json}}
  tag: {key: name, fields: {name: str, weight: int}}
  like: {key: [post, who], fields: {post: int, who: str}}
  user: {key: who, fields: {who: str, city: str}}
"""


def sandbox(folder, table, *steps, code="", **rows):
    chain = "".join(f"    {step}\n" for step in steps)
    text = f"{HEAD}tables:\n  out: {{row_per: post, {table}}}\nchains:\n  post:\n{chain}"
    return Sandbox(write(folder, job_yaml=text, steps_py=code), **rows)


@pytest.mark.parametrize(
    ("name", "record", "params", "result"),
    [
        ("filter", {"n": 2}, {"where": "n > 1"}, {"n": 2}),
        ("filter", {"n": 1}, {"where": "n > 1"}, DROP),
        ("filter", None, {"where": "True"}, DROP),
        (
            "compute",
            {"sum": [1, 2]},
            {"set": {"sum": "max(sum)", "b": "sum + 1"}},
            {"sum": 2, "b": 3},
        ),
        (
            "select",
            {"a": 1, "b": 2, "c": 3},
            {"fields": "a", "rename": {"b": "x"}},
            {"a": 1, "x": 2},
        ),
        ("select", [{"a": 1, "b": 2}], {"rename": {"a": "b", "b": "a"}}, [{"b": 1, "a": 2}]),
        ("explode", {"a": [1, 2]}, {"field": "a"}, [{"a": 1}, {"a": 2}]),
        ("explode", {"a": None}, {"field": "a"}, []),
    ],
)
def test_a_built_in(name, record, params, result):
    assert run_executor(name, record, **params) == result


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ('{"kg": 0.10}', {}),
        ("size:L; kg:0.10", {"pairs": [";", ":"]}),
        ("weighs 0.10 kg", {"pattern": r"(?P<kg>[\d.]+) kg"}),
    ],
)
def test_parse(text, params):
    result = run_executor("parse", {"x": text}, field="x", into={"kg": "decimal"}, **params)
    assert repr(result["kg"]) == repr(Decimal("0.10"))


def test_an_executor_is_cleaned_up_after_a_failure():
    calls = []

    class Failing(Executor):
        def init(self, params):
            calls.append(params)

        def execute(self, record):
            raise KeyError

        def cleanup(self):
            calls.append("cleanup")

    with pytest.raises(KeyError):
        run_executor(Failing, {}, size=3)
    assert calls == [{"size": 3}, "cleanup"]


def test_a_batch_function_takes_options():
    @batch
    def scale(numbers, *, by=2):
        return [number * by for number in numbers]

    assert (run_executor(scale, 4), run_executor(scale, 4, by=3)) == (8, 12)


def test_a_root_with_many_rows_loses_those_that_it_no_longer_gives(tmp_path):
    blog = sandbox(
        tmp_path,
        "key: [id, tag_name], fields: {id: int, tag_name: str, tag_weight: int}",
        "each: {use: explode, input: post, field: tags}",
        "tag: {use: lookup, input: each, source: tag, by: tags}",
        "known: {use: filter, input: tag, where: 'weight > 0'}",
        "id: {use: select, input: post, fields: id}",
        "row: {use: merge, input: [id, known], prefix: {known: tag_}}",
        "save: {use: put, input: row, table: out}",
        post=[{"id": 1, "tags": ["a|b", "c", "new"]}],
        tag=[{"name": "a|b", "weight": 1}, {"name": "c", "weight": 2}],
    )

    def tags():
        return [(row["tag_name"], row["tag_weight"]) for row in blog.rows("out")]

    assert tags() == [("a|b", 1), ("c", 2)]
    blog.upsert("tag", {"name": "new", "weight": 3}, {"name": "c", "weight": 0})
    assert tags() == [("a|b", 1), ("new", 3)]
    blog.delete("post", 1)
    assert tags() == []


def test_many_to_many_follows_the_link_table_and_both_ends(tmp_path):
    blog = sandbox(
        tmp_path,
        "fields: {id: int, cities: json}",
        "likes: {use: children, input: post, source: like, by: post}",
        "us: {use: lookup, input: likes, source: user, by: who}",
        "id: {use: select, input: post, fields: id}",
        """row: {use: compute, input: [id, us], set: {cities: "[f and f['city'] for f in us]"}}""",
        "save: {use: put, input: row, table: out}",
        post=[{"id": 1}, {"id": 2}],
        like=[{"post": 1, "who": "b"}, {"post": 1, "who": "a"}, {"post": 2, "who": "a"}],
        user=[{"who": "a", "city": "Oslo"}],
    )
    assert [row["cities"] for row in blog.rows("out")] == [["Oslo", None], ["Oslo"]]
    blog.upsert("user", {"who": "a", "city": "Lima"}, {"who": "b", "city": "Kobe"})
    blog.delete("like", 1, "a")
    assert [row["cities"] for row in blog.rows("out")] == [["Kobe"], ["Lima"]]


def test_a_step_with_two_outputs(tmp_path):
    code = """
    from tidemill import DROP
    def route(post):
        return ({"id": post["id"]}, DROP) if post["text"] else (DROP, post)
    """
    blog = sandbox(
        tmp_path,
        "fields: {id: int}",
        "route: {use: 'steps:route', input: post, output: [full, empty]}",
        "save: {use: put, input: full, table: out}",
        code=code,
        post=[{"id": 1, "text": "x"}, {"id": 2}],
    )
    assert blog.rows("out") == [{"id": 1}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "[{'id': 6 // (p['id'] - 3) * 0 + p['id']} for p in posts]",
            "id=3: ZeroDivision.*steps.py:4",
        ),
        ("posts[1:]", "gave 4 results for 5 records"),
        ("[{'id': 9} for p in posts]", "must begin with the root's"),
        ("[{'id': p['id'], 'idd': 1} for p in posts]", "did you mean 'id'"),
        ("[{'id': 'x'} for p in posts]", "'x' is not a valid int"),
    ],
)
def test_a_faulty_step_is_named(tmp_path, body, message):
    steps = "make: {use: 'steps:make', input: post}", "save: {use: put, input: make, table: out}"
    code = f"from tidemill import batch\n@batch\ndef make(posts):\n    return {body}"
    with pytest.raises(TidemillError, match=message):
        sandbox(
            tmp_path, "fields: {id: int}", *steps, code=code, post=[{"id": n} for n in range(5)]
        )
