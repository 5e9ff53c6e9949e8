"""Users' own policies that have RLlib's ``compute_actions``, in the form that samplers take."""

from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.arguments import parameters_of
from mpsampler.data.nest import leaves, take
from mpsampler.networks.encoding import as_batch


class FixedPolicy:
    """A base for a scripted policy in ``multiagent.policies``, in the place of RLlib's ``Policy``.

    Define ``compute_actions(obs_batch, state_batches)``. It gets one item for each agent, and
    returns an action for each, the next states and a dict.
    """

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], config: dict[str, Any]
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.config = config

    def get_initial_state(self) -> list[Any]:
        """The state at the start of an episode. By default there is none."""
        return []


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
        actions = self.policy.compute_actions(_batch_for(self.policy, observations), **keywords)[0]
        return actions if type(actions) is list else np.asarray(actions), {}


class WithState:
    """It acts on one observation at a time, so a sampler gives each agent a copy of its own."""

    def __init__(self, policy: Any, observation_space: Space[Any]) -> None:
        self.policy, self._space = policy, observation_space
        self.reset()

    def reset(self) -> None:
        self._states = [np.array([part]) for part in self.policy.get_initial_state()]

    def get_action(self, observation: Any) -> tuple[Any, dict[str, Any]]:
        batch = _batch_for(self.policy, as_batch(observation, self._space))
        actions, self._states, *_ = self.policy.compute_actions(batch, self._states)
        return actions[0], {}


def _batch_for(policy: Any, observations: Any) -> Any:
    if isinstance(policy, FixedPolicy) and isinstance(observations, dict | tuple):
        return [take(observations, row) for row in range(len(next(leaves(observations))))]
    return observations
