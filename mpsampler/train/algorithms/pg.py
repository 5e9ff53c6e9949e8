"""The plain policy gradient, or REINFORCE (Williams, 1992)."""

from typing import Any, ClassVar

import numpy as np

from mpsampler import EpisodeBatch
from mpsampler.data import entries
from mpsampler.data.nest import Array
from mpsampler.train.algorithms.actor import ActorLearner, ActorPolicy
from mpsampler.train.algorithms.learner import TorchTrainer

# Returns that are all the same differ by their rounding, which must not be scaled up to a signal.
_ROUNDING = 1e-6


class PGLearner(ActorLearner):
    def learn(self, batch: EpisodeBatch) -> dict[str, float]:
        """One update, which makes each action likelier by how much the rewards after it paid."""
        returns = self.returns(batch)
        # The mean is the paper's baseline. The spread makes the step independent of reward units.
        advantages = (returns - returns.mean()) / (
            returns.std() + _ROUNDING * abs(returns).max() or 1
        )
        log_probs, entropy = self.evaluate_actions(self.policy.step_arrays(batch))
        loss = -(log_probs * self.tensor(advantages.astype(np.float32))).mean()
        self.minimise(loss)
        return {"policy_loss": loss.item(), "entropy": entropy.item(), "lr": self.setting("lr")}

    def returns(self, batch: EpisodeBatch) -> Array:
        """The discounted rewards from each step on.

        There is no critic to value what a time limit has cut off, so such an episode is taken to
        go on at its mean reward. With 0, how near the limit a step is would drown its action.
        """
        rewards, gamma = self.clipped(batch.rewards).astype(np.float64), self.config["gamma"]
        if gamma < 1:
            last_rows = entries.last_rows(batch.lengths)
            means = np.add.reduceat(rewards, entries.first_rows(batch.lengths)) / batch.lengths
            rewards[last_rows] += ~batch.terminations[last_rows] * means * gamma / (1 - gamma)
        return entries.discounted_sums(rewards, batch.lengths, gamma)


class PGTrainer(TorchTrainer[PGLearner]):
    """Collects whole episodes, and makes one update from them.

    An action is weighted by the discounted rewards that follow it, standardised over the batch.
    There is no critic, so an episode or a fragment that is cut short is taken to go on at its mean
    reward. For an env that never ends, set ``batch_mode`` to "truncate_episodes".

    By default a batch has at least 400 steps for each of 2 envs, and ``lr`` is 0.004.
    """

    name = "PG"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 2,
        "rollout_fragment_length": 400,
        "batch_mode": "complete_episodes",
        "lr": 4e-3,
    }
    _live_keys = ("gamma",)
    _policy_keys = ("model", "gamma")
    _policy_class = ActorPolicy
    _learner_class = PGLearner

    def training_step(self) -> dict[str, Any]:
        timestep, batches, statistics = self._timestep, self.sample(), {}
        for policy_id, learner in self._learners.items():
            if policy_id in batches:
                with learner.learning(timestep):
                    statistics[policy_id] = learner.learn(batches[policy_id])
        return {"learner": statistics}
