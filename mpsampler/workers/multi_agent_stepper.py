"""The stepping loop for PettingZoo envs, where the rows that act change from tick to tick."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from mpsampler.data.fields import REWARD, DataError, StepFields, as_reward
from mpsampler.data.infos import snapshot
from mpsampler.data.multi_agent import EARLY_REWARD, MultiAgentBatch
from mpsampler.data.spec import EnvSpec
from mpsampler.envs import pettingzoo
from mpsampler.envs.group import make_spec
from mpsampler.envs.pettingzoo import AgentStep, PettingZooEnvs
from mpsampler.envs.recording import Recording, with_captured
from mpsampler.envs.seeding import derive
from mpsampler.ipc.progress_counters import ITEM
from mpsampler.policies.filters import FilterRun, Statistics
from mpsampler.policies.multi_agent_runner import MultiAgentRunner
from mpsampler.workers.agent_log import AgentLog, Trajectory
from mpsampler.workers.context import NEVER, WorkerContext
from mpsampler.workers.part import CUT, TERMINATED, TRUNCATED
from mpsampler.workers.share import Quota


class Episode:
    """The episode that one env is in."""

    def __init__(self, episode: int, seed: int) -> None:
        self.episode = episode
        self.seed = seed
        self.steps = self.steps_before = self.joined = 0
        self.policy_ids: dict[Any, Any] = {}
        self.trajectories: dict[Any, Trajectory] = {}
        self.acting: list[Trajectory] = []
        self.idle_rewards: dict[Any, float] = {}

    def take_piece(self, row: int) -> tuple[int, int, int, dict[Any, float]]:
        """Its env, episode, steps and idle rewards since this was last asked."""
        piece = row, self.episode, self.steps - self.steps_before, self.idle_rewards
        self.steps_before, self.idle_rewards = self.steps, {}
        return piece


class MultiAgentStepper:
    """Steps games in ticks: one batched call of each policy, then a step of each env."""

    def __init__(
        self,
        envs: PettingZooEnvs,
        context: WorkerContext,
        seed_episode: Callable[[int, int], None],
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
        self._logs: dict[Any, AgentLog] = {}
        self._matches: dict[int, Episode] = {}
        self._filter_runs: dict[Any, FilterRun] = {}
        self._cast: MultiAgentRunner | None = None
        self._resumable = False
        self._activity = ""
        self.finished = True

    def abandon_episodes(self) -> None:
        self._resumable = False

    def begin(self, share: Quota, cast: MultiAgentRunner) -> None:
        self._share, self._fragment = share, share.unit == "fragment"
        self._remaining = list(share.amounts)
        self._rows = [row for row, amount in enumerate(share.amounts) if amount]
        if not (self._fragment and self._resumable):
            for match in self._matches.values():
                for trajectory in match.trajectories.values():
                    self._release(trajectory)
            self._matches.clear()
        if cast is not self._cast:  # a new agent remembers nothing, and may lack an old policy
            for row, match in list(self._matches.items()):
                for trajectory in match.trajectories.values():
                    trajectory.has_memory = False
                if not all(map(cast.has_policy, match.policy_ids.values())):
                    del self._matches[row]
        in_use = {
            trajectory.log
            for match in self._matches.values()
            for trajectory in match.trajectories.values()
        }
        self._logs = {policy_id: log for policy_id, log in self._logs.items() if log in in_use}
        self._cast, self._resumable, self.finished = cast, False, False
        self._pieces: list[tuple[int, int, int, dict[Any, float]]] = []
        self._tick = self._steps = 0
        for log in self._logs.values():
            self._prepare(log)

    def forget_statistics(self) -> None:
        self._filter_runs.clear()

    def statistics(self) -> dict[Any, Statistics]:
        """What each policy's filter has seen since ``forget_statistics``."""
        return {policy_id: run.statistics() for policy_id, run in self._filter_runs.items()}

    def _prepare(self, log: AgentLog) -> None:
        log.clear()
        if filters := self._context.filters:
            if log.policy_id not in self._filter_runs:
                own = filters.by_policy.get(log.policy_id, filters.common)
                space, fields = log.raw_spec.observation_space, log.raw_fields.observation
                self._filter_runs[log.policy_id] = FilterRun(own, space, fields)
            log.filter = self._filter_runs[log.policy_id]

    def reset_due_envs(self, cast: MultiAgentRunner) -> None:
        ids, seeds = self._context.ids, self._share.seeds
        for row in self._rows:
            if row not in self._matches:
                seed = None if seeds is None else seeds[row][-self._remaining[row]]
                if seed is not None:
                    self._seed_episode(row, seed)
                match = Episode(ids.next, self._next_seed() if seed is None else seed)
                self._matches[row] = match
                ids.next += ids.stride
                self.envs.cells[ITEM], self._activity = row, "in reset"
                self._take(row, self.envs.reset(row, seed), [])
                if not match.acting:
                    raise DataError("no agent can act after reset().")
        self.envs.cells[ITEM] = -1

    def run(self, cast: MultiAgentRunner, ticks: int = -1) -> None:
        """Step until the share is met, or for ``ticks`` ticks if that comes first."""
        context, share = self._context, self._share
        while not self.finished and ticks:
            ticks -= 1
            started = perf_counter()
            self.reset_due_envs(cast)
            reset = perf_counter()
            actions = self._act(cast)
            acted = perf_counter()
            completed: list[tuple[Trajectory, Any, float]] = []
            ended = [row for row in self._rows if self._step(row, actions[row], completed)]
            self.envs.cells[ITEM] = -1
            context.env_seconds += perf_counter() - acted + reset - started
            context.policy_seconds += acted - reset
            self._observe(cast, completed)
            self._tick += 1
            self._steps += len(self._rows)
            context.pulse.beat(self._steps)
            for row in ended:
                self._end_match(row)
            if not self._fragment:
                self.finished = not self._rows
            elif self._tick % share.amounts[0] == 0:
                self.finished = not share.total or context.steps_of_all_workers() >= share.total
            if self._tick % 16 == 0 and not self.finished:
                nbytes = sum(log.nbytes for log in self._logs.values())
                context.check_size(nbytes, fragment=self._fragment or self.envs.turn_based)

    def _act(self, cast: MultiAgentRunner) -> dict[int, dict[Any, Any]]:
        self._activity = "in the policy"
        by_log: dict[AgentLog, list[Trajectory]] = defaultdict(list)
        actions: dict[int, dict[Any, Any]] = {}
        for row in self._rows:
            actions[row] = dict.fromkeys(
                trajectory.agent for trajectory in self._matches[row].acting
            )
            for trajectory in self._matches[row].acting:
                by_log[trajectory.log].append(trajectory)
        for log, trajectories in by_log.items():
            crew = cast.crew(log.policy_id, log.fields)
            for trajectory in trajectories:
                if not trajectory.positions:
                    if not trajectory.has_memory:
                        match = self._matches[trajectory.env]
                        match.joined += 1
                        trajectory.memory = crew.join(derive(match.seed, "agent", match.joined))
                        trajectory.has_memory = True
                    trajectory.first_state = crew.state_of(trajectory.memory)
            position, memories = (
                len(log.rewards),
                [trajectory.memory for trajectory in trajectories],
            )
            try:
                chosen = crew.act(
                    memories, log.add_observations(trajectories), log.agent_infos, position
                )
                if self._context.check_finite:
                    log.fields.action.check_finite(chosen)
            except DataError as error:
                env = None if error.row is None else trajectories[error.row].env
                raise DataError(f"for the policy {log.policy_id!r}, {error}", env) from None
            stored, action = log.add_actions(chosen), log.fields.action
            for index, trajectory in enumerate(trajectories):
                actions[trajectory.env][trajectory.agent] = action.row(chosen, index)
                trajectory.waiting = stored, index, {}
        return actions

    def _step(self, row: int, actions: dict[Any, Any], completed: list[Any]) -> bool:
        """Step one env, and say whether its episode is over."""
        match, game = self._matches[row], self.envs.games[row]
        self.envs.cells[ITEM], self._activity = row, "in step"
        if self._recording:
            captured = self._recording.capture(game.env)
            for trajectory in match.acting:
                assert trajectory.waiting is not None
                trajectory.waiting[2].update(captured)
        self._take(row, game.step(actions), completed)
        match.steps += 1
        if match.acting and match.steps < self._limit:
            return False
        for trajectory in list(match.trajectories.values()):
            if trajectory.waiting is not None:  # it is not this agent's turn
                self._take(row, [game.look(trajectory.agent)._replace(truncated=True)], completed)
            else:
                self._end_trajectory(match, trajectory, TRUNCATED)
        return True

    def _take(self, row: int, agent_steps: Iterable[AgentStep], completed: list[Any]) -> None:
        match = self._matches[row]
        match.acting = []
        for step in agent_steps:
            trajectory, done = match.trajectories.get(step.agent), step.terminated or step.truncated
            try:
                reward = as_reward(step.reward)
                if trajectory is None and done:  # it never acted
                    match.idle_rewards[step.agent] = reward
                    continue
                trajectory = trajectory or self._new_trajectory(row, step, reward)
                self._see(trajectory, step, reward)
            except DataError as error:
                raise DataError(f"for the agent {step.agent!r}, {error}") from None
            if done:
                self._end_trajectory(
                    match, trajectory, TERMINATED if step.terminated else TRUNCATED
                )
            else:
                match.acting.append(trajectory)
                if trajectory.waiting is not None:
                    completed.append((trajectory, trajectory.waiting, reward))
            trajectory.waiting = None

    def _see(self, trajectory: Trajectory, step: AgentStep, reward: float) -> None:
        log, observation = trajectory.log, step.observation
        fields = log.raw_fields.observation
        if trajectory.space_without_mask is not None:
            space: Any = log.raw_spec.observation_space
            observation = pettingzoo.observation_with_mask(
                step, trajectory.space_without_mask, space
            )
        elif pettingzoo.MASK in step.info and not pettingzoo.has_mask(
            log.raw_spec.observation_space
        ):
            raise DataError(
                f'the info has an "{pettingzoo.MASK}", so its first info needs one too.'
            )
        trajectory.observation = fields.empty(1)
        fields.write(trajectory.observation, 0, observation)
        if self._context.check_finite:
            fields.check_finite(trajectory.observation)
            REWARD.check_finite(np.array([reward]))
        if trajectory.waiting is not None:
            position, captured = trajectory.positions[-1], trajectory.waiting[2]
            log.rewards[position] = reward
            if info := with_captured(step.info, captured) if captured else step.info:
                log.env_infos.add(position, info)

    def _new_trajectory(self, row: int, step: AgentStep, reward: float) -> Trajectory:
        assert self._cast is not None
        match, env, agent = self._matches[row], self.envs.envs[row], step.agent
        if agent not in match.policy_ids:
            match.policy_ids[agent] = self._cast.choose_policy(agent)
        policy_id, own_space = match.policy_ids[agent], env.observation_space(agent)
        space = pettingzoo.space_with_mask(own_space, step.info)
        spec = make_spec(space, env.action_space(agent), self.spec.max_episode_length)
        if policy_id not in self._logs:
            filters = self._context.filters
            self._logs[policy_id] = AgentLog(policy_id, spec, filters and filters.common)
            self._prepare(self._logs[policy_id])
        log = self._logs[policy_id]
        ours, theirs = _outline(spec), _outline(log.raw_spec)
        if ours != theirs:
            raise DataError(
                f"the spaces are {ours}, but other running agents of the policy {policy_id!r} "
                f"have {theirs}. Map it to a policy of its own."
            )
        info = {key: snapshot(value) for key, value in step.info.items()}
        if reward:  # there is no action to credit it to
            info[EARLY_REWARD] = reward
        trajectory = Trajectory(
            agent, log, row, match.episode, None if space is own_space else own_space, info
        )
        match.trajectories[agent] = trajectory
        return trajectory

    def _observe(
        self, cast: MultiAgentRunner, completed: list[tuple[Trajectory, Any, float]]
    ) -> None:
        self._activity = "in the policy"
        for log in self._logs.values():
            if cast.has_policy(log.policy_id) and cast.crew(log.policy_id, log.fields).observes:
                own = [item for item in completed if item[0].log is log and item[0].has_memory]
                if own:
                    rows = [[a[i : i + 1] for a in stored] for _, (stored, i, _), _ in own]
                    actions = [np.concatenate(arrays) for arrays in zip(*rows, strict=True)]
                    memories, rewards = [item[0].memory for item in own], [item[2] for item in own]
                    cast.crew(log.policy_id, log.fields).observe(memories, actions, rewards)

    def _end_trajectory(self, match: Episode, trajectory: Trajectory, ending: int) -> None:
        if (
            not (trajectory.positions or trajectory.steps_before)
            and EARLY_REWARD in trajectory.first_info
        ):
            match.idle_rewards[trajectory.agent] = trajectory.first_info[EARLY_REWARD]
        trajectory.log.close_entry(trajectory, ending)
        del match.trajectories[trajectory.agent]
        self._release(trajectory)

    def _release(self, trajectory: Trajectory) -> None:
        if trajectory.has_memory and self._cast is not None:
            self._cast.crew(trajectory.log.policy_id, trajectory.log.fields).leave(
                trajectory.memory
            )
        trajectory.has_memory = False

    def _end_match(self, row: int) -> None:
        match = self._matches.pop(row)
        self._pieces.append(match.take_piece(row))
        if not self._fragment and not self._share.wants_another(
            self._remaining, row, match.steps, self._context.steps_of_all_workers
        ):
            self._rows = [other for other in self._rows if other != row]

    def collect(self, worker: int) -> MultiAgentBatch:
        """End the call."""
        self._activity = ""
        for row, match in self._matches.items():
            if match.steps > match.steps_before:
                self._pieces.append(match.take_piece(row))
            for trajectory in list(match.trajectories.values()):
                if trajectory.waiting is not None:  # an override ended a turn-based rollout early
                    self._take(row, [self.envs.games[row].look(trajectory.agent)], [])
                trajectory.log.close_entry(trajectory, CUT)
        batches = {policy_id: log.batch(worker) for policy_id, log in self._logs.items()}
        for log in self._logs.values():
            log.clear()
        self._pieces.sort(key=lambda piece: piece[:2])
        self._resumable, self.finished = self._fragment, True
        return MultiAgentBatch(
            {policy_id: batch for policy_id, batch in batches.items() if batch is not None},
            [piece[1] for piece in self._pieces],
            [piece[2] for piece in self._pieces],
            [piece[3] for piece in self._pieces],
        )

    def locate(self, row: int) -> str:
        words = [f"env {row}"] if row >= 0 else []
        if not self.finished:
            if match := self._matches.get(row):
                words.append(f"episode {match.episode}, step {match.steps}")
            words.append(self._activity)
        return ", ".join(filter(None, words))


def _outline(spec: EnvSpec) -> str:
    """What a network's shape depends on."""
    actions = spec.action_space
    choices = f" of {actions.n} choices" if isinstance(actions, Discrete) else ""
    return StepFields(spec).describe() + choices
