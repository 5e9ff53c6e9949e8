"""A short run of each algorithm."""

import pytest

from mpsampler import train


@pytest.mark.parametrize(
    ("run", "config", "iterations", "reward"),
    [
        ("PPO", {"lr": 1e-3, "rollout_fragment_length": 128, "minibatch_size": 128}, 12, 200),
        ("DQN", {"epsilon_timesteps": 3000}, 12, 150),
        ("ES", {"seed": 2}, 12, 200),
    ],
)
@pytest.mark.slow
def test_learns_cartpole(run, config, iterations, reward):
    config = {"seed": 0, "evaluation_interval": 1, "evaluation_num_episodes": 4, **config}
    with train.get_trainer_class(run)(config, "CartPole-v1") as trainer:
        results = (trainer.train() for _ in range(iterations))
        # The training mean must rise too, as a lucky greedy policy balances the pole untrained.
        assert any(
            r["evaluation"]["episode_reward_mean"] >= reward and r["episode_reward_mean"] >= 70
            for r in results
        )
