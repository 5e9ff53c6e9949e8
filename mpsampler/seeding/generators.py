"""Deriving seeds, and putting them into the generators that envs and policies draw from."""

import copy
import hashlib
import random
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space

from mpsampler.data.nest import leaves
from mpsampler.ipc.process.resources import rank

#: A generator of numpy, Python or torch, a space, JAX keys, or anything else with ``seed(int)``.
#: They have no interface in common, so only this module looks inside one.
RandomSource: TypeAlias = object

_NUMPY_AND_PYTHON = (
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    random.Random,
)
#: Marks the seed sequences that workers give out, and with them their copies and their children.
OUR_SPAWN_KEY = (int.from_bytes(b"mpsa"),)


def derive(*key: int | str, index: int = 0) -> int:
    """A seed that depends on all of ``key``. Seeds that differ only in ``index`` never collide.

    They stay below 2**31, because ALE, EnvPool and ``np.random.seed`` take nothing much larger,
    and leave room for vector envs, which add each env's number.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) + index) % (2**31 - 2**20)


def for_this_rank(seed: int) -> int:
    """The ranks of a distributed training run one script, and must not repeat each other."""
    return derive(seed, "rank", index=own) if (own := rank()) else seed


def seed_generators(generators: Iterable[RandomSource], seed: int) -> None:
    for index, generator in enumerate(generators):
        _seed(generator, derive(seed, "generator", index=index))


def bits_of(generator: RandomSource) -> Any:  # numpy's stubs lack its state's methods
    """The bit generator of numpy's newer kind of generator; None for any other."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator
    return generator if isinstance(generator, np.random.BitGenerator) else None


def _seed(generator: Any, seed: int) -> None:
    if bits := bits_of(generator):
        # With its seed sequence, or the children that its copies spawn would still be alike.
        sequence = np.random.SeedSequence(seed, spawn_key=OUR_SPAWN_KEY)
        bits.__setstate__(type(bits)(sequence).__getstate__())
    elif not hasattr(generator, "manual_seed"):
        generator.seed(seed)
    elif generator.device.type != "cuda" or not _lost_cuda():
        generator.manual_seed(seed)


def state_of(generator: Any) -> Any:
    if bits := bits_of(generator):
        state, sequence = bits.__getstate__()
        return state, copy.copy(sequence)  # it counts its children
    if isinstance(generator, Space):  # seeding it makes a new generator; asking would make one too
        return vars(generator).get("_np_random")
    if isinstance(generator, random.SystemRandom):
        return None
    return (getattr(generator, "get_state", None) or generator.getstate)()


def _set_state(generator: Any, state: Any) -> None:
    if bits := bits_of(generator):
        bits.__setstate__(state)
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
    if torch is None:
        return []
    return [torch.default_generator, *(() if _lost_cuda() else torch.cuda.default_generators)]


def _lost_cuda() -> bool:
    """Whether this is a fork of a process that had used CUDA, where any CUDA call fails."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.default_generators) and not cuda.is_initialized()


class GlobalRandomState:
    """The state of the global generators, and of any others that are added, at one moment."""

    def __init__(self, others: Iterable[RandomSource] = ()) -> None:
        self._python = random.getstate()
        self._numpy_bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        self._numpy = np.random.get_state(legacy=False)
        self._others: dict[int, tuple[RandomSource, object]] = {}
        for generator in (*torch_generators(), *others):
            self.add(generator)

    def add(self, generator: RandomSource) -> None:
        if id(generator) in self._others:
            return
        self._others[id(generator)] = generator, (state := state_of(generator))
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


def generator_types() -> tuple[type, ...]:
    torch = sys.modules.get("torch")
    return (*_NUMPY_AND_PYTHON, torch.Generator) if torch else _NUMPY_AND_PYTHON
