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
from mpsampler.envs import games
from mpsampler.envs.games import GameGroup, Sight
from mpsampler.envs.group import make_spec
from mpsampler.envs.recording import Recording, with_captured
from mpsampler.envs.seeding import derive
from mpsampler.ipc.board import ITEM
from mpsampler.policies.crews import Cast
from mpsampler.policies.filters import FilterRun, Statistics
from mpsampler.workers.agent_log import AgentLog, Track
from mpsampler.workers.part import CUT, TERMINATED, TRUNCATED
from mpsampler.workers.share import Share
from mpsampler.workers.surroundings import NEVER, Surroundings


class Match:
    """The episode that one env is in."""

    def __init__(self, episode: int, seed: int) -> None:
        self.episode = episode
        self.seed = seed
        self.steps = self.steps_before = self.joined = 0
        self.policy_ids: dict[Any, Any] = {}
        self.tracks: dict[Any, Track] = {}
        self.acting: list[Track] = []
        self.idle_rewards: dict[Any, float] = {}

    def take_piece(self, row: int) -> tuple[int, int, int, dict[Any, float]]:
        """Its env, episode, steps and idle rewards since this was last asked."""
        piece = row, self.episode, self.steps - self.steps_before, self.idle_rewards
        self.steps_before, self.idle_rewards = self.steps, {}
        return piece


class GameStepper:
    """Steps games in ticks: one batched call of each policy, then a step of each env."""

    def __init__(
        self,
        envs: GameGroup,
        surroundings: Surroundings,
        seed_episode: Callable[[int, int], None],
        next_seed: Callable[[], int],
        recording: Recording,
    ) -> None:
        self.envs = envs
        self.spec = envs.spec
        self._surroundings = surroundings
        self._seed_episode = seed_episode
        self._next_seed = next_seed
        self._recording = recording
        self._limit = envs.spec.max_episode_length or NEVER
        self._logs: dict[Any, AgentLog] = {}
        self._matches: dict[int, Match] = {}
        self._filter_runs: dict[Any, FilterRun] = {}
        self._cast: Cast | None = None
        self._resumable = False
        self._activity = ""
        self.finished = True

    def abandon_episodes(self) -> None:
        self._resumable = False

    def begin(self, share: Share, cast: Cast) -> None:
        self._share, self._fragment = share, share.unit == "fragment"
        self._remaining = list(share.amounts)
        self._rows = [row for row, amount in enumerate(share.amounts) if amount]
        if not (self._fragment and self._resumable):
            for match in self._matches.values():
                for track in match.tracks.values():
                    self._release(track)
            self._matches.clear()
        if cast is not self._cast:  # a new agent remembers nothing, and may lack an old policy
            for row, match in list(self._matches.items()):
                for track in match.tracks.values():
                    track.has_memory = False
                if not all(map(cast.has_policy, match.policy_ids.values())):
                    del self._matches[row]
        in_use = {track.log for match in self._matches.values() for track in match.tracks.values()}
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
        if filters := self._surroundings.filters:
            if log.policy_id not in self._filter_runs:
                own = filters.by_policy.get(log.policy_id, filters.common)
                space, fields = log.raw_spec.observation_space, log.raw_fields.observation
                self._filter_runs[log.policy_id] = FilterRun(own, space, fields)
            log.filter = self._filter_runs[log.policy_id]

    def reset_due_envs(self, cast: Cast) -> None:
        ids, seeds = self._surroundings.ids, self._share.seeds
        for row in self._rows:
            if row not in self._matches:
                seed = None if seeds is None else seeds[row][-self._remaining[row]]
                if seed is not None:
                    self._seed_episode(row, seed)
                match = Match(ids.next, self._next_seed() if seed is None else seed)
                self._matches[row] = match
                ids.next += ids.stride
                self.envs.cells[ITEM], self._activity = row, "in reset"
                self._take(row, self.envs.reset(row, seed), [])
                if not match.acting:
                    raise DataError("no agent can act after reset().")
        self.envs.cells[ITEM] = -1

    def run(self, cast: Cast, ticks: int = -1) -> None:
        """Step until the share is met, or for ``ticks`` ticks if that comes first."""
        surroundings, share = self._surroundings, self._share
        while not self.finished and ticks:
            ticks -= 1
            started = perf_counter()
            self.reset_due_envs(cast)
            reset = perf_counter()
            actions = self._act(cast)
            acted = perf_counter()
            completed: list[tuple[Track, Any, float]] = []
            ended = [row for row in self._rows if self._step(row, actions[row], completed)]
            self.envs.cells[ITEM] = -1
            surroundings.env_seconds += perf_counter() - acted + reset - started
            surroundings.policy_seconds += acted - reset
            self._observe(cast, completed)
            self._tick += 1
            self._steps += len(self._rows)
            surroundings.pulse.beat(self._steps)
            for row in ended:
                self._end_match(row)
            if not self._fragment:
                self.finished = not self._rows
            elif self._tick % share.amounts[0] == 0:
                self.finished = (
                    not share.total or surroundings.steps_of_all_workers() >= share.total
                )
            if self._tick % 16 == 0 and not self.finished:
                nbytes = sum(log.nbytes for log in self._logs.values())
                surroundings.check_size(nbytes, fragment=self._fragment or self.envs.turn_based)

    def _act(self, cast: Cast) -> dict[int, dict[Any, Any]]:
        self._activity = "in the policy"
        by_log: dict[AgentLog, list[Track]] = defaultdict(list)
        actions: dict[int, dict[Any, Any]] = {}
        for row in self._rows:
            actions[row] = dict.fromkeys(track.agent for track in self._matches[row].acting)
            for track in self._matches[row].acting:
                by_log[track.log].append(track)
        for log, tracks in by_log.items():
            crew = cast.crew(log.policy_id, log.fields)
            for track in tracks:
                if not track.positions:
                    if not track.has_memory:
                        match = self._matches[track.env]
                        match.joined += 1
                        track.memory = crew.join(derive(match.seed, "agent", match.joined))
                        track.has_memory = True
                    track.first_state = crew.state_of(track.memory)
            position, memories = len(log.rewards), [track.memory for track in tracks]
            try:
                chosen = crew.act(memories, log.add_observations(tracks), log.agent_infos, position)
                if self._surroundings.check_finite:
                    log.fields.action.check_finite(chosen)
            except DataError as error:
                env = None if error.row is None else tracks[error.row].env
                raise DataError(f"for the policy {log.policy_id!r}, {error}", env) from None
            stored, action = log.add_actions(chosen), log.fields.action
            for index, track in enumerate(tracks):
                actions[track.env][track.agent] = action.row(chosen, index)
                track.waiting = stored, index, {}
        return actions

    def _step(self, row: int, actions: dict[Any, Any], completed: list[Any]) -> bool:
        """Step one env, and say whether its episode is over."""
        match, game = self._matches[row], self.envs.games[row]
        self.envs.cells[ITEM], self._activity = row, "in step"
        if self._recording:
            captured = self._recording.capture(game.env)
            for track in match.acting:
                assert track.waiting is not None
                track.waiting[2].update(captured)
        self._take(row, game.step(actions), completed)
        match.steps += 1
        if match.acting and match.steps < self._limit:
            return False
        for track in list(match.tracks.values()):
            if track.waiting is not None:  # it is not this agent's turn
                self._take(row, [game.look(track.agent)._replace(truncated=True)], completed)
            else:
                self._end_track(match, track, TRUNCATED)
        return True

    def _take(self, row: int, sights: Iterable[Sight], completed: list[Any]) -> None:
        match = self._matches[row]
        match.acting = []
        for sight in sights:
            track, done = match.tracks.get(sight.agent), sight.terminated or sight.truncated
            try:
                reward = as_reward(sight.reward)
                if track is None and done:  # it never acted
                    match.idle_rewards[sight.agent] = reward
                    continue
                track = track or self._new_track(row, sight, reward)
                self._see(track, sight, reward)
            except DataError as error:
                raise DataError(f"for the agent {sight.agent!r}, {error}") from None
            if done:
                self._end_track(match, track, TERMINATED if sight.terminated else TRUNCATED)
            else:
                match.acting.append(track)
                if track.waiting is not None:
                    completed.append((track, track.waiting, reward))
            track.waiting = None

    def _see(self, track: Track, sight: Sight, reward: float) -> None:
        log, observation = track.log, sight.observation
        fields = log.raw_fields.observation
        if track.space_without_mask is not None:
            space: Any = log.raw_spec.observation_space
            observation = games.observation_with_mask(sight, track.space_without_mask, space)
        elif games.MASK in sight.info and not games.has_mask(log.raw_spec.observation_space):
            raise DataError(f'the info has an "{games.MASK}", so its first info needs one too.')
        track.observation = fields.empty(1)
        fields.write(track.observation, 0, observation)
        if self._surroundings.check_finite:
            fields.check_finite(track.observation)
            REWARD.check_finite(np.array([reward]))
        if track.waiting is not None:
            position, captured = track.positions[-1], track.waiting[2]
            log.rewards[position] = reward
            if info := with_captured(sight.info, captured) if captured else sight.info:
                log.env_infos.add(position, info)

    def _new_track(self, row: int, sight: Sight, reward: float) -> Track:
        assert self._cast is not None
        match, env, agent = self._matches[row], self.envs.envs[row], sight.agent
        if agent not in match.policy_ids:
            match.policy_ids[agent] = self._cast.choose_policy(agent)
        policy_id, own_space = match.policy_ids[agent], env.observation_space(agent)
        space = games.space_with_mask(own_space, sight.info)
        spec = make_spec(space, env.action_space(agent), self.spec.max_episode_length)
        if policy_id not in self._logs:
            filters = self._surroundings.filters
            self._logs[policy_id] = AgentLog(policy_id, spec, filters and filters.common)
            self._prepare(self._logs[policy_id])
        log = self._logs[policy_id]
        ours, theirs = _outline(spec), _outline(log.raw_spec)
        if ours != theirs:
            raise DataError(
                f"the spaces are {ours}, but other running agents of the policy {policy_id!r} "
                f"have {theirs}. Map it to a policy of its own."
            )
        info = {key: snapshot(value) for key, value in sight.info.items()}
        if reward:  # there is no action to credit it to
            info[EARLY_REWARD] = reward
        track = Track(
            agent, log, row, match.episode, None if space is own_space else own_space, info
        )
        match.tracks[agent] = track
        return track

    def _observe(self, cast: Cast, completed: list[tuple[Track, Any, float]]) -> None:
        self._activity = "in the policy"
        for log in self._logs.values():
            if cast.has_policy(log.policy_id) and cast.crew(log.policy_id, log.fields).observes:
                own = [item for item in completed if item[0].log is log and item[0].has_memory]
                if own:
                    rows = [[a[i : i + 1] for a in stored] for _, (stored, i, _), _ in own]
                    actions = [np.concatenate(arrays) for arrays in zip(*rows, strict=True)]
                    memories, rewards = [item[0].memory for item in own], [item[2] for item in own]
                    cast.crew(log.policy_id, log.fields).observe(memories, actions, rewards)

    def _end_track(self, match: Match, track: Track, ending: int) -> None:
        if not (track.positions or track.steps_before) and EARLY_REWARD in track.first_info:
            match.idle_rewards[track.agent] = track.first_info[EARLY_REWARD]
        track.log.close_entry(track, ending)
        del match.tracks[track.agent]
        self._release(track)

    def _release(self, track: Track) -> None:
        if track.has_memory and self._cast is not None:
            self._cast.crew(track.log.policy_id, track.log.fields).leave(track.memory)
        track.has_memory = False

    def _end_match(self, row: int) -> None:
        match = self._matches.pop(row)
        self._pieces.append(match.take_piece(row))
        if not self._fragment and not self._share.wants_another(
            self._remaining, row, match.steps, self._surroundings.steps_of_all_workers
        ):
            self._rows = [other for other in self._rows if other != row]

    def collect(self, worker: int) -> MultiAgentBatch:
        """End the call."""
        self._activity = ""
        for row, match in self._matches.items():
            if match.steps > match.steps_before:
                self._pieces.append(match.take_piece(row))
            for track in list(match.tracks.values()):
                if track.waiting is not None:  # an override ended a turn-based rollout early
                    self._take(row, [self.envs.games[row].look(track.agent)], [])
                track.log.close_entry(track, CUT)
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
