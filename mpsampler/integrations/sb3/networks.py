"""Copies of an SB3 policy, and of its weights, that can be sent to workers."""

import copy
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch.overrides import TorchFunctionMode

from mpsampler.data.fields import to_numpy
from mpsampler.integrations.sb3.digests import digest

#: The one network that each of these acts with. Its critics and targets need not travel.
_ACTS_WITH: dict[Any, str] = {
    SACPolicy._predict: "actor",
    TD3Policy._predict: "actor",
    DQNPolicy._predict: "q_net",
}
_SETTINGS = (int, float, str, np.generic, types.FunctionType, types.MethodType)
# These change at every update or action, and a worker's copy has no use for the model's.
_WORKING_STATE = (torch.optim.Optimizer, Distribution)
# What every module has is either described on its own, or has no effect on a worker's copy.
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))


class _Detaching(TorchFunctionMode):
    """A policy keeps its last distribution, whose tensors are in a graph and refuse deepcopy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


def uncompiled(policy: BasePolicy) -> BasePolicy:
    """The policy inside what ``torch.compile`` returns, or else ``policy`` itself."""
    return getattr(policy, "_orig_mod", policy)


def acting_copy(policy: BasePolicy) -> BasePolicy:
    """A copy on the CPU, in evaluation mode and without optimisers."""
    policy = uncompiled(policy)
    optimisers = (getattr(module, "optimizer", None) for module in policy.modules())
    left_out: dict[int, Any] = {id(optimiser): None for optimiser in optimisers if optimiser}
    with _Detaching():
        result = copy.deepcopy(policy, left_out)
    result.set_training_mode(False)
    return result.cpu()


def acting_module(policy: BasePolicy) -> torch.nn.Module:
    """The part of the policy whose weights decide its actions."""
    policy = uncompiled(policy)
    stock = type(policy).predict is BasePolicy.predict
    return policy.get_submodule(_ACTS_WITH.get(type(policy)._predict, "") if stock else "")


def acting_weights(policy: BasePolicy) -> dict[str, Any]:
    """The ``state_dict`` of ``acting_module``, on the CPU."""
    weights = acting_module(policy).state_dict()
    return {key: value.cpu() if torch.is_tensor(value) else value for key, value in weights.items()}


def structure(policy: BasePolicy) -> list[Any]:
    """A value that changes when new weights alone would leave a copy of the policy behind.

    Pruning, compiling or replacing a layer changes it, as does any change to an attribute of the
    policy or of a layer.
    """
    modules = (uncompiled(policy), *acting_module(policy).modules())
    return [item for module in modules for item in _describe(module)]


def _describe(module: torch.nn.Module) -> Iterator[Any]:
    yield module, type(module), *module._forward_hooks, *module._forward_pre_hooks
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            yield name, tensor.shape, tensor.dtype
            if name in module._non_persistent_buffers_set:
                yield to_numpy(tensor).tobytes()
    for name, value in vars(module).items():
        if name in _MODULE_ATTRIBUTES:
            continue
        if isinstance(value, _SETTINGS):
            yield name, value
        elif isinstance(value, np.ndarray | torch.Tensor):
            yield name, to_numpy(value).tobytes()
        elif value is not None and not isinstance(value, _WORKING_STATE):
            yield name, digest(value)
