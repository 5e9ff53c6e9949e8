"""Running trained agents: keeping their episodes, filming them and comparing them."""

from mpsampler.rollout.compare import Comparison, compare_agents
from mpsampler.rollout.exporting import export_minari
from mpsampler.rollout.reading import describe, iter_episodes, list_episodes, load_episodes
from mpsampler.rollout.running import run_rollout
from mpsampler.rollout.summary import RolloutSummary

__all__ = [
    "Comparison",
    "RolloutSummary",
    "compare_agents",
    "describe",
    "export_minari",
    "iter_episodes",
    "list_episodes",
    "load_episodes",
    "run_rollout",
]
