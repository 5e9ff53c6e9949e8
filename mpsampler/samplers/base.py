"""The interface that all samplers share."""

import os
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from time import perf_counter
from typing import Any, Literal, Self

from mpsampler.data.arguments import whole_number
from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.segments import SegmentPool
from mpsampler.policies.filters import MeanStdFilter, check_replacement, emptied
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.desired_state import Changes, DesiredState, WorkerState
from mpsampler.pool.options import Options
from mpsampler.pool.stats import Meter, SamplerStats
from mpsampler.pool.worker_pool import Supervisor
from mpsampler.samplers import saving
from mpsampler.samplers.call_queue import CallQueue
from mpsampler.samplers.coordinator import Coordinator
from mpsampler.samplers.freezing import Freezer
from mpsampler.workers.context import Filters
from mpsampler.workers.factory import WorkerFactory


class Sampler:
    """Collects batches of experience from workers. Use one of its subclasses.

    The constructor returns once every worker has built its envs. Workers get copies of
    ``agents`` and ``envs`` as they are now; later changes reach them only through updates.
    A batch is an ``EpisodeBatch``, or for PettingZoo envs a ``MultiAgentBatch``.

    Args:
        agents: A policy, a list with one for each worker, or None until the first update.
        envs: An id, a gymnasium spec, an env, a factory or an ``EnvUpdate``; or a list with one
            for each worker, whose items may in turn be lists with one for each env.
        worker_factory: Stands for the next six arguments, which ``WorkerFactory`` describes.
        max_restarts: How many failures of one worker in a row are survived.
        on_error: With "restart", an exception in a worker is treated like its death, and a
            worker that keeps failing is retired.
        step_timeout: Seconds after which a step, reset or construction counts as a death.
        quota: With "balanced", fast workers cover for slow ones, and runs do not repeat.
        observation_filter: Normalises observations before the policy and the batch get them.
        check_finite: Whether NaN or infinity in observations, actions or rewards is an error.
        max_batch_bytes: The largest batch; by default half of the memory that is available now.
        threads_per_worker: The thread limit for torch and BLAS in each worker.
        start_method: "exec" starts fresh interpreters. "fork" copies this process, and so can
            pass on objects that cannot be pickled.
        progress: Whether to show a bar on a terminal; by default, once a call has taken 2 s.
    """

    def __init__(
        self,
        agents: Any,
        envs: Any,
        *,
        worker_factory: WorkerFactory | None = None,
        max_episode_length: int | None = None,
        seed: int | None = None,
        n_workers: int | None = None,
        n_envs: int | None = None,
        worker_class: Callable[..., Any] | None = None,
        worker_args: Mapping[str, Any] | None = None,
        max_restarts: int = 3,
        on_error: Literal["raise", "restart"] = "raise",
        step_timeout: float | None = None,
        quota: Literal["fixed", "balanced"] = "fixed",
        observation_filter: MeanStdFilter | dict[Any, MeanStdFilter] | None = None,
        check_finite: bool = False,
        max_batch_bytes: int | None = None,
        threads_per_worker: int = 1,
        start_method: Literal["exec", "fork"] = "exec",
        progress: bool | None = None,
    ) -> None:
        factory = _choose_factory(
            worker_factory,
            max_episode_length=max_episode_length,
            seed=seed,
            n_workers=n_workers,
            n_envs=n_envs,
            worker_class=worker_class,
            worker_args=worker_args,
        )
        options = Options(
            max_restarts,
            on_error,
            step_timeout,
            quota,
            check_finite,
            max_batch_bytes,
            threads_per_worker,
            start_method,
            progress,
        )
        filters = _initial_filters(observation_filter)
        backend, pool = self._make_backend(options), SegmentPool()
        freezer = Freezer(factory, pool)
        changes = freezer.initial(
            agents, envs, inherit=backend.inherits, shared=not backend.parallel
        )
        frozen = freezer.payload(
            factory, "the worker class or its arguments", inherit=backend.inherits
        )
        ledger = (
            DesiredState((WorkerState(),) * factory.n_workers).after(changes)._replace(version=0)
        )
        self._assemble(factory, frozen, options, backend, pool, ledger, factory.seed)
        self._coordinator.set_filters(filters)
        self._start()

    @classmethod
    def from_worker_factory(cls, worker_factory: WorkerFactory, agents: Any, envs: Any) -> Self:
        """The same as ``cls(agents, envs, worker_factory=worker_factory)``."""
        return cls(agents, envs, worker_factory=worker_factory)

    def _make_backend(self, options: Options) -> Backend:
        raise TypeError("Sampler is a base class. Use MultiprocessingSampler or LocalSampler.")

    def _assemble(
        self,
        factory: WorkerFactory,
        frozen_factory: Payload,
        options: Options,
        backend: Backend,
        pool: SegmentPool,
        ledger: DesiredState,
        stream_seed: int,
    ) -> None:
        self._seed = factory.seed
        self._frozen_factory = frozen_factory
        self._options = options
        self._freezer = Freezer(factory, pool)
        self._supervisor = Supervisor(backend, options, frozen_factory, ledger, stream_seed)
        self._coordinator = Coordinator(
            self._supervisor, pool, options, knows_agents=self._freezer.knows_agents
        )
        self._turns = CallQueue()
        self._submitted_version = 0
        self._finalizer = weakref.finalize(self, _close, self._coordinator, self._turns)

    def _start(self) -> None:
        try:
            self._coordinator.start()
        except BaseException:
            self.close()
            raise

    def obtain_samples(
        self,
        itr: Any = None,
        num_samples: int | None = None,
        agent_update: Any = None,
        env_update: Any = None,
    ) -> Any:
        """Collect at least ``num_samples`` steps.

        Args:
            itr: Ignored; it is there for code written against garage.
            num_samples: The fewest steps to return.
            agent_update: Parameters (a dict, tuple or array), a new policy, None for no change,
                or a list with one of those for each worker.
            env_update: Anything that ``envs`` can be, with None for no change.
        """
        if num_samples is None:
            raise TypeError("obtain_samples needs num_samples, as its second argument or by name.")
        count = whole_number("num_samples", num_samples)
        return self._obtain(self._coordinator.samples, agent_update, env_update, count)

    def obtain_exact_episodes(
        self, n_eps_per_worker: int, agent_update: Any = None, env_update: Any = None
    ) -> Any:
        """Collect exactly that many whole episodes from each worker, in worker order."""
        count = whole_number("n_eps_per_worker", n_eps_per_worker)
        return self._obtain(self._coordinator.exact_episodes, agent_update, env_update, count)

    def obtain_episodes(
        self,
        n_episodes: int,
        agent_update: Any = None,
        env_update: Any = None,
        *,
        seed: int | None = None,
        first: int = 0,
    ) -> Any:
        """Collect exactly that many whole episodes; entry k is seeded from ``(seed, first + k)``.

        With one env per worker, the episodes do not depend on the number of workers. Without
        ``seed``, each call takes a new one from the sampler's.
        """
        count = whole_number("n_episodes", n_episodes)
        seed = None if seed is None else whole_number("seed", seed, 0)
        args = count, seed, whole_number("first", first, 0)
        return self._obtain(self._coordinator.episodes, agent_update, env_update, *args)

    def submit(
        self, num_samples: int, agent_update: Any = None, env_update: Any = None
    ) -> "Future[Any]":
        """Start ``obtain_samples`` with the updates as they are now, and return without waiting.

        Requests run in order, and other calls wait for them. ``LocalSampler`` has no background,
        so it returns a future that is already done.
        """
        count, coordinator = whole_number("num_samples", num_samples), self._coordinator
        with self._turns:
            changes, meter = self._freeze(agent_update, env_update)
            self._submitted_version = self.agent_version + (changes.agents is not None)
            return self._turns.submit(
                lambda: self._coordinator.samples(changes, meter, count),
                background=coordinator.supervisor.backend.parallel,
            )

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every env. Results are in (worker, env) order.

        A rebuilt worker does not repeat these calls. Use an ``EnvUpdate`` for a lasting change.
        """
        if not isinstance(name, str):
            raise TypeError(f"The name to call must be a string, not {name!r}.")
        if name in ("step", "reset", "close"):
            raise ValueError(f"call({name!r}) would corrupt the episodes that workers record.")
        with self._turns:
            self._supervisor.check_open()
            request = self._freezer.payload((name, args, kwargs), "the arguments")
            return self._turns.run(lambda: self._coordinator.call(request))

    def _obtain(
        self, method: Callable[..., Any], agent_update: Any, env_update: Any, *args: Any
    ) -> Any:
        with self._turns:
            changes, meter = self._freeze(agent_update, env_update)
            return self._turns.run(lambda: method(changes, meter, *args))

    def _freeze(self, agent_update: Any, env_update: Any) -> tuple[Changes, Meter]:
        self._supervisor.check_open()
        meter, pool, started = Meter(), self._coordinator.pool, perf_counter()
        allocated, in_process = pool.allocated, not self._supervisor.backend.parallel
        changes = self._freezer.changes(agent_update, env_update, inherit=in_process, shared=True)
        meter.allocated = pool.allocated - allocated
        meter.serialising = perf_counter() - started
        return changes, meter

    def close(self) -> None:
        """Stop the workers. Takes a few seconds at most, and may be repeated."""
        self._finalizer()

    def shutdown_worker(self) -> None:
        """The same as ``close``."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def total_env_steps(self) -> int:
        """The steps in all batches so far."""
        return self._coordinator.total_env_steps

    @property
    def agent_version(self) -> int:
        """0 for the first agent, plus one for each update, including those only submitted."""
        return self._submitted_version if self._turns.busy else self._supervisor.ledger.version

    @property
    def restarts(self) -> int:
        """How many times a worker has been rebuilt."""
        return self._supervisor.restarts

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        supervisor = self._supervisor
        return [None if supervisor.closed else post.pid for post in supervisor.posts]

    @property
    def seed(self) -> int:
        """The seed that was given, or the one that was drawn instead."""
        return self._seed

    @property
    def env_spec(self) -> EnvSpec:
        """The spaces of the first env, and the longest episode that any env allows."""
        return self._coordinator.gatherer.spec

    @property
    def observation_filter(self) -> Any:
        """The filter that the next call will use; for multi-agent envs, a dict by policy id.

        Assign another sampler's to evaluate with its statistics.
        """
        filters = self._coordinator.filters
        if filters is not None and self._coordinator.gatherer.multi_agent:
            return dict(filters.by_policy)
        return filters and filters.common

    @observation_filter.setter
    def observation_filter(self, value: Any) -> None:
        with self._turns:
            self._turns.run(lambda: self._coordinator.replace_filters(value))

    @property
    def stats(self) -> SamplerStats:
        """Where the time of the last batch went."""
        return self._coordinator.meter.stats()

    def __getstate__(self) -> dict[str, Any]:
        with self._turns:
            return self._turns.run(
                lambda: saving.save(self._coordinator, self._frozen_factory, self._options)
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        pool = SegmentPool()
        frozen, options, ledger = saving.read(state, pool)
        backend = self._make_backend(options)
        self._assemble(frozen.load(), frozen, options, backend, pool, ledger, state["stream_seed"])
        saving.restore_counters(state, self._coordinator)
        self._start()


def _choose_factory(factory: WorkerFactory | None, **arguments: Any) -> WorkerFactory:
    if factory is None:
        return WorkerFactory(**arguments)
    if not isinstance(factory, WorkerFactory):
        raise TypeError(f"worker_factory must be a WorkerFactory, not {factory!r}.")
    if both := [name for name, value in arguments.items() if value is not None]:
        raise TypeError(f"Give {', '.join(both)} to the WorkerFactory, not to the sampler too.")
    return factory


def _initial_filters(given: Any) -> Filters | None:
    if given is None or isinstance(given, MeanStdFilter):
        return None if given is None else Filters(given, {})
    if not isinstance(given, dict) or not given:
        raise TypeError(f"observation_filter must be a MeanStdFilter, not {given!r}.")
    first = next(iter(given.values()))
    for own in given.values():
        check_replacement(first, own)
    return Filters(emptied(first), dict(given))


def _close(coordinator: Coordinator, turns: CallQueue) -> None:
    if os.getpid() != turns.pid:  # a forked child's exit must not stop its parent's workers
        return
    supervisor = coordinator.supervisor
    supervisor.closed = True
    supervisor.cancel()
    supervisor.backend.interrupt()
    turns.finally_do(coordinator.close)
