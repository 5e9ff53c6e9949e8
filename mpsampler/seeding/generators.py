"""Deriving seeds, and putting them into the generators that envs and policies draw from."""

import copy
import hashlib
import itertools
import pickle
import random
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.nest import leaves
from mpsampler.envs.reachable import JaxKeys, is_jax_key, reachable_generators
from mpsampler.envs.updates import layers_of, sub_envs_of
from mpsampler.ipc.pickling import GLOBAL_GENERATORS, find_instances

_NUMPY_AND_PYTHON = (np.random.Generator, np.random.RandomState, random.Random)
# A generator's seed follows from its place in the list of those found. So that seeded runs keep
# their data, those this near to an env come first, and what a thorough search adds comes after.
_DEPTH, _WIDTH = 4, 1000


class _Lending(threading.local):
    #: Set while a worker runs on the caller's thread, where it uses the caller's own classes
    #: and modules. It is told of each generator that those refer to, before that is seeded.
    borrow: Callable[[Any], None] | None = None
    #: False while a worker of a sampler with ``reseed_generators=False`` runs.
    search = True


lending = _Lending()


def derive(*key: int | str, index: int = 0) -> int:
    """A seed that depends on all of ``key``. Seeds that differ only in ``index`` never collide.

    They stay below 2**31, because ALE, EnvPool and ``np.random.seed`` take nothing much larger,
    and leave room for vector envs, which add each env's number.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) + index) % (2**31 - 2**20)


def find_generators(obj: Any, *, thorough: bool = True) -> list[Any]:
    """The random generators and spaces inside ``obj``, which all its copies start out sharing.

    Unless ``thorough``, they are only those that would be pickled with it.
    """
    if not lending.search or _only_arrays(obj):  # as most parameters are
        return []
    kinds = (*_generator_types(), Space)
    found = find_instances(obj, kinds)
    copied = set(map(id, found))
    if lending.borrow is not None:
        found = find_instances(obj, kinds, in_own_classes=True)
        for generator in found:
            if id(generator) not in copied:
                lending.borrow(generator)
    return found + _further([obj], found, copied) if thorough else found


def shared_generators(groups: Sequence[Any]) -> list[list[Any]]:
    """For each group of objects, its generators that another group's copy would hold too."""
    every = [find_instances(own, _generator_types(), in_own_classes=True) for own in groups]
    holders = Counter(id(generator) for found in every for generator in found)
    return [[generator for generator in found if holders[id(generator)] > 1] for found in every]


def _further(roots: list[Any], found: list[Any], copied: Collection[int] = ()) -> list[Any]:
    """The generators that ``roots`` can reach, other than those already ``found``."""
    held, in_code = reachable_generators(
        roots, (*_generator_types(), np.random.BitGenerator, Space)
    )
    known = {*GLOBAL_GENERATORS, *map(id, torch_generators()), *copied}
    for generator in in_code:
        if lending.borrow is not None and id(generator) not in known:
            lending.borrow(generator)
    known.update(map(id, found))
    new = {_identity(each): each for each in held + in_code if id(each) not in known}
    return list(new.values())


def _only_arrays(obj: Any) -> bool:
    if isinstance(obj, dict | tuple):
        return all(map(_only_arrays, obj.values() if isinstance(obj, dict) else obj))
    if type(obj) is np.ndarray or obj is None or isinstance(obj, int | float | str):
        return True
    return hasattr(type(obj), "__array__") and not is_jax_key(obj, "key")


def without(generators: list[Any], others: list[Any]) -> list[Any]:
    """Those of ``generators`` that are not among ``others``."""
    taken = set(map(_identity, others))
    return [generator for generator in generators if _identity(generator) not in taken]


def _identity(generator: Any) -> object:
    return generator.place if isinstance(generator, JaxKeys) else id(generator)


def borrow_generators(obj: Any) -> None:
    """On the caller's thread, keep the caller's states of the generators in its own ``obj``."""
    if lending.borrow is not None:
        for generator in find_generators(obj):
            lending.borrow(generator)


def generators_in_globals(obj: Any) -> list[Any]:
    """Those that came along with a script's classes and functions in ``obj``."""
    found = find_generators(obj, thorough=False)
    shared = set(map(id, find_generators(copy.deepcopy(obj), thorough=False))) if found else ()
    return [generator for generator in found if id(generator) in shared]


def generators_of_env(env: Any, seed: int) -> list[Any]:
    """Those that an env keeps beside gymnasium's own. ``seed`` is what its factory was offered.

    It only reads attributes, because pickling a running simulator can do anything.
    """
    if not lending.search:
        return []
    layers = [layer for each in (env, *sub_envs_of(env)) for layer in layers_of(each)]
    found = find_generators(list(dict.fromkeys(map(type, layers))), thorough=False)
    holders, kinds = layers, (*_generator_types(), Space)
    seen = {*GLOBAL_GENERATORS, *map(id, layers + found)}
    for _ in range(_DEPTH):
        new = {id(v): v for holder in holders for v in _contents(holder) if id(v) not in seen}
        seen.update(new)
        found += [value for value in new.values() if isinstance(value, kinds)]
        others = [value for value in new.values() if not isinstance(value, kinds)]
        holders = others[: _WIDTH * len(layers)]
    gymnasiums = [vars(layer).get("_np_random") for layer in layers if hasattr(layer, "__dict__")]
    further = _further(layers, found + gymnasiums)
    return found + [generator for generator in further if not _has_seed(generator, seed)]


def _has_seed(generator: Any, seed: int) -> bool:
    """Whether the generator is just as seeding it with ``seed`` would leave it."""
    if isinstance(generator, Space | JaxKeys | random.SystemRandom):
        return False
    _seed(twin := copy.deepcopy(generator), seed)
    if hasattr(twin, "initial_seed"):
        return bool(twin.initial_seed() == generator.initial_seed())
    return pickle.dumps(_state_of(twin)) == pickle.dumps(_state_of(generator))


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
        _seed(generator, derive(seed, "generator", index=index))


def _bits_of(generator: Any) -> Any:
    """The bit generator of numpy's newer kind of generator; None for any other."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator
    return generator if isinstance(generator, np.random.BitGenerator) else None


def _seed(generator: Any, seed: int) -> None:
    if bits := _bits_of(generator):
        bits.state = type(bits)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


def _state_of(generator: Any) -> Any:
    if bits := _bits_of(generator):
        return bits.state
    if isinstance(generator, Space):  # seeding it makes a new generator; asking would make one too
        return vars(generator).get("_np_random")
    if isinstance(generator, random.SystemRandom):
        return None
    return (getattr(generator, "get_state", None) or generator.getstate)()


def _set_state(generator: Any, state: Any) -> None:
    if bits := _bits_of(generator):
        bits.state = state
    elif isinstance(generator, Space):
        vars(generator)["_np_random"] = state
    elif not isinstance(generator, random.SystemRandom):
        (getattr(generator, "set_state", None) or generator.setstate)(state)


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
        self._numpy_bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._numpy = np.random.get_state(legacy=False)
        self._others: dict[int, tuple[Any, Any]] = {}
        for generator in (*torch_generators(), *others):
            self.add(generator)

    def add(self, generator: Any) -> None:
        if id(generator) in self._others:
            return
        self._others[id(generator)] = generator, (state := _state_of(generator))
        if isinstance(generator, Space):
            inner = [part for value in vars(generator).values() for part in leaves(value)]
            for part in (state, *(part for part in inner if isinstance(part, Space))):
                if part is not None:
                    self.add(part)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_bit_generator(self._numpy_bits)  # type: ignore[attr-defined]
        np.random.set_state(self._numpy)
        for generator, state in reversed(self._others.values()):  # the earliest state counts
            _set_state(generator, state)


def _generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (*_NUMPY_AND_PYTHON, torch.Generator) if torch else _NUMPY_AND_PYTHON
