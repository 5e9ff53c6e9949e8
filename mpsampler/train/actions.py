"""Between a network's outputs and the actions of any space."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.nest import Array, Nest
from mpsampler.train.encoding import Path, describe_space, item_at, leaf_spaces

#: The score of an illegal option. Minus infinity would make the entropy NaN.
ILLEGAL = -1e30

# Envs write "no bound" as infinity, and also as the largest number of their dtype.
_LARGEST_BOUND = 1e9


class Choices(NamedTuple):
    """A batch of actions as a network sees them. Either array may have no columns.

    Attributes:
        indices: The option taken in each discrete choice, counted from 0.
        numbers: The elements of the Boxes, before they are scaled and clipped.
    """

    indices: Array
    numbers: Array


class ActionCoder:
    """Splits an action space into discrete choices and real numbers.

    A Discrete is one choice, and so is each element of a MultiDiscrete or MultiBinary. A network
    outputs a score for each option of each choice, and then a mean for each number.

    Args:
        scaled: Whether -1 and 1 stand for a Box's bounds. If not, numbers are in the env's units.

    Attributes:
        options: For each choice, the outputs that score its options, padded to one length.
        padding: To add to those scores, so that padding is never chosen.
        centre: With ``scale``, turns numbers into the env's units.
    """

    def __init__(self, space: Space[Any], *, scaled: bool) -> None:
        self.space = space
        self._leaves: list[tuple[Path, Any, slice]] = []  # with their columns in ``Choices``
        sizes: list[int] = []
        bounds = np.empty((2, 0))
        for path, leaf in leaf_spaces(space):
            if isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f":
                first = bounds.shape[1]
                bounds = np.hstack([bounds, [leaf.low.ravel(), leaf.high.ravel()]])
            else:
                first = len(sizes)
                sizes += _sizes(leaf)
            self._leaves.append((path, leaf, slice(first, first + math.prod(leaf.shape))))
        self.low, self.high = bounds
        self.n_scores, self.n_numbers = sum(sizes), len(self.low)
        self.n_outputs = self.n_scores + self.n_numbers
        counts, places = np.array(sizes, np.int64)[:, None], np.arange(max(sizes, default=1))
        self.options = counts.cumsum(0) - counts + np.minimum(places, counts - 1)
        self.padding = np.where(places < counts, 0, 2 * ILLEGAL).astype(np.float32)
        self.centre, self.scale = np.zeros(self.n_numbers), np.ones(self.n_numbers)
        if scaled:
            self.centre, self.scale = _scaling(self.low, self.high)

    def choose(
        self,
        outputs: Array,
        mask: Array | None,
        rng: np.random.Generator | None = None,
        std: Array | float = 1.0,
    ) -> Choices:
        """The best legal choices. With ``rng``, draws from the softmax and around the means."""
        scores, numbers = outputs[:, : self.n_scores], outputs[:, self.n_scores :]
        if rng is not None and self.n_numbers:
            numbers = numbers + std * rng.standard_normal(numbers.shape, np.float32)
        if not self.n_scores:
            return Choices(np.empty((len(outputs), 0), np.int64), numbers)
        if rng is not None:
            scores = scores + rng.gumbel(size=scores.shape)
        if mask is not None:
            scores = np.where(mask, scores, ILLEGAL)
        return Choices((scores[:, self.options] + self.padding).argmax(axis=2), numbers)

    def decode(self, choices: Choices) -> Nest:
        """The actions for the env."""
        numbers = choices.numbers
        if self.n_numbers:
            numbers = np.minimum(
                np.maximum(self.centre + self.scale * numbers, self.low), self.high
            )
        arrays = []
        for _, leaf, columns in self._leaves:
            if isinstance(leaf, spaces.Box):
                values = numbers[:, columns].reshape(-1, *leaf.shape)
            else:
                values = choices.indices[:, columns].reshape(-1, *leaf.shape) + _start(leaf)
            arrays.append(values.astype(leaf.dtype))
        return nested(self.space, iter(arrays))

    def encode(self, actions: Nest) -> Choices:
        """The inverse of ``decode``, but for its clipping."""
        indices: list[Array] = []
        numbers: list[Array] = []
        for path, leaf, _ in self._leaves:
            values = np.asarray(item_at(actions, path)) - _start(leaf)
            values = values.reshape(len(values), -1)
            (numbers if isinstance(leaf, spaces.Box) else indices).append(values)
        nothing = values[:, :0]
        scaled = (np.hstack([nothing, *numbers]) - self.centre) / np.where(
            self.scale, self.scale, 1
        )
        return Choices(np.hstack([nothing, *indices]).astype(np.int64), scaled.astype(np.float32))

    def as_features(self, actions: Nest) -> Array:
        """Actions as a network's input: each choice one-hot, and then the numbers."""
        indices, numbers = self.encode(actions)
        features = np.zeros((len(indices), self.n_outputs), np.float32)
        np.put_along_axis(features, self.options[:, 0] + indices, 1, axis=1)
        features[:, self.n_scores :] = numbers
        return features

    def describe(self) -> str:
        """Equal for two spaces if a network that was trained on one can act in the other."""
        return ", ".join(
            "".join(f"{key}: " for key in path) + _describe(leaf) for path, leaf, _ in self._leaves
        )


def _sizes(space: Any) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(n) for n in space.nvec.ravel()]
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    raise ValueError(
        "Trainers need Discrete actions, MultiDiscrete, MultiBinary or a Box of floats, alone or "
        f"in a Tuple or Dict, not {space}."
    )


def _start(space: Any) -> Any:
    return getattr(space, "start", 0)


def _scaling(low: Array, high: Array) -> tuple[Array, Array]:
    """A missing bound counts as -1 or 1, or as lying 2 from the other bound if that is wider."""
    has_low, has_high = np.abs(low) < _LARGEST_BOUND, np.abs(high) < _LARGEST_BOUND
    low = np.where(has_low, low, np.where(has_high, np.minimum(high - 2, -1), -1))
    high = np.where(has_high, high, np.maximum(low + 2, 1))
    return (low + high) / 2, (high - low) / 2


def nested(space: Any, arrays: Iterator[Any]) -> Nest:
    """An array for each of the space's leaves, put into its dicts and tuples."""
    if isinstance(space, spaces.Dict):
        return {key: nested(item, arrays) for key, item in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(item, arrays) for item in space.spaces)
    return next(arrays)


def _describe(space: Any) -> str:
    if not isinstance(space, spaces.Box):
        return describe_space(space)

    def bound(values: Array) -> str:
        texts = [f"{value + 0.0:.7g}" for value in values.astype(np.float32).ravel().tolist()]
        return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"

    return f"{describe_space(space)} from {bound(space.low)} to {bound(space.high)}"
