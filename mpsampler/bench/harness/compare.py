"""Whether a run is slower than a baseline by more than its noise."""

import math
from dataclasses import dataclass

from mpsampler.bench.harness.results import Figure, Report, Result
from mpsampler.bench.harness.task import Task

__all__ = ["Change", "changes", "counterpart"]

# Rounds within one run understate how much two runs differ.
_LEAST_NOISE = 0.05
_STANDARD_ERRORS = 3


def _standard_error(figure: Figure) -> float:
    """Of the median. For normal noise, sigma is IQR / 1.349 and this is 1.253 sigma / sqrt(n)."""
    return 0.929 * (figure.high - figure.low) / math.sqrt(max(figure.rounds, 1))


@dataclass(frozen=True)
class Change:
    workload: str
    before: Figure
    after: Figure

    @property
    def noise(self) -> float:
        error = math.hypot(_standard_error(self.before), _standard_error(self.after))
        return max(_STANDARD_ERRORS * error, _LEAST_NOISE * abs(self.before.median))

    @property
    def worse(self) -> bool:
        gain = self.after.median - self.before.median
        return (gain if self.after.better == "higher" else -gain) < -self.noise


def counterpart(baseline: Report, name: str, task: Task) -> Result | None:
    """The baseline's result for this workload in this layout, if it has a figure to compare."""
    return next((old for old in baseline.results if old.is_of(name, task) and old.guarded()), None)


def changes(before: Result, after: Result) -> list[Change]:
    """mpsampler's own ratios. A peer's getting slower is no fault of ours."""
    old = before.guarded()
    return [
        Change(after.name, old[name], figure)
        for name, figure in after.guarded().items()
        if name in old
    ]
