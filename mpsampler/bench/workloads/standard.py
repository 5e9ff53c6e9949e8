"""The workloads that set plain sampling against the limit, and against the peers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import mpsampler as mps
from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import PolicyFactory, Task
from mpsampler.bench.workloads import envs
from mpsampler.bench.workloads.policies import numpy_mlp, torch_policy
from mpsampler.bench.workloads.sampling import Streaming
from mpsampler.bench.workloads.workload import Workload, limit, sampler

__all__ = ["CARTPOLE", "CHEETAH", "PIXELS", "PONG", "numpy_task", "standard_workloads"]


def _torch(network: str) -> PolicyFactory:
    return partial(torch_policy, "TorchPolicy", network=network)


def _gymnasium_task(env_id: str) -> Task:
    return Task(partial(envs.make_env, env_id), _torch("mlp"), envpool_id=env_id)


CARTPOLE = _gymnasium_task("CartPole-v1")
CHEETAH = _gymnasium_task("HalfCheetah-v5")
PIXELS = Task(envs.PixelsEnv, _torch("corner"))
PONG = Task(
    envs.make_pong,
    _torch("cnn"),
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


def _fragments(target: float, task: Task) -> list[Contender]:
    return [limit(task), sampler("fragments", task, target=target)]


def _stream(target: float, task: Task) -> list[Contender]:
    return [limit(task), sampler("stream", task, target=target, runner=Streaming)]


def _idle_figures(rows: Mapping[str, Row]) -> list[Figure]:
    percent = 100 * rows["fragments"].details["idle_cpu"]
    return [Figure.of("CPU while idle", [percent], unit="% of a core", at_most=0)]


def _ways_of_calling(
    name: str, task: Task, *, one_worker: float, small_calls: float, stream: float
) -> list[Workload]:
    """The workload called ``name`` in three more forms, each with its target."""
    workload = partial(Workload, needs=("torch", "mujoco") if task is CHEETAH else ("torch",))
    return [
        workload(
            f"one-worker-{name}",
            f"{name} with one worker, beside one bare loop",
            replace(task, workers=1),
            partial(_fragments, one_worker),
            steps_per_env=256,
        ),
        workload(
            # Stored baselines know the first of these by its short name.
            "small-calls" if task is CARTPOLE else f"small-calls-{name}",
            f"{name} with one step of each env a call",
            task,
            partial(_fragments, small_calls),
            _idle_figures,
            has_peers=task is CARTPOLE,
            steps_per_env=1,
        ),
        workload(
            f"stream-{name}",
            f"{name} as a stream, with new parameters after each batch",
            replace(task, steps=2048),
            partial(_stream, stream),
        ),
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
            PONG,
            _pong,
            needs=("torch", "ale_py", "cv2"),
        ),
        *_ways_of_calling("cartpole", CARTPOLE, one_worker=0.88, small_calls=0.40, stream=0.85),
        *_ways_of_calling("cheetah", CHEETAH, one_worker=0.95, small_calls=0.65, stream=0.93),
        *_ways_of_calling("pixels", PIXELS, one_worker=0.80, small_calls=0.25, stream=0.75),
    ]
