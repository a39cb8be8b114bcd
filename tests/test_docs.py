import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from scripts import reference
from tests.support.helpers import ROOT, run, write
from tests.support.receivers import Index
from tests.support.upstream import MYSQL_8, Database, Postgres

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
TUTORIAL = ROOT / "docs" / "tutorial" / "first-job.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore")  # the engines warn as they are imported
def test_the_reference_is_current():
    assert {path: path.read_text() for path in reference.FOLDER.iterdir()} == reference.pages()


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]
                assert anchor in slugs, (page, name, anchor)


def test_the_job_in_the_readme_is_fine(tmp_path):
    job = write(tmp_path, job_yaml=blocks(PAGES[0], "yaml")[0])
    assert "shop is fine" in run("check", job).stdout


def shell(script, folder):
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    return subprocess.check_output(
        ["bash", "-ec", script], cwd=folder, env=os.environ | path, text=True, timeout=300
    )


@pytest.mark.services
def test_the_readmes_example_finds_the_renamed_seller(tmp_path):
    with closing(Index()) as index, closing(Database(MYSQL_8)) as db:
        db("create table item (id int primary key, seller_id int, price decimal(9,2))")
        db("create table seller (id int primary key, name text)")
        db("insert into item values (1, 7, 19.90), (2, 8, 5)")
        db("insert into seller values (7, 'Old Oak'), (8, 'Lamp Land')")
        job, script = (
            blocks(PAGES[0], kind)[0].replace("/products", f"/{index.name}")
            for kind in ("yaml", "sh")
        )
        write(tmp_path / "shop", job_yaml=job)
        script = script.replace("3308/shop", f"3308/{db.name}").replace(
            "root shop", f"root {db.name}"
        )
        *commands, query, shown = script.splitlines()
        patiently = f"for try in $(seq 12); do {query} | grep Desks && break; done"
        script = "\n".join(["trap 'kill $!; wait' EXIT", *commands, patiently])
        assert shell(script, tmp_path).strip() == shown.removeprefix("# ")


@pytest.mark.services
def test_the_tutorial_ends_in_a_search(tmp_path):
    with closing(Index()) as index:
        script = "".join(blocks(TUTORIAL, "sh") + blocks(TUTORIAL, "bash"))
        script = script.replace("scripts/services", "true").replace("/orders", f"/{index.name}")
        assert shell(script, tmp_path).endswith(blocks(TUTORIAL, "json")[0].strip())


@pytest.mark.services
def test_the_tutorial_from_postgresql(tmp_path):
    page = TUTORIAL.with_name("postgresql.md")
    with closing(Index()) as index, closing(Postgres()) as db:
        script = "".join(blocks(page, "sh")).split("\n", 2)[2]  # which has the servers made
        script = script.replace("5433/market", f"5433/{db.name}").replace(
            "/sales", f"/{index.name}"
        )
        # A reader would wait longer on a busy machine, and so does this.
        script = re.sub(
            r"sleep 8\n(curl .*); echo",
            r"for try in $(seq 60); do \1 | grep _source && break; sleep 1; done",
            script,
        )
        script = script.replace(
            "sleep 12", "for try in $(seq 60); do grep -sq failing $ALERTS && break; sleep 1; done"
        )
        output = shell(f"trap 'kill $! 2>&- || true; wait' EXIT\n{script}", tmp_path)
    assert all(shown.strip() in output for shown in blocks(page, "json"))
    with closing(sqlite3.connect(tmp_path / "market" / "alerts.db")) as alerts:
        assert alerts.execute("select rule from alerts").fetchall() == [("failing",)]


def test_the_tutorial_runs(tmp_path):
    output = shell("".join(blocks(TUTORIAL, "sh")), tmp_path)
    assert '{"id":1,"total":"19.90","sold_by":"Desks Inc"}' in output
    assert "Step 'placed' dropped it." in output
    assert '1: "Desks Inc" -> "DESKS INC"' in output
