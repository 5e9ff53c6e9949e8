"""The path by which released code and checkpoints name ``algorithms.dqn``."""

from mpsampler.train.algorithms.dqn import DQNPolicy, DQNTrainer, QLearner, QNetwork

__all__ = ["DQNPolicy", "DQNTrainer", "QLearner", "QNetwork"]
