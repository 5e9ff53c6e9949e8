"""What the actor-critic algorithms share: from a batch to steps with advantages."""

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from mpsampler import EnvSpec, EpisodeBatch
from mpsampler.data import entries
from mpsampler.data.nest import Array
from mpsampler.train.algorithms.actor_critic import Steps, StochasticPolicy, judge
from mpsampler.train.algorithms.learner import Learner, TorchTrainer, schedule_of
from mpsampler.train.algorithms.reward_scale import RewardScale
from mpsampler.train.config.keys import FLAG, FRACTION, Rule
from mpsampler.train.recurrent import LSTMPolicy

_ROWS_AT_ONCE = 1024
# Weights that are very old could otherwise make a probability ratio overflow.
_LARGEST_LOG_RATIO = 10.0


class Evaluation(NamedTuple):
    """What the present network makes of some steps. ``entropy`` is their mean."""

    log_probs: Tensor
    entropy: Tensor
    values: Tensor


def make_policy(spec: EnvSpec, config: Mapping[str, Any], seed: int) -> StochasticPolicy:
    kind = LSTMPolicy if config["model"]["use_lstm"] else StochasticPolicy
    return kind(spec, config, seed)


class ActorCriticLearner(Learner[StochasticPolicy]):
    """A subclass adds the loss."""

    def __init__(self, policy: StochasticPolicy, config: Mapping[str, Any]) -> None:
        super().__init__(policy, config)
        self.reward_scale = RewardScale()

    def steps_of(self, batch: EpisodeBatch) -> Steps:
        """What ``evaluate_actions`` needs."""
        return self._tensors(self.policy.step_arrays(batch))

    def prepare(self, batch: EpisodeBatch) -> Steps:
        """``steps_of``, with ``old_log_probs``, ``old_values``, ``advantages`` and ``targets``."""
        config, steps = self.config, self.steps_of(batch)
        last_steps = self._tensors(self.policy.last_step_arrays(batch))
        # The workers had these very weights, so a few large passes here spare them the critic.
        with torch.no_grad():
            parts = [self.evaluate_actions(part) for part in minibatches(steps, _ROWS_AT_ONCE)]
            last_values = torch.cat(
                [self.network.evaluate(part)[1] for part in minibatches(last_steps, _ROWS_AT_ONCE)]
            )
        values = torch.cat([part.values for part in parts])
        log_probs = torch.cat([part.log_probs for part in parts])
        if "log_prob" in batch.agent_infos:  # the actor may have had older weights
            reported = self.tensor(batch.agent_infos["log_prob"].astype(np.float32))
            log_probs = reported.clamp(
                log_probs - _LARGEST_LOG_RATIO, log_probs + _LARGEST_LOG_RATIO
            )

        scaled = copy.copy(batch)
        scaled.rewards = self._rewards(batch)
        estimates = scaled.advantages(
            values.cpu().numpy(),
            last_values.cpu().numpy(),
            self.setting("gamma"),
            config["gae_lambda"],
        )
        advantages = self.tensor(estimates.astype(np.float32))
        return steps | {
            "old_log_probs": log_probs,
            "old_values": values,
            "advantages": advantages,
            "targets": advantages + values,
        }

    def evaluate_actions(self, steps: Steps) -> Evaluation:
        outputs, values = self.network.evaluate(steps)
        terms = judge(self.policy, self.network, outputs, steps)
        return Evaluation(*terms, values)

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"reward_scales": self.reward_scale.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        self.reward_scale.set_state(state.get("reward_scales", RewardScale().get_state()))
        self.policy.value_scale = self.reward_scale.value

    def _rewards(self, batch: EpisodeBatch) -> Array:
        rewards = self.clipped(batch.rewards)
        # The critic of a version 1 policy has learnt unscaled returns.
        if self.config["normalize_rewards"] and self.policy.version > 1:
            self.reward_scale.update(batch, rewards, self.setting("gamma"))
            self.policy.value_scale = self.reward_scale.value
        return rewards / self.reward_scale.value

    def _tensors(self, arrays: Mapping[str, Array]) -> Steps:
        return {name: self.tensor(array) for name, array in arrays.items()}

    def _gradient_group(self, weight_name: str) -> str:
        """Apart, so that large returns cannot shrink the actor's gradient."""
        return "critic" if weight_name.startswith("value_") else "actor"


def minibatches(steps: Steps, size: int, rng: np.random.Generator | None = None) -> Iterator[Steps]:
    """All of ``steps``, shuffled if there is an ``rng``. An LSTM's sequences stay whole.

    The pieces are even, since a last minibatch of a few rows would give a very noisy gradient.
    """
    features = steps["features"]
    n = len(features)
    starts = np.arange(n)
    if "positions" in steps:
        starts = starts[steps["positions"].cpu().numpy() == 0]
    lengths = np.diff(starts, append=n)
    if rng is not None:
        order = rng.permutation(len(starts))
        starts, lengths = starts[order], lengths[order]
    rows = np.repeat(starts, lengths) + entries.offsets(lengths)
    count = min(math.ceil(n / size), len(starts))
    cuts = entries.first_rows(lengths)[np.arange(1, count) * len(starts) // count]
    sizes = np.diff(cuts, prepend=0, append=n).tolist()
    if rng is not None:
        index = torch.as_tensor(rows, device=features.device)
        steps = {name: values.index_select(0, index) for name, values in steps.items()}
    for pieces in zip(*[values.split_with_sizes(sizes) for values in steps.values()], strict=True):
        yield dict(zip(steps, pieces, strict=True))


LearnerT = TypeVar("LearnerT", bound=ActorCriticLearner)


class OnPolicyTrainer(TorchTrainer[LearnerT]):
    """The base of the algorithms that learn from each batch and then drop it."""

    default_config: ClassVar[dict[str, Any]] = {
        "adam_epsilon": 1e-5,
        "gamma_schedule": None,
        "gae_lambda": 0.95,
        "normalize_rewards": True,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "gamma_schedule": schedule_of(FRACTION),
        "gae_lambda": FRACTION,
        "normalize_rewards": FLAG,
    }
    _live_keys: ClassVar[tuple[str, ...]] = ("gamma", "gamma_schedule", "gae_lambda")
    _policy_class = staticmethod(make_policy)

    def sample(self) -> Mapping[str, EpisodeBatch]:
        """A batch that met an empty filter is filtered now, to have the scale of later ones."""
        before = self._filters()
        batches = dict(super().sample())
        for policy_id, observation_filter in self._filters().items():
            if policy_id in batches and not before[policy_id].count:
                batch = batches[policy_id] = copy.copy(batches[policy_id])
                batch.observations = observation_filter(batch.observations)
                batch.last_observations = observation_filter(batch.last_observations)
        return batches
