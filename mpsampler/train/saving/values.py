"""Forms that keep the type of each value in a checkpoint. A pickle is the last resort."""

import logging
import reprlib
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from mpsampler.caller.imports import is_users
from mpsampler.data.space_arguments import space_arguments
from mpsampler.errors import one_line
from mpsampler.store.tagged_json import Pickled
from mpsampler.train.policy_set import ByPolicy
from mpsampler.train.weights import TrainedWeights

_log = logging.getLogger("mpsampler")

_LITERALS = type(None), bool, int, float, str, bytes
#: The only key of a dict that stands for a subclass of dict. It has that class's module and name,
#: the items, and a pickle of the whole.
_SUBCLASS = "$subclass"


def stored(value: Any) -> Any:
    """``value`` with a ``Pickled`` for each part that tagged JSON would give another type."""
    kind = type(value)
    if kind is np.str_:
        return str(value)
    if kind in _LITERALS or _is_of_numbers(value) or _is_gymnasiums(value):
        return value
    if kind in (dict, ByPolicy, TrainedWeights) and _SUBCLASS not in value:
        return {stored(key): stored(item) for key, item in value.items()}
    if kind in (list, tuple, set, frozenset):
        items = [stored(item) for item in value]
        if kind in (list, tuple) or not any(pickled_names(items)):
            return kind(items)
    pickled = _pickled(value)
    if _is_users_dict(kind) and not vars(value):
        return {_SUBCLASS: [kind.__module__, kind.__qualname__, stored(dict(value)), pickled]}
    return pickled


def restored(value: Any) -> Any:
    """The inverse of ``stored``, as far as that imports nothing and calls none of the user's code.

    So a subclass of dict stays pickled, unless this program has already defined it.
    """
    if type(value) in (list, tuple):
        return type(value)(map(restored, value))
    if type(value) is not dict:
        return value
    if _SUBCLASS not in value:
        return {key: restored(item) for key, item in value.items()}
    module, name, items, pickled = restored(value[_SUBCLASS])
    kind: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not _is_users_dict(kind) or any(pickled_names(items)):
        return pickled
    result = dict.__new__(kind)
    dict.update(result, items)
    return result


def pickled_names(value: Any) -> Iterator[str]:
    """The names of the objects in ``value`` that only unpickling can give back."""
    if isinstance(value, Pickled):
        yield value.name
    elif isinstance(value, dict | list | tuple):
        for item in dict.items(value) if isinstance(value, dict) else value:
            yield from pickled_names(item)


def _is_users_dict(kind: Any) -> bool:
    """Whether it is made of ``dict`` and the user's own classes, and has no slots to fill."""
    if not (isinstance(kind, type) and issubclass(kind, dict) and kind is not dict):
        return False
    own = [base for base in kind.__mro__ if base not in (dict, object)]
    return all(is_users(base.__module__) and "__slots__" not in vars(base) for base in own)


def _is_of_numbers(value: Any) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind in "biuf" and value.itemsize <= 8
    return type(value) is np.ndarray and not value.dtype.hasobject


def _is_gymnasiums(value: Any) -> bool:
    """Whether it is a space that its arguments build again."""
    if not (isinstance(value, Space) and type(value).__module__.startswith("gymnasium.spaces.")):
        return False
    return not any(pickled_names(stored(space_arguments(value)[1])))


def _pickled(value: Any) -> Pickled:
    named = value if callable(value) and hasattr(value, "__qualname__") else type(value)
    name = str(named.__qualname__)
    try:
        return Pickled(name, cloudpickle.dumps(value))
    except Exception as error:  # the weights are worth saving all the same
        _log.warning(
            "The checkpoint cannot hold %s (%s). Pass it again when you load the checkpoint.",
            reprlib.repr(value),
            one_line(error),
        )
        return Pickled(name, b"")
