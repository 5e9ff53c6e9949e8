"""Each change that docs/choosing.rst shows is run, with the lines that it adds."""

import re
import textwrap

import gymnasium
import pytest

import mpsampler
from tests import games
from tests.failures.helpers import ROOT

PAGE = (ROOT / "docs/choosing.rst").read_text()
CHANGE = re.compile(r"^\*\*(.+?)\*\*.*?code-block:: diff\n\n(.*?)\n\n", re.M | re.S)
CHANGES = dict(CHANGE.findall(PAGE))

TORCH = """
import torch
from mpsampler.integrations.torch import ActorCriticPolicy, to_tensordict
actor, critic = torch.nn.Linear(17, 6), torch.nn.Linear(17, 1)
log_std, iteration = torch.nn.Parameter(torch.zeros(6)), 0
"""
SB3 = """
from stable_baselines3.common.env_util import make_vec_env
from mpsampler.integrations.sb3 import MultiprocessingVecEnv
"""


def added_lines(name):
    lines = textwrap.dedent(CHANGES[name]).splitlines()
    return "".join(f"{line[2:]}\n" for line in lines if not line.startswith("-"))


#: For each change, the code that comes before it, and what is true after it.
CASES = {
    "gymnasium": ("", "envs.reset()[0].shape == (32, 17)"),
    "CleanRL-style code": ("", "envs.reset()[0].shape == (32, 4)"),
    "Your own torch code, on a sampler": (TORCH, "batch.observations.shape == (1024, 17)"),
    "SB3, by its VecEnv": (SB3, "envs.reset().shape == (32, 17)"),
    "SB3, by its import": ("", "(envs := model.get_env()).reset().shape == (32, 17)"),
    "TorchRL": (TORCH + added_lines("Your own torch code, on a sampler"), "data.numel() == 1024"),
    "garage": ("", "issubclass(VecWorker, __import__('garage.sampler').sampler.Worker)"),
    "Tianshou": ("", "envs.reset()[0].shape == (32, 4)"),
    "EnvPool": ("", "envs.async_reset() or envs.recv()[0].shape == (8, 17)"),
    "SuperSuit": ("", "envs.reset()[0].shape == (24, 18)"),
    "SuperSuit with SB3": (SB3, "envs.reset().shape == (24, 18)"),
    "AgileRL": ("", "envs.reset()[0]['agent_0'].shape == (8, 18)"),
}


def test_every_change_has_a_case():
    assert CHANGES.keys() == CASES.keys() and len(CHANGES) == PAGE.count("code-block:: diff")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_changed_lines_run(name):
    before, claim = CASES[name]
    names = {"mpsampler": mpsampler, "make_game": games.simple_spread}
    names["make_env"] = lambda: gymnasium.make("CartPole-v1")
    try:
        exec(before + added_lines(name).replace("range(100)", "range(1)"), names)
        assert eval(claim, names)
    finally:
        for opened in names.keys() & {"envs", "sampler"}:
            names[opened].close()
