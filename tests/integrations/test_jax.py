"""JAX's random keys, and the bfloat16 that it and torch have and numpy lacks."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import torch

import mpsampler as mps
from tests.data.test_checks import FLOATS, Returns, Scripted
from tests.doubles import CodedEnv, zero_policy
from tests.envs.test_seeding import Draws, SeedsItself


class Keyed:
    """Keeps a JAX key in each kind of place, and data that only looks like one."""

    def __init__(self):
        self.key, self.state = jax.random.key(0), (1, {"inner": jax.random.key(0)})
        self.rngs = [jax.random.split(jax.random.key(0), 3)]
        self.cells = jax.numpy.ones((3, 2), "uint32")

    def __call__(self):
        assert (self.cells == 1).all() and self.state[0] == 1
        keys = self.key, self.state[1]["inner"], self.rngs[0][2]
        return np.array([jax.random.uniform(key) for key in keys], float)

    def set_param_values(self, params):
        self.key = params["key"]

    def get_actions(self, observations):
        return [0], {"drawn": self()[None]}


def test_jax_keys_differ_between_envs_and_between_workers(make_local):
    class Env(Draws):
        observation_space = gym.spaces.Box(0, 1, (3,), np.float64)

        def step(self, action):
            return np.zeros(3), 0.0, True, False, {}

    policy = Keyed()
    before = policy()
    sampler = make_local(policy, Env(Keyed))
    batch = sampler.obtain_exact_episodes(1)
    assert len(np.unique([batch.observations, batch.agent_infos["drawn"]])) == 12
    batch = sampler.obtain_exact_episodes(1, {"key": jax.random.key(1)})
    assert len(np.unique(batch.agent_infos["drawn"])) == 6
    once, again = (sampler.obtain_episodes(2, seed=1).observations for _ in range(2))
    assert (once == again).all() and (policy() == before).all()


def test_two_integers_that_may_be_a_jax_key_are_never_overwritten(make_local):
    class Env(CodedEnv):
        def __init__(self):
            super().__init__()
            self.key = jax.numpy.array([3, 4], "uint32")

    for source, options in (Env, {}), (Env(), {"reseed_generators": False}):
        sampler = make_local(zero_policy, source, **options)
        assert sampler.call(lambda env: env.key.tolist()) == [[3, 4]] * 2
    with pytest.raises(mps.WorkerError, match=r"'key' holds a JAX array.*jax.random.key"):
        make_local(zero_policy, Env())
    policy = SeedsItself()
    policy.key = jax.random.PRNGKey(0)
    assert len(set(make_local(policy, Env).obtain_exact_episodes(1).agent_infos["seed"])) == 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: torch.tensor(values, dtype=torch.bfloat16),
        lambda values: jax.numpy.array(values, "bfloat16"),
        lambda values: np.array(jax.numpy.array(values, "bfloat16")),
    ],
    ids=["torch", "jax", "numpy"],
)
def test_bfloat16_is_taken_everywhere(make_local, convert):
    half, pair = convert(0.5), convert([0.5, 0.25])
    env = Scripted(FLOATS, FLOATS, obs=[pair] * 3, reward=[half] * 3, info=[{"x": pair}] * 3)
    policy = Returns((pair[None], {"y": pair[None]}))
    batch = make_local(policy, env, n_workers=1).obtain_episodes(1)
    for array in (
        batch.next_observations,
        batch.actions,
        batch.env_infos["x"],
        batch.agent_infos["y"],
    ):
        assert array.dtype == np.float32 and array.tolist() == [[0.5, 0.25]] * 3
    assert batch.advantages(convert([0.5] * 3), convert([1]), 1, 1).tolist() == [1, 0.5, 0]
