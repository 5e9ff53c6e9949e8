"""Deriving seeds, and putting them into the generators that envs and policies draw from."""

import copy
import hashlib
import random
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.envs.updates import layers_of
from mpsampler.ipc.pickling import GLOBAL_GENERATORS, find_instances

_NUMPY_AND_PYTHON = (np.random.Generator, np.random.RandomState, random.Random)


class _Lending(threading.local):
    #: Set while a worker runs on the caller's thread, where it uses the caller's own classes.
    #: It is told of each generator that those classes refer to, before that is seeded.
    borrow: Callable[[Any], None] | None = None


lending = _Lending()


def derive(*key: int | str, index: int = 0) -> int:
    """A seed that depends on all of ``key``. Seeds that differ only in ``index`` never collide.

    They stay below 2**31, because ALE, EnvPool and ``np.random.seed`` take nothing much larger,
    and leave room for vector envs, which add each env's number.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) + index) % (2**31 - 2**20)


def find_generators(obj: Any) -> list[Any]:
    """The random generators and spaces inside ``obj``, which all its copies start out sharing."""
    kinds = (*_generator_types(), Space)
    found = find_instances(obj, kinds)
    if lending.borrow is None:
        return found
    copied = set(map(id, found))
    found = find_instances(obj, kinds, in_own_classes=True)
    for generator in found:
        if id(generator) not in copied:
            lending.borrow(generator)
    return found


def generators_of_env(env: Any) -> list[Any]:
    """Those that an env keeps beside gymnasium's own: in its attributes, and in a script's globals.

    It only reads attributes, because pickling a running simulator can do anything.
    """
    layers = layers_of(env)
    found = {id(item): item for item in find_generators([type(layer) for layer in layers])}
    holders, kinds = list(layers), _generator_types()
    for _ in range(3):
        values = [
            value
            for holder in holders[:1000]
            for name, value in getattr(holder, "__dict__", {}).items()
            if name != "_np_random" and not callable(value) and type(value) is not type(sys)
        ]
        found.update({id(value): value for value in values if isinstance(value, kinds)})
        holders = values
    return [generator for generator in found.values() if id(generator) not in GLOBAL_GENERATORS]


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
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


class GlobalRandomState:
    """The state of the global generators, and of any others that are added, at one moment."""

    def __init__(self, others: Iterable[Any] = ()) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._others: dict[int, tuple[Any, Any]] = {}
        for generator in (*torch_generators(), *others):
            self.add(generator)

    def add(self, generator: Any) -> None:
        if id(generator) in self._others:
            return
        state: Any
        if isinstance(generator, np.random.Generator):
            state = generator.bit_generator.state
        elif isinstance(generator, Space):
            state = copy.deepcopy(vars(generator))
        else:
            state = (getattr(generator, "get_state", None) or generator.getstate)()
        self._others[id(generator)] = generator, state

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, state in self._others.values():
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, Space):
                vars(generator).update(state)
            else:
                (getattr(generator, "set_state", None) or generator.setstate)(state)


def _generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (*_NUMPY_AND_PYTHON, torch.Generator) if torch else _NUMPY_AND_PYTHON
