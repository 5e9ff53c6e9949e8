"""One call of a sampler from start to end: take the updates, plan, gather, keep the counters."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from mpsampler.common.progress import Progress
from mpsampler.data.fields import DataError
from mpsampler.data.multi_agent import AnyBatch, env_steps_of, join_rounds
from mpsampler.envs.seeding import derive
from mpsampler.errors import SamplerError, WorkerError
from mpsampler.ipc import pickling
from mpsampler.ipc.payload import Payload
from mpsampler.ipc.progress_counters import DONE
from mpsampler.ipc.segments import SegmentPool
from mpsampler.policies.filters import check_replacement, merged
from mpsampler.pool.desired_state import Changes, DesiredState
from mpsampler.pool.options import Options
from mpsampler.pool.stats import Meter
from mpsampler.pool.worker_pool import Supervisor
from mpsampler.samplers import planning
from mpsampler.samplers.gathering import Gatherer
from mpsampler.workers.context import Filters
from mpsampler.workers.messages import Call, Describe

T = TypeVar("T")


class Coordinator:
    """Runs calls one at a time. Its caller sees to that."""

    def __init__(
        self, supervisor: Supervisor, pool: SegmentPool, options: Options, *, knows_agents: bool
    ) -> None:
        self.supervisor = supervisor
        self.pool = pool
        self.planner = planning.WholeEpisodePlanner()
        self.total_env_steps = 0
        self.calls = 0
        self.meter = Meter()
        self._options = options
        self._knows_agents = knows_agents
        self._balanced = options.quota == "balanced" and supervisor.backend.parallel
        self._gatherer: Gatherer | None = None
        self._envs_changed = True
        self._fresh = self._collected = False
        self._statistics: list[dict[Any, Any]] = []
        self.filters: Filters | None = None
        self._last_good: DesiredState = supervisor.ledger

    @property
    def gatherer(self) -> Gatherer:
        assert self._gatherer is not None
        return self._gatherer

    def set_filters(self, filters: Filters | None) -> None:
        self.supervisor.filters = filters and Payload(pickling.dump(filters), self.pool)
        self.filters = filters

    def replace_filters(self, value: Any) -> None:
        if self.filters is None:
            raise ValueError(
                "The sampler was made without observation_filter, and cannot gain one."
            )
        multi_agent, common = self.gatherer.multi_agent, self.filters.common
        if multi_agent and not isinstance(value, dict):
            raise TypeError("With multi-agent envs, assign a dict from policy ids to filters.")
        for new in value.values() if multi_agent else [value]:
            check_replacement(common, new)
        self.set_filters(Filters(common, dict(value)) if multi_agent else Filters(value, {}))

    def _update_filters(self, filters: Filters) -> None:
        common, by_policy = filters.common, dict(filters.by_policy)
        try:
            for key in dict.fromkeys(key for seen in self._statistics for key in seen):
                parts = [seen[key] for seen in self._statistics if key in seen]
                if self.gatherer.multi_agent:
                    by_policy[key] = merged(by_policy.get(key, filters.common), parts)
                else:
                    common = merged(common, parts)
        except DataError as error:
            raise SamplerError(str(error)) from None
        self.set_filters(Filters(common, by_policy))

    def start(self) -> None:
        self._transact(self.supervisor.ledger, lambda: None, may_retire=True)

    def call(self, request: Payload) -> list[Any]:
        def run() -> list[Any]:
            results = self.supervisor.exchange(dict.fromkeys(self._team(), Call(request)))
            return [item for worker in sorted(results) for item in results[worker]]

        return self._transact(self.supervisor.ledger, run)

    def samples(self, changes: Changes, meter: Meter, num_samples: int) -> AnyBatch:
        def run() -> AnyBatch:
            batches: list[AnyBatch] = []
            missing = num_samples
            while missing > 0:  # more than once only if a worker was retired on the way
                batch = self._collect(self._plan_samples(missing), missing, may_retire=True)
                if batch is not None:
                    batches.append(batch)
                    missing -= env_steps_of(batch)
            batch = batches[0] if len(batches) == 1 else join_rounds(batches)
            assert batch is not None
            if not self.gatherer.fragment_multiple:
                self.planner.learn(batch.lengths)
            return batch

        return self._sample(changes, meter, run, may_retire=True)

    def exact_episodes(self, changes: Changes, meter: Meter, n_per_worker: int) -> AnyBatch:
        for worker, post in enumerate(self.supervisor.posts):
            if post.retired:
                message = f"worker {worker} is retired, so it cannot give its exact episodes."
                raise WorkerError(message, worker)

        def run() -> AnyBatch:
            return self._collect_all(self.planner.plan_exact(self._team(), n_per_worker))

        return self._sample(changes, meter, run)

    def episodes(
        self, changes: Changes, meter: Meter, count: int, seed: int | None, first: int
    ) -> AnyBatch:
        def run() -> AnyBatch:
            if self.gatherer.lockstep:
                raise ValueError(
                    "obtain_episodes seeds each episode, which a vector env does not allow. "
                    "Use obtain_exact_episodes, or ordinary envs."
                )
            root = derive(self.supervisor.seed, "call", self.calls) if seed is None else seed
            return self._collect_all(planning.plan_episodes(self._team(), count, root, first))

        return self._sample(changes, meter, run, learn=False)

    def _team(self) -> dict[int, int]:
        n_envs = self.gatherer.n_envs
        return {worker: n_envs[worker] for worker in self.supervisor.available()}

    def _plan_samples(self, num_samples: int) -> planning.Plan:
        gatherer, team, balanced = self.gatherer, self._team(), self._balanced
        if multiple := gatherer.fragment_multiple:
            return planning.plan_fragments(team, num_samples, multiple, balanced=balanced)
        use_all = self.supervisor.ledger.holds_different_tasks()
        limit = gatherer.spec.max_episode_length
        return self.planner.plan_steps(team, num_samples, limit, use_all=use_all, balanced=balanced)

    def _collect_all(self, plan: planning.Plan) -> AnyBatch:
        batch = self._collect(plan, None, may_retire=False)
        assert batch is not None
        return batch

    def _collect(
        self, plan: planning.Plan, steps: int | None, *, may_retire: bool
    ) -> AnyBatch | None:
        self.gatherer.check_size(plan)
        progress, board = Progress(self._options.progress, steps), self.supervisor.board
        fresh, self._fresh = self._fresh and not self._collected, True
        try:
            batch, statistics = self.gatherer.collect(
                plan,
                fresh=fresh,
                may_retire=may_retire,
                pulse=lambda: progress.show(board.total(DONE)),
            )
        finally:
            progress.close()
        self._collected = True
        self._statistics += statistics
        return batch

    def _sample(
        self,
        changes: Changes,
        meter: Meter,
        run: Callable[[], AnyBatch],
        *,
        may_retire: bool = False,
        learn: bool = True,
    ) -> AnyBatch:
        started, allocated = perf_counter(), self.pool.allocated
        ledger = self.supervisor.ledger.after(changes)
        if self._knows_agents:
            ledger.check_agents()
        self._envs_changed |= changes.envs is not None
        self._collected, self._statistics = False, []
        batch = self._transact(ledger, run, meter, may_retire=may_retire)
        if learn and self.filters is not None:
            self._update_filters(self.filters)
        # Had the call not come this far, its steps would be missing from the running episodes.
        self._fresh = False
        self.calls += 1
        meter.steps = env_steps_of(batch)
        self.total_env_steps += meter.steps
        meter.workers = len(self.supervisor.available())
        meter.allocated += self.pool.allocated - allocated
        meter.wall = meter.serialising + perf_counter() - started
        self.meter = meter
        return batch

    def _transact(
        self,
        ledger: DesiredState,
        run: Callable[[], T],
        meter: Meter | None = None,
        *,
        may_retire: bool = False,
    ) -> T:
        """Run with this ledger. It is undone if its updates, or the request, turn out bad."""
        supervisor = self.supervisor
        supervisor.check_open()
        supervisor.backend.meter = meter or Meter()
        before, gatherer = supervisor.ledger, self._gatherer
        if before is not self._last_good and supervisor.workers_are_up_to_date():
            self._last_good = before  # its call was interrupted, but every worker had taken it
        supervisor.ledger = ledger
        succeeded = False
        try:
            if self._envs_changed:
                self._describe(may_retire)
            result = run()
            succeeded = True
        except WorkerError as error:
            if supervisor.update_failed and self._last_good != supervisor.ledger:
                error.add_note("The update was undone in every worker.")
                self._undo(self._last_good, gatherer, error)
            self._last_good = supervisor.ledger
            raise
        except (ValueError, TypeError) as error:
            self._undo(self._last_good if self._envs_changed else before, gatherer, error)
            raise
        finally:
            supervisor.end_call(succeeded=succeeded)
        self._last_good = supervisor.ledger
        return result

    def _undo(self, ledger: DesiredState, gatherer: Gatherer | None, error: Exception) -> None:
        current, self.supervisor.ledger = self.supervisor.ledger, ledger
        pairs = zip(current.recipes, ledger.recipes, strict=True)
        if any(now.envs != then.envs for now, then in pairs):
            self._envs_changed, self._gatherer = True, gatherer
            if any(post.was_called for post in self.supervisor.posts):
                error.add_note("The envs are built again, so what call() changed in them is lost.")

    def _describe(self, may_retire: bool) -> None:
        """New envs may have new spaces, and the batch cannot be laid out before those are known."""
        jobs = dict.fromkeys(self.supervisor.available(), Describe())
        descriptions = self.supervisor.exchange(jobs, may_retire=may_retire)
        gatherer = Gatherer(self.supervisor, self.pool, descriptions)
        if self.filters and self.filters.by_policy and not gatherer.multi_agent:
            raise TypeError("A dict of observation filters needs PettingZoo envs.")
        if self._gatherer is not None:
            gatherer.n_envs = {**self._gatherer.n_envs, **gatherer.n_envs}
            if gatherer.spec.max_episode_length != self._gatherer.spec.max_episode_length:
                self.planner = planning.WholeEpisodePlanner(None, self.planner.turn)
        self._gatherer, self._envs_changed = gatherer, False

    def close(self) -> None:
        self.supervisor.backend.close()
        self.pool.clear()
