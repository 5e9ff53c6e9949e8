"""Finding the random generators that an object can reach, without running any of its code."""

import dis
import functools
import gc
import io
import itertools
import logging
import site
import sys
import sysconfig
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from mpsampler.data.nest import leaves

_MOST_OBJECTS = 100_000
_PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), np.float32, np.float64})
_CONTAINERS = frozenset({list, tuple, dict})
# These lead to the rest of the process, rather than to anything of the object's own.
_OUTSIDE = (type, types.ModuleType, types.FrameType, logging.Filterer, threading.Thread, io.IOBase)
_OUR_MACHINERY = ("mpsampler.samplers.", "mpsampler.pool.", "mpsampler.workers.")
_FRAMEWORKS = {"builtins", "gymnasium", "jax", "mpsampler", "numpy", "pettingzoo", "torch"}
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def reachable_generators(roots: list[Any], kinds: tuple[type, ...]) -> tuple[list[Any], list[Any]]:
    """The instances of ``kinds``, and the JAX keys, that ``roots`` can draw from, in a fixed order.

    Returns:
        Those that the roots hold, and those in the class attributes and the globals that their
        code uses. That code is the user's own and that of the roots' packages.
    """
    packages = {_package(root) for root in roots}
    code: list[Any] = []
    held = _search(roots, kinds, code.append)
    queue: deque[Any] = deque()

    def follow(definition: Any) -> None:
        if _package(definition) in packages - _FRAMEWORKS or _is_users(definition.__module__):
            queue.extend(_used_by(definition))

    for definition in code:
        is_closure = isinstance(definition, types.FunctionType) and "<" in definition.__qualname__
        if is_closure:  # it is the roots' own, and only its globals are shared
            follow(definition)
        else:
            queue.append(definition)
    return held, _search((), kinds, follow, queue)


def _search(
    roots: Iterable[Any],
    kinds: tuple[type, ...],
    on_code: Callable[[Any], None],
    queue: deque[Any] | None = None,
) -> list[Any]:
    """Breadth first. ``on_code`` gets each class and function, and may add to ``queue``."""
    queue = deque() if queue is None else queue
    queue.extend(roots)
    found: list[Any] = []
    seen: dict[int, Any] = {}
    with_jax = "jax" in sys.modules
    while queue and len(seen) < _MOST_OBJECTS:
        obj = queue.popleft()
        if id(obj) in seen:
            continue
        seen[id(obj)], cls = obj, type(obj)
        if cls not in _CONTAINERS:
            if issubclass(cls, (*kinds, JaxKeys)):
                found.append(obj)
                continue
            if issubclass(cls, type | types.FunctionType):
                on_code(obj)
            if issubclass(cls, _OUTSIDE) or str(cls.__module__).startswith(_OUR_MACHINERY):
                continue
        inside = list(itertools.islice(_inside(obj), _MOST_OBJECTS))
        if not _PLAIN.issuperset(map(type, inside)):
            queue.extend([item for item in inside if type(item) not in _PLAIN])
            if with_jax and cls is not tuple:
                found += _keys_in(obj, _items(obj))
    return found


def _inside(obj: Any) -> Iterable[Any]:
    cls = type(obj)
    if cls in _CONTAINERS:
        return obj.values() if cls is dict else obj  # type: ignore[no-any-return]
    if cls is types.FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)
    if cls is np.ndarray:
        return obj.flat if obj.dtype.hasobject else ()
    # The collector knows of slots, partials, methods and C types, but its order can vary.
    return [*_attributes(obj).values(), *gc.get_referents(obj), cls]


def _attributes(obj: Any) -> dict[str, Any]:
    """The object's ``__dict__``, past any ``__getattr__``."""
    has_one = any("__dict__" in vars(cls) for cls in type(obj).__mro__)
    return object.__getattribute__(obj, "__dict__") if has_one else {}


def _used_by(definition: Any) -> Iterator[Any]:
    """A class's bases and attributes, or the globals that a function names."""
    if isinstance(definition, type):
        yield from definition.__bases__
        named = {key: value for key, value in vars(definition).items() if key != "__dict__"}
        yield from (*named.values(), *_keys_in(definition, named.items()))
        return
    names, attributes = _names_in(definition.__code__)
    scopes = [(definition.__globals__, names)]
    for scope, wanted in scopes:
        named = {name: scope[name] for name in wanted if name in scope}
        yield from (*named.values(), *_keys_in(scope, named.items()))
        for value in named.values():
            is_own = type(value) is types.ModuleType and _is_users(value.__name__)
            if is_own and all(vars(value) is not other for other, _ in scopes):
                scopes.append((vars(value), attributes))


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that the code reads, and all the names in it."""
    names = [op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"]
    inner = [_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType)]
    return (
        [*names, *(name for own, _ in inner for name in own)],
        [*code.co_names, *(name for _, every in inner for name in every)],
    )


def _package(obj: Any) -> str:
    definition = obj if issubclass(type(obj), type | types.FunctionType) else type(obj)
    return str(definition.__module__).partition(".")[0]


def _is_users(module: Any) -> bool:
    """Whether a module is neither part of Python nor installed."""
    package = str(module).partition(".")[0]
    if package == "__main__":
        return True
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    known = package in _FRAMEWORKS or package in sys.stdlib_module_names
    return not (known or (file or "").startswith(_INSTALLED))


class JaxKeys:
    """Seeds and saves a place that holds a JAX key, or a tuple with keys. Keys cannot change."""

    def __init__(self, holder: Any, name: Any) -> None:
        self._holder, self._name = holder, name
        self.place = id(holder), name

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
        jax, count = sys.modules["jax"], itertools.count()

        def renew(old: Any) -> Any:
            if not is_jax_key(old, self._name):
                return old
            typed = old if old.dtype != np.uint32 else jax.random.wrap_key_data(old)
            key = jax.random.key(seed, impl=jax.random.key_impl(typed))
            new = jax.random.split(jax.random.fold_in(key, next(count)), typed.shape)
            return new if typed is old else jax.random.key_data(new)

        self.setstate(jax.tree.map(renew, self.getstate()))


def is_jax_key(value: Any, name: Any) -> bool:
    """An untyped key is just two uint32s, so an array of those counts only if its name says so."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(value, jax.Array):
        return False
    if value.dtype != np.uint32:
        return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))
    named = any(word in str(name).lower() for word in ("key", "rng"))
    return value.shape[-1:] == (2,) and (value.ndim == 1 or named)


def _items(obj: Any) -> Iterable[tuple[Any, Any]]:
    """The places in ``obj`` that can be assigned to, and what they hold."""
    if issubclass(type(obj), dict | list):
        items = dict.items(obj) if isinstance(obj, dict) else enumerate(obj)
        return list(itertools.islice(items, _MOST_OBJECTS))
    if type(obj) is types.CellType:
        return [("cell_contents", value) for value in gc.get_referents(obj)]
    slots = [name for cls in type(obj).__mro__ for name in vars(cls).get("__slots__", ())]
    filled = [name for name in slots if not name.startswith("__") and hasattr(obj, name)]
    return [*_attributes(obj).items(), *((name, getattr(obj, name)) for name in filled)]


def _keys_in(holder: Any, items: Iterable[tuple[Any, Any]]) -> list[JaxKeys]:
    return [
        JaxKeys(holder, name)
        for name, value in (items if "jax" in sys.modules else ())
        if issubclass(type(value), tuple) or _package(type(value)).startswith("jax")
        if any(is_jax_key(leaf, name) for leaf in leaves(value))
    ]
