"""Samplers in the ranks of a distributed training."""

import os
import pickle

import numpy as np

import mpsampler as mps


def push_left(observations):
    return np.zeros(len(observations), int)


def become_rank(monkeypatch, rank):
    for name, value in {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))


def test_ranks_share_a_machines_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr("mpsampler.ipc.process.resources._cgroups", lambda *_: [])
    assert mps.WorkerFactory().n_workers == 8
    become_rank(monkeypatch, 1)
    assert mps.WorkerFactory().n_workers == 4


def test_ranks_with_one_seed_or_one_pickle_do_not_repeat_each_other(monkeypatch):
    def new():
        return mps.LocalSampler(push_left, "CartPole-v1", n_workers=2, seed=0)

    def observations(sampler):
        with sampler:
            batches = sampler.obtain_samples(0, 40), sampler.obtain_episodes(2)
        return {row.tobytes() for batch in batches for row in batch.observations}

    with new() as sampler:
        saved = pickle.dumps(sampler)
    alone, seen = observations(new()), []
    for rank in 0, 1, 1:
        become_rank(monkeypatch, rank)
        seen.append(observations(new()) | observations(pickle.loads(saved)))
    assert alone < seen[0] and not seen[0] & seen[1] and seen[1] == seen[2]
