"""DQN's arithmetic, and what reaches it from replay."""

import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mpsampler import train
from mpsampler.data.replay.buffer import Transitions
from tests.train.doubles import Chain, Counter, Relay, Spaces, flat_weights

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize(
    "config",
    [{}, {"double_q": False, "dueling": False}, {"prioritized_replay": True, "hiddens": [32]}],
)
@pytest.mark.slow
def test_dqn_finds_the_true_values_of_legal_actions(make, config):
    config |= {
        "n_step": 1,
        "gamma": 0.5,
        "lr": 5e-3,
        "target_update_interval": 20,
        "updates_per_step": 0.5,
    }
    trainer = make("DQN", Chain, timesteps_per_iteration=512, **config)
    learner = trainer.train()["learner"]["default"]
    assert (learner["updates"], learner["epsilon"]) == (256, pytest.approx(1 - 0.98 * 0.0512))
    q = trainer.get_policy().network(torch.eye(3)).detach().numpy()
    assert [*q[0], *q[1, :2]] == pytest.approx([0.5, 1.5, 5.5, 0, 1], abs=0.1)


@pytest.mark.parametrize(("double_q", "value"), [(True, 10), (False, 20)])
def test_double_q_chooses_with_one_network_and_values_with_the_other(make, double_q, value):
    learner = make("DQN", Chain, double_q=double_q, dueling=False)._learners["default"]
    for network, q in (learner.network, [2, 1, 3]), (learner.target, [10, 20, 30]):
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(torch.tensor(q))
    following = {"action_mask": np.int8([[1, 1, 0]]), "place": np.array([1])}
    step = Transitions(None, None, np.ones(1), following, np.array([0.5]), None, None)
    assert learner.targets(step).item() == 1 + 0.5 * value


class Lottery(gymnasium.Env):
    """Pays 10 in one episode of ten, so that its value is 1."""

    observation_space, action_space, episode = spaces.Discrete(1), spaces.Discrete(1), 0

    def reset(self, **_):
        self.episode += 1
        return 0, {}

    def step(self, action):
        return 0, 10.0 * (self.episode % 10 == 0), True, False, {}


@pytest.mark.parametrize(
    ("config", "low", "high"),
    [
        ({"prioritized_replay": True, "prioritized_replay_beta": 0}, 1.7, 3),
        ({"prioritized_replay": True, "prioritized_replay_beta_schedule": [[0, 1]]}, 0.7, 1.3),
        ({"clip_rewards": True}, 0.05, 0.15),
        ({"clip_rewards": 4}, 0.3, 0.5),
    ],
)
@pytest.mark.slow
def test_what_is_learnt_follows_the_weights_and_rewards(make, config, low, high):
    schedule = [[0, 0.05], [400, 0.002]]
    config |= {"lr_schedule": schedule, "updates_per_step": 0.5, "model": {"hidden_sizes": []}}
    trainer = make(
        "DQN", Lottery, timesteps_per_iteration=480, rollout_fragment_length=10, **config
    )
    trainer.train()
    assert low < trainer.get_policy().network(torch.ones(1, 1)).item() < high


@pytest.mark.parametrize("overlap_sampling", [False, True])
def test_replay_is_always_seen_at_the_filters_present_scale(make, overlap_sampling):
    # The first batch has one episode, so later episode numbers lie far outside its statistics.
    trainer = make(
        "DQN",
        Counter,
        env_config={"lengths": (9,)},
        num_envs_per_worker=1,
        n_step=1,
        observation_filter="MeanStdFilter",
        overlap_sampling=overlap_sampling,
    )
    trainer.train()
    learner, seen = trainer._learners["default"], []
    raw = np.float32([[step // 9, step % 9, 9] for step in range(96)])
    np.testing.assert_allclose(learner.replay.transitions().observations, raw, atol=1e-5)
    learner.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    learner.q_values(learner.replay.transitions())
    expected = (raw - raw.mean(0)) / (raw.std(0) + 1e-8)
    np.testing.assert_allclose(seen[0], expected, atol=1e-4)


def test_filtered_pixels_are_bytes_again_in_replay(make):
    space = spaces.Dict(image=spaces.Box(0, 255, (3, 3), np.uint8), kind=spaces.Discrete(3))
    config = {"env_config": {"observations": space}, "learning_starts": 999}
    plain, filtered = (
        make("DQN", Spaces, observation_filter=name, **config)
        for name in ("NoFilter", "MeanStdFilter")
    )
    plain.train(), filtered.train()
    first, second = (
        t._learners["default"].replay.transitions().observations for t in (plain, filtered)
    )
    np.testing.assert_equal(second, first)
    assert second["image"].dtype == np.uint8


@pytest.mark.parametrize("prioritized_replay", [False, True])
def test_checkpoint_may_hold_the_replay(make, prioritized_replay, caplog):
    config = {"prioritized_replay": prioritized_replay, "buffer_size": 50}
    trainer, restored = (
        make("DQN", store_buffer_in_checkpoints=True, **config),
        make("DQN", **config),
    )
    trainer.train()
    restored.restore(trainer.save("with"))
    first, second = (t._learners["default"].replay for t in (trainer, restored))
    second.rng, first.rng = np.random.default_rng(0), np.random.default_rng(0)
    np.testing.assert_equal(tuple(second.sample(99, 3)), tuple(first.sample(99, 3)))
    assert len(second) == 50
    restored.restore(restored.save("without"))
    assert len(restored._learners["default"].replay) == 0
    for changes, kept in ({"gamma": 0.5, "n_step": 1}, 50), ({"clip_rewards": True}, 0):
        other = make("DQN", **config, **changes)
        other.restore("with")
        assert len(other._learners["default"].replay) == kept
        assert ("replay is dropped" in caplog.text) == (not kept)


def test_the_n_step_transitions_of_an_old_checkpoint_come_back_as_they_were(make):
    """The sample has what version 0.1's replay gave for all of its rows, and its state."""
    expected, state = pickle.loads((SAMPLES / "dqn_replay_v1.pkl").read_bytes())
    learner = make("DQN", gamma=0.5, prioritized_replay=True)._learners["default"]
    settings = {"gamma": 0.5, "n_step": 3, "clip_rewards": False}
    old = {"replays": {"settings": settings, "transitions": state}}
    learner.set_state(learner.get_state() | old)
    found = learner.replay.transitions(3, 0.5)._asdict()
    np.testing.assert_equal({name: found[name] for name in expected}, expected)
    assert set(expected["discounts"]) == {0, 0.125, 0.25, 0.5}
    assert (learner.replay.state_dict()["priorities"][0] == state["priorities"]).all()


def test_a_buffer_that_cannot_fit_is_named(make):
    with pytest.raises(ValueError, match="'buffer_size' is too large"):
        make("DQN", buffer_size=10**14)


def test_learning_may_start_at_once(make):
    trainer = make("DQN", learning_starts=0, rollout_fragment_length=1, timesteps_per_iteration=16)
    before = flat_weights(trainer)
    assert trainer.train()["learner"]["default"]["updates"] == 4
    assert (flat_weights(trainer) != before).any()


def test_each_policy_may_have_its_own_discount(make):
    multiagent = {"policies": {"a": {"config": {"gamma": 0.5}}, "b": None}}
    trainer = make("DQN", Relay, gamma=0.25, n_step=1, learning_starts=999, multiagent=multiagent)
    trainer.train()
    discounts = {
        key: own.draw(np.random.default_rng(0)).discounts.max()
        for key, own in trainer._learners.items()
    }
    assert discounts == {"a": 0.5, "b": 0.25}


@pytest.mark.parametrize("factor", [1, 2**17])
@pytest.mark.slow
def test_large_rewards_are_learnt_and_reported_in_the_envs_units(make, factor):
    def env():
        return gymnasium.wrappers.TransformReward(Chain(), lambda reward: reward * factor)

    trainer = make("DQN", env, gamma=0.5, n_step=1, target_update_interval=10)
    for _ in range(20):
        trainer.train()
    policy = train.load_agent(make("DQN", env).save("other"), allow_pickle=True).policy
    policy.set_state(train.load_agent(trainer.save("out"), allow_pickle=True).policy.get_state())
    action, _, info = policy.compute_single_action({"place": 0, "action_mask": np.ones(3)})
    assert (action, info["value"] / factor) == (2, pytest.approx(5.5, abs=0.3))
