"""Stable-Baselines3's algorithms, with their experience collected by mpsampler's workers.

The workers hold the envs and a copy of the policy, and record a whole rollout in one call. The
model then goes through that rollout one step at a time, so that callbacks, buffers and logs
see what a ``VecEnv`` would have shown them.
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

__all__ = ["A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", "from_sb3"]
