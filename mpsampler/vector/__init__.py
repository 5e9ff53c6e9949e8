"""Vector envs whose envs run in the pool's workers."""

from mpsampler.vector.multi_agent import MultiAgentVectorEnv
from mpsampler.vector.registered import make_vec
from mpsampler.vector.vector_env import MultiprocessingVectorEnv

__all__ = ["MultiAgentVectorEnv", "MultiprocessingVectorEnv", "make_vec"]
