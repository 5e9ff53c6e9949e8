"""A worker starts and ends as the caller's own process would."""

import atexit
import gzip
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import mpsampler
from mpsampler.ipc.process import keeper
from tests.failures.helpers import ROOT, run_python
from tests.ipc.helpers import ask, handler_raising, on_close, stop
from tests.systems import WINDOWS

PRELUDE = """
import os, sys
from tests.ipc.helpers import *
workers = Workers()
"""


def test_stop_is_a_clean_exit_of_the_worker_and_not_of_the_parent(workers, method):
    def leave_things_open():
        atexit.register(Path("atexit").touch)
        threading.Timer(0.2, Path("thread").touch).start()
        sys.kept = [tempfile.TemporaryDirectory(dir="."), open("log", "w")]  # noqa: SIM115
        sys.kept.append(gzip.open("log.gz", "wt"))  # noqa: SIM115
        for file in sys.kept[1:]:
            file.write("worker")
        return sys.kept[0].name

    parents_handler = atexit.register(Path("parent's atexit").absolute().touch)
    with tempfile.TemporaryDirectory() as parents_folder, open("parent's log", "w") as parents_log:
        parents_log.write("once")
        process = workers.start(method, close_timeout=60)
        atexit.unregister(parents_handler)
        folder = ask(process, leave_things_open)
        assert stop(process) == "exited with code 0" and not process.cut_short
        assert os.path.isdir(parents_folder) and not os.path.exists(folder)
    assert set(os.listdir()) == {"atexit", "thread", "log", "log.gz", "parent's log"}
    assert Path("log").read_text() == "worker"
    if method == "fork":  # the interpreter's own exit may close the file under gzip first
        assert gzip.decompress(Path("log.gz").read_bytes()) == b"worker"
    assert Path("parent's log").read_text() == "once"


@pytest.mark.parametrize(("timeout", "closes"), [(0.1, False), (math.inf, True)])
def test_close_gets_its_time_or_is_reported(workers, timeout, closes):
    process = workers.start(close_timeout=timeout)
    ask(process, lambda: on_close(lambda: (time.sleep(0.1 if closes else 60), os.mkdir("closed"))))
    report = stop(process)
    assert report == (
        "exited with code 0" if closes else "was killed" if WINDOWS else "was killed by SIGKILL"
    )
    assert os.path.exists("closed") == closes != process.cut_short
    assert process.wait(time.monotonic()) == report


def test_each_part_of_closing_gets_its_own_time(workers):
    def close_slowly():
        for part in range(4):
            time.sleep(1)
            os.mkdir(f"closed {part}")
            keeper.report_closing()

    process = workers.start(close_timeout=2.5)
    ask(process, lambda: on_close(close_slowly))
    assert stop(process) == "exited with code 0" and len(os.listdir()) == 4


def test_workers_fork_from_one_interpreter_which_ends_with_its_last_user(workers, monkeypatch):
    monkeypatch.setenv("SET_FOR_THIS_TEST", "1")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")

    def look():
        return psutil.Process().parent().ppid(), os.getcwd(), os.umask(0), sorted(os.environ)

    first = ask(workers.start("exec"), look)
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    umask = os.umask(0o057)
    try:
        second = ask(workers.start("exec"), look)
    finally:
        os.umask(umask)
    assert first[0] == second[0] and second[1:3] == (os.getcwd(), 0o057) != first[1:3]
    assert "SET_FOR_THIS_TEST" in first[3] and "OMPI_COMM_WORLD_RANK" not in first[3]
    monkeypatch.setenv("SET_FOR_THIS_TEST", "2")
    assert ask(workers.start("exec"), look)[0] != first[0]
    workers.launchers[0].close()
    assert ask(workers.started[1], look)[0] == first[0]
    workers.launchers[1].close()
    assert not psutil.pid_exists(first[0])


def test_interpreter_flags_follow_from_a_zipped_package():
    archive = shutil.make_archive("lib", "zip", Path(mpsampler.__file__).parents[1], "mpsampler")
    Path("sitecustomize.py").write_text("raise SystemExit('-I must keep PYTHONPATH out')")
    script = f"""
import sys; sys.path[:0] = {archive!r}, {str(ROOT)!r}
{PRELUDE}
import mpsampler
os.environ["PYTHONPATH"] = os.getcwd()
def flags():
    return tuple(sys.flags), sys.warnoptions, sys._xoptions, mpsampler.__file__
process = workers.start("exec")
same = ask(process, flags) == flags() and ".zip" in mpsampler.__file__
print(same, stop(process))
process.release()
"""
    flags = ["-IBb", "-Werror::RuntimeWarning", "-Xutf8", "-Xint_max_str_digits=999", "-Xmine=1"]
    done = run_python(*flags, "-c", script)
    assert (done.stdout, done.stderr) == ("True exited with code 0\n", "")


def test_frozen_app_is_refused_unless_it_forks(workers, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(mpsampler.SamplerError, match=r'frozen.*start_method="fork"'):
        workers.start("exec")
    assert ask(workers.start("fork"), lambda: 6 * 7) == 42


@pytest.mark.slow
def test_openmp_neither_pins_workers_nor_hangs_them_after_a_fork(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    script = f"""{PRELUDE}
allowed = os.sched_getaffinity(0)
import torch
from mpsampler.ipc.process.resources import allowed_cpus
assert len(os.sched_getaffinity(0)) == 1 and allowed_cpus() == allowed

def add():
    return int((torch.ones(1000, 1000) + 1).sum()), torch.get_num_threads()

torch.set_num_threads(2)
add()
forked, fresh = workers.start("fork", threads=2), workers.start("exec")
assert ask(forked, add) == add() == (2_000_000, 2)
for process in forked, fresh:
    assert ask(process, lambda: os.sched_getaffinity(0)) == allowed
    assert ask(process, lambda: os.environ.get("OMP_PROC_BIND")) is None
workers.kill_all()
"""
    run_python("-c", script)


def test_forked_worker_can_print_although_another_thread_was_printing():
    script = f"""{PRELUDE}
import fcntl, threading
from mpsampler.ipc.process import openmp
from tests.failures.helpers import wait_until

reader, writer = os.pipe()
os.dup2(writer, 1)
sys.stdout = open(1, "w")
size = fcntl.fcntl(1, fcntl.F_GETPIPE_SZ) + 100_000

def block_a_printer():  # after the flush and before the fork
    threading.Thread(target=sys.stdout.buffer.write, args=[bytes(size)], daemon=True).start()
    os.read(reader, 1)

openmp.end_idle_threads = block_a_printer
process = workers.start("fork")
null = os.devnull
ask(process, lambda: (os.dup2(os.open(null, os.O_WRONLY), 1), print("a line", flush=True)))
os._exit(stop(process) != "exited with code 0")
"""
    run_python("-c", script)


def test_descriptor_limit_is_raised_as_far_as_it_goes_and_then_named():
    script = f"""{PRELUDE}
import resource, mpsampler
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 64))
try:
    while True:
        workers.start("fork")
except mpsampler.SamplerError as error:
    print(len(workers.started), "ulimit -n" in str(error), ask(workers.started[-1], lambda: 1))
workers.kill_all()
"""
    count, *rest = run_python("-c", script).stdout.split()
    assert int(count) >= 26 and rest == ["True", "1"]  # two descriptors each


@pytest.mark.parametrize(
    ("owner", "name", "method"),
    [
        (socket.socket, "send", "kill"),
        (socket.socket, "shutdown", "ask_to_stop"),
        (socket.socket, "recv", "wait"),
        (os, "killpg", "wait"),
    ],
)
def test_signal_handlers_error_reaches_the_caller(workers, monkeypatch, owner, name, method):
    process, error = workers.start(), TimeoutError("the caller's limit")
    ask(process, int)
    if method == "wait":
        process.ask_to_stop()
    with handler_raising(error) as interrupt, monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupt)
        with pytest.raises(TimeoutError) as caught:
            getattr(process, method)(*[time.monotonic()] * (method == "wait"))
    assert caught.value is error and stop(process) == "exited with code 0"


def test_signal_during_a_fork_reaches_the_caller_and_leaves_no_process():
    script = f"""{PRELUDE}
import psutil, pytest
with handler_raising(TimeoutError()) as interrupt, pytest.raises(TimeoutError):
    parent = os.getpid()
    os.register_at_fork(after_in_parent=lambda: os.getpid() == parent and interrupt())
    workers.start("fork")
assert not psutil.Process().children()
"""
    assert run_python("-c", script).stderr == ""


def test_signals_that_the_parent_blocks_reach_the_worker(workers):
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        process = workers.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    ask(process, int)
    assert stop(process) == "exited with code 0"
