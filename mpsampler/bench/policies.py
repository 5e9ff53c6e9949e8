"""The workloads' policies, as factories. Torch is imported only when its policy is built."""

from typing import Any

import numpy as np

import mpsampler as mps
from mpsampler.bench.task import Array, Policy, Space

__all__ = ["LargePolicy", "numpy_mlp", "torch_policy"]


def numpy_mlp(observation_space: Space, action_space: Space) -> Policy:
    return mps.MLPPolicy(observation_space, action_space)


def torch_policy(network: str, observation_space: Space, action_space: Space) -> Policy:
    from mpsampler.bench.torch_policy import TorchPolicy

    return TorchPolicy(network, observation_space, action_space)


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
