"""The env and the teachers that the configs in this folder name."""

import gymnasium
import numpy as np


def blind_cartpole() -> gymnasium.Env:
    """CartPole without its velocities, so that a policy needs memory."""
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda x: x[::2], space)


def balance(observations: np.ndarray) -> np.ndarray:
    return (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)


def swing_up(observations: np.ndarray) -> np.ndarray:
    """Pumps energy into the pendulum until it is nearly upright, and then holds it there."""
    cos, sin, speed = observations.T
    energy = speed**2 / 2 + 15 * (cos - 1)
    pump, hold = np.where(energy * speed < 0, 2, -2), -10 * np.arctan2(sin, cos) - 2 * speed
    return np.where(cos > 0.85, hold, pump).clip(-2, 2)[:, None]
