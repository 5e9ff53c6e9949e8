"""MultiprocessingVecEnv, against DummyVecEnv."""

import copy
import os
import signal
from unittest.mock import Mock

import ale_py
import gymnasium
import numpy as np
import psutil
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces, wrappers
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results

import mpsampler as mps
from mpsampler.integrations.sb3 import MultiprocessingVecEnv
from tests.integrations.sb3.sb3_doubles import GoalWalk, Walk
from tests.vector.doubles import Echo

# A forked worker need not import torch again.
FORKED = {"n_workers": 2, "start_method": "fork"}


@pytest.fixture
def pair():
    """Builds our VecEnv and a DummyVecEnv in the same way."""
    built = []

    def build(source, n=3, make=make_vec_env, settings=FORKED, **options):
        ours = {"vec_env_cls": MultiprocessingVecEnv, "vec_env_kwargs": settings}
        built.extend(make(source, n, seed=0, **own, **options) for own in (ours, {}))
        return built[-2:]

    yield build
    for env in built:
        env.close()


def unshared(cls):
    """DummyVecEnv lets a reset overwrite the terminal observation of an env that reuses it."""
    return lambda: wrappers.TransformObservation(cls(), copy.deepcopy, None)


def assert_identical(ours, theirs, where=""):
    if where.endswith("['TimeLimit.truncated']"):  # SB3's is numpy's bool at some steps
        theirs = bool(theirs)
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs.keys() - {"t"}:  # a Monitor's wall-clock time
            assert_identical(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        for index, items in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(*items, f"{where}[{index}]")
    else:
        np.testing.assert_array_equal(ours, theirs, where, strict=True)


def drive(env, steps=25):
    """Everything that a seeded mix of calls returns, kept until the end to show any reuse."""
    space, seen = copy.deepcopy(env.action_space), [env.reset()]
    space.seed(0)
    for step in range(steps):
        if step == 10:
            env.seed(7)
            env.set_options([{"start": 2}, {}, {"start": -1}][: env.num_envs])
        if step in (10, 14):
            seen.append(env.reset())
        seen.append(env.step(np.stack([space.sample() for _ in range(env.num_envs)])))
        seen.append(list(env.unwrapped.reset_infos))
    return seen


def in_a_tuple():
    space = spaces.Tuple([Walk().observation_space, spaces.Discrete(7)])
    return wrappers.TransformObservation(Walk(), lambda x: (x.copy(), int(x[1])), space)


@pytest.mark.parametrize(
    "source", [unshared(Walk), unshared(GoalWalk), in_a_tuple, "FrozenLake-v1"]
)
def test_it_returns_what_a_dummy_vec_env_does(pair, source):
    ours, theirs = map(drive, pair(source))
    assert_identical(ours, theirs)


def test_sb3_s_wrappers_work_on_it(pair):
    def wrapped(env):
        env = vec_env.VecExtractDictObs(vec_env.VecTransposeImage(env), "achieved_goal")
        env = vec_env.VecNormalize(vec_env.VecFrameStack(vec_env.VecCheckNan(env), 2))
        return vec_env.VecMonitor(env)

    with pytest.warns(UserWarning, match="already wrapped with a `Monitor`"):
        assert_identical(*(drive(wrapped(env)) for env in pair(unshared(GoalWalk))))


def test_atari_in_fresh_workers(pair):
    gymnasium.register_envs(ale_py)
    envs = pair("BreakoutNoFrameskip-v4", 2, make_atari_env, {"n_workers": 1})
    assert_identical(*(drive(vec_env.VecFrameStack(env, 2), 9) for env in envs))


def legal_moves(env):
    return env.unwrapped.action_mask(env.unwrapped.s)


ON_POLICY = {"n_steps": 16, "batch_size": 24, "n_epochs": 1}


@pytest.mark.parametrize(
    ("cls", "policy", "source", "options"),
    [
        (sb3.PPO, "MlpPolicy", "CartPole-v1", ON_POLICY),
        (sb3.SAC, "MlpPolicy", unshared(Walk), {"learning_starts": 80, "buffer_size": 99}),
        (sb3_contrib.RecurrentPPO, "MlpLstmPolicy", unshared(Walk), ON_POLICY),
        (
            sb3_contrib.MaskablePPO,
            "MlpPolicy",
            lambda: ActionMasker(gymnasium.make("Taxi-v4"), legal_moves),
            ON_POLICY,
        ),
    ],
    ids=["PPO", "SAC", "recurrent", "masked"],
)
def test_a_seeded_training_ends_with_the_same_weights(pair, cls, policy, source, options):
    def train(env):
        env = env if cls is sb3_contrib.MaskablePPO else vec_env.VecNormalize(env)
        model = cls(policy, env, seed=1, policy_kwargs={"net_arch": [8]}, **options).learn(96)
        assert model._n_updates
        return model.policy.state_dict()

    torch.testing.assert_close(*map(train, pair(source)), rtol=0, atol=0)


def test_attributes_methods_and_images(pair):
    def use(env):
        env.reset()
        env.set_attr("label", "x", indices=[2, 0])
        env.envs[1].unwrapped.gravity = 1.0
        with pytest.raises(AttributeError, match="label"):
            env.get_attr("label")
        return [
            env.get_attr("label", [-1, 0]),
            env.get_attr("gravity"),
            env.env_method("get_wrapper_attr", name="gravity", indices=1),
            [env.has_attr(name) for name in ("label", "gravity", "step")],
            [env.env_is_wrapped(cls, 0) for cls in (Monitor, wrappers.ClipAction)],
            env.render(),
            env.metadata["render_fps"],
        ]

    assert_identical(*map(use, pair("CartPole-v1")))


def test_monitor_files_are_complete_and_workers_gone_after_close(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    options = {"vec_env_cls": MultiprocessingVecEnv, "vec_env_kwargs": FORKED}
    env = make_vec_env(Walk, 3, seed=0, monitor_dir=str(tmp_path), **options)
    ended = sum(step[2].sum() for step in drive(env, 9)[1::2])
    env.close()
    assert len(load_results(str(tmp_path))) == ended > 0
    assert set(psutil.Process().children(recursive=True)) <= before


class Fragile(Walk):
    def step(self, action):
        if self.bonus == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.bonus == 2:
            raise RuntimeError("broken on purpose")
        return super().step(action)


def test_a_dead_worker_s_episodes_are_truncated_and_an_error_names_its_env(pair):
    env, _ = pair(Fragile, 4)
    first, actions = env.reset(), np.zeros((4, 2), np.float32)
    env.envs[3].unwrapped.bonus = 1
    observations, rewards, dones, infos = env.step(actions)
    assert [bool(info.get("worker_restarted")) for info in infos] == [False, False, True, True]
    for row in 2, 3:
        assert dones[row] and infos[row]["TimeLimit.truncated"] and rewards[row] == 0
        np.testing.assert_array_equal(infos[row]["terminal_observation"], first[row])
        assert observations[row, 1] == 0 and observations[row, 2] != first[row, 2]
    env.envs[3].unwrapped.bonus = 2
    with pytest.raises(mps.WorkerError, match=r"env 3.*broken on purpose"):
        env.step(actions)
    env.envs[3].unwrapped.bonus = 0
    assert env.step(actions)[3][3]["episode_interrupted"]


def test_workers_do_not_import_torch_for_it():
    env = MultiprocessingVecEnv([lambda: gymnasium.make("CartPole-v1")], n_workers=1)
    try:
        env.reset()
        env.step(np.zeros(1, int))
        assert env.has_attr("gravity") and env.env_is_wrapped(wrappers.TimeLimit) == [True]
        env.set_attr("loaded", lambda name: name in __import__("sys").modules)
        assert env.env_method("loaded", "torch") == [False]
    finally:
        env.close()


def test_calls_between_the_halves_of_a_step(pair):
    def use(env):
        env.reset()
        env.step_async(np.zeros(3, int))
        return env.get_attr("gravity"), env.step_wait()

    ours, theirs = pair("CartPole-v1")
    assert_identical(use(ours), use(theirs))
    with pytest.raises(mps.SamplerError, match="step_async first"):
        ours.step_wait()
    with pytest.raises(ValueError, match="2 actions for 3 envs"):
        ours.step(np.zeros(2, int))
    ours.step_async(np.zeros(3, int))
    _, _, dones, infos = ours.step(np.zeros(3, int))  # as after an interrupt between the halves
    assert dones.all() and all(info["episode_interrupted"] for info in infos)
    ours.seed(3), theirs.seed(3)
    assert_identical(drive(ours, 9), drive(theirs, 9))
    ours.close()
    with pytest.raises(mps.SamplerError, match="closed"):
        ours.reset()


def test_a_step_that_is_interrupted_on_its_way_out_is_not_skipped(pair, monkeypatch):
    ours, _ = pair("CartPole-v1")
    first, actions = ours.reset(), np.zeros(3, int)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ours, "_as_step", Mock(side_effect=KeyboardInterrupt))
        ours.step(actions)
    _, _, dones, infos = ours.step(actions)
    assert dones.all() and all(info["episode_interrupted"] for info in infos)
    assert_identical(np.stack([info["terminal_observation"] for info in infos]), first)


def test_rows_of_a_tensor_go_as_arrays_and_a_closed_env_says_so(request):
    make = lambda: Echo(spaces.Box(-1, 1, (2,)))  # noqa: E731
    envs = MultiprocessingVecEnv([make] * 2, **FORKED)
    request.addfinalizer(envs.close)
    envs.reset()
    infos = envs.step(list(torch.zeros(2, 2)))[3]  # each row would take the whole storage along
    assert infos[0]["action"] == repr(np.zeros(2, np.float32))
    envs.close()
    with pytest.raises(mps.SamplerError, match="closed"):
        envs.step_wait()
