"""Checking a vector env's arguments, with the errors that gymnasium's own raise."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from mpsampler.data.fields import to_numpy
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.ipc.memory.payload import Payload, freeze


def observation_spaces(envs: Sequence[EnvSpec], mode: object) -> tuple[AnySpace, AnySpace]:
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


def resets(n: int, seed: Any, options: Any) -> tuple[dict[int, int | None], dict[int, Payload]]:
    """The seed of each env that is to be reset, and its other keywords, without the mask."""
    if seed is None or isinstance(seed, numbers.Integral):
        seed = [None if seed is None else int(seed) + index for index in range(n)]
    if len(seed) != n:
        raise ValueError(f"Got {len(seed)} seeds for {n} envs.")
    seeds = {env: int(own) if isinstance(own, np.integer) else own for env, own in enumerate(seed)}
    if isinstance(options, list | tuple):
        if len(options) != n:
            raise ValueError(f"Got {len(options)} dicts of options for {n} envs.")
        return seeds, {env: frozen_keywords(options=own) for env, own in enumerate(options)}
    if options is not None and "reset_mask" in options:
        mask = options["reset_mask"]
        if not isinstance(mask, np.ndarray) or mask.dtype != bool:
            raise TypeError(f"reset_mask must be a numpy array of bools, not {mask!r}.")
        if mask.shape != (n,) or not mask.any():
            raise ValueError(f"reset_mask must have shape ({n},) and mark an env, but is {mask!r}.")
        # The caller's dict keeps its mask, which gymnasium's vector wrappers read afterwards.
        options = {key: value for key, value in options.items() if key != "reset_mask"}
        seeds = {env: own for env, own in seeds.items() if mask[env]}
    return seeds, dict.fromkeys(seeds, frozen_keywords(options=options))


def frozen_keywords(**keywords: Any) -> Payload:
    return freeze(keywords, "the options")


def without_tensors(actions: Any) -> Any:
    """A row of a tensor would be pickled with the whole tensor's storage."""
    if type(actions) in (tuple, list):
        return type(actions)(map(without_tensors, actions))
    if isinstance(actions, dict):
        return {key: without_tensors(value) for key, value in actions.items()}
    return to_numpy(actions)


def env_ids(given: Any) -> tuple[int, ...]:
    array = np.asarray(given)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(f"env_id must be a list or an array of integers, not {given!r}.")
    return tuple(array.tolist())
