"""What counts as a policy or as parameters, and calling any policy in the same way."""

import reprlib
import sys
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from mpsampler.data.arguments import parameters_of
from mpsampler.data.fields import DataError, to_numpy
from mpsampler.data.infos import Info
from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.policies import modules
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.seeding.jax_keys import JaxKeys
from mpsampler.seeding.search import find_generators

if TYPE_CHECKING:
    from torch import nn


def is_parameters(update: object) -> bool:
    """Whether an update is parameters, as opposed to a policy that replaces the agent."""
    if isinstance(update, dict | tuple | np.ndarray):
        return True
    return (isinstance(update, Mapping) or hasattr(update, "__array__")) and not is_policy(update)


def is_policy(obj: object) -> bool:
    acts = callable(obj) or hasattr(obj, "get_actions") or hasattr(obj, "get_action")
    return acts and not isinstance(obj, type)


def check_agent(agent: object) -> None:
    for policy in agent.policies.values() if isinstance(agent, PolicyMap) else [agent]:
        if not is_policy(policy):
            raise TypeError(
                "An agent must be an object with get_actions or get_action, a function or a "
                f"torch module, not {reprlib.repr(policy)}."
            )


def generators_of(agent: Any) -> list[Any]:
    """What to seed in a policy, a ``PolicyMap`` or a list of policies.

    A policy's own ``seed(int)`` comes last, so that it has the last word.
    """
    policies = agent.policies.values() if isinstance(agent, PolicyMap) else agent
    listed = isinstance(agent, PolicyMap | list)
    methods = [getattr(policy, "seed", None) for policy in (policies if listed else [agent])]
    own = [method for method in methods if callable(method) and parameters_of(method) != {}]
    found = find_generators(agent)
    if own:  # it may well renew a key that the search cannot tell from data
        found = [each for each in found if not isinstance(each, JaxKeys) or each.typed]
    return found + [SimpleNamespace(seed=method) for method in own]


def unwrapped(agent: Any, *, keep_compiled: bool = False) -> Any:
    """The agent without the wrappers that torch puts around a module to train it."""
    if not isinstance(agent, PolicyMap):
        return modules.unwrapped(agent, keep_compiled=keep_compiled)
    inner = {
        policy_id: modules.unwrapped(policy, keep_compiled=keep_compiled)
        for policy_id, policy in agent.policies.items()
    }
    if any(inner[policy_id] is not policy for policy_id, policy in agent.policies.items()):
        return agent.with_policies(inner)
    return agent


def takes_parameters(policy: object) -> bool:
    return hasattr(policy, "set_param_values") or hasattr(policy, "load_state_dict")


def set_parameters(policy: object, params: object) -> None:
    if _is_module(policy) and isinstance(params, Mapping):
        params = modules.with_keys_of(policy, params)
    if isinstance(policy, PolicyMap):
        for policy_id, own in parameters_by_policy(policy, params).items():
            set_parameters(policy.policies[policy_id], own)
    elif hasattr(policy, "set_param_values"):
        policy.set_param_values(params)
    elif hasattr(policy, "load_state_dict"):
        if _is_module(policy) and isinstance(params, dict):
            for key in [key for key, value in params.items() if isinstance(value, np.ndarray)]:
                params[key] = sys.modules["torch"].tensor(to_numpy(params[key]))
        policy.load_state_dict(params)
    else:
        raise TypeError(f"The agent {reprlib.repr(policy)} has no set_param_values.")


def parameters_by_policy(policy_map: PolicyMap, params: object) -> dict[Hashable, object]:
    if not isinstance(params, Mapping) or not params.keys() <= policy_map.policies.keys():
        raise TypeError(f"Parameters must be a dict with keys from {list(policy_map.policies)}.")
    given = {policy_id: own for policy_id, own in params.items() if own is not None}
    for policy_id, own in given.items():
        if not is_parameters(own):
            raise TypeError(
                f"The parameters for {policy_id!r} must be a dict, tuple or array. Only a sampler "
                "whose workers keep the built-in update_agent takes a policy there."
            )
    return given


def acts_in_batches(policy: object) -> bool:
    return hasattr(policy, "get_actions") or not hasattr(policy, "get_action")


def batched(policy: object, *, nested: bool = True) -> Callable[[Nest], object] | None:
    """A function from observations to (actions, infos); None if it acts only one at a time.

    ``nested`` says whether the actions themselves may be a tuple. It searches the policy for
    layers, so keep the result.
    """
    if not acts_in_batches(policy):
        return None
    return modules.with_rows_apart(policy, _batched(policy, nested))


def _batched(policy: Any, nested: bool) -> Callable[[Nest], object]:
    if hasattr(policy, "get_actions"):
        return policy.get_actions  # type: ignore[no-any-return]
    if not _is_module(policy):
        return lambda observations: (_only_actions(policy(observations), nested), {})

    def act(observations: Nest) -> tuple[Nest, Info]:
        with sys.modules["torch"].no_grad():
            return _only_actions(policy(as_tensors(observations, policy)), nested), {}

    return act


def act_on_one(policy: Any, observation: Nest) -> tuple[Nest, Info]:
    """The action and the info of a policy that has only ``get_action``."""
    try:
        return unpack_pair("get_action", policy.get_action(observation))
    except (TypeError, AttributeError, DataError) as error:
        if _is_module(policy) and not raised_by_signal_handler(error):
            error.add_note(
                "get_action is given one observation, as a numpy array, and returns (action, "
                "info). If this module's takes a batch of tensors, add get_actions(observations), "
                "which converts a batch of arrays, calls it, and returns (actions, {})."
            )
        raise


def _only_actions(result: object, nested: bool) -> Nest:
    pair = isinstance(result, tuple) and not nested and any(np.ndim(to_numpy(r)) for r in result)
    if pair or hasattr(result, "log_prob"):
        raise DataError(
            f"the policy returned a {type(result).__name__}, but a function or a module must "
            "return just the actions. To sample or to report more, give it get_actions."
        )
    return result


def as_tensors(arrays: Nest, module: "nn.Module") -> Nest:
    """Tensors on the module's device, with floats in the dtype of its weights."""
    weight = next((p for p in module.parameters() if p.is_floating_point()), None)

    def convert(array: Array) -> Nest:
        if array.dtype.hasobject:
            return array
        tensor = sys.modules["torch"].as_tensor(array)
        if weight is None:
            return tensor
        if weight.is_cuda:  # it casts faster; other devices may lack the dtype, as Apple's do
            tensor = tensor.to(weight.device, non_blocking=True)
        return (tensor.to(weight.dtype) if array.dtype.kind == "f" else tensor).to(weight.device)

    return map_nest(convert, arrays)


def unpack_pair(method: str, result: object) -> tuple[Nest, Info]:
    if isinstance(result, tuple) and len(result) == 2:
        if result[1] is None:
            return result[0], {}
        if isinstance(result[1], Mapping):
            return result
    raise DataError(
        f"{method}() returned {reprlib.repr(result)}, but a pair was expected: "
        f"the {method.removeprefix('get_')} and a dict of infos, which may be empty."
    )


def resetter(policy: object, *, one_row: bool) -> Any:
    """The policy's ``reset`` as a function of ``do_resets``, or None if it has none."""
    reset = getattr(policy, "reset", None)
    if reset is None or parameters_of(reset) != {}:
        return reset
    if not one_row:
        raise TypeError(
            "The policy acts for several envs, so its reset must take do_resets: a boolean array "
            "that marks the rows where an episode starts."
        )
    return lambda do_resets: reset()


def is_stateful(policy: object) -> bool:
    follows_episodes = hasattr(policy, "reset") or hasattr(policy, "observe")
    return follows_episodes and not getattr(policy, "stateless", False)


def remembers(policy: object) -> bool:
    """Whether it keeps something for each row, even if it is never told of episodes."""
    has_states = hasattr(policy, "get_row_states") and not getattr(policy, "stateless", False)
    return has_states or is_stateful(policy)


def _is_module(policy: object) -> TypeGuard["nn.Module"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(policy, torch.nn.Module)
