"""PufferLib 3's vector env around the Python envs, with the policy in the parent."""

import multiprocessing
import time
from functools import partial
from typing import Any

import numpy as np
from pufferlib.emulation import GymnasiumPufferEnv  # type: ignore[import-not-found]
from pufferlib.vector import Multiprocessing  # type: ignore[import-not-found]

from mpsampler.bench.errors import BenchError
from mpsampler.bench.harness.runner import Window
from mpsampler.bench.harness.task import EnvFactory, Task
from mpsampler.bench.peers.base import StepLoop
from mpsampler.ipc.process.resources import usable_cpus

__all__ = ["PufferLib"]

_SPIN_SECONDS = 0.5
"""How long its processes spin after their last step."""


def _emulated(env: EnvFactory, buf: Any = None, seed: int = 0) -> Any:
    return GymnasiumPufferEnv(env(), buf=buf)


class PufferLib(StepLoop):
    """With two groups of processes, the first that is ready gets its actions while the other steps.

    Its caller and its processes spin, so the trial also leaves the caller a core of its own.
    """

    @staticmethod
    def choices(task: Task) -> dict[str, list[Any]]:
        layouts = [
            f"{groups}x{cores // groups}"
            for cores in (task.workers - 1, task.workers)
            for groups in (2, 1)
            if cores >= groups
        ]
        return {"groups_x_processes": layouts}

    def __init__(self, task: Task, groups_x_processes: str) -> None:
        if usable_cpus() < 2:
            raise BenchError("spins without yielding, and so needs two cores")
        groups, in_group = map(int, groups_x_processes.split("x"))
        processes = groups * in_group
        count = task.total_envs // processes * processes
        multiprocessing.set_start_method("fork", force=True)  # it follows the global one
        self._envs = Multiprocessing(
            [partial(_emulated, task.env)] * count,
            [()] * count,
            [{}] * count,
            count,
            num_workers=processes,
            batch_size=count // groups,
            sync_traj=False,
            overwork=True,
        )
        super().__init__(task, count // groups)
        self._envs.async_reset()

    def prepare(self) -> None:
        # Between its turns its processes fall asleep, and a step wakes them.
        self._envs.send(self._policy.get_actions(self._envs.recv()[0])[0])

    def trial_window(self, start: float, seconds: float) -> Window:
        self.prepare()
        window = super().trial_window(time.perf_counter(), seconds)
        time.sleep(_SPIN_SECONDS)  # or its processes would slow the setting that is tried next
        return window

    def collect(self) -> int:
        policy, envs, rollout = self._policy, self._envs, self.rollout
        policy.set_param_values(policy.get_param_values())
        steps = 0
        for t in range(rollout.length):
            observations, rewards, terminations, truncations, infos, env_ids, _ = envs.recv()
            # These are views of what its processes overwrite, so store them before sending.
            rollout.observations[t] = observations
            rollout.rewards[t] = rewards
            rollout.terminations[t] = terminations
            rollout.truncations[t] = truncations
            rollout.infos[t] = infos
            # An env whose episode has ended spends the action that it is sent on a reset.
            steps += len(env_ids) - int(np.count_nonzero(terminations | truncations))
            actions, rollout.agent_infos[t] = policy.get_actions(observations)
            envs.send(actions)
            rollout.actions[t] = actions
        return steps

    def close(self) -> None:
        self._envs.close()
