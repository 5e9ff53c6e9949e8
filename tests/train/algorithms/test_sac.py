"""SAC's arithmetic, its settings, and that it learns."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from mpsampler import train
from mpsampler.data.replay.buffer import Transitions
from mpsampler.networks.distributions import squashed_gaussian
from mpsampler.rollout import run_rollout
from tests.train.doubles import Aim, Spaces, flat_weights

SMALL = {
    "model": {"hidden_sizes": [16]},
    "learning_starts": 16,
    "minibatch_size": 16,
    "timesteps_per_iteration": 24,
    "buffer_size": 1000,
}


def test_the_squashed_density_is_torchs_and_stays_finite_at_the_bounds():
    means, log_std, noise = torch.randn(
        3, 50, 2, generator=torch.Generator().manual_seed(0)
    ).double()
    actions, log_probs = squashed_gaussian(means, log_std / 3, noise)
    oracle = TransformedDistribution(Normal(means, (log_std / 3).exp()), TanhTransform())
    torch.testing.assert_close(log_probs, oracle.log_prob(actions).sum(1))
    assert squashed_gaussian(100 * means, log_std, noise)[1].isfinite().all()


def test_a_target_has_the_lower_value_and_the_entropy_unless_the_episode_terminated(make):
    learner = make("SAC", Aim, initial_alpha=0.5, **SMALL)._learners["default"]
    for layer, value in zip((head[-1] for head in learner.targets.heads), (7, 3), strict=True):
        layer.weight.data.zero_(), layer.bias.data.fill_(value)
    following = np.zeros((2, 1), np.float32)  # where the actor gives a standard normal
    steps = Transitions(None, None, np.ones(2), following, np.array([0.9, 0]), None, None)
    expected = [1 + 0.9 * (3 + 0.5 * np.log(2 * np.pi) / 2), 1]
    assert learner.q_targets(steps, torch.zeros(2, 1)).tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_it_finds_the_best_action_in_the_envs_units_at_the_entropy_asked_for(make):
    def env():
        return gymnasium.wrappers.RescaleAction(Aim(), np.float32(10), np.float32(30))

    config = {"lr": 0.02, "minibatch_size": 64, "target_entropy": -0.5, "initial_alpha": 0.1}
    trainer = make("SAC", env, **SMALL | config | {"timesteps_per_iteration": 200})
    result = [trainer.train() for _ in range(2)][-1]["learner"]["default"]
    found = [trainer.compute_action(np.float32([goal]))[0] for goal in (-0.8, 0, 0.8)]
    assert found == pytest.approx([24, 20, 16], abs=1)
    assert result["entropy"] == pytest.approx(-0.5, abs=0.2) and result["updates"] == 392
    assert trainer.get_state()["optimisers"]["default"]["steps"] == 392 / 2  # the actor's


def test_rllibs_keys_take_effect(make):
    rates = {"actor_learning_rate": 0, "critic_learning_rate": 0.01, "entropy_learning_rate": 0}
    config = {
        "Q_model": {"fcnet_hiddens": [5], "fcnet_activation": "tanh"},
        "policy_model": {"fcnet_hiddens": [7, 6]},
        **{"twin_q": False, "tau": 1, "initial_alpha": 0.25, "optimization": rates},
        **{"train_batch_size": 4, "target_network_update_freq": 0, "normalize_actions": True},
        **{"learning_starts": 8, "timesteps_per_iteration": 16, "prioritized_replay": True},
        "exploration_config": {"type": "StochasticSampling"},
    }
    trainer = make("SAC", Aim, **config)
    learner, before = trainer._learners["default"], flat_weights(trainer)
    [critic] = learner.critics.heads
    first = critic[0].weight.clone()
    assert trainer.train()["learner"]["default"]["alpha"] == pytest.approx(0.25)
    assert (first.shape, type(critic[1])) == ((5, 2), torch.nn.Tanh)
    assert [layer.out_features for layer in learner.network.body[1][::2]] == [7, 6]
    assert (flat_weights(trainer) == before).all() and not torch.equal(critic[0].weight, first)
    torch.testing.assert_close(learner.targets.state_dict(), learner.critics.state_dict())
    assert len(set(learner.replay.state_dict()["priorities"][0])) > 4


@pytest.mark.parametrize("device", ["cpu", "cpu:0"])
def test_a_checkpoint_and_an_export_hold_all_of_it(make, device):
    config = SMALL | {"observation_filter": "MeanStdFilter", "store_buffer_in_checkpoints": True}
    trainer = make("SAC", "Pendulum-v1", device=device, **config)
    trainer.train()
    restored = make("SAC", "Pendulum-v1", seed=1, **config)
    restored.restore(trainer.save("out"))
    np.testing.assert_equal(restored.get_state(), trainer.get_state())
    assert restored.train()["learner"]["default"]["replay_size"] == 48
    observations, agent = np.float32([[1, 0, 3], [0, -1, -2]]), train.load_agent("out")
    expected = [trainer.compute_action(row) for row in observations]
    acted = agent.policy.get_actions(agent.observation_filter(observations))[0]
    exported = torch.export.load(trainer.export_model("model")).module()(torch.tensor(observations))
    np.testing.assert_allclose([acted, exported], [expected] * 2, atol=1e-5)
    assert -2000 < run_rollout("out", episodes=1, backend="local").mean_return < 0
    with pytest.raises(ValueError, match="does not fit"):
        make("SAC", "Pendulum-v1", twin_q=False, **config).restore("out")


def test_images_are_convolved_for_the_actor_and_for_the_critics(make):
    pixels = {
        "observations": spaces.Box(0, 255, (16, 16, 3), np.uint8),
        "actions": spaces.Box(0, 1),
    }
    trainer = make("SAC", Spaces, env_config=pixels, **SMALL)
    learner = trainer._learners["default"]
    first = next(learner.network.body.parameters()).clone()
    trainer.train()
    actor, critic = (next(own.body.parameters()) for own in (learner.network, learner.critics))
    assert first.ndim == 4 and len({x.sum().item() for x in (first, actor, critic)}) == 3


@pytest.mark.parametrize("actions", [spaces.Discrete(2), spaces.Box(0, np.inf)])
def test_other_actions_are_refused(make, actions):
    with pytest.raises(ValueError, match="SAC needs Box actions with finite bounds"):
        make("SAC", Spaces, env_config={"observations": spaces.Discrete(2), "actions": actions})


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
def test_the_defaults_learn_pendulum(seed):
    config = {"seed": seed, "metrics_smoothing_episodes": 10}
    with train.SACTrainer(config, "Pendulum-v1") as trainer:
        assert any(trainer.train()["episode_reward_mean"] > -200 for _ in range(20))
