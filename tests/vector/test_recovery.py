"""A vector env whose workers die, hang or raise, or whose caller is interrupted."""

import functools
import inspect
import itertools
import os
import signal
import sys
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from gymnasium.error import NoAsyncCallError
from gymnasium.vector import AutoresetMode

import mpsampler as mps
from mpsampler.vector.infos import InfoReader
from tests.doubles import EPISODE, STEP, TAG, CodedEnv
from tests.failures.helpers import Cued, alarm, alive, cue, start_script, wait_until
from tests.vector.doubles import SPACES, Echo, assert_same

LONG = {"shortest": 99, "longest": 99}


@pytest.mark.parametrize(
    ("mode", "mishap"), [*((mode, "kill") for mode in AutoresetMode), ("NextStep", "gil")]
)
def test_rebuilt_worker_truncates_its_envs(closing, tmp_path, mode, mishap):
    healthy = functools.partial(Cued, tmp_path / "no cues", "kill", **LONG)
    env_fns = [healthy] * 3 + [functools.partial(Cued, tmp_path, mishap, **LONG)]
    (tmp_path / "no cues").mkdir()
    timeout = 1.5 if mishap == "gil" else None
    envs = closing(
        mps.MultiprocessingVectorEnv(
            env_fns, autoreset_mode=mode, n_workers=2, step_timeout=timeout
        )
    )
    envs.reset(seed=0)
    envs.set_attr("task", [1, 2, 3, 4])
    for _ in range(4):
        last = envs.step(np.zeros(4, int))[0]
    given, last[:] = last.copy(), -1  # the caller's to change
    cue(tmp_path)  # env 3 fails after env 2, in the same worker, has written its next step
    observations, rewards, terminated, truncated, info = envs.step(np.zeros(4, int))
    assert rewards.tolist() == [5, 5, 0, 0] and not terminated.any() and envs.restarts == 1
    assert truncated.tolist() == [False, False, True, True]
    if mode is AutoresetMode.SAME_STEP:
        assert (np.stack(info["final_obs"][2:]) == given[2:]).all()
    else:
        assert (observations[2:] == given[2:]).all()
    assert info["worker_restarted"].tolist() == truncated.tolist()
    if mode is AutoresetMode.DISABLED:
        observations, info = envs.reset(options={"reset_mask": truncated})
    elif mode is not AutoresetMode.SAME_STEP:
        observations, _, _, _, info = envs.step(np.zeros(4, int))
    assert observations[2:, STEP].tolist() == [0, 0] and info["task"][2:].tolist() == [3, 4]
    assert observations[0, STEP] >= 5 and not set(observations[2:, TAG]) & set(given[:, TAG])


def test_death_between_calls_ends_no_episode_twice(closing):
    env_fns = [functools.partial(CodedEnv, 1, 1), functools.partial(CodedEnv, 9, 9)]
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1))
    envs.reset(seed=0)
    assert envs.step([0, 0])[2].tolist() == [True, False]
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    assert envs.get_attr("shortest") == (1, 9)
    observations, _, _, truncated, info = envs.step([0, 0])
    assert observations[:, STEP].tolist() == [0, 1] and truncated.tolist() == [False, True]
    assert info["worker_restarted"].all()


class Picky(CodedEnv):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation[: 4 if action == 1 else 5], np.nan if action == 2 else reward, *rest


def test_error_names_the_env_and_no_step_goes_missing_unmarked(closing):
    env_fns = [functools.partial(Picky, **LONG)] * 4
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=2, check_finite=True))
    for action, words in (1, r"env 3, in step: observation has shape \(4,\)"), (2, "env 3.*nan"):
        first, _ = envs.reset()
        with pytest.raises(mps.WorkerError, match=words):
            envs.step([0, 0, 0, action])
        observations, _, _, truncated, info = envs.step([0] * 4)
        assert (observations == first).all() and truncated.all()
        assert info["episode_interrupted"].all() and envs.restarts == 0


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_interrupts_leave_no_gap_inside_an_episode(closing, mode):
    class Interrupt(Exception):
        pass

    def handler(_, frame):
        while frame and frame.f_code.co_name != "finish":
            frame = frame.f_back
        if frame:  # outside that, the step may already be the caller's
            raise Interrupt

    envs = closing(mps.MultiprocessingVectorEnv([CodedEnv] * 4, autoreset_mode=mode, n_workers=2))
    before, ended, interrupts = envs.reset(seed=0)[0], np.zeros(4, bool), 0
    rng = np.random.default_rng(0)
    while interrupts < 40:
        try:
            with alarm(rng.uniform(1e-5, 1e-3), handler):
                after, _, terminated, truncated, info = envs.step(np.zeros(4, int))
        except Interrupt:
            interrupts += 1
            continue
        done = terminated | truncated
        starts = done if mode is AutoresetMode.SAME_STEP else ended
        lost = info.get("episode_interrupted", np.zeros(4, bool)) & ~starts
        assert (after[starts, STEP] == 0).all() and done[lost].all()
        assert (after[~starts, STEP] == before[~starts, STEP] + ~lost[~starts]).all()
        assert (after[~starts, EPISODE] == before[~starts, EPISODE]).all()
        before, ended = after, done


@pytest.mark.parametrize("space", ["box", "text"])
def test_a_step_that_is_interrupted_on_its_way_out_is_not_skipped(closing, monkeypatch, space):
    env_fns = [functools.partial(Echo, SPACES[space])] * 6
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1))
    for seed in range(4):  # in some, the lost step ends an episode
        first, actions = envs.reset(seed=10 * seed)[0], envs.action_space.sample()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(InfoReader, "batched", Mock(side_effect=KeyboardInterrupt))
            envs.step(actions)
        observations, _, _, truncated, info = envs.step(actions)
        assert truncated.all() and info["episode_interrupted"].all()
        assert_same(observations, first)


def test_nothing_is_left_after_kill_and_no_main_guard_is_needed():
    script = start_script("""
        import time, mpsampler as mps
        envs = mps.make_vec("CartPole-v1", 4, n_workers=2)
        print(envs.reset()[0].shape)
        time.sleep(600)
    """)
    assert script.stdout.readline() == "(4, 4)\n"
    family = psutil.Process(script.pid).children(recursive=True)
    script.kill()
    script.communicate()
    wait_until(lambda: not alive(family))
    assert len(family) == 5  # the fork server, and a keeper for each worker


def interrupted_at(count, function, *args, **kwargs):
    """Call it, with an interrupt as it enters its ``count``-th function. True if it got one."""

    def profile(frame, event, _):
        nonlocal count
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # one that is being dropped swallows it
            return
        if event == "call" and frame.f_globals.get("__name__", "").startswith("mpsampler.vector"):
            count -= 1
            if count == 0:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function(*args, **kwargs)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_a_reset_that_is_interrupted_anywhere_can_be_repeated(closing):
    envs = closing(mps.MultiprocessingVectorEnv([functools.partial(Echo, SPACES["box"])] * 2))
    expected, count = envs.reset(seed=0), 1
    while interrupted_at(count, envs.reset, seed=1):
        assert_same(envs.reset(seed=0), expected)
        count += 1
    assert count > 10


@pytest.mark.parametrize("has_stepped", [False, True])
def test_recv_goes_on_after_an_interrupt_anywhere(closing, has_stepped):
    env_fns = [functools.partial(CodedEnv, **LONG)] * 3
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=2, batch_size=1))
    for count in itertools.count(1):
        envs.async_reset(seed=5)
        if has_stepped:
            started = [envs.recv()[4]["env_id"][0] for _ in range(3)][:2]
            envs.send([0, 0], started)
        else:
            started = [0, 1, 2]
        if not interrupted_at(count, envs.recv):
            break
        assert envs.np_random_seed  # a call in between changes nothing
        with pytest.raises(ValueError, match="recv has not returned"):
            envs.send([0], started[:1])
        steps = [envs.recv(10) for _ in started]
        assert sorted(info["env_id"][0] for *_, info in steps) == sorted(started)
        for observations, _, _, truncated, info in steps:
            assert truncated[0] == ("episode_interrupted" in info) <= has_stepped
            assert observations[0, STEP] == (has_stepped and not truncated[0])
        assert envs.np_random_seed == (5, 6, 7)
        with pytest.raises(NoAsyncCallError, match="only 0 have been started"):
            envs.recv()
    assert count > 5


def test_a_neighbours_steps_do_not_excuse_an_env_that_crashes_in_each_of_its_own(closing):
    class Crashes(CodedEnv):
        def step(self, action):
            os._exit(1)

    env_fns = [Crashes, functools.partial(CodedEnv, **LONG)]
    envs = closing(mps.MultiprocessingVectorEnv(env_fns, n_workers=1, batch_size=1, max_restarts=1))
    envs.async_reset()
    envs.recv(), envs.recv()
    with pytest.raises(mps.WorkerError, match="Failure 2 in a row"):
        for env in [1, 1, 1, 0] * 5:
            envs.step([0], env_id=[env])
