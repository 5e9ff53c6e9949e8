"""Building, saving, loading and closing models, and the VecEnv that they hold."""

import json
import subprocess
import sys

import gymnasium
import numpy as np
import psutil
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import callbacks
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import mpsampler as mps
from mpsampler.integrations import sb3 as ours
from tests.integrations.sb3.sb3_doubles import SMALL, Walk, Watcher, assert_same, plain_env

PLAIN_SB3 = """
import json, sys, warnings
sys.modules["mpsampler"] = None
import numpy as np, stable_baselines3 as sb3
warnings.simplefilter("error")  # SB3 only warns of an attribute that it cannot unpickle
actions = {}
for name in sys.argv[1:]:
    model = getattr(sb3, name).load(name)
    observation = np.ones(model.observation_space.shape)
    actions[name] = model.predict(observation, deterministic=True)[0].tolist()
print(json.dumps(actions))
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_models_saved_during_a_rollout_load_without_mpsampler(walks, poles):
    expected = {}

    def save(model):
        name, observation = type(model).__name__, np.ones(model.observation_space.shape)
        model.save(name)
        expected[name] = model.predict(observation, deterministic=True)[0].tolist()
        return False

    for cls in ours.PPO, ours.A2C, ours.SAC, ours.TD3, ours.DQN:
        options = {"n_steps": 16} if cls in (ours.PPO, ours.A2C) else {"buffer_size": 200}
        env = (poles if cls is ours.DQN else walks).vec
        model = cls("MlpPolicy", env, policy_kwargs=dict(SMALL), seed=0, **options)
        model.learn(1000, Watcher({30: save}))
    result = python(PLAIN_SB3, *expected)
    assert result.returncode == 0, result.stderr
    assert len(expected) == 5
    assert_same(json.loads(result.stdout), expected)


def test_missing_extra_names_its_install_command():
    hide = "import sys; sys.modules['stable_baselines3'] = None"
    assert 'pip install ".[sb3]"' in python(f"{hide}; import mpsampler.integrations.sb3").stderr


@pytest.mark.slow
def test_plain_model_goes_on_in_workers_that_set_env_replaces_and_close_stops():
    sb3.A2C("MlpPolicy", "CartPole-v1", seed=0).learn(5).save("plain")
    with ours.A2C.load("plain", "CartPole-v1", n_workers=1, n_envs=3) as model:
        assert model.learn(15, reset_num_timesteps=False).num_timesteps == 20
        (old,) = model.get_env().sampler.worker_pids
        with pytest.raises(ValueError, match="the model's 3 envs"):
            model.set_env("CartPole-v1", n_workers=2)
        model.set_env(gymnasium.make("CartPole-v1", max_episode_steps=2))
        assert not psutil.pid_exists(old)
        assert [info["l"] for info in model.learn(15).ep_info_buffer] == [2] * 6
        assert len(np.unique(model.rollout_buffer.observations, axis=0)) == 15
        (new,) = model.get_env().sampler.worker_pids
    assert not psutil.pid_exists(new)
    model.save("closed")
    assert ours.A2C.load("closed").get_env() is None
    with pytest.raises(mps.SamplerError, match="closed"):
        model.learn(1)


@pytest.mark.slow
def test_failed_constructor_leaves_no_worker():
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(AssertionError, match="only supports") as kept:
        ours.SAC("MlpPolicy", "CartPole-v1", n_workers=1)
    assert set(psutil.Process().children(recursive=True)) <= before, kept


@pytest.mark.slow
def test_factory_of_a_vector_env_is_refused():
    with pytest.raises(mps.WorkerError, match=r"CartPoleVectorEnv.*single gymnasium\.Env"):
        ours.PPO("MlpPolicy", lambda: gymnasium.make_vec("CartPole-v1"), n_workers=1)


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        (DummyVecEnv([Walk]), {"n_workers": 2}, TypeError, "need an env id or a factory"),
        (gymnasium.vector.SyncVectorEnv([Walk]), {}, TypeError, "SyncVectorEnv is not"),
        (None, {"n_envs": 2}, TypeError, "need an env id or a factory"),
        (Walk, {"n_envs": 0}, ValueError, "n_envs must be at least 1"),
        (Walk, {"n_worker": 2}, TypeError, "n_worker"),
        ("Nowhere-v0", {}, ValueError, "Unknown env id"),
    ],
)
def test_bad_arguments_are_named(env, options, error, message):
    with pytest.raises(error, match=message):
        ours.PPO("MlpPolicy", env, **options)


def test_env_can_be_stepped_by_hand_like_a_dummy_vec_env(walks):
    def drive(env):
        env.seed(4)
        env.set_options({"start": 2})
        seen = [env.reset()]
        for step in range(9):
            seen.append((*env.step(np.full((4, 2), step / 9, np.float32)), list(env.reset_infos)))
            for info in seen[-1][3]:
                info.get("episode", {}).pop("t", None)
        return seen

    assert_same(drive(walks.vec), drive(plain_env(walks)))


def test_attributes_and_methods_reach_the_chosen_envs(walks):
    env = walks.vec
    env.set_attr("bonus", 5.0, indices=[2, -1])
    try:
        assert env.get_attr("bonus") == [0, 0, 5, 5]
        assert env.env_method("get_wrapper_attr", name="bonus", indices=[3, 0]) == [5, 0]
        env.reset()
        assert env.step(np.zeros((4, 2), np.float32))[1].tolist() == [0, 0, 5, 5]
    finally:
        env.set_attr("bonus", 0.0)
    env.envs[1].unwrapped.bonus = 2.0
    assert [each.get_wrapper_attr("bonus") for each in env.envs] == [0, 2, 0, 0]
    env.envs[1].env.bonus -= 2.0
    assert env.envs[1].unwrapped.bonus == 0 and not hasattr(env.envs[1], "malus")
    assert env.env_is_wrapped(Monitor, 1) == [True]
    assert env.has_attr("bonus") and not env.has_attr("malus")
    with pytest.raises(AttributeError, match="malus"):
        env.get_attr("malus")


def test_sb3_s_callbacks_and_logger_work(walks, tmp_path):
    model = ours.A2C("MlpPolicy", walks.vec, seed=0)
    model.set_logger(configure(str(tmp_path), ["json"]))
    evaluation = callbacks.EvalCallback(walks.vec, eval_freq=7, n_eval_episodes=4, verbose=0)
    stop = callbacks.StopTrainingOnMaxEpisodes(4)
    checkpoints = callbacks.CheckpointCallback(8, str(tmp_path))
    model.learn(10_000, [evaluation, stop, checkpoints], log_interval=1)
    assert 16 <= stop.n_episodes < 20
    assert np.isfinite(evaluation.best_mean_reward)
    assert sb3.A2C.load(tmp_path / "rl_model_32_steps").num_timesteps == 32
    logged = (tmp_path / "progress.json").read_text()
    assert all(f"rollout/{key}" in logged for key in ("ep_rew_mean", "ep_len_mean", "success_rate"))


def test_evaluation_on_the_training_env_leaves_the_buffer_true(walks):
    def evaluate(model):
        evaluate_policy(model, model.get_env(), 4)

    model = ours.TD3("MlpPolicy", walks.vec, buffer_size=48, train_freq=4, seed=0)
    buffer = model.learn(48, Watcher({2: evaluate})).replay_buffer
    jumps = (buffer.observations[1:] != buffer.next_observations[:-1]).any(axis=2)
    np.testing.assert_array_equal(buffer.dones[:-1], jumps)
    assert jumps[3].all()


def test_compiled_policy_is_collected_with(walks):
    model = ours.A2C("MlpPolicy", walks.vec, seed=0)
    model.policy = torch.compile(model.policy, backend="eager")
    assert model.learn(40).num_timesteps == 40
