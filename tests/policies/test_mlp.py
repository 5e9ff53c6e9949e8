"""The numpy policy against torch's distributions."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import MLPPolicy
from mpsampler.networks.actions import ActionCoder


def test_categorical_frequencies_and_log_probabilities():
    policy = MLPPolicy(spaces.Discrete(2, start=5), spaces.Discrete(3, start=-1), hidden_sizes=())
    probabilities = np.array([0.2, 0.3, 0.5])
    policy.set_param_values({"w0": np.log([[1, 1, 1], probabilities]), "b0": np.ones(3)})
    actions, infos = policy.get_actions(np.full(20_000, 6))
    np.testing.assert_allclose(np.bincount(actions + 1) / 20_000, probabilities, atol=0.015)
    np.testing.assert_allclose(infos["log_prob"], np.log(probabilities)[actions + 1], atol=1e-6)
    with pytest.raises(ValueError, match="shapes"):
        policy.set_param_values({"w0": np.zeros((3, 2)), "b0": np.ones(3)})


def test_gaussian_log_probabilities():
    policy = MLPPolicy(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)), hidden_sizes=[4])
    params = {name: values + 0.3 for name, values in policy.get_param_values().items()}
    policy.set_param_values(params)
    observations = np.random.default_rng(0).normal(size=(5, 3))
    actions, infos = policy.get_actions(observations)
    mean = np.tanh(observations @ params["w0"] + params["b0"]) @ params["w1"] + params["b1"]
    normal = torch.distributions.Normal(torch.tensor(mean), np.exp(0.3))
    np.testing.assert_allclose(
        infos["log_prob"], normal.log_prob(torch.tensor(actions)).sum(1), atol=1e-5
    )


@pytest.mark.parametrize("action_space", [spaces.Discrete(2), spaces.Box(-1, 1, (2,))])
def test_nan_is_an_error(action_space):
    policy = MLPPolicy(spaces.Box(-1, 1, (2,)), action_space)
    with pytest.raises(ValueError, match="NaN"):
        policy.get_actions(np.float32([[0, 0], [0.5, np.nan]]))


@pytest.mark.parametrize("action_space", [spaces.Discrete(5, start=2), spaces.Box(-1, 1, (2, 3))])
def test_it_draws_what_the_networks_coder_draws(action_space):
    policy = MLPPolicy(spaces.Discrete(4), action_space, hidden_sizes=())
    rng = np.random.default_rng(1)
    shapes = {name: values.shape for name, values in policy.get_param_values().items()}
    params = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    policy.set_param_values(params)
    coder, outputs = ActionCoder(action_space, scaled=False), params["w0"] + params["b0"]
    log_std = params.get("log_std", 0.0)
    choices = coder.choose(outputs, None, copy.deepcopy(policy._rng), np.exp(log_std))
    actions, infos = policy.get_actions(np.arange(4))
    np.testing.assert_array_equal(actions, coder.assemble(choices))
    expected = coder.log_probs(outputs, None, choices, log_std)
    np.testing.assert_allclose(infos["log_prob"], expected, atol=1e-4)
