"""Interrupts, and what is left when a parent ends."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import mpsampler as mps
from mpsampler.ipc.system import host
from tests.doubles import CodedEnv, CodedPolicy, WideEnv, check_coded
from tests.failures.helpers import (
    IN_ITS_OWN_TERMINAL,
    Cued,
    alive,
    cue,
    keeper_of,
    run_python,
    start_script,
    wait_until,
)
from tests.systems import WINDOWS, WINE

PARENT = """
    import os, time
    import mpsampler as mps
    from tests.doubles import CodedPolicy
    from tests.failures.helpers import Cued, cue, start_daemon, wait_until, Path

    class HasChildren(Cued):
        def __init__(self, where="step"):
            super().__init__(".", "gil", where)
            self.child = start_daemon()

    envs = [HasChildren, lambda: HasChildren("nowhere")]  # on Windows, two could remove one cue
    sampler = mps.MultiprocessingSampler(CodedPolicy(), envs, n_workers=2)
    sampler.obtain_samples(0, 200, None)
    cue(Path("."))
    sampler.submit(200, None)
    wait_until(lambda: not os.path.exists("cue0"))
    # As a DataLoader does. It outlives the parent.
    loader = os.fork() if hasattr(os, "fork") else start_daemon().pid
    if loader == 0:
        time.sleep(600)
    print(loader)
    ending = input()
    if ending == "raise":
        raise KeyError("the learner failed")
    if ending == "close":
        sampler.close()
        print("closed")
        input()
"""


@pytest.mark.parametrize("ending", ["return", "raise", "close", "SIGKILL"])
def test_nothing_is_left_however_the_parent_ends(ending):
    with start_script(PARENT) as parent:
        loader = psutil.Process(int(parent.stdout.readline()))
        family = [p for p in psutil.Process(parent.pid).children(recursive=True) if p != loader]
        try:
            assert len(family) >= 6
            if ending == "SIGKILL":
                parent.kill()
            else:
                print(ending, file=parent.stdin, flush=True)
            wait_until(lambda: not alive(family), seconds=15)
            if ending == "close":
                assert parent.stdout.readline() == "closed\n"
        finally:
            for process in alive([loader, *family]):
                process.kill()
            parent.kill()
    assert len(list(Path().glob("closed-*"))) == 1  # the other env is stuck in C code


def test_no_file_in_dev_shm_is_mapped(make_processes):
    sampler = make_processes(CodedPolicy(), WideEnv)
    sampler.obtain_samples(0, 100)
    maps = [m.path for pid in sampler.worker_pids for m in psutil.Process(pid).memory_maps()]
    assert any("mpsampler" in path for path in maps) and not any("/dev/shm" in p for p in maps)


def count_handles():
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


def test_dropped_sampler_stops_its_workers(tmp_path):
    sampler = mps.MultiprocessingSampler(CodedPolicy(), lambda: Cued(tmp_path, "kill"), n_workers=1)
    descriptors = count_handles()
    worker = psutil.Process(sampler.worker_pids[0])
    family = [worker, keeper_of(worker)]
    del sampler
    gc.collect()
    assert not any(process.is_running() for process in family)
    assert count_handles() < descriptors or WINE  # which counts none
    assert len(list(tmp_path.glob("closed-*"))) == 1


def test_killed_workers_children_are_ended(make_processes, tmp_path):
    def factory():
        # On macOS, one that has left the group can be found only while its parent lives.
        command = [sys.executable, "-Sc", "import time; time.sleep(600)"]
        Path("child").write_text(str(subprocess.Popen(command, start_new_session=host.LINUX).pid))
        return CodedEnv()

    sampler = make_processes(CodedPolicy(), factory, n_workers=1)
    child = psutil.Process(int((tmp_path / "child").read_text()))
    os.kill(sampler.worker_pids[0], signal.SIGKILL)
    wait_until(lambda: not alive([child]))


def test_forked_child_keeps_its_batch_and_leaves_the_workers_alone():
    script = """
import os, sys
import mpsampler as mps
from tests.doubles import *

sampler = mps.MultiprocessingSampler(
    CodedPolicy(), WideEnv, n_workers=1, worker_class=mps.FragmentWorker
)
batch = sampler.obtain_samples(0, 100, None)
expected = batch.observations.copy()
wait, go = os.pipe()
if os.fork() == 0:
    os.read(wait, 1)
    assert (batch.observations == expected).all()
    try:
        sampler.obtain_samples(0, 1, None)
    except mps.SamplerError as error:
        sampler.close()
        sys.exit("forked child" not in str(error))
    sys.exit(1)
del batch
for _ in range(3):
    sampler.obtain_samples(0, 100, None)
os.write(go, b"x")
assert os.wait()[1] == 0
check_coded(sampler.obtain_samples(0, 100, None))
assert sampler.restarts == 0
"""
    assert run_python("-c", script).stderr == ""


@pytest.mark.parametrize("call", ["obtain_samples(0, 5000, one)", "stream(5000, one)"])
def test_ctrl_c_interrupts_the_call_and_the_next_is_clean(call):
    script = f"""
        import pathlib, threading, time
        import mpsampler as mps
        from tests.doubles import *
        from tests.failures.helpers import press_ctrl_c, take_ctrl_c, wait_until

        take_ctrl_c()
        stepping = pathlib.Path("stepping")
        threading.Thread(target=lambda: (wait_until(stepping.exists, 90), press_ctrl_c())).start()

        class Slow(WideEnv):
            def step(self, action):
                if self.task:
                    stepping.touch()
                    time.sleep(0.2)
                return super().step(action)

        sampler = mps.MultiprocessingSampler(
            CodedPolicy(), Slow, n_workers=2, worker_class=mps.FragmentWorker
        )
        sampler.call("set_task", 1)
        one = dict(value=1)
        try:
            with sampler.{call} as stream:
                next(stream)
        except KeyboardInterrupt:
            sampler.call("set_task", 0)
            batch = sampler.obtain_samples(0, 5000, dict(value=2))
        check_coded(batch)
        assert set(batch.agent_infos["value"]) == {{2}} and not batch.start_steps.any()
        print(sampler.total_env_steps, sampler.restarts)
    """
    with start_script(script, **IN_ITS_OWN_TERMINAL) as parent:
        assert parent.communicate(timeout=120) == ("5000 0\n", "")


@pytest.mark.slow
def test_interrupt_at_any_moment_leaves_a_working_sampler(make_any, layout):
    sampler = make_any(CodedPolicy(), WideEnv, **layout)
    rng, interrupts = random.Random(0), 0
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for value in range(12):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.001, 0.005))
                for _ in range(500):
                    sampler.obtain_samples(0, 70, {"value": -1})
            except KeyboardInterrupt:
                interrupts += 1
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            batch = sampler.obtain_samples(0, 70, {"value": value})
            check_coded(batch)
            assert set(batch.agent_infos["value"]) == {value}
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert interrupts > 6 and sampler.restarts == 0


def test_close_fails_what_was_submitted(make_processes, tmp_path):
    sampler = make_processes(CodedPolicy(), lambda: Cued(tmp_path, "sleep"), n_workers=1)
    cue(tmp_path)
    futures = [sampler.submit(100, None) for _ in range(2)]
    assert not futures[1].done() and not futures[1].cancel()
    sampler.close()
    for future in futures:
        with pytest.raises(mps.SamplerError, match="closed"):
            future.result(timeout=30)


def test_callback_that_would_deadlock_is_refused(make_processes, tmp_path):
    def policy(observations):
        wait_until((tmp_path / "go").exists)
        return [0]

    def callback(future):
        with pytest.raises(mps.SamplerError, match="callback") as caught:
            sampler.call("task")
        errors.append(caught.value)

    sampler, errors = make_processes(policy, CodedEnv, n_workers=1), []
    first, second = sampler.submit(9), sampler.submit(9)
    first.add_done_callback(callback)
    (tmp_path / "go").touch()
    assert second.result(timeout=20) and len(errors) == 1


def test_idle_workers_are_never_woken(make_processes):
    sampler = make_processes(CodedPolicy(), CodedEnv)
    for _ in range(50):  # calls this short make the workers spin for the next
        sampler.obtain_samples(0, 2, None)
    workers = [psutil.Process(pid) for pid in sampler.worker_pids]
    wait_until(lambda: all(worker.status() == psutil.STATUS_SLEEPING for worker in workers))
    before = [worker.num_ctx_switches() for worker in workers]
    time.sleep(0.6)
    assert [worker.num_ctx_switches() for worker in workers] == before


@pytest.mark.parametrize("starts_anyway", [False, True])
def test_interrupt_while_submit_starts_its_thread(make_processes, monkeypatch, starts_anyway):
    sampler, held, start = make_processes(CodedPolicy(), CodedEnv), [], threading.Thread.start

    def interrupted(thread):
        held.append(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        sampler.submit(2000, {"value": 1})
    if starts_anyway:
        future = sampler.submit(10, {"value": 2})
        start(held[0])
        assert set(future.result().policy_versions) == {2}
        held[0].join()
    batch = sampler.obtain_samples(0, 10, None)
    assert set(batch.agent_infos["value"]) == set(batch.policy_versions) == {1 + starts_anyway}


def test_interrupt_inside_the_wait_for_a_new_thread_stays_an_interrupt(make_processes):
    sampler, fired = make_processes(CodedPolicy(), CodedEnv), []

    def interrupt(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_release_save" and not fired:
            fired.append(True)
            raise KeyboardInterrupt

    while not fired:  # the thread may have started before anybody waits for it
        try:
            sys.setprofile(interrupt)
            with contextlib.suppress(KeyboardInterrupt):
                sampler.stream(5).close()
        finally:
            sys.setprofile(None)
    assert len(sampler.obtain_samples(0, 10).rewards) >= 10


def test_fork_destroys_nothing_that_the_parents_exit_handlers_hold(tmp_path):
    script = """
import atexit, os, tempfile, mpsampler as mps
folder = tempfile.TemporaryDirectory(dir=".")
name = folder.name
atexit.register(folder.cleanup)
del folder
mps.MultiprocessingSampler(lambda o: [0], "CartPole-v1", n_workers=1, start_method="fork").close()
print(os.path.isdir(name))
"""
    assert run_python("-c", script).stdout == "True\n"
