"""PPO's arithmetic against other ways to get it, and what it must be able to learn."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import train
from mpsampler.train.algorithms.ppo import clipped_surrogate_loss, clipped_value_loss
from tests.train.doubles import Aim, Counter, flat_weights

FAST = {"rollout_fragment_length": 128, "num_epochs": 4, "lr": 3e-3}


class FarAim(Aim):
    """``Aim`` with its actions moved to lie between 1000 and 3000."""

    action_space = spaces.Box(1000, 3000, (1,))

    def step(self, action):
        assert action in self.action_space
        return self.goal, -abs(action - 2000 + 500 * self.goal).item(), True, False, {}


@pytest.mark.slow
def test_learns_continuous_actions_far_from_zero(make):
    trainer = make("PPO", FarAim, **FAST)
    for _ in range(15):
        trainer.train()
    actions = [trainer.compute_action([goal]).item() for goal in (-0.8, 0.0, 0.8)]
    assert actions == pytest.approx([2400, 2000, 1600], abs=150)


class Panel(gymnasium.Env):
    """One step, which pays for each part of the action that is right."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Tuple(
        [
            spaces.MultiDiscrete([2, 4], start=[5, -1]),
            spaces.Box(0, 10, (1,)),
            spaces.Dict(switches=spaces.MultiBinary(2)),
        ]
    )

    def reset(self, **_):
        return 0, {}

    def step(self, action):
        assert action in self.action_space
        right = np.sum(action[0] == [6, 1]) + np.sum(action[2]["switches"] == [1, 0])
        return 0, right - action[1].item() / 3, True, False, {}


@pytest.mark.slow
def test_learns_every_part_of_a_nested_action(make):
    trainer = make("PPO", Panel, **FAST)
    for _ in range(8):
        trainer.train()
    choices, number, rest = trainer.compute_action(0)
    assert (choices.tolist(), rest["switches"].tolist()) == ([6, 1], [1, 0])
    assert number < 1


def scaled_cartpole(factor):
    return lambda: gymnasium.wrappers.TransformReward(
        gymnasium.make("CartPole-v1"), lambda reward: reward * factor
    )


def test_the_size_of_rewards_changes_nothing_but_what_is_reported(make):
    plain, rich = (make("PPO", scaled_cartpole(factor)) for factor in (1, 2**20))
    for _ in range(3):
        first, second = plain.train(), rich.train()
    assert (flat_weights(plain) == flat_weights(rich)).all()
    assert second["episode_reward_mean"] == 2**20 * second["episode_len_mean"]
    assert first["episode_len_mean"] == second["episode_len_mean"]
    agents = [train.load_agent(trainer.save("out"), allow_pickle=True) for trainer in (plain, rich)]
    values = [agent.policy.compute_single_action(np.ones(4))[2]["value"] for agent in agents]
    assert values[1] == pytest.approx(2**20 * values[0])


def test_reward_scale_follows_episodes_across_fragments(make):
    trainer = make("PPO", Counter, rollout_fragment_length=5, gamma=0.5)
    for _ in range(9):
        scale = trainer.train()["learner"]["default"]["reward_scale"]
    lengths = [1, 2, 7, 4, 9] * 2
    sums = [sum(0.5 ** (t - k) * (k + 1) for k in range(t + 1)) for n in lengths for t in range(n)]
    assert scale == pytest.approx(np.std(sums[:45]))


def test_the_critics_gradient_does_not_shrink_the_actors(make):
    heads = []
    for vf_loss_coeff in 0.5, 1e6:
        trainer = make("PPO", vf_loss_coeff=vf_loss_coeff)
        trainer.train()
        heads.append(trainer.get_weights()["default"]["head.weight"])
    assert (heads[0] == heads[1]).all()


def test_losses():
    ratio, advantages = torch.tensor([1.5, 0.5, 0.5, 1.5]), torch.tensor([3.0, 3, 1, 1])
    expected = -(1.2 + 0.5 - 0.8 - 1.5) / 4 * 0.75**0.5
    assert clipped_surrogate_loss(ratio, advantages, 0.2).item() == pytest.approx(expected)
    ratio = torch.linspace(0.5, 1.5, 40, requires_grad=True)
    signs = (-1.0) ** torch.arange(40) * (39 / 40) ** 0.5
    paper = -torch.min(ratio * signs, ratio.clamp(0.8, 1.2) * signs).mean()
    losses = clipped_surrogate_loss(ratio, signs, 0.2), paper
    torch.testing.assert_close(*(torch.autograd.grad(loss, ratio) for loss in losses))
    steps = {"old_values": torch.zeros(3), "targets": torch.full((3,), 4.0)}
    values = torch.tensor([3.0, 0.5, -2])
    assert clipped_value_loss(values, steps, None).item() == pytest.approx((1 + 12.25 + 36) / 3)
    assert clipped_value_loss(values, steps, 1).item() == pytest.approx((9 + 12.25 + 36) / 3)


def test_schedules_are_followed(make):
    trainer = make(
        "PPO",
        lr_schedule=[[0, 0.01], [64, 0]],
        clip_param_schedule=[[32, 0.3], [96, 0.1]],
        entropy_coeff_schedule=[[0, 0], [128, 4]],
    )
    rows = []
    for _ in range(3):
        before = flat_weights(trainer)
        learner = trainer.train()["learner"]["default"]
        rows += [learner[key] for key in ("lr", "clip_param", "entropy_coeff")]
        assert (flat_weights(trainer) != before).any() == (learner["lr"] > 0)
    assert rows == pytest.approx([0.01, 0.3, 0, 0.005, 0.3, 1, 0, 0.2, 2])


@pytest.mark.parametrize("points", [[], [0, 1], [[5, 1], [5, 2]], [[0, -1]], [[0, 1, 2]], "linear"])
def test_bad_schedule_is_refused(make, points):
    with pytest.raises(ValueError, match=r"'lr_schedule' must be a list of \[timestep, value\]"):
        make("PPO", lr_schedule=points)


@pytest.mark.parametrize(("target_kl", "updates"), [(None, 6), (1e3, 6), (1e-6, 1)])
def test_target_kl_ends_the_updates(make, target_kl, updates):
    trainer = make("PPO", num_epochs=6, lr=0.01, target_kl=target_kl)
    assert trainer.train()["learner"]["default"]["updates"] == updates


def test_kl_coeff_holds_the_policy_near_the_old_one(make):
    def divergence(kl_coeff):
        trainer = make("PPO", num_epochs=30, lr=1e-3, clip_param=10, kl_coeff=kl_coeff)
        return trainer.train()["learner"]["default"]["kl"]

    assert divergence(30) < divergence(0) / 10


@pytest.mark.parametrize(("kl_target", "factor"), [(1e-12, 1.5), (10, 0.5)])
def test_kl_coeff_adapts_and_is_restored(make, kl_target, factor):
    first, second = (make("PPO", kl_coeff=0.2, kl_target=kl_target) for _ in range(2))
    results = [first.train(), first.train()]
    second.restore(first.save("out"))
    weights = [result["learner"]["default"]["kl_coeff"] for result in (*results, second.train())]
    assert weights == pytest.approx([0.2, 0.2 * factor, 0.2 * factor**2])


def test_the_first_batch_is_filtered_like_the_rest(make):
    observations = make("PPO", Counter, observation_filter="MeanStdFilter").sample()
    observations = observations["default"].observations
    np.testing.assert_allclose([observations.mean(0), observations.std(0) - 1], 0, atol=1e-5)


def test_probabilities_that_came_with_a_batch_are_the_old_ones(make, make_local):
    trainer, actor = make("PPO"), make("PPO", seed=1).get_policy()
    actor.reports_log_prob = True
    actor.network.head.weight.data.zero_()
    actor.network.head.bias.data.copy_(torch.tensor([0.2, 0.8]).log())
    batch = make_local(actor, "CartPole-v1").obtain_episodes(3)
    steps = trainer._learners["default"].prepare(batch)
    np.testing.assert_allclose(
        steps["old_log_probs"].exp(), np.take([0.2, 0.8], batch.actions), 1e-5
    )
