"""Stepping a worker's envs and recording what happens, whoever chooses the actions."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError, StepFields, duplicate
from mpsampler.data.infos import InfoLog, Infos, size_of
from mpsampler.data.layout import Layout
from mpsampler.data.nest import Array, Nest
from mpsampler.data.spec import EnvSpec
from mpsampler.data.worker_batch import WorkerBatch, build_batch
from mpsampler.envs.group import CANNOT_CUT, End, EnvGroup
from mpsampler.ipc.memory.progress_counters import BEAT
from mpsampler.policies.filters import FilterRun, filtered_space
from mpsampler.policies.runner import PolicyRunner
from mpsampler.pool.context import NEVER, WorkerContext
from mpsampler.pool.protocol import Quota, Reset
from mpsampler.workers.inference import InferenceClient
from mpsampler.workers.quota import QuotaTracker
from mpsampler.workers.storage.episodes import Episodes
from mpsampler.workers.storage.step_buffer import StepBuffer

_CHECK_BYTES = 1 << 20  # memory is checked, and infos are packed, about this often
_CHECK_STEPS = 2048


class Stepper:
    """Steps a group of envs in ticks. It shows observations, and is advanced with actions.

    A call is ``begin``, then ``observe`` and ``advance`` until ``finished``, then ``finish``. An
    env whose episode has ended is reset only when its next step is wanted.

    Args:
        seed_episode: Prepares an env and the policy for an episode whose seed is prescribed.
    """

    def __init__(
        self,
        envs: EnvGroup,
        max_episode_length: int | None,
        context: WorkerContext,
        seed_episode: Callable[[int, int, Reset], None],
    ) -> None:
        self.envs = envs
        self._space = envs.spec.observation_space
        if context.filters is not None:
            self._space = filtered_space(context.filters.common, self._space)
        #: Of what is stored, which differs from the envs' own if there is a filter.
        self.fields = fields = StepFields(self.spec)
        self.layout = Layout(fields.columns)
        self.last_layout = Layout(fields.observation.flat)
        self.finished = True
        #: The steps of this call, and their size when it was last checked.
        self.steps = self.nbytes = 0
        #: Another stepper that works on the same quota.
        self.partner: Stepper | None = None
        self._limit = max_episode_length or NEVER
        self._context = context
        self._seed_episode = seed_episode
        self._buffer = StepBuffer(fields.columns, envs.n)
        self._episodes = Episodes(envs.n, envs.fields.observation, context)
        self._first_action = len(fields.observation.flat)
        self._filter: FilterRun | None = None
        self._known_places: Array | None = None
        self._env_infos, self._agent_infos = InfoLog(), InfoLog()
        self._resumable = False
        self._tick = 0
        self._due: list[int] = []  # envs to reset before the next tick
        self._resting: list[int] = []  # envs that spend the next tick on their reset
        self._activity = ""

    @property
    def spec(self) -> EnvSpec:
        """Of what is stored. An update between two episodes may change the envs' time limit."""
        return EnvSpec(self._space, self.envs.spec.action_space, self.envs.spec.max_episode_length)

    def abandon_episodes(self) -> None:
        self._resumable = False

    def begin(self, quota: Quota, runner: PolicyRunner, target: list[Array] | None = None) -> None:
        """Start on a quota. ``target`` is where its steps go if it is a fixed fragment."""
        envs, context = self.envs, self._context
        self._runner, self._known_places = runner, None
        self._quota = QuotaTracker(quota, context)
        self._set_rows(self._quota.rows)
        if context.filters is not None:
            space = envs.spec.observation_space
            self._filter = context.filter_run(None, space, envs.fields.observation)
        envs.reset_options = context.reset_options
        self._fresh = not (self._quota.fragment and self._resumable)
        self._resumable = False  # until the call has ended well
        if self._fresh:
            envs.forget_episodes()
            self._episodes.began.clear()
            self._due, self._resting = self._rows, []
        self._episodes.begin_call(self._tick)
        self._buffer.begin(self._rows, target)
        if self._env_infos or self._agent_infos:
            self._env_infos, self._agent_infos = InfoLog(), InfoLog()
        self._tick = self.steps = self.nbytes = self._packed = self._next_check = 0
        self._next_cut = NEVER if self._limit == NEVER else 0
        self.finished = False
        if runner.follows_episodes and not self._due:
            self._tell_policy([], everywhere=False)  # in case the agent is new

    def _set_rows(self, rows: list[int]) -> None:
        self._rows = rows
        #: Picks the envs that take part from an array, unless all do.
        self.active: slice | Array | None = None
        if rows and len(rows) < self.envs.n:
            are_neighbours = rows[-1] - rows[0] == len(rows) - 1
            self.active = (
                slice(rows[0], rows[-1] + 1) if are_neighbours else np.array(rows, np.intp)
            )

    def run(self, ticks: int = -1) -> None:
        """Let the worker's policy drive, until the quota is met or for ``ticks`` ticks."""
        observe, act, advance = self.observe, self.act, self.advance
        while not self.finished and ticks:
            ticks -= 1
            advance(act(observe()))

    def observe(self) -> list[Array]:
        """Begin a tick. The observations are stored first, so the caller may change them."""
        if self._due:
            self.reset_due_envs()
        if self._resting and self.envs.may_play_on:
            self._expect_play()
        self._columns, self._index = self._buffer.advance()
        observations = self.envs.observations
        if self._filter is not None:
            resting = self._resting
            is_partial = resting or self.active is not None
            real = [row for row in self._rows if row not in resting] if is_partial else None
            self._filter.note(observations, real)
            observations = self._filter.apply(observations)
        self._store(observations, 0)
        return observations

    def act(self, observations: list[Array]) -> list[Array]:
        """The policy's checked actions. Its infos are recorded."""
        envs, self._activity = self.envs, "in the policy"
        position, started = self._tick * envs.n, perf_counter()
        if self.active is None or envs.lockstep:
            actions = self._runner.act_on(observations, envs.n, self._agent_infos, position)
        else:
            rows = np.array(self._rows, np.intp)
            actions = self._runner.act_for(observations, rows, self._agent_infos, position)
        self._context.policy_seconds += perf_counter() - started
        return actions

    def take_answer(self, client: InferenceClient, group: int) -> list[Array]:
        """In place of ``act``: what the parent has chosen, and checked, for the active envs."""
        envs, active, self._activity = self.envs, self.active, "in the policy"
        position, started = self._tick * envs.n, perf_counter()
        chosen, infos, _, _ = client.answer(group)
        self._context.policy_seconds += perf_counter() - started
        for key, values in infos.items():
            if isinstance(active, np.ndarray):
                self._agent_infos.add_scattered(active + position, key, values)
            else:
                self._agent_infos.add_block(position + self._rows[0], key, values)
        actions = self.fields.action.empty(envs.n)
        for index, array in enumerate(chosen):
            actions[index][... if active is None else active] = array
        return actions

    def advance(self, actions: list[Array]) -> None:
        """End the tick: step each active env, and note the episodes and the quota that end."""
        envs, runner, context = self.envs, self._runner, self._context
        if context.check_finite:
            envs.fields.action.check_finite(actions, self._rows)
        self._store(actions, self._first_action)
        taken = runner.copy_of(actions) if runner.observes else None
        self._activity, started = "in step", perf_counter()
        rewards, ends = envs.step(actions, self._rows, self._env_infos, self._tick * envs.n)
        context.env_seconds += perf_counter() - started
        if context.check_finite:
            envs.check_finite(self._rows, rewards)
        if (active := self.active) is not None:
            own = rewards[active] if isinstance(active, slice) else np.take(rewards, active)
        self._columns[-1][self._index] = rewards if active is None else own
        if runner.observes:
            self._activity = "in the policy"
            self._tell_rewards(taken, rewards)

        if self._resting and envs.may_play_on:
            self._keep_play()
        self._tick = tick = self._tick + 1
        self.steps = steps = self.steps + len(self._rows) - len(self._resting)
        context.heartbeat.beat(steps + self.partner.steps if self.partner else steps)
        if self._resting:
            self._due, self._resting = self._resting, []
        if tick >= self._next_cut:
            ends = self._with_cuts(ends)
        if ends:
            self._end_episodes(ends)
        if steps >= self._quota.least_steps:
            self.finished = self._quota.fragment_is_complete(tick, steps)
        if tick >= self._next_check and not self.finished:
            self._check_size()

    def _tell_rewards(self, actions: Nest, rewards: Any) -> None:
        self._runner.observe(actions, rewards[: self._runner.n])

    def _expect_play(self) -> None:
        """Prepare for a resting env's next step to be a new episode's first, and no reset."""
        rows, runner = self._resting, self._runner
        states = None
        if runner.follows_episodes:
            runner.start_episodes(rows, everywhere=False)
            states = runner.row_states() if runner.reports_states else None
        self._before_rest = self.envs.observations, self.envs.reset(rows), states

    def _keep_play(self) -> None:
        """Start the episodes of the resting envs that took a real step after all."""
        (observations, infos, states), played_on = self._before_rest, self.envs.played_on
        firsts = {
            row: info for row, info in zip(self._resting, infos, strict=True) if played_on[row]
        }
        self._resting = [row for row in self._resting if row not in firsts]
        self._episodes.start(list(firsts), self._tick)
        self._episodes.note_reset_infos(list(firsts), list(firsts.values()))
        if states is not None:
            self._episodes.note_states(states, self._rows, self._tick)
        if self._filter is not None:
            self._filter.note(observations, list(firsts))

    def _store(self, arrays: list[Array], column: int) -> None:
        active = self.active
        for array in arrays:
            own = array if active is None else array[active]
            self._columns[column][self._index] = duplicate(own) if own.dtype.hasobject else own
            column += 1

    def reset_due_envs(self) -> None:
        rows, self._due = self._due, []
        if rows:
            self._start_episodes(rows)
            self._reset(rows)

    def _start_episodes(self, rows: list[int]) -> None:
        if self._quota.quota.seeds is not None or self._context.before_reset:
            for row in rows:
                if start := self._quota.next_episode(row):
                    self._seed_episode(row, *start)
        self._episodes.start(rows, self._tick)

    def _reset(self, rows: list[int]) -> None:
        self._activity, started = "in reset", perf_counter()
        infos = self.envs.reset(rows)
        self._context.env_seconds += perf_counter() - started
        self._context.heartbeat.cells[BEAT] += 1  # so that the next step has its own time-out
        if self._context.check_finite:
            self.envs.check_finite(rows)
        if any(infos):
            self._episodes.note_reset_infos(rows, infos)
        if self._runner.follows_episodes:
            self._tell_policy(rows, everywhere=self._fresh)
        self._fresh = False

    def _tell_policy(self, starting: list[int], *, everywhere: bool) -> None:
        self._activity = "in the policy"
        self._runner.start_episodes(starting, everywhere=everywhere)
        if self._runner.reports_states:
            self._episodes.note_states(self._runner.row_states(), self._rows, self._tick)

    def _states(self) -> Infos:
        if not self._runner.reports_states:
            return {}
        self._activity = "in the policy"
        return self._runner.row_states()

    def _with_cuts(self, ends: list[End]) -> list[End]:
        """Add the episodes that have reached ``max_episode_length``."""
        began, oldest = self._episodes.began, self._tick - self._limit
        ended = {row for row, _ in ends}
        cuts = [(row, False) for row, tick in began.items() if tick <= oldest and row not in ended]
        if cuts and not self.envs.can_cut:  # its own limit was not what it said
            raise DataError(CANNOT_CUT)
        still_running = [tick for tick in began.values() if tick > oldest]
        self._next_cut = min(still_running, default=self._tick) + self._limit
        return sorted(ends + cuts) if cuts else ends

    def _end_episodes(self, ends: list[End]) -> None:
        quota = self._quota
        if not quota.fragment:
            quota.end_episodes([(row, self._tick - self._episodes.began[row]) for row, _ in ends])
        again = self._episodes.end(ends, self._tick, self.envs.observations, self._states())
        if quota.rows is not self._rows:
            done = [row for row in again if quota.remaining[row] <= 0]
            again = [row for row in again if quota.remaining[row] > 0]
            self._set_rows(quota.rows)
            self.finished = not self._rows
            if not self.finished:
                self._buffer.narrow(self._rows)
                self.envs.release(done)
        if self.envs.resets_by_stepping:
            self._resting = again
        else:
            self._due = again

    def _check_size(self) -> None:
        self._activity = ""
        nbytes = self.steps * self.fields.nbytes
        if self.steps - self._packed >= _CHECK_STEPS:
            self._packed = self.steps
            self._env_infos.pack()
            self._agent_infos.pack()
        logs = self._env_infos, self._agent_infos, *self._episodes.logs
        nbytes += sum(log.nbytes for log in logs if log)
        ticks = min(_CHECK_STEPS // self.envs.n, _CHECK_BYTES * self._tick // (nbytes + 1))
        self._next_check = self._tick + max(1, ticks)
        self._limit_size(nbytes)

    def _limit_size(self, nbytes: int) -> None:
        self.nbytes = nbytes
        both = nbytes + (self.partner.nbytes if self.partner else 0)
        self._context.check_size(both, fragment=self._quota.fragment)

    def finish(self) -> WorkerBatch:
        """End the call. Unless the steps are in their target, they stay here until ``write``."""
        steps, self._activity = self.steps, ""
        self._table, last, entry_infos = self._episodes.finish(
            self._tick,
            steps,
            self.envs.observations,
            self._states() if self._episodes.began else {},
        )
        if self._filter is not None:
            last = self._filter.apply(last)
        env_infos, agent_infos = {}, {}
        if self._env_infos or self._agent_infos:
            in_order = self._tick == 1 and steps == self.envs.n
            places = None if in_order else self._places()
            env_infos = self._env_infos.arrays(steps, places)
            agent_infos = self._agent_infos.arrays(steps, places)
            self._env_infos, self._agent_infos = InfoLog(), InfoLog()
        infos = env_infos, agent_infos, *entry_infos
        if any(infos):  # a key that few steps have gets a row for each only now
            arrays = [array for own in infos for array in own.values()]
            self._limit_size(steps * self.fields.nbytes + size_of(arrays))
        placed = self._buffer.finish()
        self._resumable, self.finished = self._quota.fragment, True
        return WorkerBatch(steps, placed, self._table, None, last, *infos)

    def _places(self) -> Array:
        if self._known_places is None:
            self._known_places = self._episodes.places(self._table, self.steps, self._tick)
        return self._known_places

    def write(self, columns: list[Array]) -> None:
        """Copy the call's staged steps into ``columns``."""
        self._buffer.write(columns, self._places())

    def collect(self) -> EpisodeBatch:
        """End the call, with a batch that shares no memory with this stepper."""
        batch = self.finish()
        columns = [field.empty(batch.steps) for field in self.fields.columns]
        self.write(columns)
        last = [duplicate(array) for array in batch.last_observations or ()]
        return build_batch([batch], columns, last, self.spec, self.fields)

    def locate(self, row: int) -> str:
        """Where the loop is, given the row that is to blame or -1."""
        if self.finished:
            return f"env {row}" if row >= 0 else ""
        rows = [row] if row >= 0 else self._rows
        if not rows:
            return ""
        oldest = min(rows, key=lambda row: self._episodes.began.get(row, NEVER))
        words = [self._describe(oldest)]
        if len(rows) > 1:
            words.append(f"or another of {len(rows)} envs")
        return ", ".join(filter(None, [*words, self._activity]))

    def _describe(self, row: int) -> str:
        return self._episodes.describe(row, self._tick)
