"""What each worker should hold, kept so that any worker can be brought up to date or rebuilt."""

from collections.abc import Sequence
from typing import NamedTuple

from mpsampler.ipc.payload import Payload
from mpsampler.workers.protocol import Holdings, Updates


class AgentChange(NamedTuple):
    payload: Payload
    is_parameters: bool
    takes_parameters: bool


class EnvChange(NamedTuple):
    """``effect`` is "replace" if earlier changes no longer matter, "task", or "other"."""

    payload: Payload
    effect: str
    per_env: bool


class Changes(NamedTuple):
    """One call's updates, with an item for each worker; None leaves a worker alone."""

    agents: Sequence[AgentChange | None] | None
    envs: Sequence[EnvChange | None] | None


class Recipe(NamedTuple):
    """The last whole agent, the latest parameters, and the env changes since a replacement."""

    agent: AgentChange | None = None
    params: Payload | None = None
    envs: tuple[EnvChange, ...] = ()
    envs_before: int = 0  # the serial of the change that the latest one was applied after

    def with_agent(self, change: AgentChange | None) -> "Recipe":
        if change is None:
            return self
        if change.is_parameters:
            return Recipe(self.agent, change.payload, self.envs, self.envs_before)
        return Recipe(change, None, self.envs, self.envs_before)

    def with_envs(self, change: EnvChange | None) -> "Recipe":
        if change is None:
            return self
        kept = () if change.effect == "replace" else self.envs
        if kept and change.effect == kept[-1].effect == "task":
            kept = kept[:-1]  # or a task set at every iteration would pile up for weeks
        before = self.envs[-1].payload.serial if self.envs else 0
        return Recipe(self.agent, self.params, (*kept, change), before)

    def updates_for(self, held: Holdings) -> Updates | None:
        """What to send to a worker that holds ``held``."""
        agent, params = self.agent and self.agent.payload, self.params
        if held.agent == (agent.serial if agent else 0) and (params or not held.params):
            agent = None
            if params and held.params == params.serial:
                params = None
        latest = self.envs[-1].payload
        if held.envs == latest.serial:
            return Updates(agent, params, (), False) if agent or params else None
        if held.envs and held.envs == self.envs_before:
            return Updates(agent, params, (latest,), False)
        return Updates(agent, params, tuple(change.payload for change in self.envs), True)


class Ledger(NamedTuple):
    """Every worker's recipe. It never changes, so undoing an update is keeping the old one."""

    recipes: tuple[Recipe, ...]
    version: int = 0

    def after(self, changes: Changes) -> "Ledger":
        recipes, version = self
        if changes.agents is not None:
            recipes = tuple(map(Recipe.with_agent, recipes, changes.agents))
            version += 1
        if changes.envs is not None:
            recipes = tuple(map(Recipe.with_envs, recipes, changes.envs))
        return Ledger(recipes, version)

    def check_agents(self) -> None:
        """For workers that need an agent, and pass parameters on to it."""
        for worker, recipe in enumerate(self.recipes):
            if recipe.agent is None:
                raise ValueError(f"Worker {worker} has no agent. Pass a policy as agent_update.")
            if recipe.params is not None and not recipe.agent.takes_parameters:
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
