"""Deriving seeds, and putting them into the generators that envs and policies draw from."""

import copy
import hashlib
import itertools
import random
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.envs.updates import layers_of, sub_envs_of
from mpsampler.ipc.pickling import GLOBAL_GENERATORS, find_instances

_NUMPY_AND_PYTHON = (np.random.Generator, np.random.RandomState, random.Random)
# The search of an env goes this many attributes or items deep, and this wide at each depth.
_DEPTH, _WIDTH = 4, 1000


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
    if _only_arrays(obj):  # as most parameters are
        return []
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


def _only_arrays(obj: Any) -> bool:
    if isinstance(obj, dict | tuple):
        return all(map(_only_arrays, obj.values() if isinstance(obj, dict) else obj))
    return obj is None or isinstance(obj, int | float | str) or hasattr(type(obj), "__array__")


def generators_in_globals(obj: Any) -> list[Any]:
    """Those that came along with a script's classes and functions in ``obj``."""
    found = find_generators(obj)
    shared = set(map(id, find_generators(copy.deepcopy(obj)))) if found else ()
    return [generator for generator in found if id(generator) in shared]


def generators_of_env(env: Any) -> list[Any]:
    """Those that an env keeps beside gymnasium's own: in its attributes, and in a script's globals.

    It only reads attributes, because pickling a running simulator can do anything.
    """
    layers = [layer for each in (env, *sub_envs_of(env)) for layer in layers_of(each)]
    found = find_generators(list(dict.fromkeys(map(type, layers))))
    holders, kinds = layers, (*_generator_types(), Space)
    seen = {*GLOBAL_GENERATORS, *map(id, layers + found)}
    for _ in range(_DEPTH):
        new = {id(v): v for holder in holders for v in _contents(holder) if id(v) not in seen}
        seen.update(new)
        found += [value for value in new.values() if isinstance(value, kinds)]
        others = [value for value in new.values() if not isinstance(value, kinds)]
        holders = others[: _WIDTH * len(layers)]
    return found


def _contents(holder: Any) -> list[Any]:
    """Its attributes or items, without those that can hold no generator of the env's own."""
    if type(holder) in (list, tuple, dict):
        values: Any = itertools.islice(holder.values() if type(holder) is dict else holder, _WIDTH)
    else:
        attributes = getattr(holder, "__dict__", {})
        values = (value for name, value in attributes.items() if name != "_np_random")
    plain = (int, float, str, np.ndarray, np.generic, type(sys))
    return [value for value in values if not isinstance(value, plain) and not callable(value)]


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
