"""Envs that die or hang on cue, and ways to watch real processes."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil

from tests.doubles import WideEnv
from tests.systems import WINDOWS

ROOT = Path(__file__).parents[2]
# On Windows, a virtual environment's python.exe is one more process, which starts the real one.
PYTHON = sys._base_executable if WINDOWS else sys.executable
IN_ITS_OWN_TERMINAL = (
    {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"process_group": 0}
)


def stuck_with_the_gil():
    sum(range(10**15))


def fork_and_die():
    if os.fork() == 0:
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)


MISHAPS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "term": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "segfault": lambda: faulthandler._read_null(),
    "exit": lambda: os._exit(7),
    "fork": fork_and_die,
    "sleep": lambda: time.sleep(600),
    "gil": stuck_with_the_gil,
}


class Cued(WideEnv):
    """Has a mishap in ``where`` for each file in the folder ``cues``, which it removes first."""

    def __init__(self, cues, mishap, where="step", **kwargs):
        super().__init__(**kwargs)
        self.cues, self.mishap, self.where = Path(cues), mishap, where
        self.obey("construction")

    def obey(self, where):
        if where == self.where:
            for cue in self.cues.glob("cue*"):
                cue.unlink()
                MISHAPS[self.mishap]()

    def reset(self, **kwargs):
        self.obey("reset")
        return super().reset(**kwargs)

    def step(self, action):
        if self.steps_taken % 5 == 4:  # with some of the call's steps already written
            self.obey("step")
        return super().step(action)

    def close(self):
        (self.cues / f"closed-{os.getpid()}-{id(self)}").touch()


def cue(folder, times=1):
    for index in range(times):
        (folder / f"cue{index}").touch()


@contextlib.contextmanager
def alarm(seconds, handler):
    """Run ``handler`` as SIGALRM's after ``seconds``, and then give the test's timeout back."""
    left, previous = signal.setitimer(signal.ITIMER_REAL, 0)[0], signal.getsignal(signal.SIGALRM)
    try:
        try:
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous)
        signal.setitimer(signal.ITIMER_REAL, left)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if is_alive(process)]


def keeper_of(worker):
    if not WINDOWS:
        return worker.parent()
    # There it is the sibling that was started next.
    keepers = [each for each in worker.parent().children() if "-S" in each.cmdline()]
    later = [each for each in keepers if each.create_time() >= worker.create_time()]
    return min(later, key=psutil.Process.create_time)


def start_daemon():
    """A process that leaves its parent's group or console, and ignores SIGTERM."""
    source = "import signal, time; signal.signal(15, signal.SIG_IGN); print(); time.sleep(600)"
    apart = {"creationflags": subprocess.DETACHED_PROCESS} if WINDOWS else {"process_group": 0}
    daemon = subprocess.Popen([PYTHON, "-uSc", source], stdout=subprocess.PIPE, **apart)
    daemon.stdout.readline()
    return daemon


def press_ctrl_c():
    """As a terminal does: to all of a script that runs ``IN_ITS_OWN_TERMINAL``."""
    os.kill(0, signal.CTRL_C_EVENT if WINDOWS else signal.SIGINT)


def interrupt_main_thread():
    if WINDOWS:
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def take_ctrl_c():
    """A program that runs in the background may have been told to ignore it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if WINDOWS:
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)


def python_environment():
    return {**os.environ, "PYTHONPATH": str(ROOT)}


def start_script(source, **kwargs):
    Path("script.py").write_text(textwrap.dedent(source), "utf-8")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    venv = {} if sys.executable == PYTHON else {"__PYVENV_LAUNCHER__": sys.executable}
    return subprocess.Popen(
        [PYTHON, "-u", "script.py"], env=python_environment() | venv, text=True, **pipes, **kwargs
    )


def run_python(*args, prefix=(), **kwargs):
    done = subprocess.run(
        [*prefix, sys.executable, *args],
        env=python_environment(),
        capture_output=True,
        text=True,
        timeout=150,
        **kwargs,
    )
    assert done.returncode == 0, done.stderr
    return done
