"""The stepping loop that all built-in workers run."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError, StepFields, duplicate
from mpsampler.data.infos import InfoLog
from mpsampler.data.nest import Array
from mpsampler.data.spec import EnvSpec
from mpsampler.envs.group import CANNOT_CUT, End, EnvGroup
from mpsampler.policies.filters import FilterRun, Statistics, filtered_space
from mpsampler.policies.runner import PolicyRunner
from mpsampler.workers.context import NEVER, WorkerContext
from mpsampler.workers.episodes import Episodes
from mpsampler.workers.layout import Layout
from mpsampler.workers.part import Part, join_parts
from mpsampler.workers.share import Quota
from mpsampler.workers.step_buffer import StepStore

_CHECK_BYTES = 1 << 20  # memory is checked, and infos are packed, about this often
_CHECK_STEPS = 2048


class Stepper:
    """Steps a group of envs in ticks: one batched call of the policy, then a step of each env.

    An env whose episode has ended is reset only when its next step is wanted.
    """

    def __init__(
        self,
        envs: EnvGroup,
        max_episode_length: int | None,
        context: WorkerContext,
        seed_episode: Callable[[int, int], None],
    ) -> None:
        self.envs = envs
        self.spec = spec = envs.spec
        if context.filters is not None:
            space = filtered_space(context.filters.common, spec.observation_space)
            self.spec = EnvSpec(space, spec.action_space, spec.max_episode_length)
        #: Of what is stored, which differs from the envs' own if there is a filter.
        self.fields = StepFields(self.spec)
        self._filter: FilterRun | None = None
        self.layout = Layout(self.fields.columns)
        self._limit = max_episode_length or NEVER
        self._context = context
        self._seed_episode = seed_episode
        self._store = StepStore(self.fields.columns, envs.n)
        self._episodes = Episodes(envs.n, envs.fields.observation, context.ids)
        self._resumable = False
        self._tick = 0
        self._due: list[int] = []  # envs to reset before the next tick
        self._resting: list[int] = []  # envs that spend the next tick on their reset
        self._activity = ""
        self.finished = True

    def abandon_episodes(self) -> None:
        self._resumable = False

    def forget_statistics(self) -> None:
        self._filter = None

    def statistics(self) -> dict[Any, Statistics]:
        """What the filter has seen since ``forget_statistics``, under the key None."""
        return {} if self._filter is None else {None: self._filter.statistics()}

    def begin(self, share: Quota, runner: PolicyRunner, target: list[Array] | None = None) -> None:
        """Start on a share. ``target`` is where its steps go if each env takes equally many."""
        self._share = share
        if (filters := self._context.filters) and self._filter is None:
            space = self.envs.spec.observation_space
            self._filter = FilterRun(filters.common, space, self.envs.fields.observation)
        self._fragment = share.unit == "fragment"
        self._remaining = list(share.amounts)
        self._set_rows([row for row, amount in enumerate(share.amounts) if amount])
        self._fresh = not (self._fragment and self._resumable)
        if self._fresh:
            self.envs.forget_episodes()
            self._episodes.began.clear()
            self._due, self._resting = self._rows, []
        self._resumable = False  # until the call has ended well
        self._episodes.begin_call(self._tick)
        self._store.begin(self._rows, target)
        self._env_infos, self._agent_infos = InfoLog(), InfoLog()
        self._tick = self._steps = self._packed = self._next_check = 0
        self._next_cut = NEVER if self._limit == NEVER else 0
        self._balanced = self._fragment and share.total
        self._enough = sum(share.amounts) if self._fragment and not share.total else NEVER
        self.finished = False
        if runner.follows_episodes and not self._due:
            self._activity = "in the policy"
            runner.start_episodes([], everywhere=False)  # in case the agent is new
            if runner.reports_states:
                self._episodes.note_states(runner.row_states(), 0)

    def _set_rows(self, rows: list[int]) -> None:
        self._rows = rows
        self._active = None if len(rows) == self.envs.n else np.array(rows, np.intp)

    def run(self, runner: PolicyRunner, ticks: int = -1) -> None:
        """Step until the share is met, or for ``ticks`` ticks if that comes first."""
        envs, context = self.envs, self._context
        n, lockstep, beat = envs.n, envs.lockstep, context.pulse.beat
        advance, env_infos, agent_infos = self._store.advance, self._env_infos, self._agent_infos
        first_action = len(self.fields.observation.flat)
        # One array of numbers each way, with nothing to check, can be stored by assignment.
        plain = first_action == 1 and len(self.fields.columns) == 3 and self.layout.shareable
        plain = plain and not context.check_finite
        while not self.finished and ticks:
            ticks -= 1
            if self._due:
                self.reset_due_envs(runner)
            active, position = self._active, self._tick * n
            assign = plain and active is None
            columns, index = advance()
            observations = (
                envs.observations if self._filter is None else self._filtered(self._filter)
            )
            # Stored first, so that the policy and the envs may do as they like with the arrays.
            if assign:
                columns[0][index] = observations[0]
            else:
                self._store_carefully(observations, columns, index, 0)
            self._activity = "in the policy"
            started = perf_counter()
            if active is None or lockstep:
                actions = runner.act_on(observations, n, agent_infos, position)
            else:
                actions = runner.act_for(observations, active, agent_infos, position)
            acted = perf_counter()
            del observations  # so that the envs can reuse their memory
            if assign:
                columns[1][index] = actions[0]
            else:
                self._store_carefully(actions, columns, index, first_action)
            taken = runner.copy_of(actions) if runner.observes else None
            self._activity = "in step"
            rewards, ends = envs.step(actions, self._rows, env_infos, position)
            context.policy_seconds += acted - started
            context.env_seconds += perf_counter() - acted
            if assign:
                columns[2][index] = rewards
            else:
                self._store_rewards_carefully(rewards, columns, index)
            if runner.observes:
                self._activity = "in the policy"
                runner.observe(taken, rewards)

            self._tick = tick = self._tick + 1
            self._steps += len(self._rows) - len(self._resting)
            beat(self._steps)
            if self._resting:
                self._due, self._resting = self._resting, []
            if tick >= self._next_cut:
                ends = self._with_cuts(ends)
            if ends:
                self._end_episodes(ends)
            if self._steps >= self._enough:
                self.finished = True
            elif self._balanced and tick % self._share.amounts[0] == 0:
                self.finished = context.steps_of_all_workers() >= self._share.total
            if tick >= self._next_check and not self.finished:
                self._check_size()

    def _filtered(self, run: FilterRun) -> list[Array]:
        real = (
            [row for row in self._rows if row not in self._resting]
            if self._resting
            else self._active
        )
        run.note(self.envs.observations, real)
        return run.apply(self.envs.observations)

    def _store_carefully(
        self, arrays: list[Array], columns: list[Array], index: Any, first: int
    ) -> None:
        for column, array in enumerate(arrays, first):
            if self._active is not None:
                array = array.take(self._active, 0)
            if self._context.check_finite:
                self._check_finite(column, array)
            columns[column][index] = duplicate(array) if array.dtype.hasobject else array

    def _store_rewards_carefully(self, rewards: Any, columns: list[Array], index: Any) -> None:
        self._store_carefully([np.asarray(rewards)], columns, index, -1)
        if self._context.check_finite:  # a last observation is never stored as a step's
            for column, array in enumerate(self.envs.observations):
                self._check_finite(column, array[self._rows])

    def _check_finite(self, column: int, array: Array) -> None:
        try:
            self.fields.columns[column].check_finite(array)
        except DataError as error:
            error.row = self._rows[error.row or 0]
            raise

    def reset_due_envs(self, runner: PolicyRunner) -> None:
        rows, self._due = self._due, []
        if not rows:
            return
        seeds = None
        if self._share.seeds is not None:
            seeds = [self._share.seeds[row][-self._remaining[row]] for row in rows]
            for row, seed in zip(rows, seeds, strict=True):
                self._seed_episode(row, seed)
        self._activity = "in reset"
        self._episodes.announce(rows, self._tick)
        started = perf_counter()
        infos = self.envs.reset(rows, seeds)
        self._context.env_seconds += perf_counter() - started
        if any(infos):
            self._episodes.note_reset_infos(rows, infos)
        if runner.follows_episodes:
            self._activity = "in the policy"
            runner.start_episodes(rows, everywhere=self._fresh)
            if runner.reports_states:
                self._episodes.note_states(runner.row_states(), self._tick)
        self._fresh = False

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
        if self._fragment:
            again = rows = self._episodes.end(ends, self._tick, self.envs.observations)
        else:
            again = [row for row, _ in ends if self._wants_another(row)]
            rows = self._episodes.end(ends, self._tick, self.envs.observations)
        if self.envs.resets_by_stepping:
            self._resting = again
        else:
            self._due = again
        if len(again) < len(rows):
            done = set(rows).difference(again)
            self._set_rows([row for row in self._rows if row not in done])
            self.finished = not self._rows
            if not self.finished:
                self._store.narrow(self._rows)
                self.envs.release(sorted(done))

    def _wants_another(self, row: int) -> bool:
        length = self._tick - self._episodes.began[row]
        all_steps = self._context.steps_of_all_workers
        return self._share.wants_another(self._remaining, row, length, all_steps)

    def _check_size(self) -> None:
        self._activity = ""
        nbytes = self._steps * self.fields.nbytes
        if self._steps - self._packed >= _CHECK_STEPS:
            self._packed = self._steps
            self._env_infos.pack()
            self._agent_infos.pack()
        nbytes += self._env_infos.nbytes + self._agent_infos.nbytes
        ticks = min(_CHECK_STEPS // self.envs.n, _CHECK_BYTES * self._tick // (nbytes + 1))
        self._next_check = self._tick + max(1, ticks)
        self._context.check_size(nbytes, fragment=self._fragment)

    def collect(self, worker: int) -> EpisodeBatch:
        """End the call, with a batch of its own."""
        part = self.finish(worker)
        assert part.columns is not None
        return join_parts([part], part.columns, self.spec, self.fields, 0)

    def finish(self, worker: int, most_inline: int = NEVER) -> Part:
        """End the call. Steps of over ``most_inline`` bytes stay here until ``write``."""
        episodes, tick = self._episodes, self._tick
        self._activity = ""
        episodes.cut(tick, self.envs.observations)
        table, last_observations, episode_infos, states = episodes.entries()
        if self._filter is not None:
            last_observations = self._filter.apply(last_observations)
        steps = self._steps
        placed = self._store.finish(steps)
        self._places = places = episodes.places(table, steps, tick)
        columns = None
        small = steps * self.fields.nbytes <= most_inline
        if not placed and (small or not self.layout.shareable):
            columns = [field.empty(steps) for field in self.fields.columns]
            self.write(columns)
        env_infos = self._env_infos.arrays(steps, places)
        agent_infos = self._agent_infos.arrays(steps, places)
        del self._env_infos, self._agent_infos
        self._resumable, self.finished = self._fragment, True
        return Part(
            worker,
            steps,
            columns,
            placed,
            table,
            last_observations,
            env_infos,
            agent_infos,
            episode_infos,
            states,
        )

    def write(self, columns: list[Array]) -> None:
        """Copy the finished call's steps into ``columns``."""
        self._store.write(columns, self._places)

    def locate(self, row: int) -> str:
        """Where the loop is, given the row that is to blame or -1."""
        if self.finished:
            return f"env {row}" if row >= 0 else ""
        rows = [row] if row >= 0 else self._rows
        if not rows:
            return ""
        oldest = min(rows, key=lambda row: self._episodes.began.get(row, NEVER))
        words = [self._episodes.describe(oldest, self._tick)]
        if len(rows) > 1:
            words.append(f"or another of {len(rows)} envs")
        return ", ".join(filter(None, [*words, self._activity]))
