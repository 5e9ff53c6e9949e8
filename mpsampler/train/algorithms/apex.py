"""Ape-X: distributed prioritised experience replay (Horgan et al., 2018)."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.networks.actions import Choices, refuse_nan
from mpsampler.train.algorithms.dqn import DQNPolicy, DQNTrainer
from mpsampler.train.config.keys import Rule, unused, whole
from mpsampler.train.experience.inputs import IOContext
from mpsampler.train.experience.streaming import Arrival, BatchStream, refuse_input
from mpsampler.train.policies import Inputs


class ApexPolicy(DQNPolicy):
    """Acts in numpy where it can, since many workers may share few cores."""

    def _choose(self, inputs: Inputs) -> tuple[Choices, dict[str, Array]]:
        # A dueling head's value is the same for every action, so choosing does not need it.
        scores = None if self.reports_value else self._in_numpy(inputs.features)
        if scores is None:
            return super()._choose(inputs)
        refuse_nan(scores.sum())
        if self.explore:
            at_random = self.rng.random(len(scores)) < self.network.epsilon.item()
            scores[at_random] = self.rng.random((at_random.sum(), self.n_outputs))
        return self.actions.choose(scores, inputs.mask), {}


class ApexTrainer(DQNTrainer):
    """DQN whose workers each keep one epsilon, and sample without waiting for updates.

    A learner that falls behind makes fewer updates for each step, so results depend on timing.

    On a fast env, more envs or workers therefore make learning take more steps. Judge it by
    ``evaluation``, since ``episode_reward_mean`` includes the workers that explore most. A new
    transition gets the highest priority so far, where the paper has workers estimate one.

    By default 2 workers each have one env, and send 50 steps at a time. It has DQN's keys, except
    ``epsilon_timesteps`` and ``overlap_sampling``, with these differences:

    - ``initial_epsilon`` (0.4), ``final_epsilon`` (0.4 ** 8): those of the first worker and the
      last. The others fall in equal ratios.
    - ``updates_per_step`` (0.1): the most that it makes.
    - ``max_pending_batches`` (100): a worker pauses when that many of its batches are unread.
    - Other defaults: ``prioritized_replay`` true, ``timesteps_per_iteration`` 5,000, ``n_step`` 5,
      ``buffer_size`` 200,000, ``minibatch_size`` 256 and ``target_update_interval`` 50.
    """

    name = "APEX"
    default_config: ClassVar[dict[str, Any]] = {
        "num_workers": 2,
        "num_envs_per_worker": 1,
        "rollout_fragment_length": 50,
        "timesteps_per_iteration": 5000,
        "max_pending_batches": 100,
        "buffer_size": 200_000,
        "prioritized_replay": True,
        "minibatch_size": 256,
        "updates_per_step": 0.1,
        "target_update_interval": 50,
        "n_step": 5,
        "initial_epsilon": 0.4,
        "final_epsilon": 0.4**8,
        "epsilon_timesteps": None,
        "overlap_sampling": None,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("max_pending_batches", "timesteps_per_iteration"), whole(1)),
        "epsilon_timesteps": unused("each of APEX's workers keeps one epsilon"),
        "overlap_sampling": unused("APEX always samples while it learns"),
    }
    _policy_class = ApexPolicy

    def training_step(self) -> dict[str, Any]:
        config, collector = self.config, self._collector
        rng = np.random.default_rng(self._seed_for("replay"))
        goal = self._timestep + config["timesteps_per_iteration"]
        history: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        with BatchStream(
            collector, self._worker_weights(), config["max_pending_batches"]
        ) as stream:
            while self._timestep < goal:
                for policy_id, new_steps in self._store(stream.read()).items():
                    learner = self._learners[policy_id]
                    # Updates are owed for at most a batch from each worker, so no debt builds up.
                    with learner.learning(self._timestep):
                        history[policy_id] += learner.learn(min(new_steps, collector.size()), rng)
                stream.update(self._worker_weights())
            self._store(stream.drain())
        return self._statistics(history, epsilon=float(self._epsilons().mean()))

    def _epsilons(self) -> Array:
        """From the first worker's to the last's, in equal ratios. The defaults are the paper's."""
        places = np.linspace(0, 1, self._collector.n_workers)
        first, last = self.config["initial_epsilon"], self.config["final_epsilon"]
        return np.asarray(first ** (1 - places) * last**places, np.float32)

    def _worker_weights(self) -> list[Any]:
        weights, updates = self._policies.weights(), []
        for epsilon in self._epsilons():
            own = {key: weights[key] | {"epsilon": np.array(epsilon)} for key in self._learners}
            updates.append(self._policies.as_update(weights | own))
        return updates

    def _store(self, arrivals: Iterable[Arrival]) -> Counter[str]:
        """Add to replay, and return the number of steps by policy id."""
        counts: Counter[str] = Counter()
        for batches, passed in arrivals:
            for policy_id, learner in self._learners.items():
                if policy_id in batches:
                    learner.add(batches[policy_id], passed.get(policy_id))
                    learner.observation_filter = self._filters().get(policy_id)
                    counts[policy_id] += len(batches[policy_id].rewards)
        return counts

    def _sampler_options(self) -> dict[str, Any]:
        return {"inference": "workers"}  # each has an epsilon of its own

    def _open_input(self, ioctx: IOContext) -> None:
        refuse_input(ioctx, instead="DQN")
