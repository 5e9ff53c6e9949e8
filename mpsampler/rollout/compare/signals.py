"""An episode's observations and actions as named columns of numbers."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.nest import Array, Nest

#: A spectrum for every pixel of an Atari frame would take 100 MB for each agent.
MOST_COLUMNS = 1024


class Signals(NamedTuple):
    """``values`` has a row per step and a column per name. ``left_out`` names the non-numbers."""

    names: tuple[str, ...]
    values: Array
    left_out: tuple[str, ...]


def signals_of(entry: EpisodeBatch, kind: str, steps: int, prefix: str = "") -> Signals:
    """The first ``steps`` rows of one entry's "action" or "observation".

    Raises:
        ValueError: If any of them is NaN or infinite.
    """
    names: list[str] = []
    left_out = []
    columns = [np.empty((min(steps, len(entry.rewards)), 0))]
    nest = entry.actions if kind == "action" else entry.observations
    for name, array in _named_arrays(nest, prefix + kind):
        if array.dtype.kind not in "biuf":
            left_out.append(name)
            continue
        indices, values = _in_blocks(array[:steps])
        names += [f"{name}[{', '.join(index)}]" if index else name for index in indices]
        columns.append(values)
    values = np.concatenate(columns, axis=1)
    if not np.isfinite(values).all():
        step, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(f"{names[column]} is {values[step, column]} at step {step}.")
    return Signals(tuple(names), values, tuple(left_out))


def _named_arrays(nest: Nest, name: str) -> Iterator[tuple[str, Array]]:
    if isinstance(nest, dict | tuple):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _named_arrays(item, f"{name}[{key!r}]")
    else:
        yield name, nest


def _in_blocks(array: Array) -> tuple[Iterator[tuple[str, ...]], Array]:
    """Each column's index, and the columns. A large array is averaged over blocks."""
    shape = np.array(array.shape[1:], int)
    widths = np.ones_like(shape)
    while (counts := -(-shape // widths)).prod() > MOST_COLUMNS:
        widths[counts.argmax()] *= 2
    labels = []
    for axis, (size, width) in enumerate(zip(shape.tolist(), widths.tolist(), strict=True), 1):
        spans = [(start, min(start + width, size)) for start in range(0, size, width)]
        labels.append([f"{start}:{end}" if width > 1 else str(start) for start, end in spans])
        if width > 1:
            blocks = np.split(array, range(width, size, width), axis)
            array = np.stack([block.mean(axis, dtype=np.float64) for block in blocks], axis)
    return itertools.product(*labels), array.reshape(len(array), -1).astype(np.float64)
