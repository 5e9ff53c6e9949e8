"""The private names of other libraries that the core relies on. A rename must fail here."""

import pickle

import cloudpickle
import gymnasium as gym
import numpy as np

from mpsampler.ipc import pickling
from tests.games import tictactoe


def test_cloudpickle_fills_a_class_through_class_setstate():
    class Local:
        def method(self):
            pass

    method = Local.method
    assert b"_class_setstate" in cloudpickle.dumps(Local)
    assert pickling.load(pickling.dump(Local)) is Local and Local.method is method
    assert pickle.loads(cloudpickle.dumps(Local)).method is not method  # what is being avoided


def test_gymnasium_keeps_generators_under_np_random():
    for owner in gym.make("CartPole-v1").unwrapped, gym.spaces.Discrete(2):
        assert owner.np_random is vars(owner)["_np_random"]


def test_time_limit_keeps_its_limit_under_max_episode_steps():
    assert gym.wrappers.TimeLimit(gym.Env(), 7)._max_episode_steps == 7


def test_pettingzoo_keeps_the_rewards_of_last_under_cumulative_rewards():
    env = tictactoe()
    env.reset()
    for move in 0, 3, 1, 4, 2:
        env.step(move)
    assert env._cumulative_rewards[env.agent_selection] == env.last()[1] != 0


def test_numpy_asks_randbits_for_entropy_and_keeps_it_in_the_bit_generator(monkeypatch):
    monkeypatch.setattr(np.random.bit_generator, "randbits", lambda bits: 1234)
    assert np.random.RandomState()._bit_generator.seed_seq.entropy == 1234
