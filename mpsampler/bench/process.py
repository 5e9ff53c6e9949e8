"""A process of its own for each contender.

No contender then shares threads, an allocator or a garbage collector with another, its CPU time
and memory can be told apart, and a peer that crashes takes nothing else down.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

import cloudpickle
import psutil

from mpsampler.bench.errors import BenchError

__all__ = ["BenchProcess"]

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PATIENCE_SECONDS = 900


def _mirror_working_directory(folder: Path) -> None:
    """Let an env read the user's files by relative path, while its logs land in ``folder``."""
    with contextlib.suppress(OSError):
        for entry in Path.cwd().iterdir():
            if entry.name != "MUJOCO_LOG.TXT":
                (folder / entry.name).symlink_to(entry)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class BenchProcess:
    """Starts a process that calls ``build()``. The first ``receive`` waits for that to finish."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="mpsampler-bench-")
        folder = Path(self._scratch.name, "cwd")
        folder.mkdir()
        _mirror_working_directory(folder)
        self._log = Path(self._scratch.name, "log")
        self._connection, theirs = Pipe()
        environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_LIMITS, "1"),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "TMPDIR": self._scratch.name,
        }
        program = [sys.executable, "-P", "-m", "mpsampler.bench.serve"]
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), self._scratch.name],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environment,
                process_group=0,
            )
        self.send(build)

    def send(self, request: Callable[..., Any]) -> None:
        """Have the process call ``request`` on the object that it built."""
        # If the process is dead, receive says so.
        with contextlib.suppress(ConnectionError):
            self._connection.send_bytes(cloudpickle.dumps(request))

    def ready(self, timeout: float) -> bool:
        """Whether ``receive`` would not block."""
        # A peer's forked children keep the pipe open, so end-of-file alone can miss a death.
        return self._connection.poll(timeout) or self._process.poll() is not None

    def receive(self) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self.ready(1.0):
            if time.monotonic() > deadline:
                raise BenchError(f"no answer in {_PATIENCE_SECONDS} s")
        with contextlib.suppress(EOFError, ConnectionError):
            if self._connection.poll():
                succeeded, value = self._connection.recv()
                if not succeeded:
                    raise BenchError(value)
                return value
        last_words = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        ending = f"its process ended with code {self._process.wait()}"
        raise BenchError(": ".join([ending, *last_words]))

    def processes(self) -> list[psutil.Process]:
        """This process and all its descendants."""
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def close(self) -> None:
        """End the process and all that it started. It holds nothing worth a gentler end."""
        processes = self.processes()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        # mpsampler's workers are in other groups and end by themselves when their parent does.
        # Wait, so that their exit does not run into the next measurement.
        deadline = time.monotonic() + 10
        while any(map(_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self._connection.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
