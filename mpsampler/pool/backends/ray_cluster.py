"""The connection to Ray, and where on its cluster a sampler's actors go."""

import contextlib
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from mpsampler.errors import SamplerError
from mpsampler.ipc.process.resources import usable_cpus
from mpsampler.seeding.generators import GlobalRandomState

Resources = Mapping[str, float]

_REPORT_SECONDS = 1.0  # Ray may take this long to report that an ended actor's CPUs are free

_lock = threading.RLock()
_users_of_our_ray: Counter[tuple[str, str] | None] = Counter()


class Connection:
    """One sampler's use of Ray. A Ray that was started here ends with its last user."""

    def __init__(self, *, needs_gpus: bool = False) -> None:
        self._needs_gpus = needs_gpus
        self._identity: tuple[str, str] | None = None

    @property
    def is_open(self) -> bool:
        return self._identity is not None and self._identity == _identity()

    def open(self) -> None:
        """Connect, the first time.

        Raises:
            SamplerError: If Ray has been shut down since.
        """
        if self._identity is not None:
            if not self.is_open:  # any use of Ray now might silently start a new one
                raise SamplerError("Ray has been shut down under this sampler.")
            return
        with _lock:
            if not ray.is_initialized():
                with _sparing_random_state():
                    if address := os.environ.get("RAY_ADDRESS"):
                        ray.init(address)
                    else:  # without "local", Ray would join any cluster on this machine
                        gpus = None if self._needs_gpus else 0
                        with _on_loopback():
                            ray.init("local", include_dashboard=False, num_gpus=gpus)
                _users_of_our_ray[_identity()] = 1
            elif _identity() in _users_of_our_ray:
                _users_of_our_ray[_identity()] += 1
            self._identity = _identity()

    def close(self) -> None:
        with _lock:
            if self.is_open and self._identity in _users_of_our_ray:
                _users_of_our_ray[self._identity] -= 1
                if not _users_of_our_ray[self._identity]:
                    with _sparing_random_state():
                        ray.shutdown()


class Placement:
    """What each of a sampler's actors asks Ray for.

    Unless the options name a scheduling strategy, actors go into the caller's placement group
    if it has room for them, and are otherwise spread over the nodes.
    """

    def __init__(self, actor_options: Mapping[str, Any], threads: int) -> None:
        self._options = {"num_cpus": threads, **actor_options}
        if flags := _flags_as_variables():
            runtime_env = dict(self._options.get("runtime_env") or {})
            runtime_env["env_vars"] = {**flags, **runtime_env.get("env_vars", {})}
            self._options["runtime_env"] = runtime_env
        needs = {
            "CPU": self._options["num_cpus"],
            "GPU": self._options.get("num_gpus"),
            "memory": self._options.get("memory"),
            **(self._options.get("resources") or {}),
        }
        self.needs: Resources = {name: need for name, need in needs.items() if need}

    def workers_that_fit(self) -> int | None:
        """The default number of workers, or None if they need no resources."""
        if not self.needs:
            return None
        if not ray.is_initialized():
            return max(1, int(usable_cpus() // self.needs.get("CPU", 1)))
        in_own_group = self._own_group()
        room = self._room(in_own_group) if in_own_group else 0
        return max(1, room or self._room(self._options.get("scheduling_strategy")))

    def actor_options(self, n_workers: int) -> dict[str, Any]:
        """Ray's options for each actor. The first call settles where all of them go."""
        if "scheduling_strategy" not in self._options:
            in_own_group = self._own_group()
            fits = in_own_group and (not self.needs or self._room(in_own_group) >= n_workers)
            self._options["scheduling_strategy"] = in_own_group if fits else "SPREAD"
        return self._options

    def what_is_missing(self, n_waiting: int, n_workers: int, timeout: float) -> str:
        strategy = self._options.get("scheduling_strategy")
        in_group = isinstance(strategy, PlacementGroupSchedulingStrategy)
        total, free = _capacity(strategy), _free(strategy)
        lines = [
            f"{need * n_waiting:g} {name} more, and the "
            f"{'placement group' if in_group else 'cluster'} has "
            f"{sum(place.get(name, 0) for place in free):g} free of "
            f"{sum(place.get(name, 0) for place in total):g}"
            for name, need in self.needs.items()
        ]
        return (
            f"Ray has not placed {n_waiting} of {n_workers} workers within {timeout:g} s. They "
            f"need {'; '.join(lines) or 'no resources'}. Each must fit on one "
            f"{'bundle' if in_group else 'node'}. Ask for fewer workers or resources, or raise "
            "placement_timeout if the cluster can grow. Samplers that take turns can share CPUs "
            'with actor_options={"num_cpus": 0}.'
        )

    def _own_group(self) -> PlacementGroupSchedulingStrategy | None:
        if "scheduling_strategy" in self._options:
            return None
        group = ray.util.get_current_placement_group()
        return None if group is None else PlacementGroupSchedulingStrategy(group)

    def _room(self, strategy: object) -> int:
        most, deadline = self._count(_capacity(strategy)), time.monotonic() + _REPORT_SECONDS
        while True:
            room = self._count(_free(strategy))
            if room >= most or time.monotonic() > deadline:
                return room
            time.sleep(0.05)

    def _count(self, places: Iterable[Resources]) -> int:
        # Ray counts in ten-thousandths, in which ten times 0.1 does fit into 1.
        return sum(
            min(
                round(place.get(name, 0) * 1e4) // max(1, round(need * 1e4))
                for name, need in self.needs.items()
            )
            for place in places
        )


def _flags_as_variables() -> dict[str, str]:
    """Ray starts the interpreters, so the flags that change results reach them this way."""
    variables = {
        "PYTHONOPTIMIZE": sys.flags.optimize,
        "PYTHONWARNINGS": ",".join(sys.warnoptions),
        "PYTHONUTF8": sys.flags.utf8_mode and "utf8" in sys._xoptions and 1,
        "PYTHONHASHSEED": not sys.flags.ignore_environment and os.environ.get("PYTHONHASHSEED"),
    }
    return {name: str(value) for name, value in variables.items() if value}


def _capacity(strategy: object) -> list[Resources]:
    """All the resources of each node or bundle that ``strategy`` may use."""
    if isinstance(strategy, PlacementGroupSchedulingStrategy):
        return list(_bundles(strategy).values())
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return _allowed({n["NodeID"]: n["Resources"] for n in nodes if n["Alive"]}, strategy)


def _free(strategy: object) -> list[Resources]:
    """Like ``_capacity``, without what is in use."""
    if ray.util.client.ray.is_connected():  # type: ignore[no-untyped-call]
        return _capacity(strategy)  # Ray Client does not tell what is free on a node
    nodes: dict[str, Resources] = available_resources_per_node()  # type: ignore[no-untyped-call]
    if not isinstance(strategy, PlacementGroupSchedulingStrategy):
        return _allowed(nodes, strategy)
    # A bundle's resources appear on its node, under names that hold its index and its group.
    free = {name: amount for node in nodes.values() for name, amount in node.items()}
    group = strategy.placement_group.id.hex()
    return [
        {name: free.get(f"{name}_group_{index}_{group}", 0) for name in bundle}
        for index, bundle in _bundles(strategy).items()
    ]


def _bundles(strategy: PlacementGroupSchedulingStrategy) -> dict[int, Resources]:
    group: PlacementGroup = strategy.placement_group
    chosen = strategy.placement_group_bundle_index
    return {i: bundle for i, bundle in enumerate(group.bundle_specs) if chosen in (-1, i)}


def _allowed(nodes: dict[str, Resources], strategy: object) -> list[Resources]:
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        return [nodes.get(strategy.node_id, {})]
    return list(nodes.values())


def _identity() -> tuple[str, str] | None:
    """What tells one connection to Ray from the next."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Whoever reaches Ray's ports can run code, and on Linux it opens them to the network.

    It replaces a loopback address that it is given, unless told that it has no cluster to form.
    This process has read that setting at import, and the ones that it starts read the variable.
    """
    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    setting, variable = ray_constants.ENABLE_RAY_CLUSTER, os.environ.get(name)
    ray_constants.ENABLE_RAY_CLUSTER, os.environ[name] = False, "0"
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = setting
        del os.environ[name]
        if variable is not None:
            os.environ[name] = variable


@contextlib.contextmanager
def _sparing_random_state() -> Iterator[None]:
    """Ray draws from Python's global generator when it starts and when it stops."""
    callers = GlobalRandomState()
    try:
        yield
    finally:
        callers.restore()
