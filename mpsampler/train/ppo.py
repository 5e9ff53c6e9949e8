"""The path by which checkpoints, and scripts in RLlib's style, name ``algorithms.ppo``."""

from mpsampler.train.algorithms.actor_critic import ActorCritic
from mpsampler.train.algorithms.actor_critic import StochasticPolicy as PPOPolicy
from mpsampler.train.algorithms.ppo import PPOTrainer
from mpsampler.train.config.files import merge

__all__ = ["DEFAULT_CONFIG", "ActorCritic", "PPOPolicy", "PPOTrainer"]

DEFAULT_CONFIG = merge(PPOTrainer.default_config, {})
