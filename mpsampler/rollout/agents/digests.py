"""Telling whether an agent has changed since its episodes were sampled."""

import contextlib
import functools
import hashlib
import io
import logging
import os
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from mpsampler.envs.modules import digest_of_file, digest_of_module
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.rollout.agents.loading import LoadedAgent
from mpsampler.rollout.agents.policies import RandomPolicy
from mpsampler.train.saving import checkpoints

__all__ = ["digest_of_agent", "digest_of_files"]

_PLAIN = (int, float, complex, str, bytes, np.generic)
# These hold no weights, and their state differs between runs.
_SKIPPED = (
    *(types.ModuleType, type, type(os.environ), io.IOBase, threading.Thread, gymnasium.Env),
    *(logging.Filterer, random.Random, np.random.Generator, np.random.RandomState),
    *(np.random.BitGenerator, np.random.SeedSequence, RandomPolicy),
)


def digest_of_files(source: str | Path) -> str:
    """Of a checkpoint's bytes. A copy that keeps times and sizes would fool anything less."""
    total = hashlib.sha256()
    if isinstance(source, Path):
        folder = checkpoints.find(source)
        for path in sorted(folder.iterdir()) if folder else [source, Path(f"{source}.zip")]:
            if path.is_file():
                total.update(digest_of_file(path))
    return total.hexdigest()


def digest_of_agent(agent: LoadedAgent) -> str:
    """Of the weights, what shapes their use, and the module that the agent names.

    No path counts, because checkpoints get moved, and replaced by later ones.

    Raises:
        ValueError: If that module has been edited since it was imported.
    """
    total = hashlib.sha256()
    own = sys.modules.get(agent.algorithm.rpartition(":")[0])
    if own:
        total.update(digest_of_module(own))
    for piece in _contents(agent, own):
        total.update(piece)
    return total.hexdigest()


def _contents(agent: LoadedAgent, module: types.ModuleType | None) -> Iterator[bytes]:
    """The policy's values, then those of the module's globals.

    A lone number or string among those globals, or among the attributes of their objects, is as
    likely a clock or a process id as a weight. It counts only if the policy's function names it.
    """
    seen: dict[int, Any] = {}  # keeps temporary objects alive, so that no id is used twice
    todo = [(item, False) for item in _attributes(module, False)] if module else []
    todo += [(item, True) for item in _unnamed_settings(agent)]
    todo += [(agent.observation_filter, True), (agent.policy, True)]
    torch = sys.modules.get("torch")
    while todo:
        value, in_policy = todo.pop()
        if isinstance(value, _PLAIN):
            yield f"{value!r},".encode()
            continue
        if value is None or id(value) in seen or isinstance(value, _SKIPPED):
            continue
        seen[id(value)] = value
        if torch and isinstance(value, torch.Tensor):
            dense = value.detach().cpu().to_dense()
            dense = dense.dequantize() if dense.is_quantized else dense
            yield f"{value.dtype}{tuple(value.shape)}".encode()
            yield dense.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            yield f"{value.dtype}{value.shape}".encode()
            yield value.tobytes()
        elif not (torch and isinstance(value, torch.Generator)):
            todo += [(item, in_policy) for item in _inside(value, module, in_policy)]


def _unnamed_settings(agent: LoadedAgent) -> Iterator[Any]:
    """What decides the episodes, but is no weight and has only a name in the config's JSON."""
    yield getattr(agent.policy, "_scaling", None)  # an SB3 model's VecNormalize
    multiagent = agent.config.get("multiagent", {})
    settings = [agent.config.get("env"), multiagent.get("policy_mapping_fn")]
    yield from (own for own in settings if not isinstance(own, str | dict))
    if (matchmaker := multiagent.get("matchmaker")) is not None:
        yield matchmaker


def _inside(value: Any, module: types.ModuleType | None, in_policy: bool) -> list[Any]:
    if isinstance(value, Mapping):
        return [item for pair in value.items() for item in pair]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.flat)
    if isinstance(value, set | frozenset):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, functools.partial):
        return [value.func, getattr(value.func, "__qualname__", None), value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        return _captured(value, module) if in_policy else []
    if isinstance(value, PolicyMap) and module is None:
        return [value.policies]
    found = []
    for name in "get_param_values", "state_dict":
        if hasattr(type(value), name):
            with contextlib.suppress(Exception):  # its attributes then stand in for it
                found.append(getattr(value, name)())
    if module is None and found:  # a loaded network is its weights
        return found
    if module and type(value).__module__ == module.__name__:
        found += _attributes(type(value), False)
    if hasattr(value, "__dict__"):
        return found + _attributes(value, in_policy)
    with contextlib.suppress(Exception):  # slots, or an extension's type
        found.append(np.asarray(value) if hasattr(value, "__array__") else value.__getstate__())
    return found


def _attributes(holder: Any, with_plain: bool) -> list[Any]:
    return [
        item
        for name, item in vars(holder).items()
        if not str(name).startswith("__") and (with_plain or not isinstance(item, _PLAIN))
    ]


def _captured(function: types.FunctionType, module: types.ModuleType | None) -> list[Any]:
    found = [function.__qualname__, function.__defaults__, function.__kwdefaults__]
    if function.__name__ == "<lambda>":  # its name does not tell it from another
        found += [function.__code__.co_names, function.__code__.co_consts]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            found.append(cell.cell_contents)
    if module and str(function.__module__).partition(".")[0] == module.__name__.partition(".")[0]:
        names = (name for name in function.__code__.co_names if not name.startswith("__"))
        found += map(function.__globals__.get, names)
    return found
