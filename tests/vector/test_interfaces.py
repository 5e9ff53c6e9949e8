"""What users of gymnasium's vector envs and of EnvPool expect, beyond reset and step."""

import functools
import multiprocessing
import time

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests.doubles import STEP, CodedEnv
from tests.vector.doubles import SPACES, Echo, assert_same


def test_make_vec_takes_gymnasiums_arguments_by_position(closing):
    wrappers = [gym.wrappers.TimeAwareObservation]
    arguments = "CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, wrappers
    ours, theirs = closing(mps.make_vec(*arguments, n_workers=1)), gym.make_vec(*arguments)
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))
    for _ in range(15):
        assert_same(ours.step(np.ones(2, int)), theirs.step(np.ones(2, int)))


def test_each_env_can_get_its_own_options_arguments_and_attributes(closing):
    env_fns = [functools.partial(Echo, SPACES["box"])] * 3
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=2))
    envs.envs[2].level = 4
    _, infos = envs.reset(options=[{"a": 1}, None, {}])
    assert infos["options"].tolist() == ["{'a': 1}", "None", "{}"]
    assert infos["level"].tolist() == [0, 0, 4] == [env.unwrapped.level for env in envs.envs]
    assert envs.call_each("add", [1, (2, 3), (4,)]) == (1, 5, 4) and envs.envs[1].add(1, b=2) == 3
    with pytest.raises(ValueError, match="2 arguments of 'add' for 3 envs"):
        envs.call_each("add", [1, 2])
    with pytest.raises(ValueError, match="1 dicts of options for 3 envs"):
        envs.reset(options=[{}])
    with pytest.raises(TypeError, match="env 1") as caught:
        envs.call_each("add", [1, "text", 3])
    assert isinstance(caught.value, mps.WorkerError) and not hasattr(envs.envs[0], "nothing")


class Gated(CodedEnv):
    def __init__(self, gate):
        super().__init__(99, 99)
        self.gate = gate

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.01)
        return super().step(action)


def test_recv_can_time_out_and_step_takes_env_id(closing, tmp_path):
    env_fns = [functools.partial(Gated, tmp_path / "open")] * 2
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1, batch_size=1))
    envs.async_reset()
    assert [envs.recv()[4]["env_id"].tolist() for _ in range(2)] == [[0], [1]]
    envs.send(np.zeros(1, int), env_id=[1])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(timeout=0.02)
    (tmp_path / "open").touch()
    assert envs.recv(timeout=60)[0][0, STEP] == 1
    observations, *_, infos = envs.step(np.zeros(1, int), env_id=np.array([1]))
    assert observations[0, STEP] == 2 and infos["env_id"].tolist() == [1]
