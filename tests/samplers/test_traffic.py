"""What makes a sampler fast, guarded without a clock."""

import os
import pty
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import mpsampler as mps
from tests.doubles import CodedEnv, CodedPolicy, WideEnv, check_coded
from tests.failures.helpers import python_environment, run_python


def steady_stats(sampler, steps, update=None):
    stats = []
    for _ in range(14):
        batch = sampler.obtain_samples(0, steps, update)  # held through the next call
        stats.append(sampler.stats)
        assert sampler.stats.steps == len(batch.rewards)
    return stats[6:]


@pytest.mark.parametrize(
    ("worker_class", "lengths", "messages"),
    [(mps.FragmentWorker, (1, 9), 4), (mps.VecWorker, (5, 5), 8), (mps.VecWorker, (1, 9), 8)],
    ids=["fragments", "equal episodes", "varied episodes"],
)
def test_steps_never_travel_on_the_queues(make_processes, worker_class, lengths, messages):
    def factory():
        return WideEnv(shortest=lengths[0], longest=lengths[1])

    sampler = make_processes(CodedPolicy(), factory, n_envs=4, worker_class=worker_class)
    for stats in steady_stats(sampler, 800):
        assert (stats.messages, stats.segments_allocated) == (messages, 0)
        assert stats.queue_bytes < 2000  # the steps are 26 MB
        parts = stats.env, stats.policy, stats.update, stats.transport, stats.idle
        assert min(parts) >= 0 and sum(parts) == pytest.approx(stats.wall)


class CountsPickling:
    count = 0

    def __reduce__(self):
        CountsPickling.count += 1
        return int, ()


def test_large_update_is_serialised_once_and_none_sends_nothing(make_processes):
    class Sums(CodedPolicy):
        def set_param_values(self, params):
            self.value = int(params["weights"].sum())
            params["weights"][:] = 0  # its own copy

    sampler = make_processes(Sums(), CodedEnv, n_workers=3, worker_class=mps.FragmentWorker)
    update = {"weights": np.ones(10**6), "witness": CountsPickling()}
    CountsPickling.count = 0
    with_update = steady_stats(sampler, 3, update)
    assert CountsPickling.count == 14
    without = steady_stats(sampler, 3)
    assert set(sampler.obtain_samples(0, 3).agent_infos["value"]) == {10**6}
    assert all(s.queue_bytes < 3000 and not s.segments_allocated for s in with_update)
    assert all(s.queue_bytes < with_update[0].queue_bytes for s in without)


def test_memory_of_one_large_batch_is_given_back(make_processes):
    sampler = make_processes(CodedPolicy(), WideEnv, n_workers=1, worker_class=mps.FragmentWorker)

    def mapped():
        processes = psutil.Process(), psutil.Process(sampler.worker_pids[0])
        places = "/memfd:", "/dev/shm/"
        return [
            sum(m.size for m in p.memory_maps() if m.path.startswith(places)) for p in processes
        ]

    before = mapped()
    sampler.obtain_samples(0, 2000)
    assert all(now - then > 60e6 for now, then in zip(mapped(), before, strict=True))
    for _ in range(40):
        sampler.obtain_samples(0, 1)
    assert all(now - then < 5e6 for now, then in zip(mapped(), before, strict=True))


def test_fast_worker_covers_for_a_slow_one(make_processes, layout):
    class Slow(CodedEnv):
        def step(self, action):
            time.sleep(0.02)
            return super().step(action)

    sampler = make_processes(CodedPolicy(), [CodedEnv, Slow], quota="balanced", **layout)
    batch = sampler.obtain_samples(0, 3000)
    check_coded(batch)
    assert 0 < batch.lengths[batch.worker_ids == 1].sum() < 1000


@pytest.mark.parametrize("sampler_name", ["LocalSampler", "MultiprocessingSampler"])
def test_progress_bar_appears_only_on_a_terminal(sampler_name):
    script = f"""
import time, mpsampler as mps
from tests.doubles import *
def policy(observations):
    time.sleep(0.02)
    return [0]
mps.{sampler_name}(policy, CodedEnv, n_workers=1, progress=True).obtain_samples(0, 20, None)
"""
    assert run_python("-c", script).stderr == ""
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", script], stderr=theirs, env=python_environment(), check=True
    )
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "Sampling steps" in shown and "/20" in shown
