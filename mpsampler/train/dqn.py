"""What RLlib's scripts import from ``ray.rllib.agents.dqn``."""

from mpsampler import moved
from mpsampler.train.algorithms.dqn import DQNTrainer
from mpsampler.train.config.files import merge
from mpsampler.train.rllib.names import DQNTorchPolicy

__all__ = ["DEFAULT_CONFIG", "DQNTorchPolicy", "DQNTrainer"]

DEFAULT_CONFIG = merge(DQNTrainer.default_config, {})
__getattr__ = moved.forwarder(__name__)
