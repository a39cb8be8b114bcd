"""The benchmarks reach into the worker, so a change there can break them unseen."""

import subprocess
import sys

import pytest

from tests.support.helpers import ROOT


@pytest.mark.services
@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [
        *("by-hand", "differences", "hot-key", "scale", "churn"),
        *("events", "learning", "operations", "console", "features"),
    ],
)
def test_a_benchmark_runs_and_finds_its_tables_right(part):
    command = sys.executable, "-m", "benchmarks", "--items", "1000", "--runs", "1", "--only", part
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    _header, _rule, *rows = result.stdout.splitlines()
    assert rows and all(float(row.split("|")[4]) > 0 for row in rows)
