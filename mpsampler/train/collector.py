"""Where a trainer's experience comes from: its samplers, or the reader of its ``input``."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import mpsampler as mps
from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.envs.seeding import derive
from mpsampler.train.config import ConfigError
from mpsampler.train.episodes import Episode, EpisodeLog, summarise
from mpsampler.train.inputs import InputReader
from mpsampler.train.policies import Weights
from mpsampler.train.policy_set import DEFAULT_POLICY_ID, PolicySet

Batches = Mapping[str, mps.EpisodeBatch]

_BACKENDS: dict[str, type[mps.Sampler]] = {
    "multiprocessing": mps.MultiprocessingSampler,
    "local": mps.LocalSampler,
    "ray": mps.RaySampler,
}


class Collector:
    """Samples with the policies' current weights, and keeps their filters up to date.

    Each sampler starts when it is first needed.

    Args:
        options: Returns arguments for the training sampler, which replace the usual ones.
        record: Called with each training batch's env steps, finished episodes and seconds waited.

    Attributes:
        reader: Takes the place of the training sampler, if it is not None.
    """

    def __init__(
        self,
        policies: PolicySet,
        config: Mapping[str, Any],
        *,
        seed: int,
        explore: bool,
        options: Callable[[], dict[str, Any]],
        record: Callable[[int, list[Episode], float], None],
    ) -> None:
        self._policies, self._config, self._seed = policies, config, seed
        self._explore, self._options, self._record = explore, options, record
        self._fragments = config["batch_mode"] == "truncate_episodes"
        self._log = EpisodeLog(whole=not self._fragments or policies.env.turn_based)
        self._samplers: dict[str, mps.Sampler] = {}
        self.n_workers = max(config["num_workers"], 1)
        self.reader: InputReader | None = None

    @property
    def sampler(self) -> mps.Sampler:
        """The sampler that collects for training."""
        if self.reader is not None:
            raise ConfigError("This trainer's experience comes from its 'input', not a sampler.")
        if "training" not in self._samplers:
            kind = mps.FragmentWorker if self._fragments else mps.VecWorker
            options = {"worker_class": kind, **self._options()}
            self._start("training", self._config["num_workers"], self._explore, options)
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
        self._record(env_steps_of(batch), episodes, spent + perf_counter() - started)
        return batch if isinstance(batch, mps.MultiAgentBatch) else {DEFAULT_POLICY_ID: batch}

    def evaluate(self, seed: int) -> dict[str, Any]:
        """Statistics of greedy episodes, on envs that training does not use."""
        if "evaluation" not in self._samplers:
            workers = self._config["evaluation_num_workers"]
            self._start("evaluation", workers, False, {"worker_class": mps.VecWorker})
        sampler, count = self._samplers["evaluation"], self._config["evaluation_num_episodes"]
        self._share_filters(sampler)
        batch = sampler.obtain_episodes(count, self.update(), seed=seed)
        return summarise(EpisodeLog(whole=True).update(batch)) | {"episodes_this_iter": count}

    def restart(self, seed: int) -> None:
        """Start anew after a restore. Another seed keeps the first episodes from being replayed."""
        self._close_samplers()
        self._seed = seed
        self._log = EpisodeLog(whole=not self._fragments or self._policies.env.turn_based)

    def close(self) -> None:
        try:
            self._close_samplers()
        finally:
            if self.reader is not None:
                self.reader.close()

    def _close_samplers(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1].close()

    def _start(self, purpose: str, workers: int, explore: bool, options: dict[str, Any]) -> None:
        config, policies = self._config, self._policies
        if policies.env.source is None:
            raise ConfigError(f"For {purpose} the trainer needs an env that it can step itself.")
        arguments = {
            "agents": policies.agent(explore=explore),
            "envs": policies.env.source,
            "n_workers": max(workers, 1),
            "n_envs": config["num_envs_per_worker"],
            "max_episode_length": config["horizon"],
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
