"""Evolution strategies."""

import numpy as np
import pytest
import torch

from mpsampler.train.algorithms.adam import Adam
from mpsampler.train.algorithms.es import centred_ranks
from tests.train.doubles import Aim


def test_ties_share_a_rank():
    ranks = centred_ranks(np.array([9, 1, np.nan, 9, 5, 0]))
    np.testing.assert_array_equal(ranks, [0.375, -0.25, np.nan, 0.375, 0, -0.5])


def test_es_credits_each_perturbation_with_its_own_episodes(make):
    trainer = make(
        "ES",
        Aim,
        backend="local",
        num_workers=3,
        num_envs_per_worker=8,
        population_size=16,
        model={"hidden_sizes": []},
    )
    assert [trainer.train()["episodes_this_iter"] for _ in range(30)] == [16 * 8] * 30
    assert trainer.get_weights()["default"]["w0"].item() == pytest.approx(-0.5, abs=0.12)


def test_adam_agrees_with_torch():
    ours, theirs = np.zeros(5, np.float32), torch.zeros(5)
    adam, oracle = Adam(5), torch.optim.Adam([theirs], 0.01, foreach=False)
    for gradient in np.random.default_rng(0).standard_normal((50, 5), np.float32):
        adam.step(ours, gradient, 0.01)
        theirs.grad = torch.tensor(gradient)
        oracle.step()
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
