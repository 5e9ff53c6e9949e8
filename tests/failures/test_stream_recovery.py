"""Workers that die or hang under a stream."""

import functools
import os
import signal
import threading
import time

import psutil
import pytest

import mpsampler as mps
from mpsampler.pool.pool import WorkerPool
from tests.contract.test_stream import FRAGMENTS, read, read_until, values_of, worker_of
from tests.doubles import STEP, TAG, CodedEnv, CodedPolicy, WideEnv, check_coded, check_no_step_lost
from tests.failures.helpers import Cued, cue, wait_until


def tags(batches, worker):
    return {tag for b in batches if worker_of(b) == worker for tag in b.observations[:, TAG]}


def slow_to_rebuild(folder, mishap):
    wait_until(lambda: not (folder / "hold").exists())
    return Cued(folder, mishap)


@pytest.mark.parametrize("inference", ["workers", "parent"])
@pytest.mark.parametrize("mishap", ["kill", "gil"])
def test_lost_worker_is_rebuilt_while_the_other_goes_on(
    make_processes, tmp_path, caplog, mishap, inference
):
    envs = [WideEnv, functools.partial(slow_to_rebuild, tmp_path, mishap)]
    timeout = 1.5 if mishap == "gil" else None
    sampler = make_processes(
        CodedPolicy(), envs, step_timeout=timeout, inference=inference, **FRAGMENTS
    )
    pids, seen, meanwhile, position = sampler.worker_pids, [set(), set()], 0, {}
    with sampler.stream(15, {"value": 5}) as stream:
        for batch in stream:  # too many to keep
            check_coded(batch)
            assert values_of(batch) == (5, 1)
            check_continues(batch, position)
            worker = worker_of(batch)
            if worker == 1 and not seen[1]:
                (tmp_path / "hold").touch()
                cue(tmp_path)
            seen[worker] |= tags([batch], worker)
            meanwhile += worker == 0 and bool(seen[1]) and not (tmp_path / "cue0").exists()
            if meanwhile > 4:
                (tmp_path / "hold").unlink(missing_ok=True)
            if len(seen[1]) == 6:
                break
    assert len(seen[0]) == 3 and meanwhile > 4  # more than could have been ready
    assert sampler.restarts == 1 and sampler.worker_pids[0] == pids[0]
    [record] = caplog.records
    assert "Restarting: worker 1" in record.getMessage()


def check_continues(batch, position):
    for entry in batch.split():
        tag = entry.observations[0, TAG]
        assert entry.start_steps[0] == position.get(tag, 0)
        ended = entry.terminations[-1] or entry.truncations[-1]
        position[tag] = 0 if ended else entry.last_observations[0, STEP]


def test_death_of_a_paused_worker_loses_none_of_its_batches(make_processes):
    sampler = make_processes(CodedPolicy(), WideEnv, **FRAGMENTS)
    with sampler.stream(30) as stream:
        wait_until(lambda: stream.pending == 4)
        os.kill(sampler.worker_pids[1], signal.SIGKILL)
        stream.update({"value": 3})
        old, new = read(stream, 4), next(batch for batch in stream if worker_of(batch) == 1)
    for batch in *old, new:
        check_coded(batch)
    check_no_step_lost([*old, new])
    assert sorted(map(worker_of, old)) == [0, 0, 1, 1] and not tags(old, 1) & tags([new], 1)
    assert values_of(new) == (3, 1) and sampler.restarts == 1


def test_death_while_holding_steps(make_processes, monkeypatch):
    sampler = make_processes(CodedPolicy(), WideEnv, n_workers=1, n_envs=2)
    follow_up, victims = WorkerPool.follow_up, sampler.worker_pids

    def kill_first(*args):
        if victims:
            os.kill(victims.pop(), signal.SIGKILL)
        follow_up(*args)

    monkeypatch.setattr(WorkerPool, "follow_up", kill_first)
    with sampler.stream(60) as stream:
        batches = read(stream, 3)
    for batch in batches:
        check_coded(batch, whole=True)
    check_no_step_lost(batches)
    assert sampler.restarts == 1


def test_too_many_deaths_end_the_stream(make_processes, tmp_path):
    env = functools.partial(Cued, tmp_path, "kill")
    sampler = make_processes(CodedPolicy(), env, n_workers=1, max_restarts=0, **FRAGMENTS)
    with sampler.stream(30) as stream:
        wait_until(lambda: stream.pending == 2)
        cue(tmp_path)
        batches = [next(stream)]
        wait_until(lambda: sampler.worker_pids == [None])
        with pytest.raises(mps.WorkerError, match="max_restarts=0"):
            stream.drain()
        batches += stream.drain()
    assert len(batches) == 2
    check_no_step_lost([*batches, sampler.obtain_samples(0, 30)])


def test_bad_update_retires_nobody(make_processes, tmp_path):
    class Waits(CodedEnv):
        def step(self, action):
            wait_until((tmp_path / "go").exists)
            return super().step(action)

    sampler = make_processes(
        CodedPolicy(), [CodedEnv, Waits], on_error="restart", max_restarts=0, **FRAGMENTS
    )
    with sampler.stream(6) as stream, pytest.raises(mps.WorkerError, match="KeyError"):
        next(stream)
        stream.update({"typo": 1})
        read(stream, stream.pending)
        wait_until(lambda: sampler.worker_pids[0] is None)
        (tmp_path / "go").touch()  # worker 1 ends a batch that it began before the update
        read_until(stream, lambda _: False)
    assert sampler.obtain_exact_episodes(1).worker_ids.tolist() == [0, 1]


def test_nothing_wakes_while_all_workers_are_paused(make_processes):
    sampler = make_processes(CodedPolicy(), CodedEnv, **FRAGMENTS)
    with sampler.stream(6) as stream:
        read(stream, 50)
        wait_until(lambda: stream.pending == 4)
        [thread] = [thread for thread in threading.enumerate() if thread.name == "mpsampler"]
        tasks = [psutil.Process(pid) for pid in (*sampler.worker_pids, thread.native_id)]

        def wake_ups():
            return [task.num_ctx_switches() for task in tasks]

        def all_stay_asleep():
            before = wake_ups()
            time.sleep(0.3)
            asleep = all(task.status() == psutil.STATUS_SLEEPING for task in tasks)
            return asleep and wake_ups() == before

        wait_until(all_stay_asleep, 5)
