"""The sampler whose workers are Ray actors. Importing this does not import Ray."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from mpsampler.data.arguments import whole_number
from mpsampler.data.multi_agent import BatchT
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.options import Options
from mpsampler.samplers.base import Sampler

_OURS = {"name", "lifetime", "get_if_exists", "max_restarts", "max_task_retries", "max_concurrency"}


class RaySampler(Sampler[BatchT]):
    """A sampler with one Ray actor for each worker. See ``Sampler`` for the other arguments.

    It uses the current Ray connection, or else ``RAY_ADDRESS``, or else starts a local Ray that
    ends with the last sampler that uses it. ``n_workers`` defaults to as many as there is
    room for: in the caller's placement group if it has any, or else on the cluster's nodes.

    In a task or actor of a placement group, such as a Ray Tune trial, the workers go into that
    group if it has room for them all, unless ``actor_options`` has a ``scheduling_strategy``.

    Unlike ``MultiprocessingSampler``, it leaves an env's child processes to Ray, its warnings
    cannot name a signal, and envs run off the main thread, where ``signal.signal`` fails.

    Args:
        actor_options: Ray's options for each actor, such as ``num_gpus``, ``resources`` or
            ``scheduling_strategy``. By default each takes ``threads_per_worker`` CPUs.
        placement_timeout: Seconds to wait for the cluster to find room for a worker, at the start
            or after a loss. Raise it for a cluster that autoscales.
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
        _require_ray()
        from mpsampler.pool.backends.ray_cluster import Connection, Placement

        with contextlib.closing(Connection()) as connection:
            if kwargs.get("n_workers") is None and kwargs.get("worker_factory") is None:
                if os.environ.get("RAY_ADDRESS"):  # only the cluster knows how large it is
                    connection.open()
                threads = whole_number("threads_per_worker", kwargs.get("threads_per_worker", 1))
                kwargs["n_workers"] = Placement(self._placement[0], threads).workers_that_fit()
            super().__init__(agents, envs, **kwargs)

    def _make_backend(self, options: Options) -> Backend:
        if options.start_method != "exec":
            raise ValueError("Ray starts RaySampler's workers, so it takes no start_method.")
        _require_ray()
        from mpsampler.pool.backends.ray import RayBackend

        return RayBackend(options, *self._placement)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "placement": self._placement}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._placement = state["placement"]
        super().__setstate__(state)


def _require_ray() -> None:
    try:
        import ray  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise ImportError(
            'RaySampler needs Ray. In a checkout of mpsampler, run: pip install ".[ray]"'
        ) from None
