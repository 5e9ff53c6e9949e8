"""Turning a batch of observations into a network's input, and a mask of legal actions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from mpsampler import MeanStdFilter

Array = NDArray[Any]

MASK = "action_mask"


class Inputs(NamedTuple):
    """``features`` is float32, or uint8 for pixels. ``mask`` is None if every action is legal."""

    features: Array
    mask: Array | None


class _Part(NamedTuple):
    path: tuple[Any, ...]
    space: Any
    first_column: int
    pixels: bool


class Encoder:
    """A lone Box keeps its shape. Anything else is laid out as gymnasium's ``flatten`` does.

    Args:
        space: The env's own observation space.
        filtered: Whether a filter has already turned each Box into floats.
    """

    def __init__(self, space: Space[Any], *, filtered: bool) -> None:
        self.space = space
        self._parts: list[_Part] = []
        column = 0
        for path, leaf in _leaves(space, ()):
            is_bytes = isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8
            pixels = is_bytes and not filtered and bool(leaf.high.max() == 255)
            if path != (MASK,):
                self._parts.append(_Part(path, leaf, column, pixels))
            column += spaces.flatdim(leaf)
        if not self._parts:
            raise ValueError(f"The observation space {space} holds nothing to learn from.")
        self.flat_size = column
        first = self._parts[0].space
        self._lone_box = len(self._parts) == 1 and isinstance(first, spaces.Box)
        width = sum(spaces.flatdim(part.space) for part in self._parts)
        self.shape: tuple[int, ...] = (self._lone_box and first.shape) or (width,)
        self.is_image = len(self.shape) == 3 and first.dtype == np.uint8

    def __call__(self, observations: Any) -> Inputs:
        mask = None
        if isinstance(observations, Mapping) and MASK in observations:
            mask = np.asarray(observations[MASK], bool)
            # An episode's last observation may allow nothing, but still needs a value.
            mask = mask | ~mask.any(axis=-1, keepdims=True)
            if not isinstance(self.space, spaces.Dict):  # the sampler moved it from the info
                observations = observations["observation"]
        if self._lone_box:
            part = self._parts[0]
            values = _values(part, observations).reshape(-1, *self.shape)
            return Inputs(values.astype(np.uint8 if part.pixels else np.float32), mask)
        columns = [_flat(part, _values(part, observations)) for part in self._parts]
        return Inputs(np.concatenate(columns, axis=1, dtype=np.float32), mask)

    def filtered(self, observations: Any, observation_filter: MeanStdFilter) -> Any:
        """Raw observations as a sampler would filter them, whether or not they bring a mask."""
        self(observations)  # names a wrong shape, which the filter would broadcast
        if self._was_wrapped(observation_filter) and not isinstance(observations, Mapping):
            return observation_filter({"observation": observations})["observation"]
        return observation_filter(observations)

    def _was_wrapped(self, observation_filter: MeanStdFilter) -> bool:
        """Whether the filter saw observations that the sampler had put in a dict with a mask."""
        mean = observation_filter.mean
        is_dict = isinstance(self.space, spaces.Dict)
        return not is_dict and isinstance(mean, dict) and "observation" in mean

    def describe(self) -> str:
        """Equal for two spaces if a network that was trained on one can read the other."""
        return ", ".join(
            "".join(f"{key}: " for key in part.path)
            + describe_space(part.space)
            + " of pixels" * part.pixels
            for part in self._parts
        )

    def as_arrays(self, observation_filter: MeanStdFilter | None) -> dict[str, Array]:
        """The filter and this encoder, for raw observations after gymnasium's ``flatten``.

        The features are ``clip((x[:, columns] - shift) / scale, -limit, limit)``.
        """
        pieces: list[list[Array]] = []
        for part in self._parts:
            width = spaces.flatdim(part.space)
            shift, scale, limit = 0.0, 255.0 if part.pixels else 1.0, math.inf
            if observation_filter and observation_filter.count and type(part.space) is spaces.Box:
                settings = observation_filter.state_dict()["settings"]
                path = ("observation",) * self._was_wrapped(observation_filter) + part.path
                shift = _at(observation_filter.mean, path)
                scale = _at(observation_filter.std, path) + settings["epsilon"]
                limit = settings["clip"]
            rows = [np.broadcast_to(np.ravel(x), width) for x in (shift, scale, limit)]
            pieces.append([part.first_column + np.arange(width), *rows])
        names = "columns", "shift", "scale", "limit"
        return {name: np.concatenate([own[i] for own in pieces]) for i, name in enumerate(names)}


def describe_space(space: Any) -> str:
    return f"Box{space.shape}" if isinstance(space, spaces.Box) else " ".join(str(space).split())


def describe_actions(space: Any) -> str:
    """With a Box's bounds, since a network's outputs are in their units."""
    if not isinstance(space, spaces.Box):
        return describe_space(space)

    def bound(values: Array) -> str:
        texts = [f"{value + 0.0:.7g}" for value in values.astype(np.float32).ravel().tolist()]
        return texts[0] if len(set(texts)) == 1 else f"[{', '.join(texts)}]"

    return f"{describe_space(space)} from {bound(space.low)} to {bound(space.high)}"


def _leaves(space: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, item in items:
            yield from _leaves(item, (*path, key))
    elif isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        yield path, space
    else:
        raise ValueError(f"Trainers cannot read observations of the space {space}.")


def _at(nest: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        nest = nest[key]
    return nest


def _values(part: _Part, observations: Any) -> Array:
    values = np.asarray(_at(observations, part.path))
    if values.shape[1:] != part.space.shape:
        name = "observation" + "".join(f"[{key!r}]" for key in part.path)
        raise ValueError(f"{name} has shape {values.shape[1:]}, not {part.space.shape}.")
    return values


def _flat(part: _Part, values: Array) -> Array:
    space, rows = part.space, values.reshape(len(values), -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        indices = rows - np.ravel(space.start)
        if ((indices < 0) | (indices >= sizes)).any():
            raise ValueError(f"An observation is outside its space, {space}.")
        return np.hstack([indices[:, [i]] == np.arange(n) for i, n in enumerate(sizes)])
    return rows / np.float32(255) if part.pixels else rows
