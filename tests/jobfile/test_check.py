"""One run of `check` names every mistake, with its place and a suggestion."""

import pytest

from tests.support.helpers import CATALOG, ROOT, run, write
from tidemill import TidemillError, load_job

JOB = (CATALOG / "job.yaml").read_text()
STEPS = (CATALOG / "steps.py").read_text()


def mistakes(folder, *edits, steps=STEPS):
    text = JOB
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    with pytest.raises(TidemillError) as caught:
        load_job(write(folder, job_yaml=text, steps_py=steps))
    return str(caught.value).replace(f"{folder}/", "").splitlines()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "source: seller",
            "source: seler",
            "30:49: no source named 'seler'; did you mean 'seller'?",
        ),
        ("use: filter", "use: fliter", "no executor named 'fliter'; did you mean 'filter'?"),
        ("versions:", "version:", "3:1: no option named 'version'; did you mean 'versions'?"),
        ("by: seller_id", "by: seller", "no field named 'seller'; did you mean 'seller_id'?"),
        ("by: item_id", "by: item", "no field named 'item'; did you mean 'item_id'?"),
        ("by: seller_id", "by: title", "'title' is str, but seller.id is int"),
        ("status ==", "state ==", "no field named 'state'; did you mean 'status'?"),
        ("status ==", "status =", "equality is =="),
        ("filter, input: item", "filter, input: shop", "feed each other"),
        ("input: leaf", "input: lead", "no input named 'lead'; did you mean 'leaf'?"),
        ("input: leaf", "input: category", "another source; read it with lookup or children"),
        ("branch, skus]", "branch]", "takes 5 inputs (item, seller, leaf, branch, skus)"),
        ("build_product", "build_products", "did you mean 'build_product'?"),
        ("steps:", "step:", "no module named 'step'; did you mean 'steps'?"),
        ("stock: int}", "stock: integer}", "no type named 'integer'"),
        ("key: id", "key: ids", "no field named 'ids'; did you mean 'id'?"),
        ("table: catalog", "table: catalogue", "did you mean 'catalog'?"),
        ("input: product", "input: skus", "'skus' is a list; pass it through explode first"),
        ("    leaf: ", "    shop: ", 'found duplicate key "shop"'),
        ("name: catalog", "name: a b", "'a b' is not a name"),
        ("      id: int\n", "", "a row needs the key of item: add id: int"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    first = mistakes(tmp_path, (old, new))[0]
    assert first.startswith("job.yaml:")
    assert message in first


def test_all_mistakes_come_at_once_and_none_echoes(tmp_path):
    edits = ("versions:", "version:"), ("source: seller", "source: x"), ("use: put", "use: puts")
    assert [line.split(":")[1] for line in mistakes(tmp_path, *edits)] == ["3", "30", "35"]


def test_a_module_that_does_not_import(tmp_path):
    [line] = mistakes(tmp_path, steps="import no_such_thing")
    assert "cannot import steps: ModuleNotFoundError: No module named 'no_such_thing'" in line


@pytest.mark.parametrize("text", ["", "[]", "7", "name: [", "sources: 1\nchains: {a: 2}"])
def test_a_file_that_is_no_job(tmp_path, text):
    with pytest.raises(TidemillError, match=r"job\.yaml:\d+"):
        load_job(write(tmp_path, job_yaml=text))


def test_mistakes_in_a_profile(tmp_path):
    write(tmp_path, conf_yaml="worker: {thread: 2}\nspork: {}")
    lines = run("check", CATALOG, "--conf", tmp_path / "conf.yaml", status=1).stderr.splitlines()
    assert [line.split("; ")[1] for line in lines] == [
        "did you mean 'threads'?",
        "did you mean 'spark'?",
    ]


@pytest.mark.parametrize("profile", sorted(path.stem for path in ROOT.glob("conf/*.yaml")))
def test_the_shipped_profiles_pass(profile):
    assert "catalog is fine" in run("check", CATALOG, "--conf", profile).stdout
