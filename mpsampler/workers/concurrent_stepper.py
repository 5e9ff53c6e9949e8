"""Letting the policy act for whichever envs are ready, while the others wait."""

from time import perf_counter

import numpy as np

from mpsampler.data.fields import DataError, duplicate
from mpsampler.data.nest import Array, Nest
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.envs.concurrent import ConcurrentEnvs
from mpsampler.envs.group import End
from mpsampler.ipc.memory.progress_counters import ITEM
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.policies.runner import PolicyRunner, Rewards
from mpsampler.pool.protocol import Quota
from mpsampler.workers.stepper import Stepper


class ConcurrentStepper(Stepper):
    """A stepper in which each env counts its own ticks.

    The first half of a tick, ``observe`` and the policy, is done for all envs that are ready. The
    second, ``advance``, is done for one env when its result arrives: the stepper turns to that
    env, as if it were the only active one. Steps are staged, since they arrive in any order.
    """

    envs: ConcurrentEnvs

    def begin(self, quota: Quota, runner: PolicyRunner, target: list[Array] | None = None) -> None:
        runner.check_rows_can_wait()
        super().begin(quota, runner)
        envs, self._target = self.envs, target
        if self._filter is not None and self._context.skip_episode is not None:
            self._filter.hold()  # no env has more than one episode in such a call
        envs.steps_in_place = True
        envs.observations = [array.copy() for array in envs.observations]  # a batch may hold them
        if runner.follows_episodes and self._due:
            self._tell_policy([], everywhere=False)  # some rows act before any reset has arrived
        self._fresh = False
        self._ticks = [0] * envs.n
        self._actions = self.fields.action.empty(envs.n)
        self._positions: list[Array] = []  # of the staged steps
        #: For each env in a step, where that is staged.
        self._slots: dict[int, tuple[list[Array], slice]] = {}
        self._ready = [row for row in self._rows if row in self._episodes.began]

    def _set_rows(self, rows: list[int]) -> None:
        # Never None: observations change in place, so whoever keeps some must have a copy.
        self._rows, self.active = rows, np.array(rows, np.intp)

    def _turn_to(self, row: int) -> None:
        self._rows, self.active, self._tick = [row], slice(row, row + 1), self._ticks[row]

    def run(self, ticks: int = -1) -> None:
        threads = self.envs.threads
        self._start_resets()
        while self._ready or threads.calls:
            if self._ready:
                self._start_steps()
            self._rows = list(threads.calls)  # for ``locate``
            self._activity, started = "", perf_counter()
            arrivals = threads.arrivals()
            self._context.env_seconds += perf_counter() - started
            for row in arrivals:
                try:
                    self._take(row)
                except (Exception, SystemExit) as error:
                    if not self._skip(row, error):
                        raise
                self._start_resets()
            self._check_size()
        self.finished = True

    def _start_resets(self) -> None:
        rows, self._due = self._due, []
        for row in rows:
            self._turn_to(row)
            self._start_episodes([row])
            self.envs.start_resets([row])

    def _start_steps(self) -> None:
        envs, rows, self._ready = self.envs, self._ready, []
        self._set_rows(rows)
        self._buffer.narrow(rows)
        observations, active = self.observe(), np.array(rows, np.intp)
        for slot, row in enumerate(rows, self._index.start):
            self._slots[row] = self._columns, slice(slot, slot + 1)
        positions = np.array([self._ticks[row] for row in rows]) * envs.n + active
        self._positions.append(positions)

        self._activity, started = "in the policy", perf_counter()
        chosen = self._runner.act_for_some(observations, active, self._agent_infos, positions)
        self._context.policy_seconds += perf_counter() - started
        for kept, array in zip(self._actions, chosen, strict=True):
            kept[active] = duplicate(array)  # an env may change its action
        fields = self.fields.action
        if self._context.check_finite:
            fields.check_finite(self._actions, rows)
        envs.start_steps({row: fields.row(chosen, i) for i, row in enumerate(rows)}, rows)

    def _take(self, row: int) -> None:
        """Record the reset or the step that has arrived, and see to the env's next one."""
        self._turn_to(row)
        if row not in self._slots:
            self._reset([row])
            self._ready.append(row)
            return
        self._columns, self._index = self._slots.pop(row)
        self.advance(self._actions)
        self._ticks[row], self.finished = self._tick, False
        if self._has_its_fragment(row):
            self._due = []
        elif row in self._episodes.began:
            self._ready.append(row)

    def _skip(self, row: int, error: BaseException) -> bool:
        """Drop the env's episode and go on, if the call wants that and the error is the env's."""
        context, cells = self._context, self._context.heartbeat.cells
        is_own = cells[ITEM] == row or (isinstance(error, DataError) and error.row == row)
        if context.skip_episode is None or not is_own or raised_by_signal_handler(error):
            return False
        context.skip_episode(row, error)
        cells[ITEM] = -1
        if self._filter is not None:
            self._filter.drop(row)
        self.steps -= self._tick - self._episodes.began.pop(row)
        self._ticks[row] += 1  # so that the step that was staged has a position, if no place
        self._quota.end_episodes([(row, 0)])
        return True

    def _has_its_fragment(self, row: int) -> bool:
        tracker = self._quota
        if tracker.fragment and tracker.quota.total:
            return tracker.fragment_is_complete(self._tick, self.steps)
        return tracker.fragment and self._tick == tracker.quota.amounts[row]

    def _tell_rewards(self, actions: Nest, rewards: Rewards) -> None:
        self._runner.observe_for_some(actions, rewards, np.array(self._rows, np.intp))

    def _with_cuts(self, ends: list[End]) -> list[End]:
        (row,) = self._rows
        is_at_limit = self._tick - self._episodes.began[row] >= self._limit
        return [(row, False)] if is_at_limit and not ends else ends

    def finish(self) -> WorkerBatch:
        episodes, self._tick = self._episodes, max(self._ticks)
        states = self._states() if episodes.began else {}
        running = {row: self._ticks[row] - began for row, began in episodes.began.items()}
        for row in running:
            episodes.cut(row, self._ticks[row], self.envs.observations, states)
        batch = super().finish()
        # The next call counts every env's ticks from this one's last.
        episodes.began = {row: self._tick - steps for row, steps in running.items()}
        self._due = [row for row in self._quota.rows if row not in running]
        if self._target is None:
            return batch
        target, self._target = self._target, None
        self.write(target)
        return batch._replace(placed=True)

    def write(self, columns: list[Array]) -> None:
        if self._positions:
            self._buffer.write_staged(columns, self._places()[np.concatenate(self._positions)])

    def _describe(self, row: int) -> str:
        return self._episodes.describe(row, self._ticks[row])
