"""Observation filters against numpy over the raw observations."""

import itertools
import os
import pickle
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import mpsampler as mps
from mpsampler.data.multi_agent import env_steps_of
from mpsampler.samplers import collect
from tests.contract.test_multi_agent import FRAGMENTS, insects
from tests.doubles import CodedEnv, zero_policy
from tests.failures.helpers import wait_until
from tests.games import ComeAndGo


class Offset(CodedEnv):
    """Its observations are far from zero, and each info holds them raw."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(
            x=spaces.Box(-np.inf, np.inf, (2,), np.float64),
            pixels=spaces.Box(0, 255, (2, 2), np.uint8),
            kind=spaces.Discrete(3),
            action_mask=spaces.Box(0, 1, (2,), np.int8),
        )

    def observe(self, action):
        self.latest = self.observation_space.sample()
        self.latest["x"] += [1e9, 0]
        return self.latest

    def step(self, action):
        before = {f"raw_{key}": value for key, value in self.latest.items()}
        *result, _ = super().step(action)
        return *result, {**before, "next_x": self.latest["x"]}


class Sees:
    def get_actions(self, observations):
        return zero_policy(observations), {"x": observations["x"]}


def check_statistics(observation_filter, batches):
    assert observation_filter.count == sum(len(batch.rewards) for batch in batches)
    assert set(observation_filter.mean) == {"x", "pixels"}
    for key in "x", "pixels":
        raw = np.concatenate([batch.env_infos[f"raw_{key}"] for batch in batches])
        np.testing.assert_allclose(observation_filter.mean[key], raw.mean(0), rtol=1e-12, atol=1e-9)
        np.testing.assert_allclose(observation_filter.std[key], raw.std(0), rtol=1e-5)


def test_statistics_are_frozen_in_a_call_and_merged_after_it(make_sampler):
    given = mps.MeanStdFilter(clip=2)
    sampler = make_sampler(Sees(), Offset, observation_filter=given)
    batches = [sampler.obtain_samples(0, 100, None)]
    assert (batches[0].observations["pixels"] == batches[0].env_infos["raw_pixels"]).all()
    for call in lambda: sampler.submit(50, None).result(), lambda: sampler.obtain_exact_episodes(4):
        frozen = sampler.observation_filter
        batch = call()
        check_statistics(frozen, batches)
        batches.append(batch)
        for got, raw in (batch.observations, "raw_x"), (batch.next_observations, "next_x"):
            expected = (batch.env_infos[raw] - frozen.mean["x"]) / (frozen.std["x"] + 1e-8)
            np.testing.assert_allclose(got["x"], expected.clip(-2, 2))
        assert (batch.agent_infos["x"] == batch.observations["x"]).all()
        raw = {key: batch.env_infos[f"raw_{key}"] for key in batch.observations}
        for key, values in frozen(raw).items():
            assert values.dtype == batch.observations[key].dtype
            assert (values == batch.observations[key]).all()
        assert (batch.observations["action_mask"] == raw["action_mask"]).all()
    sampler.obtain_episodes(3, None)
    check_statistics(sampler.observation_filter, batches)
    assert given.count == 0 and sampler.env_spec.observation_space["pixels"].dtype == np.float32


def test_each_step_counts_once_across_restarts_errors_and_pickling(make_processes):
    sampler = make_processes(Sees(), Offset, n_envs=2, observation_filter=mps.MeanStdFilter())
    batches = [sampler.obtain_samples(0, 3000, None)]
    os.kill(sampler.worker_pids[1], signal.SIGKILL)
    with pytest.raises(mps.WorkerError):
        sampler.obtain_samples(0, 100, [Sees(), lambda obs: 1 / 0])
    batches.append(sampler.obtain_samples(0, 100, Sees()))
    check_statistics(sampler.observation_filter, batches)
    with pickle.loads(pickle.dumps(sampler)) as copy:
        batches.append(copy.obtain_samples(0, 100, None))
        check_statistics(copy.observation_filter, batches)


@pytest.mark.parametrize("worker_class", [mps.VecWorker, mps.FragmentWorker])
def test_vector_envs_filler_steps_are_not_counted(make_local, worker_class):
    sampler = make_local(
        Sees(),
        lambda: gym.vector.SyncVectorEnv([Offset] * 3),
        worker_class=worker_class,
        observation_filter=mps.MeanStdFilter(),
    )
    batches = [sampler.obtain_samples(0, n, None) for n in (100, 6, 6, 50)]
    check_statistics(sampler.observation_filter, batches)


def test_each_policy_has_its_own_filter(make_local):
    filtered = make_local(insects(), ComeAndGo, observation_filter=mps.MeanStdFilter(), **FRAGMENTS)
    plain = make_local(insects(), ComeAndGo, **FRAGMENTS)  # these policies ignore what they see
    raws = []
    for _ in range(3):
        frozen = filtered.observation_filter
        batch, raw = filtered.obtain_samples(0, 40, None), plain.obtain_samples(0, 40, None)
        raws.append(raw)
    assert (batch["ant"].last_observations == frozen["ant"](raw["ant"].last_observations)).all()
    assert (batch["ant"].observations == frozen["ant"](raw["ant"].observations)).all()
    bees = mps.MultiAgentBatch.concatenate(*raws)["bee"].observations["observation"]
    np.testing.assert_allclose(filtered.observation_filter["bee"].std["observation"], bees.std(0))
    resumed = make_local(insects(), ComeAndGo, observation_filter=filtered.observation_filter)
    assert resumed.observation_filter["bee"].count == len(bees)


def test_non_finite_statistics_are_refused(make_local):
    def broken():
        return gym.wrappers.TransformObservation(CodedEnv(), lambda obs: obs * 1e300, None)

    sampler = make_local(zero_policy, CodedEnv, observation_filter=mps.MeanStdFilter())
    sampler.obtain_samples(0, 50, None)
    before = sampler.observation_filter
    with np.errstate(over="ignore"), pytest.raises(mps.SamplerError, match="NaN or infinite"):
        sampler.obtain_samples(0, 50, None, broken)
    assert sampler.observation_filter is before


def test_filter_can_be_handed_to_another_sampler(make_local):
    def make(**kwargs):
        return make_local(Sees(), Offset, observation_filter=mps.MeanStdFilter(**kwargs))

    trainer, evaluator = make(keys=["x"]), make(keys=["x"])
    trainer.obtain_samples(0, 500, None)
    evaluator.observation_filter = trainer.observation_filter
    batch = evaluator.obtain_episodes(9, None)
    assert (
        abs(batch.observations["x"].mean()) < 1 and batch.observations["pixels"].dtype == np.uint8
    )
    with pytest.raises(ValueError, match="keys"):
        evaluator.observation_filter = mps.MeanStdFilter()
    with pytest.raises(mps.WorkerError, match=r"no Box to normalise under the keys \['kind'\]"):
        make(keys=["kind"])


def test_an_interrupted_drain_counts_none_of_its_batches(make_processes, monkeypatch):
    def interrupt_at_third(batch):
        if next(counted) == 2:
            raise KeyboardInterrupt
        return env_steps_of(batch)

    sampler = make_processes(
        zero_policy, CodedEnv, n_workers=1, observation_filter=mps.MeanStdFilter()
    )
    with sampler.stream(4, max_pending=3) as stream:
        given, counted = len(next(stream).rewards), itertools.count()
        wait_until(lambda: stream.pending == 3)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(collect, "env_steps_of", interrupt_at_third)
            stream.drain()
    assert sampler.observation_filter.count == sampler.total_env_steps == given
