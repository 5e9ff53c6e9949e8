"""How arrays with a row for each step, or for each env, lie in a segment."""

import mmap
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mpsampler.data.fields import Field
from mpsampler.data.nest import Array
from mpsampler.ipc.memory.segments import Segment

_ALIGNMENT = 64

#: How many rows the whole batch has, and the first and the number of those that are meant.
Rows = tuple[int, int, int]


class Target(NamedTuple):
    """A worker's place in a batch: its rows of the steps, and of the last observations."""

    segment: Segment
    steps: Rows
    entries: Rows = (0, 0, 0)


class Layout:
    """One column after another, each with the same number of rows."""

    def __init__(self, fields: Sequence[Field]) -> None:
        # An unpickled dtype is equal to numpy's own, but fails the ``is`` test of quick checks.
        self._fields = [(field.shape, np.dtype(field.dtype.str), field.nbytes) for field in fields]
        #: Arrays of Python objects cannot be shared; they are pickled with the reply instead.
        self.shareable = not any(field.dtype.hasobject for field in fields)
        self.row_bytes = sum(field.nbytes for field in fields)

    def size(self, rows: int) -> int:
        size = 0
        for _, _, nbytes in self._fields:
            size += nbytes * rows + -(nbytes * rows) % _ALIGNMENT
        return size

    def columns(self, memory: mmap.mmap | Array, rows: Rows, offset: int = 0) -> list[Array]:
        """Views of some rows of each column, where the first column begins at ``offset``."""
        total, start, count = rows
        columns: list[Array] = []
        for shape, dtype, nbytes in self._fields:
            columns.append(np.ndarray((count, *shape), dtype, memory, offset + start * nbytes))
            offset += nbytes * total + -(nbytes * total) % _ALIGNMENT
        return columns


class Table(NamedTuple):
    """Shared columns that are made once. Part i has the rows from ``bounds[i]`` to the next."""

    segment: Segment
    fields: tuple[Field, ...]
    bounds: tuple[int, ...]

    @classmethod
    def create(cls, fields: Sequence[Field], bounds: Sequence[int]) -> Self:
        segment = Segment.create(max(1, Layout(fields).size(bounds[-1])))
        return cls(segment, tuple(fields), tuple(bounds))

    def columns(self, part: int | None = None) -> list[Array]:
        """Views of one part's rows, or of all."""
        total = self.bounds[-1]
        start, stop = (0, total) if part is None else self.bounds[part : part + 2]
        return Layout(self.fields).columns(self.segment.memory, (total, start, stop - start))
