"""Making and closing the pool whose workers hold a vector env's envs."""

import os
import secrets
from collections.abc import Callable
from typing import Any

from gymnasium.vector import AutoresetMode

from mpsampler.ipc.memory.payload import freeze
from mpsampler.ipc.memory.segments import SegmentPool
from mpsampler.pool.backends.process import ProcessBackend
from mpsampler.pool.desired_state import DesiredState, EnvChange, WorkerState
from mpsampler.pool.options import Options
from mpsampler.pool.pool import WorkerPool
from mpsampler.seeding.search import shared_generators
from mpsampler.vector.env_driver import EnvDriver, EnvFunctions


def make_pool(
    backend: ProcessBackend,
    functions: list[Callable[[], Any]],
    envs_of: list[range],
    mode: AutoresetMode,
    options: Options,
) -> WorkerPool:
    segments = SegmentPool()
    every = [functions[envs.start : envs.stop] for envs in envs_of]
    states = []
    for envs, own, shared in zip(envs_of, every, shared_generators(every), strict=True):
        update = EnvFunctions(own, envs.start, shared)
        payload = freeze(update, "env_fns", segments, inherit=backend.inherits)
        states.append(WorkerState(envs=(EnvChange(payload, "replace", True),)))
    same_step = freeze(mode is AutoresetMode.SAME_STEP, "the mode")
    state, seed = DesiredState(tuple(states)), secrets.randbits(31)
    return WorkerPool(backend, options, segments, EnvDriver, same_step, state, seed)


def close_pool(pool: WorkerPool, pid: int) -> None:
    if os.getpid() == pid:  # a forked child's exit must not stop its parent's workers
        pool.interrupt()
        pool.close()
