"""Deep Q-learning (Mnih et al., 2015), with double Q, dueling heads and n-step returns."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EpisodeBatch, MeanStdFilter
from mpsampler.data.nest import Array
from mpsampler.data.replay.buffer import Transitions
from mpsampler.networks import layers
from mpsampler.networks.actions import ILLEGAL, Choices
from mpsampler.train.algorithms.off_policy import ReplayLearner, ReplayTrainer
from mpsampler.train.config.keys import FLAG, FRACTION, ConfigError, Rule, list_of, whole
from mpsampler.train.policies import Inputs
from mpsampler.train.rllib.model_v2 import ModelV2Body
from mpsampler.train.torch_policy import TorchPolicy

# With typical rewards above this, Q values would lie too far away for Adam's steps to reach them.
_LARGE_REWARD = 10.0


class QNetwork(nn.Module):
    """``epsilon`` is a buffer, so that it goes wherever the weights go."""

    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        model = policy.model_config
        if policy.has_model_v2 and not (model["hiddens"] or model["dueling"]):
            body = ModelV2Body(policy, policy.n_outputs)  # as in RLlib, it then gives Q itself
            body.require_width(policy.n_outputs)
            self.body: nn.Module = body
            self.head: nn.Module = nn.Identity()
        else:
            self.body, width = policy.make_body()
            self.head = _head(width, policy.n_outputs, model)
        self.value_head = _head(width, 1, model) if model["dueling"] else None
        self.register_buffer("epsilon", torch.tensor(model["initial_epsilon"]))

    def forward(self, features: Tensor) -> Any:
        hidden = self.body(features)
        scores = self.head(hidden)
        if self.value_head is None:
            return scores
        return self.value_head(hidden) + scores - scores.mean(1, keepdim=True)  # Wang et al., 2016


def _head(width: int, n_outputs: int, model: Mapping[str, Any]) -> nn.Module:
    if not (sizes := model["hiddens"]):
        return layers.linear(width, n_outputs, 0.01)
    hidden = layers.hidden_layers(width, sizes, "relu")
    return nn.Sequential(*hidden, layers.linear(sizes[-1], n_outputs, 0.01))


class DQNPolicy(TorchPolicy):
    """Epsilon-greedy among the legal actions."""

    _network_keys = ("dueling", "hiddens", "initial_epsilon")

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"value_scale": self.value_scale}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self.value_scale = state.get("value_scale", 1.0)

    def _build(self) -> nn.Module:
        if not self.discrete:
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}. Use PPO or ES.")
        if self.model_config["use_lstm"]:
            raise ConfigError("The config key 'model.use_lstm' is not offered for DQN. Use PPO.")
        return QNetwork(self)

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        with torch.no_grad():
            q = self.network(self._tensor(inputs.features)).cpu().numpy()
        best = self.actions.choose(q, inputs.mask)
        infos = {}
        if self.reports_value:
            infos["value"] = q[np.arange(len(q)), best.indices[:, 0]] * self.value_scale
        if self.explore:
            # A custom model may mask actions itself.
            allowed = np.where(q > ILLEGAL / 2, 0, ILLEGAL)
            uniform = self.actions.choose(allowed, inputs.mask, self.rng)
            at_random = self.rng.random(len(q)) < self.network.epsilon.item()
            best.indices[at_random] = uniform.indices[at_random]
        return best, infos


class QLearner(ReplayLearner[DQNPolicy]):
    """One policy's replay, target network and optimiser."""

    terms = "loss", "mean_q"
    _scale_is_chosen = False

    def add(self, batch: EpisodeBatch, passed: MeanStdFilter | None) -> None:
        if not self._scale_is_chosen and batch.rewards.any():
            self._choose_scale(self.clipped(batch.rewards))
        super().add(batch, passed)

    def update(self, rng: np.random.Generator) -> tuple[float, ...]:
        """One gradient step on one minibatch, as in the paper's Algorithm 1."""
        if self.updates % self.config["target_update_interval"] == 0:
            self.target.load_state_dict(self.network.state_dict())
        transitions = self.draw(rng)
        q = self.q_values(transitions)
        loss = self.mean_square(q - self.targets(transitions), transitions)
        self.minimise(loss)
        self.updates += 1
        return loss.item(), q.detach().mean().item() * self.policy.value_scale

    def q_values(self, transitions: Transitions) -> Tensor:
        """The values of the actions that were taken."""
        features, _ = self.inputs(transitions.observations)
        chosen = self.tensor(
            transitions.actions[:, None].astype(np.int64) - int(self.policy.action_space.start)
        )
        q: Tensor = self.network(features).gather(1, chosen)
        return q.squeeze(1)

    def targets(self, transitions: Transitions) -> Tensor:
        features, mask = self.inputs(transitions.next_observations)
        with torch.no_grad():
            q = self.target(features)
            # Double Q-learning (van Hasselt et al., 2016) lets the trained network choose.
            scores = self.network(features) if self.config["double_q"] else q
            if mask is not None:
                scores = scores.masked_fill(self.tensor(~mask), ILLEGAL)
            values: Tensor = q.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
            if self.policy.has_model_v2:  # which may have masked every action at an episode's end
                values = values * (values > ILLEGAL / 2)
        rewards = self.floats(transitions.rewards / self.policy.value_scale)
        return rewards + self.floats(transitions.discounts) * values

    def get_state(self) -> dict[str, Any]:
        weights = layers.weights_of(self.target)
        state = super().get_state() | {"targets": {"weights": weights, "updates": self.updates}}
        state["reward_scales"] = self.policy.value_scale if self._scale_is_chosen else None
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        weights, self.updates = state["targets"]["weights"], state["targets"]["updates"]
        layers.load(self.target, weights)
        scale = state.get("reward_scales", 1.0)
        self.policy.value_scale, self._scale_is_chosen = scale or 1.0, scale is not None

    def _choose_scale(self, rewards: Array) -> None:
        """Only once, since a change would undo what the network has learnt."""
        typical = float(np.median(np.abs(rewards[rewards != 0])))
        if typical > _LARGE_REWARD and self.policy.value_scale == 1:  # not from set_state
            self.policy.value_scale = typical
        self._scale_is_chosen = True

    def _attach(self) -> None:
        super()._attach()
        self.target = layers.copy_to(self.network, self.device).requires_grad_(False)


class DQNTrainer(ReplayTrainer[QLearner]):
    """Alternates short fragments with updates from replay.

    By default it takes 16 steps from each of 4 envs between updates, and ``lr`` is 1e-3. Beside the
    :ref:`keys of replay <replay-keys>`, it has these:

    - ``double_q``, ``dueling`` (true): double Q-learning, and a dueling head.
    - ``hiddens`` (``[]``): the widths of ReLU layers in each head.
    - ``initial_epsilon`` (1), ``final_epsilon`` (0.02), ``epsilon_timesteps`` (10,000): the chance
      of a random action falls linearly from the one to the other in that many steps.

    If the first rewards other than 0 have a median size above 10, the learner divides all rewards
    by that size. Returns, ``mean_q`` and a rollout's values stay in the env's units.
    """

    name = "DQN"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 4,
        "rollout_fragment_length": 16,
        "lr": 1e-3,
        "model": {"activation": "relu"},
        "hiddens": [],
        "buffer_size": 50_000,
        "minibatch_size": 64,
        "updates_per_step": 0.25,
        "target_update_interval": 100,
        "n_step": 3,
        "double_q": True,
        "dueling": True,
        "initial_epsilon": 1.0,
        "final_epsilon": 0.02,
        "epsilon_timesteps": 10_000,
        "grad_clip": 10.0,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("double_q", "dueling"), FLAG),
        **dict.fromkeys(("initial_epsilon", "final_epsilon"), FRACTION),
        "epsilon_timesteps": whole(1),
        "hiddens": list_of(whole(1), "a list of layer widths"),
    }
    _live_keys: ClassVar[tuple[str, ...]] = (
        "double_q",
        "initial_epsilon",
        "final_epsilon",
        "epsilon_timesteps",
    )
    _policy_class = DQNPolicy
    _policy_keys = ("model", "dueling", "hiddens", "gamma")
    _learner_class = QLearner

    def _set_exploration(self) -> dict[str, float]:
        config = self.config
        ends = config["initial_epsilon"], config["final_epsilon"]
        epsilon = float(np.interp(self._timestep, (0, config["epsilon_timesteps"]), ends))
        for learner in self._learners.values():
            learner.policy.network.epsilon.fill_(epsilon)
        return {"epsilon": epsilon}
