import pickle
import shelve
from pathlib import Path

import numpy as np
import pytest

from mpsampler.rollout import describe, iter_episodes, load_episodes
from mpsampler.rollout.video.monitor import captions
from tests import games
from tests.rollout.doubles import Walk, check_against_env, same, seed_of
from tests.train.doubles import Duel


def read(name):
    if name.endswith(".pkl"):
        return pickle.loads(Path(name).read_bytes())
    with shelve.open(name) as shelf:
        return [shelf[str(index)] for index in range(shelf["num_episodes"])]


@pytest.mark.parametrize("name", ["old.pkl", "shelf"])
def test_old_layout_holds_what_a_plain_loop_sees(roll, name):
    roll(steps=40, out=name, use_shelve=name == "shelf", save_info=True)
    env, episodes = Walk(), read(name)
    for index, steps in enumerate(episodes):
        observation, _ = env.reset(seed=seed_of(0, index))
        for step in steps:
            following, reward, terminated, truncated, info = env.step(step[1])
            info.update({"TimeLimit.truncated": True} if truncated else {})
            assert same([step[0], step[2]], [observation, following])
            assert step[3:] == [reward, terminated or truncated, info]
            observation = following
    assert sum(map(len, episodes)) == 40
    check_against_env(env, iter_episodes(name, allow_pickle=True), 0)


def test_shelf_counts_past_one_byte(roll):
    roll(episodes=260, out="shelf", use_shelve=True, config={"horizon": 1})
    assert [len(step) for (step,) in read("shelf")] == [5] * 260


def test_multi_agent_steps_are_dicts_by_agent(roll):
    roll(env=games.simple_spread, episodes=1, out="old.pkl")
    env, (steps,) = games.simple_spread(), read("old.pkl")
    observations, _ = env.reset(seed=seed_of(0, 0))
    for step in steps:
        following, rewards, *_ = env.step(step[1])
        assert same([step[0], step[2]], [observations, following])
        assert step[3:] == [rewards, not env.agents]
        observations = following
    loaded = load_episodes("old.pkl", allow_pickle=True)
    assert loaded["agent_1"].rewards.tolist() == [step[3]["agent_1"] for step in steps]


def test_rewards_of_agents_that_have_not_acted_are_kept(roll):
    assert roll(env=Duel, episodes=2, out="old.pkl").mean_return == 112
    assert [step[3] for step in read("old.pkl")[0]] == [{"a": 2, "b": 5}, {"b": 5, "c": 100}]
    facts = describe("old.pkl", allow_pickle=True)
    assert (facts["mean_return"], facts["policy_returns"]["b"][0]) == (112, 10)
    assert load_episodes("old.pkl", allow_pickle=True).idle_rewards == [{"c": 100}] * 2
    episode = next(iter_episodes("old.pkl", allow_pickle=True))
    assert captions(episode, ["return"]) == [["return 0.00"], ["return 7.00"]]


def test_files_of_the_old_command_load():
    first = [[(0, [0.5]), 1, (1, [1.5]), 1.0, False], [(1, [1.5]), 0, (2, [2.5]), 2, True]]
    cut = [[(7, [0.0]), 1, (8, [0.0]), 3.0, False]]
    Path("old.pkl").write_bytes(pickle.dumps([first, cut, []], protocol=2))
    with shelve.open("killed") as killed, shelve.open("reused") as reused:
        killed.update({"0": first, "1": cut})
        reused.update({"0": first, "1": cut, "2": first, "num_episodes": 2})
    for name in "old.pkl", "killed", "reused":
        batch = load_episodes(name, allow_pickle=True)
        assert same(batch.next_observations, (np.array([1, 2, 8]), np.array([[1.5], [2.5], [0]])))
        assert batch.returns().tolist() == [3, 3]
        assert batch.terminations.tolist() == [False, True, False]


def test_nothing_is_unpickled_without_permission():
    class Marks:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    Path("old.pkl").write_bytes(pickle.dumps(Marks()))
    with pytest.raises(ValueError, match="allow_pickle=True"):
        iter_episodes("old.pkl")
    assert not Path("unpickled").exists()
    with pytest.raises(ValueError, match="not a list"):
        load_episodes("old.pkl", allow_pickle=True)
    assert Path("unpickled").exists()
