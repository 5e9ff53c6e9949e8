"""Worker processes that each take the next job, whichever agent it belongs to."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from mpsampler.data.multi_agent import AnyBatch
from mpsampler.envs.recording import Recording
from mpsampler.envs.updates import EnvUpdate, NewEnvUpdate, apply_update
from mpsampler.errors import SamplerError
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.rollout.episodes import BACKENDS
from mpsampler.samplers.base import Sampler
from mpsampler.seeding.generators import derive
from mpsampler.workers.builtin import DefaultWorker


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


class JobPool:
    """Each process is a sampler of its own, started when first needed and driven by a thread.

    One sampler with all the workers would end every call by waiting for its slowest episode, and
    would leave workers idle whenever an agent has fewer episodes than there are workers.
    """

    def __init__(self, backend: str, workers: int | None, seed: int) -> None:
        self._sampler_class, self._seed = BACKENDS[backend], seed
        self._ray: Any = None
        if backend == "ray":
            self._ray, workers = _connect_to_ray(workers)
        # Local workers would share this process's global generators.
        self.workers = 1 if backend == "local" else workers or usable_cpus()
        self._threads = ThreadPoolExecutor(self.workers, "mpsampler-compare")
        self._own = threading.local()
        self._lock = threading.Lock()
        self._samplers: list[Sampler] = []
        self._closed = False

    def submit(self, policy: Any, setup: EnvSetup, episodes: range) -> "Future[AnyBatch]":
        return self._threads.submit(self._run, policy, NewEnvUpdate(setup), episodes)

    def _run(self, policy: Any, env: EnvUpdate, episodes: range) -> AnyBatch:
        if not hasattr(self._own, "sampler"):
            self._own.sampler, update = self._start(env), None
        else:
            update = env
        batch: AnyBatch = self._own.sampler.obtain_episodes(
            len(episodes), policy, update, seed=self._seed, first=episodes.start
        )
        return batch

    def _start(self, env: EnvUpdate) -> Sampler:
        sampler = self._sampler_class(
            None,
            env,
            n_workers=1,
            seed=self._seed,
            worker_class=_ReconfiguredWorker,
            max_restarts=1,
            progress=False,
        )
        with self._lock:
            if not self._closed:
                self._samplers.append(sampler)
                return sampler
        sampler.close()
        raise SamplerError("The comparison was stopped.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        with ThreadPoolExecutor(self.workers) as closers:
            list(closers.map(Sampler.close, self._samplers))
        self._threads.shutdown()
        if self._ray is not None:
            self._ray.close()


def _connect_to_ray(workers: int | None) -> tuple[Any, int | None]:
    """On the caller's thread, and for longer than any one sampler. Also gives the worker count."""
    try:
        from mpsampler.pool.backends.ray_cluster import Connection, Placement
    except ImportError as error:
        raise ImportError(
            'Cannot import Ray. In a checkout of mpsampler, run: pip install ".[ray]"'
        ) from error

    connection = Connection()
    connection.open()
    # Each worker is a sampler, and one that Ray has no room for would fail its agents.
    room = Placement({}, 1).workers_that_fit()
    return connection, min(filter(None, (workers, room)), default=None)
