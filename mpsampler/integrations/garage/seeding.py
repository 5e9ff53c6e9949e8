"""Finding what garage's envs draw random numbers from, since their ``reset`` takes no seed."""

from typing import Any

import gym

from mpsampler.envs.reachable import held_by


def find_seedables(root: Any) -> list[Any]:
    """The gym spaces and gym envs in ``root``, which keep their generators behind ``seed()``."""
    objects = held_by([root], (gym.Space,))
    return [item for item in objects if isinstance(item, gym.Space) or _is_simulator(item)]


def _is_simulator(item: Any) -> bool:
    return isinstance(item, gym.Env) and not isinstance(item, gym.Wrapper) and callable(item.seed)
