"""The policies that rollouts add: a random one, and one that filters its own observations."""

import copy
from typing import Any

from gymnasium import Space

from mpsampler.data.nest import Nest
from mpsampler.policies import interface
from mpsampler.policies.filters import MeanStdFilter
from mpsampler.policies.policy_map import DEFAULT_POLICY_ID, PolicyMap
from mpsampler.rollout.agents.action_masks import mask_in, sample_legal

__all__ = ["RandomPolicy", "with_filter"]


class RandomPolicy:
    """Samples the action space, keeping to the observation's action mask if it has one."""

    stateless = True

    def __init__(self, action_space: Space[Any]) -> None:
        self._space = copy.deepcopy(action_space)

    def get_action(self, observation: Nest) -> tuple[Any, dict[str, Any]]:
        return sample_legal(self._space, mask_in(observation, self._space)), {}


def with_filter(policy: Any, observation_filter: Any) -> Any:
    """A policy that applies the filter itself, so that batches hold the env's own observations.

    A sampler's filter would put clipped standard scores there, which cannot be undone.
    """
    if observation_filter is None:
        return policy
    by_policy = isinstance(observation_filter, dict)
    if isinstance(policy, PolicyMap):
        policies = {
            key: with_filter(own, observation_filter.get(key) if by_policy else observation_filter)
            for key, own in policy.policies.items()
        }
        return policy.with_policies(policies)
    if by_policy:
        return with_filter(policy, observation_filter.get(DEFAULT_POLICY_ID))
    return _Filtered(policy, observation_filter)


class _Filtered:
    """Has exactly the optional methods of the policy inside, which is how workers tell its kind."""

    def __init__(self, policy: Any, observation_filter: MeanStdFilter) -> None:
        self._policy, self._filter = policy, observation_filter

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle and copy ask before there is a policy
            raise AttributeError(name)
        if name not in ("get_action", "get_actions"):
            return getattr(self._policy, name)
        act = interface.batched(self._policy) if name == "get_actions" else self._policy.get_action
        if act is None:
            raise AttributeError(name)
        return lambda observations: act(self._filter(observations))
