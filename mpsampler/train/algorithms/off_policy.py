"""What the algorithms that learn from replay share."""

import contextlib
import copy
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor

from mpsampler import EpisodeBatch, MeanStdFilter, ReplayBuffer
from mpsampler.data.nest import Array, Nest
from mpsampler.data.replay.buffer import Transitions
from mpsampler.data.replay.streams import Streams
from mpsampler.networks import layers
from mpsampler.store.files import PathLike
from mpsampler.train.algorithms.learner import Learner, PolicyT, TorchTrainer, schedule_of
from mpsampler.train.algorithms.old_replay import as_replay_state
from mpsampler.train.config.keys import FLAG, FRACTION, POSITIVE, ConfigError, Rule, whole

logger = logging.getLogger("mpsampler")

#: For each policy, what each of its updates returned.
History = Mapping[str, list[tuple[float, ...]]]


class ReplayLearner(Learner[PolicyT]):
    """One policy's replay. A subclass adds ``update``, and names what that returns in ``terms``.

    Replay holds observations as the env gave them. They pass ``observation_filter`` each time
    they are drawn, so that old ones have the scale at which the policy now acts.
    """

    terms: ClassVar[tuple[str, ...]]
    _replay: ReplayBuffer
    _saved: Mapping[str, Any] | None

    def __init__(self, policy: PolicyT, config: Mapping[str, Any]) -> None:
        super().__init__(policy, config)
        self.observation_filter: MeanStdFilter | None = None
        self.updates = 0
        self.replay_is_restored = False
        self.forget()

    @property
    def replay(self) -> ReplayBuffer:
        """A checkpoint's is loaded only here, so that an agent that only acts needs no room."""
        if self._saved is not None:
            with _naming_the_key():
                self._replay.load_state_dict(self._saved)
            self._saved = None
        return self._replay

    def forget(self) -> None:
        """Start with an empty replay."""
        config, self._owed, self._saved = self.config, 0.0, None
        with _naming_the_key():
            self._replay = ReplayBuffer(
                config["buffer_size"],
                alpha=config["prioritized_replay_alpha"] if self._is_prioritized else 0,
                epsilon=config["prioritized_replay_eps"],
            )

    def add(self, batch: EpisodeBatch, passed: MeanStdFilter | None) -> None:
        """Store a batch whose observations ``passed`` that filter."""
        batch = copy.copy(batch)
        batch.rewards = self.clipped(batch.rewards)
        if passed is not None:
            encoder = self.policy.encoder
            batch.observations = encoder.unfiltered(batch.observations, passed)
            batch.last_observations = encoder.unfiltered(batch.last_observations, passed)
        with _naming_the_key():
            self.replay.add(batch)

    def learn(self, new_steps: int, rng: np.random.Generator) -> list[tuple[float, ...]]:
        """Make the updates that are due."""
        if len(self.replay) < max(self.config["learning_starts"], 1):
            return []
        count, self._owed = divmod(self._owed + new_steps * self.config["updates_per_step"], 1)
        return [self.update(rng) for _ in range(int(count))]

    def update(self, rng: np.random.Generator) -> tuple[float, ...]:
        """One gradient step on one minibatch."""
        raise NotImplementedError

    def draw(self, rng: np.random.Generator) -> Transitions:
        config, beta = self.config, self.setting("prioritized_replay_beta")
        self.replay.rng = rng
        return self.replay.sample(config["minibatch_size"], config["n_step"], config["gamma"], beta)

    def floats(self, array: Array) -> Tensor:
        return self.tensor(array.astype(np.float32))

    def inputs(self, observations: Nest) -> tuple[Tensor, Array | None]:
        """The features of observations from replay, and the legal actions."""
        if self.observation_filter is not None:
            observations = self.observation_filter(observations)
        features, mask = self.policy.inputs(observations)
        return layers.as_floats(self.tensor(features)), mask

    def mean_square(self, errors: Tensor, transitions: Transitions) -> Tensor:
        """The loss for errors whose last axis is the transitions. They also set the priorities.

        It is not Huber's, which takes the rare large errors at terminations for outliers.
        """
        if not self._is_prioritized:
            return errors.square().mean()
        sizes = errors.detach().abs().reshape(-1, errors.shape[-1]).mean(0).cpu().numpy()
        if np.isfinite(sizes).all():  # or else the optimiser refuses the step, and says why
            self.replay.update_priorities(transitions.indices, sizes)
        return (errors.square() * self.floats(transitions.weights)).mean()

    def statistics(self, history: list[tuple[float, ...]]) -> dict[str, float]:
        means = np.mean(history or [(np.nan,) * len(self.terms)], axis=0).tolist()
        return dict(zip(self.terms, means, strict=True)) | {
            "lr": self.setting("lr"),
            "updates": self.updates,
            "replay_size": len(self.replay),
        }

    def get_state(self) -> dict[str, Any]:
        state = super().get_state()
        if self.config["store_buffer_in_checkpoints"]:
            # A restored run starts new episodes, and seeds its draws afresh.
            steps = self.replay.state_dict() | {"streams": Streams().state_dict()}
            settings = {key: self.config[key] for key in ("gamma", "clip_rewards")}
            state["replays"] = {"settings": settings, "steps": steps}
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        super().set_state(state)
        if not (saved := state.get("replays")):
            return
        settings = saved["settings"]
        steps = saved.get("steps") or as_replay_state(saved["transitions"], settings["gamma"])
        # Only the transitions from an old checkpoint have had the discount worked into them.
        is_discounted = not np.isin(steps.get("continuations", 0), (0, 1)).all()
        keys = ["clip_rewards", "gamma"] if is_discounted else ["clip_rewards"]
        if all(settings[key] == self.config[key] for key in keys):
            self.forget()
            self._saved, self.replay_is_restored = steps, True
        else:
            logger.warning("The saved replay is dropped, as its rewards are for %s.", settings)

    @property
    def _is_prioritized(self) -> bool:
        return bool(self.config["prioritized_replay"] and self.config["prioritized_replay_alpha"])


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ConfigError(f"The config key 'buffer_size' is too large. {error}") from None


LearnerT = TypeVar("LearnerT", bound=ReplayLearner[Any])


class ReplayTrainer(TorchTrainer[LearnerT]):
    """Alternates short fragments with updates from replay."""

    default_config: ClassVar[dict[str, Any]] = {
        "timesteps_per_iteration": 1000,
        "overlap_sampling": False,
        "store_buffer_in_checkpoints": False,
        "prioritized_replay": False,
        "prioritized_replay_alpha": 0.6,
        "prioritized_replay_beta": 0.4,
        "prioritized_replay_beta_schedule": None,
        "prioritized_replay_eps": 1e-6,
        "learning_starts": 1000,
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("buffer_size", "minibatch_size", "n_step"), whole(1)),
        **dict.fromkeys(("learning_starts", "timesteps_per_iteration"), whole(0)),
        **dict.fromkeys(("overlap_sampling", "store_buffer_in_checkpoints"), FLAG),
        **dict.fromkeys(("prioritized_replay_alpha", "prioritized_replay_beta"), FRACTION),
        **dict.fromkeys(("updates_per_step", "prioritized_replay_eps"), POSITIVE),
        "prioritized_replay": FLAG,
        "prioritized_replay_beta_schedule": schedule_of(FRACTION),
        "target_update_interval": whole(1),
    }
    _live_keys: ClassVar[tuple[str, ...]] = (
        *("timesteps_per_iteration", "overlap_sampling", "store_buffer_in_checkpoints"),
        *("prioritized_replay_beta", "prioritized_replay_beta_schedule", "learning_starts"),
        *("minibatch_size", "updates_per_step", "target_update_interval", "n_step"),
    )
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
        history: History = defaultdict(list)
        next_batches, more = self.sample, True
        self._set_exploration()
        while more:
            passed, batches = self._filters(), next_batches()
            self._set_exploration()
            more = self._timestep < goal
            if more and config["overlap_sampling"]:
                next_batches = self._collector.start()
            for policy_id, learner in self._learners.items():
                if policy_id in batches:
                    learner.add(batches[policy_id], passed.get(policy_id))
                    learner.observation_filter = self._filters().get(policy_id)
                    with learner.learning(self._timestep):
                        history[policy_id].extend(
                            learner.learn(len(batches[policy_id].rewards), rng)
                        )
        return self._statistics(history, **self._set_exploration())

    def restore(self, path: PathLike, *, allow_pickle: bool = False) -> None:
        """Replay is emptied, unless the checkpoint holds one."""
        for learner in self._learners.values():
            learner.replay_is_restored = False
        super().restore(path, allow_pickle=allow_pickle)
        for learner in self._learners.values():
            if not learner.replay_is_restored:
                learner.forget()

    def _set_exploration(self) -> dict[str, float]:
        """Bring the policies' exploration up to this timestep, and return its settings."""
        return {}

    def _statistics(self, history: History, **exploration: float) -> dict[str, Any]:
        learners = self._learners.items()
        return {"learner": {key: x.statistics(history[key]) | exploration for key, x in learners}}
