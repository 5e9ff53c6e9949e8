"""Telling a generator that was made without a seed from one that was seeded on purpose."""

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.seeding.generators import OUR_SPAWN_KEY, bits_of
from mpsampler.seeding.jax_keys import JaxKeys

_Seed = int | float | str | bytes | bytearray | None

_lock = threading.Lock()
_watching: list["Unseeded"] = []
_python_seed = random.Random.seed
_numpy_entropy = np.random.bit_generator.randbits  # type: ignore[attr-defined]


class Unseeded:
    """The generators that took their state from the system while ``watching_entropy`` ran."""

    def __init__(self) -> None:
        self.entropies: set[int] = set()
        self.pythons: dict[int, random.Random] = {}

    def __contains__(self, generator: Any) -> bool:
        """It also counts those that were copied or spawned from one that a worker has seeded."""
        if isinstance(generator, Space):
            own = vars(generator).get("_np_random")
            return own is None or own in self
        if isinstance(generator, random.Random | JaxKeys):
            return id(generator) in self.pythons
        if hasattr(generator, "initial_seed"):  # torch's all start from one constant
            return bool(generator.initial_seed() == sys.modules["torch"].Generator().initial_seed())
        sequence = (bits_of(generator) or generator._bit_generator).seed_seq
        if not isinstance(sequence, np.random.SeedSequence) or type(sequence.entropy) is not int:
            return False
        return sequence.entropy in self.entropies or sequence.spawn_key[:1] == OUR_SPAWN_KEY


@contextlib.contextmanager
def watching_entropy() -> Iterator[Unseeded]:
    """Neither library records whether it was given a seed, so this looks on. It changes nothing."""
    with _lock:
        _watching.append(unseeded := Unseeded())
        _install(_seed_and_note, _draw_and_note)
    try:
        yield unseeded
    finally:
        with _lock:
            _watching.remove(unseeded)
            if not _watching:
                _install(_python_seed, _numpy_entropy)


def _install(python_seed: Callable[..., None], numpy_entropy: Callable[[int], int]) -> None:
    random.Random.seed = python_seed  # type: ignore[method-assign]
    np.random.bit_generator.randbits = numpy_entropy  # type: ignore[attr-defined]


def _seed_and_note(self: random.Random, a: _Seed = None, version: int = 2) -> None:
    for unseeded in list(_watching):
        unseeded.pythons.pop(id(self), None)
        if a is None:
            unseeded.pythons[id(self)] = self
    _python_seed(self, a, version)


def _draw_and_note(bits: int) -> int:
    entropy: int = _numpy_entropy(bits)
    for unseeded in list(_watching):
        unseeded.entropies.add(entropy)
    return entropy
