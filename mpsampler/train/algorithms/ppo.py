"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EpisodeBatch
from mpsampler.train import adam, networks
from mpsampler.train.config import FRACTION, NOT_NEGATIVE, POSITIVE, Rule, optional, whole
from mpsampler.train.encoding import Array, Inputs
from mpsampler.train.trainer import Trainer

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_ROWS_AT_ONCE = 1024


class ActorCritic(nn.Module):
    """Two networks that share nothing, so that the scale of returns cannot swamp the actor."""

    def __init__(self, policy: networks.TorchPolicy) -> None:
        super().__init__()
        self.body, width = networks.make_body(policy.encoder, policy.model)
        self.head = networks.linear(width, policy.n_outputs, 0.01)
        self.value_body, width = networks.make_body(policy.encoder, policy.model)
        self.value_head = networks.linear(width, 1, 1.0)
        if not policy.discrete:
            self.log_std = nn.Parameter(torch.zeros(policy.n_outputs))

    def forward(self, features: Tensor) -> Any:
        return self.head(self.body(features))

    def value(self, features: Tensor) -> Any:
        return self.value_head(self.value_body(features))[:, 0]


class PPOPolicy(networks.TorchPolicy):
    """Categorical or Gaussian. The env gets a clipped action, and the learner the one drawn."""

    def _build(self, config: Mapping[str, Any]) -> nn.Module:
        return ActorCritic(self)

    def _choose(self, inputs: Inputs) -> tuple[Array, dict[str, Array]]:
        features = networks.as_tensor(inputs.features)
        with torch.no_grad():
            outputs = self.network(features).numpy()
            infos = {"value": self.network.value(features).numpy()} if self.reports_value else {}
        if self.discrete:
            return self._pick(outputs, inputs.mask, sample=self.explore), infos
        if self.explore:
            std = np.exp(self.network.log_std.detach().numpy())
            outputs = outputs + std * self.rng.standard_normal(outputs.shape, np.float32)
            infos["unclipped_action"] = outputs
        return outputs, infos

    def judge(self, inputs: Inputs, choices: Array, rows: Any) -> tuple[Tensor, Tensor, Tensor]:
        """For those rows: each choice's log-probability, the mean entropy, and each value."""
        features, chosen = (
            networks.as_tensor(inputs.features[rows]),
            torch.from_numpy(choices[rows]),
        )
        outputs, values = self.network(features), self.network.value(features)
        if self.discrete:
            mask = None if inputs.mask is None else inputs.mask[rows]
            log_probs = networks.masked(outputs, mask).log_softmax(1)
            entropy = -(log_probs.exp() * log_probs).sum(1).mean()
            return log_probs.gather(1, chosen[:, None])[:, 0], entropy, values
        log_std = self.network.log_std
        constant = (log_std + _LOG_ROOT_2PI).sum()
        log_prob = -0.5 * ((chosen - outputs) / log_std.exp()).square().sum(1) - constant
        return log_prob, constant + 0.5 * len(log_std), values


class PPOTrainer(Trainer):
    """Collects a fragment from every env, then makes several passes over them in minibatches."""

    name = "PPO"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 8,
        "rollout_fragment_length": 256,
        "num_epochs": 10,
        "minibatch_size": 64,
        "gae_lambda": 0.95,
        "clip_param": 0.2,
        "vf_loss_coeff": 0.5,
        "entropy_coeff": 0.0,
        "grad_clip": 0.5,
        "learner_threads": 1,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "num_epochs": whole(1),
        "minibatch_size": whole(2),
        "gae_lambda": FRACTION,
        "clip_param": POSITIVE,
        "vf_loss_coeff": NOT_NEGATIVE,
        "entropy_coeff": NOT_NEGATIVE,
        "grad_clip": optional(POSITIVE),
        "learner_threads": whole(1),
    }
    _policy_class = PPOPolicy

    def setup(self) -> None:
        self._optimisers = {
            policy_id: networks.Optimiser(
                self.get_policy(policy_id).network, self.config["lr"], 1e-5
            )
            for policy_id in self._policies.trained
        }

    def training_step(self) -> dict[str, Any]:
        batches, rng = self.sample(), np.random.default_rng(self._seed_for("minibatches"))
        with networks.threads(self.config["learner_threads"]):
            learnt = [policy_id for policy_id in self._optimisers if policy_id in batches]
            return {"learner": {key: self._learn(key, batches[key], rng) for key in learnt}}

    def _learn(
        self, policy_id: str, batch: EpisodeBatch, rng: np.random.Generator
    ) -> dict[str, float]:
        config, policy = self.config, self.get_policy(policy_id)
        inputs, n = policy.encoder(batch.observations), len(batch.rewards)
        if policy.discrete:
            choices = (batch.actions - policy.action_space.start).astype(np.int64)
        else:
            choices = np.array(batch.agent_infos["unclipped_action"])

        # The workers had exactly these weights, so a few large passes here spare them the critic.
        with torch.no_grad():
            judged = [policy.judge(inputs, choices, rows) for rows in _chunks(n)]
            old_log_probs, values = (torch.cat([part[i] for part in judged]) for i in (0, 2))
            last = policy.encoder(batch.last_observations).features
            last_values = torch.cat(
                [policy.network.value(networks.as_tensor(last[own])) for own in _chunks(len(last))]
            )
        advantages = batch.advantages(
            values.numpy(), last_values.numpy(), config["gamma"], config["gae_lambda"]
        ).astype(np.float32)
        targets = torch.from_numpy(advantages) + values

        history, clip = [], config["clip_param"]
        for _ in range(config["num_epochs"]):
            # Even pieces, since a last minibatch of a few rows would take a very noisy step.
            for rows in np.array_split(rng.permutation(n), math.ceil(n / config["minibatch_size"])):
                index, own = torch.from_numpy(rows), advantages[rows]
                if len(own) > 1:
                    own = (own - own.mean()) / (own.std(ddof=1) + 1e-8)
                advantage = torch.from_numpy(own)
                log_probs, entropy, predicted = policy.judge(inputs, choices, rows)
                log_ratio = log_probs - old_log_probs[index]
                ratio = log_ratio.exp()
                clipped = ratio.clamp(1 - clip, 1 + clip)
                policy_loss = -torch.min(ratio * advantage, clipped * advantage).mean()
                value_loss = nn.functional.mse_loss(predicted, targets[index])
                loss = policy_loss + config["vf_loss_coeff"] * value_loss
                if config["entropy_coeff"]:
                    loss = loss - config["entropy_coeff"] * entropy
                self._optimisers[policy_id].minimise(loss, config["grad_clip"])
                kl = (ratio.detach().numpy() - 1 - log_ratio.detach().numpy()).mean()
                history.append((policy_loss.item(), value_loss.item(), entropy.item(), kl))
        names = "policy_loss", "value_loss", "entropy", "kl"
        return dict(zip(names, np.mean(history, axis=0).tolist(), strict=True))

    def get_state(self) -> dict[str, Any]:
        return {"optimisers": adam.get_states(self._optimisers)}

    def set_state(self, state: dict[str, Any]) -> None:
        adam.set_states(self._optimisers, state["optimisers"])


def _chunks(n: int) -> list[slice]:
    return [slice(first, first + _ROWS_AT_ONCE) for first in range(0, n, _ROWS_AT_ONCE)]
