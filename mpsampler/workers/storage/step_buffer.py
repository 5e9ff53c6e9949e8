"""Where a worker's steps go while it collects them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import Field
from mpsampler.data.nest import Array

_CHUNK_BYTES = 2 << 20


class StepBuffer:
    """Takes one step of every active env at a time, and gives them back env by env.

    With a target, steps go straight to their final rows. Without one they are staged in chunks, in
    order of arrival, and copied to their places at the end. Chunks are kept between calls so that
    they stay warm.

    A step's *position* is ``tick * n + row``, counting ticks from the start of the call.
    """

    def __init__(self, fields: Sequence[Field], n: int) -> None:
        self._fields = fields
        self._n = n
        self._chunk_rows = max(n, _CHUNK_BYTES // sum(field.nbytes for field in fields))
        self._chunks: list[list[Array]] = []
        self.begin(list(range(n)), None)

    def begin(self, rows: list[int], target: list[Array] | None) -> None:
        """Start a call. ``target`` has the same number of final rows for each of ``rows``."""
        self._tick = 0
        self._runs = [(0, rows)]  # from this tick on, these rows were stored
        self._width = len(rows)
        self._filled: list[int] = []  # rows used in each chunk
        self._grid: list[Array] = []
        if target is not None:
            self._chunks.clear()
            ticks = len(target[0]) // len(rows)
            self._grid = [
                array.reshape(len(rows), ticks, *array.shape[1:]).swapaxes(0, 1) for array in target
            ]

    def narrow(self, rows: list[int]) -> None:
        """From the next tick on, only ``rows`` are stored."""
        self._runs.append((self._tick, rows))
        self._width = len(rows)

    def advance(self) -> tuple[list[Array], Any]:
        """Room for one tick: assign field j's values to ``arrays[j][index]``."""
        tick = self._tick
        self._tick = tick + 1
        if self._grid:
            return self._grid, tick
        filled = self._filled
        if not filled or filled[-1] + self._width > self._chunk_rows:
            if len(filled) == len(self._chunks):
                self._chunks.append([field.empty(self._chunk_rows) for field in self._fields])
            filled.append(0)
        start = filled[-1]
        filled[-1] = stop = start + self._width
        return self._chunks[len(filled) - 1], slice(start, stop)

    def finish(self) -> bool:
        """End the call. True if the steps are in their target."""
        del self._chunks[2 * len(self._filled) :]
        return bool(self._grid)

    def write(self, arrays: list[Array], places: Array) -> None:
        """Copy the step at each position p to row ``places[p]``, unless that is -1."""
        by_tick = places.reshape(self._tick, self._n)
        stops = [start for start, _ in self._runs[1:]] + [self._tick]
        staged = np.concatenate(
            [
                by_tick[start:stop, rows].ravel()
                for (start, rows), stop in zip(self._runs, stops, strict=True)
            ]
        )
        self.write_staged(arrays, staged)

    def write_staged(self, arrays: list[Array], staged: Array) -> None:
        """Copy the i-th step that was staged to row ``staged[i]``, unless that is -1."""
        start = 0
        for chunk, size in zip(self._chunks, self._filled, strict=False):
            _scatter(arrays, staged[start : start + size], [array[:size] for array in chunk])
            start += size


def _scatter(targets: list[Array], places: Array, sources: list[Array]) -> None:
    kept: Any = slice(None) if places.min() >= 0 else places >= 0
    for target, source in zip(targets, sources, strict=True):
        target[places[kept]] = source[kept]
