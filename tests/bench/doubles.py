"""Envs, policies and runners whose true counts are known, and small reports."""

import os
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from mpsampler.bench.harness.results import Figure, Report, Result, Row
from mpsampler.bench.harness.runner import Runner

SAMPLE = Path(__file__).with_name("format_1.json")


class LoggingEnv(gym.Env):
    """Appends each action to a file, from whichever process it is in. Episodes last 3 steps."""

    observation_space = gym.spaces.Box(0, 3, (1,), np.float32)
    action_space = gym.spaces.Discrete(200)

    def __init__(self, log):
        self._log = log
        self._step = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self._step < 3, "stepped after the end of its episode"
        self._step += 1
        with open(self._log, "ab") as file:
            file.write(bytes([int(action)]))
        return np.full(1, self._step, np.float32), 1.0, self._step == 3, False, {}


class MissionSpace(gym.Space):
    """A custom space, like that of the instructions in MiniGrid."""

    def contains(self, x):
        return isinstance(x, str)

    def __eq__(self, other):
        return isinstance(other, MissionSpace)


class Missions(gym.Env):
    observation_space = gym.spaces.Dict(cell=gym.spaces.Discrete(2), mission=MissionSpace())
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"cell": 0, "mission": "go"}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


class OnlyLegalMoves(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return 0, {"action_mask": np.int8([0, 1, 0])}

    def step(self, action):
        assert action == 1
        return 0, 1.0, False, False, self.reset()[1]


class Switches(gym.Env):
    observation_space = action_space = gym.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, int), {}

    def step(self, action):
        return action, 1.0, False, False, {}


def make_tictactoe():
    import pettingzoo

    return pettingzoo.make("aec", "classic/tictactoe-v3")


def make_vector_cartpole():
    return gym.make_vec("CartPole-v1", 3)


class VersionPolicy:
    """Its action is the number of the parameters that it was last given."""

    def __init__(self, observation_space, action_space):
        self._handed_out = self._loaded = 0

    def get_actions(self, observations):
        return np.full(len(observations), self._loaded), {"value": np.zeros(len(observations))}

    def get_param_values(self):
        self._handed_out += 1
        return {"number": np.array([self._handed_out], np.float32)}

    def set_param_values(self, params):
        self._loaded = int(params["number"][0])


class Journal(Runner):
    """Writes its name and its process id to a file before each window."""

    def __init__(self, path, name):
        self._path, self._name = path, name

    def prepare(self):
        with open(self._path, "a") as file:
            print(self._name, os.getpid(), file=file)

    def collect(self):
        time.sleep(0.001)
        return 1


class Spinner(Runner):
    """Leaves a thread running between its windows."""

    def __init__(self):
        threading.Thread(target=self._spin, daemon=True).start()

    def _spin(self):
        while True:
            pass

    def collect(self):
        return 1


class Straggler(Journal):
    """Works on for a second after its last call, and then writes "rested"."""

    _thread = None

    def collect(self):
        self._until = time.monotonic() + 1
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._work, daemon=True)
            self._thread.start()
        return super().collect()

    def _work(self):
        while time.monotonic() < self._until:
            pass
        with open(self._path, "a") as file:
            print("rested", os.getpid(), file=file)


class Crasher(Runner):
    def collect(self):
        os.write(2, b"out of luck\n")
        os._exit(7)


def report(ratio, *, name="default", workers=1, envs_per_worker=2):
    figure = Figure.of("fragments", [ratio] * 3, unit="limit", better="higher")
    rows = [Row("fragments", rates=[1.0], ratio=figure)]
    return Report({}, {}, [Result(name, "", workers, envs_per_worker, 512, rows)])
