"""Running many agents on the same episodes, and reporting how they differ."""

from mpsampler.rollout.compare.comparison import compare_agents

__all__ = ["compare_agents"]
