"""Finding what garage's envs draw random numbers from, since their ``reset`` takes no seed."""

from typing import Any

import gym

from mpsampler.envs.reachable import held_by
from mpsampler.seeding.generators import generator_types
from mpsampler.seeding.search import without_globals


def find_seedables(root: Any) -> list[Any]:
    """The generators in ``root``, then its gym envs: everything for ``seed_generators`` to seed."""
    objects = held_by([root], kinds := generator_types())
    # A simulator may keep its generator in native code, where only seed() reaches it.
    simulators = [item for item in objects if _is_simulator(item)]
    return without_globals(item for item in objects if isinstance(item, kinds)) + simulators


def _is_simulator(item: Any) -> bool:
    return isinstance(item, gym.Env) and not isinstance(item, gym.Wrapper) and callable(item.seed)
