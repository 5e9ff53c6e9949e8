"""The path by which released code and checkpoints name ``algorithms.ppo``."""

from mpsampler.train.algorithms.ppo import ActorCritic, PPOPolicy, PPOTrainer

__all__ = ["ActorCritic", "PPOPolicy", "PPOTrainer"]
