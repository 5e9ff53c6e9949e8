"""What a client reports is what the trainer gets, in both modes of inference."""

import contextlib
import dataclasses
import enum
import http.client
import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from mpsampler import EpisodeBatch
from mpsampler.external import PolicyClient, RequestError, protocol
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
        client.log_action(episode, [0, 0], object())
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


@pytest.fixture
def outage(monkeypatch):
    """Within it, requests reach the server, but their replies are lost."""

    @contextlib.contextmanager
    def lose_replies():
        receive = http.client.HTTPConnection.getresponse

        def lose(connection):
            receive(connection)
            raise ConnectionResetError

        with monkeypatch.context() as patch, contextlib.suppress(ConnectionError):
            patch.setattr(http.client.HTTPConnection, "getresponse", lose)
            yield

    return lose_replies


def test_a_call_that_is_repeated_after_an_error_counts_once(serve, connect, mode, outage):
    trainer = serve()
    client = connect(trainer, mode, timeout=0)
    client.end_episode(client.start_episode(), [0, 0])

    def call(method, *arguments):
        with outage():
            return method("e", *arguments)
        return method("e", *arguments)

    call(client.start_episode)
    actions = []
    for t in range(70):
        actions.append(call(client.get_action, [0, t]))
        call(client.log_returns, 1)
    call(client.log_action, [0, 70], 2)
    call(client.end_episode, [0, 71])
    batch = trainer.take()
    assert batch.observations[:, 1].tolist() == list(range(71))
    assert batch.actions.tolist() == [*actions, 2]
    assert trainer.result["episode_reward_mean"] == 70


def test_no_step_spans_what_a_simulator_did_without_its_server(serve, connect, mode, outage):
    trainer = serve()
    client = connect(trainer, mode, timeout=0)
    episode = client.start_episode()
    for t in range(70):
        with outage() if t in (64, 65) else contextlib.nullcontext():
            client.get_action(episode, [0, t])
            client.log_returns(episode, t)
    client.end_episode(episode, [0, 70])
    batch = trainer.take()
    assert batch.rewards.tolist() == batch.observations[:, 1].tolist()
    assert batch.rewards.tolist() in ([*range(n), *range(66, 70)] for n in (63, 64))
    assert (batch.next_observations[:, 1] == batch.rewards + 1).all()
    assert trainer.result["episodes_total"] == 0


def test_the_horizon_keeps_its_place_through_restarts(serve, connect, mode):
    trainer = serve({"horizon": 10})
    client = connect(trainer, mode)
    episode, t = client.start_episode(), 0
    for end in 25, 40, 65:
        if t:
            trainer.stop()
            trainer = serve({"horizon": 10}, port=trainer.server.port)
        client.log_returns(episode, 0.5)
        for step in range(t, end):
            client.log_action(episode, [0, step], 0)
            client.log_returns(episode, 1)
        batch = trainer.take()
        cuts = batch.next_observations[batch.truncations, 1].tolist()
        assert cuts == [n for n in range(t + 1, end) if n % 10 == 0]
        assert batch.rewards[0] == (1 if t else 1.5), "a reward for a lost step goes to no other"
        t = end


def test_any_ordinary_info_arrives(serve, connect, mode):
    side, place = enum.Enum("Side", "SHORT LONG"), dataclasses.make_dataclass("Place", ["x"])
    sent = {
        "side": side.LONG,
        np.int64(3): {side.SHORT: place(np.float32(0.5)), (1, 2): {7}},
        "file": Path("a"),
        "_file": False,
        "names": np.array(["a", "b"]),
        "array": np.arange(2),
    }
    trainer = serve()
    client = connect(trainer, mode)
    episode = client.start_episode()
    client.get_action(episode, [0, 0])
    client.log_returns(episode, 1, sent)
    client.end_episode(episode, [0, 0])
    assert {key: own.tolist()[0] for key, own in trainer.take().env_infos.items()} == {
        "side": 2,
        "3": {"1": {"x": 0.5}, "(1, 2)": [7]},
        "file": "a",
        "info/_file": False,
        "names": ["a", "b"],
        "array": [0, 1],
    }


def test_a_silent_server_gets_no_longer_than_the_timeout(monkeypatch):
    monkeypatch.setattr(protocol, "HOLD_SECONDS", -0.9)
    waits, receive = [], http.client.HTTPConnection.getresponse

    def note(connection):
        waits.append(connection.sock.gettimeout())
        return receive(connection)

    monkeypatch.setattr(http.client.HTTPConnection, "getresponse", note)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = PolicyClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        with pytest.raises(ConnectionError, match="has not answered"):
            client.start_episode()
    assert 0 < sum(waits) < 0.31


def test_the_callers_own_timeout_is_let_through():
    def ring(number, frame):
        raise TimeoutError("the caller's")

    def interrupt():
        with silent.accept()[0] as accepted:
            accepted.recv(1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            while accepted.recv(1000):
                pass

    before = signal.signal(signal.SIGUSR1, ring)
    try:
        with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
            pool.submit(interrupt)
            with pytest.raises(TimeoutError, match="the caller's"):
                PolicyClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout=1).start_episode()
    finally:
        signal.signal(signal.SIGUSR1, before)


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
    with pytest.raises(ConnectionError, match=r"timeout of 0\.05 seconds"):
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
