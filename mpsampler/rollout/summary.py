"""What a run of episodes adds up to."""

import array
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mpsampler.data.multi_agent import AnyBatch, env_steps_of
from mpsampler.rollout.episodes import episode_return, is_cut, policy_returns
from mpsampler.rollout.intervals import mean_interval

__all__ = ["RolloutSummary", "Tally", "as_json"]


@dataclasses.dataclass(frozen=True)
class RolloutSummary:
    """The result of a rollout. A figure that too few episodes leave undefined is NaN.

    Attributes:
        seed: The seed that was given, or the one that was drawn instead.
        episodes: The whole episodes, which alone count towards the means.
        cut_episodes: 1 if the step budget cut the last episode short, else 0.
        steps: Env steps, with those of a cut episode.
        mean_return: Undiscounted, and summed over the agents of a multi-agent env.
        interval: The 95% confidence interval of ``mean_return``.
        policy_returns: For a multi-agent env, each policy's mean return and its interval's ends,
            over the episodes in which it acted.
    """

    seed: int | None
    episodes: int
    cut_episodes: int
    steps: int
    mean_length: float
    mean_return: float
    interval: tuple[float, float]
    policy_returns: dict[Any, tuple[float, float, float]]


class Tally:
    """Counts episodes, and keeps nothing of them but their returns."""

    def __init__(self, episodes: Iterable[AnyBatch] = ()) -> None:
        self.count = self.steps = self._whole_steps = 0
        self._returns = array.array("d")
        self._by_policy: dict[Any, array.array[float]] = defaultdict(lambda: array.array("d"))
        for episode in episodes:
            self.add(episode)

    def add(self, episode: AnyBatch) -> None:
        self.count += 1
        self.steps += env_steps_of(episode)
        if not is_cut(episode):
            self._whole_steps += env_steps_of(episode)
            returns = policy_returns(episode)
            self._returns.append(episode_return(episode))
            for policy_id in returns.keys() - {None}:
                self._by_policy[policy_id].append(returns[policy_id])

    def summary(self, seed: int | None) -> RolloutSummary:
        whole, (mean, low, high) = len(self._returns), mean_interval(self._returns)
        return RolloutSummary(
            seed,
            whole,
            self.count - whole,
            self.steps,
            self._whole_steps / whole if whole else math.nan,
            mean,
            (low, high),
            {key: mean_interval(self._by_policy[key]) for key in sorted(self._by_policy, key=repr)},
        )


def as_json(value: Any) -> Any:
    """What strict JSON can hold: None for NaN and infinity, and names for other objects."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if hasattr(value, "tolist"):
        return as_json(value.tolist())
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    return type(value).__name__ if " at 0x" in str(value) else str(value)
