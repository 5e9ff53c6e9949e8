"""Converting between garage's ``EpisodeBatch`` and the core's, without copying the steps."""

import reprlib
from typing import Any

import garage
import numpy as np

import mpsampler as mps
from mpsampler.data import entries
from mpsampler.data.nest import Array
from mpsampler.integrations.garage.envs import garage_spec

# garage compares step types with `is`, so its arrays must hold the members themselves.
_STEP_TYPES = np.array([garage.StepType[kind.name] for kind in mps.StepType], dtype=object)


def to_garage(batch: mps.EpisodeBatch) -> Any:
    return garage.EpisodeBatch(
        env_spec=garage_spec(batch.env_spec),
        episode_infos=batch.episode_infos_by_episode,
        observations=_stacked(batch.observations),
        last_observations=_stacked(batch.last_observations),
        actions=_stacked(batch.actions),
        rewards=batch.rewards,
        env_infos=batch.env_infos,
        agent_infos=batch.agent_infos,
        step_types=_STEP_TYPES[batch.step_types],
        lengths=batch.lengths,
    )


def from_garage(batch: Any, max_episode_length: int | None) -> mps.EpisodeBatch:
    if not isinstance(batch, garage.EpisodeBatch):
        raise TypeError(f"rollout() returned {reprlib.repr(batch)}, not a garage.EpisodeBatch.")
    kinds = batch.step_types.astype(np.int8)
    truncations = kinds == mps.StepType.TIMEOUT
    if max_episode_length is not None:  # garage's workers leave their own cuts unmarked
        truncations[entries.last_rows(batch.lengths)[batch.lengths == max_episode_length]] = True
    return mps.EpisodeBatch(
        batch.env_spec,
        batch.episode_infos_by_episode,
        batch.observations,
        batch.last_observations,
        batch.actions,
        batch.rewards,
        batch.env_infos,
        batch.agent_infos,
        lengths=batch.lengths,
        terminations=kinds == mps.StepType.TERMINAL,
        truncations=truncations,
        # Only whether an entry starts its episode is known, and step types need no more.
        start_steps=kinds[entries.first_rows(batch.lengths)] == mps.StepType.MID,
    )


def _stacked(values: Array) -> Array:
    """The values of a Dict or Tuple space are objects, but a wrapper may have flattened them."""
    if values.dtype.hasobject and isinstance(values[0], np.ndarray):
        return np.stack(list(values))
    return values
