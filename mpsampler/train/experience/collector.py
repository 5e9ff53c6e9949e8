"""Where a trainer's experience comes from: its samplers, or the reader of its ``input``."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import mpsampler as mps
from mpsampler.data.episode_log import Episode, EpisodeLog
from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.envs.adapters.dict_envs import DictEnv
from mpsampler.envs.adapters.old_gym import OldGymEnv
from mpsampler.envs.resolver import name_of_env
from mpsampler.seeding.generators import derive
from mpsampler.train.config.keys import ConfigError, evaluation_settings
from mpsampler.train.envs import TrainingEnv, preparation
from mpsampler.train.experience.history import History
from mpsampler.train.experience.inputs import InputReader
from mpsampler.train.experience.output import OutputWriter
from mpsampler.train.policies import Weights
from mpsampler.train.policy_set import DEFAULT_POLICY_ID, ByPolicy, PolicySet

_log = logging.getLogger("mpsampler")

Batches = Mapping[str, mps.EpisodeBatch]

_BACKENDS: dict[str, type[mps.Sampler]] = {
    "multiprocessing": mps.MultiprocessingSampler,
    "local": mps.LocalSampler,
    "ray": mps.RaySampler,
}


class Workers:
    """A sampler's envs, under RLlib's method names."""

    def __init__(self, sampler: mps.Sampler) -> None:
        self._sampler = sampler

    def foreach_env(self, function: Callable[[Any], Any]) -> list[Any]:
        """``function(env)`` for each env, in (worker, env) order. No episode is abandoned."""
        return self._sampler.call(functools.partial(_on_own_env, function))

    def foreach_worker(self, function: Callable[["Workers"], Any]) -> list[Any]:
        """``function`` is called once, in this process, with a stand-in for all the workers."""
        return [function(self)]


def _on_own_env(function: Callable[[Any], Any], env: Any) -> Any:
    """An attribute that was set on our adapter would never reach the user's env."""
    return function(env.env if isinstance(env, DictEnv | OldGymEnv) else env)


class Collector:
    """Samples with the policies' current weights, and keeps their filters up to date.

    Each sampler starts when it is first needed.

    Args:
        options: Returns arguments for the training sampler, which replace the usual ones.

    Attributes:
        explore: Whether the policies explore while collecting for training.
        reader: Takes the place of the training sampler, if it is not None.
        was_lent: Whether the user has had the training sampler, and so may have changed its envs.
    """

    def __init__(
        self,
        policies: PolicySet,
        config: Mapping[str, Any],
        history: History,
        *,
        algorithm: str,
        seed: int,
        explore: bool,
        options: Callable[[], dict[str, Any]],
    ) -> None:
        self._policies, self._config, self._history = policies, config, history
        self._algorithm, self._seed, self._options = algorithm, seed, options
        self.explore = explore
        self._fragments = config["batch_mode"] == "truncate_episodes"
        self._log = self._new_log()
        self._output: OutputWriter | None = None
        self._samplers: dict[str, mps.Sampler] = {}
        self.n_workers = max(config["num_workers"], 1)
        self.reader: InputReader | None = None
        self.was_lent = self._has_warned = False

    @property
    def sampler(self) -> mps.Sampler:
        """The sampler that collects for training."""
        if self.reader is not None:
            raise ConfigError("This trainer's experience comes from its 'input', not a sampler.")
        if "training" not in self._samplers:
            kind = mps.FragmentWorker if self._fragments else mps.VecWorker
            options = {"worker_class": kind, **self._options()}
            settings = {**self._config, "explore": self.explore}
            self._start("training", self._policies.env, settings, options)
            self._share_filters(self._samplers["training"])
        return self._samplers["training"]

    def size(self) -> int:
        """The steps in a batch: ``rollout_fragment_length`` for each env."""
        per_worker = self._config["rollout_fragment_length"] * self._config["num_envs_per_worker"]
        return int(per_worker * self.n_workers)

    def update(self) -> Any:
        """The current weights, as a sampler's ``agent_update``."""
        return self._policies.as_update(self._policies.weights())

    def sample(self) -> Batches:
        """``size()`` steps, or whole episodes with at least as many."""
        if reader := self.reader:
            reader.update()
            return self.take(lambda: reader.next(self.size()))
        return self.take(lambda: self.sampler.obtain_samples(0, self.size(), self.update()))

    def start(self) -> Callable[[], Batches]:
        """Begin collecting a batch in the background. The result waits for it."""
        if self.reader is not None:
            return self.sample
        started = perf_counter()
        future = self.sampler.submit(self.size(), self.update())
        spent = perf_counter() - started
        return lambda: self.take(future.result, spent)

    def try_out(self, weights: Sequence[Mapping[str, Weights]]) -> Batches:
        """One episode in each env, with other weights for each worker."""
        updates = [self._policies.as_update(own) for own in weights]
        count = self._config["num_envs_per_worker"]
        return self.take(lambda: self.sampler.obtain_exact_episodes(count, updates))

    def take(self, obtain: Callable[[], AnyBatch], spent: float = 0.0) -> Batches:
        """Wait for ``obtain()``, count its steps and episodes, and return it by policy id."""
        started = perf_counter()
        batch = obtain()
        if self.reader is None:
            self._policies.sampler_filter = self.sampler.observation_filter
        episodes = self._log.update(batch)
        seconds = spent + perf_counter() - started
        if self._config["output"] is not None:
            self._output = self._output or self._open_output()
            self._output.add(batch, {episode.episode_id for episode in episodes})
        self._history.record(env_steps_of(batch), episodes, seconds, batch)
        if isinstance(batch, mps.MultiAgentBatch):
            return batch
        return ByPolicy({DEFAULT_POLICY_ID: batch})

    def evaluate(self, seed: int) -> list[Episode]:
        """Episodes on envs that training does not use; greedy, unless the config says not."""
        config, env = self._config, self._policies.env
        if "evaluation" not in self._samplers:
            settings = evaluation_settings(config)
            if "env_config" in config["evaluation_config"]:
                env = env.reconfigured(settings["env_config"], preparation(config))
            settings["num_workers"] = config["evaluation_num_workers"]
            self._start("evaluation", env, settings, {"worker_class": mps.VecWorker})
        sampler = self._samplers["evaluation"]
        self._share_filters(sampler)
        count = config["evaluation_num_episodes"]
        if env.vector:  # whose episodes cannot be seeded one by one
            each = math.ceil(count / len(sampler.worker_pids))
            batch = sampler.obtain_exact_episodes(each, self.update())
        else:
            batch = sampler.obtain_episodes(count, self.update(), seed=seed)
        return EpisodeLog(DEFAULT_POLICY_ID, whole=True).update(batch)

    def flush(self) -> None:
        """Put the episodes so far into the ``output`` store, where a kill cannot lose them."""
        if self._output is not None:
            self._output.flush()

    def warn_of_unsaved_changes(self) -> None:
        if self.was_lent and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "A checkpoint does not hold what was changed through foreach_env or "
                "trainer.sampler, such as a curriculum's level. Set it again after a restore."
            )

    def restart(self, seed: int) -> None:
        """Start anew after a restore. Another seed keeps the first episodes from being replayed."""
        self._has_warned = False
        self.warn_of_unsaved_changes()
        self.was_lent = self._has_warned = False
        self._end_sampling()
        self._seed, self._log = seed, self._new_log()

    def close(self) -> None:
        try:
            self._end_sampling()
        finally:
            if self.reader is not None:
                self.reader.close()

    def _end_sampling(self) -> None:
        with contextlib.ExitStack() as stack:
            for own in filter(None, (self._output, *self._samplers.values())):
                stack.callback(own.close)
            self._output, self._samplers = None, {}

    def _new_log(self) -> EpisodeLog:
        env = self._policies.env
        whole = not self._fragments or env.turn_based
        return EpisodeLog(DEFAULT_POLICY_ID, whole=whole, join_lives=env.episodic_life)

    def _open_output(self) -> OutputWriter:
        env = self._policies.env
        settings = {
            "algorithm": self._algorithm,
            "env": None if env.given is None else name_of_env(env.given),
            "filtered": self._policies.filters is not None,
        }
        return OutputWriter(self._config["output"], self._config["seed"], settings)

    def _start(
        self, purpose: str, env: TrainingEnv, settings: Mapping[str, Any], options: dict[str, Any]
    ) -> None:
        config, policies, workers = self._config, self._policies, settings["num_workers"]
        if env.source is None:
            raise ConfigError(f"For {purpose} the trainer needs an env that it can step itself.")
        arguments = {
            "agents": policies.agent(explore=bool(settings["explore"])),
            "envs": env.source,
            "n_workers": env.layout.get("num_workers", max(workers, 1)),
            "n_envs": settings["num_envs_per_worker"],
            "max_episode_length": settings["horizon"],
            "seed": derive(self._seed, purpose),
            "observation_filter": None if policies.filters is None else mps.MeanStdFilter(),
            "check_finite": config["check_finite"],
            "progress": False,
        }
        backend = _BACKENDS[config["backend"] if workers else "local"]
        self._samplers[purpose] = backend(**arguments | options)

    def _share_filters(self, sampler: mps.Sampler) -> None:
        if self._policies.filters is not None:
            sampler.observation_filter = self._policies.sampler_filter
