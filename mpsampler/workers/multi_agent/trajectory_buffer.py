"""The steps of the agents that one policy plays, and the batch that they make."""

import copy
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import StepFields, duplicate, object_array
from mpsampler.data.infos import InfoLog, Infos
from mpsampler.data.nest import Array
from mpsampler.data.spec import AnySpace, EnvSpec
from mpsampler.data.worker_batch import ENTRY, WorkerBatch, build_batch
from mpsampler.policies.filters import FilterRun, filtered_space
from mpsampler.policies.multi_agent_runner import Member


class Waiting(NamedTuple):
    """A step that still waits for its reward: its row of a call's actions, and its recording."""

    actions: list[Array]
    row: int
    captured: dict[str, object]

    def action(self) -> list[Array]:
        return [array[self.row : self.row + 1] for array in self.actions]


@dataclass(eq=False)
class Trajectory:
    """One agent in one episode."""

    agent: Hashable
    buffer: "TrajectoryBuffer"
    env: int
    episode: int
    #: The agent's own space, if its observations must have the mask from its info added.
    space_without_mask: AnySpace | None
    first_info: dict[Any, Any]
    #: Its latest observation, as arrays of one row.
    observation: list[Array] = field(default_factory=list)
    memory: object = None
    has_memory: bool = False
    steps_before: int = 0
    #: Where its steps of this call are in the buffer, and its state before the first of them.
    positions: list[int] = field(default_factory=list)
    first_state: Infos = field(default_factory=dict)
    waiting: Waiting | None = None


class _Entry(NamedTuple):
    """A trajectory as it was when its entry was closed."""

    trajectory: Trajectory
    ending: int
    final_state: Infos


class TrajectoryBuffer:
    """Takes steps in the order in which they are acted, and gives them back agent by agent."""

    def __init__(self, member: Member, spec: EnvSpec) -> None:
        self.member = member
        self.raw_spec = self.spec = spec
        if member.filter is not None:
            space = filtered_space(member.filter, spec.observation_space)
            self.spec = EnvSpec(space, spec.action_space, spec.max_episode_length)
        self.raw_fields, self.fields = StepFields(spec), StepFields(self.spec)
        self.runner = member.runner(self.fields)
        self.filter: FilterRun | None = None
        self.clear()

    def clear(self) -> None:
        self._blocks: list[list[Array]] = []
        self.rewards: list[float] = []
        self.env_infos, self.agent_infos = InfoLog(), InfoLog()
        self._entries: list[_Entry] = []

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

    def close_entry(self, trajectory: Trajectory, ending: int, state: Infos) -> None:
        """For a trajectory that has steps in this call. ``state`` is its policy's after them."""
        self._entries.append(_Entry(copy.copy(trajectory), ending, state))
        trajectory.steps_before += len(trajectory.positions)
        trajectory.positions = []

    def batch(self, worker: int) -> EpisodeBatch | None:
        if not self._entries:
            return None
        self._entries.sort(
            key=lambda e: (e.trajectory.env, e.trajectory.episode, e.trajectory.positions[0])
        )
        table, first_infos, first_states, final_states = [], InfoLog(), InfoLog(), InfoLog()
        for index, (trajectory, ending, state) in enumerate(self._entries):
            where = worker, trajectory.env, 0, len(trajectory.positions), trajectory.steps_before
            table.append(ENTRY.pack(*where, trajectory.episode, ending, self.member.version, index))
            first_infos.add(index, trajectory.first_info)
            first_states.add(index, trajectory.first_state)
            final_states.add(index, state)
        trajectories = [entry.trajectory for entry in self._entries]
        last = [trajectory.observation for trajectory in trajectories]
        positions = itertools.chain.from_iterable(own.positions for own in trajectories)
        order = np.fromiter(positions, np.int64)
        columns = [np.concatenate(arrays)[order] for arrays in zip(*self._blocks, strict=True)]
        columns.append(np.array(self.rewards)[order])
        last_observations = [np.concatenate(arrays) for arrays in zip(*last, strict=True)]
        if self.filter is not None:
            last_observations = self.filter.apply(last_observations)
        steps, places = len(order), order.argsort()
        infos = [log.arrays(steps, places) for log in (self.env_infos, self.agent_infos)]
        infos += [log.arrays(len(table)) for log in (first_infos, first_states, final_states)]
        own = WorkerBatch(steps, False, b"".join(table), None, None, *infos)
        batch = build_batch([own], columns, last_observations, self.spec, self.fields)
        batch.agent_ids = object_array([trajectory.agent for trajectory in trajectories])
        return batch
