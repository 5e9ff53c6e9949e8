"""Single-agent envs that were written for gym before version 0.26."""

import itertools
from typing import Any

import gymnasium

from mpsampler.data.arguments import takes_keyword
from mpsampler.data.fields import DataError
from mpsampler.data.nest import Nest
from mpsampler.envs.adapters.dict_envs import as_pettingzoo
from mpsampler.envs.group import Step
from mpsampler.envs.updates import layers_of
from mpsampler.seeding.generators import seed_generators


def adapt_old_gym_env(env: object) -> Any:
    """``env`` with an ``OldGymEnv`` above its outermost layer of that form. None if it has none."""
    for outer, layer in itertools.pairwise([None, *layers_of(env)]):
        if isinstance(layer, gymnasium.Env) and not takes_keyword(layer.reset, "seed"):
            if as_pettingzoo(layer) is not layer:
                return None
            if outer is None:
                return OldGymEnv(layer)
            outer.env = OldGymEnv(layer)
            return env
    return None


class OldGymEnv(gymnasium.Wrapper[Nest, Nest, Nest, Nest]):
    """Adapts an env whose ``reset()`` gives only an observation, and ``step`` only ``done``."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[Nest, dict[str, object]]:
        if options:
            raise DataError("The env's reset() takes no options.")
        if seed is not None:
            seed_generators([self.unwrapped.np_random], seed)  # it may be a RandomState
            if callable(set_seed := getattr(self.env, "seed", None)):
                set_seed(seed)
        return self.env.reset(), {}

    def step(self, action: Nest) -> Step:
        result: Any = self.env.step(action)
        if len(result) != 4:
            raise DataError("An env whose step() gives five values must take reset(seed=).")
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, done and not truncated, truncated, info
