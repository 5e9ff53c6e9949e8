"""The returns of a batch's episodes.

An episode's return is the one that gymnasium's ``RecordEpisodeStatistics`` put in its last info,
since wrappers above that may scale or clip the rewards. Without such a record it is the sum of
the rewards in the batch.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from mpsampler.data import entries
from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.infos import Infos, mask_of
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, entry_sums
from mpsampler.data.nest import Array

#: The info in which ``RecordEpisodeStatistics`` and SB3's ``Monitor`` describe an episode.
RECORD = "episode"


def episode_returns(batch: AnyBatch) -> Array:
    """The return of each of ``batch.episode_ids``, summed over the agents of a multi-agent env."""
    if isinstance(batch, EpisodeBatch):
        return prefer_records(entry_sums(batch), records_of(batch))
    idle = np.array([sum(rewards.values()) for rewards in batch.idle_rewards], np.float64)
    return sum((_by_episode(batch, part, entry_sums(part)) for part in batch.values()), idle)


def policy_returns(batch: MultiAgentBatch) -> dict[Any, Array]:
    """For each policy, what its agents earned in each episode; NaN where none of them acted."""
    return {
        policy_id: np.where(
            _by_episode(batch, part, None), _by_episode(batch, part, entry_sums(part)), np.nan
        )
        for policy_id, part in batch.items()
    }


def _by_episode(batch: MultiAgentBatch, part: EpisodeBatch, values: Array | None) -> Array:
    """The sum of the ``values`` of each episode's entries in ``part``, or their number."""
    rows = entries.positions(part.episode_ids, batch.episode_ids)
    return np.bincount(rows, values, len(batch.episode_ids))


def has_ending(batch: EpisodeBatch) -> Array:
    ends: Array = (batch.terminations | batch.truncations)[entries.last_rows(batch.lengths)]
    return ends


def records_of(batch: EpisodeBatch) -> Array:
    """The return that is recorded in each entry's last info, or NaN."""
    found = np.full(len(batch.lengths), np.nan)
    if RECORD in batch.env_infos:
        for row, record in enumerate(batch.env_infos[RECORD][entries.last_rows(batch.lengths)]):
            if (
                isinstance(record, Mapping)
                and {"r", "l"} <= set(record)
                and np.size(record["r"]) == 1
            ):
                value = np.asarray(record["r"]).item()
                found[row] = value if isinstance(value, numbers.Real) else np.nan
    return found


def prefer_records(sums: Array, records: Array) -> Array:
    """A record that differs only by its rounding, in float32 or to six places, is not taken."""
    return np.where(np.isnan(records) | np.isclose(records, sums, 1e-5, 1e-6), sums, records)


def present(infos: Infos, key: str) -> Array:
    mask = mask_of(infos, key)
    return np.ones(len(infos[key]), bool) if mask is None else mask
