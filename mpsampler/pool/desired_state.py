"""What each worker should hold, kept so that any worker can be brought up to date or rebuilt."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mpsampler.errors import SamplerError
from mpsampler.ipc.memory.payload import Payload
from mpsampler.policies.policy_map import Roster
from mpsampler.pool.protocol import Holdings, Updates

T = TypeVar("T")

#: What parameters set that are one array, or anything else that has no keys.
WHOLE: frozenset[tuple[Hashable, ...]] = frozenset({()})


class AgentChange(NamedTuple):
    """A whole agent, or parameters. A change to some of a PolicyMap's policies counts as those.

    ``paths`` lead through nested dicts and tuples to each value that parameters set. For a
    PolicyMap, ``roster`` is the one after the change, and ``follows`` the one that it was made for.
    """

    payload: Payload
    is_parameters: bool
    takes_parameters: bool
    roster: Roster | None = None
    paths: frozenset[tuple[Hashable, ...]] | None = None
    follows: Roster | None = None

    def without(self, policy_ids: set[Hashable]) -> "AgentChange":
        """With what it did to those policies no longer in force."""
        if not (policy_ids and self.paths):
            return self
        return self._replace(paths=frozenset(p for p in self.paths if policy_ids.isdisjoint(p[:1])))


class EnvChange(NamedTuple):
    """An env update, or a list of them with one for each of a worker's envs (``per_env``).

    ``effect`` is "replace", "task", "attributes", "nothing" or "other". ``rows`` are the envs
    that it changes, if not all. ``sets`` has, for each env that a "task" change sets, its row, its
    type and whether it is wrapped anew: a change of type or wrapper outlasts later tasks. For
    "attributes" it has each row and name.
    """

    payload: Payload
    effect: str
    per_env: bool
    rows: frozenset[int] | None = None
    sets: frozenset[tuple[Hashable, ...]] = frozenset()

    def replaces(self, earlier: "EnvChange") -> bool:
        covers = self.rows is None or (earlier.rows is not None and earlier.rows <= self.rows)
        return covers and self.effect == "replace"


@dataclass(eq=False, slots=True)
class ParentPolicy:
    """With inference in the parent: the caller's object, and it or a copy, which acts."""

    original: Any
    acting: Any
    #: Gives the caller's object back the parameters that it had before this update.
    undo: Callable[[], None] | None = None


class Changes(NamedTuple):
    """One call's updates, with an item for each worker; None leaves a worker alone."""

    agents: Sequence[AgentChange | None] | None = None
    envs: Sequence[EnvChange | None] | None = None
    policy: ParentPolicy | None = None


class WorkerState(NamedTuple):
    """The last whole agent, the parameters in force, and the env changes since a replacement."""

    agent: AgentChange | None = None
    params: tuple[AgentChange, ...] = ()
    envs: tuple[EnvChange, ...] = ()
    #: Whether any of ``envs`` tells the worker's envs apart.
    per_env: bool = False

    @property
    def roster(self) -> Roster | None:
        """None unless the agent is a PolicyMap."""
        return (self.params and self.params[-1].roster) or (self.agent and self.agent.roster)

    def with_agent(self, change: AgentChange | None) -> "WorkerState":
        if change is None:
            return self
        if not change.is_parameters:
            return WorkerState(change, (), *self[2:])
        if change.follows != self.roster:
            raise SamplerError(
                "This update builds on an earlier request's change of policies, which has been "
                "undone. Send both again."
            )
        before, after = change.follows or {}, change.roster or {}
        gone = {key for key, added in before.items() if after.get(key) != added}
        # Parameters may name only some policies or layers, and then earlier ones still count.
        kept, covered = [change], set(WHOLE if change.paths is None else change.paths)
        for earlier in reversed(self.params):
            earlier = earlier.without(gone)
            paths = WHOLE if earlier.paths is None else earlier.paths
            if not paths <= covered:
                kept.append(earlier)
                covered |= paths
        return WorkerState(self.agent, tuple(reversed(kept)), *self[2:])

    def with_envs(self, change: EnvChange | None) -> "WorkerState":
        if change is None:
            return self
        # Without dropping any, a task that is set at every iteration would pile up for weeks.
        kept, covered, older = [change], change.sets, len(self.envs)
        while older and (change.effect == "replace" or kept[0].effect != "other"):
            earlier = self.envs[older := older - 1]
            repeated = bool(earlier.sets) and earlier.sets <= covered
            if not (earlier.effect == "nothing" or repeated or change.replaces(earlier)):
                kept.insert(0, earlier)
                covered |= earlier.sets
                if earlier.effect == "attributes":  # they need the env that earlier tasks built
                    covered = frozenset(item for item in covered if len(item) == 2)
                if earlier.effect == "other":  # it may depend on all that came before it
                    break
        envs = self.envs[:older] + tuple(kept)
        if self.envs and envs[0].rows is not None:  # something must make all the envs first
            envs = (self.envs[0], *envs)
        per_env = (self.per_env and older > 0) or any(own.per_env for own in kept)
        return WorkerState(self.agent, self.params, envs, per_env)

    def holdings(self) -> Holdings:
        """What a worker reports once it is up to date."""
        agent, params, envs = self.agent, self.params, self.envs
        return (
            agent.payload.serial if agent else 0,
            params[-1].payload.serial if params else 0,
            envs[-1].payload.serial if envs else 0,
        )

    def envs_serial(self) -> int:
        """The serial number of the latest change that may have given the envs other spaces."""
        changes = (change for change in reversed(self.envs) if change.effect != "attributes")
        return _latest(list(itertools.islice(changes, 1)))

    def replaced_at(self) -> int:
        """The serial number of the change that last replaced all the envs, or 0."""
        return self.envs[0].payload.serial if self.envs and self.envs[0].effect == "replace" else 0

    def payloads(self) -> list[Payload]:
        held: tuple[AgentChange | EnvChange | None, ...] = (self.agent, *self.params, *self.envs)
        return [change.payload for change in held if change]

    def missing_from(self, held: Holdings) -> tuple[tuple[Payload, ...], Updates | None]:
        """The parameters and the other updates to send to a worker that holds ``held``.

        That is this state or one that led to it. Whatever has been undone must read 0.
        """
        agent, _, envs = wanted = self.holdings()
        if held == wanted:
            return (), None
        same_agent = held[0] == agent
        newest = held[1] if same_agent else 0
        params = [change.payload for change in self.params if change.payload.serial > newest]
        if same_agent and held[2] == envs:
            return tuple(params), None
        newest_first = (change.payload for change in reversed(self.envs))
        missed = tuple(itertools.takewhile(lambda own: own.serial > held[2], newest_first))
        new_agent = None if same_agent or self.agent is None else self.agent.payload
        return tuple(params), Updates(new_agent, missed[::-1], bool(missed) and not held[2])


def _latest(changes: Sequence[AgentChange | EnvChange]) -> int:
    return changes[-1].payload.serial if changes else 0


class DesiredState(NamedTuple):
    """Every worker's state. It never changes, so undoing an update is keeping the old one."""

    workers: tuple[WorkerState, ...]
    version: int = 0
    policy: ParentPolicy | None = None
    #: The serial number of the latest change that may have given any envs other spaces.
    envs_serial: int = 0

    def after(self, changes: Changes) -> "DesiredState":
        workers, version, policy, envs_serial = self
        if changes.agents is not None:
            workers, version = _apply(WorkerState.with_agent, workers, changes.agents), version + 1
        if changes.envs is not None and any(changes.envs):
            workers = _apply(WorkerState.with_envs, workers, changes.envs)
            envs_serial = max(own.envs_serial() for own in workers if own.envs)
        return DesiredState(workers, version, changes.policy or policy, envs_serial)

    def has_same_envs(self, other: "DesiredState") -> bool:
        return all(a.envs == b.envs for a, b in zip(self.workers, other.workers, strict=True))

    def payloads(self) -> list[Payload]:
        return [payload for state in self.workers for payload in state.payloads()]

    def has(self, serial: int) -> bool:
        return any(payload.serial == serial for payload in self.payloads())

    def lacks_policy(self, policy_id: Hashable) -> bool:
        """As when it was removed while a stream's batch was on its way."""
        return all(own.roster and policy_id not in own.roster for own in self.workers)

    def check_agents(self) -> None:
        """For workers that need an agent, and pass parameters on to it."""
        for worker, (agent, params, *_) in enumerate(self.workers):
            if agent is None:
                raise ValueError(f"Worker {worker} has no agent. Pass a policy as agent_update.")
            if params and not agent.takes_parameters:
                raise TypeError(
                    "A dict, tuple or array is taken as parameters, but the agent has neither "
                    "set_param_values nor load_state_dict. Pass a whole new agent instead."
                )

    def is_uniform(self) -> bool:
        """Whether all workers hold the same."""
        first = self.workers[0]
        wanted = first.agent, first.params, first.envs
        return all(
            own is first or (own.agent, own.params, own.envs) == wanted for own in self.workers
        )

    def holds_different_tasks(self) -> bool:
        """Whether it may matter which of the envs collect."""
        return self.workers[0].per_env or not self.is_uniform()


def _apply(
    method: Callable[[WorkerState, T], WorkerState],
    states: Sequence[WorkerState],
    changes: Sequence[T],
) -> tuple[WorkerState, ...]:
    """Neighbours that hold the same and get the same, as all usually do, share one result."""
    results: list[WorkerState] = []
    for index, (state, change) in enumerate(zip(states, changes, strict=True)):
        same = index and state is states[index - 1] and change is changes[index - 1]
        results.append(results[-1] if same else method(state, change))
    return tuple(results)
