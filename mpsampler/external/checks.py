"""Checking what a simulator reports, so that one bad value cannot reach the learner."""

import math
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mpsampler.data.columns import holds_text
from mpsampler.data.fields import DataError, Fields, as_reward
from mpsampler.data.infos import snapshot
from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.data.returns import RECORD
from mpsampler.external.protocol import RequestError

#: Networks compute in float32, in which the squares of much larger numbers soon overflow.
_LARGEST = 1e10
_LONGEST_ID = 256
_LARGEST_INFO = 16_384
_DEEPEST_INFO = 16


class Values:
    """Converts between one value of a space and a nest of arrays with one row."""

    def __init__(self, space: Space[Any], name: str) -> None:
        self._name, self._fields = name, Fields(space, name)
        self._spaces = list(_leaves(space))
        self._is_numeric = not any(field.dtype.hasobject for field in self._fields.flat)

    def read(self, value: Any) -> Nest:
        """A checked copy. A Box's bounds are not enforced, as many envs overstep their own."""
        if self._is_numeric and holds_text(value):
            raise RequestError(f"{self._name} holds text, but its space has only numbers.")
        arrays = self._fields.empty(1)
        try:
            self._fields.write(arrays, 0, value)
        except DataError as error:
            raise RequestError(str(error)) from None
        for field, space, array in zip(self._fields.flat, self._spaces, arrays, strict=True):
            if isinstance(space, spaces.Box):
                _check_finite(field.name, array)
            elif not space.contains(array[0]):
                found = reprlib.repr(array[0].tolist())
                raise RequestError(f"{field.name} is {found}, which is outside {space}.")
        return self._fields.nest(arrays)

    def example(self) -> Any:
        """Some value that ``read`` accepts."""
        return self._fields.nest(
            [
                np.ones(space.shape or (), space.dtype) * getattr(space, "start", 1)
                for space in self._spaces
            ]
        )


def first_row(values: Nest) -> Any:
    """A value as an env takes it, from a nest of arrays with one row."""

    def row(array: Array) -> Any:
        return int(array[0]) if array.ndim == 1 and array.dtype.kind in "iu" else array[0].copy()

    return map_nest(row, values)


def read_reward(value: Any, so_far: float, name: str = "reward") -> float:
    """``so_far`` plus a checked reward."""
    try:
        total = None if holds_text(value) else so_far + as_reward(value)
    except (ValueError, OverflowError):
        total = None
    if total is None:
        raise RequestError(f"{name} must be one number, not {reprlib.repr(value)}.")
    if not abs(total) <= _LARGEST:
        raise _too_large(name, total)
    return total


def read_info(info: Any) -> dict[Any, Any]:
    """A checked copy. "_a" becomes "info/_a", or it could clash with the mask of another's "a"."""
    if not isinstance(info, Mapping):
        raise RequestError(f"info must be a dict, not {reprlib.repr(info)}.")
    if _size(info, _DEEPEST_INFO) > _LARGEST_INFO:
        raise RequestError(f"info holds more than the limit of {_LARGEST_INFO} values or letters.")
    if isinstance(record := info.get(RECORD), Mapping) and {"r", "l"} <= record.keys():
        read_reward(record["r"], 0.0, f'info["{RECORD}"]["r"]')  # the trainer reports this return
    return {
        f"info/{key}" if str(key).startswith("_") else key: snapshot(value)
        for key, value in info.items()
    }


def check_fields(name: str, fields: Any, required: Collection[str], known: Collection[str]) -> None:
    if not isinstance(fields, dict):
        raise RequestError(f"{name} must be an object, not {reprlib.repr(fields)}.")
    for key in fields:
        if key not in known:
            raise RequestError(f"{name} has no field {reprlib.repr(key)}. It has {list(known)}.")
    for key in required:
        if key not in fields:
            raise RequestError(f"{name} needs the field {key!r}.")


def check_id(name: str, value: Any) -> None:
    if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_ID:
        raise RequestError(
            f"{name} must be a string of 1 to {_LONGEST_ID} characters, not {reprlib.repr(value)}."
        )


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}.")


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or not 0 <= value <= _LARGEST:
        raise RequestError(f"{name} must be a whole number, 0 or more, not {reprlib.repr(value)}.")


def _size(value: Any, depth: int) -> int:
    is_nest = isinstance(value, Mapping | list | tuple)
    shape = value.shape if isinstance(value, np.ndarray) else ()
    if is_nest + len(shape) > depth:
        raise RequestError(f"info is nested more deeply than the limit of {_DEEPEST_INFO} levels.")
    if not is_nest:
        # An empty array's other axes count, as numpy refuses to stack those that are too long.
        return len(value) if isinstance(value, str) else math.prod(max(n, 1) for n in shape)
    items = [*value, *value.values()] if isinstance(value, Mapping) else value
    if len(items) > _LARGEST_INFO:
        return len(items)
    return 1 + sum(_size(item, depth - 1) for item in items)


def _check_finite(name: str, array: Array) -> None:
    if array.itemsize > 1 and not (fits := np.abs(array, dtype=np.float64) <= _LARGEST).all():
        raise _too_large(name, array[~fits][0])


def _too_large(name: str, value: float) -> RequestError:
    found = "NaN" if np.isnan(value) else value
    return RequestError(f"{name} holds {found}, but must be finite and within ±{_LARGEST:g}.")


def _leaves(space: Space[Any]) -> Iterator[Space[Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for item in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaves(item)
    else:
        yield space
