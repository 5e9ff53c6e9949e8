"""How a batch's columns lie in a segment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import Field
from mpsampler.data.nest import Array

_ALIGNMENT = 64


class Layout:
    """One column after another, each with a row for every step of the batch."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = [(field.shape, field.dtype, field.nbytes) for field in fields]
        #: Arrays of Python objects cannot be shared; they are pickled with the reply instead.
        self.shareable = not any(field.dtype.hasobject for field in fields)

    def size(self, steps: int) -> int:
        return sum(_aligned(nbytes * steps) for _, _, nbytes in self._fields)

    def columns(self, memory: Any, steps: int, start: int, count: int) -> list[Array]:
        """Views of ``count`` rows from row ``start``, in a batch of ``steps`` rows."""
        columns, offset = [], 0
        for shape, dtype, nbytes in self._fields:
            columns.append(np.ndarray((count, *shape), dtype, memory, offset + start * nbytes))
            offset += _aligned(nbytes * steps)
        return columns


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
