"""Worker processes that each take the next job, whichever agent it belongs to."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from mpsampler.data.multi_agent import AnyBatch
from mpsampler.envs.recording import Recording
from mpsampler.envs.seeding import derive
from mpsampler.envs.updates import EnvUpdate, NewEnvUpdate, apply_update
from mpsampler.errors import SamplerError
from mpsampler.samplers.processes import MultiprocessingSampler
from mpsampler.workers.builtin import DefaultWorker
from mpsampler.workers.engine import Engine


@dataclass(frozen=True)
class Stage:
    """An env factory that also tells the worker where to cut episodes, and what to record."""

    env: EnvUpdate
    env_seed: int
    horizon: int | None
    camera: Callable[[Any], Any] | None = None

    def __call__(self) -> Any:
        return apply_update(self.env, None, derive(self.env_seed, "make"))


class _StageWorker(DefaultWorker):
    """Takes its length limit from each ``Stage``. Wrappers would need one for each kind of env."""

    def update_env(self, env_update: Any) -> None:
        stage, old = env_update.env_constructor, self._engine
        old.close()
        self._engine = Engine(stage.env_seed, None, stage.horizon, Recording(state=stage.camera))
        self._engine.context, self._engine.agent = old.context, old.agent
        super().update_env(env_update)


class Pool:
    """Each process is a sampler of its own, started when first needed and driven by a thread.

    One sampler with all the workers would end every call by waiting for its slowest episode, and
    would leave workers idle whenever an agent has fewer episodes than there are workers.
    """

    def __init__(self, workers: int, seed: int) -> None:
        self.workers = workers
        self._seed = seed
        self._threads = ThreadPoolExecutor(workers, "mpsampler-compare")
        self._own = threading.local()
        self._lock = threading.Lock()
        self._samplers: list[MultiprocessingSampler] = []
        self._closed = False

    def submit(self, policy: Any, stage: Stage, episodes: range) -> "Future[AnyBatch]":
        return self._threads.submit(self._run, policy, NewEnvUpdate(stage), episodes)

    def _run(self, policy: Any, env: EnvUpdate, episodes: range) -> AnyBatch:
        if not hasattr(self._own, "sampler"):
            self._own.sampler, update = self._start(env), None
        else:
            update = env
        batch: AnyBatch = self._own.sampler.obtain_episodes(
            len(episodes), policy, update, seed=self._seed, first=episodes.start
        )
        return batch

    def _start(self, env: EnvUpdate) -> MultiprocessingSampler:
        sampler = MultiprocessingSampler(
            None,
            env,
            n_workers=1,
            seed=self._seed,
            worker_class=_StageWorker,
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
            list(closers.map(MultiprocessingSampler.close, self._samplers))
        self._threads.shutdown()
