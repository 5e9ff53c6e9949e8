"""Several policies for the agents of a multi-agent env."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any

#: The id of a single policy that acts for all agents.
DEFAULT_POLICY_ID = "default"


class PolicyMap:
    """Policies by id, and the choice of one for each agent.

    Args:
        policies: Each policy id's policy.
        mapping_fn: From an agent's id to a policy id. It is asked once per agent per episode, so
            it may be random. By default an agent uses the policy that has its own id.
    """

    def __init__(
        self, policies: Mapping[Any, Any], mapping_fn: Callable[[Any], Hashable] | None = None
    ) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError("policies must be a dict from policy ids to policies, and not empty.")
        if mapping_fn is not None and not callable(mapping_fn):
            raise TypeError(f"mapping_fn must be callable, not {mapping_fn!r}.")
        self.policies = dict(policies)
        self.mapping_fn = mapping_fn


def separate_policies(policy_map: PolicyMap) -> None:
    """Copy a policy that stands under several ids, so that each can take its own updates."""
    seen = set()
    for policy_id, policy in policy_map.policies.items():
        if id(policy) in seen:
            policy_map.policies[policy_id] = copy.deepcopy(policy)
        seen.add(id(policy))


def choose_policy(policy_map: PolicyMap, agent_id: Any) -> Hashable:
    policy_id = agent_id if policy_map.mapping_fn is None else policy_map.mapping_fn(agent_id)
    for known in policy_map.policies:  # its own key, should mapping_fn return a numpy string
        if known == policy_id:
            return known  # type: ignore[no-any-return]
    raise ValueError(
        f"The agent {agent_id!r} is mapped to {policy_id!r}, but the PolicyMap's policies are "
        f"{list(policy_map.policies)}."
    )
