"""Nests: an array, or dicts and tuples with arrays as their leaves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Nest: TypeAlias = Any
#: What chooses rows of an array.
Index: TypeAlias = int | slice | Sequence[int] | Array


def map_nest(function: Callable[..., object], nest: Nest, *others: Nest) -> Nest:
    """Call ``function`` on each leaf of ``nest`` and the matching leaves of ``others``."""
    if isinstance(nest, dict):
        if any(not isinstance(other, dict) or other.keys() != nest.keys() for other in others):
            raise ValueError(f"Not every value is a dict with the keys {list(nest)}.")
        return {
            key: map_nest(function, value, *(other[key] for other in others))
            for key, value in nest.items()
        }
    if isinstance(nest, tuple):
        return tuple(map_nest(function, *items) for items in zip(nest, *others, strict=True))
    return function(nest, *others)


def take(nest: Nest, index: Index) -> Nest:
    """Index the first axis of every leaf."""
    return map_nest(lambda leaf: leaf[index], nest)


def leaves(nest: Nest) -> Iterator[Array]:
    if isinstance(nest, dict | tuple):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves(item)
    else:
        yield nest
