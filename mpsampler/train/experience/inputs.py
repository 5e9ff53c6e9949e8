"""Experience that comes from somewhere other than a trainer's own envs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gymnasium import Space

from mpsampler.data.batch import EpisodeBatch, assemble
from mpsampler.data.fields import Fields
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.policies.filters import FilterRun, MeanStdFilter, filtered_space, merged
from mpsampler.train.policy_set import PolicySet


@dataclass(frozen=True)
class IOContext:
    """What the function under the config key ``input`` is told about its trainer.

    Attributes:
        policies: The trainer's live policies and filters. ``policies.agent()`` gives a copy.
        seed: For the reader's own random draws.
        explore: Whether the policy should explore when it acts for training.
        algorithm: The trainer's name.
        off_policy: Whether it can learn from actions that its policy did not choose.
        worker_index: Always 0, since a trainer has one reader, in its own process.
    """

    config: Mapping[str, Any]
    policies: PolicySet
    observation_space: Space[Any]
    action_space: Space[Any]
    seed: int
    explore: bool
    algorithm: str
    off_policy: bool
    worker_index: int = 0


class InputReader:
    """A source of batches that a trainer uses in place of a sampler."""

    def next(self, num_steps: int) -> AnyBatch:
        """Wait for about ``num_steps`` steps, with observations as the policy is to see them."""
        raise NotImplementedError

    def update(self) -> None:
        """Called when the weights in ``IOContext.policies`` may have changed."""

    def close(self) -> None:
        """Called when the trainer stops."""


def filtered(batch: EpisodeBatch, observation_filter: MeanStdFilter) -> EpisodeBatch:
    """A batch of raw observations, as a sampler with this filter would have returned it."""
    space = batch.env_spec.observation_space
    fields = Fields(space, "observation")
    run = FilterRun(observation_filter, space, fields)
    changes = {
        name: fields.nest(run.apply(fields.many(getattr(batch, name), len(rows))))
        for name, rows in (("observations", batch.rewards), ("last_observations", batch.lengths))
    }
    spec = replace(batch.env_spec, observation_space=filtered_space(observation_filter, space))
    return assemble({**vars(batch), **changes, "env_spec": spec})


def fitted(observation_filter: MeanStdFilter, batch: EpisodeBatch) -> MeanStdFilter:
    """A filter that has also seen the batch's raw observations."""
    space = batch.env_spec.observation_space
    fields = Fields(space, "observation")
    run = FilterRun(observation_filter, space, fields)
    run.note(fields.many(batch.observations, len(batch.rewards)))
    return merged(observation_filter, [run.statistics()])
