"""Logging the env's own returns when a factory has put wrappers around it."""

from typing import Any, SupportsFloat

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.monitor import Monitor

from mpsampler.envs.updates import layers_of


def monitor_for_factory(env: gymnasium.Env[Any, Any]) -> Monitor[Any, Any]:
    """A monitor that logs what ``make_vec_env`` would with the factory's wrappers as its own."""
    layers = layers_of(env)
    # gymnasium.make puts these directly around what the id's entry point returned.
    made = [layer for layer in layers if type(layer) in (OrderEnforcing, PassiveEnvChecker)]
    inner = made[-1] if made else layers[-1]
    outside = layers[: layers.index(inner)]
    if all(type(layer) in (OrderEnforcing, TimeLimit) for layer in outside):
        return Monitor(env)
    return InnerRewardMonitor(env, inner)


class InnerRewardMonitor(Monitor[Any, Any]):
    """Wraps ``env``, but reports the rewards and episodes of ``inner``, one of its layers.

    A ``Monitor`` put between the layers would miss the episodes that a wrapper cuts short, hide
    the env's attributes from the wrapper above it, and make ``RecordEpisodeStatistics`` fail.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], inner: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._inner_step, self._inner_reset = inner.step, inner.reset
        inner.step, inner.reset = self._step_inner, self._reset_inner  # type: ignore[method-assign]
        self._running: list[float] = []

    def _step_inner(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self._inner_step(action)
        self._running.append(float(result[1]))
        return result

    def _reset_inner(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._running = []
        return self._inner_reset(**kwargs)

    def reset_after(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Reset after an episode's last step, and correct the statistics in that step's info."""
        rewards = self._running
        result = self.reset()
        if not rewards:  # a wrapper steps the simulator directly, so only its rewards exist
            return result
        if rewards is self._running:  # only a life was lost, and the inner episode goes on
            del info["episode"], self.episode_returns[-1]
            del self.episode_lengths[-1], self.episode_times[-1]
        else:
            self.episode_returns[-1], self.episode_lengths[-1] = sum(rewards), len(rewards)
            info["episode"].update(r=round(sum(rewards), 6), l=len(rewards))
        return result
