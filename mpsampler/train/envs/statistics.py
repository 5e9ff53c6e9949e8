"""The running statistics of an env's normalising wrappers, without which weights mean little."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper

from mpsampler import Sampler

#: The ``mean``, ``var`` and ``count`` of each of an env's normalisers, by "Wrapper.attribute".
Statistics = dict[str, dict[str, Any]]

_MOMENTS = "mean", "var", "count"


def read(env: Any) -> Statistics:
    """A copy of the statistics in ``env``, its wrappers and the envs that it holds."""
    return {
        name: {key: np.array(getattr(normaliser, key)) for key in _MOMENTS}
        for name, _, normaliser in _normalisers(env)
    }


def write(statistics: Statistics, env: Any, *, frozen: bool = False) -> None:
    """Give ``env`` those of the statistics that it has a place for.

    Args:
        frozen: Whether to switch off ``update_running_mean``, which gymnasium's wrappers have.
    """
    for name, wrapper, normaliser in _normalisers(env):
        if name in statistics:
            for key, value in statistics[name].items():
                setattr(normaliser, key, np.array(value)[()])
            if frozen and hasattr(type(wrapper), "update_running_mean"):
                wrapper.update_running_mean = False


class Reachable(VectorWrapper):
    """A sampler passes functions to a vector env's envs, but calls a method on its wrappers."""

    def read_statistics(self) -> Statistics:
        return read(self)

    def freeze_statistics(self, statistics: Statistics) -> None:
        write(statistics, self, frozen=True)


def read_all(sampler: Sampler, *, vector: bool) -> list[list[Statistics]]:
    """By worker, those of each env."""
    every = sampler.call("read_statistics" if vector else read)
    each = math.ceil(len(every) / len(sampler.worker_pids))
    return [every[first : first + each] for first in range(0, len(every), each)]


def freeze_all(sampler: Sampler, statistics: Statistics, *, vector: bool) -> None:
    """Rebuilt envs need only the latest statistics, so the sampler is told to keep no others."""
    function = "freeze_statistics" if vector else _freeze
    sampler._call((function, (statistics,), {}), "freeze_statistics", sets=True)


def _freeze(env: Any, statistics: Statistics) -> None:
    write(statistics, env, frozen=True)


def frozen_with(statistics: Statistics, env: Any) -> Any:
    """A wrapper, for envs in which a policy plays and no longer learns."""
    write(statistics, env, frozen=True)
    return env


def pooled(by_worker: Sequence[Sequence[Statistics]]) -> Statistics:
    """The statistics of all that several envs have seen. Its count is that of one of them."""
    every = [own for worker in by_worker for own in worker]
    result: Statistics = {}
    for name in dict.fromkeys(name for own in every for name in own):
        means, variances, counts = (
            np.array([own[name][key] for own in every if name in own]) for key in _MOMENTS
        )
        average = functools.partial(np.average, axis=0, weights=counts if counts.any() else None)
        mean = average(means.astype(np.float64))
        result[name] = {
            "mean": np.asarray(mean, np.result_type(means, np.float32)),
            "var": np.asarray(
                average(variances + np.square(means - mean)), np.result_type(variances, np.float32)
            ),
            "count": np.asarray(counts.mean()),
        }
    return result


def check_fit(saved: Statistics, own: Statistics) -> None:
    """Raise ``ValueError`` unless an env with ``own`` normalises what the trained one did."""
    for name, moments in saved.items():
        if name.startswith("NormalizeReward."):  # a policy acts alike without it
            continue
        if name not in own or own[name]["mean"].shape != moments["mean"].shape:
            raise ValueError(f"it was trained with the statistics {name}, which this env lacks.")


def _normalisers(env: Any) -> Iterator[tuple[str, Any, Any]]:
    """The name and the holder of each object in the form of gymnasium's ``RunningMeanStd``."""
    envs, seen, repeats = [env], {id(env)}, Counter[str]()
    for holder in envs:
        for attribute, item in _held_by(holder):
            if id(item) in seen:
                continue
            if hasattr(type(item), "step") and hasattr(type(item), "reset"):
                envs.append(item)
                seen.add(id(item))
            elif _attributes(item).keys() >= set(_MOMENTS):
                seen.add(id(item))
                name = f"{type(holder).__name__}.{attribute}"
                repeats[name] += 1
                yield name + f" {repeats[name]}" * (repeats[name] > 1), holder, item


def _held_by(holder: Any) -> Iterator[tuple[str, Any]]:
    for attribute, value in _attributes(holder).items():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            yield attribute, item


def _attributes(item: Any) -> Mapping[str, Any]:
    return vars(item) if type(item).__dictoffset__ else {}
