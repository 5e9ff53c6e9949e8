"""Single-agent envs that were written for gym before version 0.26."""

from typing import Any

import gymnasium

from mpsampler.data.fields import DataError
from mpsampler.envs.dict_envs import as_pettingzoo
from mpsampler.envs.env_list import reset_takes_seed


def is_old_gym_env(env: Any) -> bool:
    return (
        isinstance(env, gymnasium.Env) and not reset_takes_seed(env) and as_pettingzoo(env) is env
    )


class OldGymEnv(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adapts an env whose ``reset()`` gives only an observation, and ``step`` only ``done``."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if options:
            raise DataError("The env's reset() takes no options.")
        if seed is not None:
            gymnasium.Env.reset(self.unwrapped, seed=seed)  # seeds its np_random
            if callable(set_seed := getattr(self.env, "seed", None)):
                set_seed(seed)
        return self.env.reset(), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result: Any = self.env.step(action)
        if len(result) != 4:
            raise DataError("An env whose step() gives five values must take reset(seed=).")
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, done and not truncated, truncated, info
