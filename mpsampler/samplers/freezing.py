"""Checking the agents and envs that a caller passes, and freezing them as they are now."""

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gymnasium.utils import EzPickle

from mpsampler.envs import updates
from mpsampler.ipc import pickling
from mpsampler.ipc.payload import Inherited, Payload
from mpsampler.ipc.segments import SegmentPool
from mpsampler.policies import interface
from mpsampler.policies.policy_map import PolicyMap
from mpsampler.pool.desired_state import AgentChange, Changes, EnvChange
from mpsampler.workers.builtin import SteppingWorker
from mpsampler.workers.factory import WorkerFactory

T = TypeVar("T")

_EFFECTS: dict[type, str] = {
    updates.NewEnvUpdate: "replace",
    updates.ExistingEnvUpdate: "replace",
    updates.SetTaskUpdate: "task",
    updates.EnvUpdate: "nothing",
}
_ADVICE = {
    "the env": "Pass a factory that builds it in the worker, or give it to the constructor with ",
    "the agent": "Have it build that part on first use, or give it to the constructor with ",
    "the worker class or its arguments": "Build that part in the worker's __init__, or use ",
}


class Freezer:
    """CallQueue arguments into payloads, each serialised once however many workers get it."""

    def __init__(self, factory: WorkerFactory, pool: SegmentPool) -> None:
        self._factory = factory
        self._pool = pool
        cls = factory.worker_class
        #: Whether updates reach our own update_agent, so that mistakes can be caught here.
        self.knows_agents = (
            type(factory).__call__ is WorkerFactory.__call__
            and getattr(cls, "update_agent", None) is SteppingWorker.update_agent
        )

    def initial(self, agents: Any, envs: Any, *, inherit: bool, shared: bool) -> Changes:
        """Like ``changes``, for the first agents and envs."""
        changes = self.changes(agents, envs, inherit=inherit, shared=shared)
        if changes.envs is None or None in changes.envs:
            raise TypeError("Every worker needs an env, but envs is or holds None.")
        if self.knows_agents and any(c and c.is_parameters for c in changes.agents or ()):
            raise TypeError("agents must be a policy or a PolicyMap; a dict is only parameters.")
        return changes

    def changes(
        self, agents: Any, envs: Any, *, inherit: bool = False, shared: bool = False
    ) -> Changes:
        """Freeze one call's updates.

        Args:
            inherit: Whether workers can be given an object that cannot be pickled.
            shared: Whether they would all get that very object, rather than a copy each.
        """
        return Changes(
            self._each(agents, "agents", self._agent, inherit, shared),
            self._each(envs, "envs", self._envs, inherit, shared),
        )

    def payload(self, obj: Any, what: str, *, inherit: bool = False) -> Payload:
        try:
            frames = pickling.dump(obj, fast_tensors=what == "the parameters")
        except pickling.NotPicklableError as error:
            message = f"Cannot copy {what}: {error}."
            if inherit:
                return Inherited(obj, message)
            if what in _ADVICE:
                message += f' {_ADVICE[what]}MultiprocessingSampler(start_method="fork").'
            raise TypeError(message) from error.__cause__
        return Payload(frames, self._pool)

    def _each(
        self,
        given: Any,
        name: str,
        freeze: Callable[[Any, bool, bool], T],
        inherit: bool,
        shared: bool,
    ) -> list[T | None] | None:
        n = self._factory.n_workers
        if given is None:
            return None
        if not isinstance(given, list):
            return [freeze(given, inherit, shared and n > 1)] * n
        if len(given) != n:
            raise ValueError(
                f"A list of {name} needs one item for each of the {n} workers, but has "
                f"{len(given)}." + " Pass parameters as a tuple or a dict." * (name == "agents")
            )
        frozen: dict[int, T] = {}
        for item in given:
            if item is not None and id(item) not in frozen:
                repeated = sum(other is item for other in given) > 1
                frozen[id(item)] = freeze(item, inherit, shared and repeated)
        return [frozen.get(id(item)) for item in given] if frozen else None

    def _agent(self, update: Any, inherit: bool, shared: bool) -> AgentChange:
        if interface.is_parameters(update):
            named = _keys_and_paths(update) if isinstance(update, Mapping) else (None, None)
            return AgentChange(self.payload(update, "the parameters"), True, False, *named)
        if self.knows_agents:
            interface.check_agent(update)
        payload = self.payload(update, "the agent", inherit=inherit and not shared)
        if isinstance(update, PolicyMap):
            return AgentChange(payload, False, True, frozenset(update.policies))
        return AgentChange(payload, False, interface.takes_parameters(update), None)

    def _envs(self, source: Any, inherit: bool, shared: bool) -> EnvChange:
        per_env = isinstance(source, list)
        n_envs = self._factory.worker_args.get("n_envs") or 1
        if per_env and len(source) != n_envs and self.knows_agents:
            raise ValueError(
                f"A worker's list of envs needs one item for each of its {n_envs} envs, but has "
                f"{len(source)}."
            )
        items = [
            s if s is None else updates.as_update(s) for s in (source if per_env else [source])
        ]
        instances = [item.env for item in items if isinstance(item, updates.ExistingEnvUpdate)]
        payload = self.payload(
            items if per_env else items[0],
            "the env",
            inherit=inherit and not (shared and instances),
        )
        if rebuilt := [
            e
            for env in instances
            for e in (env, getattr(env, "unwrapped", env))
            if isinstance(e, EzPickle)
        ]:
            warnings.warn(
                f"{type(rebuilt[0]).__name__} uses EzPickle, so each worker rebuilds it from its "
                "constructor's arguments, and attributes changed since then are lost. Pass a "
                "factory that makes those changes.",
                stacklevel=_callers_stack_level(),
            )
        rows = frozenset(row for row, item in enumerate(items) if item is not None)
        effects = {_EFFECTS.get(type(items[row]), "other") for row in rows} or {"nothing"}
        effect = effects.pop() if len(effects) == 1 else "other"
        tasks = frozenset(
            (row, updates.type_name(item.env_type), item.wrapper_constructor is not None)
            for row, item in enumerate(items if per_env else items * n_envs)
            if effect == "task" and isinstance(item, updates.SetTaskUpdate)
        )
        return EnvChange(payload, effect, per_env, rows if len(rows) < len(items) else None, tasks)


def _keys_and_paths(params: Mapping[Any, Any]) -> tuple[frozenset[Any], frozenset[Any]]:
    """What a dict of parameters sets. A value of None sets nothing."""
    keys = [key for key, value in params.items() if value is not None]
    paths: list[tuple[Any, ...]] = []
    for key in keys:
        if isinstance(own := params[key], Mapping):
            paths += [(key, inner) for inner, value in own.items() if value is not None]
        else:
            paths.append((key,))
    return frozenset(keys), frozenset(paths)


def _callers_stack_level() -> int:
    """The ``stacklevel`` at which a warning points to the code that called the sampler."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mpsampler."):
        level, frame = level + 1, frame.f_back
    return level
