"""Driving a policy for agents that come, go and take turns, and so have no fixed rows."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsampler.data.fields import StepFields
from mpsampler.data.infos import InfoLog
from mpsampler.data.nest import Array
from mpsampler.policies import interface
from mpsampler.policies.policy_map import DEFAULT_POLICY_ID, PolicyMap, choose_policy
from mpsampler.policies.runner import PolicyRunner
from mpsampler.seeding.generators import seed_generators


class AgentRunner:
    """One policy and the agents that it plays. This base class serves a policy with no state.

    Each agent has a *memory*, which ``join`` makes and only its runner looks into.
    """

    def __init__(self, policy: Any, fields: StepFields) -> None:
        self._runner = PolicyRunner(policy, fields, 1)
        self.observes = False

    def join(self, seed: int) -> Any:
        return None

    def leave(self, memory: Any) -> None:
        pass

    def state_of(self, memory: Any) -> dict[Any, Any]:
        return {}

    def act(
        self, memories: Sequence[Any], observations: list[Array], infos: InfoLog, position: int
    ) -> list[Array]:
        return self._runner.act_on(observations, len(memories), infos, position)

    def observe(self, memories: Sequence[Any], actions: list[Array], rewards: list[float]) -> None:
        pass

    def set_parameters(self, params: Any) -> None:
        self._runner.set_parameters(params)


class SwappedStateRunner(AgentRunner):
    """Loads the acting agents' states into the policy's rows, so that they act in one batch."""

    def __init__(self, policy: Any, fields: StepFields) -> None:
        super().__init__(policy, fields)
        self._policy = policy
        self._reset = interface.resetter(policy, one_row=True)
        self.observes = self._runner.observes

    def join(self, seed: int) -> Any:
        if self._reset is not None:
            self._reset(np.ones(1, bool))
        memory: dict[Any, Any] = {}
        self._save([memory])
        return memory

    def state_of(self, memory: Any) -> dict[Any, Any]:
        return dict(memory)

    def act(
        self, memories: Sequence[Any], observations: list[Array], infos: InfoLog, position: int
    ) -> list[Array]:
        self._load(memories)
        actions = super().act(memories, observations, infos, position)
        self._save(memories)
        return actions

    def observe(self, memories: Sequence[Any], actions: list[Array], rewards: list[float]) -> None:
        self._load(memories)
        self._runner.observe(self._runner.copy_of(actions), rewards)
        self._save(memories)

    def _load(self, memories: Sequence[Any]) -> None:
        self._policy.set_row_states({k: np.stack([m[k] for m in memories]) for k in memories[0]})

    def _save(self, memories: Sequence[Any]) -> None:
        for key, values in self._runner.row_states(len(memories)).items():
            for memory, value in zip(memories, values, strict=True):
                memory[key] = value


class CopyPerAgentRunner(AgentRunner):
    """Gives each agent a copy of a policy whose state cannot be swapped. Slow, but right."""

    def __init__(self, policy: Any, fields: StepFields) -> None:
        super().__init__(policy, fields)
        self.observes = self._runner.observes
        self._copies: list[PolicyRunner] = []
        self._free: list[PolicyRunner] = []

    def join(self, seed: int) -> Any:
        if not self._free:
            self._copies.append(
                PolicyRunner(copy.deepcopy(self._runner.policy), self._runner.fields, 1)
            )
            self._free.append(self._copies[-1])
        runner = self._free.pop()
        seed_generators(runner.generators, seed)
        runner.start_episodes([0], everywhere=True)
        return runner

    def leave(self, memory: Any) -> None:
        self._free.append(memory)

    def state_of(self, memory: Any) -> dict[Any, Any]:
        states = memory.row_states() if memory.reports_states else {}
        return {key: values[0] for key, values in states.items()}

    def act(
        self, memories: Sequence[Any], observations: list[Array], infos: InfoLog, position: int
    ) -> list[Array]:
        actions = [
            runner.act_on(
                [array[row : row + 1] for array in observations], 1, infos, position + row
            )
            for row, runner in enumerate(memories)
        ]
        return [np.concatenate(arrays) for arrays in zip(*actions, strict=True)]

    def observe(self, memories: Sequence[Any], actions: list[Array], rewards: list[float]) -> None:
        for row, runner in enumerate(memories):
            runner.observe(runner.copy_of([a[row : row + 1] for a in actions]), [rewards[row]])

    def set_parameters(self, params: Any) -> None:
        for runner in self._copies:
            runner.set_parameters(copy.deepcopy(params))
        super().set_parameters(params)


class MultiAgentRunner:
    """A worker's agent, as one runner for each policy. The counterpart of ``PolicyRunner``."""

    def __init__(self, agent: Any) -> None:
        self._single = not isinstance(agent, PolicyMap)
        if self._single:
            agent = PolicyMap({DEFAULT_POLICY_ID: agent}, lambda agent_id: DEFAULT_POLICY_ID)
        self._map: PolicyMap = agent
        self._runners: dict[Any, AgentRunner] = {}

    @property
    def generators(self) -> list[Any]:
        return interface.generators_of(self._map)

    def has_policy(self, policy_id: Any) -> bool:
        return policy_id in self._map.policies

    def choose_policy(self, agent_id: Any) -> Any:
        return choose_policy(self._map, agent_id)

    def runner_of(self, policy_id: Any, fields: StepFields) -> AgentRunner:
        if policy_id not in self._runners:
            policy, kind = self._map.policies[policy_id], AgentRunner
            if interface.is_stateful(policy):
                swaps = hasattr(policy, "set_row_states") and interface.acts_in_batches(policy)
                kind = SwappedStateRunner if swaps else CopyPerAgentRunner
            self._runners[policy_id] = kind(policy, fields)
        return self._runners[policy_id]

    def set_parameters(self, params: Any) -> None:
        given = {DEFAULT_POLICY_ID: params} if self._single else params
        for policy_id, own in interface.parameters_by_policy(self._map, given).items():
            if policy_id in self._runners:
                self._runners[policy_id].set_parameters(own)
            else:
                interface.set_parameters(self._map.policies[policy_id], own)
