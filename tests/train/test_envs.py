"""The envs that a trainer takes, and what it says about their wrappers."""

import gymnasium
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
        summary = run_rollout(trainer.save("out"), episodes=6, workers=1, backend="local")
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
    summary = run_rollout(trainer.save("out"), episodes=2, workers=1, backend="local", out="store")
    assert summary.mean_return == reward
    assert mps.data.returns.episode_returns(mps.store.EpisodeStore("store")[0]) == [reward]


def test_running_statistics_that_a_checkpoint_lacks_are_named(make, caplog):
    make("ES").save("plain")
    assert not caplog.messages
    trainer = make("ES", lambda: wrappers.NormalizeObservation(Counter()))
    trainer.save("out")
    train.load_agent(trainer.save("out"), allow_pickle=True)
    assert ["statistics of NormalizeObservation" in text for text in caplog.messages] == [True] * 2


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
