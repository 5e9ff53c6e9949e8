"""The base of all trainers."""

import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces

from mpsampler import EpisodeBatch, MeanStdFilter
from mpsampler.train import checkpoints, registry
from mpsampler.train.checkpoints import PathLike
from mpsampler.train.collector import Collector
from mpsampler.train.config import (
    COMMON_DEFAULTS,
    COMMON_OPEN_KEYS,
    COMMON_RULES,
    ConfigError,
    Rule,
    resolve,
)
from mpsampler.train.config_files import merge
from mpsampler.train.envs import prepare_env
from mpsampler.train.episodes import Episode, summarise
from mpsampler.train.policies import NumpyPolicy, Policy, Weights
from mpsampler.train.team import Team, derive_seed

_RECENT_EPISODES = 100


class Trainer:
    """Learns policies for an env, one iteration at a time. Workers start with the first.

    A subclass defines ``training_step``, and may define ``setup``, ``get_state``, ``set_state``
    and these attributes, of which the last two add to those of its bases:

    Attributes:
        name: What checkpoints call the algorithm.
        default_config: The keys that a config may have, and their values.
        open_keys: Dotted names of the dicts in which any key is allowed.

    Args:
        config: Merged deeply over the defaults.
        env: An id, a class or a name given to ``register_env``; or give ``config["env"]``.

    Raises:
        ValueError: If a key is unknown, a value is bad, or the env cannot be made or learnt.
    """

    name: ClassVar[str] = "Trainer"
    default_config: ClassVar[dict[str, Any]] = COMMON_DEFAULTS
    open_keys: ClassVar[tuple[str, ...]] = COMMON_OPEN_KEYS

    _rules: ClassVar[dict[str, Rule]] = COMMON_RULES
    _policy_class: ClassVar[type[Policy]] = NumpyPolicy
    _policy_keys: ClassVar[tuple[str, ...]] = ("model",)
    _explores: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        base: Any = super(cls, cls)
        cls.default_config = merge(base.default_config, cls.default_config)
        cls.open_keys = (*base.open_keys, *cls.open_keys)
        cls._rules = base._rules | cls._rules
        if cls.name == Trainer.name:
            cls.name = cls.__name__

    def __init__(self, config: Mapping[str, Any] | None = None, env: Any = None) -> None:
        self.config = config = self._resolve({} if config is None else config)
        if env is None and config["env"] is None:
            raise ConfigError("A trainer needs an env, as an argument or as the config key 'env'.")
        if config["backend"] == "ray" and not config["num_workers"]:
            raise ConfigError("The config key 'backend' is 'ray', so 'num_workers' cannot be 0.")
        if config["seed"] is None:
            config["seed"] = secrets.randbits(31)
        prepared = prepare_env(config["env"] if env is None else env, config["env_config"])
        config["env"] = prepared.given
        self._team = Team(type(self), config, prepared)
        self._counters: dict[str, Any] = dict.fromkeys(
            ("training_iteration", "timesteps_total", "episodes_total", "time_total_s"), 0
        )
        self._recent: list[Episode] = []
        self._sampling_seconds = 0.0
        self._stopped = False
        self._collector = self._new_collector()
        self.setup()

    def setup(self) -> None:
        """Build what the algorithm keeps between iterations."""

    def training_step(self) -> dict[str, Any]:
        """Sample and learn for one iteration. What it returns is merged into the result."""
        raise NotImplementedError("Trainer is a base class. Use PPOTrainer, or define this method.")

    def get_state(self) -> dict[str, Any]:
        """What the algorithm adds to a checkpoint: dicts, lists, numbers, strings and arrays."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Take back what ``get_state`` returned."""

    def sample(self) -> Mapping[str, EpisodeBatch]:
        """For ``training_step``: a batch for each policy that acted, with the current weights."""
        self._check_running()
        return self._collector.sample()

    @property
    def iteration(self) -> int:
        """The number of iterations so far, including those before a restore."""
        return int(self._counters["training_iteration"])

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its statistics."""
        self._check_running()
        started, before, counters = perf_counter(), dict(self._counters), self._counters
        self._sampling_seconds = 0.0
        own = self.training_step()
        stepped = perf_counter()
        counters["training_iteration"] += 1
        episodes = counters["episodes_total"] - before["episodes_total"]
        del self._recent[: -max(_RECENT_EPISODES, episodes)]
        result = summarise(self._recent)
        interval = self.config["evaluation_interval"]
        if interval and self.iteration % interval == 0:
            result["evaluation"] = self._collector.evaluate(self._seed_for("evaluation"))
        finished = perf_counter()
        counters["time_total_s"] += finished - started
        result = {
            **counters,
            "timesteps_this_iter": counters["timesteps_total"] - before["timesteps_total"],
            "episodes_this_iter": episodes,
            "time_this_iter_s": finished - started,
            "timers": {
                "sample_s": self._sampling_seconds,
                "learn_s": stepped - started - self._sampling_seconds,
                "evaluate_s": finished - stepped,
            },
            **result,
        }
        result = merge(result, own)
        self._call_back("on_train_result", result=result)
        return result

    def compute_action(
        self, observation: Any, explore: bool = False, policy_id: str | None = None
    ) -> Any:
        """The action for one observation, as the env gave it."""
        policy_id = self._network_id(policy_id)
        policy = self._team.networks[policy_id]
        batch = _as_batch(observation, policy.encoder.space)
        if observation_filter := (self._team.filters or {}).get(policy_id):
            batch = policy.encoder.filtered(batch, observation_filter)
        before, policy.explore = policy.explore, explore
        try:
            action = policy.get_actions(batch)[0][0]
        finally:
            policy.explore = before
        return int(action) if policy.discrete else action

    def get_policy(self, policy_id: str | None = None) -> Any:
        """The live policy, which any sampler takes. It expects filtered observations."""
        return self._team.policies[self._team.choose(policy_id)]

    def get_weights(self, policies: Iterable[str] | None = None) -> dict[str, Weights]:
        """Copies of the weights of those policies, or of all, by policy id."""
        weights = self._team.weights()
        wanted = [policies] if isinstance(policies, str) else policies
        return (
            weights if wanted is None else {key: weights[self._network_id(key)] for key in wanted}
        )

    def set_weights(self, weights: Mapping[str, Weights]) -> None:
        """Take weights by policy id, for some or all policies."""
        self._team.set_weights(weights)

    def save(self, directory: PathLike) -> str:
        """Add a checkpoint to ``directory``, and return its path."""
        team = self._team
        contents = {
            "algorithm": self.name,
            "trainer_class": None if registry.is_built_in(type(self)) else type(self),
            "env_creator": team.env.creator,
            "config": {key: value for key, value in self.config.items() if key != "callbacks"},
            "counters": self._counters,
            "policies": team.signatures(),
            "weights": team.weights(),
            "filters": {key: own.state_dict() for key, own in (team.filters or {}).items()},
            "learner": self.get_state(),
            "recent_episodes": self._recent,
        }
        return str(checkpoints.write(directory, self.iteration, contents))

    def restore(self, path: PathLike) -> None:
        """Continue from a checkpoint, or from the latest in a folder, with this trainer's config.

        Raises:
            ValueError: If it is missing, damaged, newer, or for another algorithm, model or
                spaces. The trainer is then as it was.
        """
        folder, contents = checkpoints.read(path)
        team, weights, state = self._team, self._team.weights(), self.get_state()
        try:
            self._check_match(contents)
            saved_filters = contents["filters"].items()
            filters = {key: MeanStdFilter.from_state_dict(own) for key, own in saved_filters}
            team.set_weights(contents["weights"])
            self.set_state(checkpoints.unpickled(contents["learner"]))
        except ValueError as error:
            team.set_weights(weights)
            self.set_state(state)
            raise ValueError(f"The checkpoint {folder} does not fit: {error}") from None
        team.filters = None if team.filters is None else filters
        self._counters, self._recent = contents["counters"], contents["recent_episodes"]
        self._collector.close()
        self._collector = self._new_collector()

    def export_model(self, directory: PathLike, policy_id: str | None = None) -> str:
        """Write the greedy policy and its filter for use without mpsampler; return the path.

        Raises:
            FileExistsError: If ``directory`` already holds a model.
        """
        policy_id = self._network_id(policy_id)
        policy = self._team.networks[policy_id]
        preprocessing = policy.encoder.as_arrays((self._team.filters or {}).get(policy_id))
        Path(directory).mkdir(parents=True, exist_ok=True)
        return str(policy.export(Path(directory), preprocessing))

    def stop(self) -> None:
        """Stop the workers. The trainer can still act and save, but not train."""
        self._stopped = True
        self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @classmethod
    def _resolve(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return resolve(cls.default_config, config, cls.open_keys, cls._rules)

    def _seed_for(self, purpose: str) -> int:
        return derive_seed(self.config["seed"], purpose, self.iteration)

    def _new_collector(self) -> Collector:
        seed = self._seed_for("sampling")
        return Collector(
            self._team, self.config, seed=seed, explore=self._explores, record=self._record
        )

    def _record(self, steps: int, episodes: list[Episode], seconds: float) -> None:
        self._counters["timesteps_total"] += steps
        self._counters["episodes_total"] += len(episodes)
        self._sampling_seconds += seconds
        self._recent += episodes
        for episode in episodes:
            self._call_back("on_episode_end", episode=dict(episode))

    def _call_back(self, name: str, **info: Any) -> None:
        if callback := self.config["callbacks"][name]:
            callback({"trainer": self, **info})

    def _network_id(self, policy_id: str | None) -> str:
        policy_id = self._team.choose(policy_id)
        if policy_id not in self._team.networks:
            raise ValueError(f"{policy_id!r} is your own fixed policy. Use get_policy to reach it.")
        return policy_id

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")

    def _check_match(self, contents: Mapping[str, Any]) -> None:
        ours, theirs = self._team.signatures(), contents["policies"]
        pairs: list[tuple[str, Any, Any]] = [
            ("algorithm", contents["algorithm"], self.name),
            ("policies", sorted(theirs), sorted(ours)),
        ]
        for policy_id in sorted(ours.keys() & theirs.keys()):
            pairs += [(key, theirs[policy_id][key], own) for key, own in ours[policy_id].items()]
        for what, saved, own in pairs:
            if saved != own:
                raise ValueError(f"it has {what} {saved}, where this env and config have {own}.")


def _as_batch(observation: Any, space: Any) -> Any:
    if isinstance(observation, Mapping):
        # An observation of any other space may come in a dict with its action mask.
        inner = space.spaces if isinstance(space, spaces.Dict) else {"observation": space}
        return {key: _as_batch(item, inner.get(key)) for key, item in observation.items()}
    if isinstance(space, spaces.Tuple):
        if len(observation) != len(space):
            raise ValueError(f"observation has {len(observation)} parts, not {len(space)}.")
        return tuple(map(_as_batch, observation, space.spaces))
    return np.asarray(observation)[None]
