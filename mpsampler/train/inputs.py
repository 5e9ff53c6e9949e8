"""Experience that comes from somewhere other than a trainer's own envs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from mpsampler.data.multi_agent import AnyBatch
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
