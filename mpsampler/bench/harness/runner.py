"""What a contender does inside its process, and how one window of it is timed."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

__all__ = ["Runner", "Window"]


@dataclass(frozen=True)
class Window:
    steps: int
    calls: int
    seconds: float
    cpu_seconds: float
    """Of the calling process alone, without its workers."""
    split: dict[str, float] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


class Runner(ABC):
    """One way of collecting steps."""

    configuration = ""

    @abstractmethod
    def collect(self) -> int:
        """Make one call and return its real steps."""

    def prepare(self) -> None:  # noqa: B027
        """Runs before each window, off the clock."""

    def split(self) -> dict[str, float]:
        """Where the last call's time went, as shares."""
        return {}

    def details(self) -> dict[str, float]:
        """Further measurements, read after each window."""
        return {}

    def window(self, start: float, seconds: float) -> Window:
        """Make whole calls, at least one, until ``seconds`` after ``start`` on ``perf_counter``.

        The last call's overrun counts in both the steps and the time.
        """
        collect, clock, deadline = self.collect, time.perf_counter, start + seconds
        cpu = time.process_time()
        steps, calls = collect(), 1
        while (now := clock()) < deadline:
            steps += collect()
            calls += 1
        cpu = time.process_time() - cpu
        return Window(steps, calls, now - start, cpu, self.split(), self.details())
