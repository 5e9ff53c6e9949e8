"""A trainer's env: what its config does to it, and what one look at it shows."""

from mpsampler import moved
from mpsampler.train.envs.training_env import TrainingEnv, say_which_reward, wrapped

__all__ = ["TrainingEnv", "say_which_reward", "wrapped"]

__getattr__ = moved.forwarder(__name__)
