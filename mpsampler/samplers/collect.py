"""One call of a sampler from start to end: take the updates, plan, gather, keep the counters."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple, Self

from mpsampler.data.fields import DataError
from mpsampler.data.multi_agent import AnyBatch, env_steps_of, join_rounds
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc.memory.payload import Payload, freeze
from mpsampler.ipc.memory.progress_counters import DONE
from mpsampler.ipc.signals import raised_by_signal_handler
from mpsampler.policies.filters import merged
from mpsampler.pool.context import Filters
from mpsampler.pool.desired_state import Changes, DesiredState
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.protocol import Call, Describe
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
from mpsampler.seeding.generators import derive
from mpsampler.workers.quota import Reset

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
        #: The state before the current call's updates.
        self.before = pool.state
        #: The workers whose running episodes have steps that the caller never got.
        self.stale = _NOBODY
        self.everybody = frozenset(pool.available)
        self.server = InferenceServer(pool) if pool.options.inference == "parent" else None
        self._knows_agents = knows_agents
        self._balanced = pool.options.quota == "balanced" and pool.backend.parallel
        self._described = False
        self._form: BatchFormat | None = None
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
                collection = self._gather(self._assign_samples(missing, stale), missing)
                if collection is not None:
                    rounds.append(collection)
                    stale, missing = _NOBODY, missing - env_steps_of(collection.batch)
            collection = rounds[0] if len(rounds) == 1 else _joined(rounds)
            if not self.form.fragment_multiple:
                self.planner.learn(collection.batch.lengths)
        return collection

    def exact_episodes(self, request: Request, n_per_worker: int) -> Collection:
        for worker, record in enumerate(self.pool.records):
            if record.retired:
                message = f"worker {worker} is retired, so it cannot give its exact episodes."
                raise WorkerError(message, worker)
        with self.transaction(request):
            count = n_per_worker * len(self.pool.available)
            self.form.check_size(self.pool.max_batch_bytes, count, count)
            return self._gather_all(self.planner.plan_exact(self.n_envs(), n_per_worker))

    def check_episodes(self, count: int) -> None:
        """Refuse a number of episodes that no env's would fit, before any is planned."""
        check_bytes(self.pool.max_batch_bytes, count, count * LEAST_EPISODE_BYTES)

    def episodes(
        self, request: Request, count: int, seed: int | None, first: int, resets: Sequence[Reset]
    ) -> Collection:
        with self.transaction(request):
            if self.form.lockstep:
                raise ValueError(
                    "obtain_episodes seeds each episode, which a vector env does not allow. "
                    "Use obtain_exact_episodes, or ordinary envs."
                )
            self.form.check_size(self.pool.max_batch_bytes, count, count)
            if resets:
                self.form.check_resets("reset_seeds or reset_options")
            seeds: Sequence[int] = [own for own, _ in resets if own is not None]
            if seed is not None or len(seeds) < count:
                root = derive(self.pool.seed, "call", self.calls) if seed is None else seed
                seeds = planning.episode_seeds(root, first, count)
            plan = planning.plan_episodes(self.n_envs(), seeds, resets)
            return Collection(self._gather_all(plan).batch, ())  # evaluation teaches no filter

    def call(self, arguments: Payload) -> list[Any]:
        with self.transaction(Request(Changes(), Meter()), needs_agent=False):
            try:
                results = self.pool.run(Call(arguments))
            finally:
                for record in self.pool.records:
                    record.was_called = True
        return [item for own in results.values() for item in own]

    def commit(self, collection: Collection, stale: frozenset[int] = _NOBODY) -> Any:
        """Count a batch, and return it. An interrupt finds either all of this done or none."""
        batch, pool, meter = collection.batch, self.pool, self.pool.backend.meter
        steps, filters, settings = env_steps_of(batch), self.filters, pool.settings
        if filters is not None and collection.statistics:
            filters = self._updated_filters(filters, collection.statistics)
            settings = self._frozen(filters), settings[1]
        meter.steps += steps
        meter.workers = len(pool.available)
        meter.allocated_by_now, meter.wall = pool.segments.allocated, perf_counter() - meter.started
        self.filters, pool.settings, self.meter, self.stale = filters, settings, meter, stale
        self.total_env_steps += steps
        self.calls += 1
        return batch

    def n_envs(self) -> dict[int, int]:
        return {worker: self.form.n_envs[worker] for worker in self.pool.available}

    def _assign_samples(self, num_samples: int, stale: frozenset[int]) -> Assignment:
        pool, form = self.pool, self.form
        key = num_samples, stale, form, pool.available
        if self._fragments is not None and self._fragments[0] == key:
            return self._fragments[1]
        plan = self.plan_samples(self.n_envs(), num_samples, self.planner, self._balanced)
        assignment = Assignment(plan, form, stale, pool.max_batch_bytes)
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
        limit, use_all = form.spec.max_episode_length, self.pool.state.holds_different_tasks()
        return planner.plan_steps(n_envs, num_samples, limit, use_all=use_all, balanced=balanced)

    def _gather_all(self, plan: planning.Plan) -> Collection:
        assignment = Assignment(plan, self.form, self.stale, self.pool.max_batch_bytes)
        collection = self._gather(assignment, None)
        assert collection is not None
        return collection

    def _gather(self, assignment: Assignment, steps: int | None) -> Collection | None:
        """The barrier: wait until every worker has met its quota."""
        pool, progress = self.pool, Progress(self.pool.options.progress, steps)
        poll = pool.poll if self.server is None else self.server.serving(self.form, self._balanced)
        pool.backend.on_progress = lambda: progress.show(pool.counters.total(DONE))
        self.stale = self.everybody
        try:
            gathering = Gathering(pool, assignment)
            while not gathering.done:
                results = poll()
                for worker, result in results:
                    gathering.take(worker, result)
                if not results:
                    progress.show(pool.counters.total(DONE))
        finally:
            pool.backend.on_progress = None
            progress.close()
        batch = gathering.batch()
        if batch is None:
            return None
        return Collection(batch, gathering.statistics() if self.filters else ())

    def _frozen(self, filters: Filters | None) -> Payload | None:
        return None if filters is None else freeze(filters, "the filter", self.pool.segments)

    def set_filters(self, filters: Filters | None) -> None:
        settings = self._frozen(filters), self.pool.settings[1]
        self.filters, self.pool.settings = filters, settings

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
                if self.form.multi_agent:
                    by_policy[key] = merged(by_policy.get(key, filters.common), own)
                else:
                    common = merged(common, own)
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
        pool.backend.meter, self.before, self._form_before = meter, pool.state, self._form
        try:
            self.update(changes, needs_agent=needs_agent)
            if not self._described:
                self._describe()
        except BaseException as error:
            self.fail(error, self.before)
            raise
        return self

    def update(self, changes: Changes, *, needs_agent: bool = True) -> None:
        state = self.pool.state.after(changes)
        if self._knows_agents and needs_agent:
            state.check_agents()
        if changes.envs and any(own and own.effect != "attributes" for own in changes.envs):
            self._described = False
        self.pool.state = state

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.pool.end()
            self.before = self.pool.state  # or the old parameters would outlast the next update
        else:
            self.fail(error, self.before)

    def fail(self, error: BaseException, before: DesiredState) -> None:
        """Stop the workers, and undo the updates since ``before`` if they are to blame."""
        pool = self.pool
        pool.cancel()
        if isinstance(error, WorkerError) and (serial := pool.failed_update):
            # The bad update may be from an earlier call, which was interrupted.
            earlier = before.has(serial) and not pool.accepted.has(serial)
            if self._undo(pool.accepted if earlier else before, error):
                error.add_note("The update was undone in every worker.")
        elif isinstance(error, ValueError | TypeError) and not raised_by_signal_handler(error):
            earlier = not self._described and _same_envs(before, pool.state)
            self._undo(pool.accepted if earlier else before, error)

    def _undo(self, state: DesiredState, error: BaseException) -> bool:
        current = self.pool.state
        if not _same_envs(current, state):
            self._described = False
            self._form = self._form_before
            if any(record.was_called for record in self.pool.records):
                error.add_note("The envs are built again, so what call() changed in them is lost.")
        self.pool.state = state
        return current.version != state.version or not _same_envs(current, state)

    def _describe(self) -> None:
        """New envs may have new spaces, and the batch cannot be laid out before those are known."""
        pool, old = self.pool, self._form
        descriptions = pool.run(Describe())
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
        pool.unsaved = form.unsaved
        self._form, self._described = form, True


def _same_envs(one: DesiredState, other: DesiredState) -> bool:
    return all(a.envs == b.envs for a, b in zip(one.workers, other.workers, strict=True))


def _joined(rounds: list[Collection]) -> Collection:
    batch = join_rounds([collection.batch for collection in rounds])
    return Collection(batch, [seen for collection in rounds for seen in collection.statistics])
