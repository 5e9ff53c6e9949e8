"""How a sampler's workers are made."""

import copy
import inspect
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from mpsampler.data.arguments import optional_limit, whole_number
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.pool.context import WorkerContext
from mpsampler.pool.protocol import Driver
from mpsampler.seeding.generators import derive
from mpsampler.workers.builtin import (
    DefaultWorker,
    FragmentWorker,
    MultiAgentWorker,
    SteppingWorker,
    VecWorker,
)
from mpsampler.workers.custom import CustomDriver

_STEPPING_METHODS = ("start_episode", "step_episode", "collect_episode", "rollout")
_METHODS = ("update_agent", "update_env", "rollout", "shutdown")


class WorkerFactory:
    """Builds each worker as ``cls(seed=, max_episode_length=, worker_number=, **worker_args)``.

    Args:
        seed: The root of every random stream. By default a random one, kept as ``seed``.
        max_episode_length: Episodes are truncated at this length.
        n_workers: By default, the CPUs that affinity and the cgroup quota allow.
        n_envs: Envs per worker. Short for ``worker_args={"n_envs": n_envs}``.
        worker_class: By default ``VecWorker`` if ``n_envs`` is given, else ``DefaultWorker``.
        worker_args: Further keyword arguments for the worker class.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        max_episode_length: int | None = None,
        n_workers: int | None = None,
        n_envs: int | None = None,
        worker_class: Callable[..., Any] | None = None,
        worker_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.seed = secrets.randbits(31) if seed is None else whole_number("seed", seed, 0)
        self.max_episode_length = optional_limit("max_episode_length", max_episode_length)
        self.n_workers = (
            usable_cpus() if n_workers is None else whole_number("n_workers", n_workers)
        )
        self.worker_args = dict(worker_args or {})
        if n_envs is not None and self.worker_args.setdefault("n_envs", n_envs) != n_envs:
            raise ValueError("n_envs and worker_args['n_envs'] disagree. Give only one.")
        for name in "n_envs", "timesteps_per_call":
            if self.worker_args.get(name) is not None:
                self.worker_args[name] = whole_number(name, self.worker_args[name])
        if worker_class is None:
            worker_class = VecWorker if "n_envs" in self.worker_args else DefaultWorker
        if (
            n_envs == 1
            and isinstance(worker_class, type)
            and issubclass(worker_class, DefaultWorker)
        ):
            del self.worker_args["n_envs"]
        self.worker_class = worker_class
        self._check_worker_class()

    def __call__(self, worker_number: int) -> Any:
        """Build one worker, with a seed of its own."""
        if not 0 <= worker_number < self.n_workers:
            raise ValueError(f"There is no worker {worker_number} among {self.n_workers}.")
        return self.worker_class(**self._arguments(worker_number))

    def prepare_worker_messages(
        self, objs: Any, preprocess: Callable[[Any], Any] = lambda obj: obj
    ) -> list[Any]:
        """One item per worker: the items of a list, or anything else repeated."""
        if not isinstance(objs, list):
            return [preprocess(objs) for _ in range(self.n_workers)]
        if len(objs) != self.n_workers:
            raise ValueError(f"Got a list of {len(objs)} for {self.n_workers} workers.")
        return [preprocess(obj) for obj in objs]

    def _arguments(self, worker_number: int) -> dict[str, Any]:
        return {
            "seed": derive(self.seed, "worker", index=worker_number),
            "max_episode_length": self.max_episode_length,
            "worker_number": worker_number,
            **self.worker_args,
        }

    def _check_worker_class(self) -> None:
        cls = self.worker_class
        if not callable(cls):
            raise TypeError(f"worker_class must be a class, not {cls!r}.")
        name = getattr(cls, "__name__", repr(cls))
        if isinstance(cls, type) and (missing := [m for m in _METHODS if not hasattr(cls, m)]):
            raise TypeError(f"The worker class {name} lacks {', '.join(missing)}.")
        if taken := self.worker_args.keys() & {"seed", "max_episode_length", "worker_number"}:
            raise TypeError(f"worker_args cannot set {', '.join(sorted(taken))}.")
        try:
            if cls in (DefaultWorker, VecWorker, FragmentWorker, MultiAgentWorker):
                cls(**self._arguments(0))  # it holds nothing until it is given envs
            else:
                inspect.signature(cls).bind(**self._arguments(0))
        except TypeError as error:
            raise TypeError(
                f"The worker class {name} cannot be built: {str(error).rstrip('.')}."
            ) from None


def make_driver(factory: WorkerFactory, seed: int, context: WorkerContext) -> Driver:
    """Build a pool's worker, from a seed that replaces the factory's."""
    factory = copy.copy(factory)
    factory.seed = seed
    worker = factory(context.worker)
    if not isinstance(worker, SteppingWorker):
        if context.concurrent_envs:
            raise TypeError(
                "A worker class of your own steps its env itself, so concurrent_envs does not "
                "apply to it. Subclass a built-in worker instead."
            )
        return CustomDriver(worker, context)
    driver = worker._driver
    driver.context, driver.builder.threads = context, context.threads
    driver.direct = all(
        getattr(getattr(worker, name), "__func__", None) is getattr(SteppingWorker, name)
        for name in _STEPPING_METHODS
    )
    return driver
