"""The base of all trainers."""

import contextlib
import logging
import re
import secrets
import tempfile
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from mpsampler import EnvSpec, EpisodeBatch, Sampler
from mpsampler.data.episode_log import summarise
from mpsampler.seeding.generators import derive
from mpsampler.store.files import PathLike
from mpsampler.train import registry
from mpsampler.train.acting import Acting
from mpsampler.train.config.changes import ConfigWatcher
from mpsampler.train.config.configurable import Configurable, with_layout
from mpsampler.train.config.files import merge
from mpsampler.train.config.keys import MAPPING, ConfigError, checked, resolve
from mpsampler.train.envs.training_env import TrainingEnv, env_of_trainer
from mpsampler.train.experience.callbacks import EpisodeInfo, EpisodeView
from mpsampler.train.experience.collector import Collector, Workers
from mpsampler.train.experience.history import History
from mpsampler.train.experience.inputs import InputReader, IOContext, open_input
from mpsampler.train.league import League
from mpsampler.train.policies import NumpyPolicy, Policy
from mpsampler.train.policy_set import PolicySet
from mpsampler.train.rllib import keys as rllib
from mpsampler.train.rllib.policy_specs import users_keys
from mpsampler.train.saving import checkpoints
from mpsampler.train.saving.values import pickled_names

_log = logging.getLogger("mpsampler")


class Trainer(Configurable, Acting, League):
    """Learns policies for an env, one iteration at a time. Workers start with the first.

    A subclass defines ``training_step``, and may define ``setup``, ``get_state``, ``set_state``
    and these attributes, of which the last two add to those of its bases:

    Attributes:
        name: What checkpoints call the algorithm.
        default_config: The keys that a config may have, and their values.
        open_keys: Dotted names of the dicts in which any key is allowed.

    Args:
        config: Merged deeply over the defaults. It may use RLlib's keys.
        env: Anything that a sampler takes as ``envs``; or give ``config["env"]``.
        logger_creator: Called with the config. What it returns gets each result through
            ``on_result``, and is closed by ``stop``.

    Raises:
        ValueError: If a key is unknown, a value is bad, or the env cannot be made or learnt.
    """

    #: Builds a policy from an ``EnvSpec``, the config and a seed.
    _policy_class: ClassVar[Callable[..., Policy]] = NumpyPolicy
    _policy_keys: ClassVar[tuple[str, ...]] = ("model",)
    _explores: ClassVar[bool] = True
    _off_policy: ClassVar[bool] = False

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        env: Any = None,
        logger_creator: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        given = {} if config is None else config
        self._config = config = self._resolve(given)
        prepared = self._prepare_env(config["env"] if env is None else env)
        if prepared.layout:
            config.update(self._resolve(with_layout(given, prepared.layout)))
        if config["backend"] == "ray" and not config["num_workers"]:
            raise ConfigError("The config key 'backend' is 'ray', so 'num_workers' cannot be 0.")
        if config["seed"] is None:
            config["seed"] = secrets.randbits(31)
        config["env"] = prepared.given
        if config["log_level"]:
            _log.setLevel(config["log_level"])
        if prepared.atari and config.get("clip_rewards", False) is None:  # as in RLlib
            config["clip_rewards"] = True
        self._history = History(config, self._call_back)
        self._counters = counters = self._history.counters
        lineage = [self.name, *(getattr(base, "name", "") for base in type(self).__mro__)]
        self._policies = PolicySet(
            lineage, config, prepared, self._build_policy, lambda: counters["timesteps_total"]
        )
        self._collector = Collector(
            self._policies,
            config,
            self._history,
            algorithm=self.name,
            seed=self._seed_for("sampling"),
            explore=self._explores and config["explore"] is not False,
            options=self._sampler_options,
        )
        self._stopped = False
        self._evaluations = 0  # on demand, since the last iteration
        self._logdir: str | None = None
        self._restored_from: Path | None = None
        self.setup()
        self._logger = None if logger_creator is None else logger_creator(config)
        self._collector.reader = self._open_input(self._io_context())
        self._watcher = ConfigWatcher(config, self._fixed_keys(), self._translate, self._resolve)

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
    def config(self) -> dict[str, Any]:
        """The whole config. An edit takes effect in the next call, or is undone with a warning.

        It is undone if its value is bad, or its key is read only once, as ``model`` is. A new
        ``lr`` rescales its schedule, and any other new value ends its schedule. A new
        ``train_batch_size`` is shared among the envs that exist, and the pace of updates stays.

        A ``preset`` lies between the defaults and the config given. In a copy of the defaults it
        replaces the values left unchanged, and ``applied_preset`` notes that it has.
        """
        return self._config

    @config.setter
    def config(self, config: Mapping[str, Any]) -> None:
        vars(self).setdefault("_config", {}).update(config)

    @property
    def iteration(self) -> int:
        """The number of iterations so far, including those before a restore."""
        return int(self._counters["training_iteration"])

    @property
    def sampler(self) -> Sampler:
        """The sampler that collects for training. A restore replaces it."""
        self._check_running()
        self._collector.was_lent = True
        return self._collector.sampler

    @property
    def workers(self) -> Workers:
        """RLlib's way to the training envs, with ``foreach_env`` and ``foreach_worker``."""
        return Workers(self.sampler)

    @property
    def logdir(self) -> str:
        """Where ``save()`` writes, which is the logger's ``logdir`` or a new folder in ``runs``."""
        self._logdir = self._logdir or getattr(self._logger, "logdir", None)
        if self._logdir is None:
            Path("runs").mkdir(exist_ok=True)
            name = re.sub(r"[^\w-]", "_", self.name) + time.strftime("_%Y-%m-%d_%H-%M-%S_")
            self._logdir = tempfile.mkdtemp(prefix=name, dir=Path("runs").absolute())
        return self._logdir

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call ``function(env)`` on each training env, in its worker, and return the results.

        Running episodes go on, and a rebuilt worker gets the same changes. The envs of evaluation
        are not reached, and a checkpoint does not hold the changes.
        """
        return self.workers.foreach_env(function)

    def train(self) -> dict[str, Any]:
        """Run one iteration, and return its statistics.

        ``episode_reward_mean``, ``_min`` and ``_max`` and ``episode_len_mean`` describe episodes.
        ``evaluation`` has the same for an evaluation, and ``learner`` the losses by policy id.

        ``training_iteration`` counts the whole run's iterations.
        ``episodes_total``, ``timesteps_total`` and ``time_total_s`` also have a ``this_iter`` form,
        and ``timers`` divides the iteration. ``episode_reward_source`` is "recorded" for returns
        from ``RecordEpisodeStatistics``, "summed" for sums of what ``step`` gave, or "mixed".

        With several agents, an episode's reward is their sum, and ``policy_reward_mean`` is per
        agent that acted. With fragments of a parallel env, an episode is counted once the env's
        next one has begun.
        """
        self._check_running()
        self._watcher.apply()
        history = self._history
        history.start_iteration()
        self._evaluations = 0
        own = self.training_step()
        while not own.get("done") and history.continues():
            own = self.training_step()
        self._weights_changed()
        self._collector.end_iteration()
        history.end_iteration()
        interval = self.config["evaluation_interval"]
        evaluation = self._evaluate() if interval and self.iteration % interval == 0 else {}
        result = merge(history.result() | evaluation, own)
        if callback := self.config["callbacks"]["on_train_result"]:
            callback({"trainer": self, "result": result})
        if self._logger is not None:
            self._logger.on_result(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """Play ``evaluation_num_episodes`` episodes now, on envs that training does not use.

        Returns:
            Their statistics, both directly and, as in a result, under the key ``evaluation``.
        """
        self._check_running()
        self._watcher.apply()
        result = self._evaluate(self._evaluations)
        self._evaluations += 1
        return {**result["evaluation"], **result}

    def save(
        self, directory: PathLike | None = None, *, checkpoint_dir: PathLike | None = None
    ) -> str:
        """Add a checkpoint to ``directory``, by default ``logdir``, and return its path.

        ``checkpoint_dir`` is RLlib's name for ``directory``.

        It holds the statistics of the envs' wrappers: any attribute with a ``mean``, a ``var`` and
        a ``count``, except inside an ``AsyncVectorEnv``. A restore gives each env its own again.
        Evaluations and rollouts get those of all envs together, which gymnasium's wrappers then
        keep fixed. A warning names a wrapper that seems to keep statistics in another form.
        """
        self._watcher.apply()
        # Callbacks, and a server that it runs, belong to this process.
        own = ["callbacks", "input"] if callable(self.config["input"]) else ["callbacks"]
        contents = {
            "algorithm": self.name,
            "trainer_class": None if registry.is_built_in(type(self)) else type(self),
            "env_creator": self._policies.env.creator,
            "config": {key: value for key, value in self.config.items() if key not in own},
            "had_reader": "input" in own,
            "learner": self.get_state(),
            **self._policies.get_state(),
            **self._history.get_state(),
            "env_statistics": self._collector.env_statistics,
        }
        self._collector.warn_of_unsaved_changes()
        folder = next((d for d in (directory, checkpoint_dir) if d is not None), None)
        where = self.logdir if folder is None else folder
        return str(checkpoints.write(where, self.iteration, contents, self._restored_from))

    def restore(self, path: PathLike, *, allow_pickle: bool = False) -> None:
        """Continue from a checkpoint, or from the latest in a folder, with this trainer's config.

        A policy that ``describe_checkpoint`` lists without a ``version`` keeps its conventions: its
        Box actions and its rewards are not scaled, and only a lone byte image with 3 axes is
        convolved. Bare weights do not say so, so move it this way or with its ``get_state``.

        With a matchmaker, the opponents become those of the checkpoint, in its order. Your own
        fixed policies stay.

        A saved replay is dropped, with a warning, if ``clip_rewards`` has changed; and so is one of
        finished n-step transitions, from an old checkpoint, if ``gamma`` has.

        Args:
            allow_pickle: Whether to load objects of your own from ``get_state``, which can run
                any code. The built-in trainers have none.

        Raises:
            ValueError: If it is missing, damaged, newer, or for another algorithm, model or
                spaces. The trainer is then as it was.
        """
        folder, contents = checkpoints.read(path)
        entries = self._saved_entries(contents)
        pickled = pickled_names([contents["learner"], entries])
        checkpoints.check_allowed(folder, pickled, allow_pickle)
        policies, state = self._policies.get_state(), self.get_state()
        own_entries = dict(self._policies.entries)
        try:
            if contents["algorithm"] != self.name:
                raise ValueError(f"it has algorithm {contents['algorithm']}, not {self.name}.")
            self._collector.check_statistics(contents.get("env_statistics"))
            self._take_policies(contents, checkpoints.unpickled(entries))
            self.set_state(checkpoints.unpickled(contents["learner"]))
        except ValueError as error:
            self._take_policies(policies, own_entries)
            self.set_state(state)
            raise ValueError(f"The checkpoint {folder} does not fit: {error}") from None
        self.cleanup()
        self._history.set_state(contents)
        self._restored_from, self._evaluations = folder.absolute(), 0
        self._collector.restart(self._seed_for("sampling"), contents.get("env_statistics"))
        self._weights_changed()

    def stop(self) -> None:
        """Stop the workers. The trainer can still act and save, but not train."""
        if not self._stopped:
            self._stopped = True
            with contextlib.ExitStack() as stack:
                stack.callback(getattr(self._logger, "close", lambda: None))
                stack.callback(self._collector.close)
                self.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _seed_for(self, purpose: str) -> int:
        return derive(self.config["seed"], purpose, self.iteration, index=self._history.repeats)

    def _prepare_env(self, env: Any) -> TrainingEnv:
        return env_of_trainer(env, self.config)

    def _build_policy(
        self, run: str, spec: EnvSpec, given: Mapping[str, Any], key: str, seed: int, is_open: bool
    ) -> Policy:
        owner = type(self) if run == self.name else registry.get_trainer_class(run)
        config = self.config if owner is type(self) else owner._resolve({})
        defaults = {name: config[name] for name in owner._policy_keys}
        extra = users_keys(given, key, rllib.all_keys(config)) if is_open else {}
        given = {name: x for name, x in checked(key, given, MAPPING).items() if name not in extra}
        given = rllib.translate(given, defaults, f"{key}.")
        own = resolve(defaults, given, [f"{key}.model.custom_model_config"], prefix=f"{key}.")
        if callable(self.config["preprocessor"]) and own["model"]["custom_model"] is None:
            own["model"]["custom_model_config"] = {}  # they are the preprocessor's options
        policy = owner._policy_class(spec, owner._resolve(config | own), seed)
        if extra:
            vars(policy).setdefault("config", extra)
        return policy

    def _learner_config(self, policy_id: str) -> Mapping[str, Any]:
        """The live config, under the policy's own discount if ``_policy_keys`` allows one."""
        gamma = self._policies.own_configs[policy_id].get("gamma")
        own = {} if gamma is None else {"gamma": gamma, "gamma_schedule": None}
        return ChainMap(own, self.config) if own else self.config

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
            self._collector.explore,
            self.name,
            self._off_policy,
        )

    def _open_input(self, ioctx: IOContext) -> InputReader | None:
        """The reader that takes the place of the training sampler, if there is one."""
        return open_input(ioctx)

    def _weights_changed(self) -> None:
        self._collector.send_filters()
        if self._collector.reader is not None:
            self._collector.reader.update()

    def _evaluate(self, repeat: int = 0) -> dict[str, Any]:
        purpose = f"evaluation {repeat}" if repeat else "evaluation"
        episodes = self._collector.evaluate(self._seed_for(purpose))
        return {"evaluation": summarise(episodes) | {"episodes_this_iter": len(episodes)}}

    def _call_back(self, name: str, episode: EpisodeView) -> None:
        if callback := self.config["callbacks"][name]:
            callback(EpisodeInfo(trainer=self, episode=episode, policy=self._policies.policies))

    def _check_running(self) -> None:
        if self._stopped:
            raise RuntimeError("This trainer has been stopped.")
