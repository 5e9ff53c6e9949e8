"""The steps of the agents that one policy plays, and the batch that they make."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.entries import last_rows
from mpsampler.data.fields import StepFields, duplicate
from mpsampler.data.infos import InfoLog
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.policies.filters import FilterRun, MeanStdFilter, filtered_space
from mpsampler.workers.part import TERMINATED, TRUNCATED


@dataclass(eq=False)
class Trajectory:
    """One agent in one episode."""

    agent: Any
    log: "AgentLog"
    env: int
    episode: int
    #: The agent's own space, if its observations must have the mask from its info added.
    space_without_mask: Space[Any] | None
    first_info: dict[Any, Any]
    #: Its latest observation, as arrays of one row.
    observation: list[Array] = field(default_factory=list)
    memory: Any = None
    has_memory: bool = False
    steps_before: int = 0
    #: Where its steps of this call are in the log, and its state before the first of them.
    positions: list[int] = field(default_factory=list)
    first_state: dict[Any, Any] = field(default_factory=dict)
    #: The action and the recording of a step that still waits for its reward.
    waiting: tuple[list[Array], int, dict[str, Any]] | None = None


class AgentLog:
    """Takes steps in the order in which they are acted, and gives them back agent by agent."""

    def __init__(
        self, policy_id: Any, spec: EnvSpec, observation_filter: MeanStdFilter | None
    ) -> None:
        self.policy_id = policy_id
        self.raw_spec = self.spec = spec
        if observation_filter is not None:
            space = filtered_space(observation_filter, spec.observation_space)
            self.spec = EnvSpec(space, spec.action_space, spec.max_episode_length)
        self.raw_fields, self.fields = StepFields(spec), StepFields(self.spec)
        self.filter: FilterRun | None = None
        self.clear()

    def clear(self) -> None:
        self._blocks: list[list[Array]] = []
        self.rewards: list[float] = []
        self.env_infos, self.agent_infos = InfoLog(), InfoLog()
        self._entries: list[tuple[Trajectory, list[int], int, int, list[Array]]] = []

    @property
    def nbytes(self) -> int:
        steps = len(self.rewards) * self.fields.nbytes
        return steps + self.env_infos.nbytes + self.agent_infos.nbytes

    def add_observations(self, trajectories: list[Trajectory]) -> list[Array]:
        """Begin a step for each trajectory. Returns what the policy should see, in new arrays."""
        rows = zip(*[trajectory.observation for trajectory in trajectories], strict=True)
        arrays = [np.concatenate(arrays) for arrays in rows]
        if self.filter is not None:
            self.filter.note(arrays)
            arrays = self.filter.apply(arrays)
        self._blocks.append([duplicate(array) for array in arrays])
        for position, trajectory in enumerate(trajectories, len(self.rewards)):
            trajectory.positions.append(position)
        self.rewards += [0.0] * len(trajectories)
        return arrays

    def add_actions(self, actions: list[Array]) -> list[Array]:
        """Store a copy of the actions, and return that copy."""
        stored = [duplicate(array) for array in actions]
        self._blocks[-1] += stored
        return stored

    def close_entry(self, trajectory: Trajectory, ending: int) -> None:
        if trajectory.positions:
            entry = (
                trajectory,
                trajectory.positions,
                trajectory.steps_before,
                ending,
                trajectory.observation,
            )
            self._entries.append(entry)
            trajectory.steps_before += len(trajectory.positions)
            trajectory.positions = []

    def batch(self, worker: int) -> EpisodeBatch | None:
        if not self._entries:
            return None
        self._entries.sort(key=lambda entry: (entry[0].env, entry[0].episode, entry[1][0]))
        trajectories, positions, start_steps, endings, last = zip(*self._entries, strict=True)
        order = np.fromiter(itertools.chain.from_iterable(positions), np.int64)
        places, lengths = order.argsort(), np.array([len(own) for own in positions])
        columns = [np.concatenate(arrays)[order] for arrays in zip(*self._blocks, strict=True)]
        last_observations = [np.concatenate(arrays) for arrays in zip(*last, strict=True)]
        if self.filter is not None:
            last_observations = self.filter.apply(last_observations)
        ending = np.zeros(len(order), np.int8)
        ending[last_rows(lengths)] = endings
        first_infos, first_states = InfoLog(), InfoLog()
        for index, trajectory in enumerate(trajectories):
            first_infos.add(index, trajectory.first_info)
            first_states.add(index, trajectory.first_state)
        split = len(self.fields.observation.flat)
        return EpisodeBatch(
            self.spec,
            first_infos.arrays(len(trajectories)),
            self.fields.observation.nest(columns[:split]),
            self.fields.observation.nest(last_observations),
            self.fields.action.nest(columns[split:]),
            np.array(self.rewards)[order],
            self.env_infos.arrays(len(order), places),
            self.agent_infos.arrays(len(order), places),
            lengths=lengths,
            terminations=ending == TERMINATED,
            truncations=ending == TRUNCATED,
            episode_ids=[trajectory.episode for trajectory in trajectories],
            start_steps=start_steps,
            worker_ids=np.full(len(trajectories), worker),
            env_ids=[trajectory.env for trajectory in trajectories],
            agent_ids=np.fromiter(
                (trajectory.agent for trajectory in trajectories), object, len(trajectories)
            ),
            initial_states=first_states.arrays(len(trajectories)),
        )
