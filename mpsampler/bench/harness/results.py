"""What a run of the benchmark found. The JSON format is these classes, field for field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from mpsampler.bench.harness.task import Task

__all__ = ["Figure", "Report", "Result", "Row"]


@dataclass(frozen=True)
class Figure:
    """The median and the quartiles of a quantity over the rounds."""

    name: str
    median: float
    low: float
    high: float
    rounds: int
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    better: Literal["higher", "lower"] | None = None
    """Set on the figures that ``--compare`` guards."""

    @classmethod
    def of(cls, name: str, samples: Sequence[float], **labels: Any) -> Self:
        low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
        return cls(name, median, low, high, len(samples), **labels)

    @property
    def misses_target(self) -> bool:
        return (self.at_least is not None and self.median < self.at_least) or (
            self.at_most is not None and self.median > self.at_most
        )


@dataclass(frozen=True)
class Row:
    """One contender in one workload."""

    name: str
    peer: bool = False
    rates: list[float] = field(default_factory=list)
    """Steps a second in each round."""
    ratio: Figure | None = None
    """Its ``unit`` names what the rate was divided by."""
    configuration: str = ""
    split: dict[str, float] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)
    not_run: str | None = None
    """The reason, for a peer that cannot run the workload."""
    series: dict[str, list[float]] = field(default_factory=dict)
    """Measurements other than the rate, in each round."""


@dataclass(frozen=True)
class Result:
    """One workload."""

    name: str
    summary: str
    workers: int
    envs_per_worker: int
    steps: int
    rows: list[Row]
    figures: list[Figure] = field(default_factory=list)
    device: str | None = None
    """Where the policy ran, in the workloads that follow ``--device``."""
    turn_seconds: float = 0.5

    def is_of(self, name: str | None, task: Task) -> bool:
        """Whether it is of that workload, in the task's layout and on its device."""
        ours = self.name, self.workers, self.envs_per_worker, self.device
        return ours == (name, task.workers, task.envs_per_worker, task.device)

    def guarded(self) -> dict[str, Figure]:
        figures = [*(row.ratio for row in self.rows), *self.figures]
        return {figure.name: figure for figure in figures if figure and figure.better}


@dataclass(frozen=True)
class Report:
    hardware: dict[str, str]
    versions: dict[str, str]
    results: list[Result]
