"""The sampler whose workers are Ray actors. Importing this does not import Ray."""

from collections.abc import Mapping
from typing import Any

from mpsampler.pool.backends.base import Backend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler

_OURS = {"name", "lifetime", "get_if_exists", "max_restarts", "max_task_retries", "max_concurrency"}


class RaySampler(Sampler):
    """A sampler with one Ray actor for each worker. See ``Sampler`` for the other arguments.

    It uses the current Ray connection, or else ``RAY_ADDRESS``, or else starts a local Ray that
    ends with the last sampler that uses it. ``n_workers`` defaults to what the CPUs of a
    connected cluster can hold.

    Args:
        actor_options: Ray's options for each actor, such as ``num_gpus``, ``resources`` or
            ``scheduling_strategy``. By default each takes ``threads_per_worker`` CPUs.
        placement_timeout: Seconds to wait for the cluster to find room for a worker.
    """

    def __init__(
        self,
        agents: Any,
        envs: Any,
        *,
        actor_options: Mapping[str, Any] | None = None,
        placement_timeout: float = 30.0,
        **kwargs: Any,
    ) -> None:
        if not isinstance(placement_timeout, int | float) or not placement_timeout > 0:
            raise ValueError(f"placement_timeout must be positive, not {placement_timeout!r}.")
        if refused := sorted(_OURS.intersection(actor_options or ())):
            raise ValueError(f"actor_options cannot set {refused}: the sampler runs its actors.")
        self._placement = dict(actor_options or {}), placement_timeout
        if kwargs.get("n_workers") is None and kwargs.get("worker_factory") is None:
            cpus = self._placement[0].get("num_cpus", kwargs.get("threads_per_worker", 1))
            kwargs["n_workers"] = _ray_backend().workers_that_fit(cpus)
        super().__init__(agents, envs, **kwargs)

    def _make_backend(self, options: Options) -> Backend:
        if options.start_method != "exec":
            raise ValueError("Ray starts RaySampler's workers, so it takes no start_method.")
        backend: Backend = _ray_backend().RayBackend(options, *self._placement)
        return backend

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "placement": self._placement}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._placement = state["placement"]
        super().__setstate__(state)


def _ray_backend() -> Any:
    try:
        from mpsampler.pool.backends import ray as ray_backend
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ImportError(
            'RaySampler needs Ray. In a checkout of mpsampler, run: pip install ".[ray]"'
        ) from None
    return ray_backend
