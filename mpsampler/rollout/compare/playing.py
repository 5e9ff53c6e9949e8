"""Playing the episodes of many agents, as the tasks of one sampler."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Self

from mpsampler.data.multi_agent import AnyBatch
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import EnvUpdate, NewEnvUpdate, apply_update
from mpsampler.ipc.memory.payload import freeze
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.ipc.signals import ignoring, raised_by_signal_handler
from mpsampler.rollout.agents.action_masks import note_legal_actions
from mpsampler.rollout.episodes import BACKENDS
from mpsampler.samplers.base import Sampler
from mpsampler.samplers.progress import Progress
from mpsampler.seeding.generators import derive
from mpsampler.store.episodes import separate
from mpsampler.workers.builtin import DefaultWorker

_HELD = 8  # episodes in memory, for each worker

Outcome = AnyBatch | Exception


@dataclass(frozen=True)
class EnvSetup:
    """An env factory that also tells the worker where to cut episodes, and what to record."""

    env: EnvUpdate
    env_seed: int
    horizon: int | None
    record: Callable[[Any], Any] | None = None

    def __call__(self) -> Any:
        return apply_update(self.env, None, derive(self.env_seed, "make"))


class _ReconfiguredWorker(DefaultWorker):
    """Takes its length limit from each ``EnvSetup``. A wrapper would fit only one kind of env."""

    def update_env(self, env_update: Any) -> None:
        setup = env_update.env_constructor
        recording = Recording(state=setup.record)
        self._reconfigure(
            seed=setup.env_seed, max_episode_length=setup.horizon, recording=recording
        )
        super().update_env(env_update)


class Task(NamedTuple):
    """One episode of one agent. Tasks with equal ``kind`` can share a call, and so a batch."""

    policy: Any
    setup: EnvSetup
    kind: object
    episode: int
    report: Callable[[Outcome], None]


def kind_of(setup: EnvSetup) -> object:
    """Equal only for setups that are known to make the same envs."""
    with ignoring(TypeError):
        return tuple(map(bytes, freeze(setup, "the env").frames()))
    return object()


class Player:
    """Its sampler starts with the first env that can be built.

    Args:
        most_workers: How many could ever have work.
    """

    def __init__(self, backend: str, workers: int | None, most_workers: int, seed: int) -> None:
        self._sampler_class, self._seed = BACKENDS[backend], seed
        self._sampler: Sampler[Any] | None = None
        self._closing = contextlib.ExitStack()
        if backend == "ray":
            workers = self._connect_to_ray(workers)
        self._workers = 1 if backend == "local" else min(workers or usable_cpus(), most_workers)

    def play(self, tasks: Iterator[Task]) -> None:
        """Report each task's outcome. An agent's come in order, and its film last."""
        with contextlib.closing(Progress(None, None)) as progress:
            while held := list(itertools.islice(tasks, _HELD * self._workers)):
                alike = defaultdict(list)
                for task in sorted(held, key=lambda task: task.setup.record is not None):
                    alike[task.kind].append(task)
                for own in alike.values():
                    for task, outcome in zip(own, self._outcomes(own), strict=True):
                        task.report(outcome)
                progress.show(self._sampler.total_env_steps if self._sampler else 0)

    def _outcomes(self, tasks: Sequence[Task]) -> Iterable[Outcome]:
        try:
            batch = self._obtain(tasks)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            by_policy = itertools.groupby(tasks, lambda task: id(task.policy))
            if len(apart := [list(own) for _, own in by_policy]) == 1:
                return [error] * len(tasks)
            # One agent may be to blame, as when it cannot be pickled.
            return [outcome for own in apart for outcome in self._outcomes(own)]
        note_legal_actions(batch)
        failures, episodes = batch.failures, separate(batch, 0)
        return [failures.get(index) or next(episodes) for index in range(len(tasks))]

    def _obtain(self, tasks: Sequence[Task]) -> AnyBatch:
        env: EnvUpdate | None = NewEnvUpdate(tasks[0].setup)
        if self._sampler is None:
            sampler = self._sampler_class(
                _no_policy,
                env,
                n_workers=self._workers,
                seed=self._seed,
                worker_class=_ReconfiguredWorker,
                max_restarts=1,
                progress=False,
            )
            self._sampler, env = self._closing.enter_context(sampler), None
        batch: AnyBatch = self._sampler.obtain_episodes(
            len(tasks),
            env_update=env,
            reset_seeds=[derive(self._seed, "episode", index=task.episode) for task in tasks],
            parameters=[task.policy for task in tasks],
            errors="skip",
        )
        return batch

    def _connect_to_ray(self, workers: int | None) -> int | None:
        """Returns no more workers than Ray has room for."""
        try:
            from mpsampler.pool.backends.ray_cluster import Connection, Placement
        except ImportError as error:
            raise ImportError(
                'Cannot import Ray. In a checkout of mpsampler, run: pip install ".[ray]"'
            ) from error

        self._closing.enter_context(contextlib.closing(Connection())).open()
        return min(filter(None, (workers, Placement({}, 1).workers_that_fit())), default=None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()


def _no_policy(observations: object) -> NoReturn:
    raise AssertionError("Every task brings its own policy.")
