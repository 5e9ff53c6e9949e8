"""Presets, and the preprocessing of Atari games."""

import ale_py
import gymnasium
import numpy as np
import pytest

from mpsampler import train
from mpsampler.train.config import presets
from mpsampler.train.envs.preparation import for_atari
from mpsampler.train.saving.saved import load_trainer

gymnasium.register_envs(ale_py)


def test_a_given_lr_rescales_the_presets_schedule():
    with train.PPOTrainer({"preset": "classic", "lr": 1e-4, "num_epochs": 1}, "CartPole-v1") as ppo:
        assert ppo.train()["learner"]["default"]["lr"] == pytest.approx(1e-4)
        assert ppo.config["lr_schedule"][1][1] < 1e-4


def test_values_given_at_a_restore_override_the_saved_schedules(make):
    path = make("PPO", preset="mujoco", num_workers=0).save("out")
    with load_trainer(path, config={"lr": 1e-6, "gamma": 0.9}) as trainer:
        assert trainer.train()["learner"]["default"]["lr"] == pytest.approx(1e-6)
        assert trainer._learners["default"].setting("gamma") == 0.9
    with load_trainer(path, config={"lr": 5e-4, "gamma": 0.99}) as unchanged:
        for key in "lr_schedule", "gamma_schedule":
            assert unchanged.config[key] == presets.PRESETS["mujoco"]["PPO"][key]


@pytest.mark.parametrize(
    ("run", "preset", "env", "message"),
    [
        ("PPO", "box2d", "CartPole-v1", "'preset' must be"),
        ("ES", "mujoco", "CartPole-v1", "settings for PPO, not for ES"),
        ("PPO", "atari", "CartPole-v1", "needs an ALE env"),
        ("PPO", "atari", lambda: gymnasium.make("ALE/Pong-v5", obs_type="ram"), "plain screen"),
    ],
)
def test_a_preset_that_does_not_apply_is_refused(make, run, preset, env, message):
    with pytest.raises(ValueError, match=message):
        make(run, env, preset=preset)


def test_atari_is_preprocessed_as_gymnasium_recommends():
    plain = gymnasium.make("ALE/Pong-v5", frameskip=1)
    oracle = gymnasium.wrappers.AtariPreprocessing(plain)
    ours = for_atari(gymnasium.make("ALE/Pong-v5"))
    ours.reset(seed=0), oracle.reset(seed=0)
    for _ in range(4):
        stack, *_, info = ours.step(2)
        frame, *_, expected = oracle.step(2)
    assert stack.shape == (4, 84, 84) and (stack[-1] == frame).all()
    assert info["episode_frame_number"] == expected["episode_frame_number"]


def test_atari_trains_and_logs_the_games_own_score(make):
    config = {"num_workers": 0, "num_envs_per_worker": 1, "rollout_fragment_length": 128}
    model = {"conv_filters": [[2, 8, 8]], "hidden_sizes": [4]}
    trainer = make("PPO", "ALE/MsPacman-v5", preset="atari", horizon=128, model=model, **config)
    score = trainer.train()["episode_reward_mean"]
    assert score >= 10 and score % 10 == 0  # a pellet is worth 10, which the learner clips to 1
    agent = train.load_agent(trainer.save("out"))
    assert agent.policy.compute_single_action(np.zeros((4, 84, 84), np.uint8))[0] in range(9)


def test_mujoco_trains(make):
    trainer = make("PPO", "Hopper-v5", preset="mujoco", backend="local")
    assert trainer.train()["learner"]["default"]["lr"] == trainer.config["lr"]


def test_rllibs_keys_for_atari_take_effect_there_alone(make):
    keys = {"preprocessor_pref": "deepmind", "clip_rewards": None, "model": {"hidden_sizes": [2]}}
    game, other = make("PPO", "ALE/Pong-v5", **keys), make("PPO", **keys)
    assert [own.get_policy().encoder.shape for own in (game, other)] == [(4, 84, 84), (4,)]
    assert game.config["clip_rewards"] is True and not other.config["clip_rewards"]
    with pytest.raises(ValueError, match="'preprocessor_pref' is 'rllib'"):
        make("PPO", "ALE/Pong-v5", preprocessor_pref="rllib")
