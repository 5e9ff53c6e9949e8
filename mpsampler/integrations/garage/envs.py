"""A garage env behind gymnasium's interface."""

import reprlib
from typing import Any

import garage
import gym
import numpy as np
from gymnasium import Space, spaces

from mpsampler.integrations.garage.seeding import find_seedables
from mpsampler.seeding.generators import seed_generators

_TERMINAL, _TIMEOUT = garage.StepType.TERMINAL, garage.StepType.TIMEOUT
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class AdaptedEnv:
    """Steps a garage env for the core's workers. Pickled samplers refer to this class by name."""

    def __init__(self, env: Any = None) -> None:
        self.env: Any = None
        if env is not None:
            self._hold(env, getattr(env, "spec", None))

    def set_task(self, update: Any) -> None:
        """Apply one of garage's ``EnvUpdate`` objects, which may change the env or replace it."""
        env = update(self.env)
        self._hold(env, getattr(env, "spec", None))

    def _hold(self, env: Any, spec: Any) -> None:
        if not isinstance(spec, garage.EnvSpec):
            raise TypeError(
                f"{reprlib.repr(env)} has no garage.EnvSpec as its spec. An env update must "
                "return a garage Environment; garage.envs.GymEnv makes one from a gym env."
            )
        self.env, self._spec = env, spec
        self._seedables: list[Any] | None = None
        self.action_space = _to_gymnasium(spec.action_space)
        self.observation_space = _to_gymnasium(spec.observation_space)
        # The core sends this space to the parent whenever envs change, and the spec rides along.
        vars(self.observation_space)["garage_spec"] = spec
        self._shape = self.observation_space.shape or ()
        self._single_precision = self.observation_space.dtype == _FLOAT32

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[Any, Any]]:
        if seed is not None:
            if self._seedables is None:
                self._seedables = find_seedables(self.env)
            seed_generators(self._seedables, seed)
        observation, episode_info = self.env.reset()
        return self._conform(observation), episode_info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        step = self.env.step(action)
        observation, kind = self._conform(step.observation), step.step_type
        return observation, step.reward, kind == _TERMINAL, kind == _TIMEOUT, step.env_info

    def _conform(self, observation: Any) -> Any:
        """Undo two liberties that garage allows. The core checks whatever else does not fit."""
        if type(observation) is np.ndarray:
            # GymEnv declares every Box float32, so for most envs this happens at every step, and
            # the core's checked cast would cost as much as a small env's step.
            if self._single_precision and observation.dtype == _FLOAT64:
                observation = observation.astype(_FLOAT32)
            if len(self._shape) > 1 and observation.ndim == 1:  # as normalize() returns them
                observation = observation.reshape(self._shape)
        return observation

    def close(self) -> None:
        if self.env is not None:
            self.env.close()

    def __getstate__(self) -> dict[str, Any]:
        # The spec goes too, because a copy of a GymEnv forgets that it returns images.
        return {"env": self.env, "spec": self._spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(state["env"], state["spec"])


def garage_spec(spec: Any) -> Any:
    """The env's own spec, given the ``env_spec`` of a batch from the core."""
    return spec if isinstance(spec, garage.EnvSpec) else spec.observation_space.garage_spec


def _to_gymnasium(space: Any) -> Space[Any]:
    if isinstance(space, gym.spaces.Box):
        # By its type: the core's quickest check is for numpy's own dtype object, not a copy.
        return spaces.Box(space.low, space.high, dtype=space.dtype.type)
    if isinstance(space, gym.spaces.Discrete):
        return spaces.Discrete(space.n)
    # garage keeps a dict or a tuple whole, one object for each step, as the core does with the
    # values of a space that it does not know.
    return Space()
