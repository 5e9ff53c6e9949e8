"""The two checking wrappers of ``gymnasium.make`` leave the path of ``step`` once they are done."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

import mpsampler as mps
from tests.doubles import CodedEnv, CodedPolicy, check_coded


class SeesCallers(CodedEnv):
    def step(self, action):
        *result, info = super().step(action)
        caller = sys._getframe(1)
        while caller and not isinstance(caller.f_locals.get("self"), OrderEnforcing):
            caller = caller.f_back
        own_step = caller is not None and caller.f_code.co_name == "step"
        return *result, {**info, "checked": own_step}


def make():
    return gym.make(EnvSpec("Callers-v0", SeesCallers, max_episode_steps=4))


def checked(sampler, env_update=None):
    batch = sampler.obtain_samples(0, 12, None, env_update)
    check_coded(batch, limit=4)  # so the time limit, which is outside them, still acts
    return batch.env_infos["checked"]


@pytest.fixture
def make_one(make_local):
    return lambda env: make_local(CodedPolicy(), env, n_workers=1, worker_class=mps.FragmentWorker)


def patched_layers(env):
    layers = []
    while isinstance(env, gym.Wrapper):
        layers, env = layers + [type(env)] * ("step" in vars(env)), env.env
    return layers


def test_checkers_see_the_first_steps_and_users_code_sees_them_whole(make_one):
    class Looks(mps.EnvUpdate):
        def __call__(self, old_env=None):
            assert patched_layers(old_env) == []
            return old_env

    sampler = make_one(make)
    assert checked(sampler)[:2].all()
    assert not checked(sampler).any()
    assert sampler.call(patched_layers) == [[]]
    assert not checked(sampler).any()
    assert not checked(sampler, Looks()).any()


def test_checker_still_warns_of_a_bad_first_step(make_one):
    class BadReward(CodedEnv):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.nan, *rest

    with pytest.warns(UserWarning, match="reward is a NaN"):
        make_one(EnvSpec("BadReward-v0", BadReward)).obtain_samples(0, 3)


def test_subclass_of_a_checker_is_never_bypassed(make_one):
    class Own(PassiveEnvChecker):
        pass

    def env():
        return gym.wrappers.TimeLimit(OrderEnforcing(Own(SeesCallers())), 4)

    sampler = make_one(env)
    assert checked(sampler).all() and checked(sampler).all()


def test_step_that_the_user_replaces_later_is_the_one_that_runs(make_one):
    def replace_step(env):
        inner, step = env.unwrapped, env.unwrapped.step
        inner.step = lambda action: (*step(action)[:4], {"t": inner.t, "checked": 7})

    sampler = make_one(make)
    checked(sampler), checked(sampler)
    sampler.call(replace_step)
    assert set(checked(sampler)) == {7}
