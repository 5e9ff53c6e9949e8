"""Each example runs as a user would start it, and learns."""

import re
import subprocess
import sys

import pytest

from tests.failures.helpers import ROOT

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
STEPS = {"dqn_stream": 14_000, "jax_policy": 40_000}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_learns_cartpole(example):
    command = [sys.executable, example, "--steps", str(STEPS.get(example.stem, 13_000))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    returns = [float(found) for found in re.findall(r"mean return (\S+)", result.stdout)]
    # Random actions give 22, and a mean of 32 such episodes is within 8 of that.
    assert returns[0] < 35 and max(returns) > 60


def test_the_manual_lists_every_example():
    page = (ROOT / "docs/choosing.rst").read_text()
    assert EXAMPLES and [path.name for path in EXAMPLES if path.name not in page] == []
