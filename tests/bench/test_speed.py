"""Measured speed against the committed baseline: ``pytest -m bench``, on an idle machine.

scripts/performance_tables.py renews the baseline from a run of everything. To renew it alone::

    python -m mpsampler.bench --compare tests/bench/baseline.json --json tests/bench/baseline.json
"""

import subprocess
import sys
from pathlib import Path

import pytest

from mpsampler.bench.harness import storage
from mpsampler.bench.workloads.selection import WORKLOADS

BASELINE = Path(__file__).with_name("baseline.json")
NAMES = [result.name for result in storage.load(BASELINE).results]


def test_baseline_holds_only_workloads_that_exist():
    assert NAMES
    assert set(NAMES) <= set(WORKLOADS)


@pytest.mark.bench
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", NAMES)
def test_no_ratio_has_fallen_beyond_its_noise(name):
    command = [sys.executable, "-m", "mpsampler.bench", "--workload", name, "--compare", BASELINE]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
