"""A stochastic policy with no critic, for the algorithms that need only log-probabilities."""

from typing import Any

from torch import Tensor, nn

from mpsampler.data.nest import Array
from mpsampler.networks import layers
from mpsampler.networks.actions import Choices
from mpsampler.train.algorithms.actor_critic import (
    Steps,
    StochasticPolicy,
    add_log_std,
    judge,
)
from mpsampler.train.algorithms.learner import Learner
from mpsampler.train.config.keys import ConfigError
from mpsampler.train.policies import Inputs
from mpsampler.train.rllib.model_v2 import ModelV2ActorCritic


class Actor(nn.Module):
    def __init__(self, policy: "ActorPolicy") -> None:
        super().__init__()
        self.body, width = policy.make_body()
        self.head = layers.linear(width, policy.n_outputs, 0.01)
        add_log_std(self, policy)

    def forward(self, features: Tensor) -> Any:
        return self.head(self.body(features))


class ActorPolicy(StochasticPolicy):
    """Acts as its base does, but has no value to report."""

    def _build(self) -> nn.Module:
        if self.model_config["use_lstm"]:
            raise ConfigError("The config key 'model.use_lstm' is offered only for PPO and A3C.")
        return ModelV2ActorCritic(self, critic=False) if self.has_model_v2 else Actor(self)

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        self.reports_value = False
        return super()._choose(inputs)


class ActorLearner(Learner[ActorPolicy]):
    """A subclass adds the loss."""

    def evaluate_actions(self, arrays: dict[str, Array]) -> tuple[Tensor, Tensor]:
        """Each step's log-probability and the mean entropy, from the policy's ``step_arrays``."""
        steps: Steps = {name: self.tensor(array) for name, array in arrays.items()}
        outputs = self.network(layers.as_floats(steps["features"]))
        return judge(self.policy, self.network, outputs, steps)
