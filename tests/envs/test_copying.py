"""An env's live state is kept, or its loss gets a warning."""

import pickle

import gymnasium as gym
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


@pytest.mark.parametrize(
    "source",
    [
        gym.Wrapper(RebuiltWrapper(CodedEnv())),
        SyncVectorEnv([Rebuilt]),
        lambda env=Rebuilt(): env,  # noqa: B008
    ],
    ids=["middle-layer", "vector", "in-a-factory"],
)
def test_ezpickle_warns_wherever_it_is(make_local, source):
    with pytest.warns(UserWarning, match=r"Rebuilt\w* uses EzPickle"):
        make_local(zero_policy, source)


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
            assert not self.task
            return super().step(action)

    sampler = make_local(
        zero_policy, lambda: gym.wrappers.NormalizeReward(Fails()), on_error="restart"
    )
    with pytest.warns(UserWarning, match="statistics of NormalizeReward are not pickled"):
        assert isinstance(pickle.loads(pickle.dumps(sampler)), mps.LocalSampler)
    sampler.call("set_task", 1)
    sampler.obtain_samples(0, 5)
    assert "statistics of NormalizeReward start anew" in caplog.text
