"""Ordinary envs are stepped through all of their wrappers, as those are at each step."""

import functools

import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import mpsampler as mps
from tests.doubles import CodedEnv, CodedPolicy, check_coded


@pytest.fixture
def make_one(make_local):
    return lambda env: make_local(CodedPolicy(), env, n_workers=1, worker_class=mps.FragmentWorker)


def test_an_env_that_switches_its_step_method(make_one):
    class TwoTasks(CodedEnv):
        def reset(self, **kwargs):
            self.task += 1
            self.step = functools.partial(self.step_of_task, self.task)
            return super().reset(**kwargs)

        def step_of_task(self, task, action):
            *result, info = super().step(action)
            return *result, {**info, "stepped as": task}

    batch = make_one(EnvSpec("TwoTasks-v0", TwoTasks, max_episode_steps=4)).obtain_samples(0, 40)
    check_coded(batch, limit=4)
    tasks = np.repeat(np.arange(len(batch.lengths)) + 1, batch.lengths)
    assert (batch.env_infos["stepped as"] == tasks).all()


def test_checker_still_warns_of_a_bad_first_step(make_one):
    class BadReward(CodedEnv):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.nan, *rest

    with pytest.warns(UserWarning, match="reward is a NaN"):
        make_one(EnvSpec("BadReward-v0", BadReward)).obtain_samples(0, 3)


def test_step_that_the_user_replaces_later_is_the_one_that_runs(make_one):
    def replace_step(env):
        inner, step = env.unwrapped, env.unwrapped.step
        inner.step = lambda action: (*step(action)[:4], {"t": inner.t, "checked": 7})

    sampler = make_one(EnvSpec("Coded-v0", CodedEnv, max_episode_steps=4))
    sampler.obtain_samples(0, 24)
    sampler.call(replace_step)
    assert set(sampler.obtain_samples(0, 12).env_infos["checked"]) == {7}
