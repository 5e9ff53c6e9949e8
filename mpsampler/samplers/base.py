"""The interface that all samplers share."""

import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Literal, Self

from mpsampler.data.arguments import whole_number
from mpsampler.data.multi_agent import BatchT
from mpsampler.data.spec import EnvSpec
from mpsampler.ipc.process.keeper import CLOSE_SECONDS
from mpsampler.policies.filters import MeanStdFilter
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.call_log import EnvCall
from mpsampler.pool.options import Options
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.stats import SamplerStats
from mpsampler.samplers import arguments, saving
from mpsampler.samplers.call_queue import CallQueue
from mpsampler.samplers.collect import Collector
from mpsampler.samplers.freezing import Freezer
from mpsampler.samplers.requests import Requests, keep_parameters
from mpsampler.samplers.stream import Dispatcher, Stream
from mpsampler.workers.factory import WorkerFactory


class Sampler(Generic[BatchT]):
    """Collects batches of experience from workers. Use one of its subclasses.

    The constructor returns once every worker has built its envs. Workers get copies of
    ``agents`` and ``envs`` as they are now; later changes reach them only through updates.
    A batch is an ``EpisodeBatch``, or for PettingZoo envs a ``MultiAgentBatch``. To tell a type
    checker of the latter, write ``MultiprocessingSampler[MultiAgentBatch](...)``.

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
        inference: With "parent", ``agents`` itself chooses the actions, in this process and on
            whatever device it is, and workers hold only envs.
        reset_options: Passed as ``options`` to every reset.
        reseed_generators: Whether to look for the random generators inside envs and policies,
            and give each copy of one a stream of its own.
        close_timeout: Seconds that each env has to close before its worker is killed.
        concurrent_envs: Whether a worker's envs wait side by side, on threads or an event loop.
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
        inference: Literal["workers", "parent"] = "workers",
        reset_options: Mapping[str, Any] | None = None,
        reseed_generators: bool = True,
        close_timeout: float = CLOSE_SECONDS,
        concurrent_envs: bool = False,
    ) -> None:
        factory = arguments.choose_factory(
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
            inference,
            reseed_generators,
            close_timeout,
            concurrent_envs,
        )
        filters = arguments.initial_filters(observation_filter)
        pool, freezer = arguments.new_pool(
            agents, envs, factory, options, self._make_backend(options)
        )
        pool.settings = None, freezer.reset_options(reset_options)
        self._attach(pool, freezer, factory.seed)
        self._collector.set_filters(filters)
        self._start()

    @classmethod
    def from_worker_factory(cls, worker_factory: WorkerFactory, agents: Any, envs: Any) -> Self:
        """The same as ``cls(agents, envs, worker_factory=worker_factory)``."""
        return cls(agents, envs, worker_factory=worker_factory)

    def _make_backend(self, options: Options) -> Backend:
        raise TypeError("Sampler is a base class. Use MultiprocessingSampler or LocalSampler.")

    def _attach(self, pool: WorkerPool, freezer: Freezer, seed: int) -> None:
        self._pool, self._freezer, self._seed = pool, freezer, seed
        self._collector = Collector(pool, knows_agents=freezer.knows_agents)
        self._calls = CallQueue(pool.lock)
        self._requests = Requests(self._collector, freezer, self._calls)
        self._finalizer = weakref.finalize(self, pool.close, self._calls.stop_stream)

    def _start(self) -> None:
        try:
            self._collector.start()
        except BaseException:
            self.close()
            raise

    def obtain_samples(
        self,
        itr: Any = None,
        num_samples: int | None = None,
        agent_update: Any = None,
        env_update: Any = None,
    ) -> BatchT:
        """Collect at least ``num_samples`` steps.

        Args:
            itr: Ignored; it is there for code written against garage.
            num_samples: The fewest steps to return.
            agent_update: Parameters (a dict, tuple or array), a new policy, None for no change,
                or a list with one of those for each worker. For a ``PolicyMap``, a dict by
                policy id of parameters, or of policies to add or replace.
            env_update: Anything that ``envs`` can be, with None for no change.
        """
        if num_samples is None:
            raise TypeError("obtain_samples needs num_samples, as its second argument or by name.")
        count = whole_number("num_samples", num_samples)
        with self._calls, self._calls.in_order():
            request = self._requests.make(agent_update, env_update)
            collection = self._collector.samples(request, count)
        batch: BatchT = self._collector.commit(collection)
        return batch

    def obtain_exact_episodes(
        self, n_eps_per_worker: int, agent_update: Any = None, env_update: Any = None
    ) -> BatchT:
        """Collect exactly that many whole episodes from each worker, in worker order."""
        count = whole_number("n_eps_per_worker", n_eps_per_worker)
        with self._calls, self._calls.in_order():
            self._collector.check_none_retired()
            request = self._requests.make(agent_update, env_update)
            collection = self._collector.exact_episodes(request, count)
        batch: BatchT = self._collector.commit(collection)
        return batch

    def obtain_episodes(
        self,
        n_episodes: int,
        agent_update: Any = None,
        env_update: Any = None,
        *,
        seed: int | None = None,
        first: int = 0,
        reset_seeds: Sequence[int] | None = None,
        reset_options: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
        parameters: Collection[Any] | None = None,
        errors: Literal["raise", "skip"] = "raise",
        update_filter: bool = False,
    ) -> BatchT:
        """Collect exactly that many whole episodes; entry k is seeded from ``(seed, first + k)``.

        With one env per worker, the episodes do not depend on the number of workers.

        Args:
            seed: By default each call takes a new one from the sampler's.
            reset_seeds: One for each episode, which starts with ``env.reset(seed=...)`` of exactly
                that number. Without ``seed``, the policy's noise follows from it too. Repeats of a
                number in one call get other noise, unless there are ``parameters`` to compare.
            reset_options: In place of the sampler's ``reset_options``: one dict for all the
                episodes, or a list with one for each.
            parameters: One set, or a policy, for each episode alone; None for the sampler's own.
                Each worker takes the next episode when it is free. See :doc:`/tasks`.
            errors: With "skip", an episode that fails is left out, and is in ``batch.failures``.
            update_filter: Whether the observation filter learns from these episodes.
        """
        count = whole_number("n_episodes", n_episodes)
        seed = None if seed is None else whole_number("seed", seed, 0)
        first = whole_number("first", first, 0)
        with self._calls, self._calls.in_order():
            self._collector.check_episodes(count)
            tasks = arguments.task_list(
                count, reset_seeds, reset_options, parameters, errors, self._requests
            )
            request = self._requests.make(agent_update, env_update)
            collection = self._collector.episodes(request, tasks, seed, first)
        if not update_filter:
            collection = collection._replace(statistics=())
        batch: BatchT = self._collector.commit(collection)
        return batch

    def submit(
        self, num_samples: int, agent_update: Any = None, env_update: Any = None
    ) -> "Future[BatchT]":
        """Start ``obtain_samples`` with the updates as they are now, and return without waiting.

        Requests run in order, and other calls wait for them. A future cannot be cancelled.
        ``LocalSampler`` has no background, so it returns a future that is already done.
        """
        count = whole_number("num_samples", num_samples)
        with self._calls:
            if self._pool.options.inference == "parent" and env_update is None:
                # In the background it would be too late to give the policy its weights back.
                self._collector.form.check_size(self._pool.max_batch_bytes, count)
            request = self._requests.submit(agent_update, env_update)
            return self._calls.submit(
                lambda: self._collector.commit(self._collector.samples(request, count)),
                background=self._pool.backend.parallel,
            )

    def stream(
        self, num_samples: int, agent_update: Any = None, max_pending: int = 2
    ) -> Stream[BatchT]:
        """Have every worker collect batch after batch, and read whichever is ready.

        Other calls are refused until the stream has ended. The order of the workers' batches is
        not reproducible, except on ``LocalSampler``, whose workers take turns as batches are read.

        Args:
            num_samples: The fewest steps in a batch, which comes from one worker.
            agent_update: As for ``obtain_samples``.
            max_pending: A worker pauses when this many of its batches are unread.
        """
        count = whole_number("num_samples", num_samples)
        max_pending = whole_number("max_pending", max_pending)
        dispatcher = None
        try:
            with self._calls:
                with self._calls.in_order():
                    request = self._requests.make(agent_update, None, background=True)
                    self._collector.transaction(request, may_retire=True)
                    dispatcher = Dispatcher(self._collector, count, max_pending)
                    keep_parameters(request)
                self._calls.open_stream(dispatcher, background=self._pool.backend.parallel)
            return Stream(dispatcher, self._requests.update_stream)
        except BaseException:
            if dispatcher is not None:  # the caller has no stream to close
                dispatcher.stop()
            raise

    def add_policy(self, policy_id: Hashable, policy: object) -> None:
        """Put the agent update ``{policy_id: policy}`` in force, even while a stream is open."""
        self._requests.add_policy(policy_id, policy)

    def remove_policy(self, policy_id: Hashable) -> None:
        """Take a policy and its filter out of the ``PolicyMap``, even while a stream is open.

        Running episodes finish with it. It counts as an update in ``agent_version``.
        """
        self._requests.remove_policy(policy_id)

    def call(self, name: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method, or read an attribute, of every env. Results are in (worker, env) order.

        In place of a name it takes a function, which is called as ``function(env, *args)``.

        A call that changes an env is made again in the env that replaces it after a failure. A
        worker finds out which calls do by comparing its envs before and after, until it knows that
        kind of call. A method that has returned values and changed nothing is then taken to only
        read, as ``render`` and ``action_masks`` always are. Three kinds of change cannot be
        repeated, and the call that meets the new envs then raises ``WorkerError``, once:

        - A call that raised after it had changed some envs.
        - A call that returned nothing, on an env with parts that Python cannot see into, such as a
          C++ simulator. Make such a change with ``set_attr`` or an env update instead.
        - Changes that add up to more than 64 MB for a worker, with 1 KB counted for each call.
          An env update that such a call has seen counts too, once a later one has replaced it.
        """
        if not (isinstance(name, str) or callable(name)):
            raise TypeError(f"The name to call must be a string, not {name!r}.")
        if name in ("step", "reset", "close"):
            raise ValueError(f"call({name!r}) would corrupt the episodes that workers record.")
        return self._call((name, args, kwargs), name if isinstance(name, str) else "")

    def _call(
        self, request: tuple[Any, ...], name: str, *, reads: bool = False, sets: bool = False
    ) -> list[Any]:
        """A call that ``sets`` something in all envs makes earlier ones of its name needless."""
        with self._calls, self._calls.in_order():
            self._pool.check_open()
            payload = self._freezer.payload(request, "the arguments")
            return self._collector.call(
                EnvCall(payload, name, reads, frozenset({0}) if sets else None)
            )

    def close(self) -> None:
        """Close the envs and stop the workers. It works from any thread, and may be repeated.

        A worker then waits for its threads, runs its ``atexit`` functions and flushes its files. A
        Ray actor does not wait for threads, and does none of this unless the sampler is closed.

        Each env has ``close_timeout`` seconds, and the exit as long again. A worker that takes
        longer is killed, with a warning. So is one that has not begun to close after 3 s, or after
        a tenth of ``close_timeout`` if that is more.
        """
        self._pool.close(self._calls.stop_stream)
        self._finalizer.detach()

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
        return self._collector.total_env_steps

    @property
    def agent_version(self) -> int:
        """0 for the first agent, plus one for each update, including those only submitted."""
        return self._requests.expected.version

    @property
    def restarts(self) -> int:
        """How many times a worker has been rebuilt."""
        return self._pool.failures.restarts

    @property
    def worker_pids(self) -> list[int | None]:
        """Each worker's process id, or None while it is not running."""
        return self._pool.pids

    @property
    def seed(self) -> int:
        """The seed that was given, or the one that was drawn instead."""
        return self._seed

    @property
    def env_spec(self) -> EnvSpec:
        """The spaces of the first env, and the longest episode that any env allows.

        An update through a stream shows here with the first batch after an env has taken it.
        """
        return self._collector.form.spec

    @property
    def reset_options(self) -> dict[str, Any] | None:
        """A copy of what every reset is given as ``options``.

        Assigning abandons no episode, and rebuilt workers get the new options too.
        """
        options = self._pool.settings[1]
        return options.load() if options else None

    @reset_options.setter
    def reset_options(self, options: Mapping[str, Any] | None) -> None:
        with self._calls, self._calls.in_order():
            if options is not None:
                self._collector.form.check_resets("reset_options")
            self._pool.settings = self._pool.settings[0], self._freezer.reset_options(options)

    @property
    def observation_filter(self) -> Any:
        """The filter that the next call will use; for multi-agent envs, a dict by policy id.

        Assign another sampler's to evaluate with its statistics. That works in a stream too.
        """
        return self._collector.shown(self._collector.filters)

    @observation_filter.setter
    def observation_filter(self, value: Any) -> None:
        if self._calls.is_streaming:
            self._replace_filters(value)
            return
        with self._calls, self._calls.in_order():
            self._replace_filters(value)

    def _replace_filters(self, value: Any) -> None:
        old, multi_agent = self._collector.filters, self._collector.form.multi_agent
        self._collector.set_filters(arguments.replaced_filters(old, value, multi_agent))

    @property
    def stats(self) -> SamplerStats:
        """Where the time of the last batch went."""
        return self._collector.meter.stats()

    def __getstate__(self) -> dict[str, Any]:
        with self._calls, self._calls.in_order():
            return saving.save(self._collector)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._attach(*saving.load_pool(saved, self._make_backend))
        saving.restore_counters(saved, self._collector)
        self._start()
