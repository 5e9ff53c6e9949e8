"""Is A better than B? Paired differences of agents, and interquartile means of groups of runs."""

import itertools
import math
from typing import Any

import numpy as np

from mpsampler.data.nest import Array
from mpsampler.rollout.intervals import mean_interval

DIFFERENCE_COLUMNS = (
    *("kind", "env", "a", "b", "difference", "ci_low", "ci_high"),
    *("wins", "ties", "losses", "better"),
)
GROUP_COLUMNS = ("group", "env", "runs", "iqm", "ci_low", "ci_high", "lowest", "highest")

#: With fewer runs, a bootstrap's interval is too narrow to decide by.
FEWEST_RUNS = 5
_RESAMPLES = 10_000


def paired_differences(env: str, returns: dict[str, Array]) -> list[dict[str, Any]]:
    """A row for each two agents, with the one of the higher mean as ``a``.

    Both met the same seeds, so luck that they share cancels in each episode's difference.
    """
    rows = []
    for a, b in itertools.combinations(sorted(returns, key=lambda k: -returns[k].mean()), 2):
        gaps = returns[a] - returns[b]
        counts = int((gaps > 0).sum()), int((gaps == 0).sum()), int((gaps < 0).sum())
        mean, low, high = (None if math.isnan(x) else x for x in mean_interval(gaps))
        better = a if low is not None and low > 0 else None
        values = "agents", env, a, b, mean, low, high, *counts, better
        rows.append(dict(zip(DIFFERENCE_COLUMNS, values, strict=True)))
    return rows


def interquartile_mean(scores: Array) -> Array:
    """Along the last axis, the mean without the lowest and the highest quarter, rounded down."""
    n = scores.shape[-1]
    means: Array = np.sort(scores)[..., n // 4 : n - n // 4].mean(axis=-1)
    return means


def compare_groups(
    env: str, scores: dict[str, Array]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A row for each group of runs' mean returns, and one for each two groups.

    The intervals are percentiles of a bootstrap over runs, since runs vary more than episodes.
    """
    generator = np.random.default_rng(0)
    iqms = {group: float(interquartile_mean(own)) for group, own in scores.items()}
    resampled = {
        group: interquartile_mean(generator.choice(own, (_RESAMPLES, len(own))))
        for group, own in scores.items()
    }
    groups, differences = [], []
    values: tuple[Any, ...]
    for group, own in scores.items():
        extremes = float(own.min()), float(own.max())
        values = group, env, len(own), iqms[group], *_central(resampled[group]), *extremes
        groups.append(dict(zip(GROUP_COLUMNS, values, strict=True)))
    for a, b in itertools.combinations(sorted(scores, key=lambda group: -iqms[group]), 2):
        low, high = _central(resampled[a] - resampled[b])
        gaps = scores[a][:, np.newaxis] - scores[b]
        counts = int((gaps > 0).sum()), int((gaps == 0).sum()), int((gaps < 0).sum())
        better = a if low > 0 and min(gaps.shape) >= FEWEST_RUNS else None
        values = "groups", env, a, b, iqms[a] - iqms[b], low, high, *counts, better
        differences.append(dict(zip(DIFFERENCE_COLUMNS, values, strict=True)))
    return groups, differences


def _central(samples: Array) -> list[float]:
    ends: list[float] = np.percentile(samples, [2.5, 97.5]).tolist()
    return ends
