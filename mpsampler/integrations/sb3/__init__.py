"""A parallel ``VecEnv`` for Stable-Baselines3, and its algorithms with the policy in the workers.

For the algorithms, the workers hold the envs and a copy of the policy, and record a whole rollout
in one call. The model then goes through that rollout one step at a time, so that callbacks, buffers
and logs see what a ``VecEnv`` would have shown them.
"""

try:
    # So that `from stable_baselines3 import SAC, HerReplayBuffer` needs only the one change.
    from stable_baselines3 import HerReplayBuffer as HerReplayBuffer
except ModuleNotFoundError as error:
    raise ImportError(
        f"mpsampler.integrations.sb3 needs {error.name}: "
        'run pip install ".[sb3]" in a checkout of mpsampler.'
    ) from error

from mpsampler.integrations.sb3.off_policy import DDPG, DQN, SAC, TD3
from mpsampler.integrations.sb3.on_policy import A2C, PPO
from mpsampler.integrations.sb3.trained import from_sb3
from mpsampler.integrations.sb3.vec_env import MultiprocessingVecEnv

__all__ = ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "MultiprocessingVecEnv", "from_sb3"]
