"""Weights as they pass between trainers: with the observation filter that they expect."""

from collections.abc import Mapping
from typing import Any

from mpsampler import MeanStdFilter
from mpsampler.data.nest import Array, Nest
from mpsampler.train.policies import Policy


class TrainedWeights(dict[str, Array]):
    """One policy's weights by name.

    Attributes:
        observation_filter: What its observations must pass. None if it takes them raw.
    """

    observation_filter: MeanStdFilter | None = None


def with_clip_of(model: MeanStdFilter, statistics: MeanStdFilter) -> MeanStdFilter:
    """A filter that has the statistics of one, and clips as the other does."""
    state = statistics.state_dict()
    state["settings"]["clip"] = model.state_dict()["settings"]["clip"]
    return MeanStdFilter.from_state_dict(state)


class SelfFiltering:
    """A policy that applies its own ``observation_filter``, so that no sampler changes that."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy ask before there is a policy
            raise AttributeError(name)
        return getattr(self._policy, name)

    def get_actions(self, observations: Nest) -> tuple[Nest, dict[str, Array]]:
        policy = self._policy
        if policy.observation_filter is not None:
            observations = policy.encoder.filtered(observations, policy.observation_filter)
        return policy.get_actions(observations)

    def get_param_values(self) -> dict[str, Any]:
        policy = self._policy
        return {"weights": policy.get_param_values(), "filter": policy.observation_filter}

    def set_param_values(self, values: Mapping[str, Any]) -> None:
        self._policy.set_param_values(values["weights"])
        self._policy.observation_filter = values["filter"]
