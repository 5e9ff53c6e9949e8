"""The workloads in which the caller picks the actions, set against bare loops of envs alone."""

from dataclasses import replace
from functools import partial

from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import Task
from mpsampler.bench.peers import PEERS
from mpsampler.bench.workloads.policies import FixedActions, torch_policy
from mpsampler.bench.workloads.sampling import ParentInference
from mpsampler.bench.workloads.standard import ENVS, on_env
from mpsampler.bench.workloads.vector_env import Receiving, Stepping, storing_vector_env
from mpsampler.bench.workloads.workload import PARENT, VECTOR_ENV, Workload, limit, sampler

__all__ = ["BARE_ENVS", "caller_workloads"]

BARE_ENVS = "bare env loops"


def _bare_envs(task: Task) -> Contender:
    return replace(limit(replace(task, policy=FixedActions, device=None)), name=BARE_ENVS)


def _fixed(task: Task, *, vector_env: float, parent: float) -> list[Contender]:
    return [
        _bare_envs(task),
        sampler(PARENT, task, versus=BARE_ENVS, target=parent, runner=ParentInference),
        Contender(VECTOR_ENV, [partial(Stepping, task)], BARE_ENVS, target=vector_env),
        Contender("recv and send", [partial(Receiving, task, 1 / 2)], VECTOR_ENV, target=0.9),
    ]


def _on_device(task: Task, *, target_on_gpu: float | None) -> list[Contender]:
    # The sampler gets the module itself, and moves the observations to its device.
    module = replace(task, policy=partial(torch_policy, "Actor"))
    target = target_on_gpu if task.device == "cuda" else None
    return [
        _bare_envs(task),
        sampler(PARENT, module, versus=BARE_ENVS, target=target, runner=ParentInference),
        storing_vector_env(task, BARE_ENVS),
    ]


def caller_workloads() -> list[Workload]:
    def fixed(env: str, *, vector_env: float, parent: float) -> Workload:
        return on_env(
            env,
            f"fixed-{env}",
            f"{env} with fixed actions from the caller, beside bare env loops",
            partial(_fixed, vector_env=vector_env, parent=parent),
            task=replace(ENVS[env].task, policy=FixedActions),
            needs=ENVS[env].needs,
            steps_per_env=64,
        )

    def on_device(env: str, network: str, target_on_gpu: float | None = None) -> Workload:
        policy = partial(torch_policy, "ActorOnDevice")
        return on_env(
            env,
            f"device-{env}",
            f"{env} with {network} in the caller, beside bare env loops",
            partial(_on_device, target_on_gpu=target_on_gpu),
            task=replace(ENVS[env].task, policy=policy, device="cpu"),
            peers=tuple(PEERS),
        )

    return [
        fixed("cartpole", vector_env=0.69, parent=0.56),
        fixed("cheetah", vector_env=0.74, parent=0.68),
        fixed("pixels", vector_env=0.28, parent=0.28),
        on_device("cartpole", "the MLP"),
        on_device("cheetah", "the MLP"),
        on_device("pixels", "the Nature CNN"),
        on_device("pong", "the Nature CNN", 0.85),
    ]
