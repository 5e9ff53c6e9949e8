"""With concurrent_envs, a vector env gives what gymnasium's own does."""

import functools

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import mpsampler as mps
from tests.concurrent.doubles import AsyncBound, AsyncScripted, AsyncUneven, Bound, Scripted
from tests.doubles import CodedEnv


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


def test_an_async_env_needs_the_option():
    with pytest.raises(TypeError, match=r"env 1.*AsyncUneven is async.*concurrent_envs=True"):
        mps.MultiprocessingVectorEnv([CodedEnv, AsyncUneven], n_workers=1)
