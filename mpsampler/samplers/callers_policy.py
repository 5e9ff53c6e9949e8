"""The caller's own policy under ``inference="parent"``: checking, updating and copying it."""

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from mpsampler.envs.reachable import find_instances
from mpsampler.errors import warn_caller
from mpsampler.policies import interface
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.seeding.generators import GlobalRandomState, seed_generators
from mpsampler.seeding.search import without


def check_policy(agent: Any, n_workers: int) -> None:
    if isinstance(agent, list):
        raise TypeError('With inference="parent" one policy acts for all workers, not a list.')
    interface.check_agent(agent)
    if n_workers > 1 and _hides_state(agent):
        raise TypeError(
            'With inference="parent" one policy acts for all workers in turn, so a policy '
            "with reset or observe needs get_row_states and set_row_states. Add those, or "
            "stateless = True if it remembers nothing, or use n_workers=1."
        )


def check_copyable(agent: Any) -> None:
    if _hides_state(agent):
        raise TypeError(
            'With inference="parent", submit and stream act with copies of the policy, so a '
            "policy with reset or observe needs get_row_states and set_row_states."
        )
    if any(inspect.isfunction(getattr(own, "func", own)) for own in _policies_of(agent)):
        warn_caller(
            'With inference="parent", submit and stream act with copies of the policy, but a '
            "function cannot be copied. If you change a model that it reads, one batch can mix "
            "old and new weights. Pass that model itself, or an object that holds it."
        )


def _hides_state(agent: Any) -> bool:
    return any(
        interface.is_stateful(policy)
        and not (hasattr(policy, "get_row_states") and hasattr(policy, "set_row_states"))
        for policy in _policies_of(agent)
    )


def _policies_of(agent: Any) -> list[Any]:
    return list(agent.policies.values()) if isinstance(agent, PolicyMap) else [agent]


def set_parameters(agent: Any, params: Any) -> None:
    """Give the caller's policy parameters, without changing the caller's dicts."""

    def shallow(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, dict) else value

    if isinstance(agent, PolicyMap) and isinstance(params, Mapping):
        params = {key: shallow(own) for key, own in params.items()}
    interface.set_parameters(agent, shallow(params))


def private_copy(agent: Any, seed: int) -> Any:
    """A copy that the learner cannot change. It is seeded, or all copies would draw alike."""
    result = copy.deepcopy(agent, _detached_tensors(agent))
    if generators := interface.generators_of(result):
        callers = GlobalRandomState()  # a policy's seed method may seed those too
        try:
            seed_generators(without(generators, interface.generators_of(agent)), seed)
        finally:
            callers.restore()
    return result


def _detached_tensors(agent: Any) -> dict[int, Any]:
    """By id, copies of those that are in a graph, which ``deepcopy`` would refuse."""
    torch = sys.modules.get("torch")
    tensors = find_instances(agent, (torch.Tensor,)) if torch else []
    return {id(x): x.detach().clone() for x in tensors if not x.is_leaf}
