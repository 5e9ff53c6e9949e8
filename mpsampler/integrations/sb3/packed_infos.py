"""Infos as bytes. A batch stores infos as arrays, which would change their values' types."""

import functools
import operator
import pickle
import struct
from typing import Any

import numpy as np

from mpsampler.ipc import pickling

_STRUCT_CODES: dict[Any, str] = {
    **dict.fromkeys([float, np.float64], "d"),
    **dict.fromkeys([int, np.int64, np.int32, np.uint8], "q"),
    **dict.fromkeys([bool, np.bool_], "?"),
    np.float32: "f",
}
_WORD = 8  # no value takes more bytes than this
_NUMBERS = 0  # the first byte of an info that is not pickled; a pickle's is 128


def pack(value: Any) -> bytes:
    """An info, or a tuple, in a form that ``unpack`` restores exactly."""
    # Pickling a MuJoCo env's few numpy scalars would take a third as long as its step.
    if type(value) is dict and (layout := _layout(tuple(value), tuple(map(type, value.values())))):
        try:
            return layout[0].pack(_NUMBERS, len(value), *value.values()) + layout[1]
        except struct.error:  # a huge integer
            pass
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):  # it holds a lambda, or a script's class
        return pickle.dumps([bytes(frame) for frame in pickling.dump(value)])


def unpack(packed: bytes) -> Any:
    if packed[0] == _NUMBERS:
        numbers, keys, kinds = _read_layout(packed[2 + _WORD * packed[1] :])
        return dict(
            zip(keys, map(operator.call, kinds, numbers.unpack_from(packed)[2:]), strict=True)
        )
    value = pickle.loads(packed)
    return pickling.load(value) if type(value) is list else value


@functools.lru_cache(256)
def _layout(keys: tuple[Any, ...], kinds: tuple[type, ...]) -> tuple[struct.Struct, bytes] | None:
    """For an info of plain numbers: how to pack them, and the bytes that describe that."""
    if len(keys) > 255 or set(map(type, keys)) != {str} or not _STRUCT_CODES.keys() >= set(kinds):
        return None
    codes = "".join(_STRUCT_CODES[kind] for kind in kinds)
    padding = _WORD * len(keys) - struct.calcsize(f"={codes}")
    fields = f"=BB{codes}{padding}x"
    return struct.Struct(fields), pickle.dumps((fields, keys, kinds))


@functools.lru_cache(256)
def _read_layout(description: bytes) -> tuple[struct.Struct, tuple[str, ...], tuple[type, ...]]:
    fields, keys, kinds = pickle.loads(description)
    return struct.Struct(fields), keys, kinds
