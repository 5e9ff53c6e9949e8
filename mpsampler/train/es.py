"""The path by which checkpoints, and scripts in RLlib's style, name ``algorithms.es``."""

from mpsampler.train.algorithms.es import ESTrainer, centred_ranks
from mpsampler.train.config.files import merge

__all__ = ["DEFAULT_CONFIG", "ESTrainer", "centred_ranks"]

DEFAULT_CONFIG = merge(ESTrainer.default_config, {})
