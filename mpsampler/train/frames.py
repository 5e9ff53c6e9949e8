"""Observations as rows of shared frames, so that overlapping stacks are stored once."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.nest import Array, Nest, leaves, map_nest, take

_MOST_FRAMES = 32
_SMALLEST_FRAME = 64  # in bytes; a smaller one would take less room than the means of sharing it


class _Layout(NamedTuple):
    """``shape`` has the axis of the frames first; ``axis`` is where a batch has it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axis: int
    columns: slice


class FrameCodec:
    """Cuts each array of an observation into frames, each of which is one ``bytes`` object.

    An array with no short first or last axis is one frame. Equal frames are the same object, so
    Python's reference counts free a frame when the last observation that has it is dropped.

    Args:
        example: A batch of observations.
        version: From 2 on, an array with four axes is a stack of images along its first.
    """

    def __init__(self, example: Nest, version: int = 2) -> None:
        self.version = version
        self.example = map_nest(np.copy, take(example, slice(0)))
        self._layouts: list[_Layout] = []
        self.width = 0
        for array in leaves(example):
            shape = array.shape[1:]
            axis, count = 1, 1
            if len(shape) > 1:
                count = shape[0] if len(shape) == 4 and version > 1 else min(shape[0], shape[-1])
                axis = 1 if count == shape[0] else -1
                if (
                    count > _MOST_FRAMES
                    or math.prod(shape) * array.itemsize < _SMALLEST_FRAME * count
                ):
                    axis, count = 1, 1
            if axis == -1:
                shape = (count, *shape[:-1])
            columns = slice(self.width, self.width + count)
            self._layouts.append(_Layout(shape, array.dtype, axis, columns))
            self.width += count

    def split(self, observations: Nest, known: dict[bytes, bytes]) -> Array:
        """A row of frames for each observation. ``known`` holds frames to reuse, and grows."""
        parts = []
        for layout, array in zip(self._layouts, leaves(observations), strict=True):
            values = array.astype(layout.dtype, copy=False)
            if layout.axis != 1:
                values = np.moveaxis(values, layout.axis, 1)
            count = layout.columns.stop - layout.columns.start
            frames = map(np.ndarray.tobytes, values.reshape(len(values) * count, -1))
            shared = (known.setdefault(frame, frame) for frame in frames)
            parts.append(np.fromiter(shared, object).reshape(len(values), count))
        return np.hstack(parts)

    def join(self, rows: Array) -> Nest:
        """The observations that ``split`` was given."""
        arrays = []
        for shape, dtype, axis, columns in self._layouts:
            data = bytearray().join(rows[:, columns].ravel().tolist())
            values = np.frombuffer(data, dtype).reshape(len(rows), *shape)
            arrays.append(values if axis == 1 else np.moveaxis(values, 1, axis))
        remaining = iter(arrays)
        return map_nest(lambda _: next(remaining), self.example)


def pack(rows: Array) -> dict[str, Array]:
    """An array of frames as plain arrays, which hold each distinct frame once."""
    numbers: dict[bytes, int] = {}
    indices = [numbers.setdefault(frame, len(numbers)) for frame in rows.ravel().tolist()]
    return {
        "data": np.frombuffer(b"".join(numbers), np.uint8),
        "sizes": np.array([len(frame) for frame in numbers], np.int64),
        "indices": np.array(indices, np.int64).reshape(rows.shape),
    }


def unpack(packed: Mapping[str, Array]) -> Array:
    """The inverse of ``pack``."""
    pieces = np.split(packed["data"], packed["sizes"].cumsum()[:-1])
    return np.fromiter(map(np.ndarray.tobytes, pieces), object)[packed["indices"]]
