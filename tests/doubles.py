"""Envs and policies whose output says exactly where it came from, and checks that read it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mpsampler import StepType

TAG, EPISODE, STEP, ACTION, LENGTH = range(5)
REPEATED = np.arange(4096) % 5  # np.resize would take most of a test's time


class CodedEnv(gym.Env):
    """Observes (env tag, episode, step, last action, episode length).

    Even episodes terminate and odd ones are truncated. The tag is drawn at the first reset, so
    two envs have the same tag only if they share a random stream.
    """

    def __init__(self, shortest=1, longest=9):
        self.observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)
        self.action_space = spaces.Discrete(1000)
        self.shortest, self.longest = shortest, longest
        self.tag, self.episode, self.task, self.steps_taken = None, -1, 0, 0

    def set_task(self, task):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.tag is None:
            self.tag = int(self.np_random.integers(2**40))
        self.episode += 1
        self.t = 0
        self.length = int(self.np_random.integers(self.shortest, self.longest + 1))
        return self.observe(-1), {"episode": self.episode, "task": self.task}

    def step(self, action):
        assert self.t < self.length, "stepped after the end"
        self.t += 1
        self.steps_taken += 1
        done, even = self.t == self.length, self.episode % 2 == 0
        reward = self.t + action / 1000
        return self.observe(action), reward, done and even, done and not even, {"t": self.t}

    def observe(self, action):
        return np.array([self.tag, self.episode, self.t, action, self.length], np.float64)


class WideEnv(CodedEnv):
    """A CodedEnv with 32 KB observations, so that batches are views of a segment."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = spaces.Box(-np.inf, np.inf, (4096,), np.float64)

    def observe(self, action):
        return super().observe(action).take(REPEATED)


class CodedPolicy:
    """Acts at random, and reports its parameter, its action and the observation that it saw."""

    def __init__(self, value=0):
        self.value = value
        self.rng = np.random.default_rng(0)

    def set_param_values(self, params):
        self.value = int(params["value"])

    def get_actions(self, observations):
        n = len(observations)
        actions = self.rng.integers(1000, size=n)
        saw = observations[:, :5]
        return actions, {"value": np.full(n, self.value), "chose": actions, "saw": saw}


def zero_policy(observations):
    while not isinstance(observations, np.ndarray):
        values = observations.values() if isinstance(observations, dict) else observations
        observations = next(iter(values))
    return np.zeros(len(observations), int)


def check_coded(batch, *, limit=None, whole=False):
    """Check every step of a batch of CodedEnvs against what that env must have returned."""
    assert batch.lengths.sum() == len(batch.rewards) == len(batch.observations) > 0
    first = np.cumsum(batch.lengths) - batch.lengths
    entry = np.repeat(np.arange(len(first)), batch.lengths)
    step = np.arange(len(entry)) - first[entry] + batch.start_steps[entry]
    seen, following = batch.observations, batch.next_observations
    for array in seen, following:
        assert (array[:, 5:] == array[:, :-5]).all()
        for column in TAG, EPISODE, LENGTH:
            assert (array[:, column] == seen[first, column][entry]).all()
    assert (seen[:, STEP] == step).all()
    assert (following[:, STEP] == step + 1).all()
    assert (following[:, ACTION] == batch.actions).all()
    assert (batch.rewards == step + 1 + batch.actions / 1000).all()
    assert (batch.env_infos["t"] == step + 1).all()
    assert (batch.episode_infos["episode"] == seen[:, EPISODE]).all()
    if "saw" in batch.agent_infos:
        assert (batch.agent_infos["saw"] == seen[:, :5]).all()
        assert (batch.agent_infos["chose"] == batch.actions).all()

    natural = step + 1 == seen[:, LENGTH]
    terminated = natural & (seen[:, EPISODE] % 2 == 0)
    truncated = (natural | (step + 1 == limit)) & ~terminated
    assert (batch.terminations == terminated).all()
    assert (batch.truncations == truncated).all()
    kinds = [StepType.TERMINAL, StepType.TIMEOUT, StepType.FIRST]
    assert (batch.step_types == np.select([terminated, truncated, step == 0], kinds, 1)).all()

    places = list(zip(batch.worker_ids.tolist(), batch.env_ids.tolist(), strict=True))
    order = list(zip(places, seen[first, EPISODE].tolist(), strict=True))
    assert order == sorted(set(order))
    assert len(set(zip(places, seen[first, TAG], strict=True))) == len(set(places))
    assert len(set(batch.episode_ids)) == len(first)
    if whole:
        assert not batch.start_steps.any()
        assert (terminated | truncated)[first + batch.lengths - 1].all()


def steps_by_env(batches):
    """For each env's tag, its (episode, step, length) at every step of the batches in turn."""
    steps = {}
    for batch in batches:
        for row in batch.observations:
            steps.setdefault(row[TAG], []).append((row[EPISODE], row[STEP], row[LENGTH]))
    return steps


def check_no_step_lost(batches):
    for steps in steps_by_env(batches).values():
        expected = (0, 0)
        for episode, step, length in steps:
            assert (episode, step) == expected
            expected = (episode + 1, 0) if step + 1 == length else (episode, step + 1)


def contents(batch):
    """Everything that a batch stores, in a form that == compares byte for byte."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if isinstance(value, np.ndarray):
            data = repr(value.tolist()) if value.dtype.hasobject else value.tobytes()
            return value.dtype, value.shape, data
        return value

    return plain(batch.__getstate__())


class Sums:
    """A recurrent policy that draws nothing: each row sums its episode's steps and rewards."""

    def __init__(self, value=0):
        self.value, self.state = value, None

    def set_param_values(self, params):
        self.value = int(params["value"])

    def reset(self, do_resets):
        self.state = np.where(do_resets[:, None], np.zeros(2), 0 if all(do_resets) else self.state)

    def observe(self, actions, rewards):
        self.state = self.state + np.c_[np.ones(len(rewards)), rewards]

    def get_actions(self, observations):
        actions = (self.state[:, 1] * 7 + self.value).astype(int) % 1000
        return actions, {"state": self.state, "value": np.full(len(actions), self.value)}


class SwappableSums(Sums):
    def get_row_states(self):
        return {"state": self.state}

    def set_row_states(self, states):
        self.state = states["state"]


def check_sums(batches):
    """Check that the state of a ``Sums`` followed each episode from batch to batch."""
    states = {}
    for entry in (entry for batch in batches for entry in batch.split()):
        state = states.get(entry.episode_ids[0], [0, 0])
        for seen, reward in zip(entry.agent_infos["state"].tolist(), entry.rewards, strict=True):
            assert seen == state
            state = states[entry.episode_ids[0]] = [state[0] + 1, state[1] + reward]
