"""Recurrent policies, and looking inside policies and envs."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import mpsampler as mps
from mpsampler.integrations.torch import RecurrentPolicy, mask_activations, record_activations
from tests import games
from tests.doubles import zero_policy


class Head(nn.Linear):
    def forward(self, features):
        outputs = super().forward(features)
        return Normal(outputs, 1) if self.out_features == 1 else Categorical(logits=outputs)


def recurrent(kind="lstm", inputs=4, actions=2):
    torch.manual_seed(0)
    if kind == "lstm":
        space = gym.spaces.Discrete(actions)
        return RecurrentPolicy(
            nn.LSTM(inputs + actions + 1, 8, 2), Head(8, actions), feed_back=space
        )
    return RecurrentPolicy(nn.GRU(5, 8, batch_first=True), Head(8, 1), nn.Linear(3, 5))


def stepwise_log_probs(policy, entry):
    """An episode from its start, one step at a time, with none of the wrapper's own code."""
    state, feedback, result = None, torch.zeros(3), []
    for observation, action, reward in zip(
        entry.observations, entry.actions, entry.rewards, strict=True
    ):
        output, state = policy.rnn(torch.cat([torch.tensor(observation), feedback])[None], state)
        result.append(policy.head(output[0]).log_prob(torch.tensor(action)).item())
        feedback = torch.tensor([action == 0, action == 1, reward], dtype=torch.float32)
    return result


def check_replays(policy, sampler, steps, pick=lambda batch: batch):
    for _ in range(4):
        with torch.no_grad():
            for parameter in policy.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        batch = pick(sampler.obtain_samples(0, steps, policy.state_dict()))
        replayed = policy.log_probs(batch)
        assert replayed.requires_grad
        np.testing.assert_allclose(replayed.detach(), batch.agent_infos["log_prob"], atol=1e-4)
        carried = batch.initial_states["h"].any(axis=(1, 2))
        assert (carried == (batch.start_steps > 0)).all()
    return batch


@pytest.mark.parametrize(
    ("kind", "env"),
    [
        ("lstm", "CartPole-v1"),
        ("gru", "Pendulum-v1"),
        ("lstm", lambda: gym.make_vec("CartPole-v1", 3)),
    ],
    ids=["lstm", "gru", "vector env"],
)
def test_replay_reproduces_the_log_probabilities(make_local, layout, kind, env):
    policy = recurrent(kind)
    check_replays(policy, make_local(policy, env, **layout), 100)


@pytest.mark.parametrize("feed_back", [None, gym.spaces.Discrete(2)])
def test_values_replay_and_last_values_are_those_that_the_next_step_reports(make_local, feed_back):
    torch.manual_seed(0)
    rnn = nn.GRU(7 if feed_back else 4, 8, 2)
    policy = RecurrentPolicy(rnn, Head(8, 2), feed_back=feed_back, value_head=nn.Linear(8, 1))
    sampler = make_local(policy, "CartPole-v1", n_envs=3, worker_class=mps.FragmentWorker)
    _, batch, following = (sampler.obtain_samples(0, 90) for _ in range(3))
    values, log_probs, entropies = policy.evaluate(batch)
    for found in values, policy.values(batch):
        np.testing.assert_allclose(found.detach(), batch.agent_infos["value"], atol=1e-5)
    np.testing.assert_allclose(log_probs.detach(), batch.agent_infos["log_prob"], atol=1e-5)
    torch.testing.assert_close(entropies, policy.replay(batch).entropy())
    goes_on = np.isin(batch.episode_ids, following.episode_ids)
    reported = following.padded().agent_infos["value"][following.start_steps > 0, 0]
    assert 0 < goes_on.sum() < len(goes_on)
    np.testing.assert_allclose(policy.last_values(batch).detach()[goes_on], reported, atol=1e-5)


def test_recurrent_policy_names_nan_and_a_missing_value_head(make_local):
    policy = recurrent()
    with pytest.raises(TypeError, match="no value_head"):
        policy.values(make_local(policy, "CartPole-v1").obtain_episodes(1))
    policy.reset()
    with pytest.raises(ValueError, match="returned NaN"):
        policy.get_actions(np.float32([[0, np.nan, 0, 0]]))


def test_replay_of_fragments_on_every_sampler(make_any):
    policy = recurrent()
    sampler = make_any(
        policy, "CartPole-v1", n_workers=1, n_envs=4, worker_class=mps.FragmentWorker
    )
    batch = check_replays(policy, sampler, 100)
    assert batch.start_steps.any() and not batch.start_steps.all()
    for entry in batch.split():
        np.testing.assert_allclose(
            policy.log_probs(entry).detach(), entry.agent_infos["log_prob"], atol=1e-4
        )
        if entry.start_steps[0] == 0:
            np.testing.assert_allclose(
                stepwise_log_probs(policy, entry), entry.agent_infos["log_prob"], atol=1e-4
            )


@pytest.mark.parametrize("env", [games.simple_spread, games.spread_in_turns])
def test_replay_for_agents(make_local, env):
    policy = recurrent(inputs=18, actions=5)
    sampler = make_local(policy, env, n_envs=2, worker_class=mps.FragmentWorker)
    check_replays(policy, sampler, 20, lambda batch: batch["default"])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))


class OneAtATime:
    def __init__(self):
        self.net = network()

    def get_action(self, observation):
        return self.net(torch.tensor(observation)[None])[0], {}


@pytest.mark.parametrize(("policy", "prefix"), [(network(), ""), (OneAtATime(), "net.")])
def test_recorded_and_masked_activations(make_local, policy, prefix):
    net, keep = network(), torch.tensor([1, 0, 1, 0])
    masked = mask_activations(policy, {f"{prefix}1": keep})
    agent = record_activations(masked, [f"{prefix}0", f"{prefix}1"])
    sampler = make_local(agent, "Pendulum-v1", n_envs=2, max_episode_length=9)
    if not prefix:
        nn.init.normal_(net[0].weight)
    batch = sampler.obtain_samples(0, 30, None if prefix else net.state_dict())
    with torch.no_grad():
        first = net[0](torch.tensor(batch.observations))
        assert (first < 0).any()
        for name, expected in ("0", first), ("1", first.relu() * keep):
            np.testing.assert_allclose(
                batch.agent_infos[f"activations/{prefix}{name}"], expected, atol=1e-5
            )
        np.testing.assert_allclose(batch.actions, net[2](first.relu() * keep), atol=1e-5)


def test_looking_inside_a_recurrent_policy(make_processes):
    keep = np.arange(8) < 3
    agent = mask_activations(record_activations(recurrent(), ["rnn"]), {"rnn": keep})
    sampler = make_processes(
        agent, "CartPole-v1", n_workers=1, n_envs=2, worker_class=mps.FragmentWorker
    )
    first, second = (sampler.obtain_samples(0, 6, None) for _ in range(2))
    outputs = first.time_major().agent_infos["activations/rnn"]
    assert outputs[..., keep].all() and not outputs[..., ~keep].any()
    assert (second.initial_states["h"][:, -1] == outputs[-1]).all()


def test_wrong_layers_and_masks_are_named(make_local):
    with pytest.raises(ValueError, match=r"no layer 'net.7'. It has \['net', 'net.0'"):
        record_activations(OneAtATime(), ["net.7"])
    with pytest.raises(ValueError, match="only 0 and 1"):
        mask_activations(network(), {"0": [1, 3]})
    with pytest.raises(mps.WorkerError, match=r"has shape \(1,\), but the layer's units"):
        make_local(mask_activations(network(), {"0": [0]}), "Pendulum-v1").obtain_samples(0, 1)
    shared = nn.Tanh()
    twice = record_activations(nn.Sequential(nn.Linear(3, 1), shared, shared), ["1"])
    with pytest.raises(mps.WorkerError, match="ran 2 times"):
        make_local(twice, "Pendulum-v1").obtain_samples(0, 1)


def test_frames_and_states_show_each_steps_observation(make_sampler):
    recording = {"record_frames": True, "record_state": lambda env: env.unwrapped.state}
    sampler = make_sampler(
        zero_policy, "CartPole-v1", max_episode_length=3, worker_args=recording, n_workers=1
    )
    batch = sampler.obtain_samples(0, 6, None)
    assert (batch.env_infos["state"].astype(np.float32) == batch.observations).all()
    env = gym.make("CartPole-v1", render_mode="rgb_array").unwrapped
    for env.state, frame in zip(batch.env_infos["state"], batch.env_infos["frame"], strict=True):
        assert (env.render() == frame).all()


def test_recording_in_a_game_and_its_mistakes(make_local):
    recording = {"record_state": lambda env: copy.copy(env.unwrapped.board.squares)}
    own = make_local(games.Legal(9), games.tictactoe, worker_args=recording).obtain_episodes(3)[
        "default"
    ]
    assert ((own.env_infos["state"] == 0) == own.observations["action_mask"]).all()
    sampler = make_local(
        zero_policy, lambda: gym.make("CartPole-v1"), worker_args={"record_frames": True}
    )
    with pytest.raises(mps.WorkerError, match='render_mode="rgb_array"'):
        sampler.obtain_samples(0, 1)


def test_recurrent_policy_obeys_action_masks(make_local):
    policy = recurrent(inputs=27, actions=9)
    sampler = make_local(policy, games.tictactoe, n_envs=2)
    own = check_replays(policy, sampler, 50, lambda batch: batch["default"])
    assert own.observations["action_mask"][np.arange(len(own.actions)), own.actions].all()


def test_mask_silences_the_channels_of_an_unbatched_convolution():
    class Convolves:
        conv = nn.Conv1d(1, 2, 1)

        def get_action(self, observation):
            return self.conv(torch.ones(1, 2)), {}

    output, _ = mask_activations(Convolves(), {"conv": [0, 1]}).get_action(None)
    assert (output != 0).tolist() == [[False, False], [True, True]]


def test_frames_count_towards_max_batch_bytes(make_local):
    options = {"worker_args": {"record_frames": True}, "worker_class": mps.FragmentWorker}
    sampler = make_local(
        zero_policy, "CartPole-v1", n_workers=1, max_batch_bytes=3 * 10**6, **options
    )
    with pytest.raises(mps.WorkerError, match="max_batch_bytes"):
        sampler.obtain_samples(0, 10)


@pytest.mark.parametrize(("kind", "env"), [("lstm", "CartPole-v1"), ("gru", "Pendulum-v1")])
def test_bfloat16_acts_records_and_replays(make_local, kind, env):
    policy = recurrent(kind).bfloat16()
    agent = record_activations(policy, ["rnn"])
    sampler = make_local(agent, env, n_envs=2, worker_class=mps.FragmentWorker)
    batch = [sampler.obtain_samples(0, 20, policy.state_dict()) for _ in range(2)][1]
    assert batch.initial_states["h"].any() and batch.agent_infos["activations/rnn"].any()
    replayed = policy.log_probs(batch).detach().float()
    np.testing.assert_allclose(replayed, batch.agent_infos["log_prob"], atol=0.03)
