"""TorchRL's multi-process collector, which like mpsampler runs the policy in its workers.

Its asynchronous collector is left out: it samples ahead with old parameters, which is another job.
"""

import multiprocessing
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict.nn import TensorDictModule
from torchrl.collectors import MultiSyncCollector
from torchrl.envs import GymWrapper, SerialEnv

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.task import EnvFactory, Policy, Task
from mpsampler.bench.peers.base import PeerRunner
from mpsampler.ipc.system.host import START_METHOD

__all__ = ["TorchRL"]


class _Adapter(torch.nn.Module):
    """Holds the policy's parameters as tensors, so that TorchRL's weight update carries them."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._loaded = 0
        self._named = isinstance(policy.get_param_values(), dict)
        self.params = torch.nn.ParameterDict(
            {name: torch.nn.Parameter(values, False) for name, values in self._tensors().items()}
        )
        self.version = torch.nn.Parameter(torch.zeros((), dtype=torch.int64), False)

    def _tensors(self) -> dict[str, torch.Tensor]:
        params = self._policy.get_param_values()
        named = params if self._named else {"flat": params}
        return {name: torch.from_numpy(values) for name, values in named.items()}

    def publish(self) -> None:
        for name, values in self._tensors().items():
            self.params[name].copy_(values)
        self.version.add_(1)

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if (version := int(self.version)) != self._loaded:
            named = {name: values.numpy() for name, values in self.params.items()}
            self._policy.set_param_values(named if self._named else named["flat"])
            self._loaded = version
        actions, infos = self._policy.get_actions(observations.numpy())
        return tuple(map(torch.from_numpy, (actions, *infos.values())))


def _wrapped(env: EnvFactory) -> Any:
    return GymWrapper(env(), categorical_action_encoding=True)


def _worker_env(env: EnvFactory, count: int, batched_by: str) -> Any:
    if batched_by == "SerialEnv":
        return SerialEnv(count, partial(_wrapped, env))
    vector = SyncVectorEnv([env] * count, autoreset_mode=AutoresetMode.SAME_STEP)
    return GymWrapper(vector, categorical_action_encoding=True)


class TorchRL(PeerRunner):
    policy_in_parent = False

    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        return {"batched_by": ["SyncVectorEnv", "SerialEnv"], "use_buffers": [True, False]}

    def __init__(self, task: Task, batched_by: str, use_buffers: bool) -> None:
        if task.device:
            raise BenchError("runs the policy in its workers, not in the caller")
        # TorchRL follows the global start method. Spawning would import it again for each trial.
        multiprocessing.set_start_method(START_METHOD, force=True)
        policy = task.make_policy()
        _, infos = policy.get_actions(np.array([task.spaces()[0].sample()]))
        self._adapter = _Adapter(policy)
        self._collector = MultiSyncCollector(
            [partial(_worker_env, task.env, task.envs_per_worker, batched_by)] * task.workers,
            TensorDictModule(self._adapter, in_keys=["observation"], out_keys=["action", *infos]),
            frames_per_batch=-(-task.steps // task.total_envs) * task.total_envs,
            use_buffers=use_buffers,
        )
        self._collector.set_seed(0)
        self._batches = iter(self._collector)

    def collect(self) -> int:
        self._adapter.publish()
        self._collector.update_policy_weights_()
        self._batch = next(self._batches)
        return int(self._batch.numel())

    def close(self) -> None:
        self._collector.shutdown()
