"""The workload for an env that the user names."""

import importlib.util
import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import gymnasium as gym
import numpy as np

from mpsampler.bench import envs
from mpsampler.bench.errors import BenchError
from mpsampler.bench.policies import numpy_mlp
from mpsampler.bench.process import BenchProcess
from mpsampler.bench.standard import numpy_task
from mpsampler.bench.workload import Workload, limit, sampler

__all__ = ["Probe", "custom_workload", "probe"]

_CALL_SECONDS = 0.25
_BATCH_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Probe:
    env_id: str
    """With the module that registers it, where that has to be imported."""
    step_seconds: float
    observation_bytes: int
    has_vector_env: bool
    """Whether it has a native vector env with the same observations."""

    def steps_per_env(self, workers: int, envs_per_worker: int) -> int:
        """256 as in the standard workloads, or fewer if a call would be too slow or too large."""
        in_time = _CALL_SECONDS / (self.step_seconds * envs_per_worker)
        in_memory = _BATCH_BYTES / (self.observation_bytes * workers * envs_per_worker)
        return max(1, int(min(256, in_time, in_memory)))


def _registered_id(env_id: str) -> str:
    if ":" in env_id or env_id in gym.registry:
        return env_id
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
        if env_id in gym.registry:
            return f"ale_py:{env_id}"
    elif env_id.startswith("ALE/"):
        raise BenchError('needs ale_py: run pip install ".[atari]" in mpsampler\'s folder')
    return env_id


def _has_vector_env(env_id: str, env: gym.Env[object, object]) -> bool:
    if env.spec is None or env.spec.vector_entry_point is None:
        return False
    vector = envs.make_native_vector(env_id, 1)
    vector.close()
    return bool(vector.single_observation_space == env.observation_space)


def _probe(env_id: str) -> Probe:
    env_id = _registered_id(env_id)
    with closing(envs.make_env(env_id)) as env:
        # Spaces that the policy cannot handle should fail here, before anything is measured.
        numpy_mlp(env.observation_space, env.action_space)
        observation, _ = env.reset(seed=0)
        times = []
        for _ in range(20):
            action = env.action_space.sample()
            start = time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            times.append(time.perf_counter() - start)
            if terminated or truncated:
                env.reset()
        size = np.asarray(observation).nbytes
        return Probe(env_id, float(np.median(times)), size, _has_vector_env(env_id, env))


def probe(env_id: str) -> Probe:
    """Build the env once, in a process of its own."""
    try:
        with BenchProcess(partial(_probe, env_id)) as process:
            process.receive()
            process.send(lambda found: found)
            found: Probe = process.receive()
    except BenchError as error:
        raise BenchError(f"--env {env_id}: {error}") from None
    return found


def custom_workload(env_id: str, workers: int | None, envs_per_worker: int | None) -> Workload:
    """Fragments only: an unknown env's episodes may be too long to hold, or never end."""
    found = probe(env_id)
    workload = Workload(
        env_id,
        "numpy MLP",
        numpy_task(found.env_id),
        lambda task: [limit(task), sampler("fragments", task)],
        has_peers=True,
    ).laid_out(workers, envs_per_worker)
    steps_per_env = found.steps_per_env(workload.task.workers, workload.task.envs_per_worker)
    return replace(workload, steps_per_env=steps_per_env).laid_out(None, None)
