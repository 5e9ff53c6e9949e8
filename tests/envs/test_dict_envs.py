"""Multi-agent envs in RLlib's style."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.envs.resolver import make_env
from tests.doubles import contents, zero_policy

CLOCK = spaces.Box(0, 99, (1,), np.float64)


class Together(mps.MultiAgentEnv):
    """Each agent observes the time. "a" terminates at 2, and "b" is truncated with all at 4."""

    observation_space, action_space, bonus = CLOCK, spaces.Discrete(3), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return {"a": [0], "b": [0]}, {"a": {"first": 1}}

    def step(self, actions):
        assert list(actions) == (["a", "b"] if self.t < 2 else ["b"])
        self.t += 1
        rewards = dict.fromkeys(actions, self.t + self.bonus)
        terminated = {"a": self.t >= 2, "__all__": False}
        infos = {"__common__": {"t": self.t}}
        return {"a": [self.t], "b": [self.t]}, rewards, terminated, {"__all__": self.t == 4}, infos


class ByAgent(Together):
    observation_space = spaces.Dict(a=CLOCK, b=CLOCK)
    action_space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(3))


class NoBaseClass(gym.Env):
    observation_spaces = {"a": CLOCK, "b": CLOCK}  # noqa: RUF012
    action_space, bonus, step = spaces.Discrete(3), 0, Together.step

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": [0], "b": [0]}, {}


def steps_of(batch):
    return {
        entry.agent_ids[0]: (
            entry.observations[:, 0].tolist(),
            entry.rewards.tolist(),
            entry.last_observations.item(),
            mps.StepType(entry.step_types[-1]).name,
        )
        for entry in batch["default"].split()
    }


@pytest.mark.parametrize("env", [Together, ByAgent, NoBaseClass, Together()])
def test_agents_that_act_together(make_local, env):
    batch = make_local(zero_policy, env, n_workers=1).obtain_episodes(1)
    assert steps_of(batch) == {
        "a": ([0, 1], [1, 2], 2, "TERMINAL"),
        "b": ([0, 1, 2, 3], [1, 2, 3, 4], 4, "TIMEOUT"),
    }
    assert batch["default"].env_infos["t"].tolist() == [1, 2, 1, 2, 3, 4]
    assert (batch.env_steps, batch.idle_rewards) == (4, [{}])
    assert make_env(env).possible_agents == ["a", "b"]


def test_fragments_updates_and_processes(make_local, make_processes):
    class Raise(mps.EnvUpdate):
        def __call__(self, env):
            env.bonus = 10
            return env

    options = {"n_envs": 2, "worker_class": mps.FragmentWorker}
    samplers = [make(zero_policy, Together, **options) for make in (make_local, make_processes)]
    local, remote = (sampler.obtain_samples(0, 12, None, Raise()) for sampler in samplers)
    assert contents(local["default"]) == contents(remote["default"])
    assert local.lengths.tolist() == [3] * 4 and set(local["default"].rewards) == {11, 12, 13}
    assert samplers[0].call("t") == [3] * 4


class OldInTurns:
    """The older form. "a" moves at 0 and 2, "b" at 1; nobody at 3; each step pays both 1."""

    observation_space, action_space = CLOCK, spaces.Discrete(3)

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.t = 0
        return {"a": [0]}

    def step(self, actions):
        assert list(actions) == [["a"], ["b"], ["a"], []][self.t]
        self.t += 1
        observations = {1: {"b": [1]}, 2: {"a": [2]}, 3: {}, 4: {"a": [4]}}[self.t]
        rewards = {"a": 1, "b": 1, "onlooker": 2}
        return observations, rewards, {"__all__": self.t == 4}, {}


def test_the_older_form_with_agents_that_take_turns(make_local):
    sampler = make_local(zero_policy, OldInTurns, n_workers=1, worker_class=mps.FragmentWorker)
    batch = sampler.obtain_samples(0, 1)
    assert steps_of(batch) == {"a": ([0, 2], [2, 2], 4, "TERMINAL"), "b": ([1], [3], 1, "TERMINAL")}
    assert batch.idle_rewards == [{"onlooker": 8}]
    early = batch["default"].episode_infos_by_episode["reward_before_first_action"]
    assert early.sum() == 1 and sampler.call("seeded") != [0]


def test_a_length_limit_completes_the_step_of_an_agent_that_waits(make_local):
    batch = make_local(zero_policy, OldInTurns, n_workers=1, max_episode_length=1)
    assert steps_of(batch.obtain_episodes(1)) == {"a": ([0], [1], 0, "TIMEOUT")}


def test_a_single_agent_env_around_such_an_env_stays_one(make_local):
    class Joint(gym.Env):
        observation_space, action_space = ByAgent.observation_space, ByAgent.action_space

        def reset(self, *, seed=None, options=None):
            self.game = Together()
            return self.game.reset()[0], {}

        def step(self, action):
            observations, rewards, done, _, _ = self.game.step(dict(action))
            return observations, sum(rewards.values()), done["a"] or done["__all__"], False, {}

    sampler = make_local(lambda obs: {"a": [0], "b": [0]}, Joint, n_workers=1)
    assert sampler.obtain_episodes(1).rewards.tolist() == [2, 4]


def test_a_missing_space_is_named(make_local):
    with pytest.raises(mps.WorkerError, match="no gymnasium action space for the agent 'a'"):
        make_local(zero_policy, type("Bare", (Together,), {"action_space": None}))


def test_an_agent_that_waits_unannounced_is_not_cut_off(make_local):
    class Skips(Together):
        def step(self, actions):
            self.t += 1
            return {"b": [self.t]}, {"a": 1}, {"__all__": self.t == 3}, {}, {}

    options = {"n_workers": 1, "worker_class": mps.FragmentWorker}
    with pytest.raises(mps.WorkerError, match=r"'a' is waiting.*turn_based = True"):
        make_local(zero_policy, Skips, **options).obtain_samples(0, 2)
    Skips.turn_based = True
    sampler = make_local(zero_policy, Skips, **options)
    assert steps_of(sampler.obtain_samples(0, 2))["a"] == ([0], [3], 0, "TERMINAL")
    assert sampler.call(lambda env: type(env).__name__) == ["Skips"]


def scripted(*steps):
    """An env with "a" and "b" that observe the time. A step is (observers, rewards, ended)."""

    class Scripted(Together):
        def step(self, actions):
            observers, rewards, ended = steps[self.t]
            self.t += 1
            terminated = {**dict.fromkeys(ended, True), "__all__": self.t == len(steps)}
            return {agent: [self.t] for agent in observers}, rewards, terminated, {}, {}

    return Scripted


def test_an_agent_that_comes_back_has_its_own_last_observation(make_local):
    env = scripted(("ab", {}, "a"), ("ab", {}, ""), ("ab", {}, "a"), ("b", {}, ""))
    own = make_local(zero_policy, env).obtain_episodes(1)["default"]
    assert own.last_observations[own.agent_ids == "a", 0].tolist() == [1, 3]


@pytest.mark.parametrize("limit", [None, 2])
def test_rewards_that_belong_to_no_step_add_up(make_local, limit):
    env = scripted(("abc", {"c": 1}, "ac"), ("b", {"a": 4, "c": 2, "d": 8}, ""), ("b", {}, ""))
    batch = make_local(zero_policy, env, max_episode_length=limit).obtain_episodes(1)
    assert batch.idle_rewards == [{"a": 4, "c": 3, "d": 8}]


def test_rewards_that_belong_to_no_step_add_up_over_rollouts(make_local):
    class Own(mps.FragmentWorker):
        def rollout(self):
            return super().rollout()

    env = scripted(("abc", {"c": 1}, "c"), ("ab", {"c": 2}, ""))
    batch = make_local(zero_policy, env, n_workers=1, worker_class=Own).obtain_samples(0, 2)
    assert batch.idle_rewards == [{"c": 3}]


def test_an_agent_that_sits_out_a_step_has_no_time_major_layout(make_local):
    env = scripted(("b", {}, ""), ("ab", {}, ""), ("ab", {}, ""), ("ab", {}, ""))
    batch = make_local(zero_policy, env, n_workers=1).obtain_episodes(1)
    with pytest.raises(ValueError, match="took turns"):
        batch.time_major()
