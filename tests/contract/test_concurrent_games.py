"""Multi-agent envs with ``concurrent_envs=True``."""

import asyncio
import random
import sqlite3
import threading
import time

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Text
from pettingzoo.utils import BaseParallelWrapper

import mpsampler as mps
from tests import games
from tests.contract.test_leagues import Duel, Plays, league, played
from tests.contract.test_multi_agent import FRAGMENTS, GAMES, WHOLE, Swappable, check_replay
from tests.doubles import zero_policy
from tests.games import ComeAndGo, Legal

CONCURRENT = {"concurrent_envs": True}
#: Local workers share them with the test.
EVENTS = {}


def jitter():
    return random.SystemRandom().choice([0, 0, 0.001])


class Uneven(ComeAndGo):
    def step(self, actions):
        time.sleep(jitter())
        return super().step(actions)


class OwnRollout(mps.MultiAgentWorker):
    def rollout(self):
        return super().rollout()


@pytest.mark.parametrize(
    ("game", "kwargs", "limit"),
    [
        ("uneven", WHOLE, None),
        ("uneven", FRAGMENTS, 5),
        ("uneven", {**FRAGMENTS, "worker_class": OwnRollout}, None),
        ("uneven", {**FRAGMENTS, "inference": "parent"}, None),
        ("tic-tac-toe", WHOLE, 6),
    ],
)
def test_steps_agree_with_a_plain_loop(make_processes, monkeypatch, game, kwargs, limit):
    monkeypatch.setitem(GAMES, "uneven", (Uneven, GAMES["come and go"][1]))
    batches = check_replay(make_processes, game, kwargs | CONCURRENT, limit)
    if "worker_args" in kwargs:
        assert [batch.env_steps for batch in batches] == [120, 4, 8, 60]


def test_balanced_fragments_and_states_stay_whole(make_processes):
    agents = mps.PolicyMap({"ant": Swappable(3), "bee": Legal(5)}, lambda agent: agent[0])
    options = {"quota": "balanced", **FRAGMENTS, **CONCURRENT}
    sampler = make_processes(agents, games.keeping_seeds(Uneven), **options)
    batches = [sampler.obtain_samples(0, 40) for _ in range(3)]
    assert games.replay(ComeAndGo, batches, sampler.call("seeds")) == sampler.total_env_steps >= 120
    for entry in mps.MultiAgentBatch.concatenate(*batches)["ant"].split():
        steps = entry.agent_infos["state"][:, 0] - entry.start_steps[0]
        assert steps.tolist() == list(range(entry.lengths[0]))


class Waits(Duel):
    """One of length 1 takes its step only once another is at the end of its episode."""

    def step(self, actions):
        if self.length == 1:
            assert EVENTS["over"].wait(30)
        elif self.t == self.length - 1:
            EVENTS["over"].set()
        return super().step(actions)


def test_a_game_goes_on_while_another_waits(make_local):
    EVENTS["over"] = threading.Event()
    envs = [[lambda: Waits(1), lambda: Waits(5)]]
    sampler = make_local(Plays(1), envs, n_workers=1, n_envs=2, **CONCURRENT)
    assert sampler.obtain_exact_episodes(2).lengths.tolist() == [1, 5]


class Chat(mps.MultiAgentEnv):
    """Two agents take turns, and see the other's words. All of these share one dict."""

    observation_space = action_space = Text(9, min_length=0)
    possible_agents, shown = ("a", "b"), {}

    async def reset(self, *, seed=None, options=None):
        await asyncio.sleep(jitter())
        self.t, self.name = 0, str((options or {}).get("name", 0))
        return {"a": self.name}, {}

    async def step(self, actions):
        await asyncio.sleep(jitter())
        self.t += 1
        self.shown.clear()
        self.shown["ab"[self.t % 2]] = next(iter(actions.values()))
        return self.shown, {"a": self.t}, {"__all__": self.t == 4}, {}, {}


def test_async_games_of_text(make_local):
    def reply(words):
        return [f"{own}x" for own in words]

    sampler = make_local(reply, Chat, n_workers=1, n_envs=8, **CONCURRENT)
    batch = sampler.obtain_episodes(16, reset_options=[{"name": n} for n in range(16)])
    expected = [f"{n}{'x' * t}" for n in range(16) for t in (1, 3, 2, 4)]
    assert batch["default"].actions.tolist() == expected
    assert batch.results() == [{"a": ("default", 10), "b": ("default", 0)}] * 16
    with pytest.raises(mps.WorkerError, match="needs concurrent_envs=True"):
        make_local(reply, Chat)


def test_wrapper_that_would_drop_a_coroutine_is_refused(make_local):
    class Async(Duel):
        async def step(self, actions):
            return super().step(actions)

    with pytest.raises(mps.WorkerError, match="pettingzoo's BaseParallelWrapper cannot wrap"):
        make_local(Plays(0), lambda: BaseParallelWrapper(Async()), **CONCURRENT)
    batch = make_local(Plays(1), Async, **CONCURRENT).obtain_episodes(1)
    assert batch.results() == [dict.fromkeys("ab", ("default", 4))]


class Bound(mps.MultiAgentEnv):
    """sqlite refuses to be used from any thread but the one that has opened it."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def state(self):
        return np.float32(self.database.execute("select 1").fetchone())

    def reset(self, *, seed=None, options=None):
        return {"a": self.state()}, {}

    def step(self, actions):
        return {"b" if "a" in actions else "a": self.state()}, {}, {}, {}, {}


def test_a_game_stays_on_its_thread(make_local):
    options = {"worker_args": {"record_state": Bound.state}, "max_episode_length": 3}
    batch = make_local(zero_policy, Bound, n_envs=2, **options, **CONCURRENT).obtain_episodes(4)
    assert batch["default"].env_infos["state"].tolist() == [[1]] * 12


class Faulty(Duel):
    def reset(self, seed=None, options=None):
        self.fault = (options or {}).get("fault")
        return super().reset()

    def step(self, actions):
        if self.fault == "raise" and self.t == 1:
            raise OSError("no answer")
        if self.fault == "hang":
            threading.Event().wait()
        return super().step(actions)


def test_errors_name_the_game_and_can_be_skipped(make_processes):
    options = {"n_workers": 1, "n_envs": 3, "step_timeout": 2, **CONCURRENT}
    sampler = make_processes(league(me=1, foe=2), Faulty, **options)
    faults = [{"fault": fault} for fault in (None, "raise", None, "hang", None)]
    with pytest.raises(mps.WorkerError, match=r"env 1, episode \d+, step 1, in step.*no answer"):
        sampler.obtain_episodes(3, reset_options=faults[:3])
    batch = sampler.obtain_episodes(5, {"foe": Plays(3)}, reset_options=faults, errors="skip")
    assert batch.episode_indices.tolist() == [0, 2, 4] and played(batch) == {"me": {1}, "foe": {3}}
    assert "no answer" in str(batch.failures[1]) and "step_timeout" in str(batch.failures[3])


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_streams_env_update_reaches_each_game_at_its_next_episode(make_local, concurrent):
    options = {"n_workers": 1, "n_envs": 2, "concurrent_envs": concurrent}
    sampler = make_local(Plays(1), lambda: Duel(5), worker_class=mps.FragmentWorker, **options)
    with sampler.stream(4) as stream:
        batches = [next(stream)]
        stream.update(None, env_update=lambda: Duel(3))
        batches += [next(stream) for _ in range(3)]
    joined = mps.MultiAgentBatch.concatenate(*batches)
    games = dict(zip(joined.episode_ids, joined.results(), strict=True))
    assert [game["a"][1] for game in games.values()] == [5, 5, 3, 3]
