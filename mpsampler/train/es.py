"""The path by which released code and checkpoints name ``algorithms.es``."""

from mpsampler.train.algorithms.es import ESTrainer, centred_ranks

__all__ = ["ESTrainer", "centred_ranks"]
