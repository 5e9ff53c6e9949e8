"""The keeper reports how a worker ended, and ends whatever it left behind."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from mpsampler.ipc.system import processes
from tests.failures.helpers import MISHAPS, alive, keeper_of, wait_until
from tests.ipc.helpers import ask, stop, tell, wait_for_end
from tests.systems import CRASHED, KILLED


@pytest.mark.parametrize(
    ("mishap", "report"),
    [
        (lambda: os._exit(7), "exited with code 7"),
        (MISHAPS["kill"], KILLED),
        (lambda: signal.raise_signal(signal.SIGTERM), "was killed by SIGTERM"),
        (lambda: os.killpg(0, signal.SIGKILL), "lost its keeper process"),
    ],
    ids=["exit", "SIGKILL", "SIGTERM", "group"],
)
def test_end_is_named(workers, mishap, report):
    process = workers.start()
    ask(process, int)
    tell(process, mishap)
    wait_for_end(process)
    assert process.wait(time.monotonic()) == report and not process.cut_short


@pytest.mark.parametrize("how", ["sleep", "gil"])
def test_stack_of_a_stuck_worker(workers, how):
    def get_stuck():
        MISHAPS[how]()

    stuck = workers.start()
    ask(stuck, int)
    tell(stuck, get_stuck)
    wait_until(lambda: "in get_stuck" in stuck.stack())
    wait_until(lambda: stuck.stack().count("in get_stuck") == 1)


def test_stack_of_a_crash(workers):
    def crash():
        MISHAPS["segfault"]()

    crashing = workers.start()
    ask(crashing, int)
    text = crashing.stack()  # only once, as the answer to a second order could come late
    while not text:
        time.sleep(0.01)
        text = crashing.new_stacks()
    ask(crashing, int)  # which it answers only when the whole stack is written
    assert "in serve" in text + crashing.new_stacks()
    tell(crashing, crash)
    wait_for_end(crashing)
    assert crashing.wait(time.monotonic()) == CRASHED
    text = crashing.new_stacks()
    assert text.startswith(("Fatal Python error", "Windows fatal exception")) and "in crash" in text
    assert crashing.new_stacks() == ""


def test_descendants_end_even_if_they_left_the_session_and_ignore_sigterm(workers):
    def start_daemon():
        command = "setsid sh -c 'trap \"\" TERM; exec sleep 600' >/dev/null & echo $!"
        return int(subprocess.check_output(command, shell=True))

    process = workers.start()
    daemon = psutil.Process(ask(process, start_daemon))
    assert stop(process) == "exited with code 0" and not alive([daemon])


def test_descendants_end_although_the_keeper_is_held_up_as_it_asks_them_to(workers):
    def start_daemon_that_delays_the_keeper():
        source = f"""if True:
            import os, signal, time
            def delay(*_):
                os.kill({os.getppid()}, signal.SIGSTOP)
                time.sleep(1.1)
                os.kill({os.getppid()}, signal.SIGCONT)
            signal.signal(signal.SIGTERM, delay)
            print()
            time.sleep(600)"""
        command = [sys.executable, "-uSc", source]
        daemon = subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0)
        daemon.stdout.readline()
        return daemon.pid

    process = workers.start()
    daemon = psutil.Process(ask(process, start_daemon_that_delays_the_keeper))
    try:
        stop(process)
        wait_until(lambda: not alive([daemon]))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            daemon.kill()


def test_worker_ends_when_the_parents_end_closes(workers):
    process = workers.start()
    worker = psutil.Process(ask(process, os.getpid))
    tell(process, lambda: time.sleep(600))
    workers.started.remove(process)
    process.release()
    wait_until(lambda: not alive([worker]))
    process.reap()


@pytest.mark.parametrize("state", ["takes SIGTERM", "suspended", "interrupted"])
def test_order_to_stop_is_obeyed(workers, state):
    process = workers.start(close_timeout=20)
    pid = ask(process, os.getpid)
    if state == "takes SIGTERM":  # as SDL does
        ask(process, lambda: bool(signal.signal(signal.SIGTERM, signal.SIG_IGN)))
    elif state == "suspended":
        psutil.Process(pid).suspend()
    else:
        os.kill(pid, signal.SIGINT)
    assert stop(process) == "exited with code 0"


def test_order_to_stop_that_comes_while_the_interpreter_exits_loses_nothing(workers, tmp_path):
    class Logger:
        """It outlasts the exit handlers, and by then Python has given up its signal handlers."""

        def __init__(self):
            self.late_order = functools.partial(signal.raise_signal, processes.STOP)
            self.file = (tmp_path / "log").open("wb")  # a codec may be gone by then

        def __del__(self):
            self.late_order()
            self.file.write(b"last words")
            self.file.close()

    process = workers.start("exec")
    ask(process, lambda: setattr(sys, "logger", Logger()))
    assert stop(process) == "exited with code 0"
    assert (tmp_path / "log").read_text() == "last words"


def test_suspended_keeper_does_not_hold_up_the_parent(workers):
    process = workers.start(close_timeout=0.1)
    worker = psutil.Process(ask(process, os.getpid))
    keeper_of(worker).suspend()
    assert stop(process) == "lost its keeper process" and process.cut_short
    wait_until(lambda: not alive([worker]))
