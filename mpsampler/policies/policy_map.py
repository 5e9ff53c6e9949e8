"""Several policies for the agents of a multi-agent env, and who plays whom."""

import copy
import functools
import reprlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np

#: The id of a single policy that acts for all agents.
DEFAULT_POLICY_ID = "default"

#: The ids of a map's policies in order, each with the agent version that added its policy.
#: Those that the map was made with have 0. It tells a policy from others that had its id.
Roster = Mapping[Hashable, int]
Matchmaker = Callable[[list[Any], list[Any], np.random.Generator], Mapping[Any, Any]]


class PolicyMap:
    """Policies by id, and the choice of one for each agent.

    With neither function, an agent uses the policy that has its own id. One object under two ids
    becomes two copies, unless it acts in the parent.

    A new map that is sent as an update takes over the running episodes at once. One is abandoned if
    it uses an id that the new map lacks.

    Args:
        policies: Each policy id's policy.
        mapping_fn: From an agent's id to a policy id. It is asked once per agent per episode, so
            it may be random. The agents that start an episode are asked for in a row.
        matchmaker: Called once an episode as ``matchmaker(agent_ids, policy_ids, rng)``, with the
            env's ``possible_agents``, the ids of the present policies from oldest to newest, and
            a numpy generator that is seeded for that episode. It returns a dict from each agent
            to a policy id. If agents join that the env had not listed, it is called for those.
    """

    matchmaker: Matchmaker | None = None  # stored maps may lack it
    #: In a worker's map: the part of its roster that updates have added.
    _added: Roster = MappingProxyType({})

    def __init__(
        self,
        policies: Mapping[Any, Any],
        mapping_fn: Callable[[Any], Hashable] | None = None,
        *,
        matchmaker: Matchmaker | None = None,
    ) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError("policies must be a dict from policy ids to policies, and not empty.")
        for name, function in ("mapping_fn", mapping_fn), ("matchmaker", matchmaker):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be callable, not {function!r}.")
        if mapping_fn is not None and matchmaker is not None:
            raise TypeError("Give a PolicyMap a mapping_fn or a matchmaker, not both.")
        self.policies = dict(policies)
        self.mapping_fn = mapping_fn
        self.matchmaker = matchmaker

    def with_policies(self, policies: Mapping[Any, Any]) -> Self:
        """A map that chooses in the same way among other policies."""
        other = copy.copy(self)
        other.policies = dict(policies)
        return other


def separate_policies(policy_map: PolicyMap) -> None:
    """Copy a policy that stands under several ids, so that each can take its own updates."""
    seen = set()
    for policy_id, policy in policy_map.policies.items():
        if id(policy) in seen:
            policy_map.policies[policy_id] = copy.deepcopy(policy)
        seen.add(id(policy))


def match(
    policy_map: PolicyMap,
    agent_ids: Sequence[Hashable],
    policy_ids: Collection[Hashable],
    rng: np.random.Generator,
) -> dict[Hashable, Hashable]:
    """One of ``policy_ids`` for each of the agents."""
    matchmaker = policy_map.matchmaker or functools.partial(_one_by_one, policy_map.mapping_fn)
    seats = matchmaker(list(agent_ids), list(policy_ids), rng)
    if not isinstance(seats, Mapping):
        raise TypeError(
            f"The matchmaker returned {reprlib.repr(seats)}, not a dict from agents to policy ids."
        )
    if empty := [agent for agent in agent_ids if agent not in seats]:
        raise ValueError(f"The matchmaker gave no policy to the agents {empty}.")
    for agent in agent_ids:
        if not isinstance(seats[agent], Hashable) or seats[agent] not in policy_ids:
            raise ValueError(
                f"The agent {agent!r} is mapped to {seats[agent]!r}, but the PolicyMap's policies "
                f"are {list(policy_ids)}."
            )
    return {agent: seats[agent] for agent in agent_ids}


def _one_by_one(
    mapping_fn: Callable[[Any], Hashable] | None, agent_ids: Sequence[Hashable], *_: object
) -> dict[Hashable, Hashable]:
    return {agent: agent if mapping_fn is None else mapping_fn(agent) for agent in agent_ids}
