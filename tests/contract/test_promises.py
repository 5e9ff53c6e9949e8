"""The promises that hold for every sampler with every worker."""

import gc
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests.doubles import (
    EPISODE,
    STEP,
    TAG,
    CodedEnv,
    CodedPolicy,
    WideEnv,
    check_coded,
    check_no_step_lost,
    contents,
)
from tests.failures.helpers import run_python


def is_whole(layout):
    return layout.get("worker_class") is not mps.FragmentWorker


def test_every_step_is_true_and_none_is_dropped(make_sampler, layout):
    sampler = make_sampler(CodedPolicy(), CodedEnv)
    requests = [1, 7, 200, 3, 1000, 50]
    batches = [sampler.obtain_samples(0, n, None) for n in requests]
    for batch, n in zip(batches, requests, strict=True):
        assert len(batch.rewards) >= n
        check_coded(batch, whole=is_whole(layout))
    check_no_step_lost(batches)
    total = sum(len(batch.rewards) for batch in batches)
    assert total == sampler.total_env_steps == sum(sampler.call("steps_taken"))

    ids = {}
    for batch in batches:
        for episode_id, last in zip(batch.episode_ids, batch.last_observations, strict=True):
            assert ids.setdefault((last[TAG], last[EPISODE]), episode_id) == episode_id
    assert len(set(ids.values())) == len(ids)


def test_length_limit_truncates_and_termination_wins(make_sampler, layout):
    sampler = make_sampler(CodedPolicy(), CodedEnv, max_episode_length=4)
    batches = [sampler.obtain_samples(0, n, None) for n in (5, 17, 600)]
    for batch in batches:
        check_coded(batch, limit=4, whole=is_whole(layout))
    at_limit = batches[-1].observations[:, STEP] == 3
    assert batches[-1].observations[:, STEP].max() == 3
    assert batches[-1].terminations[at_limit].any() and batches[-1].truncations[at_limit].any()
    assert sampler.env_spec.max_episode_length == 4


class ReportsSeed(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation, {**info, "seed": -1 if seed is None else seed}


def replay(env_id, batches, **kwargs):
    """Feed the recorded actions to plain gymnasium envs, and compare all that they return."""
    envs, latest = {}, {}
    for entry in (entry for batch in batches for entry in batch.split()):
        key = entry.worker_ids[0], entry.env_ids[0]
        if key not in envs:
            envs[key] = gym.make(env_id, **kwargs)
        if entry.start_steps[0] == 0:
            seed = int(entry.episode_infos_by_episode["seed"][0])
            latest[key], _ = envs[key].reset(seed=None if seed < 0 else seed)
        for t, action in enumerate(entry.actions):
            np.testing.assert_array_equal(entry.observations[t], latest[key])
            latest[key], reward, terminated, truncated, info = envs[key].step(action)
            assert entry.rewards[t] == reward
            assert entry.terminations[t] == terminated
            assert entry.truncations[t] == (truncated and not terminated)
            assert {name: values[t] for name, values in entry.env_infos.items()} == info
        np.testing.assert_array_equal(entry.last_observations[0], latest[key])


def check_against_gymnasium(make_sampler, env_id, policy, steps, **kwargs):
    sampler = make_sampler(policy, lambda: ReportsSeed(gym.make(env_id, **kwargs)))
    replay(env_id, [sampler.obtain_samples(0, steps, None) for _ in range(3)], **kwargs)


def test_batches_agree_with_a_plain_gymnasium_loop(make_sampler):
    env = gym.make("CartPole-v1")
    policy = mps.MLPPolicy(env.observation_space, env.action_space)
    check_against_gymnasium(make_sampler, "CartPole-v1", policy, 300, max_episode_steps=20)


def test_every_step_comes_from_the_version_that_the_call_sent(make_sampler):
    sampler = make_sampler(CodedPolicy(5), CodedEnv)
    updates = [
        (None, 0, [5, 5]),
        ({"value": 6}, 1, [6, 6]),
        (None, 1, [6, 6]),
        (CodedPolicy(7), 2, [7, 7]),
        ([{"value": 8}, CodedPolicy(9)], 3, [8, 9]),
        ([None, {"value": 10}], 4, [8, 10]),
    ]
    for update, version, values in updates:
        batch = sampler.obtain_samples(0, 60, update)
        expected = np.repeat(np.array(values)[batch.worker_ids], batch.lengths)
        assert (batch.agent_infos["value"] == expected).all()
        assert set(batch.policy_versions) == {version} == {sampler.agent_version}


def test_submitted_calls_keep_their_order_and_their_parameters(make_sampler):
    sampler = make_sampler(CodedPolicy(), CodedEnv)
    params, futures = {"value": np.array(0)}, []
    for _ in range(4):
        params["value"] += 1
        futures.append(sampler.submit(100, params))
    assert sampler.agent_version == 4
    last = sampler.obtain_samples(0, 10, None)
    assert all(future.done() for future in futures)
    batches = [future.result(timeout=0) for future in futures]
    for value, batch in enumerate(batches, 1):
        assert set(batch.agent_infos["value"]) == set(batch.policy_versions) == {value}
    check_no_step_lost([*batches, last])


def test_short_episodes_are_not_favoured(make_sampler):
    sampler = make_sampler(CodedPolicy(), lambda: CodedEnv(1, 59))
    lengths = []
    for _ in range(150):
        batch = sampler.obtain_samples(0, 100, None)
        ended = (batch.terminations | batch.truncations)[batch.lengths.cumsum() - 1]
        lengths += (batch.start_steps + batch.lengths)[ended].tolist()
    assert abs(np.mean(lengths) - 30) < 3 * 17 / np.sqrt(len(lengths))


def global_random_policy(observations):
    n = len(observations)
    return np.random.randint(500, size=n) + [random.randrange(500) for _ in range(n)]


def test_seed_gives_the_same_bytes_on_every_sampler(make_sampler, make_local, layout):
    def run(sampler):
        return [
            contents(sampler.obtain_samples(0, 100, None)),
            contents(sampler.obtain_exact_episodes(4, global_random_policy)),
            contents(sampler.obtain_episodes(5, None)),
            contents(sampler.obtain_samples(0, 100, None, mps.SetTaskUpdate(CodedEnv, 1))),
        ]

    first = run(make_sampler(CodedPolicy(), CodedEnv, seed=3))
    assert first == run(make_local(CodedPolicy(), CodedEnv, seed=3, **layout))
    other = run(make_local(CodedPolicy(), CodedEnv, seed=4, **layout))
    assert all(a["actions"] != b["actions"] for a, b in zip(first, other, strict=True))


class OwnStreams(CodedEnv):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(1)

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        draws = [self.rng.random(), self.np_random.random(), np.random.random(), random.random()]
        return observation, {**info, "draws": [*draws, self.observation_space.sample()[0]]}


def test_no_two_envs_or_policies_share_a_random_stream(make_sampler):
    env, space = OwnStreams(), gym.spaces.Discrete(1000, seed=0)
    env.reset(seed=0)
    sampler = make_sampler(CodedPolicy(), env)
    draws, actions = [], []
    for agent in None, CodedPolicy(), lambda obs: [space.sample() for _ in obs]:
        batch = sampler.obtain_exact_episodes(12, agent)
        draws += batch.episode_infos_by_episode["draws"].ravel().tolist()
        by_step = np.repeat(batch.worker_ids, batch.lengths)
        actions += [batch.actions[by_step == worker][0] for worker in range(2)]
    assert len(set(draws)) == len(draws)
    assert len(set(actions)) == len(actions)


def test_callers_random_state_is_untouched(make_sampler):
    policy = CodedPolicy()

    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), policy.rng))

    before = states()
    sampler = make_sampler(policy, OwnStreams, seed=None)
    sampler.obtain_samples(0, 50, None)
    sampler.obtain_episodes(3, global_random_policy)
    sampler.close()
    assert states() == before


def test_exact_episodes_come_in_worker_order(make_sampler):
    sampler = make_sampler(CodedPolicy(), CodedEnv)
    sampler.obtain_samples(0, 20, None)
    for n in 1, 5:
        batch = sampler.obtain_exact_episodes(n, None)
        check_coded(batch, whole=True)
        assert batch.worker_ids.tolist() == [0] * n + [1] * n
    check_coded(sampler.obtain_samples(0, 20, None))


def test_episode_k_depends_only_on_the_seed_and_k(make_sampler, make_local, layout):
    env = gym.make("CartPole-v1")
    policy = mps.MLPPolicy(env.observation_space, env.action_space)
    reference = make_local(policy, "CartPole-v1", n_workers=1, seed=9).obtain_episodes(9, seed=5)
    sampler = make_sampler(policy, "CartPole-v1")
    following = []
    for _ in range(2):
        batch = sampler.obtain_episodes(7, None, seed=5)
        assert len(batch.lengths) == 7
        for entry, expected in zip(batch.split(), reference.split(), strict=False):
            # With several envs, a worker's policy draws for all of them from one stream.
            steps = slice(1 if layout else None)
            assert (entry.observations[steps] == expected.observations[steps]).all()
        following.append(sampler.obtain_samples(0, 10, None).observations[0])
    assert (following[0] != following[1]).all()
    later = sampler.obtain_episodes(1, None, seed=5, first=8)
    assert (later.observations[0] == reference.split()[8].observations[0]).all()
    assert len({tuple(entry.observations[0]) for entry in reference.split()}) == 9


@pytest.mark.parametrize("lengths", [(1, 9), (5, 5)], ids=["varied", "constant"])
def test_slice_of_batch_survives_later_calls_and_shutdown(make_sampler, lengths):
    sampler = make_sampler(CodedPolicy(), lambda: WideEnv(shortest=lengths[0], longest=lengths[1]))
    held = []
    for _ in range(22):  # more than the pool lends at once
        batch = sampler.obtain_samples(0, 90, None)
        check_coded(batch)
        view = batch.observations[3:][::2, :5]
        held.append((view, view.copy()))
        batch.observations[0] = batch.rewards[:] = batch.lengths[:] = -1  # the caller may write
        del batch, view
    sampler.close()
    gc.collect()
    assert all((view == copy).all() for view, copy in held)


def test_pickled_sampler_goes_on_with_new_data(make_sampler):
    sampler = make_sampler(CodedPolicy(), CodedEnv)
    old = sampler.obtain_samples(0, 60, {"value": 3}, mps.SetTaskUpdate(CodedEnv, 8))
    with pickle.loads(pickle.dumps(sampler)) as copy:
        assert type(copy) is type(sampler)
        assert (copy.total_env_steps, copy.agent_version, copy.seed) == (len(old.rewards), 1, 0)
        new = copy.obtain_samples(0, 60, None)
    check_coded(new)
    assert set(new.agent_infos["value"]) == {3} and set(new.episode_infos["task"]) == {8}
    assert not set(new.observations[:, TAG]) & set(old.observations[:, TAG])
    assert not set(new.episode_ids) & set(old.episode_ids)
    check_no_step_lost([old, sampler.obtain_samples(0, 60, None)])


def test_balanced_quota_drops_nothing(make_sampler, layout):
    sampler = make_sampler(CodedPolicy(), CodedEnv, quota="balanced")
    batches = [sampler.obtain_samples(0, n, None) for n in (1, 500, 40)]
    for batch, n in zip(batches, (1, 500, 40), strict=True):
        assert len(batch.rewards) >= n
        check_coded(batch, whole=is_whole(layout))
    check_no_step_lost(batches)
    assert sampler.total_env_steps == sum(sampler.call("steps_taken"))


SCRIPT_WITH_GENERATORS = """
from random import uniform
import numpy as np, mpsampler as mps
from tests.doubles import *

RNG, closed_over = np.random.default_rng(0), np.random.default_rng(0)

class Env(CodedEnv):
    def __init__(self, given=None):
        super().__init__()
        self.given, self.own = given or np.random.default_rng(), np.random.RandomState()

    def reset(self, **kwargs):
        draws = [RNG.random(), uniform(0, 1), self.given.random(), self.own.rand()]
        return super().reset(**kwargs)[0], {"draws": draws}

runs = []
for cls in mps.LocalSampler, mps.MultiprocessingSampler:
    sampler = cls(zero_policy, lambda: Env(closed_over), n_workers=2, n_envs=2, seed=0)
    updates = [None] + [mps.SetTaskUpdate(Env, 1)] * 2
    batches = [sampler.obtain_exact_episodes(2, None, update) for update in updates]
    runs.append(np.ravel([batch.episode_infos_by_episode["draws"] for batch in batches]).tolist())
    assert len(set(runs[-1])) == 48
assert runs[0] == runs[1]
assert RNG.random() == np.random.default_rng(0).random()
"""


def test_a_scripts_generators_are_neither_shared_replayed_nor_touched():
    run_python("-c", SCRIPT_WITH_GENERATORS)
