"""The worker's side of the envs: they are seeded, reset and monitored as a ``VecEnv``'s are."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor

from mpsampler.envs.seeding import seed_globals
from mpsampler.envs.updates import EnvUpdate
from mpsampler.workers.builtin import FragmentWorker

#: The info key under which an episode's last step carries the result of the reset after it.
NEXT_EPISODE = "mpsampler.next_episode"


class HostedEnv:
    """One row of the ``VecEnv``. It resets as soon as an episode ends.

    The sampler resets an env only when it wants another step, but SB3 shows callbacks the next
    episode's first observation along with the last step. This is not a ``gymnasium.Env``, so
    that the sampler leaves the random stream that SB3's seed has started alone.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], index: int) -> None:
        self.env = env if is_wrapped(env, Monitor) else Monitor(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._index = index
        self._started = False
        self._unused_reset: tuple[Any, dict[str, Any]] | None = None

    def begin(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and keep its opening for the sampler's next ``reset``."""
        if seed is not None:
            seed_globals(seed)
        extra = {"options": options} if options else {}
        self._unused_reset = copy.deepcopy(self.env.reset(seed=seed, **extra))
        self._started = True
        return self._unused_reset

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        # Only a rebuilt worker takes the sampler's seed: SB3's would replay old episodes.
        return self._unused_reset or self.begin(None if self._started else seed)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._unused_reset = None
        result = self.env.step(action)
        if not (result[2] or result[3]):
            return result
        # The env may reuse its buffers in the reset.
        observation, reward, terminated, truncated, info = copy.deepcopy(result)
        first, reset_info = self.begin()
        info[NEXT_EPISODE] = {"observation": first, "info": reset_info}
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self.env.close()

    def serve(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> Any:
        """Run ``function`` on this env if it is among those that have ``arguments``."""
        return function(self, *arguments[self._index]) if self._index in arguments else None


class _Host(EnvUpdate):
    def __init__(self, index: int) -> None:
        self._index = index

    def __call__(self, old_env: Any = None) -> HostedEnv:
        return HostedEnv(old_env, self._index)


class HostingWorker(FragmentWorker):
    """Hosts whatever envs it is given."""

    def update_env(self, env_update: Any) -> None:
        super().update_env(env_update)
        if isinstance(self.env, HostedEnv):
            return
        for env in self.envs:
            if not isinstance(env, gymnasium.Env):
                raise TypeError(
                    f"The factory returned a {type(env).__name__}, but must return a single "
                    "gymnasium.Env. Set the number of envs with n_workers and n_envs."
                )
        n = len(self.envs)
        super().update_env([_Host(self._worker_number * n + row) for row in range(n)])
