"""The workloads that set plain sampling against the limit, and against the peers."""

from dataclasses import replace
from functools import partial

import mpsampler as mps
from mpsampler.bench import envs
from mpsampler.bench.policies import numpy_mlp, torch_policy
from mpsampler.bench.rounds import Contender
from mpsampler.bench.task import Task
from mpsampler.bench.workload import Workload, limit, sampler

__all__ = ["CARTPOLE", "CHEETAH", "PIXELS", "numpy_task", "standard_workloads"]


def _gymnasium_task(env_id: str) -> Task:
    return Task(partial(envs.make_env, env_id), partial(torch_policy, "mlp"), envpool_id=env_id)


CARTPOLE = _gymnasium_task("CartPole-v1")
CHEETAH = _gymnasium_task("HalfCheetah-v5")
PIXELS = Task(envs.PixelsEnv, partial(torch_policy, "corner"))
_PONG = Task(
    envs.make_pong,
    partial(torch_policy, "cnn"),
    steps=1024,
    envpool_id="Pong-v5",
    envpool_options={"repeat_action_probability": 0.25, "use_fire_reset": False},
)


def numpy_task(env_id: str) -> Task:
    """The numpy policy on every core, as a new user would run it."""
    return replace(_gymnasium_task(env_id), policy=numpy_mlp, workers=mps.WorkerFactory().n_workers)


def _both_kinds(
    task: Task,
    fragments: float | None = None,
    episodes: float | None = None,
    episode_length: int | None = None,
) -> list[Contender]:
    # A call too small for one episode from each env would leave some of them out.
    whole = replace(task, steps=episode_length * task.total_envs) if episode_length else task
    return [
        limit(task),
        sampler("fragments", task, target=fragments),
        sampler("whole episodes", whole, target=episodes, fragments=False),
    ]


def _pong(task: Task) -> list[Contender]:
    vector_env = partial(envs.make_vector_pong, task.envs_per_worker)
    return [
        limit(task),
        sampler("fragments", task),
        sampler("fragments, ALE's vector env", task, vector_env=vector_env),
    ]


def standard_workloads() -> list[Workload]:
    with_peers = partial(Workload, has_peers=True)
    return [
        with_peers(
            "default",
            "CartPole-v1, numpy MLP",
            numpy_task("CartPole-v1"),
            _both_kinds,
            steps_per_env=256,
        ),
        with_peers(
            "cartpole",
            "CartPole-v1, torch MLP",
            CARTPOLE,
            partial(_both_kinds, fragments=0.85, episodes=0.70),
            needs=("torch",),
        ),
        with_peers(
            "cheetah",
            "HalfCheetah-v5, torch MLP; whole episodes at 1,000 steps an env",
            CHEETAH,
            partial(_both_kinds, fragments=0.93, episodes=0.90, episode_length=1000),
            needs=("torch", "mujoco"),
        ),
        with_peers(
            "pixels",
            "(4, 84, 84) frames at almost no cost, torch MLP on 64 pixels",
            PIXELS,
            partial(_both_kinds, fragments=0.75, episodes=0.55),
            needs=("torch",),
        ),
        with_peers(
            "pong",
            "ALE/Pong-v5 with the usual preprocessing, torch CNN",
            _PONG,
            _pong,
            needs=("torch", "ale_py", "cv2"),
        ),
        with_peers(
            "small-calls",
            "CartPole-v1, torch MLP, one step of each env a call",
            CARTPOLE,
            lambda task: [limit(task), sampler("fragments", task, target=0.40)],
            needs=("torch",),
            steps_per_env=1,
        ),
    ]
