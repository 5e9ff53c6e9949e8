"""Checking a vector env's arguments, with the errors that gymnasium's own raise."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from mpsampler.vector.env_driver import EnvDescription


def observation_spaces(envs: Sequence[EnvDescription], mode: Any) -> tuple[Space[Any], Space[Any]]:
    """The batched space and the single space, once the envs are known to fit together."""
    first = envs[0]
    for index, env in enumerate(envs):
        if env.action_space != first.action_space:
            raise RuntimeError(
                f"env {index} has the action space {env.action_space}, but env 0 has "
                f"{first.action_space}."
            )
        if mode == "same" and env.observation_space != first.observation_space:
            raise RuntimeError(
                f"env {index} has the observation space {env.observation_space}, but env 0 has "
                f'{first.observation_space}. For other bounds use observation_mode="different".'
            )
    if mode == "same":
        return batch_space(first.observation_space, len(envs)), first.observation_space
    if mode == "different":
        every = [env.observation_space for env in envs]
        return batch_differing_spaces(every), first.observation_space
    if isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(s, Space) for s in mode):
        return mode
    raise ValueError(f'observation_mode must be "same", "different" or two spaces, not {mode!r}.')


def resets(n: int, seed: Any, options: Any) -> tuple[dict[int, int | None], dict[str, Any] | None]:
    """The seed of each env that is to be reset, and the options without the mask."""
    if seed is None or isinstance(seed, numbers.Integral):
        seed = [None if seed is None else int(seed) + index for index in range(n)]
    if len(seed) != n:
        raise ValueError(f"Got {len(seed)} seeds for {n} envs.")
    seeds = {env: int(own) if isinstance(own, np.integer) else own for env, own in enumerate(seed)}
    if options is None or "reset_mask" not in options:
        return seeds, options
    mask = options["reset_mask"]
    if not isinstance(mask, np.ndarray) or mask.dtype != bool:
        raise TypeError(f"reset_mask must be a numpy array of bools, not {mask!r}.")
    if mask.shape != (n,) or not mask.any():
        raise ValueError(f"reset_mask must have shape ({n},) and mark an env, but is {mask!r}.")
    # The caller's dict keeps its mask, which gymnasium's vector wrappers read afterwards.
    others = {key: value for key, value in options.items() if key != "reset_mask"}
    return {env: own for env, own in seeds.items() if mask[env]}, others


def env_ids(n: int, given: Any, unreceived: set[int]) -> list[int]:
    array = np.asarray(given)
    envs: list[int] = array.tolist() if array.ndim == 1 and array.dtype.kind in "iu" else [-1]
    if len(set(envs)) < len(envs) or (envs and (min(envs) < 0 or max(envs) >= n)):
        raise ValueError(f"env_ids must be different numbers from 0 to {n - 1}, not {given!r}.")
    if early := sorted(unreceived.intersection(envs)):
        raise ValueError(f"recv has not returned the envs {early} since they were last started.")
    return envs
