"""One call of a sampler from start to end: take the updates, plan, gather, keep the counters."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple, Self

from mpsampler.data.fields import DataError
from mpsampler.data.multi_agent import AnyBatch, env_steps_of, join_rounds
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.policies.filters import MeanStdFilter, merged
from mpsampler.pool.barrier import Barrier
from mpsampler.pool.call_log import EnvCall
from mpsampler.pool.context import Filters
from mpsampler.pool.curriculum import Curriculum
from mpsampler.pool.desired_state import Changes
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.protocol import Describe
from mpsampler.pool.stats import Meter
from mpsampler.samplers import planning
from mpsampler.samplers.gathering import (
    LEAST_EPISODE_BYTES,
    Assignment,
    BatchFormat,
    Gathering,
    check_bytes,
)
from mpsampler.samplers.parent_inference import InferenceServer
from mpsampler.samplers.progress import Progress
from mpsampler.samplers.tasks import HandOut, TaskList, check_can_lend_agents
from mpsampler.seeding.generators import derive

_NOBODY: frozenset[int] = frozenset()


class Request(NamedTuple):
    """A call's updates as they were when it was made, and the meter that times it."""

    changes: Changes
    meter: Meter


class Collection(NamedTuple):
    """A batch that the caller does not have yet, and what its workers' filters saw."""

    batch: AnyBatch
    statistics: Sequence[dict[Any, Any]]


class Collector:
    """Runs calls one at a time. Its caller sees to that.

    Each runs inside ``with self.transaction(request)``. Nothing that it collects counts until
    ``commit``, so after an exception the episodes that it advanced are abandoned.
    """

    def __init__(self, pool: WorkerPool, *, knows_agents: bool) -> None:
        self.pool = pool
        self.planner = planning.WholeEpisodePlanner()
        self.filters: Filters | None = None
        self.total_env_steps = self.calls = 0
        self.meter = Meter()
        #: The workers whose running episodes have steps that the caller never got.
        self.stale = _NOBODY
        self.everybody = frozenset(pool.available)
        self.server = InferenceServer(pool) if pool.options.inference == "parent" else None
        self._knows_agents = knows_agents
        self._dropped: dict[object, MeanStdFilter] = {}  # the filters of lately removed policies
        self._balanced = pool.options.quota == "balanced" and pool.backend.parallel
        self._form: BatchFormat | None = None
        self._form_serial = -1  # the ``envs_serial`` of the state that it describes
        self._form_before: BatchFormat | None = None
        self._fragments: tuple[object, Assignment] | None = None

    @property
    def form(self) -> BatchFormat:
        assert self._form is not None  # the workers have described their envs
        return self._form

    def start(self) -> None:
        """Have the workers build their envs."""
        with self.transaction(Request(Changes(), Meter()), may_retire=True, needs_agent=False):
            pass

    def samples(self, request: Request, num_samples: int) -> Collection:
        with self.transaction(request, may_retire=True):
            stale, missing, rounds = self.stale, num_samples, []
            while missing > 0:  # more than once only if a worker was retired on the way
                assignment = self._assign_samples(missing, stale)
                collection = self._gather(partial(Gathering, self.pool, assignment), missing)
                if collection is not None:
                    rounds.append(collection)
                    stale, missing = _NOBODY, missing - env_steps_of(collection.batch)
            collection = rounds[0] if len(rounds) == 1 else _joined(rounds)
            if not self.form.fragment_multiple:
                self.planner.learn(collection.batch.lengths)
        return collection

    def check_none_retired(self) -> None:
        for worker in sorted(self.pool.failures.retired):
            message = f"worker {worker} is retired, so it cannot give its exact episodes."
            raise WorkerError(message, worker)

    def exact_episodes(self, request: Request, n_per_worker: int) -> Collection:
        with self.transaction(request):
            count = n_per_worker * len(self.pool.available)
            self.form.check_size(self.pool.max_batch_bytes, count, count)
            plan = self.planner.plan_exact(self.n_envs(), n_per_worker)
            assignment = Assignment.of_plan(plan, self.form, self.stale, self.pool.max_batch_bytes)
            collection = self._gather(partial(Gathering, self.pool, assignment))
        assert collection is not None
        return collection

    def check_episodes(self, count: int) -> None:
        """Refuse a number of episodes that no env's would fit, before any is planned."""
        check_bytes(self.pool.max_batch_bytes, count, count * LEAST_EPISODE_BYTES)

    def episodes(
        self, request: Request, tasks: TaskList, seed: int | None, first: int
    ) -> Collection:
        """``tasks`` has as ``seeds`` only those that the caller has given for the resets."""
        with self.transaction(request):
            pool, form = self.pool, self.form
            form.check_size(pool.max_batch_bytes, tasks.n, tasks.n)
            if form.lockstep and (seed is not None or tasks.resets or not tasks.candidates):
                raise ValueError(
                    "obtain_episodes seeds each episode, which a vector env does not allow. "
                    "Use obtain_exact_episodes, or ordinary envs."
                )
            if tasks.resets:
                form.check_resets("reset_seeds or reset_options")
            if not form.lockstep and (seed is not None or not tasks.seeds):
                root = derive(pool.seed, "call", self.calls) if seed is None else seed
                tasks = tasks._replace(seeds=planning.episode_seeds(root, first, tasks.n))
            elif tasks.candidates is None:  # candidates are best compared on the same noise
                tasks = tasks._replace(seeds=planning.without_repeats(tasks.seeds))
            queues = self._plan_tasks(tasks)
            in_waves = self.server is not None and not self._balanced
            start = partial(HandOut, pool, form, tasks, queues, self.stale, in_waves=in_waves)
            collection = self._gather(start, seed=next(iter(tasks.seeds), None))
        assert collection is not None
        return collection

    def _plan_tasks(self, tasks: TaskList) -> planning.Queues:
        """Jobs are bound to workers wherever it is known to matter who plays an episode.

        It also matters to envs that remember earlier episodes, which cannot be known. So jobs are
        free only if the caller has given parameters, or has given up repeatable runs.
        """
        pool, form, n_envs = self.pool, self.form, self.n_envs()
        are_alike = len(set(n_envs.values())) == 1 and not (
            form.lockstep or form.unsaved or pool.versions.current.holds_different_tasks()
        )
        if tasks.candidates is not None:
            check_can_lend_agents(pool)
            return planning.plan_candidates(n_envs, tasks.candidates.given, anywhere=are_alike)
        anywhere = are_alike and self._balanced
        return planning.plan_episodes(n_envs, tasks.n, anywhere=anywhere, one_each=tasks.skips)

    def call(self, call: EnvCall) -> list[Any]:
        pool = self.pool
        with self.transaction(Request(Changes(), Meter()), needs_agent=False):
            barrier = Barrier(pool, pool.available, lambda worker: pool.call(worker, call))
            barrier.wait()
        return barrier.values()

    def try_updates(self) -> None:
        """Have the workers take updates that none has worked under. Raises only if one is bad."""
        pool, state = self.pool, self.pool.versions.current
        if pool.closed or state is pool.versions.accepted:
            return
        try:
            with self.transaction(Request(Changes(), Meter()), needs_agent=False):
                Barrier(pool, pool.available, lambda worker: pool.send(worker, Describe())).wait()
        except WorkerError:
            if pool.versions.current.workers != state.workers:
                raise

    def commit(self, *collections: Collection, stale: frozenset[int] = _NOBODY) -> Any:
        """Count batches, and return the last. An interrupt finds all of this done or none."""
        pool, meter, count = self.pool, self.pool.backend.meter, len(collections)
        steps, filters, settings = 0, self.filters, pool.settings
        statistics: list[dict[Any, Any]] = []
        for batch, seen in collections:
            steps += env_steps_of(batch)
            statistics += seen
        if filters is not None and statistics:
            filters = self._updated_filters(filters, statistics)
            settings = self._frozen(filters), settings[1]
        meter.steps += steps
        meter.workers = len(pool.available)
        meter.allocated_by_now, meter.wall = pool.segments.allocated, perf_counter() - meter.started
        self.filters, pool.settings, self.meter, self.stale = filters, settings, meter, stale
        self.total_env_steps += steps
        self.calls += count
        return batch

    def n_envs(self) -> dict[int, int]:
        return {worker: self.form.n_envs[worker] for worker in self.pool.available}

    def _assign_samples(self, num_samples: int, stale: frozenset[int]) -> Assignment:
        pool, form = self.pool, self.form
        key = num_samples, stale, form, pool.available
        if self._fragments is not None and self._fragments[0] == key:
            return self._fragments[1]
        plan = self.plan_samples(self.n_envs(), num_samples, self.planner, self._balanced)
        assignment = Assignment.of_plan(plan, form, stale, pool.max_batch_bytes)
        self._fragments = (key, assignment) if form.fragment_multiple else None
        return assignment

    def plan_samples(
        self,
        n_envs: planning.EnvCounts,
        num_samples: int,
        planner: planning.WholeEpisodePlanner,
        balanced: bool,
    ) -> planning.Plan:
        form, most = self.form, self.pool.max_batch_bytes
        form.check_size(most, num_samples)
        if multiple := form.fragment_multiple:
            plan = planning.plan_fragments(n_envs, num_samples, multiple, balanced=balanced)
            form.check_size(most, plan.least_steps)
            return plan
        limit, use_all = (
            form.spec.max_episode_length,
            self.pool.versions.current.holds_different_tasks(),
        )
        return planner.plan_steps(n_envs, num_samples, limit, use_all=use_all, balanced=balanced)

    def _gather(
        self,
        start: Callable[[], Gathering | HandOut],
        steps: int | None = None,
        seed: int | None = None,
    ) -> Collection | None:
        """Start the jobs, and wait until all are done. ``seed`` is for a policy in the parent."""
        pool, progress = self.pool, Progress(self.pool.options.progress, steps)
        poll, callers_noise = pool.poll, None
        self.stale = self.everybody
        try:
            if self.server is not None:
                poll = self.server.serving(self.form, any_order=self._balanced)
                callers_noise = self.server.seed_policy(seed)
            gathering = start()
            pool.backend.on_progress = lambda: progress.show(gathering.steps_so_far())
            while not gathering.done:
                results = poll()
                for worker, result in results:
                    gathering.take(worker, result)
                if not results or type(gathering) is HandOut:
                    progress.show(gathering.steps_so_far())
        finally:
            pool.backend.on_progress = None
            progress.close()
            if callers_noise is not None:
                callers_noise.restore()
        batch = gathering.batch()
        if batch is None:
            return None
        return Collection(batch, gathering.statistics() if self.filters else ())

    def _frozen(self, filters: Filters | None) -> Payload | None:
        return None if filters is None else freeze(filters, "the filter", self.pool.segments)

    def set_filters(self, filters: Filters | None) -> None:
        settings = self._frozen(filters), self.pool.settings[1]
        self.filters, self.pool.settings = filters, settings

    def drop_filter(self, policy_id: Hashable) -> None:
        """For a policy that has been removed. The filter comes back if that is undone."""
        if self.filters is not None and policy_id in self.filters.by_policy:
            kept, is_gone = dict(self.filters.by_policy), self.pool.versions.accepted.lacks_policy
            self._dropped = {key: own for key, own in self._dropped.items() if not is_gone(key)}
            self._dropped[policy_id] = kept.pop(policy_id)
            self.set_filters(self.filters._replace(by_policy=kept))

    def _restore_filters(self) -> None:
        is_gone = self.pool.versions.current.lacks_policy
        back = {key: own for key, own in self._dropped.items() if not is_gone(key)}
        if back and self.filters is not None:
            self.set_filters(self.filters._replace(by_policy=back | self.filters.by_policy))

    def shown(self, filters: Filters | None) -> Any:
        """Filters as the caller sees them."""
        if filters is not None and self.form.multi_agent:
            return dict(filters.by_policy)
        return filters and filters.common

    def _updated_filters(self, filters: Filters, statistics: Sequence[dict[Any, Any]]) -> Filters:
        common, by_policy = filters.common, dict(filters.by_policy)
        try:
            for key in dict.fromkeys(key for seen in statistics for key in seen):
                own = [seen[key] for seen in statistics if key in seen]
                if not self.form.multi_agent:
                    common = merged(common, own)
                elif key in by_policy or not self.pool.versions.current.lacks_policy(key):
                    by_policy[key] = merged(by_policy.get(key, filters.common), own)
        except DataError as error:
            raise SamplerError(str(error)) from None
        return Filters(common, by_policy)

    def transaction(
        self, request: Request, *, may_retire: bool = False, needs_agent: bool = True
    ) -> Self:
        """Put a request's updates in force. They are undone if they, or the request, are bad."""
        pool, (changes, meter) = self.pool, request
        meter.started = perf_counter() - meter.serialising
        if without_agent := pool.begin(may_retire=may_retire):
            self.stale = self.stale.union(without_agent)
        pool.backend.meter, self._form_before = meter, self._form
        if changes.envs is not None and pool.curriculum is not None:
            pool.curriculum.is_open = False
        pool.versions.propose(pool.versions.current.after(changes))
        try:
            if self._knows_agents and needs_agent:
                pool.versions.current.check_agents()
            if self._form_serial != pool.versions.current.envs_serial:
                self._describe()
        except BaseException as error:
            self.fail(error)
            raise
        return self

    def update(self, changes: Changes) -> None:
        """Put updates in force outside a call. Those of envs come only from a stream."""
        pool = self.pool
        state = pool.versions.current.after(changes)
        if self._knows_agents:
            state.check_agents()
        if changes.envs is not None:
            if pool.curriculum is None or not pool.curriculum.is_open:
                pool.curriculum = Curriculum(pool.versions.current)
            pool.curriculum.latest = max(own.holdings()[2] for own in state.workers)
        pool.versions.propose(state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.pool.end()
        else:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        """Stop the workers, and undo the latest updates if they are to blame."""
        self.pool.cancel()
        versions, failed = self.pool.versions, self.pool.versions.current
        versions.undo_if_to_blame(error, envs_are_checked=self._form_serial == failed.envs_serial)
        if versions.current is not failed:
            self._restore_filters()
        curriculum = self.pool.curriculum
        if curriculum and isinstance(error, WorkerError) and curriculum.undo_if_to_blame(versions):
            error.add_note("The envs are now as they were before any update through a stream.")
        if not versions.current.has_same_envs(failed):
            if curriculum is not None:  # the state before it may be no longer in force
                curriculum.is_open = False
            self._form, self._form_serial = self._form_before, -1

    def _describe(self) -> None:
        """New envs may have new spaces, and the batch cannot be laid out before those are known."""
        pool, old = self.pool, self._form
        barrier = Barrier(pool, pool.available, lambda worker: pool.send(worker, Describe()))
        descriptions = barrier.results()
        form = BatchFormat(descriptions, shared=pool.backend.shares_memory)
        if self.filters and self.filters.by_policy and not form.multi_agent:
            raise TypeError("A dict of observation filters needs PettingZoo envs.")
        if self.server is not None and not form.built_in:
            raise TypeError('inference="parent" needs a built-in worker, or a subclass of one.')
        if pool.settings[1] is not None:
            form.check_resets("reset_options")
        if old is not None:
            form.n_envs = {**old.n_envs, **form.n_envs}
            if form.spec.max_episode_length != old.spec.max_episode_length:
                self.planner = planning.WholeEpisodePlanner(None, self.planner.turn)
        for worker, description in descriptions.items():
            pool.expect(worker, description.outline)
        pool.failures.unsaved = form.unsaved
        self._form, self._form_serial = form, pool.versions.current.envs_serial


def _joined(rounds: list[Collection]) -> Collection:
    batch = join_rounds([collection.batch for collection in rounds])
    return Collection(batch, [seen for collection in rounds for seen in collection.statistics])
