"""The workload for an env that the user names."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import mpsampler as mps
from mpsampler.bench.errors import BenchError, require
from mpsampler.bench.harness.process import BenchProcess
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import Space, Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads import envs
from mpsampler.bench.workloads.standard import numpy_task
from mpsampler.bench.workloads.workload import Workload, limit, sampler
from mpsampler.data.multi_agent import env_steps_of
from mpsampler.envs import resolver
from mpsampler.envs.adapters.vector import is_vector
from mpsampler.rollout.agents.action_masks import mask_in
from mpsampler.rollout.agents.loading import open_agent
from mpsampler.rollout.agents.policies import RandomPolicy

__all__ = ["Probe", "custom_workload", "probe"]

_CALL_SECONDS = 0.25
_BATCH_BYTES = 256 * 2**20
_PROBE_STEPS = 20


@dataclass(frozen=True)
class Probe:
    """What a few steps of an env show about it."""

    name: str
    random_actions: bool
    """Whether the MLP cannot play it."""
    num_envs: int | None
    """Set if it is itself a vector env."""
    has_vector_env: bool
    """Whether it has a native vector env with the same observations."""
    step_seconds: float = 0.0
    step_bytes: float = 0.0

    @property
    def policy_name(self) -> str:
        return "random actions" if self.random_actions else "a 64x64 numpy MLP"

    def task(self) -> Task:
        task = numpy_task(self.name)
        if self.num_envs:
            env = partial(_make_seeded, self.name)
            return replace(
                task, env=env, policy=_random_policy, envs_per_worker=self.num_envs, vectorized=True
            )
        if self.random_actions:
            env = partial(_make_for_random_actions, self.name)
            return replace(task, env=env, policy=partial(_random_agent, self.name))
        return task

    def steps_per_env(self, workers: int, envs_per_worker: int) -> int:
        """256 as in the standard workloads, or fewer if a call would be too slow or too large."""
        in_time = _CALL_SECONDS / (self.step_seconds * envs_per_worker)
        in_memory = _BATCH_BYTES / (self.step_bytes * workers * envs_per_worker)
        return max(1, int(min(256, in_time, in_memory)))


def _make_seeded(name: str, seed: int = 0) -> Any:
    return resolver.make_env(name, seed)


def _make_for_random_actions(name: str, seed: int = 0) -> Any:
    return resolver.make_env(open_agent("random", env=name).stepped_env(), seed)


def _random_agent(name: str, *_: Space) -> Any:
    return open_agent("random", env=name).policy


def _random_policy(_: Space, action_space: Space) -> Any:
    return RandomPolicy(action_space)


def _suits_mlp(env: Any) -> bool:
    """Whether it has one agent, with numbers for observations and a plain choice of actions."""
    if not isinstance(env, gym.Env) or not envs.can_flatten(env.observation_space):
        return False
    actions = env.action_space
    continuous = isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)
    if not (continuous or isinstance(actions, gym.spaces.Discrete)):
        return False
    masks = [mask_in(holder, actions) for holder in env.reset(seed=0)]
    return all(mask is None for mask in masks) and not env.has_wrapper_attr("action_masks")


def _has_vector_env(name: str, env: gym.Env[Any, Any]) -> bool:
    # A factory may wrap the env, and its vector env would lack the wrappers.
    if env.spec is None or env.spec.vector_entry_point is None or not name.endswith(env.spec.id):
        return False
    with closing(envs.make_native_vector(name, 1)) as vector:
        return bool(vector.single_observation_space == env.observation_space)


def _probe(name: str) -> Probe:
    with closing(resolver.make_env(name)) as env:
        suits_mlp = _suits_mlp(env)
        num_envs = env.num_envs if is_vector(env) else None
        found = Probe(name, not suits_mlp, num_envs, suits_mlp and _has_vector_env(name, env))
    task = found.task()
    options: dict[str, Any] = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    with mps.LocalSampler(task.make_policy(), task.env, **options) as local:
        local.obtain_samples(0, 1)  # the first reset is often slow
        start = time.perf_counter()
        batch = local.obtain_samples(0, _PROBE_STEPS)
        seconds, steps = time.perf_counter() - start, env_steps_of(batch)
    return replace(found, step_seconds=seconds / steps, step_bytes=batch.nbytes / steps)


def probe(name: str) -> Probe:
    """Step the env a few times, in a process of its own."""
    try:
        if name.startswith("ALE/"):
            require(["ale_py"])
        with BenchProcess(partial(_probe, name)) as process:
            process.receive()
            process.send(lambda found: found)
            found: Probe = process.receive()
    except BenchError as error:
        raise BenchError(f"--env {name}: {error}") from None
    return found


def _beside_the_limit(task: Task) -> list[Contender]:
    return [limit(task), sampler("fragments", task)]


def _beside_one_process(task: Task) -> list[Contender]:
    """For envs that the bare loop cannot step. The ratio is then the gain from more processes."""
    one = replace(task, workers=1, steps=task.steps // task.workers)
    local = sampler("LocalSampler", one, versus=None, sampler_class=mps.LocalSampler)
    return [local, sampler("MultiprocessingSampler", task, versus=local.name)]


def custom_workload(name: str, workers: int | None, envs_per_worker: int | None) -> Workload:
    """Fragments only: an unknown env's episodes may be too long to hold, or never end."""
    found = probe(name)
    workload = Workload(
        name,
        found.policy_name,
        found.task(),
        _beside_one_process if found.random_actions else _beside_the_limit,
        peers=() if found.random_actions else tuple(PEERS),
    ).laid_out(workers, found.num_envs or envs_per_worker)
    steps_per_env = found.steps_per_env(workload.task.workers, workload.task.envs_per_worker)
    return replace(workload, steps_per_env=steps_per_env).laid_out(None, None)
