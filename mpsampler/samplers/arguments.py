"""Checking those of a sampler's arguments that are more than a number, and building from them."""

from collections.abc import Mapping, Sequence
from typing import Any

from mpsampler.data.arguments import one_of, whole_number
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.ipc.process.resources import available_memory
from mpsampler.policies.filters import MeanStdFilter, check_replacement, emptied
from mpsampler.pool.backends.base import Backend
from mpsampler.pool.context import Filters
from mpsampler.pool.desired_state import DesiredState, WorkerState
from mpsampler.pool.options import Options
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.protocol import Reset
from mpsampler.samplers.freezing import Freezer
from mpsampler.samplers.requests import Requests
from mpsampler.samplers.tasks import Candidates, TaskList
from mpsampler.seeding.generators import for_this_rank
from mpsampler.workers.factory import WorkerFactory, make_driver

# Well below what any real one takes, so that only a hopeless number is refused.
_LEAST_ENV_BYTES = 1 << 10
_LEAST_WORKER_BYTES = 8 << 10
_LEAST_PROCESS_BYTES = 1 << 20


def choose_factory(factory: WorkerFactory | None, **arguments: Any) -> WorkerFactory:
    if factory is None:
        return WorkerFactory(**arguments)
    if not isinstance(factory, WorkerFactory):
        raise TypeError(f"worker_factory must be a WorkerFactory, not {factory!r}.")
    if both := [name for name, value in arguments.items() if value is not None]:
        raise TypeError(f"Give {', '.join(both)} to the WorkerFactory, not to the sampler too.")
    return factory


def new_pool(
    agents: Any, envs: Any, factory: WorkerFactory, options: Options, backend: Backend
) -> tuple[WorkerPool, Freezer]:
    """A pool whose workers will hold these, and what freezes its later updates."""
    _check_room(factory, backend)
    segments = SegmentPool()
    freezer = Freezer(factory, segments, options, backend)
    state = DesiredState((WorkerState(),) * factory.n_workers)
    state = state.after(freezer.initial(agents, envs))._replace(version=0)
    frozen = freezer.payload(factory, "the worker class or its arguments", inherit=backend.inherits)
    seed = for_this_rank(factory.seed)
    return WorkerPool(backend, options, segments, make_driver, frozen, state, seed), freezer


def _check_room(factory: WorkerFactory, backend: Backend) -> None:
    """Refuse more workers or envs than could fit in memory, before any is built."""
    n_workers, n_envs = factory.n_workers, factory.worker_args.get("n_envs") or 1
    if backend.shares_memory:
        worker_bytes = _LEAST_PROCESS_BYTES if backend.parallel else _LEAST_WORKER_BYTES
        least = n_workers * (worker_bytes + n_envs * _LEAST_ENV_BYTES)
    else:  # only the plans for the envs are on this machine
        least = n_workers * (_LEAST_WORKER_BYTES + n_envs * 64)
    if least > (available := available_memory()):
        raise ValueError(
            f"n_workers={n_workers:,} and n_envs={n_envs:,} need more than {least:,} bytes, but "
            f"only {available:,} bytes of memory are available."
        )


def initial_filters(given: Any) -> Filters | None:
    if given is None or isinstance(given, MeanStdFilter):
        return None if given is None else Filters(given, {})
    if not isinstance(given, dict) or not given:
        raise TypeError(f"observation_filter must be a MeanStdFilter, not {given!r}.")
    first = next(iter(given.values()))
    for own in given.values():
        check_replacement(first, own)
    return Filters(emptied(first), dict(given))


def replaced_filters(old: Filters | None, given: Any, multi_agent: bool) -> Filters:
    if old is None:
        raise ValueError("The sampler was made without observation_filter, and cannot gain one.")
    if multi_agent and not isinstance(given, dict):
        raise TypeError("With multi-agent envs, assign a dict from policy ids to filters.")
    for new in given.values() if multi_agent else [given]:
        check_replacement(old.common, new)
    return Filters(old.common, dict(given)) if multi_agent else Filters(given, {})


def task_list(
    count: int, seeds: Any, options: Any, parameters: Any, errors: str, requests: Requests
) -> TaskList:
    one_of("errors", errors, "raise", "skip")
    resets = _resets(count, seeds, options, requests.freezer)
    candidates = None if parameters is None else _candidates(count, parameters, requests)
    literal_seeds = [seed for seed, _ in resets if seed is not None]
    return TaskList(count, literal_seeds, resets, candidates, skips=errors == "skip")


def _candidates(count: int, parameters: Any, requests: Requests) -> Candidates:
    given = _one_for_each("parameters", parameters, count)
    for index, own in enumerate(given):
        if isinstance(own, list):  # in an update, it would stand for the workers
            raise TypeError(f"parameters[{index}] is a list. Pass a dict, a tuple or an array.")
    return Candidates(given, lambda own: requests.make(own, None).changes)


def _resets(count: int, seeds: Any, options: Any, freezer: Freezer) -> Sequence[Reset]:
    """What each episode's reset is given; empty if the caller has not said."""
    if seeds is None and options is None:
        return ()
    every_seed: list[int | None] = [None] * count
    if seeds is not None:
        given = _one_for_each("reset_seeds", seeds, count)
        every_seed = [whole_number("Each of reset_seeds", seed, 0) for seed in given]
    if options is None or isinstance(options, Mapping):
        frozen = [freezer.reset_options(options, inline=True)] * count
    else:
        given = _one_for_each("reset_options", options, count)
        frozen = [freezer.reset_options(own, inline=True) for own in given]
    return list(zip(every_seed, frozen, strict=True))


def _one_for_each(name: str, values: Any, count: int) -> Sequence[Any]:
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a list with one item for each episode, not {values!r}.")
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} items, but there are {count} episodes.")
    return list(values)
