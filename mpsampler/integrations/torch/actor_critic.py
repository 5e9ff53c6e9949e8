"""A policy made from the user's own actor and critic."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.distributions import Distribution

from mpsampler.data.fields import to_numpy
from mpsampler.data.nest import Array, Nest, map_nest
from mpsampler.integrations.torch.distributions import CategoricalActions, GaussianActions
from mpsampler.integrations.torch.numpy_forward import (
    NumpyForward,
    is_unmodified,
    torch_is_unmodified,
)


class Evaluation(NamedTuple):
    """One number for each step. ``values`` is None if the policy has no critic."""

    values: Tensor | None
    log_probs: Tensor
    entropies: Tensor


class ActorCriticPolicy(nn.Module):
    """Samples actions from an actor's logits, or around its means.

    It reports ``log_prob`` and, with a critic, ``value`` in a batch's ``agent_infos``. Its
    ``state_dict()`` is a valid ``agent_update``. Plain stacks of ``Linear`` layers and the usual
    activations act through numpy, which is faster; any other module runs in torch.

    A Dict observation's ``action_mask`` rules out the actions at which it is zero, and is not
    passed to the modules. If one other entry remains, they get that tensor instead of a dict.

    Args:
        actor: From a batch of observations to a row of logits or of means for each. The logits
            for the parts of a MultiDiscrete space stand side by side.
        critic: From a batch of observations to one value for each.
        log_std: For Box actions, the logarithm of the standard deviation: a number, or one for
            each dimension. It is learned, unless it is a ``Parameter`` that needs no gradient.
        action_space: The env's. It is needed for a MultiDiscrete space, a Discrete one that does
            not start at 0, and a Box whose shape the actor's rows do not have. With a Box,
            ``log_std`` starts at 0 by default.
        greedy: Whether to take the likeliest action instead of sampling. It is also an attribute.
    """

    stateless = True

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module | None = None,
        log_std: ArrayLike | Tensor | None = None,
        *,
        action_space: Space[Any] | None = None,
        greedy: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(actor, nn.Module) or not isinstance(critic, nn.Module | None):
            raise TypeError(
                "The actor and the critic must be torch modules, not a "
                f"{type(actor).__name__} and a {type(critic).__name__}."
            )
        self.actor, self.critic, self.greedy = actor, critic, greedy
        self._actions: CategoricalActions | GaussianActions
        self.log_std: nn.Parameter | None = None
        if isinstance(action_space, spaces.Box) or (action_space is None and log_std is not None):
            self._actions = GaussianActions(action_space)
            self.log_std = self._as_log_std(log_std, action_space)
        elif not isinstance(action_space, spaces.Discrete | spaces.MultiDiscrete | None):
            raise TypeError(
                f"action_space must be Discrete, MultiDiscrete or Box, not {action_space!r}."
            )
        elif log_std is not None:
            raise TypeError(f"log_std is for Box actions, but action_space is {action_space}.")
        else:
            self._actions = CategoricalActions(action_space)
        self._numpy_actor, self._numpy_critic = NumpyForward(), NumpyForward()

    def _as_log_std(self, given: Any, space: spaces.Box | None) -> nn.Parameter:
        if isinstance(given, nn.Parameter):
            return given
        device, dtype = self._placement()
        values = torch.as_tensor(0.0 if given is None else given, dtype=dtype, device=device)
        if values.ndim == 0 and space is not None:
            values = values.expand(space.shape)
        return nn.Parameter(values.detach().clone())

    def forward(self, observations: Nest) -> tuple[Distribution, Tensor | None]:
        """The distribution of actions and the value, for a batch of arrays or tensors.

        Discrete choices count from zero here, whatever the space's ``start``.
        """
        inputs, mask = _split_mask(self._as_tensors(observations))
        outputs = _as_output("actor", self.actor(inputs))
        values = None if self.critic is None else _one_each(self._run_critic(inputs), len(outputs))
        if isinstance(self._actions, CategoricalActions):
            return self._actions.distribution(outputs, mask), values
        assert self.log_std is not None
        _refuse_mask(mask)
        return self._actions.distribution(outputs, self.log_std.to(outputs.dtype)), values

    def evaluate_actions(self, observations: Nest, actions: Array | Tensor) -> Evaluation:
        """The values, the actions' log-probabilities and the entropies, with gradients."""
        distribution, values = self(observations)
        device, _ = self._placement()
        taken = torch.as_tensor(actions, device=device)
        if self._actions.start is not None:
            taken = taken.long() - torch.as_tensor(self._actions.start, device=device).long()
        # Left to broadcast, a column of actions would give a square of log-probabilities.
        taken = taken.reshape(distribution.batch_shape + distribution.event_shape)
        return Evaluation(values, distribution.log_prob(taken), distribution.entropy())

    def predict_values(self, observations: Nest) -> Tensor:
        """The critic's value of each observation, such as a batch's ``last_observations``."""
        values = self._run_critic(_split_mask(self._as_tensors(observations))[0])
        return _one_each(values, len(values))  # type: ignore[no-any-return]

    def get_actions(self, observations: Nest) -> tuple[Array, dict[str, Array]]:
        """Actions for a batch of observations, and their ``log_prob`` and ``value``."""
        acted = self._act_in_numpy(observations) or self._act_in_torch(observations)
        actions, log_probs, values = acted
        if math.isnan(log_probs.sum()):
            raise ValueError("The actor returned NaN. Check its weights and the observations.")
        infos = {"log_prob": log_probs}
        if values is not None:
            infos["value"] = values
        start = self._actions.start
        return actions if start is None else actions + start, infos

    @torch.no_grad()
    def _act_in_torch(self, observations: Nest) -> tuple[Array, Array, Array | None]:
        distribution, values = self(observations)
        actions = distribution.mode if self.greedy else distribution.sample()
        return to_numpy(actions), to_numpy(distribution.log_prob(actions)), to_numpy(values)

    def _act_in_numpy(self, observations: Nest) -> tuple[Array, Array, Array | None] | None:
        """The same as ``_act_in_torch``, or None if the modules need torch."""
        inputs, mask = _split_mask(observations)
        plain = type(self).forward is ActorCriticPolicy.forward and is_unmodified(self)
        if not (plain and type(inputs) is np.ndarray and torch_is_unmodified()):
            return None
        modules = self._modules  # attribute access on a module takes as long as a small layer
        outputs, values = self._numpy_actor(modules["actor"], inputs), None
        if outputs is None:
            return None
        if (critic := modules.get("critic")) is not None:
            if (values := self._numpy_critic(critic, inputs)) is None:
                return None
            values = _one_each(values, len(outputs))
        if isinstance(self._actions, CategoricalActions):
            return *self._actions.sample(outputs, mask, self.greedy), values
        _refuse_mask(mask)
        return *self._actions.sample(outputs, to_numpy(self.log_std), self.greedy), values

    def _run_critic(self, inputs: Nest) -> Tensor:
        if self.critic is None:
            raise TypeError("This ActorCriticPolicy has no critic, so it has no values.")
        return _as_output("critic", self.critic(inputs))

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        """The device and dtype of the weights."""
        floats = (weight for weight in self.parameters() if weight.is_floating_point())
        weight: Tensor = next(floats, torch.empty(0))
        return weight.device, weight.dtype

    def _as_tensors(self, observations: Nest) -> Nest:
        device, dtype = self._placement()

        def convert(values: Any) -> Tensor:
            tensor = torch.as_tensor(values, device=device)
            indices = tensor.dtype in (torch.int32, torch.int64) and (
                tensor.ndim == 1 or any(isinstance(m, nn.Embedding) for m in self.modules())
            )
            return tensor if indices else tensor.to(dtype)

        return map_nest(convert, observations)


def _split_mask(observations: Nest) -> tuple[Nest, Any]:
    """What the modules get, and the action mask or None."""
    if not isinstance(observations, dict) or "action_mask" not in observations:
        return observations, None
    others = dict(observations)
    mask = others.pop("action_mask")
    if isinstance(mask, tuple):  # gymnasium's form for MultiDiscrete: one for each part
        mask = (torch.cat if isinstance(mask[0], Tensor) else np.concatenate)(mask, 1)
    return next(iter(others.values())) if len(others) == 1 else others, mask


def _refuse_mask(mask: Any) -> None:
    if mask is not None:
        raise TypeError("The observation has an action_mask, which Box actions cannot obey.")


def _as_output(name: str, output: Any) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"The {name} must return one tensor, not a {type(output).__name__}.")
    # Half precision is too coarse for probability ratios.
    return output if output.dtype == torch.float64 else output.float()


def _one_each(values: Any, n: int) -> Any:
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"The critic's output has shape {tuple(values.shape)}, but must have one value for "
            f"each of the {n} observations."
        )
    return values.reshape(n)
