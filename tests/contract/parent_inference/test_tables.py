"""Observations and answers go through shared tables when the policy acts in the parent."""

import itertools

import numpy as np
import pytest

import mpsampler as mps
from mpsampler.ipc.waiting import ORDERED
from tests.contract.parent_inference.helpers import Hashes
from tests.contract.test_stream import FRAGMENTS
from tests.doubles import (
    STEP,
    CodedEnv,
    WideEnv,
    check_coded,
    check_no_step_lost,
)
from tests.failures.helpers import wait_until


def test_one_half_steps_while_the_other_waits_for_its_actions(make_processes, tmp_path):
    class Marks(CodedEnv):
        def step(self, action):
            (tmp_path / "stepped").touch()
            return super().step(action)

    def policy(observations):
        sizes.append(len(observations))
        if len(sizes) == 2:  # the first call for the second half
            wait_until((tmp_path / "stepped").exists)
        return np.zeros(len(observations), int)

    sizes = []
    sampler = make_processes(
        policy, Marks, inference="parent", n_envs=4, worker_class=mps.FragmentWorker
    )
    check_coded(sampler.obtain_samples(0, 24))
    assert sizes == [4] * 6  # two envs of each worker at a time


@pytest.mark.parametrize("keeps_from", [0, 7])
def test_observations_that_the_policy_keeps_never_change(make_processes, keeps_from):
    def policy(observations):
        if (calls := next(counter)) >= keeps_from:
            kept.append((observations[:, :9], observations[:, :9].copy()))
        return np.full(len(observations), calls % 5)

    kept, counter = [], itertools.count()
    sampler = make_processes(policy, WideEnv, inference="parent", **FRAGMENTS)
    batches = [sampler.obtain_samples(0, 60) for _ in range(3)]
    check_no_step_lost(batches)
    assert len(kept) == 60 - keeps_from and all((view == own).all() for view, own in kept)


def test_ticks_take_no_messages_and_infos_may_change_their_form(make_processes, make_local):
    class Fickle(Hashes):
        def get_actions(self, observations):
            actions, infos = super().get_actions(observations)
            if self.value:
                step = observations[:, STEP]
                infos |= {"step": step} if step.max() % 3 else {"step": step.astype(object)}
                infos |= {"even": step} if step.max() % 2 else {}
            return actions, infos

    sampler = make_processes(Fickle(), CodedEnv, inference="parent", **FRAGMENTS)
    for _ in range(2):
        sampler.obtain_samples(0, 600)
    assert sampler.stats.messages == (4 if ORDERED else 808)
    batch = sampler.obtain_samples(0, 600, {"value": 1})
    check_coded(batch)
    steps, infos = batch.observations[:, STEP], batch.agent_infos
    assert infos["step"].tolist() == steps.tolist() and (infos["chose"] == batch.actions).all()
    assert (infos["even"] == steps * infos["_even"]).all() and 0 < infos["_even"].mean() < 1


def test_a_skipped_episode_does_not_cost_the_other_half_its_tables(make_processes, tmp_path):
    class Fails(CodedEnv):
        def reset(self, *, seed=None, options=None):
            self.fails = seed == 13
            return super().reset(seed=seed)

        def step(self, action):
            if self.fails:
                wait_until((tmp_path / "2").exists)  # the other half's first answer is under way
                raise RuntimeError
            return super().step(action)

    def policy(observations):
        (tmp_path / str(next(calls))).touch()
        return observations[:, STEP].astype(int) + 7

    calls = itertools.count(1)
    sampler = make_processes(policy, Fails, inference="parent", n_workers=1, n_envs=2)
    for seeds in [13, 1], [2, 3]:
        batch = sampler.obtain_episodes(2, reset_seeds=seeds, errors="skip")
        assert len(batch.failures) == seeds.count(13)
        assert (batch.actions == batch.observations[:, STEP] + 7).all()
