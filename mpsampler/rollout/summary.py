"""What a run of episodes adds up to."""

import array
import dataclasses
import math
from collections import defaultdict
from typing import Any

import numpy as np

from mpsampler.data.multi_agent import AnyBatch, MultiAgentBatch, env_steps_of
from mpsampler.data.returns import episode_returns, policy_returns
from mpsampler.rollout.intervals import mean_interval
from mpsampler.store.episodes import whole_episodes

__all__ = ["RolloutStats", "RolloutSummary", "as_json"]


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

    def __str__(self) -> str:
        episodes = f"{self.episodes:,} whole episode{'s' * (self.episodes != 1)}"
        cut = f" and {self.cut_episodes} cut by the step budget" * bool(self.cut_episodes)
        lines = [f"{self.steps:,} steps with seed {self.seed}: {episodes}{cut}"]
        for policy_id, figures in self.policy_returns.items():
            lines.append(f"Return of {policy_id!r}: {_interval(*figures)}")
        if self.episodes:
            lines.append(f"Mean return: {_interval(self.mean_return, *self.interval)}")
        else:
            lines.append("Mean return: unknown, since no episode ended. Raise --steps.")
        return "\n".join(lines)


def _interval(mean: float, low: float, high: float) -> str:
    if math.isnan(low):
        return f"{mean:.6g} (no confidence interval)"
    return f"{mean:.6g} (95% confidence interval {low:.6g} to {high:.6g})"


class RolloutStats:
    """Counts consecutive episodes, and keeps nothing of them but their returns."""

    def __init__(self) -> None:
        self.count = self.steps = self._whole_steps = 0
        self._returns = array.array("d")
        self._by_policy: dict[Any, array.array[float]] = defaultdict(lambda: array.array("d"))

    def add(self, batch: AnyBatch) -> None:
        whole = whole_episodes(batch)
        self.count += len(whole)
        self.steps += env_steps_of(batch)
        self._whole_steps += int(batch.lengths[whole].sum())
        self._returns.extend(episode_returns(batch)[whole].tolist())
        if isinstance(batch, MultiAgentBatch):
            for policy_id, returns in policy_returns(batch).items():
                if (counted := whole & ~np.isnan(returns)).any():
                    self._by_policy[policy_id].extend(returns[counted].tolist())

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
