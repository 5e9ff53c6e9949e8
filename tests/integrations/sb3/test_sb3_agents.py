"""SB3's vector env with a row for each agent or sub-env."""

import functools

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from mpsampler.integrations.sb3 import MultiprocessingVecEnv
from tests import games
from tests.vector.agent_doubles import PlainLoop, Visitors
from tests.vector.doubles import SPACES, Echo, assert_same


def test_agents_give_what_a_plain_loop_gives(request):
    envs = MultiprocessingVecEnv([Visitors] * 2, n_workers=2)
    request.addfinalizer(envs.close)
    loops = [PlainLoop(Visitors(), same_step=True) for _ in range(2)]
    envs.seed(3)
    envs.set_options({"n": 1})
    rows = [row for i, loop in enumerate(loops) for row in loop.reset(seed=3 + i).values()]
    assert_same(envs.reset(), np.stack([row[0] for row in rows]))
    assert_same(envs.reset_infos, [row[4] for row in rows])
    assert envs.get_attr("options", [5, 0]) == [{"n": 1}] * 2 and not envs.has_attr("nothing")
    for actions in np.random.default_rng(0).integers(3, size=(40, 2, 3)):
        by_env = [dict(zip(Visitors.possible_agents, own, strict=True)) for own in actions]
        rows = [row for own in map(PlainLoop.step, loops, by_env) for row in own.values()]
        step = envs.step(actions.ravel())
        for index, (observation, reward, terminated, truncated, info) in enumerate(rows):
            if done := terminated or truncated:
                first, info = info, info.pop("final_info")
                info["terminal_observation"] = first.pop("final_obs")
                assert_same(envs.reset_infos[index], first)
            info["TimeLimit.truncated"] = truncated and not terminated
            expected = [observation, np.float32(reward), np.bool_(done), info]
            assert_same([part[index] for part in step], expected)


def test_vector_envs_give_what_dummy_vec_env_gives(request):
    make = functools.partial(Echo, SPACES["box"])
    inner = functools.partial(SyncVectorEnv, [make] * 2, autoreset_mode="SameStep")
    ours, theirs = MultiprocessingVecEnv([inner] * 2, n_workers=1), DummyVecEnv([make] * 4)
    request.addfinalizer(ours.close)
    for envs in ours, theirs:
        envs.seed(0)
        envs.set_attr("level", 7, indices=[1, 2])
    assert_same(ours.reset(), theirs.reset())
    assert ours.get_attr("level") == [0, 7, 7, 0]
    for actions in np.random.default_rng(0).random((20, 4, 2, 3)):
        (*arrays, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        assert_same(arrays, expected)
        for key in "terminal_observation", "TimeLimit.truncated", "action", "x":
            np.testing.assert_equal([i.get(key) for i in infos], [i.get(key) for i in their_infos])


@pytest.mark.slow
def test_ppo_trains_one_policy_for_all_agents(request):
    envs = VecMonitor(MultiprocessingVecEnv([games.simple_spread] * 2, n_workers=2))
    request.addfinalizer(envs.close)
    model = PPO("MlpPolicy", envs, n_steps=14, batch_size=42, n_epochs=1, seed=0).learn(84)
    assert [episode["l"] for episode in model.ep_info_buffer] == [7] * 12


def test_a_death_ends_each_agents_episode_as_a_time_limit_would(request, tmp_path):
    envs = MultiprocessingVecEnv([functools.partial(Visitors, churn=0, cue=tmp_path / "cue")])
    request.addfinalizer(envs.close)
    envs.reset()
    last = envs.step(np.zeros(3, int))[0]
    (tmp_path / "cue").write_text("kill")
    observations, rewards, dones, infos = envs.step(np.zeros(3, int))
    assert dones.all() and not rewards.any() and not observations[:, 0].any()
    assert_same(np.stack([info.pop("terminal_observation") for info in infos]), last)
    assert infos == [{"worker_restarted": True, "present": True, "TimeLimit.truncated": True}] * 3
