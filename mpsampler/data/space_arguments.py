"""Spaces as the names of gymnasium's classes and the arguments that build them."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.nest import Array
from mpsampler.data.spec import AnySpace

__all__ = ["CustomSpace", "build_space", "space_arguments"]


class CustomSpace(Space[object]):
    """Stands in for a space that is not one of gymnasium's, whose code was not stored.

    Attributes:
        name: The module and name of the original's class.
    """

    def __init__(self, name: str, shape: tuple[int, ...] | None, dtype: str | None) -> None:
        super().__init__(shape, dtype)
        self.name = name

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def contains(self, x: object) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomSpace) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"CustomSpace({self.name})"


def space_arguments(space: AnySpace) -> tuple[str, dict[str, Any]]:
    """The name of the space's class, and the arguments that build it."""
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
    own = f"{type(space).__module__}.{type(space).__qualname__}"
    # A subclass need not have called Space's constructor.
    shape, kind = getattr(space, "shape", None), getattr(space, "dtype", None)
    return "CustomSpace", {
        "name": space.name if isinstance(space, CustomSpace) else own,
        "shape": shape,
        "dtype": None if kind is None else np.dtype(kind).str,
    }


def _bound(bound: Array) -> Array | np.generic:
    """One number where that says it all: an image's bounds are as large as two of its frames."""
    uniform = bound.size and bound.dtype != bool and (bound == bound.flat[0]).all()
    return bound.flat[0] if uniform else bound


def build_space(kind: str, arguments: dict[str, Any]) -> AnySpace:
    """The inverse of ``space_arguments``."""
    cls = CustomSpace if kind == "CustomSpace" else getattr(spaces, kind, None)
    if not (isinstance(cls, type) and issubclass(cls, Space)):
        raise ValueError(f"unknown space {kind}")
    if kind == "Box":
        for key in "low", "high":
            arguments[key] = np.full(arguments["shape"], arguments[key], arguments["dtype"])
    space: AnySpace = cls(**arguments)
    return space
