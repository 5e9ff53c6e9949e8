"""The one object walker: what an object holds and what its code uses, without running that code.

Objects come breadth first, in an order that a pickled copy of the roots shares.
"""

import dis
import functools
import gc
import io
import itertools
import logging
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from mpsampler.caller.imports import FRAMEWORKS, is_machinery, is_users

#: For searching an env or a module. It may hold a whole data set, which nobody has had to pickle.
MOST_OBJECTS = 100_000
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), np.float32, np.float64})
_CONTAINERS = frozenset({list, tuple, dict})
_DEFINITIONS = (type, types.FunctionType)
# These lead to the rest of the process, rather than to anything of the object's own.
_OUTSIDE = (type, types.ModuleType, types.FrameType, logging.Filterer, threading.Thread, io.IOBase)

Kinds = tuple[type, ...]
Definition = type | types.FunctionType


class Names(NamedTuple):
    """Stands in a walk for a class's attributes, or for the globals that a function names."""

    holder: type | dict[str, object]
    values: dict[str, object]


def find_instances(obj: object, kinds: Kinds, *, in_code: bool = False) -> list[Any]:
    """The outermost instances of ``kinds`` that ``obj`` holds, and perhaps that its code uses."""
    objects = held_by([obj], kinds)
    if in_code:
        objects += used_by(objects, kinds, own_code([obj]))
    return list({id(each): each for each in objects if issubclass(type(each), kinds)}.values())


def held_by(roots: Iterable[object], stop_at: Kinds, most: int | None = None) -> list[Any]:
    """The roots and what they hold, closures included, with the classes of all of those."""
    return list(itertools.islice(_walk(deque(roots), stop_at, lambda _: False, most), most))


def used_by(
    objects: Iterable[object],
    stop_at: Kinds,
    follows: Callable[[Definition], bool],
    most: int | None = None,
) -> list[Any]:
    """What the classes and functions among ``objects`` share with all else that uses them.

    That is their class attributes, defaults and globals, wherever ``follows(definition)``.
    """
    queue: deque[object] = deque()
    for definition in filter(is_definition, objects):
        if isinstance(definition, type) or "<" not in definition.__qualname__:
            queue.append(definition)
        elif follows(definition):  # a closure belongs to its holder; only its globals are shared
            queue.extend(_names_used_by(definition))
    return list(itertools.islice(_walk(queue, stop_at, follows, most), most))


def own_code(roots: Iterable[object]) -> Callable[[Definition], bool]:
    """Whether a class or function is the user's own, or from the package of one of ``roots``."""
    packages = set(map(package_of, roots)) - FRAMEWORKS - {"builtins", "functools"}
    return lambda code: package_of(code) in packages or is_users(str(code.__module__))


def is_definition(obj: object) -> TypeGuard[Definition]:
    return issubclass(type(obj), _DEFINITIONS)


def package_of(obj: object) -> str:
    return str((obj if is_definition(obj) else type(obj)).__module__).partition(".")[0]


def _walk(
    queue: deque[object], stop_at: Kinds, follows: Callable[[Definition], bool], width: int | None
) -> Iterator[object]:
    seen: dict[int, object] = {}
    while queue:
        obj = queue.popleft()
        if id(obj) in seen:
            continue
        seen[id(obj)], cls = obj, type(obj)
        if cls not in _CONTAINERS and is_machinery(cls):
            continue
        yield obj
        if cls not in _CONTAINERS:
            if is_definition(obj) and follows(obj):
                queue.extend(_names_used_by(obj))
            if issubclass(cls, stop_at + _OUTSIDE):
                continue
        inside = list(itertools.islice(_inside(obj), width))
        if not PLAIN.issuperset(map(type, inside)):
            queue.extend([item for item in inside if type(item) not in PLAIN])


def _inside(obj: object) -> Iterable[object]:
    if type(obj) is dict:
        return obj.values()
    if type(obj) is list or type(obj) is tuple:
        return obj
    if type(obj) is Names:
        return obj.values.values()
    if type(obj) is types.FunctionType:
        return obj.__closure__, obj.__defaults__, obj.__kwdefaults__, vars(obj)
    if type(obj) is np.ndarray:
        return obj.flat if obj.dtype.hasobject else ()
    # The collector knows of slots, partials, methods and C types, but its order can vary.
    return [*attributes_of(obj).values(), *gc.get_referents(obj), type(obj)]


def attributes_of(obj: object) -> dict[str, Any]:
    """The object's ``__dict__``, past any ``__getattr__``."""
    owner = next((cls for cls in type(obj).__mro__ if "__dict__" in vars(cls)), None)
    is_real = owner is not None and type(vars(owner)["__dict__"]) is not property
    return object.__getattribute__(obj, "__dict__") if is_real else {}


def _names_used_by(definition: Definition) -> Iterator[object]:
    """A class's bases and attributes, or the globals that a function names."""
    if isinstance(definition, type):
        yield from definition.__bases__
        names = sorted(vars(definition).keys() - {"__dict__"})  # as cloudpickle orders them
        yield Names(definition, {name: vars(definition)[name] for name in names})
        return
    names, attributes = _names_in(definition.__code__)
    scopes = [(definition.__globals__, names)]
    for scope, wanted in scopes:
        named = {name: scope[name] for name in wanted if name in scope}
        yield Names(scope, named)
        for value in named.values():
            is_own = type(value) is types.ModuleType and is_users(value.__name__)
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
