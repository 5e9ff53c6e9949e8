"""Values and spaces as JSON plus plain arrays, so that reading them runs no code."""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.fields import object_array
from mpsampler.data.nest import Array

__all__ = ["decode", "encode"]

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, arrays: dict[str, Array], name: str) -> Any:
    """JSON for ``value``: a literal, or ``[tag, ...]``. Its arrays are added to ``arrays``.

    Raises:
        ValueError: If only pickle could keep some part of it.
    """

    def each(items: Any) -> list[Any]:
        return [encode(item, arrays, f"{name}/{index}") for index, item in enumerate(items)]

    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return ["objects", value.shape, each(value.flat)]
    if isinstance(value, np.ndarray):
        member = name if name not in arrays and name.isprintable() else f"array {len(arrays)}"
        arrays[member] = value
        return ["array", member]
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return ["scalar", value.dtype.name, encode(value.item(), arrays, name)]
    if isinstance(value, float) and not math.isfinite(value):
        return ["float", repr(value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return ["bytes", base64.b64encode(value).decode()]
    if isinstance(value, Space):  # before Mapping, which a Dict space is too
        kind, arguments = _take_apart(value, name)
        return ["space", kind, encode(arguments, arrays, name)]
    if isinstance(value, Mapping):
        values = [encode(item, arrays, f"{name}/{key}".lstrip("/")) for key, item in value.items()]
        return ["dict", each(value), values]
    if isinstance(value, spaces.GraphInstance):
        return ["graph", each(value)]
    for tag, collection in _COLLECTIONS.items():
        if isinstance(value, collection):
            return [tag, each(sorted(value, key=repr) if "set" in tag else value)]
    raise ValueError(
        f"{name} is a {type(value).__name__}, which a store cannot hold without pickle. "
        "Leave it out, or write a .pkl file."
    )


def decode(data: Any, arrays: Mapping[str, Array]) -> Any:
    """The inverse of ``encode``."""

    def each(items: Any) -> list[Any]:
        return [decode(item, arrays) for item in items]

    match data:
        case None | bool() | int() | float() | str():
            return data
        case ["array", member]:
            return arrays[member]
        case ["objects", shape, items]:
            return object_array(each(items)).reshape(shape)
        case ["scalar", dtype, item]:
            return np.dtype(dtype).type(decode(item, arrays))
        case ["float", text]:
            return float(text)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case ["graph", items]:
            return spaces.GraphInstance(*each(items))
        case ["space", kind, arguments]:
            return _put_together(kind, decode(arguments, arrays))
        case [tag, items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](each(items))
    raise ValueError(f"unknown value {str(data)[:40]}")


def _take_apart(space: Space[Any], name: str) -> tuple[str, dict[str, Any]]:
    """The name of the space's class in gymnasium, and the arguments that build it."""
    match space:
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return "Box", {**bounds, "shape": space.shape, "dtype": str(space.dtype)}
        case spaces.Discrete():
            # Older gymnasium has no dtype argument, and only int64.
            dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}
            return "Discrete", {"n": int(space.n), "start": int(space.start), **dtype}
        case spaces.MultiDiscrete():
            ranges = {"nvec": space.nvec, "start": space.start}
            return "MultiDiscrete", {**ranges, "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return "MultiBinary", {"n": space.n}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return "Text", {**lengths, "charset": space.characters}
        case spaces.Dict():
            return "Dict", {"spaces": list(space.spaces.items())}
        case spaces.Tuple():
            return "Tuple", {"spaces": space.spaces}
        case spaces.OneOf():
            return "OneOf", {"spaces": space.spaces}
        case spaces.Sequence():
            return "Sequence", {"space": space.feature_space, "stack": space.stack}
        case spaces.Graph():
            return "Graph", {"node_space": space.node_space, "edge_space": space.edge_space}
    raise ValueError(
        f"{name} is a {type(space).__name__}, but a store holds only gymnasium's own spaces. "
        "Write a .pkl file."
    )


def _bound(bound: Array) -> Any:
    """One number where that says it all: an image's bounds are as large as two of its frames."""
    uniform = bound.size and bound.dtype != bool and (bound == bound.flat[0]).all()
    return bound.flat[0] if uniform else bound


def _put_together(kind: str, arguments: dict[str, Any]) -> Space[Any]:
    cls = getattr(spaces, kind)
    if not issubclass(cls, Space):
        raise ValueError(f"unknown space {kind}")
    if kind == "Box":
        for key in "low", "high":
            arguments[key] = np.full(arguments["shape"], arguments[key], arguments["dtype"])
    space: Space[Any] = cls(**arguments)
    return space
