"""What a trainer has collected so far: its counters, its timers and its latest episodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

from mpsampler.data.episode_log import Episode, summarise
from mpsampler.data.multi_agent import AnyBatch
from mpsampler.train.experience.callbacks import EpisodeCallbacks, EpisodeView
from mpsampler.train.policy_set import DEFAULT_POLICY_ID

_COUNTERS = "training_iteration", "timesteps_total", "episodes_total", "time_total_s"
_EPISODE_CALLBACKS = "on_episode_start", "on_episode_step", "on_episode_end"


class History:
    """Counts steps and episodes, shows those to the callbacks, and makes an iteration's result.

    Attributes:
        recent: The episodes that a result's statistics cover.
        repeats: How often this iteration has repeated its training step, to last long enough.
    """

    def __init__(
        self, config: Mapping[str, Any], call_back: Callable[[str, EpisodeView], None]
    ) -> None:
        self._config, self._call_back = config, call_back
        self._callbacks = EpisodeCallbacks(call_back, DEFAULT_POLICY_ID)
        self.counters: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
        self.recent: list[Episode] = []
        self.start_iteration()

    def start_iteration(self) -> None:
        self._before, self._sampling_seconds, self.repeats = dict(self.counters), 0.0, 0
        self._started = self._learnt = perf_counter()

    def record(
        self, steps: int, episodes: Sequence[Episode], seconds: float, batch: AnyBatch | None = None
    ) -> None:
        """Count a batch's env steps, the episodes that it finished, and the wait for it."""
        self.counters["timesteps_total"] += steps
        self.counters["episodes_total"] += len(episodes)
        self._sampling_seconds += seconds
        self.recent += episodes
        if any(self._config["callbacks"][name] for name in _EPISODE_CALLBACKS):
            self._callbacks.update(batch, episodes)

    def continues(self) -> bool:
        """Whether the iteration needs another training step, which is then counted."""
        short = (
            perf_counter() - self._started < self._config["min_iter_time_s"]
            or 0 < self._gained("timesteps_total") < self._config["min_timesteps_per_iteration"]
        )
        self.repeats += short
        return bool(short)

    def end_iteration(self) -> None:
        self._learnt, self.repeats = perf_counter(), 0
        self.counters["training_iteration"] += 1
        kept = max(self._config["metrics_smoothing_episodes"], self._gained("episodes_total"))
        del self.recent[:-kept]

    def result(self) -> dict[str, Any]:
        """The time since ``end_iteration`` counts as evaluation."""
        now = perf_counter()
        self.counters["time_total_s"] += now - self._started
        return {
            **self.counters,
            "timesteps_this_iter": self._gained("timesteps_total"),
            "episodes_this_iter": self._gained("episodes_total"),
            "time_this_iter_s": now - self._started,
            "timers": {
                "sample_s": self._sampling_seconds,
                "learn_s": self._learnt - self._started - self._sampling_seconds,
                "evaluate_s": now - self._learnt,
            },
            **summarise(self.recent),
        }

    def get_state(self) -> dict[str, Any]:
        episodes = list(map(dataclasses.asdict, self.recent))
        return {"counters": self.counters, "recent_episodes": episodes}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.counters.update(state["counters"])
        self.recent = [Episode(**episode) for episode in state["recent_episodes"]]
        self._callbacks = EpisodeCallbacks(self._call_back, DEFAULT_POLICY_ID)
        self.repeats = 0

    def _gained(self, counter: str) -> int:
        return int(self.counters[counter] - self._before[counter])
