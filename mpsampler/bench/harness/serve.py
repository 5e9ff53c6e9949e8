"""The launcher's program: import some modules once, then fork a process for each request.

Each forked process builds one object, and calls functions on it as the benchmark asks.
"""

import contextlib
import importlib
import os
import pickle
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from mpsampler.errors import one_line

__all__: list[str] = []


def _reason(error: Exception) -> str:
    if str(error).strip():
        return one_line(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name} ({frame.filename}, line {frame.lineno})"


def _serve(connection: Connection) -> None:
    subject = None
    while True:
        message = connection.recv_bytes()
        try:
            request = pickle.loads(message)
            if subject is None:
                subject, value = request(), None
            else:
                value = request(subject)
        except Exception as error:
            connection.send((False, _reason(error)))
        else:
            connection.send((True, value))


def _run_child(descriptor: int, scratch: Path) -> None:
    log = os.open(scratch / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(scratch / "cwd")
    os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
    try:
        _serve(Connection(descriptor))
    except (EOFError, ConnectionError):
        # The benchmark has died, so clean up in its place. A peer's children are in this group.
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


def _fork(requests: Connection, scratch: Path) -> int:
    descriptor = recv_handle(requests)
    pid = os.fork()
    if pid == 0:
        os.setpgid(0, 0)
        requests.close()
        _run_child(descriptor, scratch)
    os.setpgid(pid, pid)
    os.close(descriptor)
    return pid


def _main(requests: Connection, modules: list[str]) -> None:
    # On many cores, a peer with a process for each env needs thousands of descriptors.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for module in modules:
        # A contender that needs a broken module imports it again, and reports the error.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match requests.recv():
                case "fork", scratch:
                    requests.send(_fork(requests, scratch))
                case "wait", pid:
                    requests.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    _main(Connection(int(sys.argv[1])), sys.argv[2:])
