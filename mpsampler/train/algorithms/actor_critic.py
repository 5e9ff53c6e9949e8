"""A stochastic policy with a value function: the network, acting, and judging past actions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EpisodeBatch
from mpsampler.data.nest import Array
from mpsampler.train import networks
from mpsampler.train.actions import ILLEGAL, ActionCoder, Choices
from mpsampler.train.encoding import Inputs
from mpsampler.train.rllib.model_v2 import ModelV2ActorCritic
from mpsampler.train.torch_policy import TorchPolicy

#: Tensors by name, with a row for each step.
Steps = dict[str, Tensor]

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


class ActorCritic(nn.Module):
    """By default two networks that share nothing, so that the critic cannot disturb the actor."""

    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        self.body, width = policy.make_body()
        self.head = networks.linear(width, policy.n_outputs, 0.01)
        self.value_body = None if policy.model["vf_share_layers"] else policy.make_body()[0]
        self.value_head = networks.linear(width, 1, 1.0)
        add_log_std(self, policy)

    def forward(self, features: Tensor) -> Any:
        return self.head(self.body(features))

    def value(self, features: Tensor) -> Any:
        body = self.body if self.value_body is None else self.value_body
        return self.value_head(body(features)).squeeze(1)

    def evaluate(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's values."""
        features = networks.as_floats(steps["features"])
        if self.value_body is not None:
            return self(features), self.value(features)
        hidden = self.body(features)
        return self.head(hidden), self.value_head(hidden).squeeze(1)


def add_log_std(network: nn.Module, policy: TorchPolicy) -> None:
    """Box actions have a learnt spread that does not depend on the observation."""
    if size := policy.actions.n_numbers:
        network.log_std = nn.Parameter(torch.full((size,), policy.model["initial_log_std"]))


class StochasticPolicy(TorchPolicy):
    """Categorical and Gaussian. The env gets a clipped action, and the learner the one drawn.

    Attributes:
        reports_log_prob: Whether it gives the agent info "log_prob".
    """

    reports_log_prob = False

    def step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        """What ``network.evaluate`` and ``log_prob_and_entropy`` read, for each step."""
        choices = self.actions.encode(batch.actions)
        if "unclipped_action" in batch.agent_infos:
            choices = choices._replace(numbers=batch.agent_infos["unclipped_action"].copy())
        return _step_arrays(self.encoder(batch.observations), choices)

    def last_step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        """What ``network.evaluate`` reads, for the observation after each entry."""
        return {"features": self.encoder(batch.last_observations).features}

    def _build(self) -> nn.Module:
        return ModelV2ActorCritic(self, critic=True) if self.has_model_v2 else ActorCritic(self)

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        if not self.reports_value and (quick := self._in_numpy(inputs.features)) is not None:
            return self._draw(inputs, quick, None)
        features = networks.as_floats(torch.from_numpy(inputs.features))
        with torch.no_grad():
            if not self.reports_value:
                return self._draw(inputs, self.network(features).numpy(), None)
            outputs, values = self.network.evaluate({"features": features})
            return self._draw(inputs, outputs.numpy(), values.numpy())

    def _draw(
        self, inputs: Inputs, outputs: Array, values: Array | None
    ) -> tuple[Choices, dict[str, Array]]:
        infos = {} if values is None else {"value": values * self.value_scale}
        if self.explore and self.actions.n_numbers:
            std = np.exp(self.network.log_std.detach().numpy())
            choices = self.actions.choose(outputs, inputs.mask, self.rng, std)
            infos["unclipped_action"] = choices.numbers
        else:
            choices = self.actions.choose(outputs, inputs.mask, self.rng if self.explore else None)
        if self.reports_log_prob:
            steps = {key: torch.from_numpy(x) for key, x in _step_arrays(inputs, choices).items()}
            terms = log_prob_and_entropy(self.actions, self.network, torch.tensor(outputs), steps)
            infos["log_prob"] = terms[0].detach().numpy()
        return choices, infos


def log_prob_and_entropy(
    actions: ActionCoder, network: Any, outputs: Tensor, steps: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The log-probability of each step's action, and the mean entropy.

    An action's parts are independent, so their terms add up. They are written out because
    ``torch.distributions`` would take as long as a small network does.
    """
    if not actions.n_numbers:
        return _categorical(actions, outputs, steps)
    if not actions.n_scores:
        return _gaussian(outputs, network.log_std, steps["numbers"])
    discrete = _categorical(actions, outputs[:, : actions.n_scores], steps)
    real = _gaussian(outputs[:, actions.n_scores :], network.log_std, steps["numbers"])
    return discrete[0] + real[0], discrete[1] + real[1]


def _categorical(
    actions: ActionCoder, scores: Tensor, steps: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    if "mask" in steps:
        scores = scores.masked_fill(~steps["mask"], ILLEGAL)
    if actions.options.size == actions.n_scores:  # no choice is padded
        scores = scores.reshape(-1, *actions.options.shape)
    else:
        scores = scores[:, torch.from_numpy(actions.options)] + scores.new_tensor(actions.padding)
    log_probs = scores.log_softmax(2)
    entropy = -(log_probs.exp() * log_probs).sum() / len(scores)
    return log_probs.gather(2, steps["indices"].unsqueeze(2)).sum((1, 2)), entropy


def _gaussian(means: Tensor, log_std: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    """``log_std`` has a row for each step, or is the same for all."""
    size = log_std.shape[-1]
    constant = log_std.sum(-1) + size * _LOG_ROOT_2PI
    squares = nn.functional.mse_loss(means, numbers, reduction="none")
    if log_std.ndim == 2:
        log_probs = -0.5 * (squares * (-2 * log_std).exp()).sum(1) - constant
        return log_probs, constant.mean() + 0.5 * size
    # -0.5 * squares @ (1 / variances) - constant
    log_probs = torch.addmv(constant, squares, (-2 * log_std).exp(), beta=-1, alpha=-0.5)
    return log_probs, constant + 0.5 * size


def _step_arrays(inputs: Inputs, choices: Choices) -> dict[str, Array]:
    arrays = inputs._asdict() | choices._asdict()
    return {name: array for name, array in arrays.items() if array is not None and array.size}
