"""Workers take seconds to import torch, so the tests build their models on shared ones."""

import functools
from types import SimpleNamespace

import gymnasium
import pytest
import torch

from mpsampler.integrations.sb3 import A2C, sampler_vec_env
from tests.integrations.sb3.sb3_doubles import GoalWalk, Walk


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def forked_workers(monkeypatch):
    forking = functools.partial(sampler_vec_env.MultiprocessingSampler, start_method="fork")
    monkeypatch.setattr(sampler_vec_env, "MultiprocessingSampler", forking)


def shared(source, n_workers, n_envs, policy="MlpPolicy"):
    @pytest.fixture(scope="package")
    def fixture():
        with A2C(policy, source, n_workers=n_workers, n_envs=n_envs, seed=0) as model:
            yield SimpleNamespace(source=source, vec=model.get_env(), policy=policy)

    return fixture


walks = shared(Walk, 2, 2)
one_walk = shared(Walk, 1, 1)
goals = shared(GoalWalk, 1, 2, "MultiInputPolicy")
poles = shared(functools.partial(gymnasium.make, "CartPole-v1"), 2, 4)
