"""Envs and policies for the rollout tests, and a plain loop to compare rollouts with."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from click.testing import CliRunner
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from mpsampler.cli import main
from mpsampler.data.nest import take
from mpsampler.seeding.generators import derive
from tests.games import ComeAndGo

HERE = "tests.rollout.doubles"


class Walk(gym.Env):
    """Observes (steps taken, the episode's length, noise), and shows its step as a grey level."""

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, shortest=2, longest=9, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Discrete(3)
        self.lengths, self.render_mode = (shortest, longest + 1), render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.length = 0, int(self.np_random.integers(*self.lengths))
        return self.observe(), {"length": self.length}

    def observe(self):
        return np.array([self.t, self.length, self.np_random.normal()])

    def step(self, action):
        self.t += 1
        done, odd = self.t == self.length, self.length % 2 == 1
        info = {"t": self.t}
        if done and odd:
            info["why"] = "odd"
        if self.render_mode == "human":
            Path("shown").touch()
        return self.observe(), self.t + action / 4, done and odd, done and not odd, info

    def render(self):
        return np.full((63, 95, 3), 20 * self.t, np.uint8)


class Signalling(Walk):
    """Sends the signal in $SIGNAL to the rollout's process as it starts episode 7 of seed 0."""

    def reset(self, *, seed=None, options=None):
        if "SIGNAL" in os.environ and seed == seed_of(0, 7):
            os.kill(int(os.environ["ROLLOUT_PID"]), getattr(signal, os.environ["SIGNAL"]))
        return super().reset(seed=seed)


class Sampled(gym.Env):
    """Three steps of whatever its space holds."""

    def __init__(self, space, info=None):
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.info = info or {}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), 0.1, self.t == 3, False, self.info


class Swarm(ComeAndGo):
    possible_agents = [(kind, t) for kind in ("ant", "bee") for t in range(12)]  # noqa: RUF012


def lean(observations):
    return (observations[:, 2] > 0).astype(int)


def crash(observations):
    raise RuntimeError("no luck\ntoday")


class Counter:
    """A recurrent policy: it acts on the number of steps since its reset."""

    def reset(self, do_resets):
        self.n = 0

    def get_action(self, observation):
        self.n += 1
        return self.n % 3, {"value": self.n / 2}


def seed_of(seed, index):
    return derive(seed, "episode", index=index)


def check_against_env(env, episodes, seed):
    """Replay each episode's actions in a plain loop."""
    for index, episode in enumerate(episodes):
        assert episode.episode_ids.tolist() == [index]
        observation, _ = env.reset(seed=seed_of(seed, index))
        for t, action in enumerate(episode.actions):
            assert same(take(episode.observations, t), observation)
            observation, *outcome, _ = env.step(action)
            assert outcome == [episode.rewards[t], episode.terminations[t], episode.truncations[t]]
        assert same(take(episode.last_observations, 0), observation)


def same(ours, theirs):
    return data_equivalence(ours, theirs, exact=True)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def in_a_process(*arguments, before="", **variables):
    """Run the command in an interpreter of its own, after the statement ``before``."""
    code = (
        "import os, resource, signal; from mpsampler.cli import main; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"os.environ['ROLLOUT_PID'] = str(os.getpid()); {before or 'pass'}; main()"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
