"""With concurrent_envs, a vector env gives what gymnasium's own does."""

import functools
import sys
import threading

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mpsampler as mps
from tests.concurrent.doubles import AsyncBound, AsyncScripted, AsyncUneven, Bound, Scripted
from tests.doubles import CodedEnv
from tests.failures.helpers import wait_until


@pytest.mark.parametrize("mode", AutoresetMode)
def test_steps_match_gymnasiums(closing, mode):
    options = {"n_workers": 2, "concurrent_envs": True, "autoreset_mode": mode}
    ours = closing(mps.MultiprocessingVectorEnv([Bound, AsyncBound] * 3, **options))
    theirs = SyncVectorEnv([CodedEnv] * 6, autoreset_mode=mode)
    assert data_equivalence(ours.reset(seed=5), theirs.reset(seed=5), exact=True)
    for actions in np.random.default_rng(0).integers(1000, size=(30, 6)):
        found, expected = ours.step(actions), theirs.step(actions)
        assert data_equivalence(found, expected, exact=True)
        if mode is AutoresetMode.DISABLED and (ended := found[2] | found[3]).any():
            found, expected = (own.reset(options={"reset_mask": ended}) for own in (ours, theirs))
            assert data_equivalence(found, expected, exact=True)
    assert ours.envs[0].level > 0 and ours.envs[1].check() > 0


@pytest.mark.parametrize("env", [Scripted, AsyncScripted])
def test_steps_and_resets_wait_side_by_side(closing, env):
    """Each move lasts until all envs have begun theirs. Their episodes end at different times."""
    needs = {move: [f"{name}-{move}" for name in "abc"] for move in range(7)}
    envs = [functools.partial(env, name, needs, length) for length, name in enumerate("abc", 1)]
    vector = closing(mps.MultiprocessingVectorEnv(envs, n_workers=1, concurrent_envs=True))
    vector.reset()
    for _ in range(6):
        observations, *_ = vector.step(np.zeros(3, int))
    assert observations[:, 1:3].tolist() == [[3, 0], [2, 0], [1, 2]]


class SharesItsResults(CodedEnv):
    """The first env's step lasts until the second's is over, and then writes to the same arrays."""

    observation, info, over = np.zeros(5), {"tokens": []}, None

    def reset(self, **kwargs):
        SharesItsResults.over = threading.Event()
        return super().reset(**kwargs)

    def step(self, action):
        if action == 1:
            assert self.over.wait(30)
            wait_until(lambda: sys._current_frames()[self.other].f_code.co_name == "_serve")
        self.observation[:], self.info["tokens"][:] = action, [int(action)]
        if action == 2:
            SharesItsResults.other = threading.get_ident()
            self.over.set()
        return self.observation, 0.0, False, False, self.info


def test_a_result_is_copied_before_it_waits_to_be_taken(closing):
    envs = [SharesItsResults] * 2
    vector = closing(mps.MultiprocessingVectorEnv(envs, n_workers=1, concurrent_envs=True))
    vector.reset()
    observations, *_, infos = vector.step(np.array([1, 2]))
    assert observations.tolist() == [[1] * 5, [2] * 5]
    assert [list(own) for own in infos["tokens"]] == [[1], [2]]


def test_an_async_env_needs_the_option():
    with pytest.raises(TypeError, match=r"env 1.*AsyncUneven is async.*concurrent_envs=True"):
        mps.MultiprocessingVectorEnv([CodedEnv, AsyncUneven], n_workers=1)
