"""The stepping loop for PettingZoo envs, where the rows that act change from tick to tick."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from mpsampler.data.batch import EpisodeBatch, in_env_order
from mpsampler.data.fields import DataError, as_reward, check_finite
from mpsampler.data.infos import snapshot
from mpsampler.data.multi_agent import EARLY_REWARD, JOINED_AT, SAT_OUT, MultiAgentBatch
from mpsampler.data.spec import EnvSpec
from mpsampler.data.worker_batch import CUT, TERMINATED, TRUNCATED
from mpsampler.envs.adapters.pettingzoo import (
    MASK,
    Actions,
    AECAdapter,
    AgentStep,
    Move,
    PettingZooEnvs,
    has_mask,
    observation_with_mask,
    space_with_mask,
)
from mpsampler.envs.group import make_spec, outline
from mpsampler.envs.recording import Recording, with_captured
from mpsampler.ipc.memory.progress_counters import BEAT, ITEM
from mpsampler.policies.filters import FilterRun
from mpsampler.policies.multi_agent_runner import Member, MultiAgentRunner, Seats
from mpsampler.pool.context import NEVER, WorkerContext
from mpsampler.pool.protocol import Quota, Reset
from mpsampler.seeding.generators import derive
from mpsampler.workers.multi_agent.episode import Episode, Fragment
from mpsampler.workers.multi_agent.trajectory_buffer import Trajectory, TrajectoryBuffer, Waiting
from mpsampler.workers.quota import QuotaTracker


class _Completed(NamedTuple):
    """A step whose reward has come."""

    trajectory: Trajectory
    waited: Waiting
    reward: float


class MultiAgentStepper:
    """Steps PettingZoo envs in ticks: one batched call of each policy, then a step of each env."""

    def __init__(
        self,
        envs: PettingZooEnvs,
        context: WorkerContext,
        seed_episode: Callable[[int, int, Reset], None],
        next_seed: Callable[[], int],
        recording: Recording,
    ) -> None:
        self.envs = envs
        self.spec = envs.spec
        self._context = context
        self._seed_episode = seed_episode
        self._next_seed = next_seed
        self._recording = recording
        self._limit = envs.spec.max_episode_length or NEVER
        self._buffers: dict[Member, TrajectoryBuffer] = {}
        self._episodes: dict[int, Episode] = {}
        # Those that have ended in this tick, and how. Their policies have yet to observe that.
        self._ended: list[tuple[Episode, Trajectory, int]] = []
        self._runner = MultiAgentRunner(None)
        self._resumable = False
        self._activity = ""
        self.finished = True

    def abandon_episodes(self) -> None:
        self._resumable = False

    def begin(self, quota: Quota, runner: MultiAgentRunner, target: None = None) -> None:
        self._quota = QuotaTracker(quota, self._context)
        self.envs.threads.settle()
        self.envs.reset_options = self._context.reset_options
        while self._ended:  # after an error
            self._release(self._ended.pop()[1])
        if not (self._quota.fragment and self._resumable):
            for episode in self._episodes.values():
                for trajectory in episode.trajectories.values():
                    self._release(trajectory)
            self._episodes.clear()
        is_new, self._runner = runner is not self._runner, runner
        runner.follow_map()
        filters = self._context.filters
        for policy_id, member in runner.members.items():
            member.version = self._context.version
            member.filter = filters and filters.by_policy.get(policy_id, filters.common)
        if is_new:
            self._move_episodes()
        episodes = self._episodes.values()
        runner.keep_in_parent(episode.seats for episode in episodes)
        in_use = {own.buffer for episode in episodes for own in episode.trajectories.values()}
        self._buffers = {member: own for member, own in self._buffers.items() if own in in_use}
        self._resumable, self.finished = False, False
        self._fragments: list[Fragment] = []
        self._tick = self._steps = 0
        for buffer in self._buffers.values():
            self._prepare(buffer)

    def _move_episodes(self) -> None:
        """A whole new agent remembers nothing, and may lack a policy that an episode needs."""
        for row, episode in list(self._episodes.items()):
            if not episode.seats.move_to(self._runner):
                del self._episodes[row]
                continue
            for agent, trajectory in episode.trajectories.items():
                member, spec = episode.seats.taken[agent], trajectory.buffer.raw_spec
                trajectory.buffer, trajectory.has_memory = self._buffer_of(member, spec), False

    def _buffer_of(self, member: Member, spec: EnvSpec) -> TrajectoryBuffer:
        if member not in self._buffers:
            self._buffers[member] = TrajectoryBuffer(member, spec)
            self._prepare(self._buffers[member])
        buffer = self._buffers[member]
        ours, theirs = outline(spec), outline(buffer.raw_spec)
        if ours != theirs:
            raise DataError(
                f"the spaces are {ours}, but other running agents of the policy "
                f"{member.policy_id!r} have {theirs}. Map it to a policy of its own."
            )
        return buffer

    def _prepare(self, buffer: TrajectoryBuffer) -> None:
        buffer.clear()
        member = buffer.member
        space, fields = buffer.raw_spec.observation_space, buffer.raw_fields.observation
        if self._runner.members.get(member.policy_id) is member:
            buffer.filter = self._context.filter_run(member.policy_id, space, fields)
        elif member.filter is not None:  # it has left, and teaches its id's filter no more
            buffer.filter = FilterRun(member.filter, space, fields)

    def reset_due_envs(self) -> None:
        for row in self._quota.rows:
            if row not in self._episodes:
                self._open_episode(row)
                self._take_reset(row)

    def _open_episode(self, row: int) -> None:
        if start := self._quota.next_episode(row):
            self._seed_episode(row, *start)
        seed = start[0] if start else self._next_seed()
        episode_id = self._context.new_episode_id()
        self._episodes[row] = Episode(episode_id, seed, Seats(self._runner, seed))

    def _take_reset(self, row: int) -> None:
        self.envs.cells[ITEM], self._activity = row, "in reset"
        self._take(row, self._reset_env(row), [])
        self.envs.cells[BEAT] += 1  # so that the first step has its own time-out
        if not self._episodes[row].acting:
            raise DataError("no agent can act after reset().")
        self.envs.cells[ITEM] = -1

    def _reset_env(self, row: int) -> Iterable[AgentStep]:
        return self.envs.reset(row)

    def _step_env(self, row: int, actions: Actions) -> Move:
        return self.envs.step(row, actions, self._recording)

    def run(self, ticks: int = -1) -> None:
        """Let the worker's policies drive, until the quota is met or for ``ticks`` ticks."""
        while not self.finished and ticks:
            ticks -= 1
            started = perf_counter()
            self.reset_due_envs()
            self._context.env_seconds += perf_counter() - started
            self._tick += 1
            self._advance(self._act(self._quota.rows))
            if self._quota.fragment:
                self.finished = self._quota.fragment_is_complete(self._tick, self._steps)
            else:
                self.finished = not self._quota.rows
            if self._tick % 16 == 0 and not self.finished:
                self._check_size(sum(buffer.nbytes for buffer in self._buffers.values()))

    def _advance(self, actions: dict[int, Actions]) -> None:
        """Step these envs, and note what ends."""
        context, started = self._context, perf_counter()
        completed: list[_Completed] = []
        ended = [row for row, own in actions.items() if self._step(row, own, completed)]
        self.envs.cells[ITEM] = -1
        context.env_seconds += perf_counter() - started
        self._complete(completed)
        self._steps += len(actions)
        context.heartbeat.beat(self._steps)
        if not self._quota.fragment:
            self._quota.end_episodes([(row, self._episodes[row].steps) for row in ended])
        self._fragments += [self._episodes.pop(row).take_fragment(row) for row in ended]

    def _check_size(self, nbytes: int) -> None:
        self._context.check_size(nbytes, fragment=self._quota.fragment or self.envs.turn_based)

    def _act(self, rows: Iterable[int]) -> dict[int, Actions]:
        self._activity, started = "in the policy", perf_counter()
        by_policy: dict[TrajectoryBuffer, list[Trajectory]] = defaultdict(list)
        actions: dict[int, Actions] = {}
        for row in rows:
            actions[row] = dict.fromkeys(
                trajectory.agent for trajectory in self._episodes[row].acting
            )
            for trajectory in self._episodes[row].acting:
                by_policy[trajectory.buffer].append(trajectory)
        for buffer, trajectories in by_policy.items():
            runner = buffer.runner
            for trajectory in trajectories:
                if not trajectory.positions:
                    self._open_entry(trajectory)
            position, memories = len(buffer.rewards), [own.memory for own in trajectories]
            try:
                chosen = runner.act(
                    memories, buffer.add_observations(trajectories), buffer.agent_infos, position
                )
                if self._context.check_finite:
                    buffer.fields.action.check_finite(chosen)
            except DataError as error:
                env = None if error.row is None else trajectories[error.row].env
                policy_id = buffer.member.policy_id
                raise DataError(f"for the policy {policy_id!r}, {error}", env) from None
            stored, action = buffer.add_actions(chosen), buffer.fields.action
            for index, trajectory in enumerate(trajectories):
                actions[trajectory.env][trajectory.agent] = action.row(chosen, index)
                trajectory.waiting = Waiting(stored, index, {})
        self._context.policy_seconds += perf_counter() - started
        return actions

    def _open_entry(self, trajectory: Trajectory) -> None:
        runner = trajectory.buffer.runner
        if not trajectory.has_memory:
            episode = self._episodes[trajectory.env]
            episode.joined += 1
            trajectory.memory = runner.join(derive(episode.seed, "agent", episode.joined))
            trajectory.has_memory = True
        trajectory.first_state = runner.state_of(trajectory.memory)

    def _step(self, row: int, actions: Actions, completed: list[_Completed]) -> bool:
        """Step one env, and say whether its episode is over."""
        episode = self._episodes[row]
        self.envs.cells[ITEM], self._activity = row, "in step"
        captured, agent_steps = self._step_env(row, actions)
        for trajectory in episode.acting if captured else ():
            assert trajectory.waiting is not None
            trajectory.waiting.captured.update(captured)
        episode.has_begun = True
        self._take(row, agent_steps, completed)
        episode.steps += 1
        if episode.acting and episode.steps < self._limit:
            return False
        if episode.acting:  # the limit has ended it, so the env will not pay what it owes
            for agent, reward in self.envs.owed(row).items():
                if agent not in episode.trajectories and (amount := as_reward(reward)):
                    episode.add_idle_reward(agent, amount)
        for trajectory in list(episode.trajectories.values()):
            if trajectory.waiting is not None:  # it is not this agent's turn
                last = self.envs.look(row, trajectory.agent)._replace(truncated=True)
                self._take(row, [last], completed)
            else:
                self._end_trajectory(episode, trajectory, TRUNCATED)
        return True

    def _take(
        self, row: int, agent_steps: Iterable[AgentStep], completed: list[_Completed]
    ) -> None:
        episode = self._episodes[row]
        episode.acting = []
        for step in agent_steps:
            trajectory, done = (
                episode.trajectories.get(step.agent),
                step.terminated or step.truncated,
            )
            try:
                reward = as_reward(step.reward)
                if trajectory is None and done:  # it never acted
                    episode.add_idle_reward(step.agent, reward)
                    continue
                trajectory = trajectory or self._new_trajectory(row, step, reward)
                self._record(trajectory, step, reward)
            except DataError as error:
                raise DataError(f"for the agent {step.agent!r}, {error}") from None
            if done:
                self._end_trajectory(
                    episode, trajectory, TERMINATED if step.terminated else TRUNCATED
                )
            else:
                episode.acting.append(trajectory)
            if trajectory.waiting is not None:
                completed.append(_Completed(trajectory, trajectory.waiting, reward))
            trajectory.waiting = None

    def _record(self, trajectory: Trajectory, step: AgentStep, reward: float) -> None:
        buffer, observation = trajectory.buffer, step.observation
        fields = buffer.raw_fields.observation
        if trajectory.space_without_mask is not None:
            space: Any = buffer.raw_spec.observation_space
            observation = observation_with_mask(step, trajectory.space_without_mask, space)
        elif MASK in step.info and not has_mask(buffer.raw_spec.observation_space):
            raise DataError(f'the info has an "{MASK}", so its first info needs one too.')
        trajectory.observation = fields.empty(1)
        fields.write(trajectory.observation, 0, observation)
        if self._context.check_finite:
            fields.check_finite(trajectory.observation)
            check_finite("reward", np.array([reward]))
        if trajectory.waiting is not None:
            position, captured = trajectory.positions[-1], trajectory.waiting.captured
            buffer.rewards[position] = reward
            if info := with_captured(step.info, captured) if captured else step.info:
                buffer.env_infos.add(position, info)

    def _new_trajectory(self, row: int, step: AgentStep, reward: float) -> Trajectory:
        episode, env, agent = self._episodes[row], self.envs.envs[row], step.agent
        if agent not in episode.seats.taken:
            self._seat(row, agent)
        own_space = env.observation_space(agent)
        space = space_with_mask(own_space, step.info)
        spec = make_spec(space, env.action_space(agent), self.spec.max_episode_length)
        buffer = self._buffer_of(episode.seats.taken[agent], spec)
        info = {key: snapshot(value) for key, value in step.info.items()}
        info[JOINED_AT] = episode.steps + episode.has_begun
        if reward:  # there is no action to credit it to
            info[EARLY_REWARD] = reward
        trajectory = Trajectory(
            agent, buffer, row, episode.id, None if space is own_space else own_space, info
        )
        episode.trajectories[agent] = trajectory
        return trajectory

    def _seat(self, row: int, agent: Hashable) -> None:
        """Choose policies for a new agent and all its fellows, before another env has its turn."""
        fellows = list(self.envs.adapters[row].playing())
        # A mapping function need not know the agents that never come.
        if self._runner.map.matchmaker is not None:
            fellows = [*getattr(self.envs.envs[row], "possible_agents", ()), *fellows]
        activity, self._activity = self._activity, "while choosing the policies"
        self._episodes[row].seats.fill([*fellows, agent])
        self._activity = activity

    def _complete(self, completed: list[_Completed]) -> None:
        """Let the policies observe these steps, and then close the entries that have ended."""
        self._activity = "in the policy"
        by_policy: dict[TrajectoryBuffer, list[_Completed]] = defaultdict(list)
        for step in completed:
            if step.trajectory.buffer.runner.observes and step.trajectory.has_memory:
                by_policy[step.trajectory.buffer].append(step)
        for buffer, steps in by_policy.items():
            rows = [step.waited.action() for step in steps]
            actions = [np.concatenate(arrays) for arrays in zip(*rows, strict=True)]
            memories = [step.trajectory.memory for step in steps]
            buffer.runner.observe(memories, actions, [step.reward for step in steps])
        for episode, trajectory, ending in self._ended:
            self._close_entry(episode, trajectory, ending)
            self._release(trajectory)
        self._ended.clear()

    def _end_trajectory(self, episode: Episode, trajectory: Trajectory, ending: int) -> None:
        if (
            not (trajectory.positions or trajectory.steps_before)
            and EARLY_REWARD in trajectory.first_info
        ):
            episode.add_idle_reward(trajectory.agent, trajectory.first_info[EARLY_REWARD])
        del episode.trajectories[trajectory.agent]
        self._ended.append((episode, trajectory, ending))

    def _close_entry(self, episode: Episode, trajectory: Trajectory, ending: int) -> None:
        if trajectory.positions:
            present = episode.steps - trajectory.first_info[JOINED_AT]
            acted = trajectory.steps_before + len(trajectory.positions)
            # Where one agent acts at a time, the entries' lengths show that they took turns.
            if acted < present and not isinstance(self.envs.adapters[trajectory.env], AECAdapter):
                trajectory.first_info[SAT_OUT] = True
            state = trajectory.buffer.runner.state_of(trajectory.memory)
            trajectory.buffer.close_entry(trajectory, ending, state)

    def _release(self, trajectory: Trajectory) -> None:
        if trajectory.has_memory:
            trajectory.buffer.runner.leave(trajectory.memory)
        trajectory.has_memory = False

    def collect(self) -> MultiAgentBatch:
        """End the call."""
        self._activity = ""
        for row, episode in self._episodes.items():
            if episode.steps > episode.steps_before:
                self._fragments.append(episode.take_fragment(row))
            for trajectory in list(episode.trajectories.values()):
                if trajectory.waiting is not None and not self.envs.turn_based:
                    raise DataError(
                        f"the agent {trajectory.agent!r} is waiting for its turn, so the episode "
                        "cannot be cut into fragments. Set turn_based = True on the env."
                    )
                if trajectory.waiting is not None:  # an override ended a turn-based rollout early
                    completed: list[_Completed] = []
                    self._take(row, [self.envs.look(row, trajectory.agent)], completed)
                    self._complete(completed)
                    self._activity = ""
                self._close_entry(episode, trajectory, CUT)
        batches = self._take_batches()
        self._fragments.sort(key=lambda fragment: (fragment.env, fragment.episode_id))
        self._check_size(sum(batch.nbytes for batch in batches.values()))
        self._resumable, self.finished = self._quota.fragment, True
        return MultiAgentBatch(
            batches,
            [fragment.episode_id for fragment in self._fragments],
            [fragment.steps for fragment in self._fragments],
            [fragment.idle_rewards for fragment in self._fragments],
            [fragment.idle_policies for fragment in self._fragments],
        )

    def _take_batches(self) -> dict[Hashable, EpisodeBatch]:
        batches: dict[Hashable, EpisodeBatch] = {}
        for member, buffer in sorted(self._buffers.items(), key=lambda item: item[0].version):
            if (batch := buffer.batch(self._context.worker)) is not None:
                if member.policy_id in batches:  # the one that it has replaced, in earlier episodes
                    batch = in_env_order(EpisodeBatch.concatenate(batches[member.policy_id], batch))
                batches[member.policy_id] = batch
            buffer.clear()
        return batches

    def locate(self, row: int) -> str:
        words = [f"env {row}"] if row >= 0 else []
        if not self.finished:
            if episode := self._episodes.get(row):
                words.append(f"episode {episode.id}, step {episode.steps}")
            words.append(self._activity)
        return ", ".join(filter(None, words))
