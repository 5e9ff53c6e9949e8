"""Where a trainer's experience comes from: its samplers, or the reader of its ``input``."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import mpsampler as mps
from mpsampler.data.episode_log import Episode, EpisodeLog
from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.envs.adapters.dict_envs import DictEnv
from mpsampler.envs.adapters.old_gym import OldGymEnv
from mpsampler.seeding.generators import derive
from mpsampler.train.config.keys import ConfigError, evaluation_settings
from mpsampler.train.envs import TrainingEnv, statistics
from mpsampler.train.envs.statistics import Statistics
from mpsampler.train.experience.history import History
from mpsampler.train.experience.inputs import InputReader
from mpsampler.train.experience.output import OutputWriter, settings_of_run
from mpsampler.train.policies import NumpyPolicy
from mpsampler.train.policy_set import DEFAULT_POLICY_ID, ByPolicy, PolicySet
from mpsampler.train.rllib.preprocessors import PreprocessedEnv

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
    while isinstance(env, DictEnv | OldGymEnv | PreprocessedEnv | statistics.Reachable):
        env = env.env
    return function(env)


class Collector:
    """Samples with the policies' current weights, and keeps their filters up to date.

    Each sampler starts when it is first needed.

    Args:
        options: Returns arguments for the training sampler, which replace the usual ones.

    Attributes:
        explore: Whether the policies explore while collecting for training.
        reader: Takes the place of the training sampler, if it is not None.
        was_lent: Whether the user has had the training sampler, and so may have changed its envs.
        env_statistics: By worker, those of each training env's wrappers after the last iteration.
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
        self._acting: dict[str, tuple[bool, str]] = {}  # whether each sampler explores, and where
        self.n_workers = max(config["num_workers"], 1)
        self.reader: InputReader | None = None
        self.env_statistics: list[list[Statistics]] = []
        self.was_lent = False
        self._said: set[str] = set()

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
            self._policies.filters_changed = True
        self.send_filters()
        return self._samplers["training"]

    def send_filters(self) -> None:
        """Give a running sampler the filters that have changed, before ``take`` reads its own."""
        if self._policies.filters_changed and "training" in self._samplers:
            self._share_filters(self._samplers["training"])
            self._policies.filters_changed = False

    def size(self) -> int:
        """The steps in a batch: ``rollout_fragment_length`` for each env."""
        per_worker = self._config["rollout_fragment_length"] * self._config["num_envs_per_worker"]
        return int(per_worker * self.n_workers)

    def update(self) -> Any:
        """The current weights, as a sampler's ``agent_update``."""
        return self._policies.as_update(self._policies.weights())

    def add_policy(self, policy_id: str) -> None:
        """Give the running samplers a policy that the set has just gained."""
        policies = self._policies
        for purpose, sampler in self._samplers.items():
            if policies.filters is not None:
                own = policies.filters.get(policy_id, mps.MeanStdFilter())
                sampler.observation_filter |= {policy_id: own}
            explore, device = self._acting[purpose]
            sampler.add_policy(policy_id, policies.twin(policy_id, explore, False, device))

    def remove_policy(self, policy_id: str) -> None:
        for sampler in self._samplers.values():
            sampler.remove_policy(policy_id)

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

    def take(self, obtain: Callable[[], AnyBatch], spent: float = 0.0) -> Batches:
        """Wait for ``obtain()``, count its steps and episodes, and return it by policy id."""
        started = perf_counter()
        batch = obtain()
        if self.reader is None:
            self._policies.sampler_filter = self._samplers["training"].observation_filter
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
                env = env.reconfigured({**config, "env_config": settings["env_config"]})
            settings["num_workers"] = config["evaluation_num_workers"]
            self._start("evaluation", env, settings, {"worker_class": mps.VecWorker})
        sampler = self._samplers["evaluation"]
        self._share_filters(sampler)
        if self.env_statistics and env.statistics:
            statistics.freeze_all(
                sampler, statistics.pooled(self.env_statistics), vector=env.vector
            )
        count = config["evaluation_num_episodes"]
        if env.vector:  # whose episodes cannot be seeded one by one
            each = math.ceil(count / len(sampler.worker_pids))
            batch = sampler.obtain_exact_episodes(each, self.update())
        else:
            batch = sampler.obtain_episodes(count, self.update(), seed=seed)
        return EpisodeLog(DEFAULT_POLICY_ID, whole=True).update(batch)

    def end_iteration(self) -> None:
        """Keep what a kill or a stop would lose: episodes for ``output``, and envs' statistics."""
        if self._output is not None:
            self._output.flush()
        env = self._policies.env
        if env.statistics and (sampler := self._samplers.get("training")):
            self.env_statistics = statistics.read_all(sampler, vector=env.vector)

    def warn_of_unsaved_changes(self) -> None:
        if self.was_lent:
            self._say_once(
                "A checkpoint does not hold what was changed through foreach_env or "
                "trainer.sampler, such as a curriculum's level. Set it again after a restore."
            )
        if unsaved := self._policies.env.unsaved:
            self._say_once(
                f"A checkpoint cannot hold the running statistics of {' and '.join(unsaved)}, "
                "which start anew in each env. Keep them in gymnasium's RunningMeanStd, or use "
                "the config's 'observation_filter'."
            )

    def check_statistics(self, saved: list[list[Statistics]] | None) -> None:
        """Raise ``ValueError`` if the env lacks a normaliser that a checkpoint's env had."""
        if saved and self._policies.env.source is not None:
            statistics.check_fit(saved[0][0], self._policies.env.statistics)

    def restart(self, seed: int, saved: list[list[Statistics]] | None) -> None:
        """Start anew after a restore. Another seed keeps the first episodes from being replayed."""
        self._said.clear()
        self.warn_of_unsaved_changes()
        if saved is None and (names := list(self._policies.env.statistics)):
            _log.warning("The checkpoint is too old to hold %s, which start anew.", names)
        self.was_lent = False
        self._said.clear()
        self._end_sampling()
        self._seed, self._log, self.env_statistics = seed, self._new_log(), saved or []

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
        settings = settings_of_run(self._algorithm, self._policies.env, self._config)
        return OutputWriter(self._config["output"], self._config["seed"], settings)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _log.warning(message)

    def _start(
        self, purpose: str, env: TrainingEnv, settings: Mapping[str, Any], options: dict[str, Any]
    ) -> None:
        config, policies, workers = self._config, self._policies, settings["num_workers"]
        if env.source is None:
            raise ConfigError(f"For {purpose} the trainer needs an env that it can step itself.")
        n_workers = env.layout.get("num_workers", max(workers, 1))
        inference = options.get("inference") or self._inference(options["worker_class"])
        device = config["device"] if inference == "parent" else "cpu"
        self._acting[purpose] = bool(settings["explore"]), device
        arguments = {
            "agents": policies.agent(explore=bool(settings["explore"]), device=device),
            "envs": env.source_with(self.env_statistics, n_workers),
            "inference": inference,
            "n_workers": n_workers,
            "n_envs": settings["num_envs_per_worker"],
            "max_episode_length": settings["horizon"],
            "seed": derive(self._seed, purpose),
            "observation_filter": None if policies.filters is None else mps.MeanStdFilter(),
            "check_finite": config["check_finite"],
            "progress": False,
        }
        backend = _BACKENDS[config["backend"] if workers else "local"]
        self._samplers[purpose] = backend(**arguments | options)

    def _inference(self, worker_class: type) -> str:
        """By default torch policies act on a device, unless workers need them for more."""
        config, policies = self._config, self._policies
        if config["inference"] is not None:
            return str(config["inference"])
        can_move = all(
            key in policies.networks and not isinstance(own, NumpyPolicy)
            for key, own in policies.policies.items()
        )
        only_act = worker_class in (mps.FragmentWorker, mps.VecWorker)
        on_cpu = config["device"].partition(":")[0] == "cpu"
        return "parent" if can_move and only_act and not on_cpu else "workers"

    def _share_filters(self, sampler: mps.Sampler) -> None:
        if self._policies.filters is not None:
            sampler.observation_filter = self._policies.sampler_filter
