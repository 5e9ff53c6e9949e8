"""Meeting a quota with a worker that is run through its own ``rollout``."""

from collections.abc import Callable, Hashable

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError, check_finite
from mpsampler.data.multi_agent import (
    AnyBatch,
    MultiAgentBatch,
    env_steps_of,
    join_rounds,
    policy_batches,
)
from mpsampler.data.nest import leaves
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import COPYING, Quota
from mpsampler.workers.quota import QuotaTracker

_MOST_EMPTY_ROLLOUTS = 1000


def collect_rollouts(
    rollout: Callable[[Quota], object],
    quota: Quota,
    context: WorkerContext,
    recorded: Callable[[], AnyBatch | None] = lambda: None,
) -> AnyBatch:
    """Call ``rollout`` again and again, each time with its part of the quota.

    Args:
        recorded: Gives what the built-in stepper has recorded in the latest one.
    """
    tracker = QuotaTracker(quota, context)
    batches: list[AnyBatch] = []
    steps = nbytes = empty = 0
    while True:
        first_id, part = context.next_episode_id, tracker.next_round()
        batch = _labelled(rollout(part), recorded(), part, first_id, context)
        empty = 0 if len(batch.lengths) else empty + 1
        if empty == _MOST_EMPTY_ROLLOUTS:
            raise ValueError(f"rollout() returned no steps {empty} times in a row.")
        batches.append(batch)
        steps += env_steps_of(batch)
        nbytes += batch.nbytes
        context.heartbeat.beat(steps)
        context.check_size(nbytes, fragment=tracker.fragment)
        if tracker.end_round(batch, steps):
            break
    context.heartbeat.enter(COPYING)
    joined: AnyBatch = join_rounds(batches)
    return joined


def _labelled(
    given: object, recorded: AnyBatch | None, quota: Quota, first_id: int, context: WorkerContext
) -> AnyBatch:
    """A checked copy, since the worker may reuse its arrays, that says where it came from."""
    if not isinstance(given, EpisodeBatch | MultiAgentBatch):
        raise TypeError(f"rollout() returned a {type(given).__name__}, not an EpisodeBatch.")
    batch = given.concatenate(given)  # type: ignore[arg-type]
    new_ids = first_id + context.n_workers * np.arange(len(batch.lengths))
    versions = _versions_of_agents(recorded)
    for own in policy_batches(batch):
        if context.check_finite:
            _check_finite(own)
        own.worker_ids[:], own.policy_versions[:] = context.worker, context.version
        if versions:
            entries = zip(own.episode_ids.tolist(), own.agent_ids, strict=True)
            own.policy_versions[:] = [versions.get(entry, context.version) for entry in entries]
        if len(quota.amounts) == 1:
            own.env_ids[:] = 0
        if quota.unit != "fragment" and own is not batch:
            renamed = dict(zip(batch.episode_ids.tolist(), new_ids.tolist(), strict=True))
            own.episode_ids[:] = [renamed[old] for old in own.episode_ids.tolist()]
    if quota.unit != "fragment":  # a batch that the worker made itself has ids of its own
        batch.episode_ids = new_ids
        after = first_id + context.n_workers * len(new_ids)
        context.next_episode_id = max(context.next_episode_id, after)
    return batch


def _versions_of_agents(batch: AnyBatch | None) -> dict[tuple[int, Hashable], int]:
    """By episode and agent. A policy that has left the map plays on under its old version."""
    return {
        (episode, agent): version
        for own in (policy_batches(batch) if isinstance(batch, MultiAgentBatch) else ())
        for episode, agent, version in zip(
            own.episode_ids.tolist(), own.agent_ids, own.policy_versions.tolist(), strict=True
        )
    }


def _check_finite(batch: EpisodeBatch) -> None:
    try:
        for name in "observations", "last_observations", "actions", "rewards":
            for array in leaves(getattr(batch, name)):
                check_finite(f"the {name} from rollout()", array)
    except DataError as error:
        raise DataError(str(error)) from None  # its row is a step, and names no env
