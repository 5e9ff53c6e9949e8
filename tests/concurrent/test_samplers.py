"""With concurrent_envs, a sampler's data is what it is without, however the envs' waits fall."""

import asyncio
import functools
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import mpsampler as mps
from tests.concurrent.doubles import (
    AsyncBound,
    AsyncScripted,
    AsyncUneven,
    Bound,
    Scripted,
    Uneven,
)
from tests.doubles import (
    CodedEnv,
    CodedPolicy,
    Sums,
    SwappableSums,
    check_coded,
    check_no_step_lost,
    check_sums,
    contents,
    zero_policy,
)
from tests.failures.helpers import wait_until

FRAGMENTS = {"worker_class": mps.FragmentWorker}
KINDS = pytest.mark.parametrize("env", [Uneven, AsyncUneven])
SCRIPTED = pytest.mark.parametrize("env", [Scripted, AsyncScripted])
INFERENCE = pytest.mark.parametrize("inference", ["workers", "parent"])


def follow_the_step(observations):
    return (observations[:, 2] * 31 + observations[:, 4]).astype(int)


class OneSum(Sums):
    """It acts on one observation, so each env gets a copy."""

    get_actions = property()

    def get_action(self, observation):
        actions, infos = Sums.get_actions(self, observation[None])
        return actions[0], {"state": infos["state"][0]}


class Stepwise(mps.VecWorker):
    def step_episode(self):
        before = [env.steps_taken for env in self.envs]
        finished = super().step_episode()
        assert max(np.array([env.steps_taken for env in self.envs]) - before) == 1
        return finished


def without_ids(batch):
    return {key: value for key, value in contents(batch).items() if "episode_ids" not in key}


@KINDS
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (follow_the_step, {}),
        (follow_the_step, {**FRAGMENTS, "max_episode_length": 4, "check_finite": True}),
        (SwappableSums(), {"max_episode_length": 4}),
        (SwappableSums(), FRAGMENTS),
        (SwappableSums(), {**FRAGMENTS, "inference": "parent"}),
        (OneSum(), FRAGMENTS),
        (Sums(), {"worker_class": Stepwise}),
        (follow_the_step, {"worker_args": {"record_state": lambda env: env.t}}),
    ],
)
def test_a_policy_that_draws_nothing_gives_the_ordinary_batches(make_local, env, policy, options):
    ordinary = make_local(policy, CodedEnv, n_envs=5, **options)
    concurrent = make_local(policy, env, n_envs=5, concurrent_envs=True, **options)
    for steps in 60, 10, 130:
        expected, found = (own.obtain_samples(0, steps) for own in (ordinary, concurrent))
        assert without_ids(found) == without_ids(expected)
    expected, found = (own.obtain_exact_episodes(7) for own in (ordinary, concurrent))
    assert without_ids(found) == without_ids(expected)


@INFERENCE
@pytest.mark.parametrize("quota", ["fixed", "balanced"])
def test_fragments_run_on_from_call_to_call(make_any, inference, quota):
    options = {**FRAGMENTS, "worker_args": {"timesteps_per_call": 2}, "quota": quota}
    sampler = make_any(
        CodedPolicy(), Uneven, n_envs=4, concurrent_envs=True, inference=inference, **options
    )
    batches = [sampler.obtain_samples(0, 80, {"value": value}) for value in range(4)]
    for value, batch in enumerate(batches):
        check_coded(batch)
        assert set(batch.agent_infos["value"]) == {value} and len(batch.rewards) >= 80
        steps = np.bincount(batch.worker_ids * 4 + batch.env_ids, batch.lengths)
        assert len(steps) == 8 and not any(steps % 2)
        assert quota == "balanced" or batch.time_major().rewards.shape == (10, 8)
    check_no_step_lost(batches)


@INFERENCE
def test_a_stream_keeps_each_envs_memory(make_processes, inference):
    options = {"n_envs": 3, "concurrent_envs": True, "inference": inference, **FRAGMENTS}
    sampler = make_processes(SwappableSums(), AsyncUneven, **options)
    with sampler.stream(12) as stream:
        batches = [next(stream) for _ in range(4)]
        stream.update({"value": 1})
        while not batches[-1].agent_infos["value"].all():
            batches.append(next(stream))
    for batch in batches:
        check_coded(batch)
    check_sums(batches)
    check_no_step_lost(batches)


@KINDS
def test_a_stream_updates_each_env_while_the_others_are_in_their_steps(make_local, env):
    options = {"n_workers": 1, "n_envs": 4, "concurrent_envs": True, **FRAGMENTS}
    with make_local(CodedPolicy(), env, **options).stream(20) as stream:
        batches = [next(stream)]
        stream.update(None, env_update=mps.SetTaskUpdate(env, 7))
        batches += [next(stream) for _ in range(6)]
    for batch in batches:
        check_coded(batch)
    check_no_step_lost(batches)
    assert set(batches[-1].episode_infos["task"]) == {7}


@pytest.mark.slow
@INFERENCE
def test_an_lstm_replays_what_it_did(make_local, inference):
    import torch

    from mpsampler.integrations.torch import RecurrentPolicy

    class Head(torch.nn.Linear):
        def forward(self, features):
            return torch.distributions.Categorical(logits=super().forward(features))

    def make_env():
        return gymnasium.wrappers.TransformObservation(Uneven(), np.sin, None)

    actions = gymnasium.spaces.Discrete(1000)
    policy = RecurrentPolicy(torch.nn.LSTM(5 + 1000 + 1, 8), Head(8, 1000), feed_back=actions)
    options = {"n_envs": 4, "concurrent_envs": True, "inference": inference, **FRAGMENTS}
    sampler = make_local(policy, make_env, **options)
    for _ in range(3):
        batch = sampler.obtain_samples(0, 56)
        replayed = policy.log_probs(batch).detach()
        assert np.allclose(replayed, batch.agent_infos["log_prob"], atol=1e-5)


def test_a_new_policy_starts_with_no_memory(make_local):
    samplers = [
        make_local(SwappableSums(), Uneven, n_envs=6, concurrent_envs=concurrent, **FRAGMENTS)
        for concurrent in (False, True)
    ]
    for value in range(4):
        expected, found = (own.obtain_samples(0, 36, SwappableSums(value)) for own in samplers)
        assert without_ids(found) == without_ids(expected)


def test_the_filter_sees_each_observation_once(make_local):
    samplers = [
        make_local(
            zero_policy,
            Uneven,
            n_envs=4,
            observation_filter=mps.MeanStdFilter(),
            concurrent_envs=concurrent,
            **FRAGMENTS,
        )
        for concurrent in (False, True)
    ]
    for _ in range(3):
        expected, found = (own.obtain_samples(0, 80) for own in samplers)
        assert np.allclose(found.observations, expected.observations)
        assert np.allclose(found.last_observations, expected.last_observations)
    assert abs(found.observations[:, 2].mean()) < 1


@KINDS
def test_seeded_episodes_repeat_and_keep_their_order(make_local, env):
    def tagged(env):
        env.tag = 1  # or its first reset would draw one
        return env

    expected = make_local(follow_the_step, tagged(CodedEnv())).obtain_episodes(11, seed=3)
    sampler = make_local(follow_the_step, tagged(env()), n_envs=3, concurrent_envs=True)
    found = sampler.obtain_episodes(11, seed=3)
    assert found.lengths.tolist() == expected.lengths.tolist()
    assert found.rewards.tolist() == expected.rewards.tolist()


@pytest.mark.parametrize("n_envs", [1, 6])
@INFERENCE
def test_a_group_shares_its_prompt_but_not_its_noise(make_local, n_envs, inference):
    def sample(observations):
        return np.random.normal(size=(len(observations), 1))

    options = {"concurrent_envs": True, "inference": inference, "max_episode_length": 2}
    sampler = make_local(sample, "Pendulum-v1", n_envs=n_envs, **options)
    batch = sampler.obtain_episodes(12, reset_seeds=np.repeat([5, 6, 7], 4))
    prompts = [gymnasium.make("Pendulum-v1").reset(seed=seed)[0] for seed in (5, 6, 7)]
    assert np.array_equal(batch.observations[::2], np.repeat(prompts, 4, 0))
    assert len(np.unique(batch.actions)) == 24


def test_each_episode_may_have_its_own_parameters(make_local):
    parameters = [{"value": value} for value in range(5)]
    sampler = make_local(SwappableSums(), AsyncUneven, n_envs=3, concurrent_envs=True)
    batch = sampler.obtain_episodes(5, parameters=parameters)
    assert batch.agent_infos["value"].tolist() == np.repeat(range(5), batch.lengths).tolist()
    check_sums([batch, sampler.obtain_episodes(6)])


@SCRIPTED
@INFERENCE
def test_no_env_waits_for_another(make_processes, env, inference):
    """The first env's reset, and the second's first step, last until all others are at the end."""
    others = [f"{name}-3" for name in "cdef"]
    needs = {"a": {0: others}, "b": {1: others}}
    envs = [functools.partial(env, name, needs.get(name, ())) for name in "abcdef"]
    options = {"n_envs": 3, "concurrent_envs": True, "inference": inference}
    batch = make_processes(CodedPolicy(), [envs[:3], envs[3:]], **options).obtain_episodes(6)
    check_coded(batch, whole=True)
    assert batch.lengths.tolist() == [3] * 6


@pytest.mark.parametrize("env", [Bound, AsyncBound])
def test_an_env_stays_on_one_thread_or_in_one_task(env, caplog):
    before = set(threading.enumerate())
    with mps.LocalSampler(zero_policy, env, n_workers=1, n_envs=3, concurrent_envs=True) as sampler:
        check_coded(sampler.obtain_samples(0, 30))
        sampler.obtain_episodes(1, env_update=mps.SetTaskUpdate(env, 100))
        if env is Bound:
            assert min(sampler.call("level")) == 100
            sampler.obtain_episodes(1, env_update=mps.SetAttrUpdate(level=500))
            assert min(sampler.call("level")) == 500
        else:
            assert sampler.call("task") == [100] * 3 and len(set(sampler.call("check"))) == 1
            wait_until(lambda: len(set(threading.enumerate()) - before) == 1)
        check_coded(sampler.obtain_samples(0, 30, env_update=env))
    assert len(list(Path().glob("closed-*"))) >= 3 and not caplog.records
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_any_number_of_async_envs_may_block_in_threads(make_local):
    class Meeting(CodedEnv):
        async def step(self, action):
            await asyncio.to_thread(self.barrier.wait, 30)
            return super().step(action)

    sampler = make_local(zero_policy, Meeting(1, 1), n_workers=1, n_envs=40, concurrent_envs=True)
    Meeting.barrier = threading.Barrier(40)
    check_coded(sampler.obtain_episodes(40), whole=True)


def test_an_observation_may_be_a_buffer_that_cannot_be_pickled(make_local):
    def make_env():
        return gymnasium.wrappers.TransformObservation(Uneven(), memoryview, None)

    sampler = make_local(CodedPolicy(), make_env, n_envs=2, concurrent_envs=True)
    check_coded(sampler.obtain_episodes(4), whole=True)


def test_a_wrapper_may_pass_an_async_env_through(make_local):
    sampler = make_local(
        CodedPolicy(), lambda: gymnasium.Wrapper(AsyncUneven()), n_envs=3, concurrent_envs=True
    )
    check_coded(sampler.obtain_samples(0, 50), whole=True)


def test_envs_have_the_callers_numpy_settings(make_processes):
    with np.errstate(divide="raise"):
        sampler = make_processes(zero_policy, [Uneven, AsyncUneven], concurrent_envs=True)
    assert sampler.call(lambda env: np.geterr()["divide"]) == ["raise"] * 2


class Changing(SwappableSums):
    def observe(self, actions, rewards):
        self.state = np.c_[self.state, rewards]


class OwnWorker:
    update_agent = update_env = rollout = shutdown = print

    def __init__(self, **arguments):
        pass


@pytest.mark.parametrize(
    ("policy", "env", "options", "words"),
    [
        (Sums(), Uneven, {"n_envs": 2}, "needs get_row_states and set_row_states"),
        (Changing(), Uneven, {"n_envs": 2}, "same keys and shapes"),
        (zero_policy, lambda: gymnasium.make_vec("CartPole-v1", 2), {}, "into a vector env"),
        (zero_policy, Uneven, {"worker_class": OwnWorker}, "steps its env itself"),
        (zero_policy, lambda: gymnasium.wrappers.TimeLimit(AsyncUneven(), 5), {}, "cannot wrap"),
        (zero_policy, AsyncUneven, {"concurrent_envs": False}, "needs concurrent_envs=True"),
        (
            zero_policy,
            lambda: gymnasium.Wrapper(AsyncUneven()),
            {"concurrent_envs": False},
            "needs concurrent_envs=True",
        ),
    ],
)
def test_what_cannot_work_is_refused(make_local, policy, env, options, words):
    with pytest.raises(mps.SamplerError, match=words):
        make_local(policy, env, **{"concurrent_envs": True, **options}).obtain_samples(0, 10)
