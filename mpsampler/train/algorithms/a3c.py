"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from mpsampler import EnvSpec, EpisodeBatch, FragmentWorker, MultiAgentBatch
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.data.nest import Array
from mpsampler.train.algorithms.actor_critic import StochasticPolicy
from mpsampler.train.algorithms.learner import TorchTrainer
from mpsampler.train.algorithms.on_policy import ActorCriticLearner, make_policy
from mpsampler.train.config.keys import FLAG, FRACTION, NOT_NEGATIVE, Rule, one_of, whole
from mpsampler.train.experience.inputs import IOContext
from mpsampler.train.experience.streaming import BatchStream, refuse_input
from mpsampler.train.policy_set import DEFAULT_POLICY_ID

#: The episode info in whose first row a worker sends its ``Gradient``.
_GRADIENT = "a3c_gradient"
_WORKER_KEYS = (
    *("gamma", "gae_lambda", "vf_loss_coeff", "entropy_coeff", "clip_rewards"),
    "adam_epsilon",
)


class Gradient(NamedTuple):
    """``flat`` has the gradients of all weights end to end."""

    flat: Array
    statistics: dict[str, float]


def make_a3c_policy(spec: EnvSpec, config: Mapping[str, Any], seed: int) -> StochasticPolicy:
    """All workers must scale rewards alike, so the scale travels among the weights."""
    policy = make_policy(spec, config, seed)
    policy.network.register_buffer("reward_scale", torch.ones(()))
    return policy


class GradientLearner(ActorCriticLearner):
    """A worker's half of the paper's Algorithm S3."""

    def gradient(self, batch: EpisodeBatch) -> Gradient:
        config, steps = self.config, self.prepare(batch)
        log_probs, entropy, values = self.evaluate_actions(steps)
        policy_loss = -(log_probs * steps["advantages"]).mean()
        value_loss = torch.nn.functional.mse_loss(values, steps["targets"])
        loss = (
            policy_loss + config["vf_loss_coeff"] * value_loss - config["entropy_coeff"] * entropy
        )
        terms = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
        return Gradient(
            self.optimiser.gradient(loss), {name: x.item() for name, x in terms.items()}
        )

    def _rewards(self, batch: EpisodeBatch) -> Array:
        return np.asarray(self.clipped(batch.rewards) / self.network.reward_scale.item())


class A3CWorker(FragmentWorker):
    """Collects a fragment, and adds to it the gradient under the weights that acted."""

    def __init__(self, *, settings: Mapping[str, Any], trained: list[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._settings, self._trained = {**settings, "device": "cpu"}, trained
        self._learners: dict[str, GradientLearner] = {}

    def rollout(self) -> Any:
        batch = super().rollout()
        policies = getattr(self.agent, "policies", {DEFAULT_POLICY_ID: self.agent})
        for key, own in _by_policy(batch).items():
            if key in self._trained:
                if key not in self._learners or self._learners[key].policy is not policies[key]:
                    self._learners[key] = GradientLearner(policies[key], self._settings)
                column = own.episode_infos_by_episode[_GRADIENT] = np.empty(
                    len(own.lengths), object
                )
                with torch.enable_grad():
                    column[0] = self._learners[key].gradient(own)
        return batch


class A3CLearner(ActorCriticLearner):
    """The trainer's half, which holds the shared weights and Adam's moments."""

    def apply(self, gradient: Gradient, batch: EpisodeBatch) -> None:
        self.optimiser.apply(gradient.flat, self.setting("lr"), self.config["grad_clip"])
        self._rewards(batch)
        self.network.reward_scale.fill_(self.reward_scale.value)


class A3CTrainer(TorchTrainer[A3CLearner]):
    """Applies each worker's gradient as it arrives, while the other workers carry on.

    A worker takes the newest weights before each fragment. By default 2 workers each compute a
    gradient from 10 steps of 8 envs, ``timesteps_per_iteration`` is 8,000, ``lr`` and
    ``entropy_coeff`` are 0.001, and ``gae_lambda`` is 1, which gives the paper's n-step returns.
    ``normalize_rewards``, ``vf_loss_coeff``, ``grad_clip`` and ``model.use_lstm`` are as in PPO.
    """

    name = "A3C"
    default_config: ClassVar[dict[str, Any]] = {
        "num_workers": 2,
        "num_envs_per_worker": 8,
        "rollout_fragment_length": 10,
        "timesteps_per_iteration": 8000,
        "lr": 1e-3,
        "adam_epsilon": 1e-5,
        "gae_lambda": 1.0,
        "normalize_rewards": True,
        "vf_loss_coeff": 0.5,
        "entropy_coeff": 0.001,
        "grad_clip": 0.5,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        "batch_mode": one_of("truncate_episodes"),
        "timesteps_per_iteration": whole(1),
        "gae_lambda": FRACTION,
        "normalize_rewards": FLAG,
        **dict.fromkeys(("vf_loss_coeff", "entropy_coeff"), NOT_NEGATIVE),
    }
    _live_keys = ("timesteps_per_iteration",)
    _policy_class = staticmethod(make_a3c_policy)
    _learner_class = A3CLearner

    def training_step(self) -> dict[str, Any]:
        collector, goal = self._collector, self._timestep + self.config["timesteps_per_iteration"]
        history: dict[str, list[dict[str, float]]] = defaultdict(list)

        def apply(batch: AnyBatch) -> None:
            for policy_id, own in _by_policy(batch).items():
                for gradient in filter(None, own.episode_infos_by_episode.pop(_GRADIENT, ())):
                    with self._learners[policy_id].learning(self._timestep):
                        self._learners[policy_id].apply(gradient, own)
                    history[policy_id].append(gradient.statistics)

        # With one batch pending, no gradient grows stale behind another from the same worker.
        with BatchStream(collector, collector.update(), max_pending=1, receive=apply) as stream:
            while self._timestep < goal:
                stream.next()
                stream.update(collector.update())
            stream.drain()
        return {"learner": {key: _summarise(own) for key, own in history.items()}}

    def _open_input(self, ioctx: IOContext) -> None:
        refuse_input(ioctx, instead="PPO")

    def _sampler_options(self) -> dict[str, Any]:
        settings = {key: self.config[key] for key in _WORKER_KEYS}
        arguments = {"settings": settings, "trained": list(self._learners)}
        return {"worker_class": A3CWorker, "worker_args": arguments}


def _by_policy(batch: AnyBatch) -> Mapping[str, EpisodeBatch]:
    return batch if isinstance(batch, MultiAgentBatch) else {DEFAULT_POLICY_ID: batch}


def _summarise(history: list[dict[str, float]]) -> dict[str, float]:
    means = {name: float(np.mean([own[name] for own in history])) for name in history[0]}
    return means | {"updates": len(history)}
