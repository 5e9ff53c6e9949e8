"""Envs and agents whose returns and frequencies are known beforehand."""

import math
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

STEPS = 64


class Puppet(gymnasium.Env):
    """Observes (time, last action, a number drawn at reset). Each reward is that number."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Box(-9, 9, (1,), np.float64)
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([0.0, 0.0, self.np_random.random()])
        return self.state.copy(), {}

    def step(self, action):
        self.state[:2] = self.state[0] + 1, action[0]
        return self.state.copy(), self.state[2], False, self.state[0] == STEPS, {}

    def render(self):
        """Red after a positive action, and otherwise blue."""
        return np.full((30, 40, 3), (255, 0, 0) if self.state[1] > 0 else (0, 0, 255), np.uint8)


def unseen_puppet():
    return Puppet()


def wave(period, amplitude=1.0):
    return lambda observations: amplitude * np.sin(2 * np.pi * observations[:, :1] / period)


fast, fast_and_wide, slow = wave(4), wave(4, 3.0), wave(16)


def up(observations):
    return np.ones((len(observations), 1))


def down(observations):
    return -up(observations)


def diverged(observations):
    return up(observations) * math.nan


def raising(observations):
    raise RuntimeError("lost my\nmarbles")


def dying(observations):
    os._exit(7)


def meeting(observations):
    """Goes on only once two processes are inside it at the same time."""
    Path(f"met-{os.getpid()}").touch()
    deadline = time.monotonic() + 60
    while len(list(Path().glob("met-*"))) < 2:
        if time.monotonic() > deadline:
            raise TimeoutError("No other worker came.")
        time.sleep(0.01)
    return up(observations)


class Duet(pettingzoo.ParallelEnv):
    """Two puppets, with the rewards 1 and 2."""

    possible_agents = ("left", "right")

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        return Puppet.observation_space

    def action_space(self, agent):
        return Puppet.action_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, list(self.possible_agents)
        return {agent: np.zeros(3) for agent in self.agents}, {}

    def step(self, actions):
        self.t += 1
        seen = {agent: np.array([self.t, action[0], 0]) for agent, action in actions.items()}
        return seen, {"left": 1.0, "right": 2.0}, {}, {}, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def entry(policy, name=None, env="Puppet"):
    path = policy if policy == "random" else f"{__name__}:{policy}"
    return {"name": name or policy, "path": path, "env_name": f"{__name__}:{env}"}
