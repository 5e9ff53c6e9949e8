"""A gymnasium vector env whose envs run in the pool's workers."""

from mpsampler.vector.vector_env import MultiprocessingVectorEnv, make_vec

__all__ = ["MultiprocessingVectorEnv", "make_vec"]
