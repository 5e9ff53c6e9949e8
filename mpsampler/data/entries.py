"""Vectorised arithmetic on flat arrays that hold one entry after another."""

import numpy as np

from mpsampler.data.nest import Array


def first_rows(lengths: Array) -> Array:
    rows: Array = np.cumsum(lengths) - lengths
    return rows


def last_rows(lengths: Array) -> Array:
    rows: Array = np.cumsum(lengths) - 1
    return rows


def positions(ids: Array, among: Array) -> Array:
    """Where each of ``ids`` stands in ``among``, which has them all."""
    order = among.argsort()
    found: Array = order[np.searchsorted(among, ids, sorter=order)]
    return found


def offsets(lengths: Array) -> Array:
    """For each step, how far into its entry it is."""
    steps: Array = np.arange(lengths.sum()) - np.repeat(first_rows(lengths), lengths)
    return steps


def rows_of(lengths: Array, which: Array) -> Array:
    """The steps of the entries with these numbers, in this order."""
    rows: Array = np.repeat(first_rows(lengths)[which], lengths[which]) + offsets(lengths[which])
    return rows


def shift(values: Array, last_values: Array, lengths: Array) -> Array:
    """For each step the next step's value, and ``last_values`` at the entries' ends."""
    result = np.empty(values.shape, np.result_type(values, last_values))
    result[:-1] = values[1:]
    result[last_rows(lengths)] = last_values
    return result


def pad(values: Array, lengths: Array, width: int) -> Array:
    """One row of ``width`` steps per entry, filled up with zeros, or None for objects."""
    shape = (len(lengths), width, *values.shape[1:])
    result = np.empty(shape, object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
    result[np.arange(width) < lengths[:, np.newaxis]] = values
    return result


def discounted_sums(values: Array, lengths: Array, factor: float) -> Array:
    """For each step t, the sum of ``factor**k * values[t + k]`` to the end of its entry.

    Each pass doubles the number of terms summed. Unlike a cumulative sum divided by powers of
    ``factor``, this neither underflows nor lets one entry's NaN or rounding reach another.
    """
    sums = values.astype(np.float64)
    ahead = np.repeat(lengths, lengths) - offsets(lengths) - 1
    reach = 1
    while reach < lengths.max(initial=0) and factor != 0:
        sums[:-reach] += np.where(ahead[:-reach] >= reach, factor * sums[reach:], 0.0)
        reach, factor = 2 * reach, factor * factor
    return sums
