"""Giving the episodes of either kind of batch new ids, and putting them in the order of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch, take_entries
from mpsampler.data.entries import positions
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch
from mpsampler.data.nest import Array


def numbered(batch: AnyBatch, ids: Array, wanted: Array) -> AnyBatch:
    """Change ``episode_ids`` to ``ids`` in place, and return the episodes that are ``wanted``."""
    if isinstance(batch, MultiAgentBatch):
        for part in batch.values():
            part.episode_ids = ids[positions(part.episode_ids, batch.episode_ids)]
    batch.episode_ids = ids
    return batch if wanted.all() else _take(batch, np.flatnonzero(wanted))


def join_numbered(batches: Sequence[Any]) -> AnyBatch:
    """One batch, with ascending ``episode_ids``."""
    batch: AnyBatch = type(batches[0]).concatenate(*batches) if batches[1:] else batches[0]
    is_sorted = (np.diff(batch.episode_ids) > 0).all()
    return batch if is_sorted else _take(batch, batch.episode_ids.argsort())


def _take(batch: AnyBatch, which: Array) -> AnyBatch:
    if isinstance(batch, EpisodeBatch):
        return take_entries(batch, which)
    ids, parts = batch.episode_ids[which], {}
    for policy_id, part in batch.items():
        kept = np.flatnonzero(np.isin(part.episode_ids, ids))
        if len(kept):
            order = positions(part.episode_ids[kept], ids).argsort(kind="stable")
            parts[policy_id] = take_entries(part, kept[order])
    idle_rewards = [batch.idle_rewards[index] for index in which]
    idle_policies = [batch.idle_policies[index] for index in which]
    return MultiAgentBatch(parts, ids, batch.lengths[which], idle_rewards, idle_policies)
