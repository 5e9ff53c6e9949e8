"""The adapter for a worker class of the user's own."""

from mpsampler.data.layout import Target
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.copying import running_statistics
from mpsampler.envs.group import EnvGroup
from mpsampler.envs.recording import Recording
from mpsampler.policies.interface import generators_of, is_parameters
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import Collect, Description, Quota
from mpsampler.seeding.generators import RandomSource, derive, seed_generators
from mpsampler.seeding.search import find_generators
from mpsampler.workers.rollouts import collect_rollouts
from mpsampler.workers.sampling import SamplingDriver
from mpsampler.workers.worker import Worker


class CustomDriver(SamplingDriver):
    """The worker's env is built and seeded here, and handed to it ready for use."""

    def __init__(self, worker: Worker, context: WorkerContext) -> None:
        super().__init__(worker, context.seed, context)
        limit = getattr(worker, "_max_episode_length", None)
        self.builder = EnvBuilder(None, limit, Recording(), context.worker)
        self._generators: list[RandomSource] = []
        self._in_parameters: list[RandomSource] = []
        self._prescribed = False

    def describe(self) -> Description:
        if self.context.filters is not None:
            raise TypeError("observation_filter needs a built-in worker, or a subclass of one.")
        envs = self.envs
        return Description(
            envs.spec,
            n_envs=1,
            fragment_multiple=0,
            direct=False,
            lockstep=envs.lockstep,
            equal_steps=True,
            multi_agent=not isinstance(envs, EnvGroup),
            built_in=False,
            autoresets=not envs.can_cut,
            outline=envs.outline(),
            running_statistics=running_statistics(envs.envs),
        )

    def collect(self, job: Collect, target: Target | None) -> AnyBatch:
        return collect_rollouts(self._rollout, job.quota, self.context)

    def update_agent(self, update: object) -> None:
        if is_parameters(update):
            found = find_generators(update)
            self._in_parameters = found or self._in_parameters
        else:
            found = generators_of(update)
            self._generators, self._in_parameters = found, []
        if found:
            seed_generators(found, self.next_seed())
        super().update_agent(update)

    def update_envs(self, update: object) -> None:
        self.builder.update(update, self.next_seed(), self.context.heartbeat.cells)
        self._seed_env(self.next_seed())
        super().update_envs(self.builder.envs[0])

    def reset_new_envs(self) -> None:
        """Its env is reset as it is built."""

    def close_envs(self) -> None:
        self.builder.close()

    def _rollout(self, quota: Quota) -> object:
        if quota.seeds is not None or self._prescribed:
            seed = self.next_seed() if quota.seeds is None else quota.seeds[0][0]
            self._seed_env(seed)
            self.context.seed_globals(derive(seed, "policy"))
            seed_generators(self._generators + self._in_parameters, derive(seed, "policy"))
        self._prescribed = quota.seeds is not None
        return self.worker.rollout()

    def _seed_env(self, seed: int) -> None:
        """A seeded reset, so that the worker's own unseeded ones follow from the seed."""
        self.builder.seed(seed)
        self.envs.envs[0].reset(seed=derive(seed, "reset"))
