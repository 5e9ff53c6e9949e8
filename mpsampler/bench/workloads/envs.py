"""The workloads' envs. Optional packages are imported only when an env is built."""

import time
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from mpsampler.bench.harness.task import Array, Env, Space
from mpsampler.envs import resolver

__all__ = [
    "PixelsEnv",
    "SleepingEnv",
    "SlowCartPole",
    "can_flatten",
    "make_env",
    "make_envpool",
    "make_native_vector",
    "make_pong",
    "make_simple_spread",
    "make_vector_pong",
]

_Step = tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]
_FLAT_SPACES = (
    gym.spaces.Box,
    gym.spaces.Discrete,
    gym.spaces.MultiBinary,
    gym.spaces.MultiDiscrete,
    gym.spaces.Text,
)


class _ConstantEnv(gym.Env[Array, Any]):
    """Returns a new copy of one observation at every step, in episodes of 128 steps."""

    def __init__(self, space: gym.spaces.Box) -> None:
        self.observation_space = space
        self.action_space = gym.spaces.Discrete(4)
        space.seed(0)
        self._observation = space.sample()
        self._step = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._step = 0
        return self._observation.copy(), {}

    def step(self, action: Any) -> _Step:
        self._step += 1
        return self._observation.copy(), 1.0, False, self._step >= 128, {}


class PixelsEnv(_ConstantEnv):
    """Atari-sized frames at almost no cost, so that moving them is all there is to measure."""

    def __init__(self) -> None:
        super().__init__(gym.spaces.Box(0, 255, (4, 84, 84), np.uint8))


class SleepingEnv(_ConstantEnv):
    """Sleeps in each step, so that a few cores can stand in for many."""

    def __init__(self, seconds: float = 0.001, info: dict[str, float] | None = None) -> None:
        super().__init__(gym.spaces.Box(-1.0, 1.0, (4,), np.float32))
        self._seconds, self._info = seconds, info or {}

    def step(self, action: Any) -> _Step:
        time.sleep(self._seconds)
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, dict(self._info)


class SlowCartPole(gym.Wrapper[Array, Any, Array, Any]):
    """CartPole whose step takes a set time, and which counts its steps."""

    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._seconds = seconds
        self.steps_taken = 0

    def step(self, action: Any) -> _Step:
        # A sleep this short overshoots by about its own length, so spin.
        deadline = time.perf_counter() + self._seconds
        result = self.env.step(action)
        self.steps_taken += 1
        while time.perf_counter() < deadline:
            pass
        return result


def can_flatten(space: Space) -> bool:
    """Whether gymnasium can make one array of its values. For a custom space it would raise."""
    if isinstance(space, gym.spaces.Dict):
        return all(map(can_flatten, space.spaces.values()))
    if isinstance(space, gym.spaces.Tuple | gym.spaces.OneOf):
        return all(map(can_flatten, space.spaces))
    return isinstance(space, _FLAT_SPACES)


def make_env(name: str) -> Env:
    """The named env, flattening an observation of a kind that the numpy MLP cannot read."""
    env: Env = resolver.make_env(name)
    if not isinstance(env.observation_space, gym.spaces.Box | gym.spaces.Discrete):
        return gym.wrappers.FlattenObservation(env)
    return env


def make_pong() -> Env:
    """Pong with the usual preprocessing: frame skip 4, grey, 84x84, four frames stacked."""
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def make_simple_spread() -> Any:
    import mpe2  # noqa: F401
    import pettingzoo

    return pettingzoo.make("parallel", "mpe/simple_spread-v4")


def make_vector_pong(n_envs: int) -> Any:
    """ALE's C++ vector env, set to do what ``make_pong`` does, on one thread."""
    return make_native_vector(
        "ale_py:ALE/Pong-v5",
        n_envs,
        num_threads=1,
        repeat_action_probability=0.25,
        reward_clipping=False,
        use_fire_reset=False,
    )


def make_native_vector(env_id: str, n_envs: int, **options: Any) -> Any:
    return gym.make_vec(env_id, n_envs, vectorization_mode="vector_entry_point", **options)


def make_envpool(env_id: str, n_envs: int, seed: int) -> Any:
    """An EnvPool for one worker, which has one core."""
    import envpool

    # EnvPool takes a signed 32-bit seed and adds each env's index to it.
    return envpool.make_gymnasium(env_id, num_envs=n_envs, num_threads=1, seed=seed % 2**30)
