"""Actions of every space, and their probabilities."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal

from mpsampler.data.nest import take
from mpsampler.train.actions import ActionCoder, Choices
from mpsampler.train.algorithms.actor_critic import log_prob_and_entropy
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
    coder, network, n = ActionCoder(NESTED, scaled=True), torch.nn.Module(), 5000
    network.log_std = torch.tensor([0.5, -1.0])
    row = torch.tensor([1.0, 0, 0.5, 9, -1, 0, 2, 0.3, -0.7])
    outputs, mask = row.expand(n, -1), np.tile(np.arange(7) != 3, (n, 1))
    std = network.log_std.exp()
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
    result = log_prob_and_entropy(coder, network, outputs, steps)
    torch.testing.assert_close(result, (log_probs, entropy))


@pytest.mark.parametrize("space", [spaces.Box(0, 3, (1,), int), spaces.Tuple([spaces.Text(3)])])
def test_other_spaces_are_refused(make, space):
    with pytest.raises(ValueError, match="Trainers need Discrete actions"):
        make("PPO", Spaces, env_config={"observations": spaces.Discrete(2), "actions": space})
