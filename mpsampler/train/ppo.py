"""What RLlib's scripts import from ``ray.rllib.agents.ppo``."""

from mpsampler import moved
from mpsampler.train.algorithms.ppo import PPOTrainer
from mpsampler.train.config.files import merge
from mpsampler.train.rllib.names import PPOTorchPolicy

__all__ = ["DEFAULT_CONFIG", "PPOTorchPolicy", "PPOTrainer"]

DEFAULT_CONFIG = merge(PPOTrainer.default_config, {})
__getattr__ = moved.forwarder(__name__)
