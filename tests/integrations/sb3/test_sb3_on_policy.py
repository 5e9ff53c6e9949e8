import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.evaluation import evaluate_policy

from mpsampler import WorkerError
from mpsampler.integrations import sb3 as ours
from tests.integrations.sb3.sb3_doubles import SMALL, Watcher, assert_same_run, plain_env

SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2, **SMALL}}


def repeat_actions(model, watcher):
    """Have a plain model draw the watched actions, and work out all the rest itself."""
    actions = iter(watcher.column("actions"))

    def forward(observations):
        drawn = torch.as_tensor(next(actions))
        return drawn, *model.policy.evaluate_actions(observations, drawn)[:2]

    model.policy.forward = forward


@pytest.mark.parametrize(
    ("name", "envs", "options"),
    [
        ("PPO", "walks", {"batch_size": 14, "n_epochs": 2}),
        ("PPO", "walks", {"batch_size": 14, "n_epochs": 2, **SQUASHED}),
        ("PPO", "poles", {"batch_size": 14, "n_epochs": 2}),
        ("PPO", "goals", {"batch_size": 14, "n_epochs": 1, "learning_rate": 1e-6}),
        ("A2C", "walks", {}),
        ("A2C", "one_walk", {"n_steps": 1}),
    ],
)
def test_run_agrees_with_sb3_given_the_same_actions(request, name, envs, options):
    envs = request.getfixturevalue(envs)
    options = {"n_steps": 7, "gamma": 0.9, "seed": 3, "policy_kwargs": SMALL, **options}
    steps, watchers = 28 * envs.vec.num_envs, (Watcher(), Watcher())
    model = getattr(ours, name)(envs.policy, envs.vec, **options).learn(steps, watchers[0])
    plain = getattr(sb3, name)(envs.policy, plain_env(envs), **options)
    repeat_actions(plain, watchers[0])
    assert_same_run(model, plain.learn(steps, watchers[1]), *watchers)


@pytest.mark.slow
def test_ppo_solves_cartpole(poles):
    options = {"n_steps": 64, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 15}
    model = ours.PPO("MlpPolicy", poles.vec, learning_rate=lambda x: 2e-3 * x, seed=0, **options)
    mean, _ = evaluate_policy(model.learn(25_000), plain_env(poles), 8)
    assert mean >= 475


def test_seed_decides_the_actions_and_no_two_envs_share_them(walks):
    def actions(seed):
        watcher = Watcher()
        ours.A2C("MlpPolicy", walks.vec, seed=seed).learn(40, watcher)
        return watcher.column("actions")

    first, other, again = actions(1), actions(2), actions(1)
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([first, other])) == 2 * first.size
    assert np.abs(first[:, :2] - first[:, 2:]).mean() > 0.5  # between workers
    assert np.abs(first[:5] - first[5:]).mean() > 0.5  # between rollouts


@pytest.mark.parametrize(("frequency", "draws"), [(-1, [0, 5]), (2, [0, 2, 4, 5, 7, 9])])
def test_gsde_noise_is_drawn_as_often_as_asked(walks, frequency, draws):
    model = ours.A2C("MlpPolicy", walks.vec, 0.0, use_sde=True, sde_sample_freq=frequency, seed=0)
    with torch.no_grad():  # with constant features, only a new draw changes the action
        for name, weights in model.policy.mlp_extractor.named_parameters():
            weights.fill_("bias" in name)
    watcher = Watcher()
    model.learn(40, watcher)
    actions = watcher.column("actions")[:, :, 0]
    changes = np.diff(actions, axis=0, prepend=0) != 0
    assert [np.flatnonzero(env).tolist() for env in changes.T] == [draws] * 4
    assert len(set(actions[0])) == 4


def test_steps_that_a_stop_left_unread_are_not_bridged(poles):
    model = ours.A2C("MlpPolicy", poles.vec, n_steps=4, seed=0)
    model.learn(1000, Watcher({2: lambda model: False}))
    assert model.num_timesteps == 16
    model.learn(1, reset_num_timesteps=False)
    assert model.rollout_buffer.episode_starts[0].all()
    model.learn(1, reset_num_timesteps=False)
    assert not model.rollout_buffer.episode_starts[0].any()


def test_diverged_policy_is_an_error_that_the_model_survives(walks):
    model = ours.A2C("MlpPolicy", walks.vec, seed=0).learn(20)
    with torch.no_grad():
        model.policy.action_net.bias.fill_(np.nan)
        with pytest.raises(WorkerError, match="policy returned NaN"):
            model.learn(20, reset_num_timesteps=False)
        model.policy.action_net.bias.fill_(0)
    assert model.learn(20, reset_num_timesteps=False).num_timesteps == 40
    assert model.rollout_buffer.episode_starts[0].all()
