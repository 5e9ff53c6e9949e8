"""The base of all trainers."""

import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces

from mpsampler import EnvSpec, EpisodeBatch, MeanStdFilter
from mpsampler.envs.seeding import derive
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
from mpsampler.train.envs import TrainingEnv, prepare_env
from mpsampler.train.episodes import Episode, summarise
from mpsampler.train.inputs import InputReader, IOContext
from mpsampler.train.policies import NumpyPolicy, Policy, Weights
from mpsampler.train.policy_set import PolicySet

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
    _off_policy: ClassVar[bool] = False
    #: The keys that the algorithm reads at each use, so that a later change takes effect.
    _live_keys: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        base: Any = super(cls, cls)
        cls.default_config = merge(base.default_config, cls.default_config)
        cls.open_keys = (*base.open_keys, *cls.open_keys)
        cls._rules = base._rules | cls._rules
        if cls.name == Trainer.name:
            cls.name = cls.__name__

    def __init__(self, config: Mapping[str, Any] | None = None, env: Any = None) -> None:
        self.config = config = self._resolve({} if config is None else config)
        if config["backend"] == "ray" and not config["num_workers"]:
            raise ConfigError("The config key 'backend' is 'ray', so 'num_workers' cannot be 0.")
        if config["seed"] is None:
            config["seed"] = secrets.randbits(31)
        prepared = self._prepare_env(config["env"] if env is None else env)
        config["env"] = prepared.given
        self._policies = PolicySet(self.name, config, prepared, self._build_policy)
        self._counters: dict[str, Any] = dict.fromkeys(
            ("training_iteration", "timesteps_total", "episodes_total", "time_total_s"), 0
        )
        self._recent: list[Episode] = []
        self._sampling_seconds = 0.0
        self._stopped = False
        self._collector = Collector(
            self._policies,
            config,
            seed=self._seed_for("sampling"),
            explore=self._explores,
            options=self._sampler_options,
            record=self._record,
        )
        self.setup()
        self._collector.reader = self._open_input(self._io_context())

    def setup(self) -> None:
        """Build what the algorithm keeps between iterations."""

    def training_step(self) -> dict[str, Any]:
        """Sample and learn for one iteration. What it returns is merged into the result."""
        raise NotImplementedError("Trainer is a base class. Use PPOTrainer, or define this method.")

    def cleanup(self) -> None:
        """Let go of what uses the workers. ``stop`` and ``restore`` call it first."""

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
        self._weights_changed()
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
        policy = self._policies.networks[policy_id]
        batch = _as_batch(observation, policy.encoder.space)
        if observation_filter := (self._policies.filters or {}).get(policy_id):
            batch = policy.encoder.filtered(batch, observation_filter)
        before, policy.explore = policy.explore, explore
        try:
            action = policy.get_actions(batch)[0][0]
        finally:
            policy.explore = before
        return int(action) if policy.discrete else action

    def get_policy(self, policy_id: str | None = None) -> Any:
        """The live policy, which any sampler takes. It expects filtered observations."""
        return self._policies.policies[self._policies.choose(policy_id)]

    def get_weights(self, policies: Iterable[str] | None = None) -> dict[str, Weights]:
        """Copies of the weights of those policies, or of all, by policy id."""
        weights = self._policies.weights()
        wanted = [policies] if isinstance(policies, str) else policies
        return (
            weights if wanted is None else {key: weights[self._network_id(key)] for key in wanted}
        )

    def set_weights(self, weights: Mapping[str, Weights]) -> None:
        """Take weights by policy id, for some or all policies."""
        self._policies.set_weights(weights)
        self._weights_changed()

    def save(self, directory: PathLike) -> str:
        """Add a checkpoint to ``directory``, and return its path."""
        policies = self._policies
        contents = {
            "algorithm": self.name,
            "trainer_class": None if registry.is_built_in(type(self)) else type(self),
            "env_creator": policies.env.creator,
            "config": self._saved_config(),
            "counters": self._counters,
            "policies": policies.signatures(),
            "weights": policies.weights(),
            "filters": {key: own.state_dict() for key, own in (policies.filters or {}).items()},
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
        policies, weights, state = self._policies, self._policies.weights(), self.get_state()
        try:
            self._check_match(contents)
            saved_filters = contents["filters"].items()
            filters = {key: MeanStdFilter.from_state_dict(own) for key, own in saved_filters}
            policies.set_weights(contents["weights"])
            self.set_state(checkpoints.unpickled(contents["learner"]))
        except ValueError as error:
            policies.set_weights(weights)
            self.set_state(state)
            raise ValueError(f"The checkpoint {folder} does not fit: {error}") from None
        policies.filters = None if policies.filters is None else filters
        self._counters, self._recent = contents["counters"], contents["recent_episodes"]
        self.cleanup()
        self._collector.restart(self._seed_for("sampling"))
        self._weights_changed()

    def export_model(self, directory: PathLike, policy_id: str | None = None) -> str:
        """Write the greedy policy and its filter for use without mpsampler; return the path.

        Raises:
            FileExistsError: If ``directory`` already holds a model.
        """
        policy_id = self._network_id(policy_id)
        policy = self._policies.networks[policy_id]
        preprocessing = policy.encoder.as_arrays((self._policies.filters or {}).get(policy_id))
        Path(directory).mkdir(parents=True, exist_ok=True)
        return str(policy.export(Path(directory), preprocessing))

    def stop(self) -> None:
        """Stop the workers. The trainer can still act and save, but not train."""
        self._stopped = True
        try:
            self.cleanup()
        finally:
            self._collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @classmethod
    def _resolve(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return resolve(cls.default_config, config, cls.open_keys, cls._rules)

    def _seed_for(self, purpose: str) -> int:
        return derive(self.config["seed"], purpose, self.iteration)

    def _saved_config(self) -> dict[str, Any]:
        """Without what belongs to the running process: its callbacks, and a server that it runs."""
        config = {key: value for key, value in self.config.items() if key != "callbacks"}
        if callable(config["input"]):
            del config["input"]
        return config

    def _prepare_env(self, env: Any) -> TrainingEnv:
        config = self.config
        if env is not None:
            prepared = prepare_env(env, config["env_config"])
            if prepared.given is None:  # a running env, of which a checkpoint keeps the spaces
                config.update(
                    observation_space=env.observation_space, action_space=env.action_space
                )
            return prepared
        if config["observation_space"] is None or config["action_space"] is None:
            raise ConfigError(
                "A trainer needs an env, as an argument or as the config key 'env'. With an "
                "'input', the keys 'observation_space' and 'action_space' can stand in for it."
            )
        spec = EnvSpec(config["observation_space"], config["action_space"])
        return TrainingEnv(None, None, None, {None: spec}, turn_based=False)

    def _build_policy(
        self, run: str, spec: EnvSpec, overrides: Mapping[str, Any], key: str, seed: int
    ) -> Policy:
        owner = type(self) if run == self.name else get_trainer_class(run)
        config = self.config if owner is type(self) else owner._resolve({})
        defaults = {name: config[name] for name in owner._policy_keys}
        own = resolve(defaults, overrides, [f"{key}.model.custom_model_config"], prefix=f"{key}.")
        return owner._policy_class(spec, owner._resolve(config | own), seed)

    def _sampler_options(self) -> dict[str, Any]:
        """Arguments for the training sampler, in place of the usual ones."""
        return {}

    def _io_context(self) -> IOContext:
        spec = next(iter(self._policies.env.specs.values()))
        return IOContext(
            self.config,
            self._policies,
            spec.observation_space,
            spec.action_space,
            self._seed_for("input"),
            self._explores,
            self.name,
            self._off_policy,
        )

    def _open_input(self, ioctx: IOContext) -> InputReader | None:
        """The reader that takes the place of the training sampler, if there is one."""
        given, external = self.config["input"], self._policies.env.external
        if callable(given):
            reader: InputReader = given(ioctx)
            if not all(hasattr(reader, name) for name in ("next", "update", "close")):
                raise ConfigError(f"The config key 'input' gave {reader!r}, not an InputReader.")
            return reader
        if given not in ("sampler", None):
            raise ConfigError(
                f"For {self.name}, the config key 'input' must be 'sampler' or a function that "
                f"returns a reader, not {given!r}. BC learns from stored episodes."
            )
        return external.as_input(ioctx) if external is not None and given else None

    def _weights_changed(self) -> None:
        if self._collector.reader is not None:
            self._collector.reader.update()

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
        policy_id = self._policies.choose(policy_id)
        if policy_id not in self._policies.networks:
            raise ValueError(f"{policy_id!r} is your own fixed policy. Use get_policy to reach it.")
        return policy_id

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")

    def _check_match(self, contents: Mapping[str, Any]) -> None:
        ours, theirs = self._policies.signatures(), contents["policies"]
        pairs: list[tuple[str, Any, Any]] = [
            ("algorithm", contents["algorithm"], self.name),
            ("policies", sorted(theirs), sorted(ours)),
        ]
        for policy_id in sorted(ours.keys() & theirs.keys()):
            pairs += [(key, theirs[policy_id][key], own) for key, own in ours[policy_id].items()]
        for what, saved, own in pairs:
            if saved != own:
                raise ValueError(f"it has {what} {saved}, where this env and config have {own}.")


def register_trainer(name: str, trainer_class: type[Trainer]) -> None:
    """Make ``get_trainer_class(name)`` return this subclass of ``Trainer``."""
    if not isinstance(name, str):
        raise TypeError(f"A trainer's name must be a string, not {name!r}.")
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "training_step")):
        raise TypeError(f"trainer_class must be a subclass of Trainer, not {trainer_class!r}.")
    registry.add_trainer(name, trainer_class)


def get_trainer_class(name: str) -> type[Trainer]:
    """The built-in or registered trainer of that name.

    Raises:
        ValueError: If there is none. It lists the known names.
        ImportError: If the trainer needs torch, and that is not installed.
    """
    return registry.find_trainer(name)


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
