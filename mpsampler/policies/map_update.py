"""Changes to some of a ``PolicyMap``'s policies, on their way from the caller to the workers."""

import reprlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from mpsampler.ipc.memory.payload import Payload
from mpsampler.policies import interface
from mpsampler.policies.policy_map import DEFAULT_POLICY_ID, PolicyMap, Roster


class Removal(NamedTuple):
    """The agent update that ``remove_policy`` makes."""

    policy_id: Hashable


class MapChanges(NamedTuple):
    """A caller's update, sorted out: the roster after it, and what it has for each id."""

    roster: Roster
    policies: Mapping[Hashable, object]
    parameters: dict[Hashable, object]


class MapUpdate(NamedTuple):
    """The same as a worker gets it. Pickled samplers refer to this class.

    A rebuilt worker repeats only those updates of which some part is still in force. So each has
    the whole roster, which shows what has left, and whom the parameters were meant for.
    """

    roster: Roster
    policies: dict[Hashable, Payload]
    parameters: dict[Hashable, object]

    def change_policies(self, policy_map: PolicyMap) -> dict[Hashable, object]:
        """Add, replace and remove policies. Returns the parameters for those that are there."""
        added = {**policy_map._added, **{key: self.roster[key] for key in self.policies}}
        policies = policy_map.policies | {key: own.load() for key, own in self.policies.items()}
        policy_map.policies = {key: policies[key] for key in self.roster if key in policies}
        policy_map._added = {key: added[key] for key in self.roster if key in added}
        return {
            key: own
            for key, own in self.parameters.items()
            if key in policies and added.get(key, 0) == self.roster[key]
        }


def sort_out(update: object, roster: Roster, version: int) -> MapChanges:
    """Check an update for a map with this roster. ``version`` is the agent's after it."""
    if isinstance(update, Removal):
        if not isinstance(update.policy_id, Hashable) or update.policy_id not in roster:
            raise ValueError(
                f"There is no policy {update.policy_id!r} to remove. The ids are {list(roster)}."
            )
        if len(roster) == 1:
            raise ValueError(f"{update.policy_id!r} is the last policy. Add another one first.")
        return MapChanges({k: v for k, v in roster.items() if k != update.policy_id}, {}, {})
    must = f"Parameters for a PolicyMap must be a dict with keys from {list(roster)}"
    if not isinstance(update, Mapping):
        raise ValueError(f"{must}.")
    policies, parameters = {}, {}
    for policy_id, own in update.items():
        if own is None or interface.is_parameters(own):
            parameters[policy_id] = own
        elif interface.is_policy(own):
            policies[policy_id] = own
        elif policy_id in roster:
            raise TypeError(
                f"The update for {policy_id!r} must be a policy, or parameters in a dict, tuple "
                f"or array, not {reprlib.repr(own)}."
            )
    if unknown := update.keys() - roster.keys() - policies.keys():
        raise ValueError(f"{must}, but have {unknown}. A new id takes a whole policy.")
    parameters = {key: own for key, own in parameters.items() if own is not None}
    if policies:
        roster = {**roster, **dict.fromkeys(policies, version)}
    return MapChanges(roster, policies, parameters)


def for_single_policy(update: object) -> object:
    """In a multi-agent env, the update for a single policy may stand under that policy's id."""
    if isinstance(update, Mapping) and update.keys() == {DEFAULT_POLICY_ID}:
        own = update[DEFAULT_POLICY_ID]
        if own is None or interface.is_parameters(own) or interface.is_policy(own):
            return own
    return update
