"""Carrying out a plan, and turning the workers' replies into one batch."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from mpsampler.data.fields import REWARD, StepFields
from mpsampler.data.multi_agent import AnyBatch, parts_of
from mpsampler.data.nest import Array
from mpsampler.envs.group import common_spec
from mpsampler.ipc.segments import Lease, SegmentPool
from mpsampler.pool.worker_pool import Supervisor
from mpsampler.samplers.planning import Plan
from mpsampler.workers.layout import Layout
from mpsampler.workers.messages import Collect, Description, Place, Target
from mpsampler.workers.part import Part, join_parts

# A batch that views a segment pins two descriptors. So small batches, which are cheap to copy
# and are kept by the thousand, get memory of their own, and so does any batch past this many.
_SMALL_BATCH = 1 << 20
_MOST_LEASES = 16


class Gatherer:
    """Collects batches from workers whose envs match the given descriptions."""

    def __init__(
        self, supervisor: Supervisor, pool: SegmentPool, descriptions: dict[int, Description]
    ) -> None:
        self._supervisor = supervisor
        self._pool = pool
        every = list(descriptions.values())
        self.n_envs = {worker: descriptions[worker].n_envs for worker in sorted(descriptions)}
        self.multi_agent = every[0].multi_agent
        specs = [description.spec for description in every]
        self.spec = specs[0] if self.multi_agent else common_spec(specs, "worker")
        self.fields = StepFields(self.spec)
        self.fragment_multiple = every[0].fragment_multiple
        self.lockstep = any(description.lockstep for description in every)
        if len({(d.fragment_multiple, d.direct, d.multi_agent) for d in every}) > 1:
            raise ValueError(
                "All of a sampler's workers, and their envs, must be of the same kind."
            )
        self._direct = every[0].direct
        self._layout = Layout(self.fields.columns)
        self._shared = supervisor.backend.shares_memory
        self._foreseeable = (
            self._direct
            and self._shared
            and self._layout.shareable
            and all(d.equal_steps for d in every)
        )

    def collect(
        self, plan: Plan, *, fresh: bool, may_retire: bool, pulse: Callable[[], None]
    ) -> tuple[AnyBatch | None, list[dict[Any, Any]]]:
        """The batch of the workers that were not retired on the way, and what their filters saw."""
        supervisor = self._supervisor
        leases: list[Lease] = []
        targets: dict[int, Target] = {}
        if plan.steps_per_env and self._foreseeable:
            counts = {
                worker: plan.steps_per_env * (len(share.amounts) - share.amounts.count(0))
                for worker, share in plan.shares.items()
            }
            if sum(counts.values()) * self.fields.nbytes <= supervisor.max_batch_bytes:
                targets = self._lease(counts, leases, may_grow=False)
        jobs = {
            w: Collect(share, targets.get(w), fresh, self._shared)
            for w, share in plan.shares.items()
        }
        statistics: dict[int, dict[Any, Any]] = {}

        def exchange(jobs: dict[int, Any]) -> dict[int, Any]:
            results = supervisor.exchange(jobs, may_retire=may_retire, pulse=pulse)
            for worker, result in results.items():
                if result is not None:  # a worker that redoes its share replaces its statistics
                    results[worker], statistics[worker] = result
            return results

        try:
            supervisor.prepare()
            results = {w: result for w, result in exchange(jobs).items() if result is not None}
            if self._direct and not _all_in_place(results, targets):
                targets = self._place(results, jobs, leases, exchange)
        except BaseException:
            for lease in leases:  # a worker may go on writing until it sees the cancellation
                self._pool.withdraw(lease)
            raise
        started = perf_counter()
        batch = (
            self._join([results[w] for w in sorted(results)], targets, leases) if results else None
        )
        supervisor.backend.meter.gathering += perf_counter() - started
        return batch, [statistics[worker] for worker in sorted(results)]

    def check_size(self, plan: Plan) -> None:
        # How many agents will act in a step is not known, so only one reward is certain.
        step_bytes = REWARD.nbytes if self.multi_agent else self.fields.nbytes
        least, most = plan.least_steps * step_bytes, self._supervisor.max_batch_bytes
        if least > most:
            raise ValueError(
                f"{plan.least_steps:,} steps need {least:,} bytes, which is more than "
                f"max_batch_bytes ({most:,}). Ask for fewer steps at a time, or raise it."
            )

    def _lease(
        self, counts: dict[int, int], leases: list[Lease], *, may_grow: bool
    ) -> dict[int, Target]:
        """Lease a segment for these numbers of steps, and give each worker its rows in it."""
        steps, start, targets = sum(counts.values()), 0, {}
        leases.append(self._pool.lease(self._layout.size(steps), may_grow=may_grow))
        for worker in sorted(counts):
            if counts[worker]:
                targets[worker] = Target(leases[-1].segment, steps, start, counts[worker])
                start += counts[worker]
        return targets

    def _place(
        self,
        parts: dict[int, Part],
        jobs: dict[int, Collect],
        leases: list[Lease],
        exchange: Callable[[dict[int, Any]], dict[int, Any]],
    ) -> dict[int, Target]:
        """Now that all counts are known, have the workers copy their steps side by side."""
        while holders := [worker for worker, part in parts.items() if part.columns is None]:
            lost = [worker for worker in holders if not self._supervisor.posts[worker].running]
            if not lost:
                counts = {worker: part.steps for worker, part in parts.items()}
                targets = self._lease(counts, leases, may_grow=True)
                done = exchange({worker: Place(targets[worker]) for worker in holders})
                lost = [worker for worker in holders if worker not in done]
                if not lost:
                    return targets
            # These died holding their steps. New ones change the counts, so all place again.
            for worker in lost:
                del parts[worker]
                self._supervisor.clear_progress(worker)
            parts.update(exchange({w: jobs[w] for w in lost if w in self._supervisor.available()}))
        return {}

    def _join(
        self, results: list[Any], targets: dict[int, Target], leases: list[Lease]
    ) -> AnyBatch:
        version = self._supervisor.ledger.version
        if not self._direct:
            batch: AnyBatch = type(results[0]).concatenate(*results)
            for own in parts_of(batch):
                own.policy_versions[:] = version
            return batch
        if not targets:
            columns = [np.concatenate(a) for a in zip(*[p.columns for p in results], strict=True)]
        else:
            columns = self._columns(leases[-1], sum(part.steps for part in results))
            for part in results:
                if part.columns is not None and part.steps:
                    start = targets[part.worker].start
                    for column, values in zip(columns, part.columns, strict=True):
                        column[start : start + part.steps] = values
        return join_parts(results, columns, self.spec, self.fields, version)

    def _columns(self, lease: Lease, steps: int) -> list[Array]:
        memory, size = lease.root, self._layout.size(steps)
        if size <= _SMALL_BATCH or self._pool.leases_out > _MOST_LEASES:
            memory = memory[:size].copy()
        return self._layout.columns(memory, steps, 0, steps)


def _all_in_place(parts: dict[int, Part], targets: dict[int, Target]) -> bool:
    return parts.keys() == targets.keys() and all(part.placed for part in parts.values())
