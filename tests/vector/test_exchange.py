"""Steps as turns of the exchange: in shared memory, by letter, and with either side asleep."""

import functools
import os
import signal
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mpsampler as mps
from mpsampler.ipc.waiting import ORDERED
from mpsampler.pool import supervisor
from tests.doubles import STEP, CodedEnv
from tests.vector.doubles import SPACES, Echo, assert_same


@pytest.fixture(params=sorted({ORDERED, False}), ids=lambda ordered: f"ordered={ordered}")
def make(request, closing, monkeypatch):
    """A vector env and an oracle, both reset."""
    monkeypatch.setattr(supervisor, "ORDERED", request.param)

    def make(make_env, **options):
        envs = closing(mps.MultiprocessingVectorEnv([make_env] * 3, n_workers=2, **options))
        oracle = SyncVectorEnv([make_env] * 3, **options)
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
        return envs, oracle

    return make


def messages(envs):
    return envs._workers.pool.backend.meter.messages


class Numeric(Echo):
    """Its infos are numbers and arrays, among them its action."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"level": 3}

    def step(self, action):
        *rest, info = super().step(action)
        return *rest, {"x": info["x"], "action": action.astype(float), "code": action.dtype.num}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_steps_need_no_message_and_keep_each_dtype(make, mode):
    envs, oracle = make(functools.partial(Numeric, SPACES["box"]), autoreset_mode=mode)
    rng = np.random.default_rng(0)
    for _ in range(2):  # the first round tells the caller of each layout
        before = messages(envs)
        for code in rng.choice(list("?bhilqBHILQefd"), 50):
            actions = rng.uniform(0, 2, (3, 2, 3)).astype(code)
            assert_same(envs.step(actions), oracle.step(actions))
    assert messages(envs) - before == (0 if supervisor.ORDERED else 200)
    swapped = actions.astype(">f4")
    assert_same(envs.step(swapped), oracle.step(swapped))


class Moody(CodedEnv):
    """Its action says what else happens in a step."""

    def __init__(self):
        super().__init__(99, 99)
        self.action_space = spaces.Discrete(6)

    def step(self, action):
        if action == 1:
            raise KeyError("asked for")
        if action == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.005 * (action == 5))
        *rest, info = super().step(action)
        more = {3: {"wide": np.ones(1000)}, 4: {"huge": np.ones(9000)}}
        return *rest, info | more.get(action, {})


@pytest.mark.parametrize("action", [3, 4])
def test_a_result_that_does_not_fit_comes_whole_and_its_step_is_taken_once(make, action):
    envs, oracle = make(Moody)
    for actions in np.array([[0, action, 0], [0, 0, 0], [action] * 3, [0, 0, 0]]):
        assert_same(envs.step(actions), oracle.step(actions))


def test_whoever_has_gone_to_sleep_is_woken(make, monkeypatch):
    envs, oracle = make(Moody)
    monkeypatch.setattr(envs._workers.pool, "_poll_seconds", 600)  # so a missed bell is a hang
    for actions in np.random.default_rng(0).choice([0, 5], (40, 3)):
        time.sleep(0.005 * (actions[0] == 0))
        assert_same(envs.step(actions), oracle.step(actions))


def test_other_calls_come_between_steps(make):
    envs, oracle = make(functools.partial(Echo, SPACES["discrete"]))
    for level in range(20):
        for own in envs, oracle:
            own.set_attr("level", level)
        for actions in np.full((level % 4, 3), level % 3):
            assert_same(envs.step(actions), oracle.step(actions))
        assert envs.get_attr("steps") == oracle.get_attr("steps")
        with pytest.raises(AttributeError, match=r"env 0.*typo"):
            envs.get_attr("typo")


def test_an_error_names_its_env_keeps_its_type_and_is_raised_once(make):
    envs, _ = make(Moody)
    last = envs.step(np.zeros(3, int))[0]
    with pytest.raises(KeyError, match="env 1, in step: KeyError") as caught:
        envs.step(np.array([0, 1, 0]))
    assert isinstance(caught.value, mps.WorkerError) and caught.value.worker == 0
    assert 'raise KeyError("asked for")' in str(caught.value)
    observations, _, _, truncated, info = envs.step(np.zeros(3, int))
    assert (observations == last).all() and truncated.all() and info["episode_interrupted"].all()
    assert [envs.step(np.zeros(3, int))[0][0, STEP] for _ in range(3)] == [0, 1, 2]


def test_a_death_truncates_and_the_next_worker_goes_on(make):
    envs, _ = make(Moody)
    last = envs.step(np.zeros(3, int))[0]
    observations, _, _, truncated, info = envs.step(np.array([0, 2, 0]))
    assert (observations[:2] == last[:2]).all() and observations[2, STEP] == 2
    assert truncated.tolist() == info["worker_restarted"].tolist() == [True, True, False]
    assert [envs.step(np.zeros(3, int))[0][0, STEP] for _ in range(5)] == [0, 1, 2, 3, 4]


def test_an_env_that_crashes_in_every_step_is_given_up(make):
    envs, _ = make(Moody)
    for _ in range(5):  # a step that works in between starts the count anew
        for action in 2, 0, 0:
            envs.step(np.array([0, 0, action]))
    with pytest.raises(mps.WorkerError, match="Failure 4 in a row"):
        for _ in range(8):
            envs.step(np.array([0, 0, 2]))
    assert envs.restarts == 8


def test_a_second_thread_waits_its_turn(make):
    envs, oracle = make(Moody)
    stop, seen = threading.Event(), []

    def look():
        while not stop.wait(0.001):
            seen.append(envs.get_attr("longest"))

    thread = threading.Thread(target=look)
    thread.start()
    try:
        while len(seen) < 20:
            assert_same(envs.step(np.zeros(3, int)), oracle.step(np.zeros(3, int)))
    finally:
        stop.set()
        thread.join()
    assert set(seen) == {(99,) * 3}
