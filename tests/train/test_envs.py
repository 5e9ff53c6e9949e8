"""The envs that a trainer takes, and what it says about their wrappers."""

import os
import pickle
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import mpsampler as mps
from mpsampler import train
from mpsampler.envs.copying import running_statistics
from mpsampler.rollout import run_rollout
from tests.train.doubles import Counter


def three(seed):
    return Counter([3])


@pytest.mark.parametrize(
    ("env", "length", "steps"),
    [
        (Counter([3]), 3, 8 * 12),
        (three, 3, 8 * 12),
        (mps.NewEnvUpdate(three), 3, 8 * 12),
        ([Counter([2]), three], 2.4, 2 * 8 * 12),
        ([[three] * 3], 3, 3 * 12),
        (lambda: gymnasium.vector.SyncVectorEnv([lambda: Counter([3])] * 2), 3, None),
    ],
)
def test_every_form_that_a_sampler_takes(env, length, steps):
    config = {"rollout_fragment_length": 12, "num_epochs": 1, "backend": "local"}
    with train.PPOTrainer(config, env) as trainer:
        result = trainer.train()
        assert result["episode_len_mean"] == length and steps in (None, result["timesteps_total"])
        assert trainer.evaluate()["episode_reward_max"] == 6
        summary = run_rollout(
            trainer.save("out"), allow_pickle=True, episodes=6, workers=1, backend="local"
        )
    assert summary.mean_length == (3 if length == 3 else 2.5)


def test_a_list_decides_the_number_of_workers(make):
    with pytest.raises(ValueError, match=r"'num_workers' is 3, but the env .* makes it 2"):
        make("ES", [three, three], num_workers=3)


def test_each_env_gets_its_own_nested_config(make, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Pops-v0", lambda config: Counter(config.pop("n")))
    monkeypatch.setitem(gymnasium.registry, "Pops-v0", spec)
    trainer = make("ES", "Pops-v0", env_config={"config": {"n": [3]}}, num_envs_per_worker=2)
    assert trainer.train()["episode_len_mean"] == 3


@pytest.mark.parametrize(("recorded", "reward"), [(True, 6), (False, 600)])
def test_statistics_say_which_reward_they_sum(make, caplog, recorded, reward):
    def scaled():
        env = wrappers.RecordEpisodeStatistics(Counter([3])) if recorded else Counter([3])
        return wrappers.TransformReward(env, lambda value: 100 * value)

    trainer = make("PPO", scaled, evaluation_interval=1)
    result = trainer.train()
    for own in result, result["evaluation"]:
        assert own["episode_reward_mean"] == reward
        assert own["episode_reward_source"] == ("recorded" if recorded else "summed")
    assert ("changed by TransformReward" in caplog.text) != recorded
    summary = run_rollout(
        trainer.save("out"), allow_pickle=True, episodes=2, workers=1, backend="local", out="store"
    )
    assert summary.mean_return == reward
    assert mps.data.returns.episode_returns(mps.store.EpisodeStore("store")[0]) == [reward]


def normalised(config):
    """Each env's episodes have a length of their own, which it observes."""
    return wrappers.NormalizeObservation(Counter([2 * config.worker_index + config.vector_index]))


def moments(env):
    own = env.get_wrapper_attr("obs_rms")
    return own.mean.tolist(), own.var.tolist(), float(own.count)


@pytest.mark.parametrize(
    "backend", ["local", pytest.param("multiprocessing", marks=pytest.mark.slow)]
)
def test_a_checkpoint_holds_each_envs_statistics(make, caplog, backend):
    train.register_env("normalised", normalised)
    trainer = make("PPO", "normalised", num_workers=2, backend=backend)
    trainer.train()
    before = trainer._collector.sampler.call(moments)
    trainer.stop()
    restored = make("PPO", "normalised", num_workers=2, backend=backend)
    restored.restore(trainer.save("out"))
    assert not caplog.messages
    assert restored.foreach_env(moments) == before
    assert [round(mean[2]) for mean, _, _ in before] == [2, 3, 4, 5]
    with pytest.raises(ValueError, match=r"NormalizeObservation\.obs_rms, which this env lacks"):
        train.load_agent("out", env=Counter)


class PaysWhatItShows(gymnasium.Wrapper):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(observation[2]), *rest


def test_evaluations_and_rollouts_use_the_statistics_of_all_training_envs(make):
    def env(config):
        length = config.get("length") or 1 + 2 * config.vector_index
        return PaysWhatItShows(wrappers.NormalizeObservation(Counter([length])))

    train.register_env("shown", env)
    longer = {"env_config": {"length": 5}}
    trainer = make("PPO", "shown", rollout_fragment_length=12, evaluation_config=longer)
    trainer.train()
    counts = [count for *_, count in trainer.foreach_env(moments)]
    seen = np.repeat([1, 3], np.round(counts).astype(int))
    expected = pytest.approx(5 * (5 - seen.mean()) / seen.std(), rel=1e-3)
    assert trainer.evaluate()["episode_reward_mean"] == expected
    summary = run_rollout(trainer.save("out"), config=longer, episodes=3, backend="local")
    assert summary.mean_return == expected


def test_evaluations_keep_only_the_latest_statistics_for_rebuilt_envs(make, closing):
    train.register_env("normalised", normalised)
    trainer, kept = make("PPO", "normalised", evaluation_interval=1), []
    for _ in range(3):
        trainer.train()
        sampler = trainer._collector._samplers["evaluation"]
        kept.append(len(sampler._pool.call_logs[0].lasting(0)))
    assert kept == [1, 1, 1]
    with pytest.warns(UserWarning, match="not pickled"):
        copy = closing(pickle.loads(pickle.dumps(sampler)))
    assert copy.call(moments) == sampler.call(moments)


@pytest.mark.parametrize("outside", [False, True])
def test_a_vector_envs_statistics_are_restored(make, outside):
    def env():
        inner = (
            (lambda: Counter([3])) if outside else lambda: wrappers.NormalizeObservation(Counter())
        )
        vector = gymnasium.vector.SyncVectorEnv([inner] * 2)
        return wrappers.vector.NormalizeObservation(vector) if outside else vector

    trainer, restored = make("PPO", env), make("PPO", env)
    trainer.train()
    restored.restore(trainer.save("out"))
    found = restored.sampler.call("read_statistics")
    assert all(own["count"] > 10 for each in found for own in each.values()) and found[0]
    np.testing.assert_equal(found, trainer.sampler.call("read_statistics"))
    restored.evaluate()
    np.testing.assert_allclose(
        *(
            next(iter(own[0].values()))["mean"]
            for own in (found, restored._collector._samplers["evaluation"].call("read_statistics"))
        )
    )


def test_statistics_that_a_checkpoint_cannot_hold_are_named(make, caplog):
    class Own(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(Counter())
            self._obs_mean, self._obs_var = 0.0, 1.0

    trainer = make("ES", Own)
    trainer.save("out"), trainer.save("out")
    assert ["statistics of Own" in text for text in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("names", "adapts"),
    [
        (["_obs_mean", "_obs_var"], True),
        (["mean", "std"], True),
        (["demand_mean", "n_products", "step_count"], False),
        (["noise_mean", "noise_std"], False),
    ],
)
def test_a_wrapper_of_ones_own_is_known_by_its_attributes(names, adapts):
    env = gymnasium.Wrapper(Counter())
    vars(env).update(dict.fromkeys(names, 0.0))
    assert running_statistics([env]) == ("Wrapper",) * adapts


def test_a_rebuilt_worker_keeps_what_foreach_env_changed(make):
    trainer = make("PPO", Counter, env_config={"lengths": [1]}, num_workers=2)
    trainer.foreach_env(lambda env: setattr(env, "lengths", [4]))
    assert trainer.train()["episode_len_mean"] == 4
    os.kill(trainer.sampler.worker_pids[1], signal.SIGKILL)
    result = trainer.train()
    assert (result["episode_len_mean"], result["episodes_this_iter"]) == (4, 16)
