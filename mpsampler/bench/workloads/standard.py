"""The workloads that set plain sampling against the limit, and against the peers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import PolicyFactory, Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads import envs
from mpsampler.bench.workloads.policies import numpy_mlp, torch_policy
from mpsampler.bench.workloads.sampling import Streaming
from mpsampler.bench.workloads.workload import Workload, limit, sampler

__all__ = [
    "CARTPOLE",
    "CHEETAH",
    "ENVS",
    "PIXELS",
    "PONG",
    "numpy_task",
    "on_env",
    "standard_workloads",
]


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
    envpool_id="Pong-v5",
    envpool_options={"repeat_action_probability": 0.25, "use_fire_reset": False},
)


@dataclass(frozen=True)
class StandardEnv:
    task: Task
    needs: tuple[str, ...] = ()
    steps_per_env: int = 256


ENVS = {
    "cartpole": StandardEnv(CARTPOLE),
    "cheetah": StandardEnv(CHEETAH, ("mujoco",)),
    "pixels": StandardEnv(PIXELS),
    "pong": StandardEnv(PONG, ("ale_py", "cv2"), steps_per_env=32),
}
# On many cores, larger calls would fill the memory with frames, and take the slowest peers minutes.
_MOST_STEPS = 32_768


def on_env(
    env: str, name: str, summary: str, contenders: Callable[[Task], list[Contender]], **fields: Any
) -> Workload:
    """A workload on one of ``ENVS``, by default with its torch policy and its size of call."""
    standard = ENVS[env]
    defaults: dict[str, Any] = {
        "task": standard.task,
        "needs": ("torch", *standard.needs),
        "steps_per_env": standard.steps_per_env,
        "most_steps": _MOST_STEPS,
    }
    return Workload(name, summary, contenders=contenders, **defaults | fields)


def numpy_task(env_id: str) -> Task:
    """The numpy policy, as a new user would run it."""
    return replace(_gymnasium_task(env_id), policy=numpy_mlp)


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
    name: str, *, one_worker: float, small_calls: float, stream: float
) -> list[Workload]:
    """The workload called ``name`` in three more forms, each with its target."""
    task = ENVS[name].task
    workload = partial(Workload, needs=("torch", *ENVS[name].needs))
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
            peers=tuple(PEERS) if task is CARTPOLE else (),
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
    with_peers = partial(on_env, peers=tuple(PEERS))
    return [
        with_peers(
            "cartpole",
            "default",
            "CartPole-v1, numpy MLP",
            _both_kinds,
            task=numpy_task("CartPole-v1"),
            needs=(),
        ),
        with_peers(
            "cartpole",
            "cartpole",
            "CartPole-v1, torch MLP",
            partial(_both_kinds, fragments=0.85, episodes=0.70),
        ),
        with_peers(
            "cheetah",
            "cheetah",
            "HalfCheetah-v5, torch MLP; whole episodes at 1,000 steps an env",
            partial(_both_kinds, fragments=0.93, episodes=0.90, episode_length=1000),
        ),
        with_peers(
            "pixels",
            "pixels",
            "(4, 84, 84) frames at almost no cost, torch MLP on 64 pixels",
            partial(_both_kinds, fragments=0.75, episodes=0.55),
        ),
        with_peers("pong", "pong", "ALE/Pong-v5 with the usual preprocessing, torch CNN", _pong),
        *_ways_of_calling("cartpole", one_worker=0.88, small_calls=0.40, stream=0.85),
        *_ways_of_calling("cheetah", one_worker=0.95, small_calls=0.65, stream=0.93),
        *_ways_of_calling("pixels", one_worker=0.80, small_calls=0.25, stream=0.75),
    ]
