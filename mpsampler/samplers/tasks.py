"""Episodes as tasks: each has its own inputs, goes to a worker with room, and may fail alone."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple, TypeVar

import numpy as np

from mpsampler.data.multi_agent import AnyBatch, env_steps_of, places_of
from mpsampler.data.numbering import join_numbered, numbered
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.memory.payload import Inherited
from mpsampler.ipc.memory.progress_counters import DONE, ITEM
from mpsampler.policies.filters import Statistics
from mpsampler.pool.desired_state import AgentChange, Changes, DesiredState, WorkerState
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.protocol import Collect, Failure, PartlyCollected, Quota, Reset, Tasks
from mpsampler.samplers.gathering import Assignment, BatchFormat, Gathering
from mpsampler.samplers.planning import Queues, Share

T = TypeVar("T")


class Candidates(NamedTuple):
    """Each episode's parameters as the caller gave them. They are frozen only as they go out."""

    given: Sequence[object]
    freeze: Callable[[object], Changes]


class TaskList(NamedTuple):
    """What ``obtain_episodes`` was asked for.

    Attributes:
        seeds: One for each episode, or none if the envs cannot be seeded.
        resets: One for each episode, or none.
        skips: Whether an episode that fails is left out, rather than ending the call.
    """

    n: int
    seeds: Sequence[int]
    resets: Sequence[Reset]
    candidates: Candidates | None
    skips: bool


class _Job(NamedTuple):
    """``state`` is what the worker holds during the job, if that is not its desired state."""

    share: Share
    gathering: Gathering
    state: WorkerState | None


def check_can_lend_agents(pool: WorkerPool) -> None:
    """An agent that has taken an episode's parameters is afterwards sent to its worker anew."""
    if pool.options.inference == "parent":
        raise ValueError(
            'With inference="parent" one policy acts for all episodes at once, so they cannot '
            'have parameters of their own. Use inference="workers".'
        )
    for own in pool.versions.current.workers:
        if own.agent is None or type(own.agent.payload) is Inherited:
            raise ValueError(
                "parameters needs the sampler to have an agent that can be pickled, from which "
                "the workers get their own parameters back."
            )


class HandOut:
    """Gives each worker the next job of its queue, and is given each result until it is ``done``.

    An episode counts as failed only when it is known to be the cause: the worker names its env,
    or it was alone in its job. The other episodes of a failed job are played again.

    Args:
        stale: The workers that must first abandon their episodes.
        in_waves: Whether jobs start only together, because a policy in the parent must meet the
            same envs at the same ticks in every run.
    """

    def __init__(
        self,
        pool: WorkerPool,
        form: BatchFormat,
        tasks: TaskList,
        queues: Queues,
        stale: frozenset[int],
        *,
        in_waves: bool,
    ) -> None:
        self._pool, self._form, self._tasks, self._queues = pool, form, tasks, queues
        self._stale, self._in_waves = set(stale), in_waves
        self._doubted = set(queues)  # the workers that may be dead, or stuck in an earlier job
        self._jobs: dict[int, _Job] = {}
        self._reserved: dict[int, Share] = {}  # for workers that are being brought up to date
        self._lent: dict[int, WorkerState] = {}  # what each worker's last job has left it with
        self._frozen: tuple[object, Changes] | None = None  # the latest parameters
        self._parts: dict[int, AnyBatch] = {}  # by the index of their job's first episode
        self._statistics: dict[int, list[dict[object, Statistics]]] = {}
        self._failures: dict[int, WorkerError] = {}
        self._nbytes = self._steps = 0
        # The episodes' ids must not depend on who plays them, and nor must later ones.
        self._first_id, n_workers = max(pool.next_episode_ids), len(pool.next_episode_ids)
        free_id = -(-(self._first_id + tasks.n) // n_workers) * n_workers
        self._next_ids = list(range(free_id, free_id + n_workers))
        if any(len(queue) > 1 for queue in queues.values()) and not in_waves:
            pool.backend.wait_for(every_worker=False)
        for worker in queues:
            pool.clear_progress(worker)
        # Even one without a share takes the updates.
        for worker, queue in queues.items():
            self._start(worker, queue.popleft() if queue else ())

    @property
    def done(self) -> bool:
        return not self._jobs

    def steps_so_far(self) -> int:
        return self._steps + self._pool.counters.total(DONE)

    def take(self, worker: int, result: object) -> None:
        if (job := self._jobs.get(worker)) is None:
            return  # it has died while idle
        if isinstance(result, Failure):
            self._blame(worker, job.share, result)
            self._doubted.add(worker)
        else:
            if isinstance(result, PartlyCollected):
                for row, failure in result.failures.items():
                    self._failures[job.share[row][0]] = failure.as_error(worker, keep_type=False)
                result = result.collected
            job.gathering.take(worker, result)
            if not job.gathering.done:
                return
            self._pool.failures.in_a_row.pop(worker, None)
            if job.state is not None:
                self._lent[worker] = job.state
        del self._jobs[worker]
        self._pool.counters.rows[worker][DONE] = 0
        self._go_on()  # first, so that the worker has its next job while this one is kept
        if job.gathering.done:
            self._keep(job)

    def _go_on(self) -> None:
        if self._in_waves and self._jobs:
            return
        for worker, queue in self._queues.items():
            if worker not in self._jobs and (queue or worker in self._reserved):
                self._start(worker, self._reserved.pop(worker, ()) or queue.popleft())

    def _start(self, worker: int, share: Share) -> None:
        pool, tasks = self._pool, self._tasks
        own, lent = pool.versions.current.workers[worker], self._lent.pop(worker, None)
        state = change = None
        if share and tasks.candidates is not None:
            change = self._parameters_of(_indices(share)[0], tasks.candidates, worker)
            state = own.with_agent(change)
            if lent is not None and lent.roster == own.roster and lent.with_agent(change) == state:
                pool.keep_agent(worker)  # the new parameters leave nothing of the last ones
        if share and tasks.skips and (worker in self._doubted or not pool.is_up_to_date(worker)):
            # A job of its own, so that no episode is blamed for a bad update or an earlier death.
            self._reserved[worker], share, state = share, (), None
        job = Tasks(
            Collect(self._quota(worker, share), worker in self._stale, self._form.shared, False),
            self._next_ids[worker],
            episode=indices[0] if len(indices := _indices(share)) == 1 else None,
            skips=tasks.skips and bool(share),
            lends_agent=state is not None,
            parameters=change.payload if change and state else None,
        )
        self._stale.discard(worker)
        self._doubted.discard(worker)
        self._jobs[worker] = _Job(
            share, Gathering(pool, Assignment({worker: job}, self._form)), state
        )

    def _parameters_of(self, index: int, candidates: Candidates, worker: int) -> AgentChange | None:
        own, given = self._pool.versions.current.workers[worker], candidates.given[index]
        try:
            if self._frozen is None or self._frozen[0] is not given:
                self._frozen = given, candidates.freeze(given)
            changes = self._frozen[1].agents
            change = changes[worker] if changes else None
            DesiredState((own.with_agent(change),)).check_agents()
        except (TypeError, ValueError) as error:
            error.add_note(f"It was given as parameters[{index}].")
            raise
        return change

    def _quota(self, worker: int, share: Share) -> Quota:
        share += (range(0),) * (self._form.n_envs[worker] - len(share))
        seeds, resets = _by_env(self._tasks.seeds, share), _by_env(self._tasks.resets, share)
        return Quota("episodes", tuple(map(len, share)), 0, seeds, resets)

    def _blame(self, worker: int, share: Share, failure: Failure) -> None:
        """A job has failed as a whole. It had at most one episode for each env."""
        rows = [row for row, own in enumerate(share) if own]
        row = rows[0] if len(rows) == 1 else self._pool.counters.rows[worker][ITEM]
        suspects, others = [row] * (row in rows), [other for other in rows if other != row]
        # What a dead worker's counters showed last may be out of date.
        if suspects and not (failure.died and others):
            self._failures[share[suspects.pop()][0]] = failure.as_error(worker, keep_type=False)
        # In halves, or envs that fail at random would seldom get through a large job together.
        for group in others[len(others) // 2 :], others[: len(others) // 2], suspects:
            if group:
                again = (share[row] if row in group else range(0) for row in range(group[-1] + 1))
                self._queues[worker].appendleft(tuple(again))

    def _keep(self, job: _Job) -> None:
        if (batch := job.gathering.batch()) is None:
            return
        indices = _indices(job.share)
        first = indices[0]
        if not self._failures.keys().isdisjoint(indices):  # its env may have left an entry or none
            indices = [job.share[row][0] for _, row in places_of(batch)]
        wanted = np.array([index not in self._failures for index in indices], bool)
        self._parts[first] = numbered(batch, self._first_id + np.array(indices, np.int64), wanted)
        self._statistics[first] = job.gathering.statistics()
        self._steps += env_steps_of(batch)
        self._nbytes += batch.nbytes
        self._check_size(self._nbytes)

    def _check_size(self, nbytes: int) -> None:
        if nbytes > (most := self._pool.max_batch_bytes):
            raise SamplerError(
                f"The batch has grown past max_batch_bytes ({most:,}). Infos count too, with a "
                "row for every step. Ask for fewer episodes at a time, or raise it."
            )

    def statistics(self) -> list[dict[object, Statistics]]:
        """What the filters saw in each job."""
        return [seen for first in sorted(self._statistics) for seen in self._statistics[first]]

    def batch(self) -> AnyBatch:
        started, pool = perf_counter(), self._pool
        parts = [self._parts.pop(first) for first in sorted(self._parts)]
        batch = join_numbered(parts) if parts else self._form.empty_batch()
        self._check_size(batch.nbytes)
        batch.failures = self._failures
        pool.next_episode_ids = self._next_ids
        # Not what it took to keep each job's batch: the workers went on meanwhile.
        pool.backend.meter.gathering = perf_counter() - started
        return batch


def _by_env(values: Sequence[T], share: Share) -> tuple[Sequence[T], ...] | None:
    return tuple(values[own.start : own.stop] for own in share) if values else None


def _indices(share: Share) -> list[int]:
    """In the order of the entries that the job gives."""
    return [index for own in share for index in own]
