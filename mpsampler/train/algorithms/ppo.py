"""Proximal policy optimisation (Schulman et al., 2017)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpsampler import EpisodeBatch
from mpsampler.train.algorithms.actor_critic import Steps
from mpsampler.train.algorithms.learner import schedule_of
from mpsampler.train.algorithms.on_policy import ActorCriticLearner, OnPolicyTrainer, minibatches
from mpsampler.train.config.keys import NOT_NEGATIVE, POSITIVE, Rule, optional, whole

# A minibatch's estimate of the divergence is noisy, so it may exceed the target by this factor.
_KL_MARGIN = 1.5
# How far kl_coeff may adapt either way. From 0 it could never come back.
_MOST_ADAPTATION = 1e6


class _Terms(NamedTuple):
    """Of one minibatch. They are read only at the end, since each read waits for a GPU."""

    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    log_ratio: Tensor


class PPOLearner(ActorCriticLearner):
    _kl_factor = 1.0  # by which kl_coeff has been adapted

    def learn(self, batch: EpisodeBatch, rng: np.random.Generator) -> dict[str, float]:
        """The paper's Algorithm 1: several epochs of minibatch updates on one batch."""
        config, steps = self.config, self.prepare(batch)
        clip, entropy_coeff = self.setting("clip_param"), self.setting("entropy_coeff")
        kl_coeff = config["kl_coeff"] * self._kl_factor
        epochs = (
            minibatch
            for _ in range(config["num_epochs"])
            for minibatch in minibatches(steps, config["minibatch_size"], rng)
        )
        history, updates, target_kl = [], 0, config["target_kl"]
        for minibatch in epochs:
            log_probs, entropy, values = self.evaluate_actions(minibatch)
            log_ratio = log_probs - minibatch["old_log_probs"]
            ratio = log_ratio.exp()
            policy_loss = clipped_surrogate_loss(ratio, minibatch["advantages"], clip)
            value_loss = clipped_value_loss(values, minibatch, config["vf_clip_param"])
            loss = policy_loss.add(value_loss, alpha=config["vf_loss_coeff"])  # equation 9
            if entropy_coeff:
                loss = loss - entropy_coeff * entropy
            if kl_coeff:
                loss = loss + kl_coeff * divergence(log_ratio)  # equation 8

            history.append(
                _Terms(*map(Tensor.detach, (policy_loss, value_loss, entropy, log_ratio)))
            )
            if updates and target_kl and divergence(log_ratio) > _KL_MARGIN * target_kl:
                break
            self.minimise(loss)
            updates += 1
        means = _means(history)
        if kl_coeff:
            self._adapt_kl_coeff(means["kl"])
        return means | {
            "updates": updates,
            "lr": self.setting("lr"),
            "clip_param": clip,
            "entropy_coeff": entropy_coeff,
            "kl_coeff": kl_coeff,
            "reward_scale": self.reward_scale.value,
        }

    def get_state(self) -> dict[str, Any]:
        adapted = {"kl_factors": self._kl_factor} if self.config["kl_coeff"] else {}
        return super().get_state() | adapted

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self._kl_factor = state.get("kl_factors", 1.0)

    def _adapt_kl_coeff(self, kl: float) -> None:
        """Section 4, with RLlib's thresholds and factors."""
        if kl > 2 * self.config["kl_target"]:
            self._kl_factor = min(1.5 * self._kl_factor, _MOST_ADAPTATION)
        elif kl < 0.5 * self.config["kl_target"]:
            self._kl_factor = max(0.5 * self._kl_factor, 1 / _MOST_ADAPTATION)


def clipped_surrogate_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Equation 7, negated, with advantages that are standardised within the minibatch."""
    if advantages.numel() > 1:
        std, mean = torch.std_mean(advantages)
        advantages = (advantages - mean) / (std + 1e-8)
    # The clipped term counts only where it is 1 + clip times a gain, or 1 - clip times a loss.
    ceiling = advantages.add(advantages.abs(), alpha=clip)
    return -(ratio * advantages).clamp(max=ceiling).mean()


def clipped_value_loss(values: Tensor, steps: Steps, clip: float | None) -> Tensor:
    """The squared error. A value gains nothing by moving more than ``clip`` from its old one."""
    if clip is None:
        return torch.nn.functional.mse_loss(values, steps["targets"])
    near = values.clamp(steps["old_values"] - clip, steps["old_values"] + clip)
    errors = (values - steps["targets"]).square(), (near - steps["targets"]).square()
    return torch.max(*errors).mean()


def divergence(log_ratio: Tensor) -> Tensor:
    """An estimate of the KL divergence from the old policy, which is never negative."""
    return (log_ratio.expm1() - log_ratio).mean()


def _means(history: list[_Terms]) -> dict[str, float]:
    *scalars, log_ratios = zip(*history, strict=True)
    means = [torch.stack(values).mean().item() for values in scalars]
    return dict(zip(_Terms._fields, means, strict=False)) | {
        "kl": divergence(torch.cat(log_ratios)).item()
    }


class PPOTrainer(OnPolicyTrainer[PPOLearner]):
    """Collects a fragment from every env, then makes several passes over them in minibatches.

    By default it takes 256 steps from each of 8 envs, and ``lr`` is 3e-4. Its own keys:

    - ``num_epochs`` (10), ``minibatch_size`` (64): the passes over a batch, and an update's steps.
    - ``gae_lambda`` (0.95): for advantage estimates.
    - ``normalize_rewards`` (true): divides rewards by the running standard deviation of their
      discounted sum. Logged returns and a rollout's values stay in the env's units.
    - ``clip_param`` (0.2): the limit on the probability ratio.
    - ``vf_clip_param`` (null): how far a value gains by moving, in units of the normalised rewards.
    - ``vf_loss_coeff`` (0.5), ``entropy_coeff`` (0): the weights of those terms.
    - ``target_kl`` (null): ends an iteration's updates when a minibatch's KL divergence from the
      old policy exceeds 1.5 times this.
    - ``kl_coeff`` (0), ``kl_target`` (0.01): the first weight of a penalty on that divergence,
      which is estimated from the actions taken. After an iteration it grows by half if the
      divergence was over twice the target, and halves if that was under half of it. Giving only
      ``kl_target`` sets it to 0.2, as in RLlib.
    - ``clip_param_schedule``, ``entropy_coeff_schedule``, ``gamma_schedule``: replace those keys.
    """

    name = "PPO"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 8,
        "rollout_fragment_length": 256,
        "num_epochs": 10,
        "minibatch_size": 64,
        "clip_param": 0.2,
        "clip_param_schedule": None,
        "vf_clip_param": None,
        "vf_loss_coeff": 0.5,
        "entropy_coeff": 0.0,
        "entropy_coeff_schedule": None,
        "target_kl": None,
        "kl_coeff": 0.0,
        "kl_target": 0.01,
        "grad_clip": 0.5,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "num_epochs": whole(1),
        "minibatch_size": whole(2),
        "clip_param": POSITIVE,
        "clip_param_schedule": schedule_of(NOT_NEGATIVE),
        "vf_clip_param": optional(POSITIVE),
        "vf_loss_coeff": NOT_NEGATIVE,
        "entropy_coeff": NOT_NEGATIVE,
        "entropy_coeff_schedule": schedule_of(NOT_NEGATIVE),
        "target_kl": optional(POSITIVE),
        "kl_coeff": NOT_NEGATIVE,
        "kl_target": POSITIVE,
    }
    _live_keys = tuple(_rules)
    _policy_keys = ("model", "gamma")
    _learner_class = PPOLearner

    def training_step(self) -> dict[str, Any]:
        timestep, batches = self._timestep, self.sample()
        rng, statistics = np.random.default_rng(self._seed_for("minibatches")), {}
        for policy_id, learner in self._learners.items():
            if policy_id in batches:
                with learner.learning(timestep):
                    statistics[policy_id] = learner.learn(batches[policy_id], rng)
        return {"learner": statistics}
