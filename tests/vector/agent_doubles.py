"""A game whose agents come and go, and a plain loop over such games."""

import copy
import os
import signal
import time
from pathlib import Path

import numpy as np
import pettingzoo
from gymnasium import spaces


class Visitors(pettingzoo.ParallelEnv):
    """Agents die and join at random. It reuses its arrays, and puts masks in its infos.

    Each observes (the step, its last action, noise...). With ``mixed``, "b" has other spaces.
    """

    metadata, render_mode, level = {}, None, 0
    possible_agents = ("c", "a", "b")

    def __init__(self, mixed=False, churn=0.25, length=6, cue=None):
        self.mixed, self.churn, self.length, self.cue = mixed, churn, length, cue
        self.rng, self.arrays = np.random.default_rng(), {}

    def observation_space(self, agent):
        box = spaces.Box(-99, 99, (4,), np.float32)
        if self.mixed and agent == "b":
            return spaces.Dict(seen=box, action_mask=spaces.MultiBinary(2))
        return box

    def action_space(self, agent):
        return spaces.Box(0, 3, (2,)) if self.mixed and agent == "b" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.options = 0, options
        self.agents = ["c", *(agent for agent in "ab" if self.rng.random() >= self.churn)]
        return self.tell(self.agents, {})

    def tell(self, agents, actions):
        observations, infos = {}, {}
        for agent in agents:
            seen = self.arrays.setdefault(agent, np.zeros(4, np.float32))
            seen[:] = self.t, np.sum(actions.get(agent, -1)), *self.rng.random(2)
            observations[agent] = seen
            if self.mixed and agent == "b":
                observations[agent] = {"seen": seen, "action_mask": np.int8([1, self.t % 2])}
            infos[agent] = {"t": self.t, "action_mask": self.rng.integers(2, size=3, dtype=np.int8)}
            if self.rng.random() < 0.3:
                infos[agent] |= {"said it": [agent], 7: {"deep": 0.5}}
        return observations, infos

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        over = self.t == self.length
        dead = {agent: self.rng.random() < self.churn for agent in self.agents}
        for agent in self.possible_agents:
            if agent not in dead and self.rng.random() < self.churn:
                dead[agent] = False
        self.agents = [agent for agent in dead if not (dead[agent] or over)]
        observations, infos = self.tell(dead, actions)
        rewards = {agent: 1 + self.rng.random() for agent in actions}
        self.obey(observations, rewards)
        return observations, rewards, dead, dict.fromkeys(dead, over), infos

    def obey(self, observations, rewards):
        if self.cue is None or not Path(self.cue).exists():
            return
        mishap = Path(self.cue).read_text()
        Path(self.cue).unlink()
        if mishap == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif mishap == "hang":
            time.sleep(600)
        elif mishap == "shape":
            observations["a"] = np.zeros(5)
        elif mishap == "reward":
            rewards["a"] = [1, 2]
        elif mishap == "stranger":
            self.agents.append("z")
            observations["z"] = observations["a"]

    def state(self):
        return np.array([self.t, sum(self.arrays[agent][2] for agent in self.agents)])

    def add(self, amount):
        self.level += amount
        return self.level


def zeros(space):
    if isinstance(space, spaces.Dict):
        return {key: zeros(inner) for key, inner in space.items()}
    return np.zeros(space.shape, space.dtype)


class PlainLoop:
    """One game. Gives (observation, reward, terminated, truncated, info) by agent."""

    def __init__(self, env, same_step):
        self.env, self.same_step = env, same_step

    def filler(self, agent):
        return [zeros(self.env.observation_space(agent)), 0.0, True, False, {"present": False}]

    def reset(self, **keywords):
        observations, infos = copy.deepcopy(self.env.reset(**keywords))
        rows = {agent: self.filler(agent) for agent in self.env.possible_agents}
        for agent in self.env.agents:
            rows[agent] = [observations[agent], 0.0, False, False, infos[agent] | {"present": True}]
        return rows

    def step(self, actions):
        if not self.env.agents:
            return self.reset()
        acted = list(self.env.agents)
        result = copy.deepcopy(self.env.step({agent: actions[agent] for agent in acted}))
        rows = {agent: self.filler(agent) for agent in self.env.possible_agents}
        for agent in acted + self.env.agents:
            rows[agent] = [part.get(agent, 0.0) for part in result]
            rows[agent][4]["present"] = True
        self.last_state = self.env.state()
        if not self.same_step:
            return rows
        going_on = list(self.env.agents)
        following = {agent: rows[agent] for agent in going_on} or self.reset()
        for agent, row in list(rows.items()):
            if agent not in acted or agent not in going_on:
                last = row if agent in acted else self.filler(agent)
                first = following.get(agent, self.filler(agent))
                finals = {"final_obs": last[0], "final_info": last[4]}
                rows[agent] = [first[0], *last[1:4], first[4] | finals]
        return rows
