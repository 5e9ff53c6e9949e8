"""An env object arrives as it was given, or is refused."""

import os
import pickle
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import EzPickle
from gymnasium.vector import SyncVectorEnv

import mpsampler as mps
from tests.doubles import CodedEnv, zero_policy


class Rebuilt(CodedEnv, EzPickle):
    def __init__(self):
        CodedEnv.__init__(self)
        EzPickle.__init__(self)


class RebuiltWrapper(gym.Wrapper, EzPickle):
    def __init__(self, env):
        gym.Wrapper.__init__(self, env)
        EzPickle.__init__(self, env)


def changed():
    env = Rebuilt()
    env.task = 7
    return env


@pytest.mark.parametrize(
    "source",
    [
        gym.Wrapper(RebuiltWrapper(changed())),
        SyncVectorEnv([changed] * 2),
        lambda env=changed(): env,  # noqa: B008
    ],
    ids=["middle-layer", "vector", "in-a-factory"],
)
def test_an_ezpickle_env_keeps_its_changes_wherever_it_is(make_local, source):
    sampler = make_local(zero_policy, source)
    assert set(sampler.call(lambda env: env.unwrapped.task)) == {7}


def test_copies_of_a_mujoco_env_step_as_it_does(make_any):
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.6
    sampler = make_any(lambda obs: np.zeros((len(obs), 1)), env, n_workers=1, n_envs=2)

    def play(env):
        env.reset(seed=3)
        return [env.step(np.float32([0.1]))[0].tolist() for _ in range(5)]

    expected = play(env)
    assert sampler.call(play) == [expected] * 2
    assert play(gym.make("InvertedPendulum-v5")) != expected


def test_an_ezpickle_env_whose_state_cannot_be_copied_is_refused(make_local):
    env = Rebuilt()
    env.simulator = threading.Lock()
    with pytest.raises(TypeError, match=r"simulator, a lock, cannot be pickled.*Pass a factory"):
        make_local(zero_policy, env)


@pytest.mark.filterwarnings("error")
def test_nothing_is_said_where_nothing_is_lost(make_local):
    pickle.dumps(make_local(zero_policy, Rebuilt))
    env = gym.wrappers.NormalizeObservation(CodedEnv())
    env.reset(seed=0)
    copies = make_local(zero_policy, env).call("obs_rms")
    assert [copy.mean.tolist() for copy in copies] == [env.obs_rms.mean.tolist()] * 2


def test_running_statistics_that_start_anew_are_named(make_local, caplog):
    class Fails(CodedEnv):
        def step(self, action):
            if os.path.exists("cue"):
                os.remove("cue")
                raise OSError
            return super().step(action)

    sampler = make_local(
        zero_policy, lambda: gym.wrappers.NormalizeReward(Fails()), on_error="restart"
    )
    with pytest.warns(UserWarning, match="statistics of NormalizeReward are not pickled"):
        assert isinstance(pickle.loads(pickle.dumps(sampler)), mps.LocalSampler)
    Path("cue").touch()
    sampler.obtain_samples(0, 5)
    assert "statistics of NormalizeReward start anew" in caplog.text
