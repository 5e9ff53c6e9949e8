"""The path by which released code and checkpoints name ``algorithms.ppo``."""

from mpsampler.train.actor_critic import ActorCritic
from mpsampler.train.actor_critic import StochasticPolicy as PPOPolicy
from mpsampler.train.algorithms.ppo import PPOTrainer

__all__ = ["ActorCritic", "PPOPolicy", "PPOTrainer"]
