"""Each example runs as a user would start it, and learns."""

import re
import subprocess
import sys

import pytest

from tests.failures.helpers import ROOT

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
ELSEWHERE = "sac", "mappo", "self_play", "language_agent"
ON_CARTPOLE = [path for path in EXAMPLES if path.stem not in ELSEWHERE]
STEPS = {"dqn_stream": 14_000, "jax_policy": 40_000, "recurrent_ppo": 20_000, "sac": 4800}
STEPS |= {"mappo": 20_000, "self_play": 30_000, "language_agent": 22_000}


def mean_returns(example, figure="mean return", options=()):
    command = [sys.executable, example, "--steps", str(STEPS.get(example.stem, 13_000)), *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [float(found) for found in re.findall(rf"{figure} (\S+)", result.stdout)]


@pytest.mark.slow
def test_sac_learns_pendulum():
    returns = mean_returns(ROOT / "examples/sac.py")
    assert returns[0] < -900 and max(returns) > -400  # random actions give -1200


@pytest.mark.slow
def test_mappo_learns_simple_spread():
    returns = mean_returns(ROOT / "examples/mappo.py")
    # Each is a mean of 32 episodes. Random actions give about -26.
    assert sum(returns[:3]) / 3 < -23.5 and sum(returns[-5:]) / 5 > -22.5


@pytest.mark.slow
def test_self_play_beats_a_random_player_more_and_more():
    rates = mean_returns(ROOT / "examples/self_play.py", "win rate")
    # Each is from 300 games, and so within 0.09 of the truth. Random moves win 0.44 of them.
    assert rates[0] < 0.55 and rates[-1] > 0.65


@pytest.mark.slow
def test_the_language_agent_learns_to_use_its_tool():
    def gain(seed):
        returns = mean_returns(ROOT / "examples/language_agent.py", options=["--seed", seed])
        means = [sum(returns[first : first + 10]) / 10 for first in range(len(returns) - 9)]
        return max(means) - means[0]

    # Each mean is of 1280 episodes. Without learning, all stay within about 0.04 of 0.34. Always
    # using the tool gives 0.5, and with the right name 1. Timing makes runs differ, and one may
    # stall, so there are three tries.
    assert any(gain(seed) > 0.12 for seed in "012")


@pytest.mark.slow
@pytest.mark.parametrize("example", ON_CARTPOLE, ids=lambda path: path.stem)
def test_example_learns_cartpole(example):
    returns = mean_returns(example)
    # Random actions give 22, and a mean of 32 such episodes is within 8 of that.
    # Without the velocities, a policy needs memory to get far beyond 50.
    assert returns[0] < 35 and max(returns) > 60


def test_the_manual_lists_every_example():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.rst"))
    assert EXAMPLES and [path.name for path in EXAMPLES if path.name not in manual] == []
