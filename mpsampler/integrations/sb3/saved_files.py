"""Reading the files that SB3 saves, without running the pickles in them.

A pickle is read as a list of what it would call. Arrays, spaces and the libraries' own network
classes are then built from that list here. Anything else needs ``allow_pickle``.
"""

import base64
import io
import json
import os
import pickle
import pkgutil
import zipfile
from collections.abc import Collection
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import open_path

__all__ = ["read_model", "read_vec_normalize"]

_SERIALIZED = ":serialized:"
_VEC_NORMALIZE = "stable_baselines3.common.vec_env.vec_normalize:VecNormalize"
_NETWORK_MODULES = ("stable_baselines3.", "sb3_contrib.", "torch.nn.modules.", "torch.optim.")
_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict)
_HOLDERS: dict[str, type] = {f"{c.__module__}:{c.__name__}": c for c in (*_SPACES, RunningMeanStd)}


def read_model(
    file: Any, keys: Collection[str], allow_pickle: bool
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Those of the model's attributes that are among ``keys``, and its policy's weights."""
    if not isinstance(file, io.BufferedIOBase):
        with open_path(os.fspath(file), "r", suffix="zip") as opened:
            return read_model(opened, keys, allow_pickle)
    try:
        with zipfile.ZipFile(file) as archive:
            data, weights = json.loads(archive.read("data")), archive.read("policy.pth")
    except (zipfile.BadZipFile, KeyError):
        raise ValueError("The file does not hold a whole SB3 model.") from None
    found = {key: data[key] for key in keys if key in data}
    for key, value in found.items():
        if isinstance(value, dict) and _SERIALIZED in value:
            pickled = base64.b64decode(value[_SERIALIZED])
            found[key] = pickle.loads(pickled) if allow_pickle else _build(_calls_in(pickled))
    return found, torch.load(io.BytesIO(weights), map_location="cpu", weights_only=True)


def read_vec_normalize(
    path: str | os.PathLike[str], keys: Collection[str], allow_pickle: bool
) -> dict[str, Any]:
    """Those of a saved ``VecNormalize``'s attributes that are among ``keys``."""
    with open_path(os.fspath(path), "r", suffix="pkl") as file:
        pickled = file.read()
    if allow_pickle:
        state = getattr(pickle.loads(pickled), "__dict__", {})
    elif isinstance(saved := _calls_in(pickled), _Call):
        if saved.name != _VEC_NORMALIZE:
            raise _refusal(saved.name)
        state = _build({key: saved.state[key] for key in keys if key in saved.state})
    else:
        state = {}
    if "norm_obs" not in state:
        raise ValueError(f"{path} does not hold a VecNormalize.")
    return {key: state[key] for key in keys if key in state}


class _Call:
    """What a pickle does with one name. The class itself stands for the name alone."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        call = super().__new__(cls)
        call.arguments, call.items = arguments, {}
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, items: list[Any]) -> None:
        """No sequence of a class of its own is built, so its items do not matter."""


class _CallReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Call]:
        return type("Call", (_Call,), {"name": f"{module}:{name}"})


def _calls_in(pickled: bytes) -> Any:
    try:
        return _CallReader(io.BytesIO(pickled)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"A pickle in the file is damaged: {error}.") from None
    except (TypeError, AttributeError):  # it goes on to use what it has built
        raise _refusal("a class or function of its own") from None


def _build(value: Any) -> Any:
    if isinstance(value, dict):
        return {_build(key): _build(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return type(value)(map(_build, value))
    if isinstance(value, type) and issubclass(value, _Call):
        return _network_class(value.name)
    if not isinstance(value, _Call):
        return value
    if value.name in _HOLDERS:
        holder: Any = object.__new__(_HOLDERS[value.name])
        vars(holder).update(_build({**value.state, "_np_random": None}))
        return holder
    if value.name == "collections:OrderedDict":
        return _build(value.items)
    return _numpy_value(value)


def _numpy_value(call: _Call) -> Any:
    """numpy's own unpickling trusts its input, so only bytes and plain dtypes reach it."""
    match call.name.replace("numpy.core", "numpy._core"), call.arguments, call.state:
        case "numpy:dtype", (str(code), *_), (_, str(order), *_) if code[:1] in tuple("biuf"):
            return np.dtype(order + code)
        case "numpy._core.multiarray:scalar", (dtype, data), _:
            return _array(data, dtype, (), "C")[()]
        case "numpy._core.numeric:_frombuffer", (data, dtype, shape, order), _:
            return _array(data, dtype, shape, order)
        case "numpy._core.numeric:_frombuffer", (data, dtype, shape, "K", axes), _:
            return _array(data, dtype, shape, "C").transpose(axes)
        case "numpy._core.numeric:_frombuffer", (data, dtype, shape, order, None), _:
            return _array(data, dtype, shape, order)
        case "numpy._core.multiarray:_reconstruct", _, (_, shape, dtype, is_fortran, data):
            return _array(data, dtype, shape, "F" if is_fortran else "C")
    raise _refusal(call.name)


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    return np.frombuffer(data, _build(dtype)).reshape(shape, order=order).copy()


def _network_class(name: str) -> type:
    if name.startswith(_NETWORK_MODULES):
        found = pkgutil.resolve_name(name)
        is_own = isinstance(found, type) and f"{found.__module__}:{found.__name__}" == name
        if is_own and issubclass(found, torch.nn.Module | torch.optim.Optimizer):
            own: type = found
            return own
    raise _refusal(name)


def _refusal(name: str) -> ValueError:
    return ValueError(
        f"Loading the file would run code that it holds or names: {name!a}. If you trust it, use "
        "--allow-pickle, or allow_pickle=True in Python."
    )
