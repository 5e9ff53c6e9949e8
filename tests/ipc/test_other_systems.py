"""What comes for free on Linux, and takes care on Windows."""

import logging
import logging.handlers
import os
import signal
import sys
import types
from pathlib import Path

import mpsampler as mps
from mpsampler.caller.imports import is_users
from mpsampler.envs.event_loop import EventLoop
from mpsampler.ipc.system import files
from tests.doubles import CodedEnv, zero_policy
from tests.ipc.helpers import ask, stop


def test_a_module_beside_a_virtual_environments_own_files_is_the_users(monkeypatch):
    maze = types.ModuleType("maze")
    maze.__file__ = os.path.join(sys.prefix, "maze.py")
    monkeypatch.setitem(sys.modules, "maze", maze)
    assert is_users("maze") and not is_users("cloudpickle")


def test_the_caller_can_rotate_a_log_that_workers_write_to(closing):
    class Talks(CodedEnv):
        def say(self, text):
            logging.getLogger("talks").warning(text)

    handler = logging.handlers.RotatingFileHandler("log", backupCount=1)
    logging.getLogger("talks").addHandler(handler)
    try:
        sampler = closing(mps.MultiprocessingSampler(zero_policy, Talks, n_workers=1))
        sampler.call("say", "before")
        handler.doRollover()
        sampler.call("say", "after")
    finally:
        logging.getLogger("talks").removeHandler(handler)
        handler.close()
    assert [Path(name).read_text() for name in ("log.1", "log")] == ["before\n", "after\n"]


def test_writers_that_append_overwrite_nothing():
    with open(files.open_to_append("журнал"), "wb", buffering=0) as file:
        file.write(b"first ")
        file.seek(0)
        file.write(b"second")
    assert Path("журнал").read_bytes() == b"first second"


def test_the_envs_event_loop_leaves_signals_alone():
    previous, loop = signal.set_wakeup_fd(-1), EventLoop()
    loop.stop()
    loop.thread.join()
    assert signal.set_wakeup_fd(previous) == -1


def test_a_worker_outlasts_the_keys_that_stop_its_parent(workers):
    process, number = workers.start(), getattr(signal, "SIGBREAK", signal.SIGINT)
    ask(process, lambda: signal.raise_signal(number))
    assert stop(process) == "exited with code 0"
