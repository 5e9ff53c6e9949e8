"""Noticing that an object has changed since the workers were given their copies of it."""

import hashlib
import types
from typing import Any

import gymnasium
import torch

from mpsampler.caller.imports import is_users
from mpsampler.data.fields import to_numpy
from mpsampler.ipc import pickling

#: Reading an env's ``spec``, or sampling from one of its spaces, fills these in.
_CACHES = frozenset({"_cached_spec", "_np_random", "_np_random_seed"})


def digest(value: object) -> bytes:
    """Of all that ``value`` holds. Code and torch modules count only by their identity."""
    result = hashlib.sha1(usedforsecurity=False)
    for frame in pickling.dump(value, reducer=_describe):
        result.update(frame)
    return result.digest()


def _describe(obj: Any) -> tuple[Any, ...] | None:
    if isinstance(obj, gymnasium.Env | gymnasium.Space):
        return tuple, (), {name: value for name, value in vars(obj).items() if name not in _CACHES}
    if isinstance(obj, torch.Tensor):
        return tuple, (), to_numpy(obj).tobytes()
    if isinstance(obj, torch.nn.Module):
        return tuple, (), id(obj)
    if isinstance(obj, type | types.FunctionType) and is_users(str(obj.__module__)):
        return tuple, (), id(obj)
    return None
