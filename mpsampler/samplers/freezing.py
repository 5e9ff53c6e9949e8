"""Checking the agents and envs that a caller passes, and freezing them as they are now."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from mpsampler.envs import updates
from mpsampler.envs.resolver import as_update
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.policies import interface
from mpsampler.policies.map_update import (
    MapChanges,
    MapUpdate,
    Removal,
    for_single_policy,
    sort_out,
)
from mpsampler.policies.policy_map import PolicyMap, Roster
from mpsampler.policies.remote import RemotePolicy, stand_in_for
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.desired_state import (
    AgentChange,
    Changes,
    DesiredState,
    EnvChange,
    ParentPolicy,
)
from mpsampler.pool.options import Options
from mpsampler.samplers import callers_policy
from mpsampler.workers.builtin import SteppingWorker
from mpsampler.workers.factory import WorkerFactory

T = TypeVar("T")

_EFFECTS: dict[type, str] = {
    updates.NewEnvUpdate: "replace",
    updates.ExistingEnvUpdate: "replace",
    updates.SetTaskUpdate: "task",
    updates.SetAttrUpdate: "attributes",
    updates.EnvUpdate: "nothing",
}
_FORK = 'MultiprocessingSampler(start_method="fork").'
_ADVICE = {
    "the env": "Pass a factory that builds it in the worker, or give it to the constructor with "
    + _FORK,
    "the agent": "Have it build that part on first use, or give it to the constructor with "
    + _FORK,
    "the worker class or its arguments": "Build that part in the worker's __init__, or use "
    + _FORK,
}


class Freezer:
    """Turns arguments into payloads, each serialised once however many workers get it."""

    def __init__(
        self, factory: WorkerFactory, segments: SegmentPool, options: Options, backend: Backend
    ) -> None:
        self._factory = factory
        self._pool = segments
        self._in_parent = options.inference == "parent"
        self._inherits, self._in_process = backend.inherits, not backend.parallel
        cls = factory.worker_class
        #: Whether updates reach our own update_agent, so that mistakes can be caught here.
        self.knows_agents = (
            type(factory).__call__ is WorkerFactory.__call__
            and getattr(cls, "update_agent", None) is SteppingWorker.update_agent
        )

    def initial(self, agents: object, envs: object) -> Changes:
        """Like ``changes``, for the first agents and envs."""
        policy = None
        if self._in_parent and agents is not None:
            agents = interface.unwrapped(agents, keep_compiled=True)
            policy, agents = ParentPolicy(agents, agents), self._stand_in(agents)
        changes = self._changes(agents, envs, self._inherits, self._in_process)
        if changes.envs is None or None in changes.envs:
            raise TypeError("Every worker needs an env, but envs is or holds None.")
        if any(change and change.effect == "attributes" for change in changes.envs):
            raise TypeError("SetAttrUpdate changes an env, so it cannot be a worker's first.")
        if self.knows_agents and any(c and c.is_parameters for c in changes.agents or ()):
            raise TypeError("agents must be a policy or a PolicyMap; a dict is only parameters.")
        return changes._replace(policy=policy)

    def changes(self, agents: object, envs: object, state: DesiredState) -> Changes:
        """Freeze one call's updates, which will follow on ``state``."""
        rosters = [own.roster for own in state.workers]
        if agents is None or not (any(rosters) or isinstance(agents, Removal)):
            return self._changes(agents, envs, self._in_process, True)
        given = self._for_each_worker(agents, "agents")
        frozen: dict[object, AgentChange | None] = {}
        changes = []
        for update, roster in zip(given, rosters, strict=True):
            key = id(update), roster and tuple(roster.items())
            if key not in frozen:
                shared = sum(other is update for other in given) > 1
                frozen[key] = self._agent_after(update, roster, state.version + 1, shared)
            changes.append(frozen[key])
        return self.changes(None, envs, state)._replace(agents=changes if any(changes) else None)

    def for_multi_agent_envs(self, agents: object, state: DesiredState) -> object:
        """The agent update, without the id under which a single policy plays in such envs."""
        single = [own.agent is not None and own.roster is None for own in state.workers]
        if not any(single):
            return agents
        if all(single) and not isinstance(agents, list):
            return for_single_policy(agents)
        given = zip(self._for_each_worker(agents, "agents"), single, strict=True)
        return [for_single_policy(update) if alone else update for update, alone in given]

    def changes_in_parent(
        self, update: Any, envs: object, state: DesiredState, copy_seed: int | None
    ) -> Changes:
        """The same for inference in the parent, whose policy takes any parameters at once.

        Args:
            copy_seed: If not None, a copy of the policy acts, and this seeds its noise.
        """
        update, policy = interface.unwrapped(update, keep_compiled=True), state.policy
        replaces = update is not None and not interface.is_parameters(update)
        changes = self.changes(self._stand_in(update) if replaces else None, envs, state)
        if not replaces and policy is None:
            raise ValueError("The sampler has no agent. Pass a policy as agent_update.")
        agent = update if replaces or policy is None else policy.original
        parameters = None
        if update is not None and not replaces:
            agent, parameters, change = self._change_in_parent(agent, update, state)
            changes = changes._replace(agents=[change] * self._factory.n_workers)
        if copy_seed is not None:
            callers_policy.check_copyable(agent)
        undo = None if parameters is None else callers_policy.set_parameters(agent, parameters)
        if copy_seed is None:
            return changes._replace(policy=ParentPolicy(agent, agent, undo))
        try:
            acting = callers_policy.private_copy(agent, copy_seed)
        except BaseException:
            if undo is not None:
                undo()
            raise
        return changes._replace(policy=ParentPolicy(agent, acting, undo))

    def _change_in_parent(
        self, agent: Any, update: Any, state: DesiredState
    ) -> tuple[Any, Any, AgentChange | None]:
        """The agent with the policies that it now has, its parameters, and what workers need."""
        roster, version = state.workers[0].roster, state.version + 1
        if (parts := self._sorted_out(update, roster, version)) is None:
            return agent, update, None
        if parts.roster == roster:
            return agent, parts.parameters, None
        policies, stand_ins = dict(agent.policies), {}
        for key, own in parts.policies.items():
            own = interface.unwrapped(own, keep_compiled=True)
            callers_policy.check_policy(own, self._factory.n_workers)
            policies[key] = callers_policy.snapshot(own, version)
            stand_ins[key] = RemotePolicy(own, key, version)
        change = self._map_change(MapChanges(parts.roster, stand_ins, {}), roster)
        agent = agent.with_policies({key: policies[key] for key in parts.roster})
        return agent, parts.parameters, change

    def _stand_in(self, agent: Any) -> object:
        callers_policy.check_policy(agent, self._factory.n_workers)
        return stand_in_for(agent)

    def reset_options(self, options: object, *, inline: bool = False) -> Payload | None:
        if options is None:
            return None
        if not isinstance(options, Mapping):
            raise TypeError(f"reset_options must be a dict or None, not {options!r}.")
        return freeze(dict(options), "reset_options", None if inline else self._pool)

    def _changes(self, agents: object, envs: object, inherit: bool, shared: bool) -> Changes:
        """Freeze the agents and the envs, each of which may be None.

        Args:
            inherit: Whether workers can be given an object that cannot be pickled.
            shared: Whether they would all get that very object, rather than a copy each.
        """
        if agents is not None:
            agents = self._each(agents, "agents", self._agent, inherit, shared)
        if envs is not None:
            envs = self._each(envs, "envs", self._envs, inherit, shared)
        return Changes(agents, envs)

    def payload(self, obj: object, what: str, *, inherit: bool = False) -> Payload:
        advice, fast = _ADVICE.get(what, ""), what == "the parameters"
        return freeze(obj, what, self._pool, inherit=inherit, advice=advice, fast_tensors=fast)

    def _each(
        self,
        given: object,
        name: str,
        freeze: Callable[[object, bool, bool], T],
        inherit: bool,
        shared: bool,
    ) -> list[T | None] | None:
        n = self._factory.n_workers
        if not isinstance(given, list):
            return [freeze(given, inherit, shared and n > 1)] * n
        given = self._for_each_worker(given, name)
        frozen: dict[int, T] = {}
        for item in given:
            if item is not None and id(item) not in frozen:
                repeated = sum(other is item for other in given) > 1
                frozen[id(item)] = freeze(item, inherit, shared and repeated)
        return [frozen.get(id(item)) for item in given] if frozen else None

    def _for_each_worker(self, given: object, name: str) -> list[object]:
        n = self._factory.n_workers
        if not isinstance(given, list):
            return [given] * n
        if len(given) != n:
            raise ValueError(
                f"A list of {name} needs one item for each of the {n} workers, but has "
                f"{len(given)}." + " Pass parameters as a tuple or a dict." * (name == "agents")
            )
        return given

    def _sorted_out(self, update: object, roster: Roster | None, version: int) -> MapChanges | None:
        """None unless the update is for the policies of a PolicyMap."""
        if roster is not None and self.knows_agents and interface.is_parameters(update):
            return sort_out(update, roster, version)
        if isinstance(update, Removal):
            raise TypeError(
                "remove_policy needs a PolicyMap, in workers that keep the built-in update_agent."
            )
        return None

    def _agent_after(
        self, update: object, roster: Roster | None, version: int, shared: bool
    ) -> AgentChange | None:
        if update is None:
            return None
        if (parts := self._sorted_out(update, roster, version)) is not None:
            return self._map_change(parts, roster)
        change = self._agent(update, self._in_process, shared)
        return change._replace(roster=roster, follows=roster) if change.is_parameters else change

    def _map_change(self, parts: MapChanges, follows: Roster | None) -> AgentChange:
        policies = {
            key: freeze(interface.unwrapped(own), f"the policy {key!r}")
            for key, own in parts.policies.items()
        }
        update = MapUpdate(parts.roster, policies, parts.parameters)
        # New policies are sent once and kept for long, so they would only use up the segments.
        segments = None if policies else self._pool
        payload = freeze(update, "the parameters", segments, fast_tensors=True)
        # No parameters have the path of a whole policy, so that stays until the policy leaves.
        paths = frozenset([*_paths(parts.parameters), *((key, ...) for key in policies)])
        return AgentChange(payload, True, False, parts.roster, paths, follows)

    def _agent(self, update: object, inherit: bool, shared: bool) -> AgentChange:
        if interface.is_parameters(update):
            paths = None if type(update) is np.ndarray else frozenset(_paths(update))
            return AgentChange(self.payload(update, "the parameters"), True, False, None, paths)
        update = interface.unwrapped(update)
        if self.knows_agents:
            interface.check_agent(update)
        payload = self.payload(update, "the agent", inherit=inherit and not shared)
        if isinstance(update, PolicyMap):
            return AgentChange(payload, False, True, dict.fromkeys(update.policies, 0))
        return AgentChange(payload, False, interface.takes_parameters(update))

    def _envs(self, source: Any, inherit: bool, shared: bool) -> EnvChange:
        per_env = isinstance(source, list)
        n_envs = self._factory.worker_args.get("n_envs") or 1
        if per_env and len(source) != n_envs and self.knows_agents:
            raise ValueError(
                f"A worker's list of envs needs one item for each of its {n_envs} envs, but has "
                f"{len(source)}."
            )
        items = [s if s is None else as_update(s) for s in (source if per_env else [source])]
        instances = [item.env for item in items if isinstance(item, updates.ExistingEnvUpdate)]
        payload = self.payload(
            items if per_env else items[0],
            "the env",
            inherit=inherit and not (shared and instances),
        )
        rows = frozenset(row for row, item in enumerate(items) if item is not None)
        effects = {_EFFECTS.get(type(items[row]), "other") for row in rows} or {"nothing"}
        effect = effects.pop() if len(effects) == 1 else "other"
        setting = effect in ("task", "attributes")
        sets: set[tuple[Hashable, ...]] = set()
        for row, item in enumerate(items * (n_envs if setting and not per_env else 1)):
            if effect == "task" and isinstance(item, updates.SetTaskUpdate):
                wrapped = item.wrapper_constructor is not None
                sets.add((row, updates.type_name(item.env_type), wrapped))
            elif effect == "attributes" and isinstance(item, updates.SetAttrUpdate):
                sets.update((row, name) for name in item.attributes)
        changed = rows if len(rows) < len(items) else None
        return EnvChange(payload, effect, per_env, changed, frozenset(sets))


def _paths(params: object) -> list[tuple[Hashable, ...]]:
    """The keys and places that lead to each value in parameters. A None sets nothing."""
    items: Iterable[tuple[Hashable, object]]
    if isinstance(params, Mapping):
        items = params.items()
    elif isinstance(params, tuple):
        items = (((tuple, index), value) for index, value in enumerate(params))
    else:
        return [] if params is None else [()]
    paths: list[tuple[Hashable, ...]] = []
    for key, value in items:
        if hasattr(value, "shape"):
            paths.append((key,))
        elif value is not None:  # an empty dict or tuple may be a value in its own right
            paths += [(key, *inner) for inner in _paths(value) or [()]]
    return paths
