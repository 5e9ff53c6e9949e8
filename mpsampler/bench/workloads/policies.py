"""The workloads' policies, as factories. Torch is imported only when its policy is built."""

import time
from pkgutil import resolve_name
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space

import mpsampler as mps
from mpsampler.bench.harness.task import Array, Policy, Space

__all__ = ["FixedActions", "LargePolicy", "WaitingPolicy", "numpy_mlp", "torch_policy"]


def numpy_mlp(observation_space: Space, action_space: Space) -> Policy:
    return mps.MLPPolicy(observation_space, action_space)


def torch_policy(name: str, observation_space: Space, action_space: Space, **options: Any) -> Any:
    """Build the policy of that name in the module ``torch_policy``."""
    build = resolve_name(f"mpsampler.bench.workloads.torch_policy:{name}")
    return build(observation_space, action_space, **options)


class FixedActions:
    """Goes round a few batches of random actions, so that choosing them costs next to nothing."""

    _BATCHES = 61

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._action_space = action_space
        self._batches: dict[int, list[Array]] = {}
        self._calls = 0

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Array]]:
        size = len(observations)
        if size not in self._batches:
            space = batch_space(self._action_space, size)
            space.seed(0)
            self._batches[size] = [space.sample() for _ in range(self._BATCHES)]
        self._calls += 1
        return self._batches[size][self._calls % self._BATCHES], {}

    def get_param_values(self) -> None:
        return None

    def set_param_values(self, params: None) -> None:
        pass


class WaitingPolicy(mps.MLPPolicy):
    """Takes a set time for each observation, mostly asleep, like a policy on a GPU."""

    def __init__(self, seconds: float, observation_space: Space, action_space: Space) -> None:
        super().__init__(observation_space, action_space)
        self._seconds = seconds

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Array]]:
        deadline = time.perf_counter() + self._seconds * len(observations)
        result = super().get_actions(observations)
        time.sleep(max(0.0, deadline - time.perf_counter()))
        return result


class LargePolicy:
    """The numpy MLP beside 100 MB of parameters that it keeps and never reads.

    A call then costs what it takes to deliver the parameters, and no arithmetic on them.
    """

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._mlp = numpy_mlp(observation_space, action_space)
        self._params: Array | None = None

    def get_actions(self, observations: Array) -> tuple[Any, dict[str, Any]]:
        return self._mlp.get_actions(observations)

    def get_param_values(self) -> Array:
        # Made late, so that the agent that starts the workers is small.
        if self._params is None:
            self._params = np.ones(25_000_000, np.float32)
        self._params[0] += 1
        return self._params

    def set_param_values(self, params: Array) -> None:
        self._params = params
