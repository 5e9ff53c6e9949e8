"""Envs for comparing vector envs, and a comparison that misses no dtype."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SPACES = {
    "box": spaces.Box(-1, 1, (2, 3), np.float32),
    "discrete": spaces.Discrete(5, start=-2),
    "nested": spaces.Dict(
        b=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiDiscrete([2, 4])]),
        a=spaces.Box(0, 255, (2,), np.uint8),
    ),
    "text": spaces.Dict(words=spaces.Text(5), size=spaces.Discrete(3)),
    "ragged": spaces.Tuple(
        [
            spaces.Sequence(spaces.Discrete(3)),
            spaces.Graph(spaces.Box(0, 1, (1,)), spaces.Discrete(2)),
            spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        ]
    ),
}


class Echo(gym.Env):
    """Draws everything from its seed, and reports what it was given, with its type."""

    metadata = {"render_modes": ["ansi"]}  # noqa: RUF012
    render_mode = "ansi"

    def __init__(self, space):
        self.observation_space = copy.deepcopy(space)
        self.action_space = copy.deepcopy(space)
        self.level, self.steps = 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {"options": repr(options), "level": self.level}

    def step(self, action):
        self.steps += 1
        draw = self.np_random.random
        info = {"action": repr(action), "x": np.float32(draw()), "count": self.steps}
        if draw() < 0.4:
            info["rare"] = {"flag": np.True_, "array": draw(2), "deeper": {"n": self.level}}
        if draw() < 0.3:
            info |= {"list": [1, "a"], "none": None, "hit": True}
        return self.observe(), draw(), draw() < 0.2, np.bool_(draw() < 0.2), info

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def add(self, a, b=0):
        return self.steps + a + b

    def render(self):
        return f"step {self.steps}"


def assert_same(ours, theirs, where="result"):
    assert type(ours) is type(theirs), where
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, np.ndarray) and not ours.dtype.hasobject:
        np.testing.assert_array_equal(ours, theirs, where, strict=True)
    elif isinstance(ours, tuple | list | np.ndarray):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert ours == theirs, where
