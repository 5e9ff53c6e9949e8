"""What the drivers of built-in and of custom workers have in common."""

import abc
from typing import Any, cast

from mpsampler.data.layout import Target
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.worker_batch import WorkerBatch
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.group import Envs
from mpsampler.pool import protocol
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import Collect, Collected, Describe, Description, Place, Serve, Tasks
from mpsampler.seeding.generators import derive, seed_generators
from mpsampler.seeding.search import generators_in_globals
from mpsampler.workers.worker import Worker


class SamplingDriver(protocol.Driver):
    """Does a sampler's jobs. Updates go through the worker's methods, which may be the user's."""

    builder: EnvBuilder

    def __init__(self, worker: Worker, seed: int, context: WorkerContext) -> None:
        self.worker = worker
        self.context = context
        self._seed = seed
        self._seeds_used = self._calls = 0

    @abc.abstractmethod
    def describe(self) -> Description: ...

    @abc.abstractmethod
    def collect(self, job: Collect, target: Target | None) -> WorkerBatch | AnyBatch: ...

    def place(self, target: Target) -> None:
        raise NotImplementedError

    def abandon_episodes(self) -> None:
        pass

    @property
    def envs(self) -> Envs:
        if self.builder.group is None:
            raise ValueError("The worker has no env yet. Call update_env first.")
        return self.builder.group

    def run(self, job: Collect | Place | Describe | Serve, target: Target | None) -> object:
        if type(job) is Place:
            assert target is not None
            self.place(target)
            return None
        if type(job) is not Collect:
            return self.describe()
        if job.fresh:  # even if it has nothing to collect this time
            self.abandon_episodes()
        if not any(job.quota.amounts):
            return None
        self.context.own_batch, runs = job.own_batch, self.context.filter_runs
        runs.clear()
        data = self.collect(job, target)
        statistics = {key: run.statistics() for key, run in runs.items()} if runs else {}
        return Collected(data, statistics, self.envs.spec.max_episode_length)

    def play(self, job: Tasks) -> Collected | None:
        try:
            return cast(Collected | None, self.run(job.collect, None))
        finally:
            if job.collect.quota.seeds is not None:
                self._seed, self._seeds_used = derive(self.context.seed, "driver"), 0

    def call(self, request: Any) -> list[Any]:
        """The request is a name or a function, its arguments and its keywords."""
        # Loading a script's class puts its globals back as they are in the parent. A generator
        # that the caller passes on purpose, as in a saved state, is left alone.
        self._calls += 1
        seed = derive(self.context.seed, "call", self._calls)
        seed_generators(generators_in_globals(request), seed)
        return self.envs.call(*request)

    def reseed_envs(self) -> None:
        self.builder.seed(self.next_seed())

    def update_agent(self, update: object) -> None:
        self.worker.update_agent(update)

    def update_envs(self, update: object) -> None:
        self.worker.update_env(update)

    def set_attributes(self, update: object) -> None:
        self.builder.set_attributes(update, self.context.heartbeat.cells)

    def shutdown(self) -> None:
        self.worker.shutdown()

    def next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._seed, self._seeds_used)
