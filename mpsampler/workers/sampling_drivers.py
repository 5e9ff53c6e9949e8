"""Doing a sampler's jobs with any kind of worker: from its stepper, or through its ``rollout``."""

from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError
from mpsampler.data.layout import Target
from mpsampler.data.multi_agent import (
    AnyBatch,
    MultiAgentBatch,
    env_steps_of,
    join_rounds,
    policy_batches,
)
from mpsampler.data.nest import leaves
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.copying import running_statistics
from mpsampler.envs.group import EnvGroup, Envs
from mpsampler.envs.recording import Recording
from mpsampler.policies.interface import generators_of, is_parameters
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.driver import Driver
from mpsampler.pool.protocol import COPYING, Call, Collect, Collected, Description
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import find_generators, generators_in_globals
from mpsampler.workers.builtin import SteppingWorker
from mpsampler.workers.factory import WorkerFactory, reseeded
from mpsampler.workers.multi_agent.stepper import MultiAgentStepper
from mpsampler.workers.quota import Quota, QuotaTracker

_STEPPING_METHODS = ("start_episode", "step_episode", "collect_episode", "rollout")
_MOST_INLINE = 1 << 20  # up to here, copying twice is quicker than a second command
_MOST_EMPTY_ROLLOUTS = 1000


def make_driver(factory: WorkerFactory, seed: int, context: WorkerContext) -> Driver:
    worker = reseeded(factory, seed)(context.worker)
    if not isinstance(worker, SteppingWorker):
        return CustomDriver(worker, context)
    runner = worker._env_runner
    runner.context = context
    runner.direct = all(
        getattr(getattr(worker, name), "__func__", None) is getattr(SteppingWorker, name)
        for name in _STEPPING_METHODS
    )
    return (DirectDriver if runner.direct else SubclassDriver)(worker, context)


class RolloutDriver(Driver):
    """Meets a quota by calling the worker's ``rollout`` again and again."""

    def __init__(self, worker: Any, context: WorkerContext) -> None:
        self.worker = worker
        self._context = context
        self._calls = 0

    def update_agent(self, update: Any) -> None:
        self.worker.update_agent(update)

    def update_envs(self, update: Any) -> None:
        self.worker.update_env(update)

    def shutdown(self) -> None:
        self.worker.shutdown()

    def run(self, job: tuple[Any, ...], target: Target | None) -> Any:
        context = self._context
        if type(job) is Collect:
            if job.fresh:  # even if it has nothing to collect this time
                self._abandon_episodes()
            if not any(job.quota.amounts):
                return None
            context.own_batch = job.own_batch
            context.filter_runs.clear()
            data, runs = self._collect(job, target), context.filter_runs
            return Collected(data, runs and {key: run.statistics() for key, run in runs.items()})
        if type(job) is Call:
            request = job.request.load()
            # Loading a script's class puts its globals back as they are in the parent. A
            # generator that the caller passes on purpose, as in a saved state, is left alone.
            self._calls += 1
            seed = derive(context.seed, "call", self._calls)
            seed_generators(generators_in_globals(request), seed)
            return self.envs.call(*request)
        return self._describe() if target is None else self._place(target)

    def _describe(self) -> Description:
        raise NotImplementedError

    def _abandon_episodes(self) -> None:
        pass

    def _place(self, target: Target) -> None:
        raise NotImplementedError

    def _rollout(self, quota: Quota) -> Any:
        raise NotImplementedError

    def _collect(self, job: Collect, target: Target | None) -> WorkerBatch | AnyBatch:
        context = self._context
        tracker = QuotaTracker(job.quota, context)
        batches: list[AnyBatch] = []
        steps = nbytes = empty = 0
        while True:
            batch = self._checked_rollout(tracker.next_round())
            empty = 0 if len(batch.lengths) else empty + 1
            if empty == _MOST_EMPTY_ROLLOUTS:
                raise ValueError(f"rollout() returned no steps {empty} times in a row.")
            batches.append(batch)
            steps += env_steps_of(batch)
            nbytes += batch.nbytes
            context.heartbeat.beat(steps)
            context.check_size(nbytes, fragment=tracker.fragment)
            if tracker.end_round(batch, steps):
                break
        context.heartbeat.enter(COPYING)
        return join_rounds(batches)  # type: ignore[no-any-return]

    def _checked_rollout(self, quota: Quota) -> AnyBatch:
        context = self._context
        first_id = context.next_episode_id
        batch = self._rollout(quota)
        if not isinstance(batch, EpisodeBatch | MultiAgentBatch):
            raise TypeError(f"rollout() returned a {type(batch).__name__}, not an EpisodeBatch.")
        batch = batch.concatenate(batch)  # type: ignore[arg-type]  # the worker may reuse its arrays
        new_ids = first_id + context.n_workers * np.arange(len(batch.lengths))
        for own in policy_batches(batch):
            if context.check_finite:
                _check_finite(own)
            own.worker_ids[:], own.policy_versions[:] = context.worker, context.version
            if len(quota.amounts) == 1:
                own.env_ids[:] = 0
            if quota.unit != "fragment" and own is not batch:
                renamed = dict(zip(batch.episode_ids.tolist(), new_ids.tolist(), strict=True))
                own.episode_ids[:] = [renamed[old] for old in own.episode_ids.tolist()]
        if quota.unit != "fragment":  # a batch that the worker made itself has ids of its own
            batch.episode_ids = new_ids
            after = first_id + context.n_workers * len(new_ids)
            context.next_episode_id = max(context.next_episode_id, after)
        return batch


def _check_finite(batch: EpisodeBatch) -> None:
    for name in "observations", "last_observations", "actions", "rewards":
        for array in leaves(getattr(batch, name)):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise DataError(f"the {name} from rollout() are not finite (check_finite=True).")


class SubclassDriver(RolloutDriver):
    """For a subclass of a built-in worker that overrides a part of its rollout."""

    worker: SteppingWorker

    @property
    def envs(self) -> Envs:
        return self.worker._env_runner.stepper.envs

    def set_attributes(self, update: Any) -> None:
        self.worker._env_runner.update_envs(update)

    def close_envs(self) -> None:
        self.worker._env_runner.close()

    def locate(self, error: BaseException) -> str:
        return self.worker._env_runner.locate(error)

    def _describe(self) -> Description:
        runner, envs = self.worker._env_runner, self.envs
        multi_agent = isinstance(runner.stepper, MultiAgentStepper)
        return Description(
            runner.stepper.spec,
            envs.n,
            self.worker._fragment_multiple(),
            direct=runner.direct and not multi_agent,
            lockstep=envs.lockstep,
            equal_steps=not envs.resets_by_stepping,
            multi_agent=multi_agent,
            built_in=True,
            autoresets=not envs.can_cut,
            outline=envs.outline(),
            running_statistics=running_statistics(envs.envs),
        )

    def _abandon_episodes(self) -> None:
        self.worker._env_runner.stepper.abandon_episodes()

    def _rollout(self, quota: Quota) -> Any:
        runner = self.worker._env_runner
        runner.assign(quota)
        batch, original = self.worker.rollout(), runner.collected
        if (
            isinstance(batch, EpisodeBatch)
            and isinstance(original, EpisodeBatch)
            and batch is not original
            and np.array_equal(batch.lengths, original.lengths)
        ):
            # The constructor's positional arguments leave out where each entry came from.
            for name in "episode_ids", "start_steps", "env_ids":
                setattr(batch, name, getattr(original, name))
            batch.initial_states = batch.initial_states or original.initial_states
        return batch


class DirectDriver(SubclassDriver):
    """For a built-in worker: runs its stepper straight into shared memory."""

    def _collect(self, job: Collect, target: Target | None) -> WorkerBatch | AnyBatch:
        runner = self.worker._env_runner
        stepper = runner.stepper
        if isinstance(stepper, MultiAgentStepper):
            runner.begin(job.quota).run()
            self._context.heartbeat.enter(COPYING)
            return stepper.collect()
        layout, fields = stepper.layout, stepper.fields
        runner.begin(job.quota, target and layout.columns(target.segment.memory, target.steps))
        stepper.run()
        self._context.heartbeat.enter(COPYING)
        batch = stepper.finish()
        if target is not None and batch.placed:
            if batch.n_entries != target.entries[2]:
                return batch
            memory, offset = target.segment.memory, layout.size(target.steps[0])
            places = stepper.last_layout.columns(memory, target.entries, offset)
            for place, array in zip(places, batch.last_observations or (), strict=True):
                place[:] = array
            return WorkerBatch(*batch[:4], None, *batch[5:])
        if job.shared and layout.shareable and batch.steps * fields.nbytes > _MOST_INLINE:
            return batch
        columns = [field.empty(batch.steps) for field in fields.columns]
        stepper.write(columns)
        return batch._replace(columns=columns)

    def _place(self, target: Target) -> None:
        self._context.heartbeat.enter(COPYING)
        stepper = self.worker._env_runner.stepper
        assert not isinstance(stepper, MultiAgentStepper)
        stepper.write(stepper.layout.columns(target.segment.memory, target.steps), lasting=True)


class CustomDriver(RolloutDriver):
    """For any other class. Its env is built and seeded here, and handed to it ready for use."""

    def __init__(self, worker: Any, context: WorkerContext) -> None:
        super().__init__(worker, context)
        limit = getattr(worker, "_max_episode_length", None)
        self._builder = EnvBuilder(None, limit, Recording(), context.worker)
        self._generators: list[Any] = []
        self._in_parameters: list[Any] = []
        self._seeds_used = 0
        self._prescribed = False

    @property
    def envs(self) -> Envs:
        assert self._builder.group is not None
        return self._builder.group

    def _describe(self) -> Description:
        if self._context.filters is not None:
            raise TypeError("observation_filter needs a built-in worker, or a subclass of one.")
        envs = self.envs
        multi_agent = not isinstance(envs, EnvGroup)
        return Description(
            envs.spec,
            n_envs=1,
            fragment_multiple=0,
            direct=False,
            lockstep=envs.lockstep,
            equal_steps=True,
            multi_agent=multi_agent,
            built_in=False,
            autoresets=not envs.can_cut,
            outline=envs.outline(),
            running_statistics=running_statistics(envs.envs),
        )

    def update_agent(self, update: Any) -> None:
        if is_parameters(update):
            found = find_generators(update)
            self._in_parameters = found or self._in_parameters
        else:
            found = generators_of(update)
            self._generators, self._in_parameters = found, []
        if found:
            seed_generators(found, self._next_seed())
        super().update_agent(update)

    def update_envs(self, update: Any) -> None:
        self._builder.update(update, self._next_seed(), self._context.heartbeat.cells)
        self._seed_env(self._next_seed())
        super().update_envs(self._builder.envs[0])

    def set_attributes(self, update: Any) -> None:
        self._builder.set_attributes(update, self._context.heartbeat.cells)

    def close_envs(self) -> None:
        self._builder.close()

    def _rollout(self, quota: Quota) -> Any:
        if quota.seeds is not None or self._prescribed:
            seed = self._next_seed() if quota.seeds is None else quota.seeds[0][0]
            self._seed_env(seed)
            self._context.seed_globals(derive(seed, "policy"))
            seed_generators(self._generators + self._in_parameters, derive(seed, "policy"))
        self._prescribed = quota.seeds is not None
        return self.worker.rollout()

    def _seed_env(self, seed: int) -> None:
        """A seeded reset, so that the worker's own unseeded ones follow from the seed."""
        self._builder.seed(seed)
        self.envs.envs[0].reset(seed=derive(seed, "reset"))

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._context.seed, self._seeds_used)
