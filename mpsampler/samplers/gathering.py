"""Carrying out a plan, and turning the workers' replies into one batch."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any, Self

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import REWARD, StepFields
from mpsampler.data.layout import Layout, Rows, Target
from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, policy_batches
from mpsampler.data.nest import Array
from mpsampler.data.spec import longest
from mpsampler.data.worker_batch import WorkerBatch, build_batch
from mpsampler.envs.group import common_spec
from mpsampler.errors import SamplerError
from mpsampler.ipc.memory.progress_counters import DONE
from mpsampler.ipc.memory.segments import Lease
from mpsampler.pool.pool import LOST, WorkerPool
from mpsampler.pool.protocol import Collect, Collected, Description, Job, Place
from mpsampler.samplers.planning import Plan

# A batch that views a segment pins a descriptor. So small batches, which are cheap to copy and
# are kept by the thousand, get memory of their own, and so does any batch past this many.
_SMALL_BATCH = 256 << 10
_MOST_LEASES = 16
_LABEL_BYTES = 7 * 8  # of each entry
LEAST_EPISODE_BYTES = _LABEL_BYTES + REWARD.nbytes
_PLACE = Place()


def check_bytes(most: int, steps: int, least: int) -> None:
    if least > most:
        raise ValueError(
            f"{steps:,} steps need {least:,} bytes, which is more than "
            f"max_batch_bytes ({most:,}). Ask for fewer steps at a time, or raise it."
        )


class BatchFormat:
    """What the workers' envs have in common, and how their steps lie in a segment."""

    def __init__(self, descriptions: dict[int, Description], *, shared: bool) -> None:
        every = list(descriptions.values())
        if len({(d.fragment_multiple, d.direct, d.multi_agent) for d in every}) > 1:
            raise ValueError(
                "All of a sampler's workers, and their envs, must be of the same kind."
            )
        self.n_envs = {worker: own.n_envs for worker, own in descriptions.items()}
        self.multi_agent, self.direct = every[0].multi_agent, every[0].direct
        self.fragment_multiple = every[0].fragment_multiple
        self.lockstep = any(own.lockstep for own in every)
        self.built_in = all(own.built_in for own in every)
        self.updates_envs_singly = all(own.updates_envs_singly for own in every)
        self.autoresets = any(own.autoresets for own in every)
        names = dict.fromkeys(name for own in every for name in own.running_statistics)
        #: What envs that are built again lack, in words; empty if nothing.
        self.unsaved = f"The running statistics of {' and '.join(names)}" if names else ""
        specs = [own.spec for own in every]
        self.spec = specs[0] if self.multi_agent else common_spec(specs, "worker")
        #: Each worker's ``max_episode_length``, as it last reported.
        self.limits = {worker: own.spec.max_episode_length for worker, own in descriptions.items()}
        self.fields = StepFields(self.spec)
        self.layout = Layout(self.fields.columns)
        self.last_layout = Layout(self.fields.observation.flat)
        self.shared = shared
        #: Whether workers can write steps straight into their rows, once their number is known.
        self.in_place = self.direct and shared and self.layout.shareable
        self.in_place &= all(own.equal_steps for own in every)

    def check_size(self, most: int, steps: int, episodes: int = 0) -> None:
        # How many agents will act in a step is not known, so only one reward is certain.
        least = steps * (REWARD.nbytes if self.multi_agent else self.fields.nbytes)
        least += episodes * (_LABEL_BYTES + self.last_layout.row_bytes * (not self.multi_agent))
        check_bytes(most, steps, least)

    def check_stream_update(self) -> None:
        if self.fragment_multiple and not self.updates_envs_singly:
            raise ValueError(
                "A stream updates each env between two of its episodes, which cannot be done for "
                "fragments of a vector env, or with a worker that has its own update_env. Drain "
                "the stream, and pass the update to the sampler's next call."
            )

    def empty_batch(self) -> AnyBatch:
        if self.multi_agent:
            return MultiAgentBatch({}, [], [])
        columns = [field.empty(0) for field in self.fields.columns]
        nothing = WorkerBatch(0, False, b"", None, None, {}, {}, {}, {}, {})
        last = self.fields.observation.empty(0)
        return build_batch([nothing], columns, last, self.spec, self.fields)

    def check_resets(self, what: str) -> None:
        if not self.built_in:
            raise ValueError(
                f"A worker class of your own resets its env itself, so it takes no {what}. "
                "Subclass a built-in worker instead."
            )
        if self.autoresets:
            raise ValueError(
                f"A vector env that resets itself takes no {what}. Give it "
                "autoreset_mode=AutoresetMode.DISABLED, or use ordinary envs."
            )


class Assignment:
    """Jobs by worker, and rows of a segment if those are foreseen. Calls that repeat reuse it."""

    def __init__(self, jobs: Mapping[int, Job], form: BatchFormat) -> None:
        self.jobs, self.form = jobs, form
        #: Each worker's rows of the steps, and of the last observations if each env has one entry.
        self.rows: dict[int, tuple[Rows, Rows]] = {}
        self.steps = self.entries = self.size = 0

    @classmethod
    def of_plan(
        cls,
        plan: Plan,
        form: BatchFormat,
        stale: frozenset[int],
        max_bytes: int,
        *,
        own_batch: bool = False,
    ) -> Self:
        """The jobs of a plan.

        Args:
            stale: The workers that must first abandon their episodes.
            own_batch: Whether other workers are collecting for other batches.
        """
        jobs = {w: Collect(q, w in stale, form.shared, own_batch) for w, q in plan.quotas.items()}
        self = cls(jobs, form)
        envs = {w: len(q.amounts) - q.amounts.count(0) for w, q in plan.quotas.items()}
        ticks, total = plan.steps_per_env or 0, sum(envs.values())
        if form.in_place and 0 < ticks * total * form.fields.nbytes <= max_bytes:
            self.steps, self.entries = ticks * total, total
            self.size = form.layout.size(self.steps) + form.last_layout.size(total)
            for worker, (_, start, count) in _side_by_side(envs).items():
                self.rows[worker] = (
                    (self.steps, start * ticks, count * ticks),
                    (total, start, count),
                )
        return self


class Gathering:
    """One batch on its way. It sends the jobs, and is given each result until it is ``done``.

    Where the rows were not foreseen, workers hold their steps until all counts are known, and a
    second job has them copy those side by side.
    """

    def __init__(self, pool: WorkerPool, assignment: Assignment) -> None:
        self._pool, self._assignment = pool, assignment
        self._lease = pool.segments.lease(assignment.size) if assignment.size else None
        self._results: dict[int, Collected] = {}
        self._waiting: set[int] = set()
        # The second job's segment, and each worker's rows in it.
        self._second: tuple[Lease, dict[int, Rows]] | None = None
        self._lost: set[int] = set()  # since their reply
        self.done = False
        for worker in assignment.jobs:
            pool.clear_progress(worker)
        for worker in assignment.jobs:
            self._collect(worker)

    def steps_so_far(self) -> int:
        return self._pool.counters.total(DONE)

    def _collect(self, worker: int) -> None:
        lease, rows = self._lease, self._assignment.rows.get(worker)
        self._waiting.add(worker)
        target = Target(lease.segment, *rows) if lease and rows else None
        self._pool.send(worker, self._assignment.jobs[worker], target, lease)

    def take(self, worker: int, result: object) -> None:
        collecting = worker in self._waiting and worker not in self._results
        if result is LOST:
            if collecting and worker in self._pool.available:
                return self._collect(worker)
            if worker in self._results:
                self._lost.add(worker)
                if worker in self._waiting:  # it died while placing its steps
                    self._second = None
        elif collecting and isinstance(result, Collected):
            self._results[worker] = result
        self._waiting.discard(worker)
        if not self._waiting:
            self._go_on()

    def _go_on(self) -> None:
        results = self._results
        batches = {w: data for w, (data, _, _) in results.items() if isinstance(data, WorkerBatch)}
        holders = [w for w, batch in batches.items() if batch.columns is None and not batch.placed]
        if not holders or self._second:
            self.done = True
        elif lost := self._lost.intersection(holders):
            self._lost.clear()  # new steps change the counts, so all place theirs afterwards
            for worker in sorted(lost):
                del results[worker]
                if worker in self._pool.available:
                    self._collect(worker)
            if not self._waiting:
                self._go_on()
        else:
            rows = _side_by_side({w: batches[w].steps for w in sorted(batches)})
            size = self._assignment.form.layout.size(sum(count for _, _, count in rows.values()))
            lease = self._pool.segments.lease(size, may_grow=True)
            self._second = lease, rows
            for worker in holders:
                self._waiting.add(worker)
                target = Target(lease.segment, rows[worker])
                self._pool.follow_up(worker, _PLACE, target, lease)

    def statistics(self) -> list[dict[Any, Any]]:
        """What each worker's filters saw."""
        return [self._results[worker].statistics for worker in sorted(self._results)]

    def batch(self) -> AnyBatch | None:
        """The batch of the workers that were not retired on the way."""
        started, form = perf_counter(), self._assignment.form
        workers = sorted(self._results)
        own: list[Any] = [self._results[worker].data for worker in workers]
        batch: AnyBatch | None = None
        if own and form.direct:
            batch = build_batch(own, *self._arrays(workers, own), form.spec, form.fields)
        elif own:
            batch = type(own[0]).concatenate(*own)
        if batch is not None and len(own) > 1:
            _check_infos(batch, self._pool.max_batch_bytes)
        for worker in workers:
            limit = self._results[worker].max_episode_length
            if limit != form.limits.get(worker, limit):
                self._take_new_limit(worker, limit, batch)
        self._pool.backend.meter.gathering += perf_counter() - started
        return batch

    def _take_new_limit(self, worker: int, limit: int | None, batch: AnyBatch | None) -> None:
        """A stream's update has reached envs. The batch may have episodes of either limit."""
        form = self._assignment.form
        before, form.limits[worker] = form.limits[worker], limit
        form.spec = replace(form.spec, max_episode_length=longest(form.limits.values()))
        if isinstance(batch, EpisodeBatch):
            either = longest([before, limit, batch.env_spec.max_episode_length])
            batch.env_spec = replace(batch.env_spec, max_episode_length=either)

    def _arrays(
        self, workers: list[int], own: list[WorkerBatch]
    ) -> tuple[list[Array], list[Array]]:
        """The steps' columns, and the last observations."""
        layout, last = self._assignment.form.layout, [batch.last_observations for batch in own]
        if self._lease:
            return self._arrays_in_place(self._lease, workers, last)
        if not self._second:
            return _concatenated([batch.columns for batch in own]), _concatenated(last)
        (lease, rows), steps = self._second, sum(batch.steps for batch in own)
        memory = self._memory(lease, layout.size(steps))
        for worker, batch in zip(workers, own, strict=True):
            if batch.columns is not None and batch.steps:
                places = layout.columns(memory, rows[worker])
                for place, values in zip(places, batch.columns, strict=True):
                    place[:] = values
        return layout.columns(memory, (steps, 0, steps)), _concatenated(last)

    def _arrays_in_place(
        self, lease: Lease, workers: list[int], last: list[list[Array] | None]
    ) -> tuple[list[Array], list[Array]]:
        """A worker's last observations are in the segment if each of its envs has one entry."""
        assignment, form = self._assignment, self._assignment.form
        steps, entries, rows = assignment.steps, assignment.entries, assignment.rows
        memory, offset = self._memory(lease, assignment.size), form.layout.size(steps)
        if len(workers) == len(rows):
            columns = form.layout.columns(memory, (steps, 0, steps))
            if last.count(None) == len(last):
                return columns, form.last_layout.columns(memory, (entries, 0, entries), offset)
        else:  # a retired worker has left a gap
            columns = _concatenated([form.layout.columns(memory, rows[w][0]) for w in workers])
        for index, worker in enumerate(workers):
            last[index] = last[index] or form.last_layout.columns(memory, rows[worker][1], offset)
        return columns, _concatenated(last)

    def _memory(self, lease: Lease, size: int) -> Array:
        if size <= _SMALL_BATCH or self._pool.segments.leases_out > _MOST_LEASES:
            return lease.root[:size].copy()
        return lease.root


def _check_infos(batch: AnyBatch, most: int) -> None:
    """A key that only one worker reports gets a row for every worker's steps."""
    nbytes = 0
    for part in policy_batches(batch):
        for infos in part.env_infos, part.agent_infos, part.episode_infos_by_episode:
            for array in infos.values():
                nbytes += array.nbytes
    if nbytes > _SMALL_BATCH and batch.nbytes > most:  # measuring all would slow small calls
        raise SamplerError(
            f"The batch's infos take {nbytes:,} bytes, which puts it past max_batch_bytes "
            f"({most:,}). An info key has a row for every step, even if few steps report it."
        )


def _concatenated(every: list[Any]) -> list[Array]:
    return [np.concatenate(arrays) for arrays in zip(*every, strict=True)]


def _side_by_side(counts: dict[int, int]) -> dict[int, Rows]:
    total, start, rows = sum(counts.values()), 0, {}
    for worker, count in counts.items():
        if count:
            rows[worker] = total, start, count
            start += count
    return rows
