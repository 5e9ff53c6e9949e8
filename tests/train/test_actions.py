"""Actions of every space, and their probabilities."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal

from mpsampler.data.nest import take
from mpsampler.networks.actions import ActionCoder, Choices
from mpsampler.networks.distributions import log_prob_and_entropy
from tests.train.doubles import Spaces

NESTED = spaces.Tuple(
    [
        spaces.Box(np.float32([10, -1]), np.float32([20, 3])),
        spaces.MultiDiscrete([2, 3], start=[4, -1]),
        spaces.Dict(bits=spaces.MultiBinary(1)),
    ]
)


@pytest.mark.parametrize(
    "space",
    [
        NESTED,
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 1]]),
        spaces.MultiBinary((2, 2)),
        spaces.Box(-2, 5, (2, 2), np.float64),
        spaces.Box(3, 3, ()),
    ],
)
def test_decoded_actions_are_in_their_space_and_encode_back(space):
    coder, rng = ActionCoder(space, scaled=True), np.random.default_rng(0)
    choices = coder.choose(np.zeros((50, coder.n_outputs), np.float32), None, rng)
    actions = coder.decode(choices)
    for row in range(50):
        action = take(actions, row)
        assert (np.asarray(action) if space.shape == () else action) in space
    again = coder.encode(actions)
    assert (again.indices == choices.indices).all()
    np.testing.assert_allclose(
        again.numbers, choices.numbers.clip(-1, 1) * (coder.scale > 0), atol=1e-6
    )


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (10, 20, [10, 15, 17.5, 20]),
        (-np.inf, np.inf, [-3, 0, 0.5, 3]),
        (-3e38, 3e38, [-3, 0, 0.5, 3]),
        (10, np.inf, [10, 11, 11.5, 14]),
        (-np.inf, -10, [-14, -11, -10.5, -10]),
    ],
)
def test_minus_one_and_one_stand_for_the_bounds(low, high, expected):
    coder = ActionCoder(spaces.Box(low, high, ()), scaled=True)
    choices = Choices(np.empty((4, 0), int), np.float32([[-3], [0], [0.5], [3]]))
    assert coder.decode(choices).tolist() == expected


def test_probabilities_are_those_of_torch_distributions_and_of_the_draws():
    coder, n = ActionCoder(NESTED, scaled=True), 5000
    log_std = torch.tensor([0.5, -1.0])
    row = torch.tensor([1.0, 0, 0.5, 9, -1, 0, 2, 0.3, -0.7])
    outputs, mask = row.expand(n, -1), np.tile(np.arange(7) != 3, (n, 1))
    std = log_std.exp()
    indices, numbers = coder.choose(outputs.numpy(), mask, np.random.default_rng(0), std.numpy())
    parts = [Categorical(logits=x) for x in (row[:2], torch.tensor([0.5, -np.inf, -1]), row[5:7])]
    for column, part in zip(indices.T, parts, strict=True):
        assert np.bincount(column) / n == pytest.approx(part.probs.numpy(), abs=0.02)
    np.testing.assert_allclose([numbers.mean(0), numbers.std(0)], [row[7:], std], atol=0.06)

    steps = {"mask": mask, "indices": indices, "numbers": numbers}
    steps = {name: torch.from_numpy(array) for name, array in steps.items()}
    normal = Normal(row[7:], std)
    log_probs = sum(part.log_prob(x) for part, x in zip(parts, steps["indices"].T, strict=True))
    log_probs += normal.log_prob(steps["numbers"]).sum(1)
    entropy = sum(part.entropy() for part in parts) + normal.entropy().sum()
    result = log_prob_and_entropy(coder, outputs, log_std, steps)
    torch.testing.assert_close(result, (log_probs, entropy))
    in_numpy = coder.log_probs(outputs.numpy(), mask, Choices(indices, numbers), log_std.numpy())
    np.testing.assert_allclose(in_numpy, log_probs, atol=1e-5)


@pytest.mark.parametrize("space", [spaces.Box(0, 3, (1,), int), spaces.Tuple([spaces.Text(3)])])
def test_other_spaces_are_refused(make, space):
    with pytest.raises(ValueError, match="Actions must be Discrete"):
        make("PPO", Spaces, env_config={"observations": spaces.Discrete(2), "actions": space})


def test_a_space_from_another_package_is_named():
    with pytest.raises(ValueError, match="not a gymnasium space"):
        ActionCoder(type("Discrete", (), {"n": 3})(), scaled=True)


class Dials(gymnasium.Env):
    """Only one action is legal, and the observation is whatever it was built with."""

    action_space = spaces.MultiDiscrete([3, 2])
    observation_space = spaces.Dict(
        seen=spaces.Box(0, 1, ()),
        action_mask=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(2)]),
    )

    def __init__(self, seen=0.0):
        mask = np.int8([0, 0, 1]), np.int8([1, 0])
        self.observation = {"seen": np.float32(seen), "action_mask": mask}

    def reset(self, **_):
        return self.observation, {}

    def step(self, action):
        return self.observation, float(list(action) == [2, 0]), True, False, {}


@pytest.mark.parametrize("observation_filter", ["NoFilter", "MeanStdFilter"])
@pytest.mark.parametrize("run", ["PPO", "ES"])
def test_a_mask_for_each_part_is_obeyed(make, run, observation_filter):
    trainer = make(run, Dials, observation_filter=observation_filter)
    assert trainer.train()["episode_reward_min"] == 1
    assert trainer.compute_action(Dials().observation).tolist() == [2, 0]


@pytest.mark.parametrize("run", ["PPO", "DQN", "APEX", "PG", "ES"])
def test_nan_among_the_observations_is_an_error(make, run):
    with pytest.raises(ValueError, match="returned NaN"):
        make(run).compute_action(np.float32([0, np.nan, 0, 0]), explore=True)
