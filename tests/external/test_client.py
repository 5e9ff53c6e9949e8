"""What a client reports is what the trainer gets, in both modes of inference."""

import http.client
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gymnasium import spaces

from mpsampler import EpisodeBatch
from mpsampler.external import PolicyClient, RequestError
from tests.external.doubles import count
from tests.failures.helpers import run_python


def prefer(trainer, action):
    """Give the trainer weights with which it always takes that action."""
    weights = trainer.get_weights()
    weights["default"]["b2"][:] = 100 * (np.arange(3) == action)
    trainer.set_weights(weights)


def test_interleaved_episodes_arrive_as_they_were_played(serve, connect, mode):
    trainer = serve()
    client = connect(trainer, mode)
    first, second = client.start_episode("named"), client.start_episode()
    assert first == "named"
    client.log_returns(first, 0.25)
    a = client.get_action(first, [1, 0])
    b = client.get_action(second, np.float32([2, 0]))
    client.log_returns(first, 1, {"lives": 3})
    client.log_returns(first, np.float32(2))
    client.log_action(first, [1, 1], 2)
    client.log_returns(second, -5)
    client.end_episode(first, [1, 2])
    client.end_episode(second, [2, 1], truncated=True)

    batch = trainer.take()
    assert type(a) is int
    assert batch.observations.tolist() == [[1, 0], [1, 1], [2, 0]]
    assert batch.last_observations.tolist() == [[1, 2], [2, 1]]
    assert batch.actions.tolist() == [a, 2, b]
    assert batch.rewards.tolist() == [3.25, 0, -5]
    assert batch.terminations.tolist() == [False, True, False]
    assert batch.truncations.tolist() == [False, False, True]
    assert batch.agent_infos["policy_version"].tolist() == [0, -1, 0]
    assert batch.env_infos["lives"][batch.env_infos["_lives"]].tolist() == [3]
    assert trainer.result["episode_reward_mean"] == (3.25 - 5) / 2


def test_every_step_carries_the_version_that_acted(serve, connect, mode):
    trainer = serve()
    client = connect(trainer, mode, update_interval=None)
    episode = client.start_episode()
    for action in 2, 0, 1:
        prefer(trainer, action)
        client.update_policy_weights()
        assert [client.get_action(episode, [0, t]) for t in range(2)] == [action] * 2
    client.end_episode(episode, [0, 0])
    batch = trainer.take()
    assert batch.agent_infos["policy_version"].tolist() == [1, 1, 2, 2, 3, 3]
    assert batch.policy_versions.tolist() == [1, 2, 3]
    assert batch.start_steps.tolist() == [0, 2, 4]
    assert trainer.result["episode_len_mean"] == 6


@pytest.mark.parametrize(("interval", "action"), [(0, 1), (None, 0)])
def test_local_weights_follow_the_trainer_unless_told_not_to(serve, connect, interval, action):
    trainer = serve()
    prefer(trainer, 0)
    client = connect(trainer, "local", update_interval=interval)
    assert count(client, 0, 2) == [0, 0]
    prefer(trainer, 1)
    assert count(client, 0, 2) == [action] * 2


def test_an_episode_without_training_is_greedy_and_unseen(serve, connect, mode):
    trainer = serve({"observation_filter": "MeanStdFilter"})
    client = connect(trainer, mode, update_interval=0)
    count(client, 50, 9)
    assert trainer.take().observations[:, 1].tolist() == list(range(9))
    episode = client.start_episode(training_enabled=False)
    for observation in np.random.default_rng(0).normal([50, 4], [0, 3], (30, 2)):
        assert client.get_action(episode, observation) == trainer.compute_action(observation)
    client.end_episode(episode, [0, 0])
    count(client, 50, 3)
    expected = (np.arange(3) - 4) / np.arange(9).std()
    np.testing.assert_allclose(trainer.take().observations[:, 1], expected, rtol=1e-6)


def test_nested_spaces_keep_their_values_and_dtypes(serve, connect, mode):
    observations = spaces.Dict(
        image=spaces.Box(0, 255, (3, 2, 1), np.uint8),
        rest=spaces.Tuple(
            [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5]), spaces.MultiBinary(2)]
        ),
        place=spaces.Box(np.array([-np.inf, 0]), np.array([1, np.inf]), dtype=np.float64),
        seed=0,
    )
    actions = spaces.Box(-2, 2, (2, 1))
    trainer = serve({"observation_space": observations, "action_space": actions})
    client = connect(trainer, mode)
    episode, sent = client.start_episode(), observations.sample()
    action = client.get_action(episode, sent)
    client.end_episode(episode, sent)
    batch = trainer.take()
    assert action in actions
    np.testing.assert_array_equal(batch.actions[0], action, strict=True)
    for key in "image", "place":
        np.testing.assert_array_equal(batch.observations[key][0], sent[key], strict=True)
    assert [own[0].tolist() for own in batch.observations["rest"]] == [
        own.tolist() for own in sent["rest"]
    ]


def test_a_refused_value_leaves_the_episode_usable(serve, connect, mode):
    trainer = serve()
    client = connect(trainer, mode)
    episode = client.start_episode()
    client.get_action(episode, [0, 0])
    with pytest.raises(RequestError, match=r"shape \(3,\)"):
        client.get_action(episode, [0, 0, 0])
    with pytest.raises(RequestError, match="reward holds NaN"):
        client.log_returns(episode, np.nan)
    with pytest.raises(TypeError, match="cannot be sent"):
        client.log_returns(episode, 7, {"thing": object()})
    client.log_returns(episode, 1)
    client.end_episode(episode, [0, 1])
    assert trainer.take().rewards.tolist() == [1]
    with pytest.raises(RequestError, match="unknown"):
        client.get_action(episode, [0, 0])


def test_a_lost_reply_counts_once(serve, connect, mode, monkeypatch):
    trainer = serve()
    receive, calls = http.client.HTTPConnection.getresponse, itertools.count()

    def lose_every_other(connection):
        response = receive(connection)
        if next(calls) % 2 == 0:
            raise ConnectionResetError
        return response

    monkeypatch.setattr(http.client.HTTPConnection, "getresponse", lose_every_other)
    actions = count(connect(trainer, mode), 1, 5)
    batch = trainer.take()
    assert batch.actions.tolist() == actions
    assert batch.rewards.tolist() == [0, 1, 2, 3, 4]


def test_an_open_episode_carries_on_after_a_restart(serve, connect, mode):
    old = serve()
    prefer(old, 0)
    client = connect(old, mode)
    episode = client.start_episode()
    client.get_action(episode, [1, 0])
    old.stop()
    with ThreadPoolExecutor() as pool:
        logged = pool.submit(client.log_action, episode, [1, 1], 2)
        time.sleep(0.05)
        new = serve(port=old.server.port)
        logged.result()
    client.end_episode(episode, [1, 2])
    assert new.take().observations.tolist() == [[1, 1]]
    assert new.result["episodes_total"] == 0, "a part of an episode has no return"
    assert set(count(client, 2, 30)) != {0}, "the old server's weights are gone"
    new.take()
    assert new.result["episodes_total"] == 1


def test_a_server_that_stays_away_is_an_error(serve, connect):
    trainer = serve()
    client = connect(trainer, timeout=0.05)
    trainer.stop()
    with pytest.raises(ConnectionError, match=r"has not answered for 0\.05 seconds"):
        client.start_episode()


def test_32_clients_past_a_small_queue_lose_no_step(serve, connect):
    trainer = serve({"rollout_fragment_length": 1}, max_queued_steps=7)
    with ThreadPoolExecutor(32) as pool:
        played = [pool.submit(count, connect(trainer), name, 10) for name in range(32)]
        batches = [trainer.take()]
        while trainer.result["timesteps_total"] < 320:
            batches.append(trainer.take())
    assert max(len(batch.rewards) for batch in batches) <= 7
    batch = EpisodeBatch.concatenate(*batches)
    found = np.column_stack([batch.observations, batch.rewards, batch.actions])
    expected = [[n, t, t, a] for n in range(32) for t, a in enumerate(played[n].result())]
    assert sorted(found.tolist()) == expected
    assert (batch.next_observations - batch.observations == [0, 1]).all()
    assert trainer.result["episodes_total"] == 32
    assert trainer.result["episode_reward_min"] == 45


def test_local_steps_are_sent_in_groups_that_fit_the_body(serve, connect):
    trainer = serve(max_body_bytes=1000)
    actions = count(connect(trainer, "local"), 0, 100)
    assert trainer.take().actions.tolist() == actions


def test_a_remote_client_imports_neither_torch_nor_the_server(serve):
    trainer = serve()
    script = f"""
import sys
sys.modules["torch"] = sys.modules["aiohttp"] = None
from mpsampler.external import PolicyClient
client = PolicyClient({trainer.server.url!r}, inference_mode="remote")
episode = client.start_episode()
client.get_action(episode, [3, 4])
client.end_episode(episode, [5, 6])
"""
    run_python("-c", script)
    assert trainer.take().observations.tolist() == [[3, 4]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "ftp://127.0.0.1"}, "address must be like"),
        ({"inference_mode": "near"}, "'remote' or 'local'"),
        ({"token": "a\r\nb"}, "ASCII"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        PolicyClient(**{"address": "http://127.0.0.1:9900", **arguments})
