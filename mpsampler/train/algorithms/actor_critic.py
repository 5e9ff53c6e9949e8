"""A stochastic policy with a value function: the network, acting, and judging past actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EpisodeBatch
from mpsampler.data.nest import Array
from mpsampler.networks import layers
from mpsampler.networks.actions import Choices
from mpsampler.networks.distributions import log_prob_and_entropy
from mpsampler.train.policies import Inputs
from mpsampler.train.rllib.model_v2 import ModelV2ActorCritic
from mpsampler.train.torch_policy import TorchPolicy

#: Tensors by name, with a row for each step.
Steps = dict[str, Tensor]


class ActorCritic(nn.Module):
    """By default two networks that share nothing, so that the critic cannot disturb the actor."""

    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        self.body, width = policy.make_body()
        self.head = layers.linear(width, policy.n_outputs, 0.01)
        self.value_body = None if policy.model_config["vf_share_layers"] else policy.make_body()[0]
        self.value_head = layers.linear(width, 1, 1.0)
        add_log_std(self, policy)

    def forward(self, features: Tensor) -> Any:
        return self.head(self.body(features))

    def value(self, features: Tensor) -> Any:
        body = self.body if self.value_body is None else self.value_body
        return self.value_head(body(features)).squeeze(1)

    def evaluate(self, steps: Steps) -> tuple[Tensor, Tensor]:
        """The actor's outputs and the critic's values."""
        features = layers.as_floats(steps["features"])
        if self.value_body is not None:
            return self(features), self.value(features)
        hidden = self.body(features)
        return self.head(hidden), self.value_head(hidden).squeeze(1)


def add_log_std(network: nn.Module, policy: TorchPolicy) -> None:
    """Box actions have a learnt spread that does not depend on the observation."""
    if size := policy.actions.n_numbers:
        network.log_std = nn.Parameter(torch.full((size,), policy.model_config["initial_log_std"]))


class StochasticPolicy(TorchPolicy):
    """Categorical and Gaussian. The env gets a clipped action, and the learner the one drawn.

    Attributes:
        reports_log_prob: Whether it gives the agent info "log_prob".
    """

    reports_log_prob = False

    def step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        """What ``network.evaluate`` and ``judge`` read, for each step."""
        choices = self.actions.encode(batch.actions)
        if "unclipped_action" in batch.agent_infos:
            choices = choices._replace(numbers=batch.agent_infos["unclipped_action"].copy())
        return _step_arrays(self.inputs(batch.observations), choices)

    def last_step_arrays(self, batch: EpisodeBatch) -> dict[str, Array]:
        """What ``network.evaluate`` reads, for the observation after each entry."""
        return {"features": self.encoder(batch.last_observations)}

    def _build(self) -> nn.Module:
        return ModelV2ActorCritic(self, critic=True) if self.has_model_v2 else ActorCritic(self)

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        if not self.reports_value and (quick := self._in_numpy(inputs.features)) is not None:
            return self._draw(inputs, quick, None)
        features = self._tensor(inputs.features)
        with torch.no_grad():
            if not self.reports_value:
                return self._draw(inputs, self.network(features).cpu().numpy(), None)
            outputs, values = self.network.evaluate({"features": features})
            return self._draw(inputs, outputs.cpu().numpy(), values.cpu().numpy())

    def _draw(
        self, inputs: Inputs, outputs: Array, values: Array | None
    ) -> tuple[Choices, dict[str, Array]]:
        infos = {} if values is None else {"value": values * self.value_scale}
        coder, rng, log_std = self.actions, self.rng if self.explore else None, None
        if coder.n_numbers:
            log_std = self.network.log_std.numpy(force=True)
            choices = coder.choose(outputs, inputs.mask, rng, np.exp(log_std))
            if self.explore:
                infos["unclipped_action"] = choices.numbers
        else:
            choices = coder.choose(outputs, inputs.mask, rng)
        if self.reports_log_prob:
            infos["log_prob"] = coder.log_probs(outputs, inputs.mask, choices, log_std)
        return choices, infos


def judge(
    policy: TorchPolicy, network: Any, outputs: Tensor, steps: Steps
) -> tuple[Tensor, Tensor]:
    """Each step's log-probability, and the mean entropy, given what ``network`` has just output."""
    log_std = network.log_std if policy.actions.n_numbers else None
    return log_prob_and_entropy(policy.actions, outputs, log_std, steps)


def _step_arrays(inputs: Inputs, choices: Choices) -> dict[str, Array]:
    arrays = inputs._asdict() | choices._asdict()
    return {name: array for name, array in arrays.items() if array is not None and array.size}
