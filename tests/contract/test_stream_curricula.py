"""Env updates in a stream reach each env at its next episode, and cut none short."""

import itertools
import os
import pickle
from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests.contract.parent_inference.helpers import Doubles
from tests.contract.test_tasks import Duel, Line
from tests.doubles import CodedEnv, CodedPolicy, check_coded, check_no_step_lost
from tests.failures.helpers import wait_until

FRAGMENTS = {"n_envs": 3, "worker_class": mps.FragmentWorker}


class Tasked(CodedEnv):
    """Reports its task at every step."""

    def __init__(self, task=0):
        super().__init__(5, 15)
        self.task = task

    def set_task(self, task):
        self.task = int(task)

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "task": self.task}


UPDATES = {
    "attribute": lambda task: mps.SetAttrUpdate(task=task),
    "task": lambda task: mps.SetTaskUpdate(Tasked, task),
    "factory": lambda task: partial(Tasked, task),
}


def read_until(stream, task, n_envs, batches):
    """Read on until every env has taken a step in this task."""
    reached = set()
    while len(reached) < n_envs:
        batches.append(batch := next(stream))
        entries = zip(batch.worker_ids, batch.env_ids, batch.split(), strict=True)
        reached |= {(w, env) for w, env, own in entries if own.env_infos["task"][0] == task}
        assert len(batches) < 5000


def check_whole_episodes(batches):
    """Each env's episodes run to their end under one task, and its tasks never go back."""
    running = {}
    for entry in (entry for batch in batches for entry in batch.split()):
        check_coded(entry)
        place, [task] = (entry.worker_ids[0], entry.env_ids[0]), set(entry.env_infos["task"])
        step, earlier = running.get(place, (0, 0))
        assert entry.start_steps[0] == step and (task == earlier if step else task >= earlier)
        has_ended = entry.terminations[-1] or entry.truncations[-1]
        running[place] = 0 if has_ended else step + entry.lengths[0], task


def follow_curriculum(sampler, update, n_envs):
    with sampler.stream(6) as stream:
        batches = [next(stream) for _ in range(3)]
        stream.update({"value": 1}, env_update=update(1))
        read_until(stream, 1, n_envs, batches)
        for task in 2, 3, 4:  # workers miss some
            stream.update(env_update=update(task))
        read_until(stream, 4, n_envs, batches)
        stream.update(env_update=update(5))
        batches += stream.drain()
    batches.append(sampler.obtain_samples(0, 40 * n_envs))
    check_whole_episodes(batches)
    assert sampler.call("task") == [5] * n_envs and sampler.agent_version == 1
    return batches


def test_no_episode_is_cut_or_changed(make_sampler, layout):
    sampler = make_sampler(CodedPolicy(), Tasked)
    for batch in follow_curriculum(sampler, UPDATES["task"], 2 * layout.get("n_envs", 1)):
        check_coded(batch)


@pytest.mark.parametrize("kind", UPDATES)
@pytest.mark.parametrize(
    "options",
    [{}, {"inference": "parent"}, {"worker_class": Doubles}, {"concurrent_envs": True}],
    ids=["plain", "parent", "subclass", "concurrent"],
)
def test_every_kind_of_update_waits(make_local, kind, options):
    sampler = make_local(CodedPolicy(), Tasked, **FRAGMENTS | options)
    batches = follow_curriculum(sampler, UPDATES[kind], 6)
    if kind != "factory":
        check_no_step_lost(batches)


def limited(task, limit):
    return gym.wrappers.TimeLimit(Tasked(task), limit) if limit else Tasked(task)


@pytest.mark.parametrize(
    "options",
    [
        {},
        FRAGMENTS,
        FRAGMENTS | {"inference": "parent"},
        FRAGMENTS | {"worker_class": Doubles},
        FRAGMENTS | {"concurrent_envs": True},
    ],
    ids=["episodes", "fragments", "parent", "subclass", "concurrent"],
)
def test_the_spec_follows_the_time_limit(make_local, options):
    limits, batches = [3, 5, 2, None, 4], []
    sampler = make_local(CodedPolicy(), partial(limited, 0, 3), **options)
    with sampler.stream(6) as stream:
        for task, limit in enumerate(limits):
            stream.update(env_update=partial(limited, task, limit))
            read_until(stream, task, 2 * options.get("n_envs", 1), batches)
            assert sampler.env_spec.max_episode_length == limit
            assert next(stream).env_spec.max_episode_length == limit
    for batch in batches:
        allowed = max(limits[task] or np.inf for task in batch.env_infos["task"])
        assert (batch.env_spec.max_episode_length or np.inf) >= allowed
    limited_ones = [batch for batch in batches if batch.env_spec.max_episode_length]
    joined = mps.EpisodeBatch.concatenate(*limited_ones[::-1])
    assert joined.env_spec.max_episode_length == 5
    assert mps.EpisodeBatch.concatenate(*batches).env_spec.max_episode_length is None


def test_a_limit_that_arrives_after_the_stream_shows_too(make_processes):
    sampler = make_processes(CodedPolicy(), partial(limited, 0, 3), **FRAGMENTS)
    with sampler.stream(3) as stream:
        next(stream)
        stream.update(env_update=partial(limited, 1, 5))
        stream.drain()
    batch = sampler.obtain_samples(0, 120)
    assert batch.lengths.max() == batch.env_spec.max_episode_length == 5
    assert sampler.env_spec.max_episode_length == 5


def test_games_take_an_update_at_their_next_episode(make_local):
    class Paid(Duel):
        def __init__(self, pay=0):
            self.pay = pay

        def step(self, actions):
            seen, _, *rest = super().step(actions)
            return seen, dict.fromkeys("ab", self.pay), *rest

    agents = mps.PolicyMap({"a": Line(), "b": Line()})
    sampler = make_local(agents, Paid, n_workers=1, **FRAGMENTS)
    with sampler.stream(3) as stream:
        batches = [next(stream)]
        stream.update(env_update=partial(Paid, 1))
        batches += [next(stream) for _ in range(8)]
    pay = defaultdict(list)
    for entry in (entry for batch in batches for entry in batch["a"].split()):
        pay[entry.episode_ids[0], int(entry.observations[0, 0])] += entry.rewards.tolist()
    running, later = list(pay.items())[:3], list(pay.values())[3:]
    assert all(own == [0] * (1 + level % 5) for (_, level), own in running)
    assert {reward for own in later for reward in own} == {1}


def test_rebuilt_and_loaded_workers_get_the_update(make_processes):
    sampler = make_processes(CodedPolicy(), Tasked, **FRAGMENTS)
    with sampler.stream(6) as stream:
        stream.update(env_update=UPDATES["task"](7))
        os.kill(sampler.worker_pids[0], 9)
        read_until(stream, 7, 6, [])
        stream.update(env_update=UPDATES["attribute"](8))
    with pickle.loads(pickle.dumps(sampler)) as copy:
        assert copy.call("task") == sampler.call("task") == [8] * 6


def test_a_later_ordinary_update_comes_after_one_that_waits(make_local):
    sampler = make_local(CodedPolicy(), Tasked, n_workers=1, **FRAGMENTS)
    with sampler.stream(3) as stream:
        next(stream)
        stream.update(env_update=UPDATES["factory"](1))
        next(stream)
        stream.drain()
    batch = sampler.obtain_samples(0, 90, None, UPDATES["attribute"](2))
    check_coded(batch)
    assert set(batch.env_infos["task"]) == {2}


@pytest.mark.parametrize(
    ("update", "match"),
    [
        (UPDATES["task"]("x"), "invalid literal"),
        (mps.SetAttrUpdate(typo=1), "typo"),
        ("CartPole-v1", r"observation float32\[4\]"),
    ],
    ids=["task", "attribute", "spaces"],
)
def test_bad_update_ends_the_stream_and_is_undone(make_sampler, update, match):
    sampler = make_sampler(CodedPolicy(), Tasked)
    with pytest.raises(mps.WorkerError, match=match), sampler.stream(3, {"value": 2}) as stream:
        for count, _ in enumerate(stream):
            assert count < 5000
            if count == 4:
                stream.update(env_update=update)
    batch = sampler.obtain_samples(0, 200)
    check_coded(batch)
    assert set(batch.env_infos["task"]) == {0} and set(batch.agent_infos["value"]) == {2}


def test_updates_that_cannot_wait_are_refused(make_local):
    vector = partial(gym.vector.SyncVectorEnv, [Tasked] * 2)
    sampler = make_local(CodedPolicy(), vector, worker_class=mps.FragmentWorker)
    with sampler.stream(4) as stream:
        with pytest.raises(ValueError, match="Drain the stream"):
            stream.update({"value": 1}, UPDATES["attribute"](1))
        assert not np.any(next(stream).agent_infos["value"])


@pytest.mark.parametrize("missed", [1, 3])
def test_updates_that_no_worker_has_seen_do_not_rebuild_the_envs(make_local, missed):
    sampler = make_local(CodedPolicy(), Tasked, **FRAGMENTS)
    with sampler.stream(3) as stream:
        batches = [next(stream), next(stream)]
        for task in range(missed):
            stream.update(env_update=mps.SetAttrUpdate(task=task + 1))
        batches += stream.drain()
    batches.append(sampler.obtain_samples(0, 6, None, mps.SetAttrUpdate(longest=20)))
    assert set(batches[-1].env_infos["task"]) == {missed} and batches[-1].start_steps.all()
    check_no_step_lost(batches)


def test_a_new_policy_that_no_worker_has_seen_cuts_no_episode(make_local):
    sampler = make_local(CodedPolicy(), Tasked, **FRAGMENTS)
    with sampler.stream(3, {"value": 1}) as stream:
        batches = [next(stream), next(stream)]
        stream.update(CodedPolicy(2))
        batches += stream.drain()
    batches.append(sampler.obtain_samples(0, 6))
    assert set(batches[-1].agent_infos["value"]) == {2}
    check_no_step_lost(batches)


@pytest.mark.parametrize("drained", [False, True])
def test_bad_update_retires_no_worker_that_meets_it_first(make_local, drained):
    envs = [partial(CodedEnv, 3, 3), partial(CodedEnv, 200, 200)]
    sampler = make_local(CodedPolicy(), envs, on_error="restart", max_restarts=1, **FRAGMENTS)
    with pytest.raises(mps.WorkerError, match="typo"), sampler.stream(3) as stream:
        next(stream), next(stream)
        stream.update(env_update=mps.SetAttrUpdate(typo=1))
        if drained:
            stream.drain()
        for _ in range(1000):
            sampler.obtain_samples(0, 6) if drained else next(stream)
    assert len(sampler.obtain_exact_episodes(1).lengths) == 2


def test_bad_update_whose_error_was_not_read_fails_the_next_call(make_processes):
    env = partial(CodedEnv, 3, 3)
    sampler = make_processes(CodedPolicy(), env, n_workers=1, worker_class=mps.FragmentWorker)
    with sampler.stream(2, max_pending=4) as stream:
        wait_until(lambda: stream.pending == 4)
        stream.update(env_update=mps.SetAttrUpdate(task=5, typo=1))
        next(stream), next(stream)
        wait_until(lambda: stream._dispatcher.error)
    with pytest.raises(mps.WorkerError, match="typo"):
        sampler.obtain_samples(0, 10)
    assert sampler.call("task") == [0]


def test_undoing_new_envs_brings_back_the_calls_that_changed_the_old_ones(make_local):
    sampler = make_local(CodedPolicy(), Tasked, n_workers=1, worker_class=mps.FragmentWorker)
    sampler.call("set_task", 7)
    with sampler.stream(3) as stream:
        stream.update(env_update=UPDATES["factory"](1))
        stream.drain()
    sampler.obtain_samples(0, 1)
    assert sampler.call("task") == [1]
    with pytest.raises(mps.WorkerError, match="typo") as raised, sampler.stream(3) as stream:
        stream.update(env_update=mps.SetAttrUpdate(typo=1))
        list(itertools.islice(stream, 5000))
    assert "before any update through a stream" in raised.value.__notes__[-1]
    assert sampler.call("task") == [7]
