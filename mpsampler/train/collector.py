"""A trainer's samplers, for training and for evaluation. Each starts when it is first needed."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import mpsampler as mps
from mpsampler.train.episodes import Episode, EpisodeLog, summarise
from mpsampler.train.policies import Weights
from mpsampler.train.team import DEFAULT_POLICY_ID, Team, derive_seed

Batches = Mapping[str, mps.EpisodeBatch]

_BACKENDS: dict[str, type[mps.Sampler]] = {
    "multiprocessing": mps.MultiprocessingSampler,
    "local": mps.LocalSampler,
    "ray": mps.RaySampler,
}


class Collector:
    """Samples with a team's current weights, and keeps its filters up to date.

    Args:
        seed: Differs after a restore, which would otherwise replay the first episodes.
        explore: Whether the policies explore while collecting for training.
        record: Called with each training batch's env steps, finished episodes and seconds waited.
    """

    def __init__(
        self,
        team: Team,
        config: Mapping[str, Any],
        *,
        seed: int,
        explore: bool,
        record: Callable[[int, list[Episode], float], None],
    ) -> None:
        self._team, self._config, self._seed = team, config, seed
        self._explore, self._record = explore, record
        self._fragments = config["batch_mode"] == "truncate_episodes"
        self._log = EpisodeLog(whole=not self._fragments or team.env.turn_based)
        self._samplers: dict[str, mps.Sampler] = {}
        self.n_workers = max(config["num_workers"], 1)

    def start(self) -> Callable[[], Batches]:
        """Begin collecting a batch in the background. The result waits for it."""
        started = perf_counter()
        future = self._training().submit(self._size(), self._update())
        spent = perf_counter() - started
        return lambda: self._take(future.result, spent)

    def sample(self) -> Batches:
        """``rollout_fragment_length`` steps for each env, or whole episodes with as many."""
        return self._take(lambda: self._training().obtain_samples(0, self._size(), self._update()))

    def try_out(self, weights: Sequence[Mapping[str, Weights]]) -> Batches:
        """One episode in each env, with other weights for each worker."""
        updates = [self._team.as_update(own) for own in weights]
        count = self._config["num_envs_per_worker"]
        return self._take(lambda: self._training().obtain_exact_episodes(count, updates))

    def evaluate(self, seed: int) -> dict[str, Any]:
        """Statistics of greedy episodes, on envs that training does not use."""
        if "evaluation" not in self._samplers:
            workers = self._config["evaluation_num_workers"]
            self._start("evaluation", workers, mps.VecWorker, explore=False)
        sampler, count = self._samplers["evaluation"], self._config["evaluation_num_episodes"]
        self._share_filters(sampler)
        batch = sampler.obtain_episodes(count, self._update(), seed=seed)
        return summarise(EpisodeLog(whole=True).update(batch)) | {"episodes_this_iter": count}

    def close(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1].close()

    def _size(self) -> int:
        per_worker = self._config["rollout_fragment_length"] * self._config["num_envs_per_worker"]
        return int(per_worker * self.n_workers)

    def _update(self) -> Any:
        return self._team.as_update(self._team.weights())

    def _training(self) -> mps.Sampler:
        if "training" not in self._samplers:
            kind = mps.FragmentWorker if self._fragments else mps.VecWorker
            self._start("training", self._config["num_workers"], kind, explore=self._explore)
            self._share_filters(self._samplers["training"])
        return self._samplers["training"]

    def _start(self, purpose: str, workers: int, worker_class: type, *, explore: bool) -> None:
        config, team = self._config, self._team
        self._samplers[purpose] = _BACKENDS[config["backend"] if workers else "local"](
            team.agent(explore=explore),
            team.env.source,
            n_workers=max(workers, 1),
            n_envs=config["num_envs_per_worker"],
            worker_class=worker_class,
            max_episode_length=config["horizon"],
            seed=derive_seed(self._seed, purpose),
            observation_filter=None if team.filters is None else mps.MeanStdFilter(),
            check_finite=config["check_finite"],
            progress=False,
        )

    def _share_filters(self, sampler: mps.Sampler) -> None:
        if self._team.filters is not None:
            sampler.observation_filter = self._team.sampler_filter

    def _take(self, obtain: Callable[[], Any], spent: float = 0.0) -> Batches:
        started = perf_counter()
        batch = obtain()
        self._team.sampler_filter = self._training().observation_filter
        episodes = self._log.update(batch)
        self._record(int(batch.lengths.sum()), episodes, spent + perf_counter() - started)
        return batch if isinstance(batch, mps.MultiAgentBatch) else {DEFAULT_POLICY_ID: batch}
