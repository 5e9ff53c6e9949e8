import copy
import os
import signal

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.noise import NormalActionNoise, VectorizedActionNoise

from mpsampler.integrations import sb3 as ours
from tests.integrations.sb3.sb3_doubles import SMALL, Ramp, Watcher, assert_same_run, plain_env

BASE = {"buffer_size": 400, "batch_size": 8, "learning_starts": 18, "policy_kwargs": SMALL}
# Without smoothing, TD3 learns from no random numbers but numpy's, which collecting leaves alone.
TD3 = {"target_policy_noise": 0, "action_noise": Ramp()}
DQN = {"exploration_fraction": 0.8, "target_update_interval": 24, "learning_rate": 0.01}
HER = {"replay_buffer_class": sb3.HerReplayBuffer, "learning_rate": 1e-6}
COMPACT = {
    "optimize_memory_usage": True,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
}


def build(library, name, envs, **options):
    env = envs.vec if library is ours else plain_env(envs)
    return getattr(library, name)(envs.policy, env, seed=5, **copy.deepcopy({**BASE, **options}))


@pytest.mark.parametrize(
    ("name", "envs", "options"),
    [
        ("DQN", "poles", DQN),
        ("DQN", "poles", {**DQN, **COMPACT, "buffer_size": 80, "train_freq": 1}),
        ("TD3", "walks", TD3),
        ("DDPG", "walks", {"action_noise": Ramp()}),
        ("TD3", "walks", {**TD3, "train_freq": 8, "gradient_steps": -1, "n_steps": 3}),
        ("TD3", "one_walk", {**TD3, "train_freq": (2, "episode")}),
        ("TD3", "goals", {**TD3, **HER, "train_freq": 8}),
    ],
)
@pytest.mark.slow
def test_run_is_the_same_as_in_plain_sb3(request, name, envs, options):
    envs = request.getfixturevalue(envs)
    steps, watchers = 20 * envs.vec.num_envs, (Watcher(), Watcher())
    models = []
    for library, watcher in zip((ours, sb3), watchers, strict=True):
        model = build(library, name, envs, **options).learn(steps, watcher)
        models.append(model.learn(steps, watcher, reset_num_timesteps=False))
    assert models[0]._n_updates
    assert_same_run(*models, *watchers)


def test_sac_stores_what_sb3_would_for_the_same_actions(walks):
    watchers = Watcher(), Watcher()
    options = {"gradient_steps": 0, "train_freq": 3}
    model = build(ours, "SAC", walks, **options).learn(120, watchers[0])
    plain, actions = build(sb3, "SAC", walks, **options), watchers[0].column("actions")
    plain.predict = lambda *_, **__: (actions[plain.num_timesteps // 4], None)
    assert_same_run(model, plain.learn(120, watchers[1]), *watchers)


def test_sac_acts_with_its_latest_weights(walks):
    def pin(model):
        with torch.no_grad():
            model.actor.mu.bias.fill_(1e4)

    watcher = Watcher({8: pin})
    build(ours, "SAC", walks).learn(40, watcher)
    pinned = (watcher.column("actions") == walks.vec.action_space.high).all(axis=(1, 2))
    assert pinned.tolist() == [False] * 8 + [True] * 2


@pytest.mark.parametrize(("at_warmup", "draws"), [(True, [0, 3, 5, 8]), (False, range(10))])
def test_sac_uses_gsde_during_warm_up_only_if_asked(walks, at_warmup, draws):
    options = {"use_sde": True, "sde_sample_freq": 3, "use_sde_at_warmup": at_warmup}
    model = build(ours, "SAC", walks, train_freq=5, learning_starts=100, **options)
    with torch.no_grad():  # with constant features, only a new draw changes the action
        model.actor.latent_pi[0].weight.fill_(0)
        model.actor.latent_pi[0].bias.fill_(1)
    watcher = Watcher()
    model.learn(40, watcher)
    changes = np.diff(watcher.column("actions")[:, :, 0], axis=0, prepend=9) != 0
    assert [np.flatnonzero(env).tolist() for env in changes.T] == [list(draws)] * 4


def test_random_noise_is_independent_and_follows_changes_to_it(walks):
    def widen(model):
        for noise in model.action_noise.noises:
            noise._sigma = np.full(2, 0.1)

    noise = NormalActionNoise(np.zeros(2), np.full(2, 0.01))
    options = {"learning_starts": 0, "gradient_steps": 0, "train_freq": 25}
    model = build(ours, "TD3", walks, action_noise=noise, **options)
    with torch.no_grad():
        for weights in model.actor.parameters():
            weights.fill_(0)
    watcher = Watcher({50: widen})
    model.learn(400, watcher)
    draws = watcher.column("buffer_actions")
    assert len(np.unique(draws)) == draws.size
    assert draws.reshape(2, -1).std(axis=1) == pytest.approx([0.01, 0.1], rel=0.2)


class CriticSteered(sb3.td3.MlpPolicy):
    def _predict(self, observation, deterministic=False):
        return self.critic.qf0[-1].bias.expand(len(observation), 2)


def test_custom_policy_gets_all_its_weights(walks):
    def steer(model):
        with torch.no_grad():
            model.critic.qf0[-1].bias.fill_(0.25)

    watcher = Watcher({1: steer})
    options = {**BASE, "learning_starts": 0, "gradient_steps": 0}
    ours.TD3(CriticSteered, walks.vec, seed=0, **options).learn(8, watcher)
    np.testing.assert_allclose(watcher.column("buffer_actions")[1], 0.25)


def kill_first_worker(model):
    os.kill(model.get_env().sampler.worker_pids[0], signal.SIGKILL)


@pytest.mark.slow
def test_n_step_returns_end_where_a_worker_died(walks):
    model = build(ours, "TD3", walks, n_steps=3, train_freq=2, gradient_steps=0)
    model.learn(48, Watcher({2: kill_first_worker}))
    buffer = model.replay_buffer
    before, after = buffer.observations[:12], buffer.next_observations[:12]
    np.testing.assert_array_equal(buffer.dones[:11], (before[1:] != after[:-1]).any(axis=2))
    assert buffer.timeouts[1].tolist() == [1, 1, 0, 0]
    assert before[2, 0, 2] != before[0, 0, 2]  # a new episode, not the first one again
    samples = buffer.sample(500)
    assert torch.equal(samples.observations[:, 2], samples.next_observations[:, 2])


def test_compact_buffer_marks_the_row_whose_next_observation_is_overwritten(poles):
    model = build(ours, "DQN", poles, **COMPACT).learn(100, Watcher({3: lambda model: False}))
    assert not model.replay_buffer.dones.any()
    buffer = model.learn(1, reset_num_timesteps=False).replay_buffer
    assert buffer.dones[:6].mean(axis=1).tolist() == [0, 1, 0, 0, 0, 0]
    assert not buffer.timeouts.any()


def test_hindsight_goals_stay_within_an_episode_that_was_abandoned(goals):
    model = build(ours, "SAC", goals, train_freq=4, gradient_steps=0, **HER)
    for _ in range(3):
        model.learn(100, Watcher({3: lambda model: False}), reset_num_timesteps=False)
    samples = model.learn(20, reset_num_timesteps=False).replay_buffer.sample(300)
    achieved, desired = (samples.observations[f"{key}_goal"] for key in ("achieved", "desired"))
    relabelled = desired[:, 2] != 0
    assert relabelled.sum() == 240
    assert torch.equal(achieved[relabelled, 2], desired[relabelled, 2])
    assert torch.equal(samples.rewards[relabelled, 0], (desired - achieved)[relabelled, 1] - 1)


class JointNoise(VectorizedActionNoise):
    def __call__(self):
        return np.linspace(0, 0.5, 2 * self.n_envs, dtype=np.float32).reshape(-1, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"train_freq": (1, "episode")}, ValueError, "train_freq in episodes"),
        ({"train_freq": 0}, AssertionError, "one step"),
        ({"action_noise": VectorizedActionNoise(Ramp(), 3)}, ValueError, "is for 3 envs"),
    ],
)
def test_what_cannot_be_collected_is_refused(walks, options, error, message):
    with pytest.raises(error, match=message):
        build(ours, "TD3", walks, **options).learn(4)


class Halved:
    def predict(self, *args, **kwargs):
        actions, state = super().predict(*args, **kwargs)
        return actions / 2, state


class NoWarmUp:
    def _sample_action(self, learning_starts, action_noise=None, n_envs=1):
        return super()._sample_action(0, action_noise, n_envs)


@pytest.mark.parametrize(
    ("mixins", "noise", "reason"),
    [
        ((Halved,), Ramp(), "Custom overrides predict"),
        ((NoWarmUp,), Ramp(), "Custom overrides _sample_action"),
        ((), JointNoise(Ramp(), 4), "JointNoise draws"),
    ],
)
def test_what_workers_cannot_act_for_runs_as_in_plain_sb3(walks, mixins, noise, reason):
    def train(library, env, watcher):
        options = copy.deepcopy({**BASE, **TD3, "action_noise": noise})
        custom = type("Custom", (*mixins, library.TD3), {})
        return custom("MlpPolicy", env, seed=5, **options).learn(48, watcher)

    watchers = Watcher(), Watcher()
    with pytest.warns(UserWarning, match=reason):
        model = train(ours, walks.vec, watchers[0])
    assert_same_run(model, train(sb3, plain_env(walks), watchers[1]), *watchers)
