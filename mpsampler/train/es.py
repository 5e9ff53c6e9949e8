"""What RLlib's scripts import from ``ray.rllib.agents.es``."""

from mpsampler.train.algorithms.es import ESTrainer
from mpsampler.train.config.files import merge

__all__ = ["DEFAULT_CONFIG", "ESTrainer"]

DEFAULT_CONFIG = merge(ESTrainer.default_config, {})
