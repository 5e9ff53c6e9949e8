"""Deep Q-learning (Mnih et al., 2015), with double Q, dueling heads and n-step returns."""

import copy
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpsampler import EpisodeBatch, MeanStdFilter
from mpsampler.data.nest import Array, Nest
from mpsampler.networks import layers
from mpsampler.networks.actions import ILLEGAL, Choices
from mpsampler.store.files import PathLike
from mpsampler.train.algorithms.learner import Learner, TorchTrainer, schedule_of
from mpsampler.train.config.keys import FLAG, FRACTION, POSITIVE, ConfigError, Rule, list_of, whole
from mpsampler.train.policies import Inputs
from mpsampler.train.replay import PrioritizedReplay, Replay, Transitions
from mpsampler.train.rllib.model_v2 import ModelV2Body
from mpsampler.train.torch_policy import TorchPolicy

logger = logging.getLogger("mpsampler")

# The config keys that have gone into the rewards and discounts that replay holds.
_REPLAY_KEYS = ("gamma", "n_step", "clip_rewards")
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


class QLearner(Learner[DQNPolicy]):
    """One policy's replay, target network and optimiser.

    Replay holds observations as the env gave them. They pass ``observation_filter`` each time
    they are drawn, so that old ones have the scale at which the policy now acts.
    """

    replay: Replay
    _owed: float

    def __init__(self, policy: DQNPolicy, config: Mapping[str, Any]) -> None:
        super().__init__(policy, config)
        self.observation_filter: MeanStdFilter | None = None
        self.updates = 0
        self._scale_is_chosen = False
        self.replay_is_restored = False
        self.forget()

    def add(self, batch: EpisodeBatch, passed: MeanStdFilter | None) -> Array:
        """Store a batch whose observations ``passed`` that filter. Returns the new rows."""
        batch = copy.copy(batch)
        batch.rewards = self.clipped(batch.rewards)
        if not self._scale_is_chosen and batch.rewards.any():
            self._choose_scale(batch.rewards)
        if passed is not None:
            encoder = self.policy.encoder
            batch.observations = encoder.unfiltered(batch.observations, passed)
            batch.last_observations = encoder.unfiltered(batch.last_observations, passed)
        return self.replay.add(batch)

    def learn(self, new_steps: int, rng: np.random.Generator) -> list[tuple[float, float]]:
        """Make the updates that are due. Returns the loss and the mean Q of each."""
        if len(self.replay) < max(self.config["learning_starts"], 1):
            return []
        count, self._owed = divmod(self._owed + new_steps * self.config["updates_per_step"], 1)
        return [self.update(rng) for _ in range(int(count))]

    def update(self, rng: np.random.Generator) -> tuple[float, float]:
        """One gradient step on one minibatch, as in the paper's Algorithm 1."""
        config, replay = self.config, self.replay
        if self.updates % config["target_update_interval"] == 0:
            self.target.load_state_dict(self.network.state_dict())
        rows = replay.sample(config["minibatch_size"], rng)
        transitions = replay[rows]
        q = self.q_values(transitions)
        errors = q - self.targets(transitions)
        # Not Huber's loss, which takes the rare large errors at terminations for outliers.
        losses = errors.square()
        if isinstance(replay, PrioritizedReplay):
            beta = self.setting("prioritized_replay_beta")
            losses = losses * self.tensor(replay.importance_weights(rows, beta))
        loss = losses.mean()
        self.minimise(loss)
        if isinstance(replay, PrioritizedReplay):
            replay.update_priorities(rows, errors.detach().cpu().numpy())
        self.updates += 1
        return loss.item(), q.detach().mean().item() * self.policy.value_scale

    def q_values(self, transitions: Transitions) -> Tensor:
        """The values of the actions that were taken."""
        features, _ = self._inputs(transitions.observations)
        chosen = self.tensor(transitions.actions[:, None] - int(self.policy.action_space.start))
        q: Tensor = self.network(features).gather(1, chosen)
        return q.squeeze(1)

    def targets(self, transitions: Transitions) -> Tensor:
        features, mask = self._inputs(transitions.next_observations)
        with torch.no_grad():
            q = self.target(features)
            # Double Q-learning (van Hasselt et al., 2016) lets the trained network choose.
            scores = self.network(features) if self.config["double_q"] else q
            if mask is not None:
                scores = scores.masked_fill(self.tensor(~mask), ILLEGAL)
            values: Tensor = q.gather(1, scores.argmax(1, keepdim=True)).squeeze(1)
            if self.policy.has_model_v2:  # which may have masked every action at an episode's end
                values = values * (values > ILLEGAL / 2)
        rewards = self.tensor(transitions.rewards / self.policy.value_scale)
        return rewards + self.tensor(transitions.discounts) * values

    def forget(self) -> None:
        """Start with an empty replay."""
        config, self._owed = self.config, 0.0
        settings = config["buffer_size"], config["n_step"], config["gamma"]
        priorities = config["prioritized_replay_alpha"], config["prioritized_replay_eps"]
        prioritized = config["prioritized_replay"]
        self.replay = (
            PrioritizedReplay(*settings, *priorities) if prioritized else Replay(*settings)
        )

    def get_state(self) -> dict[str, Any]:
        weights = {name: x.cpu().numpy().copy() for name, x in self.target.state_dict().items()}
        state = super().get_state() | {"targets": {"weights": weights, "updates": self.updates}}
        state["reward_scales"] = self.policy.value_scale if self._scale_is_chosen else None
        if self.config["store_buffer_in_checkpoints"]:
            settings = {key: self.config[key] for key in _REPLAY_KEYS}
            state["replays"] = {"settings": settings, "transitions": self.replay.get_state()}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        weights, self.updates = state["targets"]["weights"], state["targets"]["updates"]
        layers.load(self.target, weights)
        scale = state.get("reward_scales", 1.0)
        self.policy.value_scale, self._scale_is_chosen = scale or 1.0, scale is not None
        if saved := state.get("replays"):
            if saved["settings"] == {key: self.config[key] for key in _REPLAY_KEYS}:
                self.forget()
                self.replay.set_state(saved["transitions"])
                self.replay_is_restored = True
            else:
                logger.warning("The saved replay is dropped, as it was for %s.", saved["settings"])

    def _choose_scale(self, rewards: Array) -> None:
        """Only once, since a change would undo what the network has learnt."""
        typical = float(np.median(np.abs(rewards[rewards != 0])))
        if typical > _LARGE_REWARD and self.policy.value_scale == 1:  # not from set_state
            self.policy.value_scale = typical
        self._scale_is_chosen = True

    def _attach(self) -> None:
        super()._attach()
        self.target = layers.copy_to(self.network, self.device).requires_grad_(False)

    def _inputs(self, observations: Nest) -> tuple[Tensor, Array | None]:
        if self.observation_filter is not None:
            observations = self.observation_filter(observations)
        features, mask = self.policy.inputs(observations)
        return layers.as_floats(self.tensor(features)), mask


class DQNTrainer(TorchTrainer[QLearner]):
    """Alternates short fragments with updates from replay."""

    name = "DQN"
    default_config: ClassVar[dict[str, Any]] = {
        "num_envs_per_worker": 4,
        "rollout_fragment_length": 16,
        "lr": 1e-3,
        "model": {"activation": "relu"},
        "hiddens": [],
        "timesteps_per_iteration": 1000,
        "overlap_sampling": False,
        "buffer_size": 50_000,
        "store_buffer_in_checkpoints": False,
        "prioritized_replay": False,
        "prioritized_replay_alpha": 0.6,
        "prioritized_replay_beta": 0.4,
        "prioritized_replay_beta_schedule": None,
        "prioritized_replay_eps": 1e-6,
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
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("buffer_size", "epsilon_timesteps"), whole(1)),
        **dict.fromkeys(("minibatch_size", "target_update_interval", "n_step"), whole(1)),
        **dict.fromkeys(("overlap_sampling", "double_q", "dueling"), FLAG),
        **dict.fromkeys(("store_buffer_in_checkpoints", "prioritized_replay"), FLAG),
        **dict.fromkeys(("prioritized_replay_alpha", "prioritized_replay_beta"), FRACTION),
        **dict.fromkeys(("initial_epsilon", "final_epsilon"), FRACTION),
        **dict.fromkeys(("updates_per_step", "prioritized_replay_eps"), POSITIVE),
        "prioritized_replay_beta_schedule": schedule_of(FRACTION),
        "hiddens": list_of(whole(1), "a list of layer widths"),
        **dict.fromkeys(("learning_starts", "timesteps_per_iteration"), whole(0)),
    }
    _live_keys: ClassVar[tuple[str, ...]] = (
        *("timesteps_per_iteration", "overlap_sampling", "store_buffer_in_checkpoints"),
        *("prioritized_replay_beta", "prioritized_replay_beta_schedule", "learning_starts"),
        *("minibatch_size", "updates_per_step", "target_update_interval", "double_q"),
        *("initial_epsilon", "final_epsilon", "epsilon_timesteps"),
    )
    _policy_class = DQNPolicy
    _policy_keys = ("model", "dueling", "hiddens", "gamma")
    _learner_class = QLearner
    _off_policy = True

    def setup(self) -> None:
        if self.config["learning_starts"] > self.config["buffer_size"]:
            raise ConfigError("The config key 'learning_starts' cannot exceed 'buffer_size'.")
        super().setup()
        if self._policies.filters is not None:
            # A filter that does not clip can be undone for replay. The policy clips instead.
            self._policies.filters |= {key: MeanStdFilter(clip=None) for key in self._learners}

    def training_step(self) -> dict[str, Any]:
        config, rng = self.config, np.random.default_rng(self._seed_for("replay"))
        goal = self._timestep + config["timesteps_per_iteration"]
        history: dict[str, list[tuple[float, float]]] = defaultdict(list)
        next_batches, more = self.sample, True
        self._set_epsilon()
        while more:
            passed, batches = self._filters(), next_batches()
            epsilon = self._set_epsilon()
            more = self._timestep < goal
            if more and config["overlap_sampling"]:
                next_batches = self._collector.start()
            for policy_id, learner in self._learners.items():
                if policy_id in batches:
                    learner.add(batches[policy_id], passed.get(policy_id))
                    learner.observation_filter = self._filters().get(policy_id)
                    with learner.learning(self._timestep):
                        history[policy_id] += learner.learn(len(batches[policy_id].rewards), rng)
        return self._statistics(history, epsilon)

    def _statistics(
        self, history: Mapping[str, list[tuple[float, float]]], epsilon: float
    ) -> dict[str, Any]:
        statistics = {}
        for policy_id, learner in self._learners.items():
            loss, q = np.mean(history[policy_id] or [(np.nan, np.nan)], axis=0).tolist()
            statistics[policy_id] = {
                "loss": loss,
                "mean_q": q,
                "epsilon": epsilon,
                "lr": learner.setting("lr"),
                "updates": learner.updates,
                "replay_size": len(learner.replay),
            }
        return {"learner": statistics}

    def restore(self, path: PathLike, *, allow_pickle: bool = False) -> None:
        """Replay is emptied, unless the checkpoint holds one."""
        for learner in self._learners.values():
            learner.replay_is_restored = False
        super().restore(path, allow_pickle=allow_pickle)
        for learner in self._learners.values():
            if not learner.replay_is_restored:
                learner.forget()

    def _set_epsilon(self) -> float:
        config = self.config
        ends = config["initial_epsilon"], config["final_epsilon"]
        epsilon = float(np.interp(self._timestep, (0, config["epsilon_timesteps"]), ends))
        for learner in self._learners.values():
            learner.policy.network.epsilon.fill_(epsilon)
        return epsilon
