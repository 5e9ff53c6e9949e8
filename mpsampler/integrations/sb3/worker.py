"""The worker's side of the envs: they are seeded, reset and monitored as a ``VecEnv``'s are."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor

from mpsampler.data.fields import Fields
from mpsampler.envs.updates import EnvUpdate
from mpsampler.integrations.sb3.monitor import InnerRewardMonitor, monitor_for_factory
from mpsampler.integrations.sb3.packed_infos import pack
from mpsampler.pool.protocol import RUNNING
from mpsampler.seeding.generators import seed_globals
from mpsampler.seeding.search import lending
from mpsampler.workers.builtin import FragmentWorker

#: The key of the env's own info, on a step that has one and does not end an episode.
INFO = "info"
#: On an episode's last step, the key of its info, and the next episode's observation and info.
EPISODE_END = "episode_end"


class AutoresetEnv:
    """One row of the ``VecEnv``. It resets as soon as an episode ends.

    The sampler resets an env only when it wants another step, but SB3 shows callbacks the next
    episode's first observation along with the last step. This is not a ``gymnasium.Env``, so
    that the sampler leaves the random stream that SB3's seed has started alone.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], index: int, beat: Callable[[], None]) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._index = index
        self._beat = beat
        self._fields = Fields(self.observation_space, "observation")
        self._fields.drops_extra_keys = True  # as SB3 does
        self._started = False
        self._unused_reset: tuple[Any, dict[str, Any]] | None = None

    def start_episode(self, seed: int | None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and keep the result for the sampler's next ``reset``."""
        if seed is not None:
            seed_globals(seed)
        extra = {"options": options} if options else {}
        self._unused_reset = copy.deepcopy(self.env.reset(seed=seed, **extra))
        self._checked(self._unused_reset[0])  # the model stores it before the sampler sees it
        self._started = True
        return self._unused_reset

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        # Only a rebuilt worker takes the sampler's seed: SB3's would replay old episodes.
        observation, _ = self._unused_reset or self.start_episode(None if self._started else seed)
        return self._checked(observation), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, bytes]]:
        self._unused_reset = None
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            stored = self._checked(observation)
            return stored, reward, terminated, truncated, {INFO: pack(info)} if info else {}
        observation, info = copy.deepcopy((observation, info))  # the reset may reuse their buffers
        info["terminal_observation"] = observation
        self._beat()  # the reset has a time-out of its own
        if isinstance(self.env, InnerRewardMonitor):
            self._unused_reset = copy.deepcopy(self.env.reset_after(info))
        first = self._unused_reset or self.start_episode(None)
        stored = self._checked(observation)
        return stored, reward, terminated, truncated, {EPISODE_END: pack((info, *first))}

    def _checked(self, observation: Any) -> Any:
        """As the space would have it, or else an error."""
        if field := self._fields.single:
            return field.one(observation)
        self._fields.write(arrays := self._fields.empty(1), 0, observation)
        return self._fields.row(arrays, 0)

    def close(self) -> None:
        self.env.close()

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, tuple[Any, ...]]) -> Any:
        """Run ``function`` on this object if its index is among those that have ``arguments``."""
        return function(self, *arguments[self._index]) if self._index in arguments else None


class _Wrap(EnvUpdate):
    def __init__(self, index: int, from_factory: bool, beat: Callable[[], None]) -> None:
        self._index, self._beat = index, beat
        self._monitor = monitor_for_factory if from_factory else Monitor

    def __call__(self, old_env: Any = None) -> AutoresetEnv:
        env = old_env if is_wrapped(old_env, Monitor) else self._monitor(old_env)
        return AutoresetEnv(env, self._index, self._beat)


class SB3Worker(FragmentWorker):
    """Puts each env that it is given in a ``Monitor`` and an ``AutoresetEnv``."""

    def __init__(self, *, from_factory: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._from_factory = from_factory

    def update_env(self, env_update: Any) -> None:
        if isinstance(self.env, AutoresetEnv):
            self._update_without_reseeding(env_update)
            return
        super().update_env(env_update)
        for env in self.envs:
            if not isinstance(env, gymnasium.Env):
                raise TypeError(
                    f"The factory returned a {type(env).__name__}, but must return a single "
                    "gymnasium.Env. Set the number of envs with n_workers and n_envs."
                )
        first = self._worker_number * len(self.envs)

        def beat() -> None:  # fingerprints of an env do not look into a function
            self._driver.context.heartbeat.enter(RUNNING)

        indices = range(first, first + len(self.envs))
        self._update_without_reseeding(
            [_Wrap(index, self._from_factory, beat) for index in indices]
        )

    def _update_without_reseeding(self, env_update: Any) -> None:
        """The envs' own generators were seeded when they were built, and gymnasium's are SB3's."""
        search, lending.search = lending.search, False
        try:
            super().update_env(env_update)
        finally:
            lending.search = search
