import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import reference
from tests.support.helpers import ROOT, run, write

PAGES = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]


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


def test_the_tutorial_runs(tmp_path):
    script = "".join(blocks(ROOT / "docs" / "tutorial.md", "sh"))
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, env=os.environ | path, text=True
    )
    assert '{"id":1,"total":"19.90","buyer":"Desks Inc"}' in output
    assert "Step 'placed' dropped it." in output
    assert '! buyer: stored "Desks Inc", expected "DESKS INC"' in output
