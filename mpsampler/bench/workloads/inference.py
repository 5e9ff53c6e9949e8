"""The workloads about where and how the policy runs."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import psutil

from mpsampler.bench.harness.results import Figure, Row
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.task import Task
from mpsampler.bench.harness.usage import memory_bytes
from mpsampler.bench.workloads.envs import SlowCartPole
from mpsampler.bench.workloads.policies import WaitingPolicy, torch_policy
from mpsampler.bench.workloads.sampling import ParentInference, Sampling
from mpsampler.bench.workloads.standard import CARTPOLE
from mpsampler.bench.workloads.workload import PARENT, Workload, limit, sampler

__all__ = ["inference_workloads"]

_STEP_SECONDS = 500e-6
_WORKERS = 'inference="workers"'


class _StateDictSampling(Sampling):
    """Sends a torch module's ``state_dict()`` in every call."""

    def collect(self) -> int:
        return self._obtain(self._policy.state_dict())


class _LargeModelSampling(Sampling):
    """Notes the memory in use once torch is imported, before there is a model or a worker."""

    def __init__(self, task: Task, inference: str) -> None:
        import torch  # noqa: F401

        self._before = memory_bytes([psutil.Process()])
        self._in_parent = inference == "parent"
        super().__init__(task, inference=inference)

    def collect(self) -> int:
        return self._obtain(None if self._in_parent else self._policy.state_dict())

    def details(self) -> dict[str, float]:
        model = sum(tensor.nbytes for tensor in self._policy.state_dict().values())
        return {**super().details(), "bytes_before": self._before, "model_bytes": model}


def _overlap(task: Task) -> list[Contender]:
    # In both, the wait for all envs' actions is as long as the workers take to step them all.
    # The bare loops wait side by side, each for its own envs, so they lose nothing else.
    bare = replace(task, policy=partial(WaitingPolicy, _STEP_SECONDS))
    ours = replace(task, policy=partial(WaitingPolicy, _STEP_SECONDS / task.workers))
    sequential = replace(limit(bare), name="sequential")
    return [
        sequential,
        sampler(PARENT, ours, versus=sequential.name, target=1.7, runner=ParentInference),
    ]


def _memory(task: Task) -> list[Contender]:
    ours = partial(sampler, task=task, versus=None, runner=_LargeModelSampling)
    return [
        replace(ours(name, inference=inference), watch_memory=True)
        for name, inference in ((PARENT, "parent"), (_WORKERS, "workers"))
    ]


def _memory_figures(rows: Mapping[str, Row]) -> list[Figure]:
    figures = []
    for name, row in rows.items():
        growth = row.details["total_peak_bytes"] - row.details["bytes_before"]
        figures.append(
            Figure.of(
                f"{name}: all processes grow by",
                [growth / row.details["model_bytes"]],
                unit="x the model",
                at_most=1.3 if name == PARENT else None,
                better="lower",
            )
        )
    return figures


def _actor_critic(task: Task) -> list[Contender]:
    def ours(name: str, versus: str, *, critic: bool) -> Contender:
        policy = partial(torch_policy, "actor_critic_policy", critic=critic)
        own = replace(task, policy=policy)
        return sampler(name, own, versus=versus, target=1.0, runner=_StateDictSampling)

    plain = limit(task)
    both = limit(replace(task, policy=partial(torch_policy, "TorchPolicyWithCritic")))
    both = replace(both, name="limit with a critic")
    return [
        plain,
        ours("actor", plain.name, critic=False),
        ours("actor and critic", both.name, critic=True),
        both,
    ]


def inference_workloads() -> list[Workload]:
    return [
        Workload(
            "parent-overlap",
            "CartPole-v1 at 500 us a step, a policy that waits as long as the envs take",
            Task(partial(SlowCartPole, _STEP_SECONDS), partial(WaitingPolicy, _STEP_SECONDS)),
            _overlap,
            steps_per_env=64,
        ),
        Workload(
            "parent-memory",
            "CartPole-v1, a torch MLP of 400 MB",
            replace(CARTPOLE, policy=partial(torch_policy, "LargeModel"), workers=2),
            _memory,
            _memory_figures,
            needs=("torch",),
            steps_per_env=1,
        ),
        Workload(
            "actor-critic",
            "cartpole with ActorCriticPolicy; the limit runs the same networks in torch",
            CARTPOLE,
            _actor_critic,
            needs=("torch",),
            steps_per_env=256,
        ),
    ]
