"""Running many agents on the same episodes, and reporting how they differ."""

from mpsampler.rollout.compare.comparison import compare_agents
from mpsampler.rollout.compare.results import Comparison

__all__ = ["Comparison", "compare_agents"]
