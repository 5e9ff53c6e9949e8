import json
import math
import pickle
import statistics

import gymnasium
import numpy as np
import pytest

import mpsampler as mps
from mpsampler import EpisodeTracker, log_multitask_performance, log_performance
from mpsampler.data.episode_log import EpisodeLog, summarise
from mpsampler.data.returns import episode_returns, policy_returns
from tests.train.doubles import Duel


class Scripted(gymnasium.Env):
    """Pays out ``rewards``, then ends. ``infos`` is by step."""

    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, rewards, terminates=True, infos=None, reset_info=None):
        self.rewards, self.terminates = rewards, terminates
        self.infos, self.reset_info = infos or {}, reset_info or {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, self.reset_info

    def step(self, action):
        t, self.t = self.t, self.t + 1
        over = self.t == len(self.rewards)
        return 0, self.rewards[t], over and self.terminates, over, self.infos.get(t, {})


def idle(observations):
    return np.zeros(len(observations), np.int64)


def one_episode_of_each(*envs):
    with mps.LocalSampler(idle, list(envs), n_workers=len(envs), seed=0) as sampler:
        return sampler.obtain_exact_episodes(1)


def fragments(env, **kwargs):
    return mps.LocalSampler(idle, env, worker_class=mps.FragmentWorker, seed=0, **kwargs)


def test_statistics_match_a_calculation_by_hand():
    batch = one_episode_of_each(Scripted([1, 2, 4]), Scripted([-3], False), Scripted([0, 8]))
    returns, logged = log_performance(np.int64(7), batch, 0.5, prefix="Test")
    assert returns.tolist() == [7, -3, 8]
    assert json.loads(json.dumps(logged)) == pytest.approx(
        {
            "Test/Iteration": 7,
            "Test/NumEpisodes": 3,
            "Test/AverageDiscountedReturn": (3 - 3 + 4) / 3,
            "Test/AverageReturn": 4,
            "Test/StdReturn": statistics.pstdev([7, -3, 8]),
            "Test/MaxReturn": 8,
            "Test/MinReturn": -3,
            "Test/TerminationRate": 2 / 3,
        }
    )


@pytest.mark.parametrize("yes", [True, 1.0, np.float32(1), np.array([1])])
def test_episode_succeeds_if_any_step_did(yes):
    batch = one_episode_of_each(
        Scripted([0, 0, 0], infos={1: {"success": yes}, 2: {"success": False}}),
        Scripted([0, 0], infos={0: {"success": yes}, 1: {"success": yes}}),
        Scripted([0], infos={0: {"success": False}}),
        Scripted([0, 0]),
    )
    assert log_performance(0, batch, 1)[1]["Evaluation/SuccessRate"] == 0.5


@pytest.mark.parametrize("log", [log_performance, log_multitask_performance])
def test_fragments_are_not_passed_off_as_episodes(log):
    with fragments(Scripted([1, 1, 1, 1]), n_workers=1) as sampler:
        for _half in "head", "tail":
            with pytest.raises(ValueError, match=r"1 of .* fragments.*EpisodeTracker"):
                log(0, sampler.obtain_samples(0, 2), 1)


def test_tasks_go_by_name_then_by_id():
    batch = one_episode_of_each(
        Scripted([1], infos={0: {"task_name": "reach", "task_id": 1, "success": True}}),
        Scripted([1, 2], infos={1: {"task_name": "reach"}}),
        Scripted([5], infos={0: {"task_id": 0}}),
        Scripted([7], reset_info={"task_id": 9}),
    )
    returns, logged = log_multitask_performance(2, batch, 1, {0: "push", 1: "absent"})
    assert returns.tolist() == [1, 3, 5, 7]

    def by_task(name):
        return {key.split("/")[0]: logged[key] for key in logged if key.endswith(f"/{name}")}

    counts = {"Average": 4, "reach": 2, "push": 1, "Task #9": 1, "absent": 0}
    assert by_task("NumEpisodes") == counts
    means = {"Average": 4, "reach": 2, "push": 5, "Task #9": 7, "absent": math.nan}
    assert by_task("AverageReturn") == pytest.approx(means, nan_ok=True)
    assert logged["reach/SuccessRate"] == 0.5
    assert logged["absent/Iteration"] == 2
    assert sum(math.isnan(logged[key]) for key in logged if key.startswith("absent/")) == 7


def test_without_per_task_only_the_average_is_logged():
    batch = one_episode_of_each(Scripted([1]), Scripted([2]))
    _, logged = log_multitask_performance(0, batch, 1, {0: "push"}, log_per_task=False)
    assert logged == log_performance(0, batch, 1, "Average")[1]


@pytest.mark.parametrize(
    ("info", "discount", "message"),
    [
        ({"task_name": "Average"}, 1, "No task can be named"),
        ({"task_id": np.array([0, 1])}, 1, "task_id info must be one value"),
        ({"task_id": 0, "success": np.ones(2)}, 1, "success info must be one flag"),
        ({"task_id": 0}, 1.5, "discount must be between"),
    ],
)
def test_bad_input_is_named(info, discount, message):
    batch = one_episode_of_each(Scripted([1], infos={0: info}))
    with pytest.raises(ValueError, match=message):
        log_multitask_performance(0, batch, discount)


def test_episode_with_no_task_is_unnamed():
    batch = one_episode_of_each(Scripted([3]), Scripted([5], reset_info={"task_id": 0}))
    logged = log_multitask_performance(0, batch, 1)[1]
    assert (logged["__unnamed_task__/AverageReturn"], logged["Task #0/AverageReturn"]) == (3, 5)


def scaled(env):
    recorded = gymnasium.wrappers.RecordEpisodeStatistics(env)
    return gymnasium.wrappers.TransformReward(recorded, lambda reward: reward / 10)


def test_recorded_return_is_preferred_and_the_other_is_named():
    batch = one_episode_of_each(
        scaled(Scripted([10, 20])), Scripted([4], infos={0: {"episode": 7}})
    )
    returns, logged = log_performance(0, batch, 1, prefix="a")
    assert returns.tolist() == episode_returns(batch).tolist() == [30, 4]
    means = [logged[f"a/{name}"] for name in ("AverageWrappedReturn", "RecordedRate")]
    assert (logged["a/AverageReturn"], means) == (17, [3.5, 0.5])
    episodes = EpisodeLog("p", whole=True).update(batch)
    sources = [summarise(own)["episode_reward_source"] for own in (episodes[:1], episodes)]
    assert sources == ["recorded", "mixed"]
    tracker = EpisodeTracker()
    with fragments(scaled(Scripted([10, 20, 30])), n_workers=1) as sampler:
        found = [tracker.update(sampler.obtain_samples(0, 2))[0].tolist() for _ in range(3)]
    assert found == [[], [60], [60]]


def test_lives_add_up_to_the_recorded_game():
    lives = [{"lives": 2}, {"lives": 1}, {"lives": 0, "episode": {"r": 70.0, "l": 24}}]
    batch = mps.EpisodeBatch.concatenate(
        *(one_episode_of_each(Scripted([1, 1], infos={1: info})) for info in lives)
    )
    [game] = EpisodeLog("p", whole=True, join_lives=True).update(batch)
    assert (game.reward, game.length) == (70, 6)


def test_returns_of_games_include_rewards_that_no_step_holds():
    policies = mps.PolicyMap(dict.fromkeys("abc", idle))
    with mps.LocalSampler(policies, Duel, n_workers=2, seed=0) as sampler:
        batch = sampler.obtain_episodes(3)
    assert episode_returns(batch).tolist() == [112] * 3
    by_policy = {key: own.tolist() for key, own in policy_returns(batch).items()}
    assert by_policy == {"a": [2] * 3, "b": [10] * 3}


def test_only_a_batch_is_taken():
    for call in EpisodeTracker().update, lambda batch: log_performance(0, batch, 1):
        with pytest.raises(TypeError, match=r"EpisodeBatch, not builtins\.list"):
            call([])


@pytest.mark.parametrize("steps", [1, 7, 60])
def test_tracker_agrees_with_gymnasium_s_own_statistics(steps):
    def make():
        env = gymnasium.make("CartPole-v1", max_episode_steps=10)
        env = gymnasium.wrappers.TransformReward(env, lambda _: env.unwrapped.state[0])
        return gymnasium.wrappers.RecordEpisodeStatistics(env)

    tracker, count = EpisodeTracker(), 0
    with fragments(make, n_workers=2, n_envs=2) as sampler:
        for itr in range(120 // steps):
            batch = sampler.obtain_samples(itr, 4 * steps)
            expected = [info for info in batch.env_infos.get("episode", []) if info]
            returns, lengths = tracker.update(batch)
            assert lengths.tolist() == [info["l"] for info in expected]
            assert returns.tolist() == pytest.approx([info["r"] for info in expected])
            count += len(returns)
    assert count >= 44


def test_tracker_forgets_abandoned_episodes():
    tracker, sizes = EpisodeTracker(), set()
    with fragments(Scripted([1, 10, 100]), n_workers=1) as sampler:
        for itr in range(50):
            returns, _ = tracker.update(sampler.obtain_samples(itr, 2, None, mps.EnvUpdate()))
            assert not len(returns)
            sizes.add(len(pickle.dumps(tracker)))
        returns, lengths = tracker.update(sampler.obtain_samples(0, 3, None, mps.EnvUpdate()))
    assert (returns.tolist(), lengths.tolist()) == ([111], [3])
    assert len(sizes) == 1


@pytest.mark.parametrize("missed", [0, 1])
def test_tracker_leaves_out_an_episode_that_it_saw_only_in_part(missed):
    with fragments(Scripted([1, 10, 100]), n_workers=1) as sampler:
        batches = [sampler.obtain_samples(itr, 1) for itr in range(6)]
    del batches[missed]
    tracker = EpisodeTracker()
    assert [tracker.update(batch)[0].tolist() for batch in batches] == [[], [], [], [], [111]]
