"""How sure a mean return is."""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["mean_interval"]


def mean_interval(returns: ArrayLike) -> tuple[float, float, float]:
    """The mean, and the ends of its 95% confidence interval by Student's t.

    The ends are NaN for fewer than two returns, and so is the mean for none.
    """
    values = np.asarray(returns, np.float64).ravel()
    with np.errstate(invalid="ignore"):  # an infinite return has no spread
        mean = float(values.mean()) if len(values) else math.nan
        if len(values) < 2:
            return mean, math.nan, math.nan
        error = float(values.std(ddof=1)) / math.sqrt(len(values))
    margin = _critical_value(len(values) - 1) * error
    return mean, mean - margin, mean + margin


@functools.cache
def _critical_value(degrees: int) -> float:
    """With t = sqrt(degrees) tan(a), the density of a is proportional to cos(a)^(degrees - 1)."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.append(0, np.cumsum(density[1:] + density[:-1]))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, angles))
