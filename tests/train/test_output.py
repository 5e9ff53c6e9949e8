"""The config key ``output``."""

import pytest

from mpsampler.data.returns import episode_returns
from mpsampler.store import EpisodeStore
from tests.train.doubles import Counter, Relay


def test_every_step_is_stored_once_in_whole_episodes(make, run):
    config = {"env_config": {"lengths": [5, 7]}, "output": "store"}
    with make(run, Counter, **config) as trainer:
        result = [trainer.train() for _ in range(2)][-1]
        assert len(EpisodeStore("store")) == result["episodes_total"]
    episodes = list(EpisodeStore("store"))
    assert sum(len(own.rewards) for own in episodes) == result["timesteps_total"]
    for own in episodes:
        assert own.rewards.tolist() == list(range(1, len(own.rewards) + 1))
    with make(run, Counter, **config) as trainer:
        trainer.train()
    assert len(EpisodeStore("store")) > len(episodes)
    with pytest.raises(ValueError, match="a store from another kind of run"):
        make(run, output="store").train()


def test_fragments_of_several_agents_are_joined(make):
    multiagent = {"policies": {"a": None, "b": None}}
    config = {"rollout_fragment_length": 3, "num_envs_per_worker": 1, "output": "store"}
    with make("PPO", Relay, multiagent=multiagent, **config) as trainer:
        for _ in range(4):
            trainer.train()
    found = [(own.env_steps, episode_returns(own)[0]) for own in EpisodeStore("store")]
    assert found == [(5, 23), (5, 23), (2, 2)]
