"""A parallel ``VecEnv`` for Stable-Baselines3, and its algorithms with the policy in the workers.

For the algorithms, the workers hold the envs and a copy of the policy, and record a whole rollout
in one call. The model then goes through that rollout one step at a time, so that callbacks, buffers
and logs see what a ``VecEnv`` would have shown them.

Bootstrapping at time limits, Dict observations, gSDE, ``action_noise``, n-step returns and
``HerReplayBuffer`` all work. Callbacks find ``new_obs``, ``rewards``, ``dones``, ``actions`` and
``infos`` in their ``locals``, where ``action_noise`` is None: use the model's.

- ``seed`` gives env ``i`` the seed ``seed + i``, and decides how the workers explore.
- New episodes start after a callback has stopped the training, after an error or a worker's death,
  and after you have stepped or reset ``get_env()``. An abandoned episode is not logged. A replay
  buffer marks its last step as a time limit, so that n-step returns and hindsight goals never
  reach into the next episode.
- ``get_env().set_attr`` sets the attribute on the wrapper or env that has it, where SB3 sets it on
  the outermost wrapper. Use it to change the workers' copies of an env object: once your own object
  has been changed or stepped, ``learn`` raises an error.
- An env without a ``Monitor`` is given one. For an id or an env object, it logs the rewards that
  the model gets. For a function, it logs those from inside that function's wrappers, as
  ``make_vec_env`` does with a ``wrapper_class``. To log something else, add your own.
- If the policy cannot be pickled, the workers step the envs and your process acts, with a warning.
  So it does for an off-policy model that overrides ``predict`` or ``_sample_action``, or has a
  ``VectorizedActionNoise`` with its own ``__call__``.
- ``close`` stops the workers for all the models that share them. They also stop when nothing refers
  to them any more, and when the program ends.

With ``deterministic=False``, a policy from ``from_sb3`` explores at DQN's last rate, draws gSDE's
noise at every step, and adds no ``action_noise``. A PPO or A2C file always shows that it needs
``vec_normalize``. An off-policy file does only if its last observation has left the env's bounds or
dtype, since SB3 records nothing else.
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
