"""Walking the Dicts and Tuples of a space, and counting its options."""

import reprlib
from collections.abc import Iterator
from typing import Any

from gymnasium import Space, spaces

from mpsampler.data.nest import Nest

#: The keys and indices that lead to one array of an observation or an action.
Path = tuple[Any, ...]


def leaf_spaces(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not isinstance(space, Space):
        raise ValueError(
            f"{reprlib.repr(space)} is a {type(space).__module__}.{type(space).__name__}, not a "
            "gymnasium space. An env written for the old gym package must be ported or wrapped."
        )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, item in items:
            yield from leaf_spaces(item, (*path, key))
    else:
        yield path, space


def item_at(nest: Nest, path: Path) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def nested(space: Any, items: Iterator[Any]) -> Nest:
    """An item for each of the space's leaves, put into its dicts and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: nested(inner, items) for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(inner, items) for inner in space.spaces)
    return next(items)


def choice_sizes(space: Any) -> list[int]:
    """The number of options in each discrete choice of a space.

    A Discrete is one choice, and so is each element of a MultiDiscrete or a MultiBinary.
    """
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [size for _, leaf in leaf_spaces(space) for size in choice_sizes(leaf)]
    return []


def describe_space(space: Any) -> str:
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())
