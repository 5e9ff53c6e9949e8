"""Deriving seeds, and putting them into the generators that envs and policies draw from."""

import hashlib
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.ipc.pickling import find_instances


def derive(*key: int | str, index: int = 0) -> int:
    """A seed that depends on all of ``key``. Seeds that differ only in ``index`` never collide.

    They stay below 2**31, because ALE, EnvPool and ``np.random.seed`` take nothing much larger,
    and leave room for vector envs, which add each env's number.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) + index) % (2**31 - 2**20)


def find_generators(obj: Any) -> list[Any]:
    """The random generators and spaces inside ``obj``, which all its copies start out sharing."""
    kinds: tuple[type, ...] = (np.random.Generator, np.random.RandomState, random.Random, Space)
    if torch := _torch():
        kinds += (torch.Generator,)
    return find_instances(obj, kinds)


def seed_generators(generators: Iterable[Any], seed: int) -> None:
    for index, generator in enumerate(generators):
        own_seed = derive(seed, "generator", index=index)
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            bits.state = type(bits)(own_seed).state
        elif hasattr(generator, "manual_seed"):
            generator.manual_seed(own_seed)
        else:
            generator.seed(own_seed)


def seed_globals(seed: int) -> None:
    """Seed Python's and numpy's global generators, and torch's if it has been imported."""
    random.seed(derive(seed, "python"))
    np.random.seed(derive(seed, "numpy"))
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    for index, generator in enumerate(torch_generators()):
        generator.manual_seed(derive(seed, "torch", index=index))


def torch_generators() -> list[Any]:
    """torch's global generators. Looking never imports torch or initialises CUDA."""
    torch = _torch()
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


class GlobalRandomState:
    """The state of the global generators at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = [(generator, generator.get_state()) for generator in torch_generators()]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._torch:
            generator.set_state(state)


def _torch() -> Any:
    return sys.modules.get("torch")
