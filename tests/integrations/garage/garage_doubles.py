"""Envs and policies whose every value can be worked out without a sampler."""

import akro
import numpy as np
from garage import Environment, EnvSpec, EnvStep, StepType


class CountingEnv(Environment):
    """Observes ``[steps so far, task, a number drawn at reset]``, and ends after ``length``."""

    action_space = akro.Box(-np.inf, np.inf, (1,))
    observation_space = akro.Box(-np.inf, np.inf, (3,))
    render_modes = ()

    def __init__(self, length=5, task=0, limit=None):
        self._length, self._task, self._limit = length, task, limit
        self._random = np.random.RandomState()

    @property
    def spec(self):
        return EnvSpec(self.observation_space, self.action_space, self._limit)

    def set_task(self, task):
        self._task = task

    def reset(self):
        self._steps, self._drawn = 0, self._random.randint(2**24)
        return self._observe(), {}

    def step(self, action):
        self._steps += 1
        kind = StepType.get_step_type(self._steps, self._limit, self._steps == self._length)
        reward = 100.0 * self._steps + float(action[0])
        return EnvStep(self.spec, action, reward, self._observe(), {"step": self._steps}, kind)

    def _observe(self):
        return np.array([self._steps, self._task, self._drawn], np.float32)

    def render(self, mode):
        raise NotImplementedError

    def visualize(self):
        raise NotImplementedError

    def close(self):
        pass


class OffsetPolicy:
    """Acts with the step count plus its one parameter."""

    def __init__(self, offset=0.0):
        self._offset = offset

    def reset(self, do_resets=None):
        pass

    def set_param_values(self, params):
        self._offset = params["offset"]

    def get_action(self, observation):
        return observation[:1] + self._offset, {"seen": observation[0]}

    def get_actions(self, observations):
        return observations[:, :1] + self._offset, {"seen": observations[:, 0].copy()}


def check_episodes(batch, length, ending=StepType.TERMINAL, offset=0.0):
    """Every entry is a whole episode of ``OffsetPolicy`` in ``CountingEnv``."""
    steps = np.arange(length)
    kinds = [StepType.FIRST, *[StepType.MID] * (length - 2), ending]
    for episode in batch.split():
        assert episode.observations[:, 0].tolist() == steps.tolist()
        assert episode.next_observations[:, 0].tolist() == (steps + 1).tolist()
        assert episode.actions[:, 0].tolist() == (steps + offset).tolist()
        assert episode.rewards.tolist() == (100 * (steps + 1) + steps + offset).tolist()
        assert episode.env_infos["step"].tolist() == (steps + 1).tolist()
        assert episode.agent_infos["seen"].tolist() == steps.tolist()
        assert all(a is b for a, b in zip(episode.step_types, kinds, strict=True))
