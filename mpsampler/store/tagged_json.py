"""Values as JSON plus plain arrays, so that reading them runs no code.

What JSON has no form for is a dict whose key "$" names its kind: ``{"$": "tuple", "value": [1]}``.
Stores of format 1 spell that ``["tuple", [1]]``, which ``from_tagged_lists`` translates.
"""

import base64
import io
import math
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from mpsampler.data.space_arguments import build_space, space_arguments

__all__ = ["Pickled", "decode", "encode", "from_tagged_lists", "unpickled"]

# Only such a path names its array, so that no key collides with another or leaves the archive.
_SAFE_PATH = re.compile(r"[a-z0-9_]{1,60}(/[a-z0-9_]{1,60}){0,7}")


class _Unpickler(pickle.Unpickler):
    """A path is pickled as its system's class, which no other system can build."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name in ("PosixPath", "WindowsPath"):
            return Path
        return super().find_class(module, name)


@dataclass(frozen=True)
class Pickled:
    """An object that only pickle can hold. Nothing is unpickled until ``load`` is called."""

    name: str
    data: bytes

    def load(self) -> Any:
        if not self.data:
            raise ValueError(f"{self.name} could not be pickled when it was saved. Pass it again.")
        try:
            return _Unpickler(io.BytesIO(self.data)).load()
        except Exception as error:
            raise ValueError(f"{self.name} cannot be unpickled: {error!r}") from error


def encode(value: Any, arrays: dict[str, NDArray[Any]], path: str = "") -> Any:
    """What ``json.dumps`` can write of ``value``. Its arrays are added to ``arrays``.

    A subclass comes back as its base class.

    Args:
        path: What errors call ``value``.

    Raises:
        ValueError: If some part needs pickle, and is not a ``Pickled``.
    """

    def each(items: Any) -> list[Any]:
        return [encode(item, arrays, f"{path}/{i}") for i, item in enumerate(items)]

    def keep(array: NDArray[Any]) -> str:
        readable = path not in arrays and _SAFE_PATH.fullmatch(path)
        name = path if readable else f"array-{len(arrays)}"
        arrays[name] = array
        return name

    if type(value) is float and not math.isfinite(value):
        return _tag("float", repr(value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return each(value)
    if type(value) is tuple:
        return _tag("tuple", each(value))
    if isinstance(value, dict):
        items = [
            encode(item, arrays, f"{path}/{key}" if path else str(key))
            for key, item in value.items()
        ]
        if all(type(key) is str and key != "$" for key in value):
            return dict(zip(value, items, strict=True))
        return _tag("dict", [list(pair) for pair in zip(each(value), items, strict=True)])
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _tag("array", keep(value))
    kind, plain = _as_plain(value, path)
    node = encode(plain, arrays, path)
    return _tag(kind, node) if kind else node


def _tag(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "value": value}


def _as_plain(value: Any, path: str) -> tuple[str | None, Any]:
    """A key of ``_BUILDERS`` and what that builds ``value`` from, or None and a simpler value."""
    if isinstance(value, np.ndarray):
        return "objects", [list(value.shape), list(value.flat)]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return "scalar", [value.dtype.name, value.item()]
    if isinstance(value, bytes):
        return "bytes", base64.b64encode(value).decode()
    if isinstance(value, Pickled):
        return "pickled", [value.name, value.data]
    if isinstance(value, Space):  # before Mapping, which a Dict space is too
        return "space", list(space_arguments(value))
    if isinstance(value, spaces.GraphInstance):
        return "graph", list(value)
    if isinstance(value, set | frozenset):
        return "set" if isinstance(value, set) else "frozenset", sorted(value, key=repr)
    if isinstance(value, str):
        return None, "".join(value)  # str() of an enum's member gives its name
    if isinstance(value, Mapping):
        return None, dict(value)
    base: Any
    for base in int, float, list, tuple:
        if isinstance(value, base):
            return None, base(value)
    raise ValueError(f"{path} is a {type(value).__name__}, which only pickle can hold.")


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": dict,
    "set": set,
    "frozenset": frozenset,
    "bytes": base64.b64decode,
    "objects": lambda v: np.fromiter(v[1], object, len(v[1])).reshape(v[0]),
    "scalar": lambda v: np.dtype(v[0]).type(v[1]),
    "pickled": lambda v: Pickled(*v),
    "graph": lambda v: spaces.GraphInstance(*v),
    "space": lambda v: build_space(*v),
}


def decode(node: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    """The inverse of ``encode``, with a ``Pickled`` in place of each pickled object."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: decode(item, arrays) for key, item in node.items()}
    kind, value = node["$"], decode(node["value"], arrays)
    if kind == "array":
        return arrays[value]
    if kind == "pickle":  # in checkpoints of formats 1 to 3
        return Pickled(node["name"], arrays[value].tobytes())
    if kind not in _BUILDERS:
        raise ValueError(f"unknown kind of value {str(kind)[:40]!r}")
    return _BUILDERS[kind](value)


def from_tagged_lists(node: Any) -> Any:
    """The spelling ``[kind, ...]`` in the one that ``decode`` reads."""
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["list", items]:
            return [from_tagged_lists(item) for item in items]
        case ["dict", keys, values]:
            pairs = zip(map(from_tagged_lists, keys), map(from_tagged_lists, values), strict=True)
            return _tag("dict", [list(pair) for pair in pairs])
        case ["objects", shape, items]:
            return _tag("objects", [shape, from_tagged_lists(["list", items])])
        case ["scalar" | "space" as kind, name, value]:
            return _tag(kind, [name, from_tagged_lists(value)])
        case [kind, str() as text]:
            return _tag(kind, text)
        case [kind, items]:
            return _tag(kind, from_tagged_lists(["list", items]))
    raise ValueError(f"unknown value {str(node)[:40]}")


def unpickled(value: Any) -> Any:
    """``value`` with each ``Pickled`` in it loaded."""
    if isinstance(value, Pickled):
        return value.load()
    if type(value) is dict:
        return {unpickled(key): unpickled(item) for key, item in value.items()}
    return type(value)(map(unpickled, value)) if type(value) in (list, tuple) else value
