"""Copies of an SB3 policy, and of its weights, that can be sent to workers."""

import copy
from typing import Any

import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch.overrides import TorchFunctionMode

#: The one network that each of these acts with. Its critics and targets need not travel.
_ACTS_WITH: dict[Any, str] = {
    SACPolicy._predict: "actor.",
    TD3Policy._predict: "actor.",
    DQNPolicy._predict: "q_net.",
}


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


def acting_weights(policy: BasePolicy) -> dict[str, torch.Tensor]:
    """The part of the policy's ``state_dict`` that decides its actions."""
    policy = uncompiled(policy)
    stock = type(policy).predict is BasePolicy.predict
    prefix = _ACTS_WITH.get(type(policy)._predict, "") if stock else ""
    weights = policy.state_dict()
    return {name: value.cpu() for name, value in weights.items() if name.startswith(prefix)}
