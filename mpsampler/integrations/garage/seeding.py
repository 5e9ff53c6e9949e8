"""Finding what garage's envs draw random numbers from, since their ``reset`` takes no seed."""

import random
import sys
from typing import Any

import garage
import gym
import numpy as np

from mpsampler.ipc.pickling import find_instances


def find_seedables(root: Any) -> list[Any]:
    """The generators in ``root``, then its gym envs: everything for ``seed_generators`` to seed.

    Each env is searched through its attributes. Its pickled state will not do: ``GymEnv`` puts a
    deep copy there, and an ``EzPickle`` env only its constructor's arguments.
    """
    env_kinds = (garage.Environment, gym.Env)
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random)
    if torch := sys.modules.get("torch"):
        kinds += (torch.Generator,)
    found: dict[int, Any] = {}
    pending = [root]
    while pending:
        for item in find_instances(pending.pop(), kinds + env_kinds):
            if id(item) not in found:
                found[id(item)] = item
                if isinstance(item, env_kinds):
                    pending.append(vars(item))
    generators = [item for item in found.values() if isinstance(item, kinds)]
    # A simulator may keep its generator in native code, where only seed() reaches it.
    return generators + [item for item in found.values() if _is_simulator(item)]


def _is_simulator(item: Any) -> bool:
    return isinstance(item, gym.Env) and not isinstance(item, gym.Wrapper) and callable(item.seed)
