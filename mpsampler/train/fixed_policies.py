"""Users' own policies that have RLlib's ``compute_actions``, in the form that samplers take."""

from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.arguments import parameters_of
from mpsampler.data.nest import take
from mpsampler.train.encoding import as_batch


def adapted(policy: Any, observation_space: Space[Any]) -> Any:
    """Any other policy is returned as it is."""
    if not hasattr(policy, "compute_actions"):
        return policy
    if len(getattr(policy, "get_initial_state", list)()):
        return WithState(policy, observation_space)
    return WithoutState(policy)


class WithoutState:
    stateless = True

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self._takes_state = "state_batches" in (parameters_of(policy.compute_actions) or ())

    def get_actions(self, observations: Any) -> tuple[Any, dict[str, Any]]:
        keywords: dict[str, Any] = {"state_batches": []} if self._takes_state else {}
        return np.asarray(self.policy.compute_actions(observations, **keywords)[0]), {}


class WithState:
    """It acts on one observation at a time, so a sampler gives each agent a copy of its own."""

    def __init__(self, policy: Any, observation_space: Space[Any]) -> None:
        self.policy, self._space = policy, observation_space
        self.reset()

    def reset(self) -> None:
        self._states = [np.array([part]) for part in self.policy.get_initial_state()]

    def get_action(self, observation: Any) -> tuple[Any, dict[str, Any]]:
        batch = as_batch(observation, self._space)
        actions, self._states, *_ = self.policy.compute_actions(batch, self._states)
        return take(np.asarray(actions), 0), {}
