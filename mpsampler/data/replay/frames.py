"""Stacks of frames as rows of ``bytes`` objects, which overlapping stacks share.

Python's reference counts then free a frame when the last stack that has it is dropped.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mpsampler.data.nest import Array

MOST_FRAMES = 32
#: In bytes. A smaller frame would take less room than the means of sharing it.
SMALLEST_FRAME = 64


class Stack(NamedTuple):
    """How one array of an observation is cut. ``shape`` has the axis of the frames first."""

    shape: tuple[int, ...]
    dtype: str
    frames_last: bool

    @classmethod
    def seen_in(cls, before: Array, after: Array) -> "Stack | None":
        """The stack that moved on by one frame between two observations, if there is one."""
        if before.ndim < 2 or before.dtype.hasobject:
            return None
        for axis in 0, -1:
            old, new = np.moveaxis(before, axis, 0), np.moveaxis(after, axis, 0)
            worthwhile = 1 < len(old) <= min(MOST_FRAMES, old.nbytes // SMALLEST_FRAME)
            if worthwhile and np.array_equal(old[1:], new[:-1]):
                return cls(old.shape, old.dtype.str, axis == -1)
        return None

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    def split(self, values: Array, last: Array, earlier: Array | None) -> Array:
        """A row of frames for each of an entry's observations, and then for its ``last``.

        ``earlier`` is the row of the observation at which the entry's episode was cut before.
        """
        size, rows = self.frame_bytes, []
        row = [] if earlier is None else earlier.tolist()
        previous = b"".join(row)
        if self.frames_last:
            values, last = np.moveaxis(values, -1, 1), np.moveaxis(last, -1, 0)
        for stack in (*values, last):
            data = stack.astype(self.dtype, copy=False).tobytes()
            if data == previous:
                pass
            elif previous and data.startswith(memoryview(previous)[size:]):
                row = [*row[1:], data[-size:]]
            else:
                row = [data[start : start + size] for start in range(0, len(data), size)]
            rows.append(row)
            previous = data
        return np.array(rows, object)

    def join(self, rows: Array) -> Array:
        """The observations that ``split`` was given."""
        data = bytearray().join(rows.ravel().tolist())
        values = np.frombuffer(data, self.dtype).reshape(len(rows), *self.shape)
        return np.moveaxis(values, 1, -1) if self.frames_last else values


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
    frames: Array = np.fromiter(map(np.ndarray.tobytes, pieces), object)[packed["indices"]]
    return frames
