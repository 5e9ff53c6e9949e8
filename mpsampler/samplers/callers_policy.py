"""The caller's own policy under ``inference="parent"``: checking, updating and copying it."""

import copy
import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from mpsampler.envs.reachable import find_instances
from mpsampler.ipc.memory.payload import freeze
from mpsampler.ipc.signals import ignoring
from mpsampler.policies import interface
from mpsampler.policies.modules import fix_lazy_layers
from mpsampler.policies.policy_map import PolicyMap, Roster
from mpsampler.policies.remote import InferenceRequest, PolicyKey
from mpsampler.seeding.generators import GlobalRandomState, seed_generators
from mpsampler.seeding.search import without


class PolicyFinder:
    """Finds the policy that a worker asks for. It keeps those that only running episodes know.

    Each worker has its own, because one that has skipped a version goes on with the copy it had.
    """

    def __init__(self) -> None:
        self._needs: dict[int, tuple[Roster, frozenset[PolicyKey]]] = {}  # by worker
        self._policies: dict[int, dict[PolicyKey, Any]] = {}  # by worker

    def find(self, worker: int, agent: PolicyMap, roster: Roster, request: InferenceRequest) -> Any:
        """``agent`` and ``roster`` are those that the worker's job was sent under."""
        policy_id, leaving = request.policy_id, request.leaving
        known = self._policies.get(worker, {})
        key, is_present = (policy_id, request.added), roster.get(policy_id) == request.added
        is_stale = is_present and known.get(key) is not agent.policies[policy_id]
        if is_stale or self._needs.get(worker) != (roster, leaving):
            known = {own: policy for own, policy in known.items() if own in leaving}
            known |= {own: agent.policies[own[0]] for own in roster.items()}
            self._policies[worker], self._needs[worker] = known, (roster, leaving)
        return known[key]

    def let_go(self, key: PolicyKey, policy: object, seed: int) -> None:
        """The caller's ``policy`` is leaving the map. Running episodes keep it as it is now."""
        holders = [known for known in list(self._policies.values()) if known.get(key) is policy]
        if holders:
            with ignoring(Exception):  # it may hold a lock or a connection
                policy = private_copy(policy, seed)
        for known in holders:
            known[key] = policy


def check_policy(agent: object, n_workers: int) -> None:
    if isinstance(agent, list):
        raise TypeError('With inference="parent" one policy acts for all workers, not a list.')
    interface.check_agent(agent)
    if n_workers > 1 and _hides_state(agent):
        raise TypeError(
            'With inference="parent" one policy acts for all workers in turn, so a policy '
            "with state needs get_row_states and set_row_states. Add those, or "
            "stateless = True if it remembers nothing, or use n_workers=1."
        )


def check_copyable(agent: object) -> None:
    if _hides_state(agent):
        raise TypeError(
            'With inference="parent", submit and stream act with copies of the policy, so a '
            "policy with state needs get_row_states and set_row_states."
        )
    _check_holds_its_models(agent)


def _check_holds_its_models(agent: object) -> None:
    """A copy of an object shares the globals of its methods, and so any model among those."""
    torch = sys.modules.get("torch")
    for policy in _policies_of(agent):
        if torch and not isinstance(policy, types.FunctionType | functools.partial):
            kinds = (torch.nn.Module,)
            held = {id(layer) for own in find_instances(policy, kinds) for layer in own.modules()}
            for model in find_instances(policy, kinds, in_code=True):
                if id(model) not in held and next(model.parameters(), None) is not None:
                    raise TypeError(
                        'With inference="parent", submit, stream and added policies act with '
                        f"copies, but the policy's code reads a {type(model).__name__} from a "
                        "global variable, which a copy would share. Keep that model in an "
                        "attribute of the policy."
                    )


def _hides_state(agent: object) -> bool:
    return any(
        interface.remembers(policy)
        and not (hasattr(policy, "get_row_states") and hasattr(policy, "set_row_states"))
        for policy in _policies_of(agent)
    )


def _policies_of(agent: object) -> list[Any]:
    return list(agent.policies.values()) if isinstance(agent, PolicyMap) else [agent]


def set_parameters(agent: object, params: object) -> Callable[[], None]:
    """Give the caller's policy parameters, or raise and change nothing. Returns how to undo it."""
    given = [(agent, params)]
    if isinstance(agent, PolicyMap):
        by_id = interface.parameters_by_policy(agent, params)
        _check_apart(agent, by_id)
        given = [(agent.policies[policy_id], own) for policy_id, own in by_id.items()]
    earlier: list[tuple[Any, Any]] = []

    def undo() -> None:
        while earlier:
            interface.set_parameters(*earlier.pop())

    try:
        for policy, own in given:
            present = _parameters_of(policy)
            if present is None:  # it cannot be put back, so find out first whether it fits
                _try_on_a_copy(policy, own)
            elif _are_equal(present, own) and _may_be_in_a_graph(policy):
                continue  # writing them again would break a backward pass that is pending
            else:
                earlier.append((policy, _deep_copy(present)))
            interface.set_parameters(policy, _copy_for(policy, own))
    except BaseException:
        undo()
        raise
    return undo


def _check_apart(policy_map: PolicyMap, by_id: Mapping[Hashable, Any]) -> None:
    """Workers would copy an object that has two ids, but here it is the caller's own that acts."""
    owners = {id(policy_map.policies[policy_id]): policy_id for policy_id in by_id}
    for policy_id, policy in policy_map.policies.items():
        if id(policy) not in owners:
            continue
        owner, own = owners[id(policy)], by_id.get(policy_id)
        if own is not by_id[owner] and not _are_equal(by_id[owner], own):
            raise ValueError(
                f'With inference="parent", parameters for {owner!r} would change '
                f"{policy_id!r} too, which is the same object. Give the PolicyMap a copy of it, "
                "or send the same parameters for both."
            )


def _parameters_of(policy: object) -> Any:
    name = "get_param_values" if hasattr(policy, "set_param_values") else "state_dict"
    return getattr(policy, name)() if hasattr(policy, name) else None


def _try_on_a_copy(policy: object, params: object) -> None:
    trial = None
    with ignoring(Exception):  # it may hold a lock or a connection
        trial = _deep_copy(policy)
    if trial is not None:
        interface.set_parameters(trial, _copy_for(policy, params))


def _copy_for(policy: object, params: object) -> Any:
    """A policy may keep or change what it is given. torch's own loading only reads the values."""
    torch = sys.modules.get("torch")
    loads = getattr(type(policy), "load_state_dict", None)
    is_torchs = torch is not None and loads is torch.nn.Module.load_state_dict
    if not is_torchs or hasattr(policy, "set_param_values"):
        with ignoring(Exception):  # it may be a read-only view, or an open file of arrays
            return _deep_copy(params)
    return copy.copy(params) if isinstance(params, dict) else params


def _may_be_in_a_graph(policy: object) -> bool:
    """Any other takes even equal parameters, which may be its own arrays, changed in place."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    return bool(find_instances(policy, (torch.nn.Module, torch.Tensor), in_code=True))


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Mapping):
        same_keys = isinstance(theirs, Mapping) and ours.keys() == theirs.keys()
        return same_keys and all(_are_equal(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, tuple | list):
        same_length = type(theirs) is type(ours) and len(ours) == len(theirs)
        return same_length and all(map(_are_equal, ours, theirs))
    if type(ours) is not type(theirs):
        return False
    if hasattr(ours, "equal"):  # a tensor
        return bool(ours.device == theirs.device and not ours.is_meta and ours.equal(theirs))
    return isinstance(ours, np.ndarray | int | float | str) and np.array_equal(ours, theirs)


def snapshot(policy: object, seed: int) -> Any:
    """A policy that is added to a map stays as it is now, as it would in a worker."""
    _check_holds_its_models(policy)
    return private_copy(policy, seed)


def private_copy(agent: object, seed: int) -> Any:
    """A copy that the learner cannot change. It is seeded, or all copies would draw alike."""
    fix_lazy_layers(agent)
    result = _deep_copy(agent, _function_copies(agent))
    if torch := sys.modules.get("torch"):
        for module in find_instances(result, (torch.nn.Module,)):
            for layer in module.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer.flatten_parameters()  # cuDNN wants them in one block again
    if generators := interface.generators_of(result):
        callers = GlobalRandomState()  # a policy's seed method may seed those too
        try:
            seed_generators(without(generators, interface.generators_of(agent)), seed)
        finally:
            callers.restore()
    return result


def _deep_copy(obj: Any, copies: dict[int, Any] | None = None) -> Any:
    """Tensors that are in a graph, which ``deepcopy`` would refuse, are taken out of it."""
    torch = sys.modules.get("torch")
    tensors = find_instances(obj, (torch.Tensor,)) if torch else []
    detached = {id(x): x.detach().clone() for x in tensors if not x.is_leaf}
    return copy.deepcopy(obj, detached | (copies or {}))


def _function_copies(agent: object) -> dict[int, Any]:
    """By id, copies of the functions that a policy is or holds, with all that they refer to.

    ``deepcopy`` would share them, and so any model that they read. They are copied as for a worker.
    """
    copies = {}
    for policy in _policies_of(agent):
        own = policy.func if isinstance(policy, functools.partial) else policy
        if isinstance(own, types.FunctionType):
            # Under its own name it would be pickled by reference, if it is in a module.
            parts = own.__code__, own.__globals__, own.__name__, own.__defaults__, own.__closure__
            twin = types.FunctionType(*parts)
            twin.__kwdefaults__, twin.__dict__ = own.__kwdefaults__, own.__dict__
            copies[id(own)] = _copy_as_for_a_worker(twin)
        else:
            for held in getattr(own, "__dict__", {}).values():
                if isinstance(held, types.FunctionType):
                    copies[id(held)] = _copy_as_for_a_worker(held)
    return copies


def _copy_as_for_a_worker(function: types.FunctionType) -> Any:
    advice = (
        "submit and stream act with a copy of the policy, so that each batch comes from one "
        "version of it. Use obtain_samples, or keep that part out of the function."
    )
    return freeze(function, "the agent", advice=advice).load()
