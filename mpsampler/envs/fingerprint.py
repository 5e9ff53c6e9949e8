"""A digest of all that some envs hold, to tell whether a call has changed them."""

import hashlib
import io
import pickle
import threading
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from gymnasium.utils import EzPickle

from mpsampler.envs.updates import layers_of
from mpsampler.ipc.signals import raised_by_signal_handler

# These hold no settings, so only their identity counts.
_STATELESS = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.ModuleType,
    io.IOBase,
    type(threading.Lock()),
    type(threading.RLock()),
)


class Fingerprint(NamedTuple):
    """``is_complete`` is False if a part, such as a C++ simulator, does not show its state."""

    digest: bytes
    is_complete: bool


def fingerprint(envs: Sequence[object]) -> Fingerprint:
    layers = [layer for env in envs for layer in layers_of(env)]
    classes = {cls: None for layer in layers for cls in type(layer).__mro__}
    class_attributes = [
        value
        for cls in classes
        for name, value in vars(cls).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(value, "__get__"))
    ]
    digest = hashlib.sha1(usedforsecurity=False)
    pickler = _Pickler(types.SimpleNamespace(write=digest.update), 5)
    pickler.layers = set(map(id, layers))
    try:
        pickler.dump((layers, class_attributes))
    except Exception as error:  # too deep, or changed by another thread on the way
        if raised_by_signal_handler(error):
            raise
        return Fingerprint(b"", False)
    return Fingerprint(digest.digest(), pickler.is_complete)


class _Pickler(pickle.Pickler):
    """Writes a stream that is never read, so each object only has to show its state."""

    layers: set[int]
    is_complete = True

    def reducer_override(self, obj: object) -> Any:
        if obj is int or obj is list:
            return NotImplemented
        if isinstance(obj, _STATELESS):
            return int, (id(obj),)
        try:
            # An env's own way to pickle may hold only its constructor's arguments.
            if id(obj) in self.layers or isinstance(obj, EzPickle):
                return list, (), vars(obj)
            reduced = obj.__reduce_ex__(5)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            self.is_complete = False
            return int, (id(obj),)
        if isinstance(reduced, str):
            return int, (id(obj),)
        # Past the function come its arguments, the state, and iterators of items and of pairs.
        return list, (), (reduced[1:3], [list(items or ()) for items in reduced[3:5]])
