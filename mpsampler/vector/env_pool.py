"""Making the pool whose workers hold a vector env's envs."""

import hashlib
import itertools
import pickle
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from mpsampler.data.spec import EnvSpec
from mpsampler.envs.group import common_spec
from mpsampler.errors import SamplerError
from mpsampler.ipc.memory.payload import freeze
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.pool.backends.process import ProcessBackend
from mpsampler.pool.barrier import Barrier
from mpsampler.pool.desired_state import DesiredState, EnvChange, WorkerState
from mpsampler.pool.options import Options
from mpsampler.pool.pool import WorkerPool
from mpsampler.pool.protocol import Describe
from mpsampler.seeding.generators import derive
from mpsampler.seeding.search import shared_generators
from mpsampler.vector.driver import Adapt, EnvDescription, EnvDriver, EnvFunctions
from mpsampler.vector.joint import check_same_members

_pools: "weakref.WeakSet[WorkerPool]" = weakref.WeakSet()


def make_pool(
    functions: Sequence[Callable[[], object]],
    envs_of: list[range],
    options: Options,
    *,
    same_step: bool,
    adapt: Adapt,
) -> WorkerPool:
    backend, segments = ProcessBackend(options), SegmentPool()
    every = [functions[envs.start : envs.stop] for envs in envs_of]
    states = []
    for envs, own, shared in zip(envs_of, every, shared_generators(every), strict=True):
        update = EnvFunctions(own, envs.start, shared, adapt)
        payload = freeze(update, "env_fns", segments, inherit=backend.inherits)
        states.append(WorkerState(envs=(EnvChange(payload, "replace", True),)))
    mode, state = freeze(same_step, "the mode"), DesiredState(tuple(states))
    pool = WorkerPool(backend, options, segments, EnvDriver, mode, state, _seed(), "vector env")
    _pools.add(pool)
    return pool


def _seed() -> int:
    """From numpy's global generator, which it leaves as it is, so that a seeded script repeats.

    Vector envs that are open at the same time get different ones.
    """
    state = hashlib.sha256(pickle.dumps(np.random.get_state(legacy=False))).hexdigest()
    taken = {pool.seed for pool in list(_pools) if not pool.closed}
    seeds = (derive(state, index=index) for index in itertools.count())
    return next(seed for seed in seeds if seed not in taken)


def describe(pool: WorkerPool) -> tuple[list[EnvDescription], EnvSpec]:
    """Have the workers build their envs. Returns what each is like, and what is common to all."""
    pool.begin()
    described = Barrier(
        pool, pool.available, lambda worker: pool.send(worker, Describe())
    ).results()
    for worker, (_, outline) in described.items():
        pool.expect(worker, outline)
    pool.failures.succeeded(pool.available)
    descriptions: list[EnvDescription] = [one for own, _ in described.values() for one in own]
    specs = [EnvSpec(own.observation_space, own.action_space) for own in descriptions]
    try:
        check_same_members([own.members for own in descriptions])
        return descriptions, common_spec(specs, "env")
    except ValueError as error:
        raise SamplerError(str(error)) from None  # a RuntimeError, as from gymnasium's own
