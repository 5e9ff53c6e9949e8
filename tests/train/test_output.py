"""The config key ``output``."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import ClipReward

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


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"env_config": {"lengths": [2]}}, {"env_config": {"lengths": [3]}}),
        ({"env_config": {"lengths": np.array([2])}}, {"env_config": {"lengths": np.array([3])}}),
        ({"horizon": 3}, {"horizon": 4}),
        ({"env": lambda: Counter()}, {"env": lambda: ClipReward(Counter(), 0, 1)}),
        (
            {"env": lambda: gymnasium.make("Pendulum-v1")},
            {"env": lambda: gymnasium.make("Pendulum-v1", g=1)},
        ),
    ],
)
def test_two_envs_never_share_a_store(make, first, second):
    for lr in 0.1, 0.2:
        with make("ES", **{"env": Counter, "output": "store", "lr": lr, **first}) as trainer:
            trainer.train()
    with pytest.raises(ValueError, match="another kind of run"):
        make("ES", **{"env": Counter, "output": "store", **second}).train()
    assert len(EpisodeStore("store")) == 8


def test_a_store_with_a_missing_file_keeps_the_others(make, monkeypatch):
    monkeypatch.setattr("mpsampler.store.writer._FILE_EPISODES", 1)
    with make("ES", Counter, output="store") as trainer:
        trainer.train()
    sorted(Path("store").glob("episode-*"))[1].unlink()
    before = {path: path.read_bytes() for path in Path("store").iterdir()}
    with pytest.raises(ValueError, match="'output'"):
        make("ES", Counter, output="store").train()
    assert {path: path.read_bytes() for path in Path("store").iterdir()} == before
