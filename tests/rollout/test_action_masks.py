import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from mpsampler.data.nest import take
from mpsampler.errors import SamplerError
from mpsampler.rollout import load_episodes


class Masked(gym.Env):
    """Shows one mask in the given place, and tells in its info which action it was given."""

    def __init__(self, space, mask, place, key="action_mask"):
        self.action_space, self.mask, self.place, self.key = space, mask, place, key
        self.observation_space = spaces.Discrete(1)
        if place == "observation":
            self.observation_space = spaces.Dict({key: spaces.Box(0, 9, np.shape(mask), int)})
        if place == "method":
            self.action_masks = lambda: mask

    def show(self):
        seen = {self.key: np.array(self.mask)} if self.place == "observation" else 0
        return seen, {self.key: self.mask} if self.place == "info" else {}

    def reset(self, *, seed=None, options=None):
        return self.show()

    def step(self, action):
        seen, info = self.show()
        return seen, 0.0, False, False, {**info, "got": spaces.flatten(self.action_space, action)}


def actions_taken(roll, *arguments):
    roll(env=lambda: Masked(*arguments), steps=40, out="store", save_info=True, overwrite=True)
    batch, space = load_episodes("store"), arguments[0]
    stored = [spaces.flatten(space, take(batch.actions, t)) for t in range(40)]
    np.testing.assert_array_equal(stored, batch.env_infos["got"])
    assert batch.env_infos.keys() <= {"got", "action_mask", "legal_actions", "legal_moves"}
    return np.array(stored)


PAIR = spaces.Discrete(2), spaces.Discrete(3)


@pytest.mark.parametrize("place", ["observation", "info", "method"])
@pytest.mark.parametrize(
    "space", [spaces.Discrete(5, start=-1), spaces.MultiDiscrete([2, 3]), spaces.Tuple(PAIR)]
)
def test_every_legal_action_and_no_other_is_taken(roll, place, space):
    mask = [False, True, True, False, True]
    assert actions_taken(roll, space, mask, place).any(axis=0).tolist() == mask


@pytest.mark.parametrize(
    ("space", "mask", "key"),
    [
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), "action_mask"),
        (spaces.Dict(a=PAIR[0], b=PAIR[1]), {"a": [0, 1], "b": [1, 0, 1]}, "action_mask"),
        (spaces.Discrete(5), [1, 2, 4], "legal_actions"),
        (spaces.Discrete(5, start=1), [2, 3, 5], "legal_moves"),
    ],
)
def test_nested_masks_and_lists_of_actions(roll, space, mask, key):
    assert actions_taken(roll, space, mask, "info", key).any(axis=0).tolist() == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("mask", [[0, 1, 2], [1, 0, 0, 1, 1, 1]])
def test_both_spellings_of_a_binary_mask(roll, mask):
    taken = actions_taken(roll, spaces.MultiBinary(3), mask, "method")
    assert {tuple(row) for row in taken} == {(0, 1, 0), (0, 1, 1)}


def test_taxi_follows_its_changing_mask(roll):
    roll(env="Taxi-v4", episodes=2, out="store", backend="multiprocessing", workers=1)
    batch, taxi = load_episodes("store"), gym.make("Taxi-v4").unwrapped
    for state, action, following in zip(
        batch.observations, batch.actions, batch.next_observations, strict=True
    ):
        assert taxi.action_mask(state)[action]
        assert taxi.P[state][action][0][1] == following


def test_mask_that_does_not_fit_is_named(roll):
    with pytest.raises(SamplerError, match="mask with size 2 does not fit the action space"):
        roll(env=lambda: Masked(spaces.Discrete(3), [1, 0], "info"), steps=1)
