"""Turning a batch of observations into a network's input."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.nest import Array, Nest
from mpsampler.networks.masks import MASK, as_rows
from mpsampler.networks.spaces import Path, describe_space, item_at, leaf_spaces
from mpsampler.policies.filters import MeanStdFilter

# Filtered features are cut off at this many standard deviations, also if the filter does not clip.
_FILTERED_LIMIT = 10.0
_READABLE: tuple[type, ...] = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


class _Part(NamedTuple):
    path: Path
    space: Any
    first_column: int
    pixels: bool


class Encoder:
    """A lone Box keeps its shape. Anything else is laid out as gymnasium's ``flatten`` does.

    Args:
        space: The env's own observation space.
        filtered: Whether a filter has already turned each Box into floats.
        raw: Whether pixels keep their values and an action mask is among the features, as the
            models that were written for RLlib expect.
    """

    _filtered = False

    def __init__(self, space: Space[Any], *, filtered: bool, raw: bool = False) -> None:
        self.space, self._filtered = space, filtered
        self._parts: list[_Part] = []
        column = 0
        for path, leaf in leaf_spaces(space):
            if not issubclass(type(leaf), _READABLE):
                raise ValueError(f"Trainers cannot read observations of the space {leaf}.")
            is_bytes = isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8
            pixels = is_bytes and not (filtered or raw) and bool(leaf.high.max() == 255)
            if raw or path[:1] != (MASK,):
                self._parts.append(_Part(path, leaf, column, pixels))
            column += spaces.flatdim(leaf)
        if not self._parts:
            raise ValueError(f"The observation space {space} holds nothing to learn from.")
        self.flat_size = column
        first = self._parts[0].space
        self._lone_box = len(self._parts) == 1 and isinstance(first, spaces.Box)
        width = sum(spaces.flatdim(part.space) for part in self._parts)
        self.shape: tuple[int, ...] = (self._lone_box and first.shape) or (width,)

    def __call__(self, observations: Any) -> Array:
        """The features, as float32, or as uint8 for pixels."""
        wrapped = isinstance(observations, Mapping) and MASK in observations
        if wrapped and not isinstance(self.space, spaces.Dict):  # the sampler moved the info's mask
            observations = observations["observation"]
        if self._lone_box:
            part = self._parts[0]
            values = _values(part, observations).reshape(-1, *self.shape)
            features = values.astype(np.uint8 if part.pixels else np.float32)
        else:
            columns = [_flat(part, _values(part, observations)) for part in self._parts]
            features = np.concatenate(columns, axis=1, dtype=np.float32)
        if self._filtered:
            features.clip(-_FILTERED_LIMIT, _FILTERED_LIMIT, out=features)
        return features

    @property
    def expects_filter(self) -> bool:
        return self._filtered

    @property
    def part_spaces(self) -> list[Any]:
        """The spaces of the arrays that the features hold, in order."""
        return [part.space for part in self._parts]

    def filtered(self, observations: Any, observation_filter: MeanStdFilter) -> Any:
        """Raw observations as a sampler would filter them, whether or not they bring a mask."""
        self(observations)  # names a wrong shape, which the filter would broadcast
        if self._was_wrapped(observation_filter) and not isinstance(observations, Mapping):
            return observation_filter({"observation": observations})["observation"]
        return observation_filter(observations)

    def unfiltered(self, observations: Nest, observation_filter: MeanStdFilter) -> Nest:
        """What the env gave, from a batch's observations and the filter that they passed."""
        wrapped = isinstance(observations, Mapping) and not isinstance(self.space, spaces.Dict)
        boxes = {
            ("observation",) * wrapped + part.path: part.space
            for part in self._parts
            if isinstance(part.space, spaces.Box) and MASK not in part.path
        }
        mean, std = observation_filter.mean, observation_filter.std
        epsilon = observation_filter.state_dict()["settings"]["epsilon"]

        def undo(path: Path, values: Array) -> Array:
            if path not in boxes:
                return values
            if observation_filter.count:
                values = values * (item_at(std, path) + epsilon) + item_at(mean, path)
            dtype = boxes[path].dtype
            return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)

        return _map_with_paths(undo, observations, ())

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
            is_box = type(part.space) is spaces.Box
            if is_box and self._filtered:
                limit = _FILTERED_LIMIT
            if is_box and MASK not in part.path and observation_filter and observation_filter.count:
                settings = observation_filter.state_dict()["settings"]
                path = ("observation",) * self._was_wrapped(observation_filter) + part.path
                shift = item_at(observation_filter.mean, path)
                scale = item_at(observation_filter.std, path) + settings["epsilon"]
            rows = [np.broadcast_to(np.ravel(x), width) for x in (shift, scale, limit)]
            pieces.append([part.first_column + np.arange(width), *rows])
        names = "columns", "shift", "scale", "limit"
        return {name: np.concatenate([own[i] for own in pieces]) for i, name in enumerate(names)}


def as_batch(item: Any, space: Any) -> Nest:
    """One observation or action as a batch of one."""
    if isinstance(item, Mapping):
        # An observation of any other space may come in a dict with its action mask.
        inner = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        return {
            key: as_rows(value) if key == MASK else as_batch(value, inner.get(key))
            for key, value in item.items()
        }
    if isinstance(space, spaces.Tuple):
        if len(item) != len(space):
            raise ValueError(f"A value of {space} has {len(item)} parts, not {len(space)}.")
        return tuple(map(as_batch, item, space.spaces))
    return np.asarray(item)[None]


def _map_with_paths(function: Callable[[Path, Array], Array], nest: Nest, path: Path) -> Nest:
    if isinstance(nest, Mapping):
        return {key: _map_with_paths(function, item, (*path, key)) for key, item in nest.items()}
    if isinstance(nest, tuple):
        return tuple(_map_with_paths(function, item, (*path, i)) for i, item in enumerate(nest))
    return function(path, nest)


def _values(part: _Part, observations: Any) -> Array:
    values = np.asarray(item_at(observations, part.path))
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
