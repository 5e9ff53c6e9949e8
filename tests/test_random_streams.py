"""Wherever users keep a generator, no two copies of it draw the same, and a seed repeats them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from tests.doubles import zero_policy
from tests.failures.helpers import run_python


class Sensor:
    def __init__(self):
        self.rng = np.random.default_rng(0)


class Noisy(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (4,), np.float64)

    def __init__(self):
        self.action_space = gym.spaces.Discrete(2**40)
        self.goals = gym.spaces.Box(0, 1, (), np.float64)
        self.sensors = [Sensor()]
        self.by_name = {"wind": np.random.default_rng(0)}

    def reset(self, *, seed=None, options=None):
        inner = self.sensors[0].rng.random(), self.by_name["wind"].random()
        return np.array([*inner, self.goals.sample(), self.action_space.sample() / 2**40]), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@pytest.mark.parametrize(
    "envs",
    [Noisy, Noisy(), lambda: SyncVectorEnv([lambda: gym.Wrapper(Noisy())] * 2)],
    ids=["factory", "instance", "vector"],
)
def test_generators_and_spaces_inside_an_env(make_local, envs):
    first, again = (
        make_local(zero_policy, envs, n_envs=2).obtain_exact_episodes(2).observations
        for _ in range(2)
    )
    assert len(np.unique(first)) == 16
    np.testing.assert_array_equal(first, again)


class SendsItsGenerator(Sensor):
    def set_param_values(self, params):
        self.rng = params["rng"]

    def get_actions(self, observations):
        return zero_policy(observations), {"drawn": self.rng.random(len(observations))}


def test_generator_inside_parameters(make_local):
    def draws(method, workers):
        sampler = make_local(SendsItsGenerator(), "CartPole-v1", n_workers=workers)
        return [method(sampler, vars(Sensor())).agent_infos["drawn"].tolist() for _ in range(2)]

    first, second = draws(lambda sampler, params: sampler.obtain_exact_episodes(2, params), 2)
    assert len(set(first + second)) == len(first + second)
    seeded = [draws(lambda s, params: s.obtain_episodes(4, params, seed=1), n) for n in (1, 2)]
    assert seeded[0] == seeded[1]


def test_call_reseeds_a_scripts_globals_but_not_its_arguments():
    script = """
import numpy as np, mpsampler as mps
from tests.doubles import *

RNG = np.random.default_rng(0)

class Task:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def draw(self):
        return RNG.random(), self.rng.random()

class Env(CodedEnv):
    def run(self, task):
        return task.draw()

results = []
for cls in mps.LocalSampler, mps.MultiprocessingSampler:
    with cls(zero_policy, Env, n_workers=2, seed=0) as sampler:
        results.append(sampler.call("run", Task()) + sampler.call("run", Task()))
from_global, from_argument = zip(*results[0])
assert len(set(from_global)) == 4 and results[0] == results[1]
assert set(from_argument) == {np.random.default_rng(5).random()}
"""
    run_python("-c", script)
