"""The path by which checkpoints, and scripts in RLlib's style, name ``algorithms.dqn``."""

from mpsampler.train.algorithms.dqn import DQNPolicy, DQNTrainer, QLearner, QNetwork
from mpsampler.train.config.files import merge

__all__ = ["DEFAULT_CONFIG", "DQNPolicy", "DQNTrainer", "QLearner", "QNetwork"]

DEFAULT_CONFIG = merge(DQNTrainer.default_config, {})
