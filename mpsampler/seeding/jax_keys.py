"""JAX's keys. They cannot change, so what is seeded is the place that holds one."""

import gc
import itertools
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpsampler.data.nest import leaves
from mpsampler.envs.reachable import Names, attributes_of, is_definition, package_of


class JaxKeys:
    """Seeds and saves a place that holds a JAX key, or a tuple with keys."""

    def __init__(self, holder: Any, name: Any) -> None:
        self._holder, self._name = holder, name
        self.place = id(holder), name

    @property
    def typed(self) -> bool:
        """False if it holds one of the older keys, which nothing tells from two integers."""
        return not any(_may_be_old_key(leaf, self._name) for leaf in leaves(self.getstate()))

    def getstate(self) -> Any:
        if isinstance(self._holder, dict | list):
            return self._holder[self._name]
        return getattr(self._holder, self._name)

    def setstate(self, value: Any) -> None:
        if isinstance(self._holder, dict | list):
            self._holder[self._name] = value
        elif isinstance(self._holder, type):
            setattr(self._holder, self._name, value)
        else:
            object.__setattr__(self._holder, self._name, value)  # also in a frozen dataclass

    def seed(self, seed: int) -> None:
        if not self.typed:
            raise TypeError(
                f"{self._name!r} holds a JAX array of uint32 pairs. If it is a key, every worker's "
                "copy would draw the same numbers: make it with jax.random.key, which is reseeded. "
                "If it is data, give it another dtype, or pass reseed_generators=False."
            )
        jax, count = sys.modules["jax"], itertools.count()

        def renew(old: Any) -> Any:
            if not _is_key(old):
                return old
            key = jax.random.key(seed, impl=jax.random.key_impl(old))
            return jax.random.split(jax.random.fold_in(key, next(count)), old.shape)

        self.setstate(jax.tree.map(renew, self.getstate()))


def keys_in(obj: object) -> list[JaxKeys]:
    """The places directly in ``obj`` that hold keys."""
    holder = obj.holder if type(obj) is Names else obj
    return [
        JaxKeys(holder, name)
        for name, value in _items(obj)
        if issubclass(type(value), tuple) or package_of(type(value)).startswith("jax")
        if any(may_be_key(leaf, name) for leaf in leaves(value))
    ]


def may_be_key(value: object, name: object) -> bool:
    return _is_key(value) or _may_be_old_key(value, name)


def _is_array(value: object) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def _is_key(value: Any) -> bool:
    dtypes = sys.modules["jax"].dtypes if _is_array(value) else None
    return dtypes is not None and bool(dtypes.issubdtype(value.dtype, dtypes.prng_key))


def _may_be_old_key(value: Any, name: object) -> bool:
    if not _is_array(value) or value.dtype != np.uint32 or value.shape[-1:] != (2,):
        return False
    return value.ndim == 1 or any(word in str(name).lower() for word in ("key", "rng"))


def _items(obj: Any) -> Iterable[tuple[Any, Any]]:
    """The places in ``obj`` that can be assigned to, and what they hold."""
    cls = type(obj)
    if cls is Names:
        return list(obj.values.items())
    if issubclass(cls, dict | list):
        return list(dict.items(obj) if isinstance(obj, dict) else enumerate(obj))
    if cls is types.CellType:
        return [("cell_contents", value) for value in gc.get_referents(obj)]
    if cls is tuple or cls is types.ModuleType or is_definition(obj) or _is_array(obj):
        return []
    slots = [name for base in cls.__mro__ for name in vars(base).get("__slots__", ())]
    filled = [name for name in slots if not name.startswith("__") and hasattr(obj, name)]
    return [*attributes_of(obj).items(), *((name, getattr(obj, name)) for name in filled)]
