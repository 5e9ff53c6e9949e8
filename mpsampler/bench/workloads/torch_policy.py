"""The workloads' torch policies."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from mpsampler.bench.harness.task import Array, Space

__all__ = [
    "Actor",
    "ActorOnDevice",
    "LargeModel",
    "TorchPolicy",
    "TorchPolicyWithCritic",
    "actor_critic_policy",
]

_ACTION_STD = 0.5


class _Corner(nn.Module):
    """Reads 64 pixels of a frame stack."""

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames[:, 0, :8, :8].flatten(1) / 255


class _Scale(nn.Module):
    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames / 255


def _mlp(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]


def _layers(network: str, shape: tuple[int, ...], outputs: int) -> list[nn.Module]:
    if network == "mlp":
        return _mlp(math.prod(shape), outputs)
    if network == "corner":
        return [_Corner(), *_mlp(64, outputs)]
    if network == "nature":
        return [
            _Scale(),
            *(nn.Conv2d(shape[0], 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, outputs)),
        ]
    return [
        _Scale(),
        *(nn.Conv2d(shape[0], 16, 8, stride=4), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU(), nn.Linear(256, outputs)),
    ]


def _network(network: str, observation_space: Space, outputs: int) -> nn.Sequential:
    # Every contender gets the same weights, and so episodes of the same length.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(*_layers(network, observation_space.shape or (), outputs))


class TorchPolicy:
    """Samples categorical or Gaussian actions from an ``"mlp"``, ``"corner"`` or ``"cnn"`` net.

    The parameters are views of one numpy vector, so reading or setting them is a single copy.
    """

    def __init__(self, observation_space: Space, action_space: Space, network: str = "mlp") -> None:
        self._arguments = (observation_space, action_space, network)
        if isinstance(action_space, gym.spaces.Discrete):
            self._discrete, outputs = True, int(action_space.n)
        else:
            self._discrete, outputs = False, math.prod(action_space.shape or ())
        self._net = _network(network, observation_space, outputs)
        flat = nn.utils.parameters_to_vector(self._net.parameters()).detach()
        nn.utils.vector_to_parameters(flat, self._net.parameters())
        self._flat = flat.numpy()

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Any]]:
        with torch.inference_mode():
            inputs = torch.from_numpy(observations)
            outputs = self._net(inputs.float() if observations.dtype == np.float64 else inputs)
            if self._discrete:
                return torch.multinomial(outputs.softmax(1), 1).numpy()[:, 0], {}
            return torch.normal(outputs, _ACTION_STD).clamp_(-1, 1).numpy(), {}

    def get_param_values(self) -> Array:
        return self._flat.copy()

    def set_param_values(self, params: Array) -> None:
        self._flat[:] = params

    # A pickled view comes back as a copy, so rebuild the network instead of pickling it.
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments, self._flat

    def __setstate__(self, params: Array) -> None:
        self.set_param_values(params)


class TorchPolicyWithCritic(TorchPolicy):
    """For the limit: also runs a critic of the actor's size."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        super().__init__(observation_space, action_space)
        self._critic = _network("mlp", observation_space, 1)

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Any]]:
        with torch.inference_mode():
            inputs = torch.from_numpy(observations)
            actions = torch.multinomial(self._net(inputs).softmax(1), 1)
            return actions.numpy()[:, 0], {"value": self._critic(inputs).numpy()}


class Actor(nn.Module):
    """Samples actions on ``device``, from the Nature CNN for frames and from the MLP otherwise."""

    def __init__(self, observation_space: Space, action_space: Space, device: str) -> None:
        super().__init__()
        network = "nature" if len(observation_space.shape or ()) == 3 else "mlp"
        self.net = _network(network, observation_space, gym.spaces.flatdim(action_space))
        self._discrete = isinstance(action_space, gym.spaces.Discrete)
        self.to(device).eval()

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.net(observations.float())
        if self._discrete:
            # Gumbel-max, since multinomial checks its input, which waits for the device.
            return (outputs - torch.empty_like(outputs).exponential_().log()).argmax(1)
        return (outputs + _ACTION_STD * torch.randn_like(outputs)).clamp(-1, 1)


class ActorOnDevice:
    """``Actor`` for a loop that has arrays. It is the learner's own, and so needs no updates."""

    def __init__(self, observation_space: Space, action_space: Space, device: str) -> None:
        self._actor, self._device = Actor(observation_space, action_space, device), device

    def get_actions(self, observations: Array) -> tuple[Array, dict[str, Any]]:
        with torch.inference_mode():
            actions = self._actor(torch.from_numpy(observations).to(self._device))
            return actions.cpu().numpy(), {}

    def get_param_values(self) -> None:
        return None

    def set_param_values(self, params: None) -> None:
        pass


def actor_critic_policy(observation_space: Space, action_space: Space, *, critic: bool) -> Any:
    """``ActorCriticPolicy`` around the networks that the limit runs."""
    from mpsampler.integrations.torch import ActorCriticPolicy

    actor = _network("mlp", observation_space, gym.spaces.flatdim(action_space))
    return ActorCriticPolicy(actor, _network("mlp", observation_space, 1) if critic else None)


class LargeModel(nn.Module):
    """An MLP with 400 MB of weights that takes the action with the highest output."""

    def __init__(self, observation_space: Space, action_space: Space, width: int = 10_000) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(gym.spaces.flatdim(observation_space), width), nn.Tanh()),
            *(nn.Linear(width, width), nn.Tanh()),
            nn.Linear(width, gym.spaces.flatdim(action_space)),
        )
        self.eval()

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.net(observations)
        return outputs.argmax(1)
