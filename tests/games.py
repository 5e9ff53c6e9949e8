"""PettingZoo envs for the tests, and a plain loop to compare a sampler with."""

import copy

import numpy as np
import pettingzoo
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper
from pettingzoo.utils.conversions import parallel_to_aec

from mpsampler.data.nest import take


class ComeAndGo(pettingzoo.ParallelEnv):
    """Ants and bees join and die at random. Bees have other spaces, and a mask in their info.

    Each observes (its own step count, its last action, ...). There is no ``possible_agents``.
    """

    metadata, render_mode = {}, None

    def observation_space(self, agent):
        return spaces.Box(-99, 99, (3 if agent[0] == "ant" else 4,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent[0] == "ant" else 5)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t, self.agents, self.age, self.masks = 0, [("ant", 0), ("bee", 0)], {}, {}
        return self.tell(self.agents, {})

    def tell(self, agents, actions):
        observations, infos = {}, {}
        for agent in agents:
            self.age[agent] = self.age.get(agent, -1) + 1
            observations[agent] = self.rng.normal(size=self.observation_space(agent).shape)
            observations[agent][:2] = self.age[agent], actions.get(agent, -1)
            infos[agent] = {"t": self.t}
            if agent[0] == "bee":
                self.masks[agent] = infos[agent]["action_mask"] = np.int8(
                    [1, *self.rng.integers(2, size=4)]
                )
        return observations, infos

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.masks[a][action] for a, action in actions.items() if a[0] == "bee")
        self.t += 1
        over = self.t == 12
        dead = {agent: self.rng.random() < 0.15 for agent in self.agents}
        if not over and self.rng.random() < 0.4:
            dead[("ant", "bee")[self.rng.integers(2)], self.t] = False
        self.agents = [agent for agent in dead if not (dead[agent] or over)]
        observations, infos = self.tell(dead, actions)
        rewards = {agent: self.rng.random() for agent in actions}
        return observations, rewards, dead, dict.fromkeys(dead, over), infos


def simple_spread():
    import mpe2  # noqa: F401

    return pettingzoo.make("parallel", "mpe/simple_spread-v4", max_cycles=7)


def spread_in_turns():
    return parallel_to_aec(simple_spread())


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


def keeping_seeds(make):
    def factory():
        env = make()

        class Keeps(BaseWrapper if hasattr(env, "agent_iter") else BaseParallelWrapper):
            def reset(self, seed=None, options=None):
                self.seeds = [*vars(self).get("seeds", []), seed]
                return self.env.reset(seed=seed)

        return Keeps(env)

    return factory


class Legal:
    """Chooses at random among the legal actions, and reports the size of its batch."""

    def __init__(self, n_actions, value=0):
        self.n_actions, self.value, self.rng = n_actions, value, np.random.default_rng(0)

    def set_param_values(self, params):
        self.value = params["value"]

    def get_actions(self, observations):
        if isinstance(observations, dict):
            masks = observations["action_mask"]
        else:
            masks = np.ones((len(observations), self.n_actions))
        n = len(masks)
        actions = (self.rng.random(masks.shape) + masks).argmax(axis=1)
        return actions, {"rows": np.full(n, n), "value": np.full(n, self.value)}


def recorded_steps(batches):
    """{(worker, env): {episode: {agent: [step, ...]}}}, with fragments joined."""
    places = {}
    for entry in (e for batch in batches for own in batch.values() for e in own.split()):
        episodes = places.setdefault((entry.worker_ids[0], entry.env_ids[0]), {})
        steps = episodes.setdefault(entry.episode_ids[0], {}).setdefault(entry.agent_ids[0], [])
        assert entry.start_steps[0] == len(steps)
        nests = entry.observations, entry.actions, entry.rewards, entry.next_observations
        steps += [
            take((*nests, entry.terminations, entry.truncations), t)
            for t in range(entry.lengths[0])
        ]
    return places


def replay(make, batches, seeds_by_env, limit=None):
    """Play the recorded actions in plain PettingZoo loops. Returns the env steps played."""
    played = 0
    places = recorded_steps(batches)
    for place, seeds in zip(sorted(places), filter(None, seeds_by_env), strict=True):
        env, episodes = make(), places[place]
        for episode, seed in zip(sorted(episodes), seeds, strict=True):
            play = play_turns if hasattr(env, "agent_iter") else play_parallel
            played += play(env, seed, episodes[episode], limit)
            assert not any(episodes[episode].values())
    return played


def seen(observation, info):
    observation = copy.deepcopy(observation)
    if "action_mask" in info:
        return {"observation": observation, "action_mask": info["action_mask"].copy()}
    return observation


def check(step, before, reward, after, terminated, truncated):
    assert data_equivalence(step[0], before, exact=True)
    assert data_equivalence(step[3], after, exact=True)
    assert (step[2], *step[4:]) == (reward, terminated, truncated and not terminated)


def play_parallel(env, seed, recorded, limit):
    observations, infos = env.reset(seed=seed)
    t = 0
    while env.agents and any(recorded.values()):
        steps = {agent: recorded[agent].pop(0) for agent in env.agents}
        before = {agent: seen(observations[agent], infos[agent]) for agent in steps}
        actions = {agent: step[1] for agent, step in steps.items()}
        observations, rewards, terminations, truncations, infos = env.step(actions)
        t += 1
        for agent, step in steps.items():
            after, truncated = (
                seen(observations[agent], infos[agent]),
                truncations[agent] or t == limit,
            )
            check(step, before[agent], rewards[agent], after, terminations[agent], truncated)
    return t


def play_turns(env, seed, recorded, limit):
    env.reset(seed=seed)
    waiting, earned, t = {}, {}, 0
    for agent in env.agent_iter():
        observation, _, terminated, truncated, info = env.last()
        if agent in waiting:
            check(
                *waiting.pop(agent), earned[agent], seen(observation, info), terminated, truncated
            )
        if terminated or truncated:
            env.step(None)
            continue
        if t == limit:
            break
        waiting[agent], earned[agent] = (recorded[agent].pop(0), seen(observation, info)), 0
        env.step(waiting[agent][0][1])
        t += 1
        for other, reward in env.rewards.items():
            earned[other] = earned.get(other, 0) + reward
        if t == limit and not any(env.terminations.values()):
            for other in list(waiting):
                check(*waiting.pop(other), earned[other], env.observe(other), False, True)
    assert not waiting
    return t
