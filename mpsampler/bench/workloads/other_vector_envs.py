"""The workloads of the vector envs for PettingZoo and for Tianshou."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import mpsampler as mps
from mpsampler.bench.harness.rounds import Contender
from mpsampler.bench.harness.runner import Runner
from mpsampler.bench.harness.task import Task
from mpsampler.bench.workloads.envs import make_simple_spread
from mpsampler.bench.workloads.limit import BareMultiAgentLoop
from mpsampler.bench.workloads.policies import FixedActions
from mpsampler.bench.workloads.standard import ENVS, on_env
from mpsampler.bench.workloads.workload import VECTOR_ENV, Workload
from mpsampler.ipc.system.host import START_METHOD

__all__ = ["other_vector_env_workloads"]

_LOOP, _SUBPROC = "plain loop", "SubprocVectorEnv"
_TIANSHOU = "mpsampler.bench.peers.with_tianshou"


class _ByRow(Runner):
    """One step of all envs a call, with a row for each agent and same-step resets."""

    def __init__(self, task: Task, make: Callable[[Task], Any]) -> None:
        self._envs, self._policy, self._count = make(task), task.make_policy(), task.total_envs
        self._observations, _ = self._envs.reset(seed=0)

    def collect(self) -> int:
        self._observations = self._envs.step(self._policy.get_actions(self._observations)[0])[0]
        return self._count


class _ByAgent(_ByRow):
    """The same with dicts by agent."""

    def collect(self) -> int:
        get_actions = self._policy.get_actions
        actions = {agent: get_actions(own)[0] for agent, own in self._observations.items()}
        self._observations = self._envs.step(actions)[0]
        return self._count


def _ours(kind: type[mps.MultiprocessingVectorEnv], task: Task) -> Any:
    return kind([task.env] * task.total_envs, n_workers=task.workers, autoreset_mode="SameStep")


def _supersuit(task: Task) -> Any:
    import supersuit

    env = supersuit.pettingzoo_env_to_vec_env_v1(task.env())
    return supersuit.concat_vec_envs_v1(env, task.total_envs, num_cpus=task.workers)


def _agilerl(task: Task) -> Any:
    from agilerl.vector.pz_async_vec_env import AsyncPettingZooVecEnv

    return AsyncPettingZooVecEnv([task.env] * task.total_envs, context=START_METHOD)


def _spread(task: Task) -> list[Contender]:
    in_one = replace(task, workers=1, envs_per_worker=task.total_envs)
    rows = partial(_ByRow, task, partial(_ours, mps.MultiprocessingVectorEnv))
    agents = partial(_ByAgent, task, partial(_ours, mps.MultiAgentVectorEnv))
    peers: dict[str, Callable[[], Runner]] = {
        "SuperSuit": partial(_ByRow, task, _supersuit),
        "AgileRL": partial(_ByAgent, task, _agilerl),
    }
    return [
        Contender(_LOOP, [partial(BareMultiAgentLoop, in_one, 0)]),
        Contender(VECTOR_ENV, [rows], _LOOP, target=1.5),
        Contender("MultiAgentVectorEnv", [agents], _LOOP, target=1.5),
        *(
            Contender(name, [build], _LOOP, peer=True, optional=True)
            for name, build in peers.items()
            if find_spec(name.lower())
        ),
    ]


def _collector(task: Task, vector_env: str) -> Runner:
    from mpsampler.bench.peers.with_tianshou import Tianshou

    return Tianshou(task, vector_env)


def _tianshou(task: Task) -> list[Contender]:
    def contender(name: str, versus: str | None, **fields: Any) -> Contender:
        build = partial(_collector, task, name)
        return Contender(name, [build], versus, imports=(_TIANSHOU,), warm_ups=1, **fields)

    return [
        contender(_SUBPROC, None, peer=True),
        contender(VECTOR_ENV, _SUBPROC, target=1.0),
        contender("ShmemVectorEnv", _SUBPROC, peer=True),
    ]


def other_vector_env_workloads() -> list[Workload]:
    return [
        Workload(
            "vector-env-spread",
            "MPE's simple_spread on vector envs, with fixed actions; env steps",
            Task(make_simple_spread, FixedActions),
            _spread,
            needs=("pettingzoo", "mpe2"),
            steps_per_env=1,
        ),
        *(
            on_env(
                env,
                f"tianshou-{env}",
                f"{env} under Tianshou's Collector, with fixed actions",
                _tianshou,
                task=replace(ENVS[env].task, policy=FixedActions, envs_per_worker=envs),
                needs=("tianshou", *ENVS[env].needs),
                steps_per_env=16,
            )
            for env, envs in [("cartpole", 8), ("cheetah", 8), ("pong", 4)]
        ),
    ]
