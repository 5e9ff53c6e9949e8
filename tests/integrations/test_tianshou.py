"""The vector env for Tianshou, against its own ``DummyVectorEnv``."""

import functools
import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest

from tests import games
from tests.doubles import STEP, CodedEnv
from tests.vector.doubles import SPACES, Echo, assert_same

pytestmark = pytest.mark.slow  # importing Tianshou, and its first buffer, take seconds


@pytest.fixture
def make(request):
    from mpsampler.integrations.tianshou import MultiprocessingVectorEnv

    def make(env_fns, n_workers=2, **options):
        envs = MultiprocessingVectorEnv(env_fns, n_workers=n_workers, **options)
        request.addfinalizer(envs.close)
        return envs

    return make


def dummy(env_fns):
    from tianshou.env import DummyVectorEnv

    return DummyVectorEnv(env_fns)


def collector_of(envs, kind="Collector"):
    from tianshou import data
    from tianshou.algorithm.algorithm_base import Policy

    class FirstLegal(Policy):
        def forward(self, batch, state=None):
            masks = getattr(batch.obs, "mask", np.ones((len(batch.obs), 1)))
            actions = np.argmax(masks, axis=1)
            # AsyncCollector fails for a policy without a state, on any vector env.
            return data.Batch(act=actions, state=np.zeros((len(actions), 1)))

    policy = FirstLegal(envs.action_space[0], action_bound_method=None)
    return getattr(data, kind)(policy, envs, data.VectorReplayBuffer(1200, len(envs)))


def tictactoe():
    from tianshou.env import PettingZooEnv

    return PettingZooEnv(games.tictactoe())


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=12)


@pytest.mark.parametrize("env_fn", [cartpole, tictactoe])
def test_a_seeded_run_fills_the_same_buffer(make, env_fn):
    buffers = []
    for envs in make([env_fn] * 3, context="fork"), dummy([env_fn] * 3):
        collector = collector_of(envs)
        envs.seed(4)
        collector.reset()
        collector.collect(n_step=60, random=env_fn is cartpole)
        collector.collect(n_episode=4)
        buffers.append(collector.buffer[:].__getstate__())
    assert buffers[0]["done"].sum() > 6
    assert_same(*buffers)


@pytest.mark.parametrize("space", ["box", "nested", "text"])
def test_chosen_envs_are_stepped_and_reset_in_the_order_given(make, space):
    env_fns = [functools.partial(Echo, SPACES[space])] * 4
    ours, theirs = make(env_fns), dummy(env_fns)
    assert ours.seed(1) == theirs.seed(1)
    for envs in ours, theirs:
        envs.set_env_attr("level", 3, [2, 0])
    assert ours.get_env_attr("level", [3, 2]) == [0, 3] and ours.metadata == theirs.metadata
    assert_same(ours.reset(options={"a": 1}), theirs.reset(options={"a": 1}))
    rng = np.random.default_rng(0)
    for _ in range(30):
        ids = rng.permutation(4)[: rng.integers(1, 5)].tolist()
        actions = [SPACES[space].sample() for _ in ids]
        step = ours.step(actions, ids)
        assert_same(step, theirs.step(actions, ids))
        if len(ended := np.array(ids)[step[2] | step[3]]):
            with pytest.raises(gym.error.ResetNeeded, match="Reset them first"):
                ours.step(actions, ids)
            assert_same(ours.reset(ended), theirs.reset(ended))
    assert ours.render() == theirs.render()


class Slow(CodedEnv):
    def __init__(self, seconds):
        super().__init__(3, 7)
        self.seconds = seconds

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


@pytest.mark.filterwarnings("ignore:Using async setting")
@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 0.001}])
def test_async_collector_gets_each_envs_own_steps(make, options):
    env_fns = [functools.partial(Slow, seconds) for seconds in (0, 0.001, 0.003, 0, 0.01)]
    envs = make(env_fns, n_workers=3, **options)
    collector = collector_of(envs, "AsyncCollector")
    for _ in range(2):  # the second reset finds envs that are still stepping
        collector.reset()
        collector.collect(n_step=150)
        for env, buffer in enumerate(collector.buffer.buffers):
            steps = buffer[:]
            assert (steps.info.env_id == env).all() and steps.obs[0, STEP] == 0
            assert (steps.obs_next[:, STEP] == steps.obs[:, STEP] + 1).all()
            going_on = ~steps.done[:-1]
            assert (steps.obs[1:][going_on] == steps.obs_next[:-1][going_on]).all()
            assert not steps.obs[1:, STEP][~going_on].any()


@pytest.mark.parametrize("env_fn", [cartpole, tictactoe])
def test_a_death_truncates_at_the_last_observation(make, env_fn):
    envs = make([env_fn] * 2, context="fork")
    envs.reset()
    last = envs.step(np.zeros(2, int))[0]
    os.kill(envs.worker_pids[1], signal.SIGKILL)
    observations, rewards, _, truncations, infos = envs.step(np.ones(2, int))
    assert truncations.tolist() == [False, True] and infos[1]["worker_restarted"]
    assert_same(observations[1], last[1])
    assert not rewards[1].any()
    envs.reset(1)
    assert not envs.step(np.full(2, 1 if env_fn is cartpole else 2))[3].any()
