"""Behaviour cloning (Pomerleau, 1991): supervised learning of a teacher's recorded actions."""

import copy
import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from gymnasium.spaces import Text

from mpsampler import EnvSpec, EpisodeBatch, MeanStdFilter
from mpsampler.networks.spaces import leaf_spaces
from mpsampler.train.algorithms.actor import ActorLearner, ActorPolicy
from mpsampler.train.algorithms.learner import TorchTrainer
from mpsampler.train.config.keys import ConfigError, Rule, unused, whole
from mpsampler.train.envs import TrainingEnv
from mpsampler.train.experience.inputs import IOContext, filtered, fitted
from mpsampler.train.experience.offline import Arrays, OfflineData
from mpsampler.train.policy_set import DEFAULT_POLICY_ID

_NEEDS_INPUT = (
    "BC needs the config key 'input': an episode store, a Minari dataset or a list of them."
)


class BCLearner(ActorLearner):
    def learn(self, minibatch: Arrays) -> tuple[float, float]:
        """One step towards the greatest likelihood of the teacher's actions."""
        log_probs, entropy = self.evaluate_actions(minibatch)
        loss = -log_probs.mean()
        self.minimise(loss)
        return loss.item(), entropy.item()


class BCTrainer(TorchTrainer[BCLearner]):
    """Learns from the episodes under ``input``. It steps an env only to evaluate.

    ``input`` is an episode store, a Minari dataset on this machine (its id, its folder or the
    object), or a list of those. Without an env, the spaces come from the data. Of a Dict
    observation it reads only the keys that the env or ``observation_space`` has, which is how to
    leave out text. Of a Minari episode it needs only the actions and the observation before each.

    By default ``lr`` is 0.003, and the network has two layers of 128 ReLU units. Its own keys:

    - ``timesteps_per_iteration`` (64,000), ``minibatch_size`` (256): the recorded steps in an
      iteration and in an update. They are what ``timesteps_total`` counts.
    - ``shuffle_buffer_bytes`` (32 MiB): files are read in random order until this much is held,
      and then shuffled together. Raise it when one episode fills much of it, as images do.

    An ``observation_filter`` is fitted to all the data in the first iteration, and then stays. The
    data must hold one agent's raw observations. Other spaces, a NaN or an action outside a discrete
    space is an error that names its source, and Box actions are cut to their bounds.

    A checkpoint notes where the data is, and needs it only to train on. It cannot note a dataset
    that was passed as an object, so give ``input`` again then.
    """

    name = "BC"
    default_config: ClassVar[dict[str, Any]] = {
        "lr": 3e-3,
        "minibatch_size": 256,
        "timesteps_per_iteration": 64_000,
        "shuffle_buffer_bytes": 32 << 20,
        "model": {"hidden_sizes": [128, 128], "activation": "relu"},
    }
    _rules: ClassVar[dict[str, Rule]] = {
        **dict.fromkeys(("minibatch_size", "timesteps_per_iteration"), whole(1)),
        "shuffle_buffer_bytes": whole(1),
        "output": unused("BC collects no experience"),
    }
    _live_keys = ("timesteps_per_iteration",)
    _policy_class = ActorPolicy
    _learner_class = BCLearner
    _data: OfflineData | None = None
    _minibatches: Iterator[Arrays] | None = None

    def training_step(self) -> dict[str, Any]:
        learner, history = self._learners[DEFAULT_POLICY_ID], []
        goal = self._timestep + self.config["timesteps_per_iteration"]
        # A generator that has raised is spent, so it is put back only after a whole iteration.
        minibatches, self._minibatches = self._minibatches or self._read(), None
        with learner.learning(self._timestep):
            while self._timestep < goal:
                minibatch = next(minibatches)
                history.append(learner.learn(minibatch))
                self._counters["timesteps_total"] += len(minibatch["features"])
        self._minibatches = minibatches
        loss, entropy = np.mean(history, axis=0).tolist()
        statistics = {"loss": loss, "entropy": entropy, "lr": learner.setting("lr")}
        return {"learner": {DEFAULT_POLICY_ID: statistics}}

    def cleanup(self) -> None:
        self._minibatches = None

    def _read(self) -> Iterator[Arrays]:
        """Endless minibatches. An empty filter is first fitted to all the data, and then stays."""
        config, policies, data = self.config, self._policies, self._data
        if data is None:
            raise ConfigError(_NEEDS_INPUT)
        if policies.filters is not None and not policies.sampler_filter.count:
            policies.sampler_filter = functools.reduce(fitted, data.batches(), MeanStdFilter())
        policy, observation_filter = (
            self._learners[DEFAULT_POLICY_ID].policy,
            policies.sampler_filter,
        )

        def encode(batch: EpisodeBatch) -> Arrays:
            batch = (
                copy.copy(batch)
                if observation_filter is None
                else filtered(batch, observation_filter)
            )
            # Learn what the env did: actions within its bounds, not what the teacher first drew.
            batch.actions = policy.actions.decode(policy.actions.encode(batch.actions))
            batch.agent_infos = {}
            return policy.step_arrays(batch)

        rng = np.random.default_rng(self._seed_for("minibatches"))
        return data.minibatches(
            encode, config["minibatch_size"], config["shuffle_buffer_bytes"], rng
        )

    def _prepare_env(self, env: Any) -> TrainingEnv:
        """Opens the data, whose spaces stand in for an env if nothing else does."""
        config = self.config
        if isinstance(config["input"], str) and config["input"] == "sampler":
            raise ConfigError(_NEEDS_INPUT)
        if config["input"] is not None:  # as for load_agent, which only acts
            self._data = OfflineData(config["input"])
            config["input"] = self._data.folders  # which is what a checkpoint can hold
            for key in "observation_space", "action_space":
                if env is None and config[key] is None:
                    config[key] = getattr(self._data.spec, key)
            space = config["observation_space"]
            if env is None and any(isinstance(own, Text) for _, own in leaf_spaces(space)):
                raise ConfigError(
                    f"The observations under the config key 'input' hold text, which BC cannot "
                    f"read: {space}. Give an 'observation_space' with the other keys of that."
                )
        return super()._prepare_env(env)

    def _open_input(self, ioctx: IOContext) -> None:
        if self._policies.env.multi_agent:
            raise ConfigError("BC clones one agent, but this env has several.")
        if self._data is not None:
            self._data.check_spaces(EnvSpec(ioctx.observation_space, ioctx.action_space))
