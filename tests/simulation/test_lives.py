import subprocess
import sys

import pytest

from tests.simulation.faults import FAULTS
from tests.support.helpers import ROOT


def simulate(*options):
    command = sys.executable, "-m", "tests.simulation", *map(str, options)
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)


@pytest.mark.parametrize(
    ("first", "lives"), [(0, 40), pytest.param(40, 400, marks=pytest.mark.services)]
)
def test_fixed_seeds(first, lives):
    done = simulate("--seed", first, "--lives", lives)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{lives} lives" in done.stderr


def test_a_seed_fails_in_the_same_way_each_time_with_a_short_history():
    first, second = (simulate("--lives", 99, "--with-fault", "zero-in-format") for _ in range(2))
    assert (first.returncode, first.stdout) == (3, second.stdout)
    assert first.stdout.startswith("seed ") and len(first.stdout.splitlines()) < 15


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_known_fault_is_found(fault):
    done = simulate("--lives", 3000, "--with-fault", fault)
    assert done.returncode == 3, done.stderr
