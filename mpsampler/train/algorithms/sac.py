"""Soft actor-critic, with a learnt temperature.

The equations are those of Haarnoja et al., 2018, "Soft Actor-Critic Algorithms and Applications".
"""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler.data.nest import Array
from mpsampler.data.replay.buffer import Transitions
from mpsampler.networks import layers
from mpsampler.networks.actions import Choices
from mpsampler.networks.distributions import squashed_gaussian
from mpsampler.seeding.generators import derive
from mpsampler.train import bodies
from mpsampler.train.algorithms.off_policy import ReplayLearner, ReplayTrainer
from mpsampler.train.algorithms.optimiser import Optimiser
from mpsampler.train.config.keys import (
    COMMON_RULES,
    FLAG,
    NOT_NEGATIVE,
    NUMBER,
    POSITIVE,
    ConfigError,
    Rule,
    number,
    optional,
    whole,
)
from mpsampler.train.policies import Inputs
from mpsampler.train.torch_policy import TorchPolicy

_LOG_STD_RANGE = -20.0, 2.0
_PARTS = "actor", "critic", "entropy"
_SAVED = "critics", "targets", "temperature"


def _hidden(width: int, model: Mapping[str, Any], key: str) -> tuple[nn.Sequential, int]:
    """The hidden layers of ``model``, or those that its ``key`` has instead, and their width."""
    sizes, activation = model[key]["fcnet_hiddens"], model[key]["fcnet_activation"]
    sizes = model["hidden_sizes"] if sizes is None else sizes
    hidden = nn.Sequential(*layers.hidden_layers(width, sizes, activation or model["activation"]))
    for layer in hidden:
        if isinstance(layer, nn.ReLU):
            layer.inplace = True  # which halves the memory that an update goes through
    return hidden, [width, *sizes][-1]


class SquashedActor(nn.Module):
    """``body`` has the convolutions or the custom model, if any, and then the hidden layers."""

    def __init__(self, policy: TorchPolicy) -> None:
        super().__init__()
        model, size = policy.model_config, policy.n_outputs
        without_hidden: dict[str, Any] = model | {"hidden_sizes": []}
        trunk, self.trunk_width = bodies.make_body(policy.encoder, without_hidden, policy.version)
        hidden, width = _hidden(self.trunk_width, model, "policy_model")
        self.body, self.head = nn.Sequential(trunk, hidden), layers.linear(width, 2 * size, 0.01)
        nn.init.constant_(self.head.bias[size:], model["initial_log_std"])

    def forward(self, features: Tensor) -> Tensor:
        """The greedy actions, from -1 to 1."""
        means: Tensor = self.head(self.body(features)).chunk(2, dim=1)[0]
        return means.tanh()

    def sample(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions and their log-probabilities, with gradients through both (equation 8)."""
        means, log_std = self.head(self.body(features)).chunk(2, dim=1)
        return squashed_gaussian(means, log_std.clamp(*_LOG_STD_RANGE), noise)


class Critics(nn.Module):
    """One or two Q functions, on their own copy of the convolutions or the custom model."""

    def __init__(self, policy: TorchPolicy, count: int) -> None:
        super().__init__()
        self.body, self.heads = copy.deepcopy(policy.network.body[0]), nn.ModuleList()
        n_inputs = policy.network.trunk_width + policy.n_outputs
        for _ in range(count):
            hidden, width = _hidden(n_inputs, policy.model_config, "Q_model")
            self.heads.append(hidden.append(layers.linear(width, 1, 1.0)))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Values with shape ``(critic, row)``."""
        inputs = torch.cat([self.body(features), actions], 1)
        return torch.stack([head(inputs).squeeze(1) for head in self.heads])


class SACPolicy(TorchPolicy):
    """A Gaussian that tanh squashes into the bounds. The critics are the learner's alone."""

    _network_keys = ("policy_model", "Q_model")

    def signature(self) -> dict[str, Any]:
        own = self.model_config["policy_model"]["fcnet_activation"]
        return super().signature() | ({"policy_model": own} if own else {})

    def _build(self) -> nn.Module:
        if self.actions.n_scores or not self.actions.is_bounded:
            raise ValueError(
                f"SAC needs Box actions with finite bounds, not {self.action_space}. Use PPO, or "
                "DQN for Discrete actions."
            )
        if self.model_config["use_lstm"] or self.model_config["vf_share_layers"]:
            raise ConfigError("SAC offers neither 'model.use_lstm' nor 'model.vf_share_layers'.")
        if self.has_model_v2:
            raise ConfigError(
                "For SAC, the config key 'model.custom_model' must be a torch module that gives "
                "features, or a function that returns one, and not a TorchModelV2."
            )
        return SquashedActor(self)

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        if (outputs := self._in_numpy(inputs.features)) is None:
            with torch.no_grad():
                hidden = self.network.body(self._tensor(inputs.features))
                outputs = self.network.head(hidden).cpu().numpy()
        means, log_std = np.hsplit(outputs, 2)
        rng, std = self.rng if self.explore else None, np.exp(log_std.clip(*_LOG_STD_RANGE))
        indices, numbers = self.actions.choose(means, None, rng, std)
        return Choices(indices, np.tanh(numbers)), {}


class SACLearner(ReplayLearner[SACPolicy]):
    """The base's ``network`` and ``optimiser`` are the actor's."""

    terms = "critic_loss", "mean_q", "actor_loss", "entropy", "alpha"
    _actor_terms = math.nan, math.nan, math.nan  # from the actor's latest update

    def __init__(self, policy: SACPolicy, config: Mapping[str, Any]) -> None:
        super().__init__(policy, config)
        with layers.seeded(derive(config["seed"], "critics")):
            self.critics = Critics(policy, 2 if config["twin_q"] else 1).eval().to(self.device)
            self.temperature = nn.ParameterDict(
                {"log_alpha": nn.Parameter(torch.tensor([math.log(config["initial_alpha"])]))}
            ).to(self.device)
        self.targets = layers.copy_to(self.critics, self.device).requires_grad_(False)
        self._pairs = list(zip(self.targets.parameters(), self.critics.parameters(), strict=True))
        self._optimisers = {
            name: Optimiser(network, config["adam_epsilon"])
            for name, network in [("critic", self.critics), ("entropy", self.temperature)]
        }

    def update(self, rng: np.random.Generator) -> tuple[float, ...]:
        """One gradient step of the paper's Algorithm 1."""
        config, transitions = self.config, self.draw(rng)
        features, _ = self.inputs(transitions.observations)
        taken = self.tensor(self.policy.actions.encode(transitions.actions).numbers)
        noise, next_noise = self.tensor(rng.standard_normal((2, *taken.shape), np.float32))

        q = self.critics(features, taken)
        loss = self.mean_square(q - self.q_targets(transitions, next_noise), transitions)
        self._minimise("critic", loss)  # equation 5
        if self.updates % config["actor_update_interval"] == 0:
            self._update_actor(features, noise)
        self.updates += 1
        if self.updates % config["target_update_interval"] == 0:
            with torch.no_grad():
                for old, new in self._pairs:
                    old.lerp_(new, config["tau"])
        return loss.item(), q.mean().item(), *self._actor_terms

    @torch.no_grad()
    def q_targets(self, transitions: Transitions, noise: Tensor) -> Tensor:
        """The rewards, and the soft value of what follows them (equation 3)."""
        features, _ = self.inputs(transitions.next_observations)
        actions, log_probs = self.network.sample(features, noise)
        alpha = self.temperature["log_alpha"].exp()
        values: Tensor = self.targets(features, actions).amin(0) - alpha * log_probs
        return self.floats(transitions.rewards) + self.floats(transitions.discounts) * values

    def get_state(self) -> dict[str, Any]:
        own = {
            "weights": {name: layers.weights_of(getattr(self, name)) for name in _SAVED},
            "optimisers": {name: own.get_state() for name, own in self._optimisers.items()},
            "updates": self.updates,
        }
        return super().get_state() | {"critics": own}

    def set_state(self, state: Mapping[str, Any]) -> None:
        own = state["critics"]
        for name, optimiser in self._optimisers.items():  # first, as it refuses another size
            optimiser.set_state(own["optimisers"][name])
        for name in _SAVED:
            layers.load(getattr(self, name), own["weights"][name])
        self.updates = own["updates"]
        super().set_state(state)

    def _update_actor(self, features: Tensor, noise: Tensor) -> None:
        log_alpha = self.temperature["log_alpha"]
        alpha = log_alpha.detach().exp()
        actions, log_probs = self.network.sample(features, noise)
        loss = (alpha * log_probs - self.critics(features, actions).amin(0)).mean()
        self._minimise("actor", loss)  # equation 9

        entropy, wanted = -log_probs.detach().mean(), self.config["target_entropy"]
        wanted = -actions.shape[1] if wanted in (None, "auto") else wanted
        self._minimise("entropy", (log_alpha * (entropy - wanted)).sum())  # equation 18
        self._actor_terms = loss.item(), entropy.item(), alpha.item()

    def _minimise(self, part: str, loss: Tensor) -> None:
        rate = self.config["optimization"][f"{part}_learning_rate"]
        optimiser = self.optimiser if part == "actor" else self._optimisers[part]
        optimiser.minimise(
            loss, self.setting("lr") if rate is None else rate, self.config["grad_clip"]
        )


class SACTrainer(ReplayTrainer[SACLearner]):
    """Learns continuous actions from replay.

    The defaults are the paper's for MuJoCo, except that the actor learns at every second update,
    as in TD3 (Fujimoto et al., 2018). That saves a fifth of the arithmetic.

    It takes 8 steps from one env between updates, ``lr`` is 3e-4, and each network has two layers
    of 256 ReLU units. Beside the :ref:`keys of replay <replay-keys>`, it has these:

    - ``tau`` (0.005): how far the target critics move towards the critics.
    - ``twin_q`` (true): two critics, of which the lower value counts.
    - ``initial_alpha`` (1): the first weight of the entropy, which is then learnt.
    - ``target_entropy`` ("auto", or minus the actions' size): for actions from -1 to 1.
    - ``actor_update_interval`` (2): the updates between those of the actor and of that weight.
    - ``optimization``: ``actor_learning_rate``, ``critic_learning_rate`` and
      ``entropy_learning_rate``, each in place of ``lr``.
    - ``policy_model``, ``Q_model``: ``fcnet_hiddens`` and ``fcnet_activation`` for the actor or the
      critics, in place of ``model``'s ``hidden_sizes`` and ``activation``.

    The policy and its weights are the actor alone; the critics are in checkpoints. The actor and
    the critics each have their own convolutions or custom model, before their hidden layers.
    """

    name = "SAC"
    default_config: ClassVar[dict[str, Any]] = {
        "rollout_fragment_length": 8,
        "model": {"hidden_sizes": [256, 256], "activation": "relu"},
        "policy_model": {"fcnet_hiddens": None, "fcnet_activation": None},
        "Q_model": {"fcnet_hiddens": None, "fcnet_activation": None},
        "optimization": {f"{part}_learning_rate": None for part in _PARTS},
        "buffer_size": 1_000_000,
        "minibatch_size": 256,
        "updates_per_step": 1.0,
        "target_update_interval": 1,
        "actor_update_interval": 2,
        "n_step": 1,
        "tau": 0.005,
        "twin_q": True,
        "initial_alpha": 1.0,
        "target_entropy": "auto",
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **{
            f"{key}.{theirs}": optional(COMMON_RULES[f"model.{ours}"])
            for key in ("policy_model", "Q_model")
            for theirs, ours in [
                ("fcnet_hiddens", "hidden_sizes"),
                ("fcnet_activation", "activation"),
            ]
        },
        **{f"optimization.{part}_learning_rate": optional(NOT_NEGATIVE) for part in _PARTS},
        "tau": number("a number above 0, and at most 1", lambda x: 0 < x <= 1),
        "actor_update_interval": whole(1),
        "twin_q": FLAG,
        "initial_alpha": POSITIVE,
        "target_entropy": optional(
            Rule(
                "a number or 'auto'",
                lambda x: x == "auto" if isinstance(x, str) else NUMBER.accepts(x),
            )
        ),
    }
    _live_keys = ("actor_update_interval", "optimization", "tau", "target_entropy")
    _policy_class = SACPolicy
    _policy_keys = ("model", "policy_model", "Q_model", "gamma")
    _learner_class = SACLearner
