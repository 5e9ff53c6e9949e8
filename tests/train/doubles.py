"""Small envs whose right answers are known."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces

QUICK = {
    "PPO": {"rollout_fragment_length": 16, "num_envs_per_worker": 2, "num_epochs": 2},
    "DQN": {"timesteps_per_iteration": 96, "learning_starts": 16, "rollout_fragment_length": 8},
    "ES": {"population_size": 4, "horizon": 30},
}


def comparable(result):
    """A result without its timings, as text, in which NaN equals NaN."""
    timings = "timers", "time_total_s", "time_this_iter_s"
    return repr({key: value for key, value in result.items() if key not in timings})


def flat_weights(trainer):
    return np.hstack([w.ravel() for own in trainer.get_weights().values() for w in own.values()])


class Counter(gymnasium.Env):
    """Observes (episode, step, length), pays the step's number, and ends either way in turn."""

    observation_space = spaces.Box(0, 1e6, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, lengths=(1, 2, 7, 4, 9)):
        self.lengths, self.episode = lengths, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        self.length = self.lengths[self.episode % len(self.lengths)]
        return np.float32([self.episode, 0, self.length]), {}

    def step(self, action):
        self.t += 1
        over, even = self.t == self.length, self.episode % 2 == 0
        observation = np.float32([self.episode, self.t, self.length])
        return observation, float(self.t), over and even, over and not even, {}


class Spaces(gymnasium.Env):
    """Random observations of any space. It insists on legal actions."""

    def __init__(self, config):
        self.observation_space = config["observations"]
        self.action_space = config.get("actions", spaces.Discrete(3, start=-1))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        return self.observation_space.sample(), float(np.sum(action)), self.t == 5, False, {}


class Chain(gymnasium.Env):
    """Two steps. Action 2 pays 5 in the first and is illegal in the second; action 1 pays 1."""

    observation_space = spaces.Dict(
        {"action_mask": spaces.MultiBinary(3), "place": spaces.Discrete(3)}
    )
    action_space = spaces.Discrete(3)

    @staticmethod
    def sight(t):
        return {"action_mask": np.int8([[1, 1, 1], [1, 1, 0], [0, 0, 0]][t]), "place": t}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.sight(0), {}

    def step(self, action):
        assert self.sight(self.t)["action_mask"][action]
        self.t += 1
        return self.sight(self.t), (0.0, 1.0, 5.0)[action], self.t == 2, False, {}


class Duel(pettingzoo.AECEnv):
    """Agents "a" and "b" move once each, and "c" never. Each move pays them 1, 5 and 50."""

    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, value) for value in (0.0, 0.0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0.0
        self.rewards = {"a": 1.0, "b": 5.0, "c": 50.0}
        self.terminations = dict.fromkeys(self.agents, agent == "b")
        self.agent_selection = "b" if agent == "a" else "a"
        self._accumulate_rewards()


class Relay(pettingzoo.ParallelEnv):
    """Agent "a" earns 1 for three steps and leaves as "b" joins, who earns 10 for two."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1 if agent == "a" else 2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def tell(self, agents):
        sights = {a: np.full(self.observation_space(a).shape, self.t, np.float32) for a in agents}
        return sights, {agent: {"action_mask": np.int8([0, 1])} for agent in agents}

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a"]
        return self.tell(self.agents)

    def step(self, actions):
        assert set(actions.values()) == {1}
        self.t += 1
        self.agents = ["a"] if self.t < 3 else ["b"] if self.t < 5 else []
        told = {*actions, *self.agents}
        observations, infos = self.tell(told)
        rewards = {agent: 1.0 if agent == "a" else 10.0 for agent in actions}
        return observations, rewards, {a: a not in self.agents for a in told}, {}, infos


class Aim(gymnasium.Env):
    """One step, in which the best action is minus half of the observation."""

    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.goal, {}

    def step(self, action):
        assert action in self.action_space
        return self.goal, -abs(action + self.goal / 2).item(), True, False, {}
