"""Driving a policy for agents that come, go and take turns, and so have no fixed rows."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsampler.data.fields import DataError, StepFields, duplicate
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Array
from mpsampler.policies import interface
from mpsampler.policies.filters import MeanStdFilter
from mpsampler.policies.policy_map import DEFAULT_POLICY_ID, PolicyMap, match
from mpsampler.policies.remote import RemotePolicy, states_of
from mpsampler.policies.runner import PolicyRunner
from mpsampler.seeding.generators import derive, seed_generators

_NO_FIRST_STATE = (
    "the policy has no reset, and came without a whole row of states that a new agent could start "
    "from. Give it a reset(do_resets)."
)


class AgentRunner:
    """One policy and the agents that it plays. This base class serves a policy with no state.

    Each agent has a *memory*, which ``join`` makes and only its runner looks into.
    """

    def __init__(self, policy: Any, fields: StepFields) -> None:
        self._runner = PolicyRunner(policy, fields, 1)
        self.layout = fields.describe()
        self.observes = False

    def join(self, seed: int) -> Any:
        return None

    def leave(self, memory: Any) -> None:
        pass

    def state_of(self, memory: Any) -> Infos:
        return {}

    def act(
        self, memories: Sequence[Any], observations: list[Array], infos: InfoLog, position: int
    ) -> list[Array]:
        return self._runner.act_on(observations, len(memories), infos, position)

    def observe(self, memories: Sequence[Any], actions: list[Array], rewards: list[float]) -> None:
        pass

    def set_parameters(self, params: object) -> None:
        self._runner.set_parameters(params)


class SwappedStateRunner(AgentRunner):
    """Loads the acting agents' states into the policy's rows, so that they act in one batch."""

    def __init__(self, policy: Any, fields: StepFields) -> None:
        super().__init__(policy, fields)
        self._policy = policy
        self._reset = interface.resetter(policy, one_row=True)
        self.observes = self._runner.observes
        # Without a reset, the rows that the policy came with. The first is each new agent's state.
        self._given = None if self._reset else states_of(policy)
        if self._given and not all(map(len, self._given.values())):
            raise DataError(_NO_FIRST_STATE)

    def join(self, seed: int) -> Infos:
        if self._given is not None:
            return {key: duplicate(values[:1])[0] for key, values in self._given.items()}
        self._reset(np.ones(1, bool))
        memory: Infos = {}
        self._save([memory])
        return memory

    def state_of(self, memory: Infos) -> Infos:
        return dict(memory)

    def act(
        self, memories: Sequence[Infos], observations: list[Array], infos: InfoLog, position: int
    ) -> list[Array]:
        self._load(memories)
        actions = super().act(memories, observations, infos, position)
        self._save(memories)
        return actions

    def observe(
        self, memories: Sequence[Infos], actions: list[Array], rewards: list[float]
    ) -> None:
        self._load(memories)
        self._runner.observe(self._runner.copy_of(actions), rewards)
        self._save(memories)

    def _load(self, memories: Sequence[Infos]) -> None:
        self._policy.set_row_states({k: np.stack([m[k] for m in memories]) for k in memories[0]})

    def _save(self, memories: Sequence[Infos]) -> None:
        states = self._runner.row_states(len(memories))
        for key, values in states.items():
            for memory, value in zip(memories, values, strict=True):
                memory[key] = value
        if self._given is not None:
            if states.keys() != self._given.keys():
                raise DataError(_NO_FIRST_STATE)
            # The policy may outlast this runner, and the next one must find the same rows.
            self._policy.set_row_states({key: duplicate(own) for key, own in self._given.items()})


class CopyPerAgentRunner(AgentRunner):
    """Gives each agent a copy of a policy whose state cannot be swapped. Slow, but right."""

    def __init__(self, policy: Any, fields: StepFields) -> None:
        super().__init__(policy, fields)
        self.observes = self._runner.observes
        self._copies: list[PolicyRunner] = []
        self._free: list[PolicyRunner] = []

    def join(self, seed: int) -> PolicyRunner:
        if not self._free:
            self._copies.append(
                PolicyRunner(copy.deepcopy(self._runner.policy), self._runner.fields, 1)
            )
            self._free.append(self._copies[-1])
        runner = self._free.pop()
        seed_generators(runner.generators, seed)
        runner.start_episodes([0], everywhere=True)
        return runner

    def leave(self, memory: PolicyRunner) -> None:
        if hasattr(memory.policy, "reset"):
            self._free.append(memory)
        else:  # nothing would make it forget this agent
            self._copies.remove(memory)

    def state_of(self, memory: PolicyRunner) -> Infos:
        states = memory.row_states() if memory.reports_states else {}
        return {key: values[0] for key, values in states.items()}

    def act(
        self,
        memories: Sequence[PolicyRunner],
        observations: list[Array],
        infos: InfoLog,
        position: int,
    ) -> list[Array]:
        actions = [
            runner.act_on(
                [array[row : row + 1] for array in observations], 1, infos, position + row
            )
            for row, runner in enumerate(memories)
        ]
        return [np.concatenate(arrays) for arrays in zip(*actions, strict=True)]

    def observe(
        self, memories: Sequence[PolicyRunner], actions: list[Array], rewards: list[float]
    ) -> None:
        for row, runner in enumerate(memories):
            runner.observe(runner.copy_of([a[row : row + 1] for a in actions]), [rewards[row]])

    def set_parameters(self, params: object) -> None:
        for runner in self._copies:
            runner.set_parameters(copy.deepcopy(params))
        super().set_parameters(params)


@dataclass(eq=False)
class Member:
    """A policy of a worker's map. Episodes hold on to it after it is replaced or removed.

    It then keeps the agent version and the observation filter that it last had.
    """

    policy_id: Hashable
    policy: object
    version: int = 0
    filter: MeanStdFilter | None = None
    _runner: AgentRunner | None = None

    def runner(self, fields: StepFields) -> AgentRunner:
        """The fields may change only while the policy plays no agent."""
        if self._runner is None or self._runner.layout != fields.describe():
            policy, kind = self.policy, AgentRunner
            if interface.remembers(policy):
                swaps = hasattr(policy, "set_row_states") and interface.acts_in_batches(policy)
                kind = SwappedStateRunner if swaps else CopyPerAgentRunner
            self._runner = kind(policy, fields)
        return self._runner

    def set_parameters(self, params: object) -> None:
        if self._runner is None:
            interface.set_parameters(self.policy, params)
        else:
            self._runner.set_parameters(params)


class Seats:
    """Who plays one episode's agents, out of the ``members`` that were there when it began."""

    def __init__(self, runner: "MultiAgentRunner", seed: int) -> None:
        self._map, self.members = runner.map, runner.members
        self._rng = np.random.default_rng(derive(seed, "matchmaker"))
        self.taken: dict[Hashable, Member] = {}

    def fill(self, agent_ids: Iterable[Hashable]) -> None:
        """Find a policy for those of the agents that have none yet."""
        empty = [agent for agent in dict.fromkeys(agent_ids) if agent not in self.taken]
        for agent, policy_id in match(self._map, empty, self.members, self._rng).items():
            self.taken[agent] = self.members[policy_id]

    def move_to(self, runner: "MultiAgentRunner") -> bool:
        """Go on with a whole new agent's policies of the same ids, if it has them all."""
        ids = {agent: member.policy_id for agent, member in self.taken.items()}
        if not runner.members.keys() >= set(ids.values()):
            return False
        self._map, self.members = runner.map, runner.members
        self.taken = {agent: self.members[policy_id] for agent, policy_id in ids.items()}
        return True


class MultiAgentRunner:
    """A worker's agent, as one runner for each policy. The counterpart of ``PolicyRunner``."""

    def __init__(self, agent: object) -> None:
        self._single = not isinstance(agent, PolicyMap)
        if not isinstance(agent, PolicyMap):
            agent = PolicyMap({DEFAULT_POLICY_ID: agent}, lambda agent_id: DEFAULT_POLICY_ID)
        self.map: PolicyMap = agent
        #: The present policies. Running episodes share this dict, so it is never changed.
        self.members: dict[Hashable, Member] = {}

    @property
    def generators(self) -> list[Any]:
        return interface.generators_of(self.map)

    def follow_map(self) -> None:
        """Notice the policies that have been added, replaced or removed."""
        members = {}
        for policy_id, policy in self.map.policies.items():
            old = self.members.get(policy_id)
            members[policy_id] = old if old and old.policy is policy else Member(policy_id, policy)
        if list(members.values()) != list(self.members.values()):
            self.members = members

    def keep_in_parent(self, running: Iterable[Seats]) -> None:
        """If policies act in the parent, have it keep those that only running episodes know."""
        present = set(self.members.values())
        older = (seats.members for seats in running if seats.members is not self.members)
        leaving = {member for members in older for member in members.values()} - present
        keys = frozenset(own.policy.key for own in leaving if isinstance(own.policy, RemotePolicy))
        for member in present | leaving:
            if isinstance(member.policy, RemotePolicy):
                member.policy.leaving = keys

    def set_parameters(self, params: object) -> None:
        self.follow_map()
        given = {DEFAULT_POLICY_ID: params} if self._single else params
        for policy_id, own in interface.parameters_by_policy(self.map, given).items():
            self.members[policy_id].set_parameters(own)
