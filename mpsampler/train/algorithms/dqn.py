"""Deep Q-learning (Mnih et al., 2015), with double Q, dueling heads and n-step returns."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler.train import adam, networks
from mpsampler.train.config import FLAG, FRACTION, POSITIVE, ConfigError, Rule, optional, whole
from mpsampler.train.encoding import Array, Inputs
from mpsampler.train.replay import Replay
from mpsampler.train.trainer import Trainer


class QNetwork(nn.Module):
    """``epsilon`` is a buffer, so that it goes wherever the weights go."""

    def __init__(self, policy: networks.TorchPolicy, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.body, width = networks.make_body(policy.encoder, policy.model)
        self.head = networks.linear(width, policy.n_outputs, 0.01)
        self.value_head = networks.linear(width, 1, 0.01) if config["dueling"] else None
        self.register_buffer("epsilon", torch.tensor(config["initial_epsilon"]))

    def forward(self, features: Tensor) -> Any:
        hidden = self.body(features)
        scores = self.head(hidden)
        if self.value_head is None:
            return scores
        return self.value_head(hidden) + scores - scores.mean(1, keepdim=True)


class DQNPolicy(networks.TorchPolicy):
    """Epsilon-greedy among the legal actions."""

    def _build(self, config: Mapping[str, Any]) -> nn.Module:
        if not self.discrete:
            raise ValueError(f"DQN needs Discrete actions, not {self.action_space}. Use PPO or ES.")
        return QNetwork(self, config)

    def _choose(self, inputs: Inputs) -> tuple[Array, dict[str, Array]]:
        with torch.no_grad():
            q = self.network(networks.as_tensor(inputs.features)).numpy()
        best = self._pick(q, inputs.mask, sample=False)
        infos = {"value": q[np.arange(len(q)), best]} if self.reports_value else {}
        if not self.explore:
            return best, infos
        uniform = self._pick(np.zeros_like(q), inputs.mask, sample=True)
        return np.where(self.rng.random(len(q)) < self.network.epsilon.item(), uniform, best), infos


class QLearner:
    """One policy's replay, target network and optimiser."""

    def __init__(self, policy: DQNPolicy, config: Mapping[str, Any]) -> None:
        self._policy, self._config = policy, config
        self.target = copy.deepcopy(policy)
        self.optimiser = networks.Optimiser(policy.network, config["lr"], 1e-8)
        self.updates = 0
        self.forget()

    def forget(self) -> None:
        settings = (self._config[key] for key in ("buffer_size", "n_step", "gamma"))
        self.replay = Replay(self._policy.encoder, *settings)
        self._owed = 0.0

    def learn(self, new_steps: int, rng: np.random.Generator) -> list[tuple[float, float]]:
        """Make the updates that are due. Returns the loss and the mean Q of each."""
        config = self._config
        if len(self.replay) < config["learning_starts"]:
            return []
        count, self._owed = divmod(self._owed + new_steps * config["updates_per_step"], 1)
        rows = rng.integers(len(self.replay), size=(int(count), config["minibatch_size"]))
        return [self._update(self.replay[own]) for own in rows]

    def targets(self, steps: Mapping[str, Array]) -> Tensor:
        following = networks.as_tensor(steps["next_features"])
        with torch.no_grad():
            q = self.target.network(following)
            chooser = self._policy.network(following) if self._config["double_q"] else q
            best = networks.masked(chooser, steps.get("next_masks")).argmax(1, keepdim=True)
            values: Tensor = q.gather(1, best)[:, 0]
        return torch.from_numpy(steps["rewards"]) + torch.from_numpy(steps["discounts"]) * values

    def _update(self, steps: Mapping[str, Array]) -> tuple[float, float]:
        if self.updates % self._config["target_update_interval"] == 0:
            self.target.set_param_values(self._policy.get_param_values())
        chosen = torch.from_numpy(steps["actions"] - self._policy.action_space.start)
        q = self._policy.network(networks.as_tensor(steps["features"])).gather(1, chosen[:, None])
        # Not Huber's loss, which takes the rare large errors at terminations for outliers.
        loss = nn.functional.mse_loss(q[:, 0], self.targets(steps))
        self.optimiser.minimise(loss, self._config["grad_clip"])
        self.updates += 1
        return loss.item(), q.detach().mean().item()


class DQNTrainer(Trainer):
    """Alternates short fragments with updates from replay, which checkpoints leave out."""

    name = "DQN"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 4,
        "rollout_fragment_length": 16,
        "lr": 1e-3,
        "model": {"activation": "relu"},
        "timesteps_per_iteration": 1000,
        "overlap_sampling": False,
        "buffer_size": 50_000,
        "learning_starts": 1000,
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
        "learner_threads": 1,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("timesteps_per_iteration", "buffer_size", "learning_starts"), whole(1)),
        **dict.fromkeys(("minibatch_size", "target_update_interval", "n_step"), whole(1)),
        **dict.fromkeys(("epsilon_timesteps", "learner_threads"), whole(1)),
        **dict.fromkeys(("overlap_sampling", "double_q", "dueling"), FLAG),
        **dict.fromkeys(("initial_epsilon", "final_epsilon"), FRACTION),
        "updates_per_step": POSITIVE,
        "grad_clip": optional(POSITIVE),
    }
    _policy_class = DQNPolicy
    _policy_keys = ("model", "dueling")

    def setup(self) -> None:
        if self.config["learning_starts"] > self.config["buffer_size"]:
            raise ConfigError("The config key 'learning_starts' cannot exceed 'buffer_size'.")
        self._learners = {
            key: QLearner(self.get_policy(key), self.config) for key in self._policies.trained
        }
        self._optimisers = {key: learner.optimiser for key, learner in self._learners.items()}

    def training_step(self) -> dict[str, Any]:
        config, rng = self.config, np.random.default_rng(self._seed_for("replay"))
        goal = self._counters["timesteps_total"] + config["timesteps_per_iteration"]
        history: dict[str, list[tuple[float, float]]] = defaultdict(list)
        next_batches, more = self.sample, True
        self._set_epsilon()
        while more:
            batches = next_batches()
            epsilon = self._set_epsilon()
            more = self._counters["timesteps_total"] < goal
            if more and config["overlap_sampling"]:
                next_batches = self._collector.start()
            with networks.threads(config["learner_threads"]):
                for policy_id, learner in self._learners.items():
                    if policy_id in batches:
                        learner.replay.add(batches[policy_id])
                        history[policy_id] += learner.learn(len(batches[policy_id].rewards), rng)
        statistics = {}
        for policy_id, learner in self._learners.items():
            loss, q = np.mean(history[policy_id] or [(np.nan, np.nan)], axis=0).tolist()
            statistics[policy_id] = {"loss": loss, "mean_q": q, "epsilon": epsilon}
            statistics[policy_id] |= {
                "updates": learner.updates,
                "replay_size": len(learner.replay),
            }
        return {"learner": statistics}

    def _set_epsilon(self) -> float:
        config = self.config
        ends = config["initial_epsilon"], config["final_epsilon"]
        steps = self._counters["timesteps_total"]
        epsilon = float(np.interp(steps, (0, config["epsilon_timesteps"]), ends))
        for policy_id in self._learners:
            self.get_policy(policy_id).network.epsilon.fill_(epsilon)
        return epsilon

    def restore(self, path: Any) -> None:
        super().restore(path)
        for learner in self._learners.values():
            learner.forget()

    def get_state(self) -> dict[str, Any]:
        targets = {
            policy_id: {"weights": learner.target.get_param_values(), "updates": learner.updates}
            for policy_id, learner in self._learners.items()
        }
        return {"optimisers": adam.get_states(self._optimisers), "targets": targets}

    def set_state(self, state: dict[str, Any]) -> None:
        adam.set_states(self._optimisers, state["optimisers"])
        for policy_id in self._learners.keys() & state["targets"].keys():
            learner, saved = self._learners[policy_id], state["targets"][policy_id]
            learner.target.set_param_values(saved["weights"])
            learner.updates = saved["updates"]
