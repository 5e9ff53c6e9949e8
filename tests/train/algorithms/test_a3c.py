import numpy as np
import pytest
import torch

from mpsampler import LocalSampler
from mpsampler.store import EpisodeStore
from mpsampler.train.algorithms.a3c import A3CWorker
from tests.train.doubles import Counter

LOCAL = {"backend": "local", "num_envs_per_worker": 2, "timesteps_per_iteration": 100}


def test_a_workers_gradient_is_that_of_the_papers_loss(make):
    """With only biases that matter, the gradient has a closed form."""
    config = {"gamma": 0.5, "entropy_coeff": 0.1, "model": {"hidden_sizes": []}}
    trainer = make("A3C", Counter, **config)
    policy, chances, value = trainer.get_policy(), np.array([0.25, 0.75]), 2.0
    weights = {name: 0 * array for name, array in policy.get_weights().items()}
    given = {"head.bias": np.log(chances), "value_head.bias": [value], "reward_scale": 4.0}
    options = trainer._sampler_options()
    assert options["worker_class"] is A3CWorker
    with LocalSampler(policy, lambda: Counter([2, 9]), n_workers=1, **options) as sampler:
        batch = sampler.obtain_samples(0, 4, weights | given)
    flat = batch.episode_infos_by_episode["a3c_gradient"][0].flat
    sizes = {name: weight.numel() for name, weight in policy.network.named_parameters()}
    found = dict(zip(sizes, torch.tensor(flat).split(list(sizes.values())), strict=True))

    # Rewards 1 and 2 end the first episode. The second is cut after as many, and bootstraps.
    returns = np.array([1 + 0.5 * 2, 2, 1 + 0.5 * 2, 2]) / 4 + value * np.array([0, 0, 0.25, 0.5])
    advantages = returns - value
    scores = np.eye(2)[batch.actions] - chances
    of_entropy = -chances * (np.log(chances) - chances @ np.log(chances))
    expected = -(advantages[:, None] * scores).mean(0) - 0.1 * of_entropy
    np.testing.assert_allclose(found["head.bias"], expected, atol=1e-6)
    np.testing.assert_allclose(found["value_head.bias"], [-advantages.mean()], atol=1e-6)


def test_each_fragment_makes_one_update_and_its_gradient_is_not_stored(make):
    trainer = make("A3C", Counter, output="store", **LOCAL)
    result = trainer.train()
    trainer.stop()
    assert result["learner"]["default"]["updates"] == result["timesteps_total"] / 20 >= 5
    assert not any(batch.episode_infos_by_episode for batch in EpisodeStore("store").batches())


@pytest.mark.slow
def test_it_learns_cartpole_on_worker_processes(make):
    trainer = make("A3C", timesteps_per_iteration=2000)
    while not (result := trainer.train())["episode_reward_mean"] >= 40:  # a random policy gets 22
        assert result["timesteps_total"] < 40_000


def test_it_refuses_an_input(make):
    with pytest.raises(ValueError, match=r"A3C needs workers.*Use PPO"):
        make("A3C", input=lambda ioctx: None)
