"""Choosing how episodes start, and changing envs without ending them."""

import os
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest

import mpsampler as mps
from tests import games
from tests.contract.parent_inference.helpers import Doubles, OwnWorker
from tests.contract.test_stream import FRAGMENTS, read
from tests.doubles import CodedEnv, CodedPolicy, check_coded, check_no_step_lost, zero_policy


class Levels(CodedEnv):
    """Reports the level that its reset was given, and spoils the options as some envs do."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation, {**info, "level": options.pop("level") if options else -1}


def new_levels(batch):
    return set(batch.episode_infos_by_episode["level"][batch.start_steps == 0].tolist())


def first_observations(batch):
    return [observations[0].tolist() for observations in batch.observations_list]


@pytest.mark.parametrize("inference", ["workers", "parent"])
def test_options_reach_every_later_reset_and_abandon_no_episode(make_local, layout, inference):
    options = {"level": 1}
    sampler = make_local(
        CodedPolicy(), Levels, reset_options=options, inference=inference, **layout
    )
    options["level"] = sampler.reset_options["level"] = 9
    batches = [sampler.obtain_samples(0, 90)]
    sampler.reset_options = {"level": 2}
    with sampler.stream(40) as stream:
        batches += read(stream, 2) + stream.drain()
    with pytest.raises(TypeError, match="reset_options must be a dict"):
        sampler.reset_options = 3
    assert sampler.reset_options == {"level": 2}
    sampler.reset_options = None
    batches.append(sampler.obtain_samples(0, 90))
    assert list(map(new_levels, batches)) == [{1}, {2}, {2}, {-1}]
    check_no_step_lost(batches)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"n_envs": 2},
        {"n_envs": 2, "worker_class": Doubles},
        {**FRAGMENTS, "inference": "parent"},
    ],
    ids=["one env", "two", "subclass", "parent"],
)
def test_episode_starts_as_a_plain_reset_with_its_seed_and_options(make_local, kwargs):
    sampler = make_local(zero_policy, "CartPole-v1", reset_options={"low": 0}, **kwargs)
    env, seeds = gym.make("CartPole-v1"), [42, 0, 42, 2**70, 7, 8, 9]
    narrow = {"low": -0.001, "high": 0.001}
    each = [{"high": high / 100} for high in range(6)] + [None]
    for given, used in (
        (None, [{"low": 0}] * 7),
        (narrow, [narrow] * 7),
        (each, [*each[:6], {"low": 0}]),
    ):
        batch = sampler.obtain_episodes(7, reset_seeds=seeds, reset_options=given)
        assert first_observations(batch) == [
            env.reset(seed=seed, options=options)[0].tolist()
            for seed, options in zip(seeds, used, strict=True)
        ]
    later = np.array(first_observations(sampler.obtain_samples(0, 200)))
    assert later.min() >= 0 and len(np.unique(later, axis=0)) == len(later)


def test_literal_seed_fixes_the_policys_noise_unless_there_is_a_seed(make_local):
    sampler = make_local(CodedPolicy(), lambda: CodedEnv(9, 9))

    def noise(seeds, **options):
        batch = sampler.obtain_episodes(len(seeds), reset_seeds=np.array(seeds), **options)
        return [tuple(actions) for actions in batch.actions_list]

    four, five, second, third = noise([4, 5, 4, 4])
    assert len({four, five, second, third}) == 4
    assert noise([5, 4, 4]) == [five, four, second]
    assert noise([4, 4], parameters=[None, None]) == [four, four]
    assert len({four, *noise([4, 4], seed=0)}) == 3


def test_games_get_literal_seeds(make_local):
    sampler = make_local(games.Legal(9), games.keeping_seeds(games.tictactoe))
    sampler.obtain_episodes(3, reset_seeds=[3, 1, 2])
    assert sampler.call("seeds") == [[3, 1], [2]]


def test_resets_that_cannot_work_are_refused(make_local):
    sampler = make_local(CodedPolicy(), Levels)
    for kwargs, error, match in (
        ({"reset_seeds": [1]}, ValueError, "1 items, but there are 2 episodes"),
        ({"reset_seeds": 1}, TypeError, "one item for each episode"),
        ({"reset_seeds": [1, -1]}, ValueError, "reset_seeds"),
        ({"reset_seeds": [1, 0.5]}, ValueError, "reset_seeds"),
        ({"reset_options": [{}, 1]}, TypeError, "must be a dict"),
        ({"reset_options": "ab"}, TypeError, "one item for each episode"),
    ):
        with pytest.raises(error, match=match):
            sampler.obtain_episodes(2, {"value": 1}, **kwargs)
    assert (sampler.agent_version, sampler.total_env_steps) == (0, 0)
    with pytest.raises(ValueError, match="resets its env itself"):
        make_local(CodedPolicy(), Levels, worker_class=OwnWorker, reset_options={})
    sampler = make_local(
        CodedPolicy(), lambda: gym.vector.SyncVectorEnv([Levels]), worker_class=mps.VecWorker
    )
    with pytest.raises(ValueError, match="resets itself"):
        sampler.reset_options = {"level": 1}


def test_attributes_are_set_in_mid_episode(make_local):
    sampler = make_local(CodedPolicy(), lambda: gym.Wrapper(CodedEnv(4, 9)), **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 12, None, mps.SetAttrUpdate(task=n)) for n in range(9)]
    per_env = [[None, mps.SetAttrUpdate(task=20), None], None]
    batches.append(sampler.obtain_samples(0, 12, None, per_env))
    check_no_step_lost(batches)
    assert sampler.call(lambda env: env.unwrapped.task) == [8, 20, 8, 8, 8, 8]
    with pytest.raises(mps.WorkerError, match="has the attribute 'typo'"):
        sampler.obtain_samples(0, 12, None, mps.SetAttrUpdate(task=30, typo=1))
    assert sampler.call("task") == [8, 20, 8, 8, 8, 8]
    with pytest.raises(TypeError, match="cannot be a worker's first"):
        make_local(CodedPolicy(), mps.SetAttrUpdate(task=1))


def test_curriculum_does_not_pile_up(make_local):
    sampler, sizes = make_local(CodedPolicy(), CodedEnv, **FRAGMENTS), []
    for count in 4, 100:
        for n in range(count):
            update = mps.SetAttrUpdate(task=n % 2) if n % 4 else mps.SetAttrUpdate(longest=8)
            sampler.obtain_samples(0, 1, None, update)
        sizes.append(len(sampler.__getstate__()["payloads"]))
    assert sizes[0] == sizes[1]


def test_options_and_attributes_survive_a_restart_and_pickling(make_processes):
    sampler = make_processes(CodedPolicy(), Levels, n_workers=1, **FRAGMENTS)
    sampler.reset_options = {"level": 3}
    for attributes in {"task": 1, "shortest": 2}, {"longest": 2}, {"task": 4}:
        sampler.obtain_samples(0, 3, None, mps.SetAttrUpdate(**attributes))
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    with pickle.loads(pickle.dumps(sampler)) as copy:
        for batch in sampler.obtain_samples(0, 12), copy.obtain_samples(0, 12):
            check_coded(batch)
            assert batch.lengths.tolist() == [2] * 6 and new_levels(batch) == {3}
            assert set(batch.episode_infos["task"]) == {4}


def test_call_passes_each_env_to_a_function(make_local):
    def rename(env, names, *, suffix):
        env.task = names.pop() + suffix
        return type(env).__name__

    sampler = make_local(CodedPolicy(), [CodedEnv, Levels], n_envs=2)
    assert sampler.call(rename, ["a"], suffix="b") == ["CodedEnv"] * 2 + ["Levels"] * 2
    assert sampler.call("task") == ["ab"] * 4
    with pytest.raises(mps.WorkerError, match=r"worker 0, env 0.*ZeroDivision"):
        sampler.call(lambda env: 1 / 0)
