"""The protocol, as a client in another language meets it."""

import base64
import json
import os
import pickle
import re
import struct
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpsampler.external import PolicyClient, PolicyServerInput, RequestError, protocol
from mpsampler.external.connection import Connection
from tests.external.doubles import CARTPOLE, SPACES, Keeper, count, post, token_file
from tests.failures.helpers import ROOT


def binary(data, dtype="float32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "base64": base64.b64encode(data).decode()}


def step(**fields):
    return {"observation": [0, 0], "action": 0, "reward": 0, "policy_version": 0, **fields}


BAD_FIELDS = [
    ("get_action", {"observation": [1, 2, 3]}, r"shape \(3,\), but its space has \(2,\)"),
    ("get_action", {"observation": [1, [2]]}, "not an array"),
    ("get_action", {"observation": [1, float("nan")]}, "observation holds NaN"),
    ("get_action", {"observation": [1, 1e30]}, "must be finite and within"),
    ("get_action", {"observation": [1, None]}, "numbers of dtype float32"),
    ("get_action", {"observation": binary(b"abc")}, "does not fit"),
    ("get_action", {"observation": binary(b"12345678", "object", (1,))}, "dtype is 'object'"),
    ("get_action", {"obs": [1, 2]}, "no field 'obs'"),
    ("get_action", {}, "needs the field 'observation'"),
    ("get_action", {"observation": [1, 2], "episode_id": 7}, "episode_id must be a string"),
    ("log_action", {"observation": [1, 2], "action": 3}, r"outside Discrete\(3\)"),
    ("log_action", {"observation": [1, 2], "action": 0.5}, "action holds 0.5"),
    ("log_returns", {"reward": "1"}, "reward must be one number"),
    ("log_returns", {"reward": 10**400}, "reward must be one number"),
    ("log_returns", {"reward": float("inf")}, "reward holds inf"),
    ("log_returns", {"reward": 1, "info": []}, "info must be a dict"),
    ("log_returns", {"reward": 1, "info": {"a": "b" * 20_000}}, "limit of 16384"),
    ("log_returns", {"reward": 1, "info": {"a": json.loads("[" * 30 + "]" * 30)}}, "nested"),
    ("log_returns", {"reward": 1, "info": {"a": binary(b"1", "int8", (1,) * 64)}}, "nested"),
    ("log_returns", {"reward": 1, "info": {"a": binary(b"", "int8", (0, 2**59))}}, "limit of"),
    ("log_returns", {"reward": 1, "info": {"episode": {"r": [[1], [2, 3]], "l": 1}}}, "one number"),
    ("log_returns", {"reward": 1, "info": {"episode": {"r": 10**400, "l": 1}}}, "one number"),
    ("log_returns", {"reward": 1, "info": {"episode": {"r": 1e999, "l": 1}}}, "holds inf"),
    ("end_episode", {"observation": [1]}, "shape"),
    ("end_episode", {"observation": [1, 2], "truncated": "no"}, "true or false"),
    ("log_steps", {"steps": [step(), step(action=9)]}, "outside"),
    ("log_steps", {"steps": [step(policy_version=1)]}, "the newest is 0"),
    ("log_steps", {"steps": [step(agent_infos={"log_prob": 0})]}, "has the keys"),
    ("log_steps", {"steps": [step()] * 65}, "at most 64"),
]


def test_bad_requests_are_named_and_change_nothing(serve):
    trainer = serve()
    server = trainer.server
    assert post(server, "start_episode", episode_id="e")[0] == 200
    post(server, "get_action", episode_id="e", observation=binary(struct.pack("<2f", 1.5, -2)))
    for method, fields, cause in BAD_FIELDS:
        status, reply = post(server, method, **{"episode_id": "e", **fields})
        assert (status, reply["error"]) == (400, "bad_request"), reply
        assert re.search(cause, reply["message"])
    for body in "{", "[1]", "[" * 100_000, b"\xff\xfe\xfd":
        status, reply = post(server, "get_action", body)
        assert status == 400
        assert "JSON" in reply["message"]
    for (status, reply), expected in [
        (post(server, "log_returns", episode_id="f", reward=1), (404, "unknown_episode")),
        (post(server, "start_episode", episode_id="e"), (409, "episode_exists")),
        (post(server, "next"), (404, "unknown_method")),
        (post(server, "describe", verb="GET"), (405, "post_only")),
        (post(server, "describe", headers={"Authorization": ""}), (401, "bad_token")),
    ]:
        assert (status, reply["error"]) == expected
    post(server, "end_episode", episode_id="e", observation=[0, 0])
    batch = trainer.take()
    assert (batch.observations.tolist(), batch.rewards.tolist()) == ([[1.5, -2]], [0])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=2), inner, max_size=2)
        | st.fixed_dictionaries({"dtype": st.just("uint8"), "shape": inner, "base64": inner})
    ),
    max_leaves=6,
)


def test_no_value_breaks_the_server_or_the_trainer(serve):
    trainer = serve()
    server = trainer.server
    post(server, "start_episode", episode_id="e")

    @settings(suppress_health_check=list(HealthCheck))
    @given(JSON)
    def send(value):
        for method, fields in [
            ("get_action", {"observation": [0, 0], "request_id": value}),
            ("log_returns", {"reward": 0, "info": {"key": value}}),
            ("log_returns", {"reward": 0, "info": {"episode": {"r": value, "l": value}}}),
            ("log_returns", {"reward": value}),
            ("log_action", {"observation": [0, 0], "action": value}),
            ("get_action", {"observation": value}),
            ("log_steps", {"steps": [value]}),
            ("log_steps", {"steps": [step(agent_infos=value)]}),
        ]:
            assert post(server, method, episode_id="e", **fields)[0] in (200, 400)

    send()
    post(server, "end_episode", episode_id="e", observation=[0, 0])
    assert trainer.take().terminations[-1]


def test_one_request_costs_little_memory(serve, connect):
    trainer = serve({"rollout_fragment_length": 1})
    client, mixed = connect(trainer), ["x" * 7000] + [0] * 7000
    count(connect(trainer, "local"), 0, 1000)
    episode = client.start_episode()
    tracemalloc.start()
    try:
        for call in client.get_action, client.log_returns:
            with pytest.raises(RequestError, match=r"holds text|one number"):
                call(episode, mixed)
        for info in {"mixed": mixed}, {"large": [0.5] * 16_000}:
            client.get_action(episode, [0, 0])
            client.log_returns(episode, 0, info)
        client.end_episode(episode, [0, 0])
        infos = trainer.take().env_infos
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert (infos["mixed"][-2], infos["large"][-1].sum()) == (mixed, 8000)


def test_a_pickle_is_refused_unread(serve):
    class Marks:
        def __reduce__(self):
            return Path.touch, (Path("unpickled").absolute(),)

    assert post(serve().server, "start_episode", pickle.dumps(Marks()))[0] == 400
    assert not Path("unpickled").exists()


def test_a_repeated_request_gets_its_first_reply(serve):
    trainer = serve()

    def twice(method, **fields):
        replies = [post(trainer.server, method, request_id=method, **fields) for _ in range(2)]
        assert replies[0] == replies[1]
        return replies[0][1]

    episode = twice("start_episode")["episode_id"]
    twice("get_action", episode_id=episode, observation=[0, 0])
    twice("log_returns", episode_id=episode, reward=1)
    assert twice("end_episode", episode_id=episode, observation=[0, 1]) == {}
    assert trainer.take().rewards.tolist() == [1]


def test_a_token_is_needed_beyond_loopback(monkeypatch):
    monkeypatch.delattr("socket.create_server")  # nothing can listen, even if the check fails
    with pytest.raises(ValueError, match="needs a token"):
        Keeper(SPACES | {"input": lambda ioctx: PolicyServerInput(ioctx, "0.0.0.0", 0)})


def test_by_default_only_the_users_own_token_is_taken(serve, connect, monkeypatch):
    trainer = serve()
    assert token_file().stat().st_mode & 0o777 == 0o600
    count(connect(trainer), 0, 1)
    with monkeypatch.context() as as_another_user:
        as_another_user.setenv("XDG_CONFIG_HOME", str(Path("elsewhere").absolute()))
        for has_a_token_too in False, True:
            assert token_file().exists() == has_a_token_too
            with pytest.raises(RequestError, match="token is missing or wrong"):
                connect(trainer).start_episode()
            serve()
    token_file().chmod(0o644)
    with pytest.raises(ValueError, match="Other users may know the token"):
        serve()


def test_the_users_token_is_not_sent_to_other_machines(serve):
    serve()
    near, far = (Connection(f"http://{host}:1", None, 0) for host in ("[::1]", "192.0.2.1"))
    assert "Authorization" in near._headers()  # neither has connected
    assert "Authorization" not in far._headers()


def test_a_token_is_checked(serve, connect, monkeypatch):
    trainer = serve(token="sesame")
    assert post(trainer.server, "get_policy")[0] == 401
    with pytest.raises(RequestError, match="token"):
        connect(trainer, token="open").start_episode()
    monkeypatch.setenv("MPSAMPLER_TOKEN", "sesame")
    count(connect(trainer), 0, 2)
    assert len(trainer.take().rewards) == 2


def test_a_port_for_each_worker_feeds_one_queue():
    servers = []

    def listen(ioctx):
        if ioctx.worker_index:
            servers.append(PolicyServerInput(ioctx, "127.0.0.1", 0, max_queued_steps=2))
            return servers[-1]
        return None

    def play(name):
        with PolicyClient(servers[name].url) as client:
            count(client, name, 3)

    config = SPACES | {"input": listen, "num_workers": 2}
    with Keeper(config) as trainer, ThreadPoolExecutor() as pool:
        pool.map(play, range(2))
        seen = []
        while len(seen) < 6:
            seen += trainer.take().observations.tolist()
    assert sorted(seen) == [[name, t] for name in range(2) for t in range(3)]
    for server in servers:
        with pytest.raises(ConnectionRefusedError):
            post(server, "describe")


def test_a_port_in_use_is_an_error(serve):
    with pytest.raises(OSError, match="in use"):
        serve(port=serve().server.port)


def test_a_large_body_is_refused(serve):
    server = serve(max_body_bytes=100).server
    assert post(server, "describe", " " * 98 + "{}")[0] == 200
    assert post(server, "describe", iter([b" " * 99, b"{}"]))[1]["error"] == "body_too_large"
    # The refusal comes before the body does.
    assert post(server, "describe", "", headers={"Content-Length": 10**12})[0] == 413


def test_open_episodes_are_limited(serve, connect):
    client = connect(serve(max_open_episodes=2))
    first, _ = client.start_episode(), client.start_episode()
    with pytest.raises(RequestError, match="2 episodes are open") as refusal:
        client.start_episode()
    assert refusal.value.status == 429
    client.end_episode(first, [0, 0])
    assert client.start_episode("third") == "third"


def test_a_vanished_episode_times_out_and_has_no_ending(serve, connect):
    trainer = serve(episode_timeout=0.5, max_open_episodes=1)
    client = connect(trainer)
    vanished = client.start_episode()
    for t in range(3):
        client.get_action(vanished, [1, t])
    time.sleep(0.6)
    count(client, 2, 1)
    with pytest.raises(RequestError, match="timed out"):
        client.end_episode(vanished, [1, 3])
    batch = trainer.take()
    assert batch.next_observations.tolist() == [[1, 1], [1, 2], [2, 1]]
    assert batch.terminations.tolist() == [False, False, True]
    assert trainer.result["episodes_total"] == 1


def test_a_full_queue_holds_a_client_without_timing_it_out(serve, connect, monkeypatch):
    monkeypatch.setattr(protocol, "HOLD_SECONDS", 0.05)
    trainer = serve(max_queued_steps=3, episode_timeout=0.5)
    client = connect(trainer)
    waiting = client.start_episode()
    count(client, 1, 3)
    status, reply = post(trainer.server, "get_action", episode_id=waiting, observation=[0, 0])
    assert (status, reply["error"]) == (429, "queue_full")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(count, client, 2, 1)
        time.sleep(0.6)
        assert not held.done()
        assert len(trainer.take().rewards) == 3
    client.end_episode(waiting, [0, 0])
    assert trainer.take().observations.tolist() == [[2, 0]]


def test_whole_episodes_wait_for_their_end_or_the_horizon(serve, connect):
    trainer = serve({"batch_mode": "complete_episodes", "horizon": 4})
    client = connect(trainer)
    episode = client.start_episode()
    for t in range(7):
        client.get_action(episode, [0, t])
    batch = trainer.take()
    assert batch.truncations.tolist() == [False, False, False, True]
    client.end_episode(episode, [0, 7])
    batch = trainer.take()
    assert (batch.observations[:, 1].tolist(), batch.start_steps.tolist()) == ([4, 5, 6], [0])


def test_spaces_are_described_in_strict_json(serve):
    server = serve({"action_space": spaces.Discrete(3, start=1)}).server
    reply = post(server, "describe")[1]
    assert reply["action_space"] == {"type": "Discrete", "n": 3, "start": 1}
    box = {"type": "Box", "low": "-inf", "high": "inf", "shape": [2], "dtype": "float32"}
    assert reply["observation_space"] == box


def test_the_manuals_curl_commands_play_an_episode(serve):
    trainer = serve(CARTPOLE)
    page = (ROOT / "docs/external_protocol.rst").read_text()
    commands = re.findall(r"^   \$ (.*)", page, re.MULTILINE)
    assert all("127.0.0.1:9900/" in command for command in commands if "curl" in command)
    script = "\n".join(commands).replace(":9900", f":{trainer.server.port}")
    script = script.replace("~/.config", os.environ["XDG_CONFIG_HOME"])
    subprocess.run(["sh", "-c", script], check=True, env={"PATH": "/usr/bin:/bin"})
    assert trainer.take().terminations.tolist() == [True]
    assert trainer.result["episode_reward_mean"] == 1
