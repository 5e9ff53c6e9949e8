"""What each worker should hold, kept so that any worker can be brought up to date or rebuilt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mpsampler.ipc.payload import Payload
from mpsampler.workers.messages import Holdings, Updates


class AgentChange(NamedTuple):
    """A whole agent, or parameters.

    ``keys`` are the keys that a dict of parameters sets, or the ids of a PolicyMap's policies.
    ``paths`` go one level deeper, for a PolicyMap, each of whose policies takes a dict of its own.
    """

    payload: Payload
    is_parameters: bool
    takes_parameters: bool
    keys: frozenset[Any] | None
    paths: frozenset[tuple[Any, ...]] | None = None


class EnvChange(NamedTuple):
    """An env update, or a list of them with one for each of a worker's envs (``per_env``).

    ``effect`` is "replace", "task", "nothing" or "other". ``rows`` are the envs that it changes,
    if not all. ``tasks`` has, for each env that a "task" change sets, its row, its type and
    whether it is wrapped anew: a change of type or wrapper outlasts later tasks.
    """

    payload: Payload
    effect: str
    per_env: bool
    rows: frozenset[int] | None = None
    tasks: frozenset[tuple[int, str, bool]] = frozenset()

    def supersedes(self, earlier: "EnvChange", later_tasks: frozenset[Any]) -> bool:
        """Whether a replay that includes this change, and those tasks, can skip an earlier one."""
        covers = self.rows is None or (earlier.rows is not None and earlier.rows <= self.rows)
        repeated = earlier.effect == "task" and earlier.tasks <= later_tasks
        return earlier.effect == "nothing" or repeated or (covers and self.effect == "replace")


class Changes(NamedTuple):
    """One call's updates, with an item for each worker; None leaves a worker alone."""

    agents: Sequence[AgentChange | None] | None
    envs: Sequence[EnvChange | None] | None


class WorkerState(NamedTuple):
    """The last whole agent, the parameters in force, and the env changes since a replacement."""

    agent: AgentChange | None = None
    params: tuple[AgentChange, ...] = ()
    envs: tuple[EnvChange, ...] = ()
    # The serial of the change that the latest one followed. A worker that holds it needs only
    # the latest; one that holds anything else is rebuilt from the start of the recipe.
    params_before: int = 0
    envs_before: int = 0

    def with_agent(self, change: AgentChange | None) -> "WorkerState":
        if change is None:
            return self
        if not change.is_parameters:
            return WorkerState(change, (), self.envs, 0, self.envs_before)
        # A dict may name only some policies or layers, and then earlier ones still count.
        by_policy = self.agent is not None and self.agent.keys is not None
        kept, covered = [change], change.paths if by_policy else change.keys
        for earlier in reversed(self.params):
            named = earlier.paths if by_policy else earlier.keys
            if covered is not None and (named is None or not named <= covered):
                kept.insert(0, earlier)
                covered = None if named is None else covered | named
        return WorkerState(
            self.agent, tuple(kept), self.envs, _latest(self.params), self.envs_before
        )

    def with_envs(self, change: EnvChange | None) -> "WorkerState":
        if change is None:
            return self
        # Without this, a task that is set at every iteration would pile up for weeks.
        kept, tasks, settled = [change], change.tasks, False
        for earlier in reversed(self.envs):
            if settled or not change.supersedes(earlier, tasks):
                kept.insert(0, earlier)
                tasks |= earlier.tasks
                settled |= earlier.effect == "other"  # it may depend on all that came before it
        if self.envs and kept[0].rows is not None:  # something must make all the envs first
            kept.insert(0, self.envs[0])
        return self._replace(envs=tuple(kept), envs_before=_latest(self.envs))

    def updates_for(self, held: Holdings) -> Updates | None:
        """What to send to a worker that holds ``held``."""
        agent, params, envs = self.agent and self.agent.payload, self.params, self.envs
        if held.agent == (agent.serial if agent else 0):
            if held.params == _latest(params):
                agent, params = None, ()
            elif params and held.params == self.params_before:
                agent, params = None, params[-1:]
        rebuild = False
        if held.envs == _latest(envs):
            envs = ()
        elif held.envs and held.envs == self.envs_before:
            envs = envs[-1:]
        else:
            rebuild = True
        if not (agent or params or envs):
            return None
        return Updates(
            agent, tuple([c.payload for c in params]), tuple([c.payload for c in envs]), rebuild
        )


def _latest(changes: Sequence[AgentChange | EnvChange]) -> int:
    return changes[-1].payload.serial if changes else 0


class DesiredState(NamedTuple):
    """Every worker's recipe. It never changes, so undoing an update is keeping the old one."""

    recipes: tuple[WorkerState, ...]
    version: int = 0

    def after(self, changes: Changes) -> "DesiredState":
        recipes, version = self
        if changes.agents is not None:
            recipes = tuple(map(WorkerState.with_agent, recipes, changes.agents))
            version += 1
        if changes.envs is not None:
            recipes = tuple(map(WorkerState.with_envs, recipes, changes.envs))
        return DesiredState(recipes, version)

    def check_agents(self) -> None:
        """For workers that need an agent, and pass parameters on to it."""
        for worker, recipe in enumerate(self.recipes):
            if recipe.agent is None:
                raise ValueError(f"Worker {worker} has no agent. Pass a policy as agent_update.")
            if not recipe.params:
                continue
            ids, named = recipe.agent.keys, recipe.params[-1].keys
            if ids is not None and (named is None or not named <= ids):
                raise ValueError(
                    f"Parameters for a PolicyMap must be a dict with keys from {set(ids)}"
                    + (f", but have {set(named - ids)}." if named else ".")
                )
            if not recipe.agent.takes_parameters:
                raise TypeError(
                    "A dict, tuple or array is taken as parameters, but the agent has neither "
                    "set_param_values nor load_state_dict. Pass a whole new agent instead."
                )

    def holds_different_tasks(self) -> bool:
        """Whether it may matter which of the envs collect."""
        first = self.recipes[0]
        return any(change.per_env for change in first.envs) or any(
            recipe[:3] != first[:3] for recipe in self.recipes
        )
