import numpy as np
import pytest
import torch

from mpsampler.train import load_agent
from tests.train.doubles import Counter


def test_the_gradient_weighs_each_action_by_the_rewards_after_it(make):
    """With only a bias to learn, the gradient has a closed form."""
    config = {"rollout_fragment_length": 20, "gamma": 0.5, "model": {"hidden_sizes": []}}
    trainer = make("PG", Counter, **config)
    weights = trainer.get_weights()
    weights["default"]["head.weight"][:] = 0
    weights["default"]["head.bias"][:] = np.log([0.25, 0.75])
    trainer.set_weights(weights)
    batch, learner = trainer.sample()["default"], trainer._learners["default"]
    with learner.learning(0):
        learner.learn(batch)

    def rewards(episode, length):
        """Counter pays the step's number, and truncates its odd episodes."""
        return [*range(1, length + 1), *[(length + 1) / 2] * 60 * (episode % 2)]

    steps = batch.observations.astype(int)
    returns = np.array([np.polyval(rewards(e, n)[t:][::-1], 0.5) for e, t, n in steps])
    advantages = (returns - returns.mean()) / returns.std()
    expected = -(advantages[:, None] * (np.eye(2)[batch.actions] - [0.25, 0.75])).mean(0)
    torch.testing.assert_close(learner.network.head.bias.grad, torch.tensor(expected).float())


@pytest.mark.slow
def test_it_learns_cartpole(make):
    trainer = make("PG", lr=0.02, rollout_fragment_length=200)
    while not (result := trainer.train())["episode_reward_mean"] >= 40:  # a random policy gets 22
        assert result["timesteps_total"] < 15_000


def test_it_reports_no_value_and_has_no_memory(make):
    policy = load_agent(make("PG").save("run")).policy
    assert policy.get_actions(np.zeros((1, 4)))[1] == {}
    with pytest.raises(ValueError, match="use_lstm"):
        make("PG", model={"use_lstm": True})
