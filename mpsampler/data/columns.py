"""Any values as an array with a row for each, with nothing lost or rounded.

The rows have one type however the values were divided among calls, chunks and workers. Lists of
numbers become arrays, whether or not their lengths are equal.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import OBJECT, object_array
from mpsampler.data.nest import Array
from mpsampler.ipc.signals import raised_by_signal_handler

#: numpy's codes for its booleans, and for its real numbers of up to 8 bytes.
TYPE_CODES = "?bhilqBHILQefd"
NUMBERS = frozenset({bool, int, float, *(np.dtype(code).type for code in TYPE_CODES)})
NUMERIC_KINDS = "biufc"
_SEQUENCES = frozenset({np.ndarray, list, tuple})
_FLOATS = frozenset({float, np.float64, np.float32, np.float16})
_LARGEST_EXACT = 2**53  # float64 holds every integer up to here


def column(values: Sequence[object]) -> Array:
    """An array with one row per value: numeric if that keeps every value, else of objects."""
    kinds = set(map(type, values))
    if len(kinds) == 1 and kinds <= NUMBERS:
        try:
            return np.fromiter(values, next(iter(kinds)), len(values))
        except OverflowError:
            return object_array(values)
    if len(kinds) <= 1 and not kinds & _SEQUENCES:
        return object_array(values)
    arrays = list(map(_numeric, values))
    rows = [array[np.newaxis] for array in arrays if array is not None]
    if len(rows) == len(values) and _common_dtype(rows) != OBJECT:
        return np.concatenate(rows)
    return _of_one_type(values, arrays)


def join(arrays: Sequence[Array]) -> Array:
    """Concatenate, as objects if the shapes differ or a common dtype would round a value."""
    if len(arrays) == 1:
        return arrays[0]
    if _common_dtype(arrays) != OBJECT:
        return np.concatenate(arrays)
    joined = np.concatenate([as_objects(array) for array in arrays])
    if np.ndarray not in map(type, joined):
        return joined
    return _of_one_type(values := joined.tolist(), list(map(_numeric, values)))


def as_objects(array: Array) -> Array:
    return array.astype(OBJECT, copy=False) if array.ndim == 1 else object_array(array)


def holds_text(value: object) -> bool:
    """Ask before numpy sees a list: it would give every item the room of the longest string."""
    return not _types_in(value).isdisjoint({str, bytes})


def _types_in(value: object) -> set[type]:
    """The types of all that is not a list, a tuple or a dict, at any depth."""
    found: set[type] = set()
    todo: list[Sequence[Any]] = [[value]]
    while todo:
        items = todo.pop()
        found |= (kinds := set(map(type, items)))
        if kinds & {list, tuple, dict}:
            todo += (item for item in items if type(item) in (list, tuple))
            todo += (list(item.values()) for item in items if type(item) is dict)
    return found - {list, tuple, dict}


def _of_one_type(values: Sequence[object], arrays: Sequence[Array | None]) -> Array:
    """The values as objects. ``arrays`` has those that are numeric as arrays."""
    result, numeric = object_array(values), {}
    other: list[object] | tuple[object, ...] | None = None  # one that no array can stand for
    for row, (value, array) in enumerate(zip(values, arrays, strict=True)):
        if array is not None and array.ndim:
            numeric[row] = array
        elif other is None and (type(value) is list or type(value) is tuple):
            other = value
    if other is not None:  # then those that have become arrays, such as empty ones, turn back
        holds_arrays = np.ndarray in map(type, other)
        for row, array in numeric.items():
            if type(values[row]) is np.ndarray:
                result[row] = type(other)(array if holds_arrays else array.tolist())
    elif numeric:
        filled = [array for array in numeric.values() if array.size]  # [] has no dtype of its own
        dtype = _exact_dtype(filled or list(numeric.values()))
        for row, array in numeric.items():
            result[row] = array if dtype == OBJECT else array.astype(dtype, copy=False)
    return result


def _numeric(value: object) -> Array | None:
    if type(value) in NUMBERS or type(value) is np.ndarray:
        array = np.asarray(value)
    elif type(value) in (list, tuple):
        if not (kinds := _types_in(value)).isdisjoint({str, bytes}):
            return None
        try:
            array = np.array(value)
        except (ValueError, TypeError, RuntimeError) as error:
            if raised_by_signal_handler(error):
                raise
            return None
        if array.dtype.kind in "fc" and not kinds <= _FLOATS:
            sizes = np.abs(array)
            if ((sizes >= _LARGEST_EXACT) & (sizes < np.inf)).any():
                return None  # it may have been an integer
    else:
        return None
    return array if array.dtype.kind in NUMERIC_KINDS else None


def _common_dtype(arrays: Sequence[Array]) -> np.dtype[np.generic]:
    """That of their concatenation."""
    dtype, shape = arrays[0].dtype, arrays[0].shape[1:]
    for array in arrays:
        if array.dtype != dtype or array.shape[1:] != shape:
            break
    else:
        return dtype
    return OBJECT if any(array.shape[1:] != shape for array in arrays) else _exact_dtype(arrays)


def _exact_dtype(arrays: Sequence[Array]) -> np.dtype[np.generic]:
    """One that holds all their values."""
    dtypes = {array.dtype for array in arrays}
    if any(dtype.kind not in NUMERIC_KINDS for dtype in dtypes):
        return OBJECT
    common: np.dtype[np.generic] = np.result_type(*dtypes)
    if common.kind in "fc":
        for array in arrays:
            integers = array.dtype.kind in "iu" and array.size
            if integers and max(int(array.max()), -int(array.min())) > _LARGEST_EXACT:
                return OBJECT
    return common
