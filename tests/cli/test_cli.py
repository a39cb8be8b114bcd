import json
import shutil
import subprocess
import sys
from collections import Counter
from importlib import metadata
from types import SimpleNamespace

import pytest

from tests.support.helpers import CATALOG, ROOT, full, run
from tidemill.cli import terminal


def test_export_get_and_status(embedded, history):
    full(CATALOG, embedded, history.snapshot)
    site = "--store", embedded
    lines = run("export", CATALOG, "catalog", *site).stdout.splitlines()
    assert {row["id"]: row for row in map(json.loads, lines)} == history.before
    key = min(history.before)
    assert json.loads(run("get", CATALOG, "catalog", key, *site).stdout) == history.before[key]
    assert run("get", CATALOG, "catalog", 0, *site, status=1).stderr == "catalog has no row 0\n"
    assert "did you mean 'catalog'" in run("export", CATALOG, "catlog", *site, status=1).stderr
    assert "snapshot: binlog 1, offset 4" in run("status", CATALOG, *site).stdout


def test_reading_a_store_that_was_never_written(tmp_path):
    error = run("export", CATALOG, "catalog", "--store", tmp_path / "typo", status=1).stderr
    assert "holds nothing of catalog" in error
    assert not (tmp_path / "typo").exists()


def test_graph():
    lines = run("graph", CATALOG).stdout.splitlines()
    assert lines[0] == "flowchart LR"
    assert sum("-.->" in line for line in lines) == 4


def test_the_demo_runs_from_the_checkout():
    assert "0 wrong" in run("demo").stdout


@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
@pytest.mark.services
def test_the_demo_runs_from_an_installed_copy_with_no_extra(way, tmp_path):
    def call(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options)

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    pip = sys.executable, "-m", "pip", "--quiet"
    if way == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        [package] = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for command in ("init", "-q"), ("add", "."), ("commit", "-qm", "Test"):
            call(*git, *command)
        package = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    call(*pip, "--python", tmp_path / "env/bin/python", "install", "--no-compile", package)
    shutil.rmtree(source)
    assert "0 wrong" in call(tmp_path / "env/bin/tidemill", "demo", cwd=tmp_path).stdout


def test_a_log_shows_that_a_slow_pass_waits_and_that_it_ends(capsys, monkeypatch):
    times = iter([0, 2, 11, 12, 22, 23])
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with terminal.progress() as show:
        for read, done in (0, 0), (0, 0), (0, 0), (5, 0.5), (9, 1):
            show("load", Counter(read=read), done)
    assert capsys.readouterr().err.splitlines() == [
        "load: waiting for its tasks",
        "load: 5 records read (50% of tasks)",
        "load: 9 records read (100% of tasks)",
    ]


def test_the_version():
    assert run("--version").stdout == f"tidemill {metadata.version('tidemill')}\n"


def test_a_task_imports_nothing_that_only_tests_or_commands_need():
    script = "import sys, tidemill.containers.local, tidemill.executors.joins; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = "tidemill.testing", "tidemill.stores.memory", "tidemill.operations", "time_machine"
    assert "tidemill.runtime.session" in modules
    assert [name for name in modules if name.startswith((*unwanted, "typer", "rich"))] == []
