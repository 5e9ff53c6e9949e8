"""A gymnasium vector env whose envs run in the pool's workers."""

from mpsampler.vector.registered import make_vec
from mpsampler.vector.vector_env import MultiprocessingVectorEnv

__all__ = ["MultiprocessingVectorEnv", "make_vec"]
