"""Getting a share out of a worker: directly from its loop, or through its own ``rollout``."""

from typing import Any

import numpy as np

from mpsampler.data.batch import EpisodeBatch
from mpsampler.data.fields import DataError
from mpsampler.data.multi_agent import (
    AnyBatch,
    MultiAgentBatch,
    env_steps_of,
    join_rounds,
    parts_of,
    places_of,
)
from mpsampler.data.nest import leaves
from mpsampler.envs.builder import EnvBuilder
from mpsampler.envs.group import EnvGroup, Envs
from mpsampler.envs.recording import Recording
from mpsampler.envs.seeding import derive, find_generators, seed_generators
from mpsampler.policies.interface import is_parameters
from mpsampler.workers.builtin import SteppingWorker
from mpsampler.workers.context import NEVER, WorkerContext
from mpsampler.workers.messages import COPYING, Collect, Description, Target
from mpsampler.workers.part import Part
from mpsampler.workers.share import Quota
from mpsampler.workers.stepper import Stepper

_STEPPING_METHODS = ("start_episode", "step_episode", "collect_episode", "rollout")
_MOST_INLINE = 1 << 20  # up to here, copying twice is quicker than a second command
_MOST_EMPTY_ROLLOUTS = 1000


def make_driver(worker: Any, number: int, seed: int, context: WorkerContext) -> "Driver":
    if not isinstance(worker, SteppingWorker):
        return ForeignDriver(worker, number, seed, context)
    worker._engine.context = context
    inherited = all(
        getattr(getattr(worker, name), "__func__", None) is getattr(SteppingWorker, name)
        for name in _STEPPING_METHODS
    )
    return (DirectDriver if inherited else SubclassDriver)(worker, number, seed, context)


class Driver:
    """Meets a share by calling the worker's ``rollout`` again and again."""

    def __init__(self, worker: Any, number: int, seed: int, context: WorkerContext) -> None:
        self.worker = worker
        self._number = number
        self._seed = seed
        self._context = context

    @property
    def envs(self) -> Envs:
        raise NotImplementedError

    def update_agent(self, update: Any) -> None:
        self.worker.update_agent(update)

    def update_envs(self, update: Any) -> None:
        self.worker.update_env(update)

    def close_envs(self) -> None:
        raise NotImplementedError

    def locate(self, error: BaseException) -> str:
        return ""

    def describe(self) -> Description:
        raise NotImplementedError

    def statistics(self) -> dict[Any, Any]:
        return {}

    def abandon_episodes(self) -> None:
        pass

    def place(self, target: Target) -> None:
        raise NotImplementedError

    def _rollout(self, share: Quota) -> Any:
        raise NotImplementedError

    def collect(self, job: Collect) -> Part | AnyBatch:
        share, pulse = job.share, self._context.pulse
        remaining = np.array(share.amounts)
        batches: list[AnyBatch] = []
        steps = nbytes = empty = 0
        while (remaining > 0).any():
            batch = self._checked_rollout(_next_round(share, remaining))
            empty = 0 if len(batch.lengths) else empty + 1
            if empty == _MOST_EMPTY_ROLLOUTS:
                raise ValueError(f"rollout() returned no steps {empty} times in a row.")
            batches.append(batch)
            steps += env_steps_of(batch)
            nbytes += batch.nbytes
            pulse.beat(steps)
            if share.total:
                remaining *= self._context.steps_of_all_workers() < share.total
            elif share.unit == "fragment":
                remaining *= steps < sum(share.amounts)
            else:
                used = batch.lengths if share.unit == "steps" else 1
                envs = [env for _, env in places_of(batch)]
                if (remaining[envs] <= 0).any():
                    raise ValueError(
                        "rollout() returned entries whose env_ids name envs that were not asked "
                        "to run. Pass env_ids on when you rebuild a batch."
                    )
                np.subtract.at(remaining, envs, used)
            if (remaining > 0).any():
                self._context.check_size(nbytes, fragment=share.unit == "fragment")
        if share.unit == "episodes" and remaining.any():
            raise ValueError("rollout() returned more episodes than the exact number asked for.")
        pulse.enter(COPYING)
        return join_rounds(batches)  # type: ignore[no-any-return]

    def _checked_rollout(self, share: Quota) -> AnyBatch:
        ids = self._context.ids
        first_id = ids.next
        batch = self._rollout(share)
        if not isinstance(batch, EpisodeBatch | MultiAgentBatch):
            raise TypeError(f"rollout() returned a {type(batch).__name__}, not an EpisodeBatch.")
        batch = batch.concatenate(batch)  # type: ignore[arg-type]  # the worker may reuse its arrays
        new_ids = first_id + ids.stride * np.arange(len(batch.lengths))
        for part in parts_of(batch):
            if self._context.check_finite:
                _check_finite(part)
            part.worker_ids[:] = self._number
            if len(share.amounts) == 1:
                part.env_ids[:] = 0
            if share.unit != "fragment" and part is not batch:
                renamed = dict(zip(batch.episode_ids.tolist(), new_ids.tolist(), strict=True))
                part.episode_ids[:] = [renamed[old] for old in part.episode_ids.tolist()]
        if share.unit != "fragment":  # a batch that the worker made itself has ids of its own
            batch.episode_ids = new_ids
            ids.next = max(ids.next, first_id + ids.stride * len(new_ids))
        return batch


def _check_finite(batch: EpisodeBatch) -> None:
    for name in "observations", "last_observations", "actions", "rewards":
        for array in leaves(getattr(batch, name)):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise DataError(f"the {name} from rollout() are not finite (check_finite=True).")


def _next_round(share: Quota, remaining: Any) -> Quota:
    """One episode for each env that has work left, or else one fragment."""
    if share.unit == "fragment":
        return Quota("fragment", share.amounts)
    seeds = share.seeds and tuple(
        (own[-left],) if left > 0 else () for own, left in zip(share.seeds, remaining, strict=True)
    )
    return Quota("episodes", tuple(int(left > 0) for left in remaining), 0, seeds)


class SubclassDriver(Driver):
    """For a subclass of a built-in worker that overrides a part of its rollout."""

    worker: SteppingWorker

    @property
    def envs(self) -> Envs:
        return self.worker._engine.stepper.envs

    def close_envs(self) -> None:
        self.worker._engine.close()

    def locate(self, error: BaseException) -> str:
        return self.worker._engine.locate(error)

    def describe(self) -> Description:
        stepper, envs = self.worker._engine.stepper, self.envs
        single = isinstance(stepper, Stepper)
        return Description(
            stepper.spec,
            envs.n,
            self.worker._fragment_multiple(),
            direct=single and isinstance(self, DirectDriver),
            lockstep=envs.lockstep,
            equal_steps=not envs.resets_by_stepping,
            multi_agent=not single,
        )

    def statistics(self) -> dict[Any, Any]:
        return self.worker._engine.stepper.statistics()

    def collect(self, job: Collect) -> Part | AnyBatch:
        self.worker._engine.stepper.forget_statistics()
        return super().collect(job)

    def abandon_episodes(self) -> None:
        self.worker._engine.stepper.abandon_episodes()

    def _rollout(self, share: Quota) -> Any:
        engine = self.worker._engine
        engine.assign(share)
        batch, original = self.worker.rollout(), engine.collected
        rebuilt = isinstance(batch, EpisodeBatch) and isinstance(original, EpisodeBatch)
        if rebuilt and batch is not original and np.array_equal(batch.lengths, original.lengths):
            # The constructor's positional arguments leave out where each entry came from.
            for name in "episode_ids", "start_steps", "env_ids":
                setattr(batch, name, getattr(original, name))
            batch.initial_states = batch.initial_states or original.initial_states
        return batch


class DirectDriver(SubclassDriver):
    """For a built-in worker: runs its loop straight into shared memory."""

    def collect(self, job: Collect) -> Part | AnyBatch:
        self.worker._engine.stepper.forget_statistics()
        engine, targets = self.worker._engine, [self._columns(job.target)] if job.target else []
        engine.begin(job.share, *targets)
        stepper = engine.stepper
        stepper.run(engine.runner)
        self._context.pulse.enter(COPYING)
        if isinstance(stepper, Stepper):
            return stepper.finish(self._number, _MOST_INLINE if job.shared else NEVER)
        return stepper.collect(self._number)

    def place(self, target: Target) -> None:
        self._context.pulse.enter(COPYING)
        self._stepper.write(self._columns(target))

    @property
    def _stepper(self) -> Stepper:
        stepper = self.worker._engine.stepper
        assert isinstance(stepper, Stepper)
        return stepper

    def _columns(self, target: Target) -> Any:
        layout = self._stepper.layout
        return layout.columns(target.segment.memory, target.steps, target.start, target.count)


class ForeignDriver(Driver):
    """For any other class. Its env is built and seeded here, and handed to it ready for use."""

    def __init__(self, worker: Any, number: int, seed: int, context: WorkerContext) -> None:
        super().__init__(worker, number, seed, context)
        self._builder = EnvBuilder(None, getattr(worker, "_max_episode_length", None), Recording())
        self._generators: list[Any] = []
        self._in_parameters: list[Any] = []
        self._seeds_used = 0
        self._prescribed = False

    @property
    def envs(self) -> Envs:
        assert self._builder.group is not None
        return self._builder.group

    def describe(self) -> Description:
        if self._context.filters is not None:
            raise TypeError("observation_filter needs a built-in worker, or a subclass of one.")
        multi_agent = not isinstance(self.envs, EnvGroup)
        return Description(self.envs.spec, 1, 0, False, self.envs.lockstep, True, multi_agent)

    def update_agent(self, update: Any) -> None:
        found = find_generators(update)
        if not is_parameters(update):
            self._generators, self._in_parameters = found, []
        else:
            self._in_parameters = found or self._in_parameters
        if found:
            seed_generators(found, self._next_seed())
        super().update_agent(update)

    def update_envs(self, update: Any) -> None:
        self._builder.update(update, self._next_seed(), self._context.pulse.cells)
        self._seed_env(self._next_seed())
        super().update_envs(self._builder.envs[0])

    def close_envs(self) -> None:
        self._builder.close()

    def _rollout(self, share: Quota) -> Any:
        if share.seeds is not None or self._prescribed:
            seed = self._next_seed() if share.seeds is None else share.seeds[0][0]
            self._seed_env(seed)
            self._context.seed_globals(derive(seed, "policy"))
            seed_generators(self._generators + self._in_parameters, derive(seed, "policy"))
        self._prescribed = share.seeds is not None
        return self.worker.rollout()

    def _seed_env(self, seed: int) -> None:
        """A seeded reset, so that the worker's own unseeded ones follow from the seed."""
        self._builder.seed(seed)
        self.envs.envs[0].reset(seed=derive(seed, "reset"))

    def _next_seed(self) -> int:
        self._seeds_used += 1
        return derive(self._seed, self._seeds_used)
